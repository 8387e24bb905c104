"""The arguments of each command. Nothing heavy is imported here, so that --help is quick."""

import argparse
import re
import sys
from argparse import SUPPRESS
from collections.abc import Sequence
from functools import partial
from importlib import metadata
from typing import Any, NoReturn

from castguard.base import options
from castguard.base.declare import Declaration, Group
from castguard.base.errors import InputError
from castguard.base.schemes import QUANTIZED_MAX_ERROR
from castguard.commands import autocast

DEFAULT_WAIT = 60
MODEL_COMMANDS = ("run", "scan", "check", "build")
_CALIB = ("--calib", "--data-loader-script")
_DATA = "an .npz, an .npy, Polygraphy's .json, a folder of them, a recording, or LOADER.py"
_ERRORS = ", ".join(f"{limit} for {name}" for name, limit in options.DEFAULT_MAX_ERROR.items())
_ERRORS += f", {QUANTIZED_MAX_ERROR} quantized"
_CRITERIA = {
    "--max-error": ("E", f"relative L2 error (default: {_ERRORS})"),
    "--rtol": ("R", "relative tolerance of each element"),
    "--atol": ("A", "absolute tolerance of each element"),
    "--min-cosine": ("C", "least cosine similarity along the last axis"),
    "--top-k": ("K[:SHARE]", "agreement on the K largest along the last axis (default: 1.0)"),
    "--criterion": ("FILE.py:FUNCTION", "FUNCTION(reference, candidate) returns True to pass"),
}
_SHAPE = re.compile(r"""\s*(?:'([^']+)'|"([^"]+)"|([^,]+)):(\d+(?:x\d+)*|scalar)\s*(?:,|$)""")
# What to write in place of trtexec's flags.
_TRTEXEC = {
    "--onnx": "give the model without a flag, as in `castguard run model.onnx --calib calib.npz`",
    "--fp16": "--precision fp16, which is the default",
    "--bf16": "--precision bf16",
    "--int8": "--quantize int8 in `run`, or --precision int8 in `build`",
    "--fp8": "--quantize fp8 in `run`, or --precision fp8 in `build`",
    "--best": "--quantize auto in `run`",
    "--saveEngine": "--build -o DIR in `run`, or -o BUNDLE in `build`",
    "--loadInputs": "--calib DATA",
    "--layerPrecisions": "--exclude REGEX keeps nodes in FP32",
    "--inputIOFormats": "--io-type NAME=fp16",
    "--outputIOFormats": "--io-type NAME=fp16",
    "--memPoolSize": "--workspace-size SIZE",
    "--workspace": "--workspace-size SIZE",
    "--useDLACore": "--target dla-orin --dla-core N",
    "--allowGPUFallback": "--gpu-fallback",
    **dict.fromkeys(("--staticPlugins", "--dynamicPlugins", "--plugins"), "--plugin LIBRARY"),
    "--stronglyTyped": "leave it out: types are obeyed",
    "--precisionConstraints": "leave it out: types are obeyed",
    "--noTF32": "leave it out: TF32 is off without --tf32",
}


class _Parser(argparse.ArgumentParser):
    """Adds castguard's spelling of each of trtexec's flags to a usage error."""

    _words: Sequence[str] = ()

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        self._words = sys.argv[1:] if args is None else args
        return super().parse_known_args(args, namespace)

    def error(self, message: str) -> NoReturn:
        flags = dict.fromkeys(word.partition("=")[0] for word in self._words)
        hints = (f"\n  trtexec's {flag}: {_TRTEXEC[flag]}" for flag in flags if flag in _TRTEXEC)
        super().error(message + "".join(hints))


