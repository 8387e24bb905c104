"""RapidOCR's own pipeline on castguard's conversions of its two models, against FP32.

It needs rapidocr-onnxruntime, which `make bench` installs in a folder of its own.
"""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import castguard
from benchmarks.bench import Bench, Kept, Key, Table
from models import ocr
from models.zoo import paths


class Line(NamedTuple):
    corners: Any
    text: str
    score: float


def converted(name: str, out: Path) -> castguard.SimulatedSession:
    files = paths(name)
    castguard.run(
        files.model,
        files.calib,
        out / name,
        converter="builtin",
        backends=["simulate"],
        verify="final",
        probes=False,
    )
    return castguard.SimulatedSession(out / name / "model.onnx")


def rows(bench: Bench) -> list[Key]:
    return [("result",)] if {"ocr-det", "ocr-rec"} <= set(bench.models) else []


def measure(bench: Bench, key: Key, folder: Path) -> dict[str, Any]:
    from rapidocr_onnxruntime import RapidOCR  # type: ignore[import-not-found]

    pipeline, pages = RapidOCR(), ocr.pages("test", printed=8)

    def read() -> list[list[Line]]:
        return [[Line(*line) for line in pipeline(page)[0] or ()] for page in pages]

    expected = read()
    pipeline.text_det.infer.session = converted("ocr-det", folder)
    pipeline.text_rec.session.session = converted("ocr-rec", folder)
    got = read()
    pairs, changes = [], []
    for ours, theirs in zip(expected, got, strict=True):
        left = list(theirs)
        for line in ours:
            if same := [other for other in left if other.text == line.text]:
                pairs.append((line, same[0]))
                left.remove(same[0])
            else:
                changes.append(f"FP32 only: {line.text!r} ({line.score:.3f})")
        changes += [f"FP16 only: {line.text!r} ({line.score:.3f})" for line in left]
    return {
        "pages": len(pages),
        "lines": [sum(map(len, side)) for side in (expected, got)],
        "equal": len(pairs),
        "scores": max(abs(float(a.score - b.score)) for a, b in pairs),
        "corners": max(np.abs(np.subtract(a.corners, b.corners)).max() for a, b in pairs),
        "changes": changes,
    }


def tables(kept: Kept) -> dict[str, Table]:
    [result] = kept.values()
    cells = [result["pages"], *result["lines"], result["equal"]]
    cells += [f"{result['scores']:.2g}", f"{result['corners']:g} px"]
    header = [
        "images",
        "lines in FP32",
        "lines in FP16",
        "equal",
        "their scores within",
        "their corners within",
    ]
    return {"rapidocr": [header, list(map(str, cells))]}
