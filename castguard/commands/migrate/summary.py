"""The text that follows the diff. `git apply` and `patch` pass over it."""

from collections.abc import Iterator
from pathlib import Path

from castguard.base.formats.migration import Migration
from castguard.base.text import counted
from castguard.commands.migrate.intent import DATA, UNKNOWN_MODEL


def summary_lines(migration: Migration) -> Iterator[str]:
    yield from _build_lines(migration)
    yield from _leftover_lines(migration)
    yield ""
    for file in migration.files:
        if file.status in ("changed", "would change") and not file.diff:
            yield f"{file.path}: {file.status}, but a diff cannot show UTF-16."
    yield _verdict(migration)


def _build_lines(migration: Migration) -> Iterator[str]:
    builds = [(file, build) for file in migration.files for build in file.builds]
    if not builds:
        return
    yield ""
    yield "Without their flags, these builds run in the model's own types, which may be FP32."
    yield "Put the precision in the graph, then build from NAME.castguard/model.onnx:"
    for file, build in builds:
        yield f"  {file.path}:{build.line}"
        yield from (f"    {line}" for line in build.run)
    lines = " ".join(line for _, build in builds for line in build.run)
    model = f", and {UNKNOWN_MODEL} for the model" if UNKNOWN_MODEL in lines else ""
    yield f"  {DATA} stands for sample inputs{model}."
    if "--quantize" in lines:
        yield "  Leave out --quantize for a model that already has Q/DQ pairs."


def _leftover_lines(migration: Migration) -> Iterator[str]:
    left = [(file, item) for file in migration.files for item in file.left]
    if left:
        yield from ["", "To do by hand:"]
    for file, item in left:
        yield f"  {file.path}:{item.line}: {item.problem}"
        yield f"    {item.advice}"


def _verdict(migration: Migration) -> str:
    parts = [
        f"{counted(count, 'file')} {status}"
        for status in ("changed", "would change", "left alone")
        if (count := migration.count(status))
    ]
    if left := sum(len(file.left) for file in migration.files):
        parts.append(f"{counted(left, 'thing')} to do by hand")
    verdict = (
        f"Read {counted(migration.files_read, 'file')} for TensorRT {migration.trt_version}: "
        f"{', '.join(parts) or 'nothing to migrate'}."
    )
    if parts and Path(migration.root) != Path.cwd():
        verdict += f" Paths are relative to {migration.root}."
    return verdict + (" Add --write to change them." if migration.count("would change") else "")
