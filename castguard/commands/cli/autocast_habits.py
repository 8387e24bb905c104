"""Do for AutoCast's command line what AutoCast would, and say where castguard differs."""

import argparse
import filecmp
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from castguard.base.errors import InputError, explaining_disk_faults
from castguard.base.files import check_destination
from castguard.base.options import DEFAULTS
from castguard.base.patterns import matching
from castguard.commands.cli.autocast_flags import IDLE, LISTS
from castguard.commands.output import MODEL
from castguard.commands.run import Result
from castguard.graph import walk
from castguard.graph.load import ModelFile
from castguard.graph.save import save_model


class AutoCastHabits:
    """Handles AutoCast's flags. `folder` is the run's output; AutoCast's model file is a copy."""

    def __init__(self, arguments: argparse.Namespace, model: Path) -> None:
        self._arguments, self._model = arguments, model
        self.notes = [
            f"{flag} has no effect: {reason}."
            for flag, (_, reason) in IDLE.items()
            if flag[2:] in arguments
        ]
        named = arguments.output_path and Path(arguments.output_path)
        is_file = named and named.suffix.lower() == ".onnx"
        self._file: Path | None = named if is_file else None
        beside = named.with_suffix(".castguard") if is_file else named
        self.folder = Path(arguments.output or beside or f"{model.stem}.castguard")
        if self._file:
            self._require_free(self._file)
        elif arguments.onnx_path and not (named or arguments.output):
            self._file = self._usual_file()

    def _require_free(self, file: Path) -> None:
        check_destination(file, "--output_path")
        if file.exists() and self._model.exists() and file.samefile(self._model):
            cause = f"the output would replace the input {self._model}"
            raise InputError(cause, "Give --output_path another name.")

    def _usual_file(self) -> Path | None:
        """Return AutoCast's default output path, or None if someone else's file is there."""
        precision = getattr(self._arguments, "precision", DEFAULTS.precision)
        file, earlier = (
            self._model.parent / f"{self._model.stem}.{precision}.onnx",
            self.folder / MODEL,
        )
        is_ours = not file.exists() or (earlier.exists() and filecmp.cmp(file, earlier, False))
        if is_ours and os.access(file.parent, os.W_OK):
            return file
        self.notes.append(f"AutoCast would have written {file}. To do that, give --output_path.")
        return None

    def add_lists(self, options: dict[str, Any]) -> None:
        """Add AutoCast's node lists to `options`. As there, an unknown name is no error."""
        given = {flag: getattr(self._arguments, flag[2:], []) for flag in LISTS}
        nodes = walk.all_nodes(ModelFile(self._model).graph) if any(given.values()) else []
        names, op_types = [node.name for node in nodes], sorted({node.op for node in nodes})
        for flag, (_, option) in LISTS.items():
            for pattern in given[flag]:
                if option.endswith("_op"):
                    found = matching(f"^(?:{pattern})$", op_types, flag)
                else:
                    found = matching(pattern, names, flag)
                if found:
                    options[option] = [*options.get(option, ()), pattern]
                else:
                    self.notes.append(f"{flag} {pattern!r} matches nothing in the model.")

    def finish(self, result: Result) -> Iterator[tuple[str, str]]:
        """Write the model file. Yields the lines that end the summary."""
        arguments, file = self._arguments, self._file
        is_told = any(name in arguments for name in ("low_precision_io", "io_type", "plan"))
        if result.passed and arguments.onnx_path and not is_told:
            self.notes.append(
                "Inputs and outputs keep their types, where AutoCast would have lowered them. "
                "--low-precision-io does that."
            )
        if file and result.model_path:
            with explaining_disk_faults(file):
                file.parent.mkdir(parents=True, exist_ok=True)
                # Not a plain copy: the name of external weights follows the model's.
                written = save_model(ModelFile(result.model_path).graph, file)
            yield "Wrote", ", ".join(map(str, written))
        elif file and file.exists():
            yield "Warning", f"{file} is from an earlier run; this one did not replace it."
        yield from (("Note", note) for note in self.notes)
