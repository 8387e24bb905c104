"""Weak typing that stands apart from its build: it is migrated or listed, and never passed over."""

import pytest

from castguard.base.errors import InputError
from castguard.commands.migrate.migration import migrate

T, S = "trtexec --onnx=m.onnx", "--stronglyTyped"
TRT = "import tensorrt as trt\n"
FP16, INT8 = (f"config.set_flag(trt.BuilderFlag.{name})" for name in ("FP16", "INT8"))
RUN = "castguard run MODEL.onnx --calib calib.npz --precision fp16"
ENGINE_CLASS = f"""{TRT}class Engine:
    def __init__(self, builder):
        self.network = builder.create_network(0)
        self.config = builder.create_builder_config()
    def half(self):
        self.{FP16}
"""


@pytest.fixture
def migrated(tmp_path):
    """A file's new text, its listed lines and its run lines, when it is found by a search."""

    def run(name, text):
        path = tmp_path / name
        path.write_text(f"{text}\n")
        files = migrate([tmp_path], "11.0", write=True).files
        assert not migrate([tmp_path], "11.0", write=False).count("would change")
        left = [item.line for file in files for item in file.left]
        runs = [line for file in files for build in file.builds for line in build.run]
        return path.read_text()[:-1], left, runs

    return run


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        ("a.sh", f"echo $'it\\'s'\n{T} --fp16\necho 'b'", f"echo $'it\\'s'\n{T} {S}\necho 'b'"),
        ("a.sh", f'log="$({T} --fp16)"', f'log="$({T} {S})"'),
        ("a.sh", f'echo "got $({T} --fp16)"', f'echo "got $({T} {S})"'),
        ("a.mk", f"A-B = --fp16\na:\n\t{T} $(A-B)", f"A-B =\na:\n\t{T} {S} $(A-B)"),
        ("a.mk", f"ifdef Q\n  F += --int8\nendif\na:\n\t{T} $(F)", f"ifdef Q\n  F +=\nendif\na:\n\t{T} {S} $(F)"),
        ("a.sh", f'cat <<E\nusage: a --fp16\nE\n{T} {S} "$@"', f'cat <<E\nusage: a --fp16\nE\n{T} {S} "$@"'),
        ("a.py", f'{TRT}builder.create_network(1 << getattr(trt.NetworkDefinitionCreationFlag, "EXPLICIT_BATCH"))', f'{TRT}builder.create_network(1 << getattr(trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED"))'),
        ("a.md", f"```python\n!{T} \\\n --fp16\n```", f"```python\n!{T} \\\n {S}\n```"),
        ("a.cpp", "void f() { spin->setPrecision(3); }", "void f() { spin->setPrecision(3); }"),
        ("a.py", 'T = "trtexec"\ndef f():\n    run(["train", "--fp16"])', 'T = "trtexec"\ndef f():\n    run(["train", "--fp16"])'),
    ],
)  # fmt: skip
def test_rewrites(migrated, name, before, after):
    assert migrated(name, before)[:2] == (after, [])


