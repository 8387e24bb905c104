"""`castguard migrate`: from parsed flags to the migration, and from its result to the screen."""

import argparse
import json
import sys
from pathlib import Path

from castguard.base.text import printable
from castguard.commands.migrate.migration import migrate
from castguard.commands.migrate.summary import summary_lines


def execute(arguments: argparse.Namespace) -> bool:
    """Returns False when a file had to be left alone or, with --check, when anything is left."""
    paths = [Path(path) for path in arguments.paths]
    migration = migrate(paths, arguments.trt_version, arguments.write, arguments.skip)
    if arguments.json:
        # Unlike pydantic, json can write the surrogates that stand for bytes which are not UTF-8.
        print(json.dumps(migration.model_dump(), indent=1))
    else:
        diff = "".join(file.diff for file in migration.files)
        if sys.stdout.isatty():
            diff = "\n".join(printable(line.rstrip("\r").expandtabs()) for line in diff.split("\n"))
        summary = "\n".join(map(printable, summary_lines(migration)))
        # As bytes, so that the diff keeps each file's encoding and line ends.
        sys.stdout.buffer.write(
            f"{diff}{summary}\n".lstrip("\n").encode("utf-8", "surrogateescape")
        )
    return migration.is_done if arguments.check else not migration.count("left alone")
