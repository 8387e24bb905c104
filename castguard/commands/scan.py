"""`castguard.scan`: rate each of a model's Casts, with or without data, and say what to do."""

import contextlib
import copy
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Set
from pathlib import Path
from typing import Any, NamedTuple, get_args

import onnx_graphsurgeon as gs

from castguard.analysis.casts import OVERFLOWS, CastScan, Risk, cast_nodes, only_feeds, scan_casts
from castguard.analysis.ranges import Ranges, measure
from castguard.analysis.stress.runner import run_stress_test
from castguard.base import dtypes
from castguard.base.declare import takes_options
from castguard.base.formats.audit import AuditedCast, Level, ScanReport
from castguard.base.options import FilePath, Options, ScanOptions
from castguard.base.pace import Steps
from castguard.base.text import counted, number, range_text
from castguard.commands.assemble import cast_row, data_row, source_row, tool_versions
from castguard.commands.job import scratch_folder
from castguard.commands.output import AuditFolder
from castguard.data.samples import Samples, open_samples, read_inputs
from castguard.data.sources import Data, data_files
from castguard.graph import edit, ops, walk
from castguard.graph.model_file import Model, ModelFile
from castguard.runtime.kernels import sharing_kernels
from castguard.verify.plugins import made_checkable, not_checked
from castguard.verify.reference import blaming_the_data
from castguard.verify.reference_graph import ReferenceGraph, trusted_casts

_ELEMENTWISE = ops.CASTS | ops.REARRANGING | {"Add", "Sub", "Mul", "Div", "Min", "Max", "Clip"}
_WIDEN = "Cast to a wider type, as `castguard run` does."
_ADVICE = {
    Risk.FLOAT_OVERFLOW: "Keep these values in FP32, or scale them down, as `castguard run` does.",
    Risk.UNDERFLOW: "Keep these values in FP32, or scale them up, as `castguard run` does.",
    Risk.INTEGER_WRAP: f"{_WIDEN} If the wrap is deliberate, --trust it.",
    Risk.SIGN_LOSS: "Cast to a signed type that fits them. If it is deliberate, --trust it.",
    Risk.LOST_RESOLUTION: "Keep these whole numbers in an integer type, or in a wider float.",
    Risk.OUT_OF_RANGE: "Bound the values first, or Cast to a wider type: the result is undefined.",
    Risk.NAN_TO_INTEGER: "Replace NaN first, with IsNaN and Where: the result is undefined.",
}


class Rating(NamedTuple):
    level: Level
    detail: str
    advice: str = ""


@takes_options(ScanOptions)
def scan(
    model: Model,
    calib: Data | None = None,
    output: FilePath | None = None,
    progress: Callable[[str], None] = lambda text: None,
    **options: Any,
) -> ScanReport:
    """Rate each Cast of `model`, by proof and by the values that it meets on `calib`.

    The keywords are `trust`, `headroom`, `stress` and `batch_size`, as in `run`. Nothing is written
    without `output`. Bad input raises InputError; a risky Cast does not raise.
    """
    settings = Options.from_keywords(options, ScanOptions)
    source = ModelFile(model)
    graph = _with_local_sources(source.graph)
    trusted = trusted_casts(graph, settings)
    with contextlib.ExitStack() as stack:
        progress = stack.enter_context(Steps(progress)).begin
        scratch = stack.enter_context(scratch_folder())
        stack.enter_context(sharing_kernels())
        inputs = [*source.files, *data_files(calib)]
        folder = None if output is None else stack.enter_context(AuditFolder(Path(output), inputs))
        ranges, data, warnings = Ranges(), None, []
        if calib is not None:
            progress("running the model")
            runnable = made_checkable(graph, settings)
            samples, ranges, stressed = _observe(runnable, calib, settings, trusted, scratch)
            data = data_row(samples, [])
            warnings = [*samples.warnings, *stressed, *not_checked(runnable)]
        elif settings.batch_size is not None:
            warnings = ["--batch-size does nothing without --calib."]
        outputs = walk.all_outputs(graph)
        casts = [
            _audited(each, _rate(each, settings.headroom, data is not None, outputs), trusted)
            for each in scan_casts(graph, ranges)
        ]
        casts.sort(key=lambda cast: get_args(Level).index(cast.level))
        passed, verdict = _verdict(casts)
        report = ScanReport(
            passed=passed,
            verdict=verdict,
            model=source_row(source),
            data=data,
            casts=casts,
            warnings=warnings,
            versions=tool_versions({}),
        )
        if folder is not None:
            folder.publish(report)
    return report


