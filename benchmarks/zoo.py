"""Convert the zoo with castguard and its peers, and judge every result on unseen data.

Each result is kept under --out, so an interrupted benchmark goes on where it stopped.
"""

import argparse
import json
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from benchmarks.measure import measure
from models.zoo import ZOO, paths

DEFAULT_OUT = Path("build/bench")
CASTGUARD = {"castguard": "builtin", "castguard-autocast": "autocast"}
TOOLS = (*CASTGUARD, "autocast", "autocast-65504", "ort-float16", "auto-mixed-precision")


def convert(name: str, tool: str, folder: Path, timeout: float) -> dict[str, Any]:
    files = paths(name)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    command: list[str | Path] = [sys.executable, "-m"]
    if tool in CASTGUARD:
        command += ["castguard", "run", files.model, "--calib", files.calib, "-o", folder]
        command += ["--converter", CASTGUARD[tool], "--backend", "simulate"]
    else:
        command += ["benchmarks.peers", tool, files.model, files.calib, folder / "model.onnx"]
    usage = measure(command, folder / "log.txt", timeout)
    result: dict[str, Any] = usage._asdict()
    if usage.status:
        result["failure"] = f"over {timeout:g} s" if usage.seconds >= timeout else "fails"
    return result


def judge(name: str, folder: Path) -> dict[str, Any]:
    # In a process of its own: a child's peak memory starts from its parent's size.
    files = paths(name)
    command = [
        sys.executable,
        "-m",
        "benchmarks.judge",
        files.model,
        folder / "model.onnx",
        files.test,
    ]
    verdict: dict[str, Any] = json.loads(subprocess.check_output(list(map(str, command))))
    return verdict


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(ZOO))
    parser.add_argument("--tools", nargs="*", default=TOOLS, choices=TOOLS)
    parser.add_argument("--again", action="store_true", help="do not reuse earlier results")
    parser.add_argument("--no-judge", action="store_true", help="only convert")
    parser.add_argument("--timeout", type=float, default=900, help="seconds for one conversion")
    parser.add_argument("--out", type=Path, default=DEFAULT_OUT)
    arguments = parser.parse_args()
    for name in arguments.models:
        for tool in arguments.tools:
            folder = arguments.out / name / tool
            record = folder / "result.json"
            is_kept = record.exists() and not arguments.again
            result = (
                json.loads(record.read_text())
                if is_kept
                else convert(name, tool, folder, arguments.timeout)
            )
            is_judged = tool != "castguard-autocast" and not arguments.no_judge
            if is_judged and not result.keys() & {"failure", "error"}:
                result |= judge(name, folder)
            record.write_text(json.dumps(result))
            print(name, tool, result, file=sys.stderr, flush=True)


if __name__ == "__main__":
    main()
