"""The rewrites of Python and C++, each as the text before and after."""

import shlex
import textwrap

import pytest

from castguard.commands.cli.main import build_parser
from castguard.commands.migrate.edits import UnsafeError, applied, line_number
from castguard.commands.migrate.migration import MIGRATIONS
from castguard.commands.migrate.versions import Goal

HEAD = "import tensorrt as trt\nbuilder = trt.Builder(log)\n"
STRONG = "1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)"
BATCH = STRONG.replace("STRONGLY_TYPED", "EXPLICIT_BATCH")
FP16, INT8, TF32 = (f"trt.BuilderFlag.{name}" for name in ("FP16", "INT8", "TF32"))
CPP_STRONG = "1U << static_cast<uint32_t>(nvinfer1::NetworkDefinitionCreationFlag::kSTRONGLY_TYPED)"
CPP_FP16 = "config->setFlag(BuilderFlag::kFP16);"


class Migrated:
    def __init__(self, text, language="python", version=(11, 0)):
        findings = MIGRATIONS[language](text, goal=Goal(version))
        self.text = applied(text, findings.edits)
        assert (
            applied(self.text, MIGRATIONS[language](self.text, goal=Goal(version)).edits)
            == self.text
        )
        self.left = {
            line_number(text, note.offset): f"{note.problem} {note.advice}"
            for note in findings.notes
        }
        lines = [line for build in findings.builds for line in build.run_lines()]
        self.runs = [build_parser().parse_args(shlex.split(line)[1:]) for line in lines]


def in_function(body):
    return f'#include "NvInfer.h"\nvoid build(IBuilder* builder) {{\n{body}\n}}\n'


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("builder.create_network()", f"builder.create_network({STRONG})"),
        ("builder.create_network(flags=0)  # n", f"builder.create_network(flags={STRONG})  # n"),
        ("builder.create_network(1)", f"builder.create_network({STRONG})"),
        (f"builder.create_network({BATCH} | other)", f"builder.create_network({STRONG} | other)"),
        (f"builder.create_network({BATCH} | {STRONG})", f"builder.create_network({STRONG})"),
        ("builder.create_network(a or b)", f"builder.create_network((a or b) | {STRONG})"),
        ("builder.create_network(not a)", f"builder.create_network((not a) | {STRONG})"),
        (f"f = {BATCH}\nbuilder.create_network(f)", f"f = {STRONG}\nbuilder.create_network(f)"),
        (f"f = 0\nf |= {BATCH}\nbuilder.create_network(f)", f"f = 0\nf |= {STRONG}\nbuilder.create_network(f)"),
        ("f = 0\nbuilder.create_network(f)", f"f = {STRONG}\nbuilder.create_network(f)"),
        ("f = 0\nuse(f)\nbuilder.create_network(f)", f"f = 0\nuse(f)\nbuilder.create_network(f | {STRONG})"),
        (f"# fast\nconfig.set_flag({FP16})\nconfig.set_flag({TF32})", f"# fast\nconfig.set_flag({TF32})"),
        ("config.set_quantization_flag(flag)\na()", "a()"),
        (f"a(); config.set_flag({FP16}); b('é')", "a(); b('é')"),
        (f"config.flags |= 1 << int({FP16})\na()", "a()"),
        (f"config.flags &= ~(1 << int({FP16}))\na()", "a()"),
        (f"config.flags = config.flags | 1 << int({FP16})\na()", "a()"),
        (f"config.flags = 1 << int({FP16})", "config.flags = 0"),
        (f"config.flags = 1 << int({FP16}) | 1 << int({TF32})", f"config.flags = 1 << int({TF32})"),
        (
            f"config.flags = (\n  1 << int({TF32})  # keep\n  | 1 << int({FP16})\n)",
            f"config.flags = (\n  1 << int({TF32})  # keep\n)",
        ),
        (f"m = 4\nif h:\n  m |= 1 << int({FP16})\nconfig.flags = m", "m = 4\nconfig.flags = m"),
        (
            f"def f(self):\n  self.m |= 1 << int({FP16})\n  config.flags = self.m",
            "def f(self):\n  config.flags = self.m",
        ),
        (f"f = {FP16} if h else {INT8}\nconfig.set_flag(f)\na()", "a()"),
        (f"if h:\n  config.set_flag({FP16})\nelse:\n  a()", "if not h:\n  a()"),
        (f"if ask():\n  config.set_flag({FP16})", "if ask():\n  pass"),
        (f"def f():\n  config.set_flag({FP16})", "def f():\n  pass"),
        (f"if p == 'a':\n  config.set_flag({FP16})\nelif p == 'b':\n  b()", "if p == 'b':\n  b()"),
        (f"try:\n  config.set_flag({FP16})\nexcept E:\n  warn()\na()", "a()"),
        ("if builder.platform_has_fast_fp16:\n  a('''\n  x''')\n  # c\n  b()\nelse:\n  c()", "a('''\n  x''')\n# c\nb()"),
        ("x = f'{16 if builder.platform_has_fast_fp16 and h else 32}'", "x = f'{16 if h else 32}'"),
        (f"if builder.platform_has_tf32:\n  config.set_flag({TF32})", f"config.set_flag({TF32})"),
        ("def f():\n  return(builder.platform_has_fast_fp16)", "def f():\n  return True"),
        (f"config.flags |= int(h) << int({FP16})\na()", "a()"),
        ("assert builder.platform_has_fast_int8\na()", "a()"),
        ("for layer in network:\n  layer.precision = trt.float32\n  print(layer)", "for layer in network:\n  print(layer)"),
        ("for layer in network:\n  layer.precision = trt.float32\nuse(layer)", "for layer in network:\n  pass\nuse(layer)"),
        ("for i, layer in enumerate(network):\n  layer.precision = trt.float32\na()", "a()"),
    ],
)  # fmt: skip
def test_python(before, after):
    result = Migrated(f"{HEAD}{before}\n")
    assert result.text == f"{HEAD}{after}\n"
    assert not result.left


