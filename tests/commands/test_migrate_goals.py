"""What depends on the TensorRT being moved to, on other files, or on a file's depth."""

import pytest

from castguard.commands.migrate.migration import migrate

T, S = "trtexec --onnx=m.onnx", "--stronglyTyped"
TRT = "import tensorrt as trt\n"
FP16 = "config.set_flag(trt.BuilderFlag.FP16)"
BATCH = "1 << int(trt.NetworkDefinitionCreationFlag.EXPLICIT_BATCH)"
STRONG = BATCH.replace("EXPLICIT_BATCH", "STRONGLY_TYPED")
CPP_FP16 = "config->setFlag(nvinfer1::BuilderFlag::kFP16);"
RUNNER = (
    'import subprocess\ndef build(model, extra):\n    subprocess.run(["trtexec", model, *extra])\n'
)


@pytest.fixture
def migrated(tmp_path):
    """The last file's new text, and its listed problems by line."""

    def run(files, version="11.0"):
        for name, text in files.items():
            (tmp_path / name).write_text(text)
        result = migrate([tmp_path], version, write=True)
        assert not migrate([tmp_path], version, write=False).count("would change")
        left = {}
        for item in (item for file in result.files if file.path == name for item in file.left):
            left[item.line] = left.get(item.line, "") + item.problem
        return (tmp_path / name).read_text(), left

    return run


@pytest.mark.parametrize(
    ("files", "lines"),
    [
        ({"a.py": f'{RUNNER}def main():\n    build("a", ["--fp16"])'}, [5]),
        ({"a.py": f'{RUNNER}JOBS = [("resnet", "--int8")]'}, [4]),
        ({"a.py": 'class B:\n    def half(self):\n        self.flags = ["--fp16"]\n    def go(self):\n        run([self.trtexec])\n        run(self.flags)'}, [3]),
        ({"a.py": f'{RUNNER}def main(precision):\n    build("a", [f"--{{precision}}"])'}, [5]),
        ({"a.cpp": 'void go(std::string f) { system(("trtexec " + f).c_str()); }\nint main() { go("--fp16"); }'}, [2]),
        ({"a.py": 'FLAGS = ["--precisionConstraints=obey"]'}, [1]),
        ({"a.py": 'run(["trtexec", "--weightless"])'}, [1]),
        ({"runner.py": RUNNER, "a.py": 'from runner import build\nbuild("a", ["--fp16"])'}, [2]),
        ({"runner.py": f"from settings import FLAGS\n{RUNNER}", "settings.py": 'FLAGS = ["--fp16"]'}, [1]),
        ({"go.sh": f'{T} {S} "$@"', "all.sh": "./go.sh --fp16\n./train.sh --fp16"}, [1]),
        ({"go.sh": f". ./env.sh\n{T} {S} $MODE", "env.sh": "MODE=--fp16"}, [1]),
        ({"a.py": f'{RUNNER}parser.add_argument("--fp16")\nparser.add_argument("-x", default="--fp16")'}, [5]),
        ({"a.yaml": 'trtexec:\n  flags: ["--fp16"]'}, [2]),
        ({"runner.py": f'{RUNNER}open("jobs.yaml")', "jobs.yaml": "a:\n  flags: --fp16"}, [2]),
        ({"runner.py": RUNNER, "train.py": 'FLAGS = ["--fp16"]'}, []),
        ({"a.py": f'{RUNNER}def main():\n    subprocess.run([sys.executable, "train.py", "--fp16"])'}, []),
        ({"a.py": f'{RUNNER}def main():\n    return "--fp16" in sys.argv'}, []),
    ],
)  # fmt: skip
def test_flags_that_reach_trtexec_from_elsewhere_are_listed(migrated, files, lines):
    assert list(migrated(files)[1]) == lines


@pytest.mark.parametrize(
    ("version", "flags", "problems"),
    [
        ("10.13", "--inputIOFormats=fp16:chw --weightless --restricted", 1),
        ("11.0", "--inputIOFormats=chw --stripWeights --restricted", 2),
    ],
)
def test_trtexecs_other_flags_follow_the_version(migrated, version, flags, problems):
    before = f"{T} --fp16 --inputIOFormats=fp16:chw --weightless \\\n --restricted"
    text, left = migrated({"a.sh": before}, version)
    assert text.replace("\\\n ", "") == f"{T} {S} {flags}" and len(left) == problems


