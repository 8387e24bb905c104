"""Precision that TensorRT 11 loses in code that is not rewritten is listed, with a `run` line."""

import json
import shlex
from pathlib import Path

import pytest

from castguard.base.options import Options
from castguard.commands.cli.main import build_parser, main
from castguard.commands.cli.parser import keywords_from
from castguard.targets.base import target_for

TRT = "import tensorrt as trt\n"
BUILD = f"{TRT}network = builder.create_network(0)\nparser.parse_from_file('m.onnx')\n"
FP16 = "config.set_flag(trt.BuilderFlag.FP16)"
STRONG = "1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)"
OLD = 'int(trt.__version__.split(".")[0]) < 11'
HALF, INT8, BF16 = "--precision fp16", "--precision fp16 --quantize int8", "--precision bf16"
TRITON = """platform: "onnxruntime_onnx"
optimization { execution_accelerators { gpu_execution_accelerator : [ {
  name : "tensorrt"
  parameters { %s }
}]}}"""


@pytest.fixture
def listed(tmp_path, monkeypatch, capsys):
    """The listed lines of a file that a search finds, and its `run` lines without their data."""
    monkeypatch.chdir(tmp_path)

    def run(name, text, *flags):
        (path := Path(name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")
        status = main(["migrate", ".", "--write", "--check", "--json", *flags])
        files = json.loads(capsys.readouterr().out)["files"]
        assert path.read_text() == f"{text}\n" and status == bool(files)
        runs = [line for file in files for build in file["builds"] for line in build["run"]]
        for line in runs:
            arguments = build_parser().parse_args(shlex.split(line)[1:])
            target_for(Options.from_keywords(keywords_from(arguments, Options)))
        short = [
            line.removeprefix("castguard run ").replace(" --calib calib.npz", "") for line in runs
        ]
        return [item["line"] for file in files for item in file["left"]], short

    return run


@pytest.mark.parametrize(
    ("name", "text", "line", "run"),
    [
        ("a.py", f"{BUILD}if {OLD}:\n    {FP16}", 5, f"m.onnx {HALF}"),
        ("a.py", f"{BUILD}if hasattr(trt.BuilderFlag, 'INT8'):\n    config.set_flag(trt.BuilderFlag.INT8)", 5, f"m.onnx {INT8}"),
        ("a.py", f"{BUILD}if {OLD}:\n    {FP16}\n    for layer in network:\n        if layer.name == 'a':\n            layer.precision = trt.float32", 5, f"m.onnx {HALF} --exclude a"),
        ("a.py", f"{BUILD}mask = 0\nif {OLD}:\n    mask |= 1 << int(trt.BuilderFlag.FP16)\nconfig.flags = mask", 6, f"m.onnx {HALF}"),
        ("a.py", f"{BUILD}if {OLD}:\n    {FP16}\nelse:\n    warn('use modelopt.onnx.autocast')", 5, f"m.onnx {HALF}"),
        ("a.py", f"{TRT}from polygraphy.backend.trt import CreateConfig\nif {OLD}:\n    CreateConfig(bf16=True)", 4, f"MODEL.onnx {BF16}"),
        ("a.py", f"{TRT}command = ['trtexec']\nif {OLD}:\n    command.append('--int8')", 4, f"MODEL.onnx {INT8}"),
        ("a.py", f"{BUILD}for name in ('TF32', 'BF16'):\n    if hasattr(trt.BuilderFlag, name):\n        config.set_flag(getattr(trt.BuilderFlag, name))".replace("(0)", f"({STRONG})"), 6, f"m.onnx {BF16}"),
        ("a.cpp", "void f() {\n#if NV_TENSORRT_MAJOR < 11\nc->setFlag(BuilderFlag::kFP16);\n#endif\n}", 3, f"MODEL.onnx {HALF}"),
        ("a.cpp", "#if NV_TENSORRT_MAJOR < 11\n#define HALF(c) c->setFlag(BuilderFlag::kFP16)\n#endif", 2, f"MODEL.onnx {HALF}"),
        ("a.sh", "if [ $TRT_MAJOR -lt 11 ]; then\n  F=--fp16\nfi\ntrtexec --onnx=m.onnx $F", 2, f"m.onnx {HALF}"),
        ("a.sh", "if (( TRT_MAJOR < 11 )); then\n  trtexec --onnx=m.onnx --best\nfi", 2, f"m.onnx {INT8}"),
        ("a.sh", "polygraphy convert m.onnx --convert-to trt --fp16 -o m.engine", 1, f"m.onnx {HALF}"),
        ("a.sh", "polygraphy run m.onnx --trt \\\n  --int8 --calibration-cache c.cache \\\n  --layer-precisions a:float32 b:float16", 1, f"m.onnx {INT8} --exclude a --no-quantize b --calibration-cache=c.cache"),
        ("a.sh", "polygraphy run m.onnx --trt --bf16 --trt-min-shapes x:[1,3] y:[1] --trt-max-shapes x:[8,3] y:[8]", 1, f"m.onnx {BF16} --minShapes=x:1x3,y:1 --maxShapes=x:8x3,y:8"),
        ("a.sh", 'M=m.onnx\nF="--fp16 -v"\n"$POLYGRAPHY" convert $M $F', 3, f"m.onnx {HALF}"),
        ("a.sh", 'b() { python3 -m polygraphy convert "$@"; }\nb m.onnx --fp16', 1, f"m.onnx {HALF}"),
        ("a.sh", "polygraphy convert m.onnx --$PRECISION", 1, f"m.onnx {HALF}"),
        ("a.bat", "polygraphy.exe convert m.onnx ^\n  --fp16", 1, f"m.onnx {HALF}"),
        ("Makefile", "a:\n\t$(POLYGRAPHY) convert $< --fp16 -o $@", 2, f"MODEL.onnx {HALF}"),
        ("Dockerfile", 'CMD ["polygraphy", "convert", "m.onnx", "--fp16"]', 1, f"m.onnx {HALF}"),
        ("a.yml", "command: [polygraphy]\nargs:\n- convert\n- m.onnx\n- --fp16", 1, f"m.onnx {HALF}"),
        ("a.py", 'command = ["polygraphy", "convert", "m.onnx"]\nif half:\n    command.append("--fp16")', 1, f"m.onnx {HALF}"),
        ("a.md", "Polygraphy run has --int8.\n```sh\npolygraphy run m.onnx --trt --fp16\n```", 3, f"m.onnx {HALF}"),
        ("a.py", 'o = {"size": n // 2, "trt_fp16_enable": True}\nInferenceSession("m.onnx", o)', 1, f"m.onnx {HALF}"),
        ("a.py", 'A = """\n"""\no["trt_int8_enable"] = args.int8\nB = """\n"""', 3, f"MODEL.onnx {INT8}"),
        ("a.py", "o = dict(trt_bf16_enable=1, trt_fp16_enable=False)", 1, f"MODEL.onnx {BF16}"),
        ("a.py", 'os.environ["ORT_TENSORRT_FP16_ENABLE"] = "1"', 1, f"MODEL.onnx {HALF}"),
        ("a.cpp", 'void f() { options.trt_fp16_enable = 1; Session s(env, L"m.onnx"); }', 1, f"m.onnx {HALF}"),
        ("a.cpp", 'std::vector<const char*> keys = {\n  "device_id",\n  "trt_fp16_enable"\n};', 3, f"MODEL.onnx {HALF}"),
        ("a.c", 'void f() { setenv("ORT_TENSORRT_FP16_ENABLE", "1", 1); }', 1, f"MODEL.onnx {HALF}"),
        ("a.sh", "docker run -e ORT_TENSORRT_FP16_ENABLE=1 image", 1, f"MODEL.onnx {HALF}"),
        ("a.sh", 'export ORT_TENSORRT_FP16_ENABLE="${HALF:-1}"', 1, f"MODEL.onnx {HALF}"),
        ("a.sh", ': "${ORT_TENSORRT_FP16_ENABLE:=1}"', 1, f"MODEL.onnx {HALF}"),
        ("a.sh", 'onnxruntime_perf_test -e tensorrt -i "trt_fp16_enable|true" m.onnx', 1, f"m.onnx {HALF}"),
        ("a.sh", "echo ORT_TENSORRT_FP16_ENABLE=1 >> .env", 1, f"MODEL.onnx {HALF}"),
        ("a.ps1", '$env:ORT_TENSORRT_FP16_ENABLE = "1"', 1, f"MODEL.onnx {HALF}"),
        ("Dockerfile", "FROM a\nENV ORT_TENSORRT_INT8_ENABLE 1", 2, f"MODEL.onnx {INT8}"),
        (".env", "ORT_TENSORRT_FP16_ENABLE=1", 1, f"MODEL.onnx {HALF}"),
        ("pod.yaml", 'env:\n- name: ORT_TENSORRT_FP16_ENABLE\n  value: "1"', 2, f"MODEL.onnx {HALF}"),
        ("a.json", '{"trt_fp16_enable": true}', 1, f"MODEL.onnx {HALF}"),
        ("a.ipynb", json.dumps({"source": ['o = {"trt_fp16_enable": True}']}), 1, f"MODEL.onnx {HALF}"),
        ("repo/net/config.pbtxt", TRITON % 'key: "precision_mode" value: "FP16"', 4, f"repo/net/1/model.onnx {HALF}"),
        ("net/config.pbtxt", TRITON % 'value: "INT8"\nkey: "precision_mode"' + '\ndefault_model_filename: "a.onnx"', 4, f"net/1/a.onnx {INT8}"),
        ("a.py", 'c = {"gpu_execution_accelerator": [{"parameters": {"precision_mode": "FP16"}}]}', 1, f"MODEL.onnx {HALF}"),
        ("ds/pgie.txt", "[property]\nonnx-file=../m.onnx\n# 0=FP32, 1=INT8, 2=FP16\nnetwork-mode=2\nlayer-device-precision=/a/Div:fp32:gpu;b:fp32:gpu", 4, f"m.onnx {HALF} --exclude /a/Div --exclude b"),
        ("ds/pgie.yml", "property:\n  onnx-file: m.onnx\n  int8-calib-file: c.bin\n  network-mode: 1", 4, f"ds/m.onnx {INT8} --calibration-cache=ds/c.bin"),
        ("tracker.yml", '%YAML:1.0\nReID:\n  networkMode: 0\n  onnxFile: "a.onnx"\nPose:\n  networkMode: 1\n  onnxFile: "b.onnx"', 6, f"b.onnx {HALF}"),
        ("a.py", "torch_tensorrt.compile(m, enabled_precisions={\n  torch.float,\n  torch.half})", 1, f"MODEL.onnx {HALF}"),
        ("a.py", "enabled_precisions = {torch.half, torch.int8}\ncompile(m, enabled_precisions=enabled_precisions)", 1, f"MODEL.onnx {INT8}"),
        ("a.py", 'kind = torch.bfloat16\ntorch.compile(m, options={"enabled_precisions": {kind}})', 2, f"MODEL.onnx {BF16}"),
        ("a.py", "torch_tensorrt.compile(m, enabled_precisions={args.dtype})", 1, f"MODEL.onnx {HALF}"),
        ("a.py", "torch_tensorrt.compile(m, enabled_precisions=PRECISIONS)", 1, f"MODEL.onnx {HALF}"),
        ("a.py", "compile(m, enabled_precisions={torch.half}, use_explicit_typing=False)", 1, f"MODEL.onnx {HALF}"),
        ("a.cpp", "void f() { spec.enabled_precisions.insert(torch::kF16); }", 1, f"MODEL.onnx {HALF}"),
        ("a.sh", 'torchtrtc a.ts b.ts "(1,3)" -p f16', 1, f"MODEL.onnx {HALF}"),
    ],
)  # fmt: skip
def test_a_lost_precision_is_listed_with_its_run_line(listed, name, text, line, run):
    assert listed(name, text) == ([line], [run])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.py", f"{BUILD}if {OLD}:\n    {FP16}  # castguard: ignore"),
        ("a.py", f"{BUILD}if {OLD}:\n    config.clear_flag(trt.BuilderFlag.FP16)"),
        ("a.py", f"{BUILD.replace('m.onnx', 'm.castguard/model.onnx')}if {OLD}:\n    {FP16}"),
        ("a.py", f"import castguard\n{BUILD}if {OLD}:\n    {FP16}\nelse:\n    castguard.run('m.onnx', data)"),
        ("a.sh", "if [ $TRT_MAJOR -lt 11 ]; then F=--fp16; else castguard run m.onnx; fi\ntrtexec --onnx=$M $F"),
        ("a.sh", "if [ $TRT_MAJOR -lt 11 ]; then train --fp16; fi\ntrtexec --loadEngine=e"),
        ("a.sh", "polygraphy convert m.onnx --fp-to-fp16 -o h.onnx\ntrain --fp16"),
        ("a.sh", "polygraphy run $M --trt\npython train.py \\\n  --fp16"),
        ("a.sh", '# polygraphy run m.onnx --trt --fp16\necho "polygraphy run m.onnx --trt --fp16"'),
        ("a.sh", "export ORT_TENSORRT_FP16_ENABLE=0\ntest ${ORT_TENSORRT_INT8_ENABLE:-0} = 1"),
        ("a.py", '"""Set trt_fp16_enable=True."""\nget("ORT_TENSORRT_FP16_ENABLE", "1")  # trt_fp16_enable=1'),
        ("a.py", 'o = {"trt_fp16_enable": True}\nInferenceSession("m.castguard/model.onnx", o)'),
        ("a.cpp", "void f() { o.trt_fp16_enable = 0; /* o.trt_int8_enable = 1; */ if (o.trt_bf16_enable == 1) g(); }"),
        ("pod.yaml", 'env:\n- name: ORT_TENSORRT_FP16_ENABLE\n  value: "0"'),
        ("a.md", "Set `trt_fp16_enable`, or network-mode=2."),
        ("config.pbtxt", TRITON % 'key: "precision_mode" value: "FP32"'),
        ("a.py", 'other_runtime.compile(precision_mode="FP16")'),
        ("pgie.txt", "[property]\nnetwork-mode=0\n#network-mode=2"),
        ("pgie.txt", "[property]\nnetwork-mode=2\nstrongly-typed=1"),
        ("compose.yml", "network_mode: host"),
        ("a.py", "compile(m, enabled_precisions={torch.float32})\ndef f(enabled_precisions: set[dtype] = None): ..."),
        ("a.py", "compile(m, enabled_precisions={torch.half}, enable_autocast=True)"),
    ],
)  # fmt: skip
def test_nothing_is_listed_where_nothing_is_lost(listed, name, text):
    assert listed(name, text) == ([], [])


def test_a_setting_is_not_lost_on_tensorrt_10(listed):
    assert listed("pgie.txt", "network-mode=2", "--trt-version", "10.16") == ([], [])


@pytest.mark.parametrize(
    ("version", "runs"), [("11.0", []), ("11.4.1", [f"MODEL.onnx {HALF} --target dla-orin"])]
)
def test_a_dla_setting_waits_for_11_4_1(listed, version, runs):
    assert listed("pgie.txt", "network-mode=2\nenable-dla=1", "--trt-version", version) == (
        [1],
        runs,
    )


def test_triton_serves_its_latest_version(listed):
    for version in ("2", "10"):
        Path("net", version).mkdir(parents=True)
    _, runs = listed("net/config.pbtxt", TRITON % 'key: "precision_mode" value: "FP16"')
    assert runs == [f"net/10/model.onnx {HALF}"]