@pytest.mark.parametrize(
    "imports",
    [
        "import tensorrt\nF = tensorrt.BuilderFlag",
        "from tensorrt import BuilderFlag as F",
        "from tensorrt import *\nF = BuilderFlag",
        "try:\n  import tensorrt_rtx as t\nexcept ImportError:\n  t = None\nF = t.BuilderFlag",
        "F = importlib.import_module('tensorrt').BuilderFlag",
    ],
)
def test_aliases_are_followed(imports):
    assert Migrated(f"{imports}\nconfig.set_flag(F.FP16)\n").text == f"{imports}\n"


def test_the_flag_is_imported_when_nothing_names_it():
    assert Migrated("from tensorrt import Builder\nBuilder(log).create_network(0)\n").text == (
        "from tensorrt import NetworkDefinitionCreationFlag, Builder\n"
        f"Builder(log).create_network({STRONG.replace('trt.', '')})\n"
    )


@pytest.mark.parametrize(
    "code",
    [
        f"'''config.set_flag({FP16})'''  # config.set_flag({FP16})",
        "import other\nconfig.set_flag(other.BuilderFlag.FP16)",
        "import docker\ndocker.from_env().create_network('a')\nclient.create_network(0)",
        "args.precision = 'fp16'\nmodel.get_layer('a').precision = 3\nargs.flags = 0",
        "class A:\n  def f(self):\n    self.precision = trt.float16\n    self.dtype = trt.float16",
        "class Own:\n  pass\nbuilder2 = Own()\nbuilder2.create_network(0)\nx = builder2.platform_has_fast_fp16",
        "from mine import CreateConfig\nCreateConfig(fp16=True)",
        "parser.add_argument('--fp16', help='as for trtexec --fp16')",
    ],
)
def test_look_alikes_are_neither_touched_nor_listed(code):
    result = Migrated(f"{HEAD}{code}\n")
    assert (result.text, result.left) == (f"{HEAD}{code}\n", {})


