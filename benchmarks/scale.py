"""How time and memory grow with samples, image size, weights and nodes."""

import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.measure import Usage, measure

TIMEOUT = 1800
PLAIN_INFERENCE = """
import sys, numpy, onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1], providers=["CPUExecutionProvider"])
for row in numpy.load(sys.argv[2])["t0"]:
    session.run(None, {"t0": row[None]})
"""


def on_generated(kind: str, size: int, convert: bool = True) -> Usage:
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        subprocess.run(
            [sys.executable, "-m", "benchmarks.generate", kind, str(size), folder], check=True
        )
        model, data, log = folder / "model.onnx", folder / "calib.npz", folder / "log.txt"
        command: list[str | Path] = ["-c", PLAIN_INFERENCE, model, data]
        if convert:
            command = ["-m", "castguard", "run", model, "--calib", data, "-o", folder / "out"]
            command += ["--converter", "builtin", "--backend", "simulate"]
        usage = measure([sys.executable, *command], log, TIMEOUT)
        if usage.status:
            sys.exit(log.read_text())
        return usage


def row(label: str, usage: Usage) -> None:
    print(f"| {label} | {usage.seconds:.1f} s | {usage.peak_bytes / 1e9:.2f} GB |", flush=True)


def main() -> None:
    print("| run | time | peak memory |\n| --- | --- | --- |")
    for samples in (8, 80):
        row(f"5 convolutions, {samples} samples of 224x224", on_generated("samples", samples))
    row("5 convolutions, 4 samples of 1024x1024", on_generated("image", 1024))
    row("the same in plain ONNX Runtime inference", on_generated("image", 1024, convert=False))
    row("2.5 GB of weights", on_generated("megabytes", 2500))
    for nodes in (5_000, 50_000):
        row(f"{nodes:,} nodes", on_generated("nodes", nodes))


if __name__ == "__main__":
    main()
