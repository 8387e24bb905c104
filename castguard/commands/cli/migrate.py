"""`castguard migrate`: print the diff, and then a summary that `git apply` and `patch` ignore."""

import argparse
import json
import sys
from collections.abc import Iterator
from pathlib import Path

from castguard.base.formats.migration import Migration
from castguard.base.text import counted, printable
from castguard.commands.migrate.findings import DATA, UNKNOWN_CACHE, UNKNOWN_MODEL
from castguard.commands.migrate.migration import migrate


def execute(arguments: argparse.Namespace) -> bool:
    """Return False when a file had to be left alone or, with --check, when anything is left."""
    paths = [Path(path) for path in arguments.paths]
    migration = migrate(paths, arguments.trt_version, arguments.write, arguments.skip)
    if arguments.json:
        # Unlike pydantic, json can write the surrogates that stand for bytes which are not UTF-8.
        print(json.dumps(migration.model_dump(), indent=1))
    else:
        diff = "".join(file.diff for file in migration.files)
        if sys.stdout.isatty():
            diff = "\n".join(printable(line.rstrip("\r").expandtabs()) for line in diff.split("\n"))
        summary = "\n".join(map(printable, _summary_lines(migration)))
        # As bytes, so that the diff keeps each file's encoding and line ends.
        sys.stdout.buffer.write(
            f"{diff}{summary}\n".lstrip("\n").encode("utf-8", "surrogateescape")
        )
    return migration.is_done if arguments.check else not migration.count("left alone")


def _summary_lines(migration: Migration) -> Iterator[str]:
    if any(file.builds for file in migration.files):
        yield from _build_lines(migration)
    left = [(file, item) for file in migration.files for item in file.left]
    yield from ["", "To do by hand:"] if left else []
    for file, item in left:
        yield f"  {file.path}:{item.line}: {item.problem}"
        yield f"    {item.advice}"
    yield ""
    for file in migration.files:
        if file.status in ("changed", "would change") and not file.diff:
            yield f"{file.path}: {file.status}, but a diff cannot show UTF-16."
    if migration.kept:
        yield f"The files that lost pins are kept as they were in {migration.kept}."
    yield _verdict(migration)


def _build_lines(migration: Migration) -> Iterator[str]:
    builds = [(file, build) for file in migration.files for build in file.builds]
    yield ""
    yield "Without their flags, these builds run in the model's own types, which may be FP32."
    yield "Put the precision in the graph, then build from NAME.castguard/model.onnx:"
    for file, build in builds:
        yield f"  {file.path}:{build.line}"
        yield from (f"    {line}" for line in build.run)
    lines = " ".join(line for _, build in builds for line in build.run)
    model = f", and {UNKNOWN_MODEL} for the model" if UNKNOWN_MODEL in lines else ""
    yield f"  {DATA} stands for sample inputs{model}."
    if UNKNOWN_CACHE in lines:
        yield f"  {UNKNOWN_CACHE} stands for the calibrator's cache. Without one, leave that out."
    if "--quantize" in lines:
        yield "  Leave out --quantize for a model that already has Q/DQ pairs."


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
