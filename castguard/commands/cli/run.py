"""`castguard run`: from parsed flags to the library, and from its result to the screen."""

import argparse
import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from castguard.base.errors import InputError
from castguard.base.formats.report import Report
from castguard.base.options import Options
from castguard.base.text import percent, printable
from castguard.commands.cli import report_flags
from castguard.commands.cli.autocast_habits import AutoCastHabits
from castguard.commands.cli.criteria_flags import criteria_from
from castguard.commands.cli.flags import keywords_from
from castguard.commands.cli.progress import Progress
from castguard.commands.run import run
from castguard.pipeline.manager import PassManager

# `re.escape` puts a backslash before these, which would double that of their escape.
_ESCAPED = re.compile(r"\\([\t-\r])")
# Below this share of FLOPs in FP32, TF32 gains too little to mention.
_WORTH_TF32 = 0.05


def execute(arguments: argparse.Namespace) -> bool:
    """Returns whether the model passed."""
    if (arguments.model is None) == (arguments.onnx_path is None):
        raise InputError("one model is needed", "Run `castguard run model.onnx --calib calib.npz`.")
    if arguments.json and arguments.print_exclusions:
        raise InputError("--json and --print-exclusions both print", "Leave one out.")
    model = Path(arguments.model or arguments.onnx_path)
    habits = AutoCastHabits(arguments, model)
    if (output := habits.folder).suffix == ".onnx":
        raise InputError(
            f"the output is a folder, not a model file like {output}",
            f"Use -o {output.with_suffix('')}, or --output_path {output}.",
        )
    options = keywords_from(arguments, Options)
    options["criteria"] = list(criteria_from(arguments))
    habits.add_lists(options)

    report_flags.check(arguments)
    with Progress(arguments.debug) as progress:
        passes = PassManager(arguments.passes, [progress])
        result = run(model, arguments.calib, output, passes, **options)
    report = result.report
    names = dict.fromkeys(re.sub("/.*", "/", name) for name in report.files)
    wrote = ("Wrote", f"{result.folder}: {', '.join(names)}")
    last_lines = [wrote, *habits.finish(result), *_tf32_note(report)]
    report_flags.deliver(arguments, report, last_lines, is_piped=arguments.print_exclusions)
    if arguments.print_exclusions:
        # A regular expression reads an escape such as \x1b as that character.
        patterns = (printable(_ESCAPED.sub(r"\1", p)) for p in report.autocast_exclusions)
        flags = ["--data_max", "inf", "--nodes_to_exclude", *patterns]
        print(shlex.join(["--low_precision_type", report.precision, "--keep_io_types", *flags]))
    return result.passed


def _tf32_note(report: Report) -> Iterator[tuple[str, str]]:
    """Yield a note if the build line turns TF32 off and enough FP32 work would gain from it."""
    share, options = report.low_precision_share, report.options
    if report.speed and report.speed.compiled_share is not None:
        share = report.speed.compiled_share
    is_off = report.build_command and options["target"] == "tensorrt" and not options["tf32"]
    if is_off and share is not None and 1 - share >= _WORTH_TF32:
        gain = "--tf32 makes them faster and less exact, which only a run on a GPU can check."
        yield "Note", f"TF32 is off for the {percent(1 - share)} of FLOPs in FP32. {gain}"
