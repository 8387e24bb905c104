"""Set the speed estimate beside published TensorRT latencies, on rebuilt networks.

A row fails if a published speed-up is outside the tolerance that its estimate is given with.
"""

import tempfile
from pathlib import Path
from typing import Any

from benchmarks import rebuilt
from benchmarks.bench import Bench, Kept, Key, Table
from benchmarks.published import PUBLISHED, Published
from castguard.base.formats.target import Speed

# The options of each kind of row. Only the compiled FP32 engine needs the probes.
_KINDS: dict[str, dict[str, Any]] = {
    "predicted": {"probes": False},
    "compiled": {"backends": ["tensorrt-rtx"]},
    "int8": {"probes": False, "quantize": "int8"},
}


def speed_of(row: Published, kind: str, folder: Path) -> Speed:
    result, _ = rebuilt.convert(row.network, row.batch, folder, gpu=row.gpu, **_KINDS[kind])
    speed = result.report.speed
    if speed is None or (speed.engine.source == "compiled") != (kind == "compiled"):
        raise RuntimeError(f"{row.network} has no {kind} kernels: {result.report.warnings}")
    return speed


def _key(row: Published, kind: str) -> Key:
    return row.network, str(row.batch), row.gpu.replace(" ", "-"), kind


def rows(bench: Bench) -> list[Key]:
    """Engines are compiled only where an FP16 speed-up is published."""
    return [_key(row, k) for k in _KINDS for row in PUBLISHED if row.fp32 or k != "compiled"]


def measure(bench: Bench, key: Key, folder: Path) -> dict[str, Any]:
    kind = key[-1]
    row = next(each for each in PUBLISHED if _key(each, kind) == key)
    with tempfile.TemporaryDirectory() as scratch:
        speed = speed_of(row, kind, Path(scratch))
    published = _published_gain(row, kind)
    least, most = (kind == "int8" and speed.quantization_gain) or speed.estimated_gain
    return {
        "fp32_ms": speed.estimated_fp32_latency_ms,
        "ms": speed.estimated_latency_ms,
        "gain": (least + most) / 2,
        "fault": published is not None and not least <= published <= most,
    }


def _published_gain(row: Published, kind: str) -> float | None:
    if kind == "int8":
        return row.fp16 / row.int8
    return row.fp32 / row.fp16 if row.fp32 else None


def _beside(published: float | None, found: dict[str, Any] | None, figure: str) -> str:
    """Return the estimate and how far it is from the published figure, in bold for a fault."""
    if published is None:
        return ""
    if found is None:
        return "not run"
    text = f"{found[figure]:.2f} ({found[figure] / published - 1:+.0%})"
    return f"**{text}**" if figure == "gain" and found["fault"] else text


def tables(kept: Kept) -> dict[str, Table]:
    which = ["network", "batch", "GPU", "use"]
    gains = [[*which, "FP16 over FP32", "predicted", "compiled"]]
    times = [[*which, "FP32", "estimate", "FP16", "estimate", "INT8 over FP16", "estimate"]]
    for row in PUBLISHED:
        predicted, compiled, int8 = (kept.get(_key(row, kind)) for kind in _KINDS)
        name = [row.network, str(row.batch), row.gpu, "fitted" if row.is_fitted else "kept aside"]
        if gain := _published_gain(row, "predicted"):
            estimates = (_beside(gain, each, "gain") for each in (predicted, compiled))
            gains.append([*name, f"{gain:.2f}", *estimates])
        figures = (
            (row.fp32, predicted, "fp32_ms"),
            (row.fp16, predicted, "ms"),
            (_published_gain(row, "int8"), int8, "gain"),
        )
        pairs = ((f"{each[0]:.2f}" if each[0] else "", _beside(*each)) for each in figures)
        times.append([*name, *(cell for pair in pairs for cell in pair)])
    return {"estimate-gains": gains, "estimate-latencies": times}
