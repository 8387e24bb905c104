"""`castguard.convert`: a model in, the checked model out, as exporters call a converter."""

import re
from typing import Any

import onnx

from castguard.base.declare import takes_options
from castguard.base.errors import CastguardError, InputError
from castguard.base.formats.report import Report
from castguard.base.options import DEFAULT_PASSES, Options
from castguard.commands import autocast
from castguard.commands.job import converted, scratch_folder
from castguard.commands.output import MODEL
from castguard.commands.run import open_run, report_without_folder
from castguard.data.sources import Data
from castguard.graph import walk
from castguard.graph.model_file import Model, ModelFile
from castguard.graph.protobuf import export_without_weights
from castguard.pipeline.manager import PassManager

# AutoCast's keywords that are one of ours under another name, or the opposite of one.
_RENAMED = autocast.PLUGINS | {
    "onnx_path": "model",
    "calibration_data": "calib",
    "low_precision_type": "precision",
    "keep_io_types": "low_precision_io",
}
_WRITING = ("output", "build", "keep_passes", "save_outputs")


class NotPassedError(CastguardError):
    """The converted model did not pass, or gained nothing.

    `report` is the run's. `model` is the result if it passed all the same, and else None.
    """

    def __init__(self, report: Report, model: onnx.ModelProto | None = None) -> None:
        super().__init__(report)
        self.report, self.model = report, model

    def __str__(self) -> str:
        parts = self.report.verdict, self.report.cause, self.report.next_step
        return " ".join(f"{part.rstrip('. ')}." for part in parts if part)


@takes_options(Options)
def convert(model: Any = None, calib: Data | None = None, **options: Any) -> onnx.ModelProto:
    """Return `model` in mixed precision, checked against the FP32 original on `calib`.

    `model` is a path, an onnx.ModelProto or torch's ONNXProgram, and is left as it is. The keywords
    are those of `run`, and of AutoCast's `convert_to_mixed_precision`. Nothing is written or
    printed. Raises NotPassedError, or InputError for bad input.
    """
    given = _in_our_names({"model": model, "calib": calib, **options})
    model, calib = given.pop("model", None), given.pop("calib", None)
    # Only an ONNXProgram has this attribute, and torch need not be installed.
    model = getattr(model, "model_proto", model)
    _add_chosen_nodes(model, given)
    if name := next(filter(given.get, _WRITING), None):
        raise InputError(f"convert writes no files, so it takes no {name}", "Use castguard.run.")
    source, settings, plan = open_run(model, given)
    with scratch_folder() as scratch:
        with converted(source, calib, PassManager(DEFAULT_PASSES), settings, scratch, plan) as job:
            report = report_without_folder(job, scratch)
        result = onnx.load(scratch / MODEL) if report.passed else None
    if result is None or not report.gained:
        raise NotPassedError(report, result)
    return result


def _in_our_names(keywords: dict[str, Any]) -> dict[str, Any]:
    """Rename AutoCast's keywords. As there, None stands for a default."""
    given = {n: v for n, v in keywords.items() if v is not None and n not in autocast.IDLE}
    for theirs, ours in _RENAMED.items():
        if theirs in given:
            if ours in given:
                raise InputError(f"{theirs} and {ours} are one option", "Leave one out.")
            value = given.pop(theirs)
            given[ours] = not value if theirs == "keep_io_types" else value
    return given


def _add_chosen_nodes(model: Model, options: dict[str, Any]) -> None:
    """Replace AutoCast's node lists and its `custom_rule` by castguard's own lists."""
    lists = {name: options.pop(name) for name in autocast.LISTS if name in options}
    if (rule := options.pop("custom_rule", None)) is None and not any(lists.values()):
        return
    graph = ModelFile(model).graph
    if rule is not None:
        nodes = export_without_weights(graph).model.graph.node
        kept = [f"^{re.escape(node.name)}$" for node in nodes if rule.check(node)]
        options["exclude"] = [*autocast.as_list(options.get("exclude")), *kept]
    autocast.add_lists(lists, walk.all_nodes(graph), options)
