"""Compare an outcome with its baseline: what got worse, and what is different."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from castguard.base.formats.nightly import JobOutcome
from castguard.base.text import fine_error_text, hash_text, latency_text, one_line, percent
from castguard.commands.nightly.config import Tolerances

# Smaller rises are noise: FP32 sums in another order, and the jitter of a kernel launch.
_LEAST_ERROR_RISE = 1e-6
_LEAST_LATENCY_RISE_MS = 0.05
# A near-tie that flips moves a task's figure by this much.
_LEAST_RATIO_RISE = 0.1
_FILES = {"model": "model file", "calib": "calibration data", "validation": "validation data"}


def regressions(baseline: JobOutcome, now: JobOutcome, allowed: Tolerances) -> Iterator[str]:
    if not now.backends:
        return
    for name, old in baseline.backends.items():
        if (new := now.backends.get(name)) is None:
            if _backends_asked(baseline) == _backends_asked(now):
                yield f"it no longer runs on {name}"
            continue
        if old.task_ratio is not None and new.task_ratio is not None:
            if _rose(old.task_ratio, new.task_ratio, allowed.error, _LEAST_RATIO_RISE):
                before, after = percent(old.task_ratio), percent(new.task_ratio)
                yield f"on {name} it uses {after} of its task's limits, up from {before}"
        elif _rose(old.error, new.error, allowed.error, _LEAST_ERROR_RISE):
            before, after = fine_error_text(old.error), fine_error_text(new.error)
            yield f"error on {name} rose from {before} to {after}"
        if _rose(old.latency_ms, new.latency_ms, allowed.latency, _LEAST_LATENCY_RISE_MS):
            before, after = latency_text(old.latency_ms), latency_text(new.latency_ms)
            yield f"latency on {name} rose from {before} to {after}"
    old_share, new_share = baseline.low_precision_share, now.low_precision_share
    if old_share is not None and new_share is not None and old_share - new_share > allowed.share:
        before, after = percent(old_share), percent(new_share)
        yield f"{now.precision.upper()} share fell from {before} to {after}"


def changes(baseline: JobOutcome, now: JobOutcome) -> Iterator[str]:
    old, new = baseline.provenance, now.provenance
    # A process that died early has told nothing about its files and tools.
    if not new.versions:
        return
    yield from _differences(_hashes(old.hashes), _hashes(new.hashes), "absent")
    yield from _differences(_written(old.settings), _written(new.settings), "default")
    yield from _differences(old.versions, new.versions, "absent")
    if baseline.host != now.host:
        yield _change("host", baseline.host, now.host)
    for name, version in baseline.backend_versions.items():
        if (current := now.backend_versions.get(name, version)) != version:
            yield _change(f"backend {name}", version, current)


def _rose(old: float | None, new: float | None, fraction: float, least: float) -> bool:
    return old is not None and new is not None and new - old > max(least, old * fraction)


def _backends_asked(outcome: JobOutcome) -> set[str]:
    return set(outcome.provenance.settings.get("backends", ()))


def _hashes(hashes: Mapping[str, str]) -> dict[str, str]:
    return {_FILES.get(key, f"{key} file"): hash_text(digest) for key, digest in hashes.items()}


def _written(settings: Mapping[str, Any]) -> dict[str, str]:
    return {
        f"option {key}": json.dumps(value, ensure_ascii=False, sort_keys=True)
        for key, value in settings.items()
    }


def _differences(old: Mapping[str, str], new: Mapping[str, str], missing: str) -> Iterator[str]:
    for key in {**old, **new}:
        if old.get(key) != new.get(key):
            yield _change(key, old.get(key, missing), new.get(key, missing))


def _change(what: str, before: str, after: str) -> str:
    return f"{what} ({one_line(before, 80)} -> {one_line(after, 80)})"