def _with_local_sources(graph: gs.Graph) -> gs.Graph:
    """Return a copy in which each Cast of a subgraph reads a tensor of that subgraph.

    Its range is then observed only when its branch is taken.
    """
    graph = edit.clone(graph)
    editor = edit.Editor(graph)
    for node in cast_nodes(graph):
        scope, source = editor.scope_of[node], node.inputs[0]
        # Exporters share a weight through an Identity, and a constant's values need no data.
        if isinstance(original := walk.source(source, {"Identity"}), gs.Constant):
            node.inputs[0] = original
        elif scope is not graph:
            node.inputs[0] = editor.compute(scope, "Identity", [source], source.name, source.dtype)
    walk.sort(graph)
    return graph


def _observe(
    graph: gs.Graph, data: Data, options: Options, trusted: Collection[str], scratch: Path
) -> tuple[Samples, Ranges, list[str]]:
    """Return the samples, the ranges on them, and the warnings of the stress test.

    The Casts are widened, so that an earlier one cannot spoil the input of a later one.
    """
    found = read_inputs(data, graph, scratch)
    widened = ReferenceGraph(graph, trusted, options.widen)
    samples = open_samples(found, graph.inputs, options.batch_size, widened.probe)
    with blaming_the_data(samples):
        widened.widen_wraps(samples)
        sources = {node.inputs[0].name for node in cast_nodes(graph)}
        if options.stress == "off" or not sources:
            return samples, measure(widened.graph, [samples], only=sources), []
        ranges = measure(widened.graph, [samples])
    run_stress_test(widened.graph, samples, stressed := copy.copy(ranges), options)
    return samples, ranges, list(_stress_warnings(graph, stressed))


def _stress_warnings(graph: gs.Graph, ranges: Ranges) -> Iterator[str]:
    """Yield a warning for each Cast of `graph` that fits the samples, but not a stress input."""
    for scan in scan_casts(graph, ranges):
        if scan.seen or not scan.possible or scan.stats is None or scan.target is None:
            continue
        low, high = dtypes.limits(scan.target)
        floor = dtypes.smallest_normal(scan.target) if scan.target in dtypes.LOW_PRECISION else 0
        for each in (r for r in scan.stats.stress_ranges if r.kind != "extreme"):
            vanishes = scan.stats.scaled_down_rms and 0 < each.magnitude < floor
            if vanishes or (scan.can_overflow and (each.low < low or each.high > high)):
                values = range_text(each.low, each.high)
                yield (
                    f"On {each.label}, the Cast {scan.node.name!r} meets {values}, "
                    f"which {dtypes.name_of(scan.target).upper()} cannot represent."
                )
                break


def _audited(cast: CastScan, rating: Rating, trusted: Collection[str]) -> AuditedCast:
    is_trusted = cast.node.name in trusted
    if is_trusted and rating.level != "safe":
        rating = Rating("note", f"{rating.detail} It is trusted.")
    row = cast_row(cast, added=False, action="trusted" if is_trusted else "none")
    return AuditedCast(**dict(row), **rating._asdict())


def _verdict(casts: list[AuditedCast]) -> tuple[bool, str]:
    levels = Counter(cast.level for cast in casts)
    if not levels["fault"] and not levels["risk"]:
        return True, f"No risk in {counted(len(casts), 'Cast')}" if casts else "There are no Casts"
    found = " and ".join(
        counted(levels[level], level) for level in ("fault", "risk") if levels[level]
    )
    first = f"the first is {casts[0].node!r}: {casts[0].risk}"
    return False, f"{found} in {counted(len(casts), 'Cast')}; {first}"


