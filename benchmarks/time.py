"""The time and memory of castguard beside AutoCast's, model by model."""

import statistics
import sys
from pathlib import Path

from benchmarks.bench import Bench, Kept, Key, Table, grid
from benchmarks.usage import FIGURES, Usage, compile_castguard, usage_cell, usage_of
from castguard.base.text import counted
from models.zoo import ZOO, paths

FLAGS = {
    "simulate": ["--backend", "simulate"],
    "default": [],
}
_COLUMNS = {
    tool: f"`{' '.join(flags)}`" if flags else "no flags" for tool, flags in FLAGS.items()
} | {"autocast": "AutoCast"}


def rows(bench: Bench) -> list[Key]:
    return [(name, tool) for name in bench.models for tool in _COLUMNS]


def measure(bench: Bench, key: Key, folder: Path) -> Usage:
    """Convert a model into `folder`/out, with one of castguard's FLAGS or with a peer."""
    (name, tool), out, log = key, folder / "out", folder / "log.txt"
    files = paths(name)
    if tool in FLAGS:
        compile_castguard()
        run: list[str | Path] = ["castguard", "run", files.model, "--calib", files.calib, "-o", out]
        command = [sys.executable, "-m", *run, *FLAGS[tool]]
        return usage_of(command, log, bench.timeout, out / "report.json")
    out.mkdir()
    run = ["benchmarks.peers", tool, files.model, files.calib, out / "model.onnx"]
    return usage_of([sys.executable, "-m", *run], log, bench.timeout)


def _timed(kept: Kept, name: str, tool: str) -> bool:
    return (name, tool) in kept and "failure" not in kept[name, tool]


def _compared(kept: Kept, tool: str) -> list[str]:
    return [name for name in ZOO if _timed(kept, name, tool) and _timed(kept, name, "autocast")]


def _means(kept: Kept, tool: str) -> list[float]:
    pairs = [(kept[name, tool], kept[name, "autocast"]) for name in _compared(kept, tool)]
    return [statistics.geometric_mean(a[f] / b[f] for a, b in pairs) for f in FIGURES]


def _slower(kept: Kept, tool: str) -> list[str]:
    return [
        name
        for name in ZOO
        if (name, tool) in kept
        and _timed(kept, name, "autocast")
        and kept[name, tool]["seconds"] > kept[name, "autocast"]["seconds"]
    ]


def tables(kept: Kept) -> dict[str, Table]:
    means = [["castguard with", "models", "wall", "CPU", "memory", "slower than AutoCast on"]]
    for tool in FLAGS:
        if names := _compared(kept, tool):
            ratios = (f"{mean:.2f}" for mean in _means(kept, tool))
            slower = ", ".join(_slower(kept, tool)) or "none"
            means.append([_COLUMNS[tool], f"{len(names)} of {len(ZOO)}", *ratios, slower])
    return {"time": grid(kept, _COLUMNS, usage_cell), "time-means": means}


def headline(kept: Kept) -> str | None:
    parts = []
    for tool in reversed(FLAGS):
        if _compared(kept, tool):
            wall, _, memory = _means(kept, tool)
            slower = counted(len(_slower(kept, tool)), "model")
            parts.append(f"{wall:.2f} and {memory:.2f} with {_COLUMNS[tool]} (slower on {slower})")
    if not parts:
        return None
    return (
        "**Time and memory** of a checked run, relative to ModelOpt AutoCast's unchecked one: "
        f"{'; '.join(parts)}. These are geometric means over the {len(_compared(kept, 'default'))} "
        "models of the zoo that AutoCast converts, without a GPU."
    )