@pytest.mark.parametrize(
    ("code", "advice"),
    [
        ("class C(trt.IInt8EntropyCalibrator2): pass", "--quantize int8"),
        ("config.int8_calibrator = C()", "--quantize int8"),
        ("network.get_input(0).dynamic_range = (-1, 1)", "Q/DQ"),
        ("network.get_input(0).dtype = trt.float16", "--io-type"),
        ("i = network.add_identity(x); i.set_output_type(0, trt.float16)", "cast layer"),
        (f"make_config().set_flag({FP16})", "castguard run"),
        (f"config.set_flag({FP16} if h else {TF32})", "castguard run"),
        (f"if h: args.flag = {FP16}\nconfig.set_flag(args.flag)", "castguard run"),
        (f"def f(trt): config.set_flag({FP16})", "If this is TensorRT"),
        (f"for f in ({FP16}, {TF32}): config.set_flag(f)", "castguard run"),
        ("config.set_flag(getattr(trt.BuilderFlag, name))", "may pick"),
        ("if builder.platform_has_tf32: choose()", "TF32"),
        ("run(['trtexec', '--fp16'])", "--stronglyTyped"),
    ],
)
def test_what_is_unsafe_is_listed_and_stays(code, advice):
    result = Migrated(f"{HEAD}{code}\n")
    assert result.text == f"{HEAD}{code}\n"
    assert advice in result.left[3]


def test_the_run_lines_keep_each_alternative_and_the_pins():
    result = Migrated(
        HEAD
        + textwrap.dedent(f"""
        def build(path, mode):
            network = builder.create_network(0)
            trt.OnnxParser(network, log).parse(open(path, "rb").read())
            if mode == "fp16":
                config.set_flag({FP16})
            elif mode == "int8":
                config.set_flag({INT8})
            for i in range(network.num_layers):
                layer = network.get_layer(i)
                if any(k in layer.name for k in ("a.1", "b")) or layer.type == trt.LayerType.CONVOLUTION:
                    layer.precision = trt.float32
                if layer.name == "-head":
                    layer.set_output_type(0, trt.float16)
        build("my model.onnx", mode)
        """)
    )
    half, quantized = result.runs
    assert "layer" not in result.text and not result.left
    assert (half.model, half.precision, half.exclude_op) == ("my model.onnx", "fp16", ["Conv"])
    assert half.exclude == [r".*a\.1.*", ".*b.*"] and "quantize" not in half
    assert (quantized.quantize, quantized.no_quantize) == ("int8", ["-head"])


def test_a_pin_that_no_pattern_describes_is_reported():
    result = Migrated(f"{HEAD}network.get_layer(7).precision = trt.float32\n")
    assert result.text == HEAD and "get_layer(7)" in result.left[3]


def test_a_hand_built_network_is_listed_until_its_comment_is_deleted():
    first = Migrated(
        f"{HEAD}n = builder.create_network(0)\nr = n.add_relu(n.add_input('x'))\n"
        f"r.precision = trt.float16\nconfig.set_flag({FP16})\n"
    )
    assert not first.runs and "needs casts to run in FP16" in first.left[3]
    assert "pinned to FP16" in first.left[4]
    assert len(Migrated(first.text).left) == 2
    assert not Migrated(first.text.replace("TODO(castguard)", "")).left


def test_only_the_dla_build_and_its_helpers_wait_for_11_4_1():
    def method(name, extra):
        return (
            f"  def {name}(self):\n    builder.create_network(0)\n    c = builder.create_builder_config()\n"
            f"    c.set_flag({FP16})\n    {extra}\n"
        )

    helper = f"  def use(self, c):\n    c.default_device_type = trt.DeviceType.DLA\n    c.set_flag({INT8})\n"
    dla = method("dla", "self.use(c)") + helper
    text = f"{HEAD}class A:\n{method('gpu', 'go()')}{dla}"
    waiting = Migrated(text)
    assert dla in waiting.text and waiting.text.count(FP16) == 1
    assert ["11.4.1" in note for note in waiting.left.values()] == [True]
    moved = Migrated(text, version=(11, 4, 1))
    assert "BuilderFlag" not in moved.text
    assert [getattr(run, "target", None) for run in moved.runs] == ["dla-orin", None]