def build_parser() -> argparse.ArgumentParser:
    """Return the parser. It sets `command` to the name of the command."""
    parser = _Parser(
        prog="castguard",
        description="Convert FP32 ONNX models to strongly typed FP16 or BF16, and check them.",
        epilog="Exit status: 0 passed, 1 ran and did not pass, 2 bad input or usage.",
    )
    version = f"castguard {metadata.version('castguard')}"
    parser.add_argument("--version", action="version", version=version)
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    # Each function adds its command's arguments, and its docstring is the description in --help.
    commands = {
        "run": (_run, "convert a model and check the result"),
        "record": (_record, "save what an application feeds its models, as data"),
        "scan": (_scan, "audit a model's Casts"),
        "check": (_check, "judge anyone's conversion, and name the first node at fault"),
        "build": (_build, "build TensorRT engines and publish them as a bundle"),
        "nightly": (_nightly, "convert many models, and compare each with its history"),
        "migrate": (_migrate, "move weakly typed TensorRT build code to strong typing"),
        "doctor": (_doctor, "list the converters and backends that work here"),
    }
    for name, (add_arguments, summary) in commands.items():
        text = add_arguments.__doc__
        command = subparsers.add_parser(name, help=summary, description=text, allow_abbrev=False)
        add_arguments(command)
        # A recorded application keeps standard output to itself.
        if name != "record":
            command.add_argument("--json", action="store_true", help="print the result as JSON")
        if name in MODEL_COMMANDS:
            amount = command.add_mutually_exclusive_group().add_argument
            amount("-v", "--verbose", action="store_true", help="print each pass and every detail")
            amount("-q", "--quiet", action="store_true", help="print no summary, unless it fails")
        command.add_argument("--debug", action="store_true", help="show tracebacks")
        command.add_argument(
            "--log-level",
            type=str.upper,
            choices=("DEBUG", "INFO", "WARNING", "ERROR"),
            help="trace the decisions on standard error: INFO has each trial, DEBUG each node",
        )
    return parser


def _add_destinations(parser: Any, folder: str = "write report.json and report.html here") -> None:
    """Add -o, whose help is `folder`, with --markdown and --junit."""
    parser.add_argument("-o", "--output", metavar="DIR", help=folder)
    text = "also write a short report for a pull request"
    parser.add_argument("--markdown", metavar="FILE", help=text)
    parser.add_argument("--junit", metavar="FILE", help="also write the verdict as JUnit XML")


def _run(parser: _Parser) -> None:
    """Convert MODEL to mixed precision, and check each pass against the FP32 original."""
    parser.usage = "%(prog)s MODEL --calib DATA [-o DIR] [options]"
    parser.epilog = "AutoCast's spellings work too: --onnx_path, --nodes_to_exclude A B, and so on."
    parser.add_argument("model", nargs="?", metavar="MODEL", help="the ONNX model")
    parser.add_argument(*_CALIB, "--calibration_data", metavar="DATA", help=_DATA)
    text = "the output folder (default: MODEL's name plus .castguard, if no other model has it)"
    _add_destinations(parser, text)
    _add_options(parser, options.Options)[options.PipelineOptions].add_argument(
        "--passes",
        default=",".join(options.DEFAULT_PASSES),
        metavar="A,B,...",
        help="the passes and their order (default: %(default)s)",
    )
    text = "print the plan as flags for plain AutoCast"
    parser.add_argument("--print-exclusions", action="store_true", help=text)
    _add_autocast_flags(parser)


def _record(parser: _Parser) -> None:
    """Run a Python application, and save a varied set of the feeds that it gives to ONNX Runtime.

    Prints the `castguard run` line for each model. The exit status is the application's.
    """
    parser.usage = "%(prog)s -o DIR [options] -- python app.py [ARGUMENT...]"
    parser.add_argument("-o", "--output", required=True, metavar="DIR", help="a folder")
    text = "the command that starts the application"
    parser.add_argument("application", nargs=argparse.REMAINDER, metavar="COMMAND", help=text)
    _add_options(parser, options.RecordOptions)


def _scan(parser: _Parser) -> None:
    """Rate each Cast of MODEL. Exits with 1 on a real risk, and changes nothing."""
    parser.usage = "%(prog)s MODEL [--calib DATA] [options]"
    parser.add_argument("model", metavar="MODEL", help="the ONNX model")
    text = f"{_DATA}; without it, only proofs can clear a Cast"
    parser.add_argument(*_CALIB, metavar="DATA", help=text)
    _add_destinations(parser)
    _add_options(parser, options.ScanOptions)