@pytest.mark.parametrize(
    ("name", "text", "lines"),
    [
        ("a.sh", f"while read f; do {T} $f; done <<E\n--fp16\nE", [2]),
        ("a.sh", f"cat > job <<E\n{T} --fp16\nE", [2]),
        ("a.sh", f"half=--fp16\n{T} ${{!mode}}", [1]),
        ("a.sh", 'for m in "a --fp16"; do\ntrtexec --onnx=$m; done', [1]),
        ("a.sh", f'X=" --fp16"\n{T} --saveEngine=e$X', [1]),
        ("a.sh", f"printf -v F %s --fp16\n{T} $F", [1]),
        ("a.sh", f"b() {{ {T} $1; }}\ntime b --fp16", [2]),
        ("a.sh", "./run_trtexec.sh m.onnx --fp16", [1]),
        ("a.sh", 'export TRTEXEC_FLAGS="--fp16"\nTRAIN=--fp16', [1]),
        ("a.mk", f"F_half = --fp16\na:\n\t{T} $(F_$(MODE))", [1]),
        ("a.yml", "args: [--onnx=m, --fp16]\ncommand: [trtexec]", [1]),
        ("a.yml", "train: --fp16\ntrtexec_args: --fp16", [2]),
        ("a.yml", f"environment:\n- F=--fp16\ncommand: {T} $$F", [2]),
        ("a.md", f"{FP16}\n```python\n{FP16}\n```\n```cpp\nl->setPrecision(t);\n```", [3, 6]),
        ("justfile", f"build:\n  {T} --fp16", [1, 2]),
        ("a.py", 'BIN = "/a/trtexec"\ndef f():\n    run([BIN, "--fp16"])', [3]),
        ("a.py", 'run([tool, "--saveEngine=e", "--fp16"])', [1]),
        ("a.py", 'run(["trtexec", "--inputIOFormats=fp16:chw"])', [1]),
        ("a.py", 'run(["trtexec", "--" + p])\nrun("a --%s" % p)\nrun("a --{}".format(p))', [1, 2, 3]),
        ("a.py", f'log_and_run("{T} --fp16")\nlog("{T} --fp16")', [1]),
        ("a.py", "config.int8_calibrator = c\nlayer.set_output_type(0, kind)", [1, 2]),
        ("a.py", "from .compat import trt\nb = trt.Builder(log)\nb.create_network(0)", [3]),
        ("a.py", f"{TRT}config = b.create_builder_config()\nconfig.flags = 1 << 0", [3]),
        ("a.cpp", '#include "a.h"\nvoid f() { mConfig->setInt8Calibrator(c); }', [2]),
    ],
)  # fmt: skip
def test_is_listed_and_stays(migrated, name, text, lines):
    assert migrated(name, text)[:2] == (text, lines)


def test_a_pin_is_found_where_a_header_includes_tensorrt(migrated):
    text = '#include "a.h"\nvoid f() {\n  l->setPrecision(DataType::kFLOAT);\n}'
    assert migrated("a.cpp", text)[:2] == ('#include "a.h"\nvoid f() {\n}', [3])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.py", f"{ENGINE_CLASS}    def dla(self):\n        self.config.DLA_core = 0"),
        (
            "a.py",
            f"{TRT}def make(builder):\n    network = builder.create_network(0)\n"
            "    return network, builder.create_builder_config()\n"
            "network, config = make(b)\nconfig.DLA_core = 0",
        ),
        (
            "a.cpp",
            '#include "NvInfer.h"\nvoid E::init() {\n  mNet.reset(b->createNetworkV2(0));\n'
            "  mConfig = b->createBuilderConfig();\n}\nvoid E::dla() { mConfig->setDLACore(0); }",
        ),
    ],
)
def test_a_network_that_other_code_puts_on_dla_stays_weak(migrated, name, text):
    assert migrated(name, text) == (text, [text.count("\n") + 1], [])


def test_a_build_that_keeps_its_objects_is_migrated_beside_a_dla_build(migrated):
    made = "n, config = builder.create_network(0), builder.create_builder_config()"
    text = f"{TRT}def a():\n    {made}\n    {FP16}\ndef b():\n    {made}\n    config.DLA_core = 0"
    result, left, runs = migrated("a.py", text)
    assert (result.count("STRONGLY_TYPED"), left, runs) == (1, [6], [RUN])


def test_the_methods_of_a_class_serve_one_build(migrated):
    text = f"""{ENGINE_CLASS}    def quantized(self):
        self.{INT8}
    def pin(self):
        for layer in self.network:
            if layer.name == "a":
                layer.precision = trt.float32"""
    assert migrated("a.py", text)[2] == [f"{RUN} --exclude a", f"{RUN} --quantize int8 --exclude a"]


def test_a_loop_that_returns_early_does_not_pin_every_layer(migrated):
    text = f"""{TRT}def pin(network, config):
    {FP16}
    for layer in network:
        if is_head(layer):
            return
        layer.precision = trt.float32"""
    assert migrated("a.py", text)[1:] == ([6], [RUN])


def test_a_coding_line_that_names_no_text_encoding_stops_one_file_only(tmp_path):
    (tmp_path / "a.py").write_text("# coding: hex\n")
    (tmp_path / "b.sh").write_text(f"{T} --fp16\n")
    files = migrate([tmp_path], "11.0", write=True).files
    assert [file.status for file in files] == ["left alone", "changed"]


def test_a_broken_link_is_named_as_one(tmp_path):
    (tmp_path / "a.sh").symlink_to("gone.sh")
    with pytest.raises(InputError, match="a link that leads nowhere"):
        migrate([tmp_path / "a.sh"], "11.0", write=False)