def test_each_build_in_a_row_keeps_its_dla():
    build = f"n = builder.create_network(0)\nconfig.DLA_core = 0\nconfig.set_flag({FP16})\n"
    runs = Migrated(HEAD + build * 2, version=(11, 4, 1)).runs
    assert [run.target for run in runs] == ["dla-orin", "dla-orin"]


def test_polygraphy():
    head = "from polygraphy.backend import trt as p\nimport tensorrt as trt\n"
    result = Migrated(
        f"{head}n = p.SetLayerPrecisions(p.NetworkFromOnnxPath('m.onnx'), {{'a': trt.float32}})\n"
        "p.CreateConfig(\n  bf16=True,\n  tf32=True, int8=True,\n  calibrator=c,\n  precision_constraints='obey')\n"
    )
    assert result.text == (
        f"{head}n = p.NetworkFromOnnxPath('m.onnx', strongly_typed=True)\n"
        "p.CreateConfig(\n  tf32=True,\n  calibrator=c)\n"
    )
    assert list(result.left) == [7]
    assert [(r.model, r.precision, r.quantize, r.exclude) for r in result.runs] == [
        ("m.onnx", "fp16", "int8", ["a"])
    ]


@pytest.mark.parametrize("keyword", ["explicit_batch=True", "strongly_typed=False"])
def test_a_polygraphy_loader_s_own_keyword_is_replaced(keyword):
    text = "from polygraphy.backend.trt import CreateNetwork\nCreateNetwork({})\n"
    assert Migrated(text.format(keyword)).text == text.format("strongly_typed=True")


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("builder->createNetworkV2(0U);", f"builder->createNetworkV2({CPP_STRONG});"),
        ("uint32_t f{}; b.createNetworkV2(f);", f"uint32_t f{{{CPP_STRONG}}}; b.createNetworkV2(f);"),
        ("builder->createNetworkV2(extra);", f"builder->createNetworkV2(extra | {CPP_STRONG});"),
        (
            "int f; f = 1U << int(NetworkDefinitionCreationFlag::kEXPLICIT_BATCH); b.createNetworkV2(f);",
            "int f; f = 1U << int(NetworkDefinitionCreationFlag::kSTRONGLY_TYPED); b.createNetworkV2(f);",
        ),
        (f"if (h) {CPP_FP16} else a();", "if (!h) a();"),
        (f"if (h) {CPP_FP16} else if (int x = g()) a(x);", "if (h) {} else if (int x = g()) a(x);"),
        (f"if (h)\n  {CPP_FP16}\na();", "a();"),
        (f"if (a) if (h) b(); else {CPP_FP16} else c();", "if (a) { if (h) b(); } else c();"),
        (f"while (more()) {CPP_FP16}\na();", "while (more()) {}\na();"),
        (f"switch (m) {{ case 1: {CPP_FP16} }}", "switch (m) { case 1: {} }"),
        (f"#ifdef HALF\n{CPP_FP16}\n#endif\na();", "a();"),
        (f"if (builder->platformHasFastFp16())\n{{\n  {CPP_FP16}\n  a();\n}}", "a();"),
        ("if (builder->platformHasFastFp16()) {\n  Lock l;\n}", "{\n  Lock l;\n}"),
        ("config->setFlags(config->getFlags() | 1U << (int)BuilderFlag::kINT8);\na();", "a();"),
        (
            "for (auto* l : all) {\n  static_cast<INormalizationLayer*>(l)->setComputePrecision(DataType::kFLOAT);\n  log << l;\n}",
            "for (auto* l : all) {\n  log << l;\n}",
        ),
        ("namespace n = nvinfer1;\nc.setFlag(n::BuilderFlag::kBF16); a(\"é\");", "namespace n = nvinfer1;\na(\"é\");"),
    ],
)  # fmt: skip
def test_cpp(before, after):
    assert Migrated(in_function(before), "c++").text == in_function(after)


