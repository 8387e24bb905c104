"""The formats of a bundle's manifest.json and report.json. A new field needs a default."""

from pathlib import Path
from typing import Any, Literal

from castguard.base.formats.record import Record
from castguard.base.formats.report import Check, DataRow, Report, SpanRow

# All that a bundle tells of a check and of a run that had data. A new field is left out.
_SHIPPED_CHECK = {"backend", "status", "passed", "error", "tf32", "cost", "profile_warning"}
_SHIPPED_RUN = {"passed", "gained", "error", "precision", "low_precision_share", "versions"}
_LISTS = ("warnings", "reference_differences", "stages", "casts", "guards", "autocast_exclusions")
_LEFT_OUT: dict[str, Any] = {name: [] for name in _LISTS} | {"ranges": {}, "options": {}}
_LEFT_OUT |= dict.fromkeys(("output", "conversion", "flag_output", "plan"))


class PortRow(Record):
    name: str
    type: str
    # -1 where a size is free.
    shape: list[int]


class EngineRow(Record):
    name: str
    file: str
    source: str
    precision: str
    tf32: bool
    inputs: list[PortRow]
    outputs: list[PortRow]
    profile: dict[str, SpanRow]
    # A `graph_transform` saw the network.
    transformed: bool
    # Those after the first. A decoder's second is for the steps that follow the prompt.
    other_profiles: list[dict[str, SpanRow]] = []


class FileRow(Record):
    bytes: int
    sha256: str


class Manifest(Record):
    format: Literal["castguard-bundle"] = "castguard-bundle"
    format_version: int = 1
    # An engine loads only in the runtime of its builder.
    builder: Literal["tensorrt", "tensorrt-rtx"]
    builder_version: str
    castguard_version: str
    target: str
    # The file names of the libraries that have to be loaded before the engines.
    plugins: list[str]
    engines: list[EngineRow]
    files: dict[str, FileRow]


class EngineReport(Record):
    name: str
    # Of the engine as it ships.
    check: Check
    warnings: list[str]
    commands: dict[str, str]
    # The model's conversion or check. None without data.
    run: Report | None

    @classmethod
    def of_run(cls, name: str, check: Check, run: Report) -> "EngineReport":
        warnings = list(dict.fromkeys(filter(None, (*run.warnings, check.profile_warning))))
        return cls(name=name, check=check, warnings=warnings, commands=run.commands, run=run)

    def without_the_data(self) -> "EngineReport":
        """Return the part that a bundle holds: no statistics, names or paths of the data."""
        if (run := self.run) is None:
            return self
        check = Check(**self.check.model_dump(include=_SHIPPED_CHECK))
        # That of an engine which ran may name a sample.
        check.detail = self.check.detail if check.status == "built" else ""
        source = run.input.model_copy(update={"path": Path(run.input.path or "").name})
        data = DataRow(description="left out of a bundle", samples=0, random=run.data.random)
        fields = _LEFT_OUT | run.model_dump(include=_SHIPPED_RUN)
        shipped = Report(verdict="Within budget", input=source, data=data, **fields)
        commands = {tool: line for tool, line in self.commands.items() if tool == "trtexec"}
        warnings = list(filter(None, [check.profile_warning]))
        return EngineReport(
            name=self.name, check=check, warnings=warnings, commands=commands, run=shipped
        )


class BuildReport(Record):
    format: Literal["castguard-build"] = "castguard-build"
    format_version: int = 1
    engines: list[EngineReport]