@pytest.mark.parametrize(
    "paths",
    [
        "    if by_hand:\n        {add}\n    else:\n        {parse}\n",
        "    if not by_hand:\n        {parse}\n        return\n    {add}\n",
    ],
)
def test_a_hand_built_path_beside_a_parsed_one_keeps_a_note(migrated, paths):
    steps = paths.format(add="network.add_input('x')", parse="parser.parse_from_file('a.onnx')")
    text = f"{TRT}def f(builder):\n    network = builder.create_network(0)\n    {FP16}\n{steps}"
    assert "TODO(castguard): this hand-built network" in migrated({"a.py": text})[0]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        *(
            ("a.py", f"{TRT}{setup}\nnetwork = builder.create_network(0)\nif {test}:\n    {FP16}\n")
            for setup, test in [
                ("", 'int(trt.__version__.split(".")[0]) < 11'),
                ("", 'half and trt.__version__.startswith("8.")'),
                ("", 'version.parse(trt.__version__) < version.parse("11")'),
                ("", 'hasattr(trt.BuilderFlag, "FP16")'),
                ('new = int(trt.__version__.split(".", 1)[0]) >= 11', "not new"),
                ('major, minor = map(int, trt.__version__.split(".")[:2])', "(major, minor) < (10, 12)"),
                ('V = tuple(int(p) for p in trt.__version__.split("."))', "V < (11,)"),
            ]
        ),
        ("a.py", f'{TRT}def f():\n    if int(trt.__version__[:2]) >= 11:\n        return\n    {FP16}\n'),
        ("a.py", f'{TRT}def old():\n    {FP16}\nif trt.__version__.startswith("8"):\n    old()\n'),
        ("a.cpp", f"void f() {{\n#if NV_TENSORRT_MAJOR < 11\n{CPP_FP16}\n#endif\n}}\n"),
        ("a.cpp", f"void f() {{\n#if defined(NV_TENSORRT_MAJOR) && NV_TENSORRT_MAJOR * 100 + NV_TENSORRT_MINOR >= 1012 // new\ng();\n#else\n{CPP_FP16}\n#endif\n}}\n"),
        ("a.py", f'{TRT}def old():\n    def half():\n        {FP16}\n    on_start(half)\nif trt.__version__.startswith("8"):\n    old()\n'),
        ("a.cpp", f"void f() {{ if (getInferLibVersion() < 110000) {{ {CPP_FP16} }} }}\n"),
        ("a.sh", f'if [ "$TRT_MAJOR" -lt 11 ]; then\n  F=--fp16\nfi\n{T} $F\n'),
        ("a.sh", f"if (( TRT_MAJOR >= 11 )); then {T} {S}; else {T} --fp16; fi\n"),
    ],
)  # fmt: skip
def test_an_arm_for_an_older_tensorrt_is_left_alone(migrated, name, text):
    after, left = migrated({name: text})
    assert after == text and list(left.values()) == ["only an older TensorRT gets this precision"]


@pytest.mark.parametrize(
    ("test", "version"),
    [
        ('int(trt.__version__.split(".")[0]) >= 10', "11.0"),
        ('int(trt.__version__.split(".")[0]) < 11', "10.13"),
        ('half or trt.__version__.startswith("8")', "11.0"),
        # As text, "11.0.0" comes before "8.5".
        ('trt.__version__ < "8.5"', "11.0"),
        ('torch.__version__.startswith("1")', "11.0"),
    ],
)
def test_an_arm_that_the_goal_may_reach_is_migrated(migrated, test, version):
    assert FP16 not in migrated({"a.py": f"{TRT}if {test}:\n    {FP16}\n"}, version)[0]


@pytest.mark.parametrize("test", ["ifdef NV_TENSORRT_MINOR", "if NV_TENSORRT_MAJOR < 11 || HALF"])
def test_a_directive_that_the_goal_may_pass_is_migrated(migrated, test):
    text = f"void f() {{\n#{test}\n{CPP_FP16}\n#endif\n}}\n"
    assert migrated({"a.cpp": text}) == ("void f() {\n}\n", {})


def test_only_the_newer_arm_of_a_mask_becomes_strong(migrated):
    text = f'{TRT}builder.create_network({{}} if int(trt.__version__.split(".")[0]) > 9 else {BATCH})\n'
    assert migrated({"a.py": text.format(0)}) == (text.format(STRONG), {})


@pytest.mark.parametrize(
    "body",
    [
        "#if USE_A\nif (a) {\n#else\nif (b) {\n#endif\ng();\n}",
        "#if USE_A\nif (a) g(); else\n#endif\n{ h(); }",
        "if (a) g();\n#if USE_A\nelse h();\n#endif",
    ],
)
def test_a_directive_stops_a_file_only_where_it_splits_build_code(migrated, body):
    text = f"#ifdef OTHER\nint x;\n#endif\nvoid f() {{\n{body}\n{CPP_FP16}\n}}\n"
    assert migrated({"a.cpp": text}) == (text.replace(f"{CPP_FP16}\n", ""), {})
    text = text.replace("g();", CPP_FP16)
    line = text.split("\n").index("#if USE_A") + 1
    assert "`#if USE_A`" in migrated({"a.cpp": text})[1][line]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.py", f"{TRT}{FP16}\nx = {'[' * 5000}{']' * 5000}"),
        ("a.py", f"{TRT}{FP16}\nx = {'-' * 50_000}1"),
        ("a.py", f"{TRT}{FP16}\nx = {'1 + ' * 50_000}1"),
        ("a.cpp", f"void f() {{ {CPP_FP16} x = {'(' * 5000}1{')' * 5000}; }}"),
        ("a.yaml", f"run: {T} --fp16\nx: {'[' * 600}{']' * 600}"),
    ],
    ids=["brackets", "signs", "sums", "c++", "yaml"],
)
def test_a_deep_file_is_left_alone_with_the_cause(migrated, name, text):
    after, left = migrated({name: text})
    assert after == text and any("it nests" in problem for problem in left.values())


def test_yaml_aliases_are_not_expanded(migrated):
    levels = "".join(f"l{n + 1}: &l{n + 1} [{f'*l{n}, ' * 9}*l{n}]\n" for n in range(30))
    text, _ = migrated({"a.yaml": f"l0: &l0 [a]\n{levels}run: {T} --fp16\n"})
    assert text.endswith(f"run: {T} {S}\n")