@pytest.mark.parametrize(
    "code",
    [
        "out.setPrecision(3); c->setFlag(other::BuilderFlag::kFP16); c->setFlag(BuilderFlag::kTF32);",
        f'// {CPP_FP16}\nputs("{CPP_FP16}");',
        "enum class BuilderFlag { kFP16 };\nc->setFlag(BuilderFlag::kFP16);",
        "auto m = 1U << int(BuilderFlag::kFP16); add_more(m); config->setFlags(m);",
    ],
)
def test_cpp_that_must_stay(code):
    assert Migrated(in_function(code), "c++").text == in_function(code)


def test_cpp_pins_and_macros():
    tail = "void run() {\n  CHECK(a(1))\n  CHECK(b(2))\n  c();\n}\n"
    head = "class API A { void f(B b = {}) NO_THROW override {} };\nAPI int g();\n#define H \\ \n c->setFlag(BuilderFlag::kFP16)\n"
    body = f"""auto n = builder->createNetworkV2(0); parser->parseFromFile("m.onnx", 1); {CPP_FP16}
for (int i = 0; i < n->getNbLayers(); ++i) {{
  auto* layer = n->getLayer(i);
  if (std::string(layer->getName()).find("LN") != std::string::npos) layer->setPrecision(DataType::kFLOAT);
}}"""
    result = Migrated(head + in_function(body) + tail, "c++")
    assert "for" not in result.text and list(result.left) == [4]
    assert [(run.model, run.exclude) for run in result.runs] == [("m.onnx", [".*LN.*"])]


@pytest.mark.parametrize(
    "body",
    [
        f"FOR_EACH(c) {CPP_FP16}",
        f"if (a) {CPP_FP16}\n#if X\nelse if (b) {{ }}\n#endif",
        f"{{ {CPP_FP16}",
    ],
)
def test_cpp_whose_structure_is_hidden_is_refused(body):
    with pytest.raises(UnsafeError):
        Migrated(in_function(body), "c++")


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (f'printf("%" PRId64 "\\n", n);\n{CPP_FP16}', 'printf("%" PRId64 "\\n", n);'),
        (f"CUDA_CHECK(a(1))\n{CPP_FP16}\nb();", "CUDA_CHECK(a(1))\nb();"),
        (f"if (h)\n  {CPP_FP16}\nelse\n  CHECK(a)\nb();", "if (!h)\n  CHECK(a)\nb();"),
        (f"#define A \\\n  CHECK(a)\nint b;\nCHECK(c)\n{CPP_FP16}\nd();", "#define A \\\n  CHECK(a)\nint b;\nCHECK(c)\nd();"),
    ],
)  # fmt: skip
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_common_macros_do_not_stop_a_function_that_builds(before, after, line_end):
    before, after = (in_function(text).replace("\n", line_end) for text in (before, after))
    assert Migrated(before, "c++").text == after


def test_a_flag_is_followed_through_its_value():
    bit = "1 << trt.NetworkDefinitionCreationFlag.{}.value"
    text = f"{HEAD}builder.create_network({bit})\n"
    result = Migrated(text.format("EXPLICIT_BATCH") + f"config.flags |= 1 << {FP16}.value\n")
    assert (result.text, result.left) == (text.format("STRONGLY_TYPED"), {})