def _check(parser: _Parser) -> None:
    """Compare an FP16, BF16 or quantized CANDIDATE with its FP32 REFERENCE.

    Names the first node at fault.
    """
    parser.usage = (
        "%(prog)s REFERENCE CANDIDATE --calib DATA [options]\n"
        "       %(prog)s CANDIDATE --calib DATA --reference-outputs FILE [options]"
    )
    parser.add_argument("reference", metavar="REFERENCE", help="the FP32 model")
    # With nargs="?", argparse would refuse a flag between the two models.
    parser.add_argument("candidate", metavar="CANDIDATE", help="its conversion").required = False
    parser.add_argument(*_CALIB, metavar="DATA", help=_DATA)
    text = "compare with these saved outputs instead: an .npz, or Polygraphy's .json"
    parser.add_argument("--reference-outputs", metavar="FILE", help=text)
    text = "write the smallest failing subgraph with its data (default: in the output folder)"
    parser.add_argument("--reproducer", nargs="?", const="", metavar="DIR", help=text)
    _add_destinations(parser)
    _add_options(parser, options.CheckOptions)


def _build(parser: _Parser) -> None:
    """Build a strongly typed engine of each MODEL. A shape applies to each model with that input.

    With --calib, an FP32 model is converted first, and the data sets the profile.
    """
    parser.usage = "%(prog)s MODEL... -o BUNDLE [--calib DATA]... [options]"
    parser.add_argument("models", nargs="+", metavar="MODEL", help="the ONNX models")
    parser.add_argument("-o", "--output", required=True, metavar="BUNDLE", help="a folder")
    text = "once for all models, or once for each"
    parser.add_argument(*_CALIB, action="append", default=[], metavar="DATA", help=text)
    text = "default: what the graph carries"
    parser.add_argument("--precision", choices=options.BUILD_PRECISIONS, help=text)
    _add_options(parser, options.TargetOptions, options.BuilderChoice)
    _add_options(parser, options.ShapeProfile, options.BuilderOptions)


def _nightly(parser: _Parser) -> None:
    """Convert each model of CONFIG in a process of its own, and record the results.

    They are compared with each model's baseline. An interrupted run resumes.
    """
    parser.usage = "%(prog)s CONFIG [--jobs N | --scheduler ADDRESS] [options]"
    parser.epilog = (
        'The least config is two lines: [models.NAME] and model = "model.onnx". '
        "A model's other keys are calib and the keywords of castguard.run, such as max_error."
    )
    parser.add_argument("config", metavar="CONFIG", help="a TOML file that lists the models")
    text = "the folder of the history and the dashboard (default: the config's `output`)"
    _add_destinations(parser, text)
    text = "just this model; repeatable"
    parser.add_argument("--only", action="append", default=[], metavar="NAME", help=text)
    how = parser.add_mutually_exclusive_group()
    text = "models at a time (default: 1)"
    how.add_argument("-j", "--jobs", type=int, default=1, metavar="N", help=text)
    how.add_argument("--scheduler", metavar="ADDRESS", help="run on this Dask cluster")
    text = "run nothing; make the latest results the baselines, where they are within budget"
    how.add_argument("--accept", action="store_true", help=text)
    text = "how long to wait for the scheduler, or for a fitting worker (default: %(default)g)"
    parser.add_argument("--wait", type=float, default=DEFAULT_WAIT, metavar="SECONDS", help=text)
    parser.add_argument("--fresh", action="store_true", help="do not resume an interrupted run")


def _migrate(parser: _Parser) -> None:
    """Print the diff that moves Python, C++ and trtexec build code to strong typing.

    Also prints the `castguard run` line that keeps each build's precision, and what is left.
    """
    parser.add_argument("paths", nargs="+", metavar="PATH", help="a file, or a folder to search")
    parser.add_argument("--write", action="store_true", help="change the files")
    parser.add_argument("--check", action="store_true", help="exit with 1 while anything is left")
    text = "the TensorRT being moved to: at least 10.12, and for DLA builds 11.4.1 (default: 11.0)"
    parser.add_argument("--trt-version", default="11.0", metavar="VERSION", help=text)
    text = "in a folder, leave out the files and folders with this name or path; repeatable"
    parser.add_argument("--skip", action="append", default=[], metavar="GLOB", help=text)


def _doctor(parser: _Parser) -> None:
    """Start each converter and backend, and say how to get those that do not work."""


