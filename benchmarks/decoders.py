"""The zoo's decoders, converted with no flags, and their greedy decodes."""

import math
from pathlib import Path
from typing import Any

import castguard
from benchmarks.accuracy import conversion
from benchmarks.bench import Bench, Kept, Key, Table
from castguard.base.text import error_text
from castguard.report.shared_view import decode_lines

_DECODERS = ("smollm2-kv", "whisper-dec")


def rows(bench: Bench) -> list[Key]:
    return [(name,) for name in _DECODERS if name in bench.models]


def measure(bench: Bench, key: Key, folder: Path) -> dict[str, Any]:
    model, ending = conversion(bench, (*key, "default"))
    if model is None:
        return {"cells": [ending["failure"], "", "", "", ""], "fault": True}
    report = castguard.load_report(model.parent / "report.json")
    checks = [stage.checks for stage in report.stages if stage.checks][-1]
    cells = [
        "pass" if report.passed else "**fail**",
        error_text(report.error),
        f"{math.floor((report.low_precision_share or 0) * 100)}%",
        "; ".join(text for _, text in decode_lines(checks)),
        ", ".join(f"{check.backend}: {check.status}" for check in checks[1:]),
    ]
    return {"cells": cells, "fault": not report.passed}


def tables(kept: Kept) -> dict[str, Table]:
    header = ["model", "verdict", "error", "FP16 share", "decode", "engine"]
    return {"decoders": [header, *([*key, *row["cells"]] for key, row in kept.items())]}


def headline(kept: Kept) -> None:
    return None