@pytest.mark.parametrize(
    "text",
    [
        f"{HEAD}config.set_flag(trt.BuilderFlag.__members__[name])",
        f"{HEAD}setattr(layer, 'precision', trt.float32)",
        f"{HEAD}setattr(config, 'int8_calibrator', c)",
        f"{HEAD}make = builder.create_network",
        f"{HEAD}trt.Builder.create_network(builder, 0)",
        "from functools import partial\nfrom polygraphy.backend.trt import CreateConfig\n"
        "partial(CreateConfig, fp16=True)",
        f"{HEAD}input_tensor.dtype = chosen",
        f"from .utils import trt\n\nconfig.set_flag({FP16})",
        "import os\n\nos.system(f'trtexec --onnx=m --{precision}')",
        "def flags():\n\n    return '--int8'\ndef build():\n    run('trtexec ' + flags())",
    ],
)
def test_indirect_uses_are_listed(text):
    assert list(Migrated(f"{text}\n").left) == [3]


@pytest.mark.parametrize(
    "addition",
    ["f {}= {}", "f = f {} ({})", "f = (f  # a + b\n  {} ({}))", "g = {1}; h = f; f = g {0} h"],
)
def test_the_strong_bit_is_not_added_twice(addition):
    text = f"{HEAD}f = {BATCH}\nif s: {addition.format('+', STRONG)}\nbuilder.create_network(f)\n"
    assert addition.format("|", STRONG) in Migrated(text).text


@pytest.mark.parametrize(
    "code",
    [
        "void release(void* data) { delete[] (float*) data; }",
        "struct A { ~A() { delete[] (char*) p; } bool ok() { return e.operator bool(); } void* p; };",
        "void f(int n) { auto p = new float*[n]; (o.*m)(1); (q->*m)(); auto x = R\"a(})a\"; }",
        "__global__ void k(float* __restrict__ x) { extern __shared__ float s[]; }\nvoid g() { k<<<1, 2>>>(x); }",
        "#if A\nint f(int a) {\n#else\nint f(long a) {\n#endif\n  return a;\n}",
        "int t[] = {\n#ifdef A\n  1,\n#endif\n  2};",
        "void f() { g(1,\n#if A\n 2\n#else\n 3\n#endif\n); }",
        "#if __has_include(<a/b.h>)\n#include <a/b.h>\n#endif",
        "class W : public QObject {\n  Q_OBJECT\npublic slots:\n  void f();\nsignals:\n  void g();\n};",
        "enum class E { kA OLD = 1, kDLA = 2 };",
        "template <class T> A(T) -> A<T>;\nextern template class B<int>;\nexport module m;",
        'extern "C" __declspec(dllexport) int __stdcall f(int (*cb)(void), ...) try { return va_arg(a, unsigned int); } catch (...) { return 1\'000; }',
        "REGISTER (a, 1)\nDEFINE(b)",
        "namespace a {\nvoid f() { switch (x) { case 1 ... 5: goto *p; } }\nEXPORT(f)\n}",
    ],
)  # fmt: skip
@pytest.mark.parametrize(
    "form", ["{code}\n{build}", "{build}{code}\n", "#ifndef H\n{code}\n{build}#endif\n"]
)
def test_cpp_that_the_parser_refuses_does_not_stop_a_build_beside_it(code, form):
    before, after = (
        form.format(code=code, build=in_function(each)) for each in (f"a(); {CPP_FP16}", "a();")
    )
    assert Migrated(before, "c++").text == after


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (f"if (h) {{\n  BAD\n  {CPP_FP16}\n}}", "if (h) {\n  BAD\n}"),
        (f"bool data = builder->platformHasFastFp16();\nif (data) {CPP_FP16}\nBAD", "bool data = true;\nBAD"),
        ("auto data = 1U << int(BuilderFlag::kFP16);\nBAD\nconfig->setFlags(data);",) * 2,
    ],
)  # fmt: skip
def test_an_unreadable_statement_keeps_its_branch_and_its_variables(before, after):
    before, after = (text.replace("BAD", "delete[] (float*) data;") for text in (before, after))
    assert Migrated(in_function(before), "c++").text == in_function(after)