def _add_options(parser: _Parser, *groups: Any) -> dict[type, Any]:
    """Add a section of --help for each basic group in these. Returns the sections."""
    sections = {}
    for group in (base for each in groups for base in each.__mro__ if base.__bases__ == (Group,)):
        section = sections[group] = parser.add_argument_group(group.__doc__)
        for declared in group.declared.values():
            if declared.help is not None:
                # An absent flag sets nothing, so the option's own default applies.
                settings = {"dest": declared.name, "default": SUPPRESS, **_settings(declared)}
                section.add_argument(*declared.flags or [declared.flag], **settings)
        if group is options.BudgetOptions:
            section.description = "OUTPUT= limits a criterion to the outputs that match"
            for flag, (value, text) in _CRITERIA.items():
                section.add_argument(flag, action="append", metavar=f"[OUTPUT=]{value}", help=text)
    return sections


def _settings(declared: Declaration) -> dict[str, Any]:
    """Return argparse's settings for the option's kind."""
    default, text, metavar = declared.default, declared.help, declared.metavar
    if declared.kind == "switch":
        actions = {None: argparse.BooleanOptionalAction, False: "store_true", True: "store_false"}
        return {"help": text, "action": actions[default]}
    if isinstance(default, str | int | float):
        shown = default.replace("%", "%%") if isinstance(default, str) else f"{default:g}"
        text = f"{text} (default: {shown})"
    by_kind: dict[str, dict[str, Any]] = {
        "whole": {"type": int, "metavar": metavar or "N"},
        "number": {"type": float, "metavar": metavar or "X"},
        "list": {"action": "append"},
        "pairs": {"action": _Merge, "type": partial(_pair, declared), "choices": None},
        "shapes": {"action": _Merge, "type": _shapes, "metavar": "NAME:1x3x224x224"},
    }
    settings = {"help": text, "metavar": metavar, "choices": declared.choices or None}
    return settings | by_kind.get(declared.kind, {})


def keywords_from(arguments: argparse.Namespace, group: type[Group]) -> dict[str, Any]:
    """Return the options of `group` that were given by their own flags."""
    own = (name for name, declared in group.declared.items() if declared.help is not None)
    return {name: getattr(arguments, name) for name in own if name in arguments}


class _Merge(argparse.Action):
    """Joins the dictionaries of a repeated flag."""

    def __call__(self, parser: Any, namespace: Any, entries: Any, _: Any = None) -> None:
        setattr(namespace, self.dest, getattr(namespace, self.dest, {}) | entries)


def _pair(declared: Declaration, text: str) -> dict[str, str]:
    key, _, value = text.rpartition("=")
    if not key or not value:
        step = f"Write it like {declared.example}."
        raise InputError(f"{declared.flag} cannot be {text!r}", step)
    return {key: value}


def _shapes(text: str) -> dict[str, tuple[int, ...]]:
    """Parse shapes in trtexec's syntax. A name may contain colons, and commas if it is quoted."""
    found = list(_SHAPE.finditer(text))
    if not found or "".join(match[0] for match in found) != text:
        step = "Write it like images:1x3x224x224,mask:1x224."
        raise argparse.ArgumentTypeError(f"cannot read {text!r}. {step}")
    return {m[1] or m[2] or m[3]: tuple(map(int, re.findall(r"\d+", m[4]))) for m in found}


def _add_autocast_flags(parser: _Parser) -> None:
    """Add the spellings of ModelOpt's AutoCast that are not plain aliases of an option."""
    add = partial(parser.add_argument, help=SUPPRESS, default=SUPPRESS)
    add("--onnx_path", default=None)
    add("--output_path", default=None)
    add("-d", dest="calib")
    add("--log_level", type=str.upper, choices=("DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL"))
    add("--target_dla", dest="target", action="store_const", const="dla-orin")
    add("--keep_io_types", dest="low_precision_io", action="store_false")
    for name, option in autocast.PLUGINS.items():
        add(f"--{name}", dest=option, action="extend", nargs="+")
    for name, (short, _) in autocast.LISTS.items():
        add(f"--{name}", short, action="extend", nargs="*")
    for name, (settings, _) in autocast.IDLE.items():
        add(f"--{name}", **settings)