def _rate(scan: CastScan, headroom: float, has_data: bool, outputs: Set[gs.Tensor]) -> Rating:
    """Rate a Cast's risk. `outputs` are those of the graph and its bodies."""
    target = dtypes.name_of(scan.target).upper()
    if scan.source is None or scan.target is None:
        return Rating("note", "Its types cannot be inferred.", "Declare the type of its input.")
    if scan.source.kind == "O" and scan.target.kind != "O":
        advice = f"Make sure that each is a number that fits {target}."
        return Rating("note", "It parses strings, whose values are not examined.", advice)
    if scan.marks_the_end:
        advice = "Clamp it to INT32's limit first: a runtime that wraps it reads -1."
        return Rating(
            "note", 'It narrows an INT64_MAX that only tells a Slice "to the end".', advice
        )
    if scan.seen:
        if _is_discarded(scan, outputs):
            detail = f"It meets {scan.values_text}, but only a Where reads the result."
            return Rating("note", detail, "Make sure that the Where leaves those elements out.")
        detail = f"It meets {scan.values_text}; {_trouble(scan, scan.seen[0], target)}."
        return Rating("fault", detail, _ADVICE[scan.seen[0]])
    if not (risks := [risk for risk in scan.possible if _is_real(scan, risk)]):
        proof = "Its values are proved to fit" if not scan.possible else f"{target} has ample range"
        return Rating("safe", f"It meets {scan.values_text}." if scan.stats else f"{proof}.")
    clip = ""
    if scan.threshold:
        clip = f" A Clip to [{', '.join(map(number, scan.threshold))}] before it would guard it."
    if scan.stats is None:
        why = "No sample reaches it" if has_data else "Nothing bounds its values"
        settle = "Add data that does." if has_data else "Pass --calib to see its values."
        return Rating("risk", f"{why}, and {_trouble(scan, risks[0], target)}.", settle + clip)
    is_fixed = isinstance(scan.node.inputs[0], gs.Constant)
    if scan.can_overflow and scan.stats.count and not is_fixed and not scan.has_room(headroom):
        detail = f"It meets {scan.values_text}, within {headroom:g} times of {target}'s limit."
        return Rating("risk", detail, _WIDEN + clip)
    return Rating("safe", f"It meets {scan.values_text}.")


def _is_real(scan: CastScan, risk: Risk) -> bool:
    """Whether an unproved risk counts. It does not where ordinary values fit, as in FP32."""
    assert scan.target is not None
    if risk == Risk.LOST_RESOLUTION or (risk in OVERFLOWS and dtypes.is_float(scan.target)):
        return scan.target.itemsize < 4
    return risk == Risk.SIGN_LOSS or (risk in OVERFLOWS and scan.target.itemsize < 8)


def _trouble(scan: CastScan, risk: Risk, target: str) -> str:
    assert scan.target is not None
    if risk == Risk.UNDERFLOW:
        return f"{target} loses values below {number(dtypes.smallest_normal(scan.target))}"
    if risk == Risk.LOST_RESOLUTION:
        most = int(2 / dtypes.epsilon(scan.target))
        return f"{target} represents whole numbers only up to {most:,}"
    if risk == Risk.NAN_TO_INTEGER:
        return f"{target} has no NaN"
    return f"{target} represents only {' to '.join(map(number, dtypes.limits(scan.target)))}"


def _is_discarded(scan: CastScan, outputs: Set[gs.Tensor]) -> bool:
    """Whether only a Where reads a Cast's NaN or Inf, as in a bucket of log(distance)."""
    if not dtypes.is_integer(scan.target) or not dtypes.is_float(scan.source):
        return False
    if scan.stats and scan.stats.count and not scan.has_room(1):
        return False
    return only_feeds(scan.node, "Where", _ELEMENTWISE, outputs)
