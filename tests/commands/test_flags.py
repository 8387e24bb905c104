"""Flags that need hardware, an extra or a cluster to do anything are at least parsed."""

import shlex

import pytest

from castguard.commands.cli.main import build_parser

PROFILE = "--min-shapes x:1x32 --opt-shapes x:2x32 --max-shapes x:8x32"
TRTEXEC_PROFILE = "--minShapes=x:1x32 --optShapes=x:2x32 --maxShapes=x:8x32"
ENGINES = [
    *(
        PROFILE,
        TRTEXEC_PROFILE,
        "--shape x:1x32",
        "--shapes 'a:0':scalar,b:2",
        "--plugin a.so",
        "--tf32",
    ),
    *("--backend-timeout 5", "--dla-core 1", "--gpu-fallback", "--no-gpu-fallback"),
]


def choices(flag, values):
    return [f"{flag} {value}" for value in values.split()]


TARGETS = choices("--target", "tensorrt onnxruntime dla-orin dla-woa")
BUILDERS = choices("--builder", "tensorrt tensorrt-rtx")
BACKENDS = choices("--backend", "simulate tensorrt tensorrt-rtx ort-cuda ort-webgpu")
PARSED = {
    "run m.onnx": [
        *(*ENGINES, *TARGETS, *BUILDERS, *BACKENDS, "--build"),
        *choices("--precision", "fp16 bf16"),
        *choices("--converter", "auto autocast builtin"),
        *choices("--quantize", "int8 fp8"),
        *choices("--overflow", "saturate flag assert none"),
        *choices("--verify", "each final"),
    ],
    "check a.onnx b.onnx": [*ENGINES, *BACKENDS, "--output out"],
    "build a.onnx b.onnx --output out": [
        *ENGINES,
        *TARGETS,
        *BUILDERS,
        *choices("--precision", "fp32 fp16 bf16 int8 fp8"),
    ],
    "nightly c.toml": ["--scheduler ADDRESS", "--jobs 2", "--output out"],
    "doctor": ["--json", "--debug"],
}


@pytest.mark.parametrize("start", PARSED)
def test_every_choice_is_parsed_into_its_option(start):
    parser = build_parser()
    plain = vars(parser.parse_args(start.split()))
    for flags in PARSED[start]:
        parsed = vars(parser.parse_args(shlex.split(f"{start} {flags}")))
        changed = {
            name: value for name, value in parsed.items() if (name, value) not in plain.items()
        }
        assert len(changed) == flags.count("--"), flags
        if len(words := flags.split()) == 2 and ":" not in words[1]:
            assert words[1] in str(*changed.values()), flags
