"""How time and memory grow with samples, image size, weights and nodes."""

import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.bench import Bench, Kept, Key, Table
from benchmarks.usage import Usage, compile_castguard, usage_cell, usage_of

_RUNS = {
    "samples-8": "5 convolutions, 8 samples of 224x224",
    "samples-80": "5 convolutions, 80 samples of 224x224",
    "image-1024": "5 convolutions, 4 samples of 1024x1024",
    "inference-1024": "the same in plain ONNX Runtime inference",
    "megabytes-2500": "2.5 GB of weights",
    "nodes-5000": "5,000 nodes",
    "nodes-50000": "50,000 nodes",
}
_PLAIN_INFERENCE = """
import sys, numpy, onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1], providers=["CPUExecutionProvider"])
for row in numpy.load(sys.argv[2])["t0"]:
    session.run(None, {"t0": row[None]})
"""


def rows(bench: Bench) -> list[Key]:
    return [(run,) for run in _RUNS]


def measure(bench: Bench, key: Key, folder: Path) -> Usage:
    kind, size = key[0].split("-")
    compile_castguard()
    with tempfile.TemporaryDirectory() as scratch:
        generate = ["benchmarks.generate", "image" if kind == "inference" else kind, size, scratch]
        subprocess.run([sys.executable, "-m", *generate], check=True)
        model, data, out = (Path(scratch, name) for name in ("model.onnx", "calib.npz", "out"))
        command: list[str | Path] = ["-c", _PLAIN_INFERENCE, model, data]
        if kind != "inference":
            command = ["-m", "castguard", "run", model, "--calib", data, "-o", out]
            command += ["--backend", "simulate"]
        command = [sys.executable, *command]
        return usage_of(command, folder / "log.txt", bench.timeout, out / "report.json")


def tables(kept: Kept) -> dict[str, Table]:
    found = ([title, usage_cell(kept[run,])] for run, title in _RUNS.items() if (run,) in kept)
    return {"scale": [["run", "wall time, CPU time, memory"], *found]}
