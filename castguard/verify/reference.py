"""Run the reference on the data, and keep what it computes."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from castguard.analysis.coverage import Coverage, Exercise, blank_tensors
from castguard.analysis.effort import GLANCE_WORK, NODE_WORK, STREAM_WORK
from castguard.analysis.meaning import as_array
from castguard.analysis.ranges import RangeObserver, Ranges
from castguard.analysis.shortest import shortest_feed
from castguard.analysis.state import find_state, find_updates
from castguard.base import dtypes
from castguard.base.errors import GraphError, InputError, LoadError
from castguard.base.options import Options
from castguard.base.patterns import select
from castguard.base.text import counted, listed
from castguard.data.rollout import Decoder, find_decoder
from castguard.data.samples import Samples, open_samples, random_samples, read_inputs
from castguard.data.sources import Data, DataSet
from castguard.graph import edit, ir, retype, walk
from castguard.runtime.batching import Batching, Feed, Run
from castguard.runtime.kernels import is_random
from castguard.runtime.session import Session
from castguard.targets.base import Target
from castguard.verify.decode import record_decode, record_stream, with_both_branches
from castguard.verify.error import is_float_array
from castguard.verify.eval_set import EvalSet, record_samples
from castguard.verify.plugins import not_checked
from castguard.verify.reference_graph import USE_RUNNABLE_OPS, ReferenceGraph, trusted_casts

VALIDATION_UNIT = "validation sample"


@dataclass(frozen=True)
class Reference:
    graph: gs.Graph
    samples: Samples
    # Taken while the reference ran, unless ONNX Runtime needed it in another opset.
    ranges: Ranges | None
    # Calibration first; then validation and fed-back steps, where they were asked for.
    eval_sets: list[EvalSet]
    other_data: list[str]
    trusted_casts: frozenset[str]
    # The integer Casts that wrap on the calibration data, or that --widen names.
    wrapping_casts: frozenset[str]
    # Why no conversion can pass: each integer Cast that wraps, and that the user has not explained.
    refusals: list[str]
    # How many validation samples differ from each other, and from the calibration data.
    new_validation_samples: int
    differences: list[str]
    warnings: list[str]
    exercise: Exercise
    # The caches of a recognised decoder, which are judged only through its tokens.
    state_outputs: frozenset[str] = frozenset()
    decoder: Decoder | None = None
    # The shortest feed that runs, if the data has none so short.
    shortest: list[Feed] = field(default_factory=list)

    @property
    def tuning_sets(self) -> list[EvalSet]:
        """The sets that may influence the plan, which are all but the validation data."""
        return [self.eval_sets[0], *(each for each in self.eval_sets[1:] if each.state)]

    def first_samples(self) -> EvalSet | None:
        """Return the few samples that are quick to run, or None if all of them are."""
        data, work = self.eval_sets[0], (self.ranges or Ranges()).work
        count = max(int(len(data.indices) * GLANCE_WORK / (work or 1)), 1)
        return data.subset(range(count)) if count < len(data.indices) else None

    def widen(self, graph: gs.Graph) -> gs.Graph:
        """Widen `graph` as the reference was widened, and return it."""
        retype.widen_floats(graph, spared_casts=self.trusted_casts)
        if self.wrapping_casts:
            retype.widen_integer_casts(graph, self.wrapping_casts)
        return graph


def build_reference(
    original: gs.Graph,
    data: Data | None,
    target: Target,
    scratch: Path,
    progress: Callable[[str], None],
) -> Reference:
    """Run `original` on the data.

    It gains the inputs with defaults that the data feeds, and any inner outputs.
    """
    options, trusted = target.options, trusted_casts(original, target.options)
    calib = None if data is None else read_inputs(data, original, scratch)
    unseen = options.validation
    held_out = None if unseen is None else read_inputs(unseen, original, scratch)
    widened = ReferenceGraph(original, trusted, options.widen)

    def read(found: DataSet) -> Samples:
        samples = open_samples(found, original.inputs, options.batch_size, widened.probe)
        # A static graph takes the shape of one sample, and no other.
        return replace(samples, batching=Batching()) if target.needs_static_shapes else samples

    shapes = {**options.min_shapes, **options.max_shapes, **options.opt_shapes, **options.shape}
    samples = read(calib) if calib else random_samples(original.inputs, options.seed, shapes)
    # A static graph takes no cache that grows.
    decoder = None if target.needs_static_shapes else find_decoder(original, options.state)
    if decoder and not samples.is_random:
        with blaming_the_data(samples):
            samples = with_both_branches(
                decoder, samples, widened.probe, lambda f: read(read_inputs(f, original, scratch))
            )
    validation = read(held_out) if held_out else None
    with blaming_the_data(samples):
        wrapping = [*widened.asked, *widened.widen_wraps(samples)]
    if validation is not None:
        # The reference must be right there too, but no pass learns of these Casts.
        with blaming_the_data(validation):
            widened.widen_wraps(validation)
    with blaming_the_data(samples):
        graph = widened.graph
        observer = RangeObserver(graph)
        progress("running the reference")
        eval_sets = [record_samples("sample", samples, observer.run, scratch)]
        _require_declared_kinds(graph, eval_sets[0].expected.get(0))
        warnings = [*samples.warnings, *not_checked(original)]
        warnings += _random_warnings(graph)
        # Rows that agreed with their batch have already been run twice.
        if not samples.batching.inputs:
            warnings += _unrepeatable(partial(observer.run, watching=False), eval_sets[0])
    shortest = _shortest(graph, samples, observer, decoder, target)
    ranges, other_data = observer.close(), []
    state = options.state or (decoder.pairs if decoder else {})
    if not (state or decoder):
        state = find_state(graph, list(itertools.islice(samples, 2)), eval_sets[0].expected.get(0))
    outputs = [tensor.name for tensor in graph.outputs]
    ignored = select(options.ignore_output, outputs, "--ignore-output", "output")
    # A metric checks all outputs, on data of its own.
    ignored = outputs if options.metric else ignored
    exercise = Exercise.of(samples, ranges, {*state.values()}, ignored)
    exercise, eval_sets[0] = _with_inner_outputs(
        graph, exercise, samples, eval_sets[0], ranges, scratch
    )
    if inner := ir.notes_of(graph).inner_outputs:
        edit.show_inner_outputs(original, inner)
        validation = validation and replace(validation, batching=Batching())
        other_data.append(f"{listed(inner, 3)} judged too, since no sample shows what follows")
    if validation is not None:
        with blaming_the_data(validation):
            validated = record_samples(VALIDATION_UNIT, validation, Session(graph).run, scratch)
        eval_sets.append(validated)
        warnings += [f"Validation data: {warning}" for warning in validation.warnings]
        other_data.append(f"for validation, {validation.description}")
    decode = None
    if decoder and decoder.caches and not samples.is_random:
        progress("decoding with the reference")
        steps, most = options.state_steps, options.max_length
        decode, more = record_decode(decoder, samples, steps, most, Session(graph).run, scratch)
        warnings += more
    if decode:
        eval_sets.append(decode)
        other_data.append(f"a greedy decode of {counted(len(decode.indices) - 1, 'step')}")
    elif (options.state or not decoder) and (
        stream := _fed_back_steps(graph, samples, state, options, ranges, scratch)
    ):
        eval_sets.append(stream)
        pairs = "" if options.state else f" of {listed(map('='.join, stream.state.items()), 3)}"
        other_data.append(counted(options.state_steps, "fed-back step") + pairs)
    if options.metric and not (options.max_error or options.criteria or options.task):
        other_data.append("only NaN or Inf fails on these, as --metric reads its own data")
    return Reference(
        graph,
        samples,
        ranges if graph.opset == original.opset else None,
        eval_sets,
        other_data,
        frozenset(trusted),
        frozenset(wrapping),
        widened.unexplained,
        len(set(validation.digests) - set(samples.digests)) if validation else 0,
        widened.differences,
        warnings,
        exercise,
        state_outputs=frozenset(decode.decoder.pairs if decode else ()),
        decoder=decoder,
        shortest=shortest,
    )


def _shortest(
    graph: gs.Graph,
    samples: Samples,
    observer: RangeObserver,
    decoder: Decoder | None,
    target: Target,
) -> list[Feed]:
    """Return the shortest feed that runs, where that is to be the low end of a profile."""
    given = {*target.options.shape, *target.options.min_shapes}
    if not target.builds_engines or target.needs_static_shapes:
        return []

    def may_cut(name: str, axis: int) -> bool:
        # The lengths of a decoder's own tokens and caches are known to start at one token.
        is_known = decoder and decoder.caches and decoder.roles.get((name, axis)) != "encoder"
        return name not in given and not is_known

    return list(filter(None, [shortest_feed(graph, samples, observer, may_cut)]))


@contextmanager
def blaming_the_data(samples: Samples) -> Iterator[None]:
    try:
        yield
    except LoadError as error:
        raise InputError(str(error), USE_RUNNABLE_OPS) from error
    except GraphError as error:
        first = next(iter(samples))
        shapes = ", ".join(f"{name!r} {list(values.shape)}" for name, values in first.items())
        if samples.is_random:
            cause = f"the model does not run on random inputs of shapes {shapes}: {error}"
            raise InputError(cause, "Pass real inputs with --calib.") from error
        cause = f"the model does not run on the data (first sample: {shapes}): {error}"
        step = "Check that the shapes agree with each other and that indices are in range."
        raise InputError(cause, step) from error


def _require_declared_kinds(graph: gs.Graph, results: Mapping[str, Any]) -> None:
    """Refuse a float output that is declared an integer, or the reverse. A Stepper does not."""
    for tensor in graph.outputs:
        made = getattr(results[tensor.name], "dtype", None)
        are_numbers = {made, tensor.dtype} <= dtypes.NUMBERS
        if are_numbers and dtypes.is_float(made) != dtypes.is_float(tensor.dtype):
            declared, real = map(dtypes.name_of, (tensor.dtype, made))
            cause = f"output {tensor.name!r} is declared as {declared}, but the model makes {real}"
            raise InputError(cause, "Export it again, or end it with a Cast.")


def _fed_back_steps(
    graph: gs.Graph,
    samples: Samples,
    state: Mapping[str, str],
    options: Options,
    ranges: Ranges,
    scratch: Path,
) -> EvalSet | None:
    """Return the steps of the state that is stated, or that is recognised and stays in range."""
    if not (state and options.state_steps):
        return None
    most = STREAM_WORK / (ranges.work / len(samples) + NODE_WORK * len(walk.all_nodes(graph)))
    try:
        stream = record_stream(graph, samples, state, options.state_steps, most, scratch)
    except GraphError as error:
        if not options.state:
            return None
        cause = f"the model does not run when its state is fed back: {error}"
        raise InputError(cause, "Check the --state pairs, or lower --state-steps.") from error
    last = stream.expected.get(options.state_steps)
    linear = {update.names for update in find_updates(graph) if update.is_linear}
    # What runs away through a layer was not made to be fed back.
    for pair in (pair for pair in state.items() if pair not in linear and not options.state):
        seen = max(ranges.tensors[name].magnitude for name in pair if name in ranges.tensors)
        if not np.abs(last[pair[0]]).max() <= options.headroom * seen:
            return None
    return stream


def _random_warnings(graph: gs.Graph) -> Iterator[str]:
    if random_nodes := [node.name for node in walk.all_nodes(graph) if is_random(node)]:
        yield (
            f"The model draws random numbers ({listed(random_nodes, 3)}). The simulator gets the "
            "reference's draws; other backends draw their own."
        )


def _unrepeatable(run: Run, eval_set: EvalSet) -> Iterator[str]:
    first, again = eval_set.expected.get(0), next(eval_set.batching.run_each(run, eval_set.feeds()))
    if unstable := [name for name in first if not _same(first[name], again[name])]:
        yield (
            "The reference is not repeatable: "
            f"{listed(unstable)} differed between two runs of one sample."
        )


def _with_inner_outputs(
    graph: gs.Graph,
    exercise: Exercise,
    samples: Samples,
    data: EvalSet,
    ranges: Ranges,
    scratch: Path,
) -> tuple[Exercise, EvalSet]:
    """Make outputs of the tensors whose errors the data would hide, and record those too."""
    blank = blank_tensors(graph, ranges)
    while True:
        exercise = replace(exercise, fixed_outputs=_fixed_outputs(data, samples))
        if not (inner := Coverage(graph, blank, exercise).inner_outputs(ranges)):
            return exercise, data
        edit.show_inner_outputs(graph, [*ir.notes_of(graph).inner_outputs, *inner])
        # Their batch axes are unknown.
        alone = replace(samples, batching=Batching())
        data = record_samples(data.unit, alone, Session(graph).run, scratch)


def _fixed_outputs(data: EvalSet, samples: Samples) -> list[str]:
    """Return the outputs that are the same on all samples, if those differ."""
    first = data.expected.get(0)
    fixed = list(first) if len(set(samples.digests)) > 1 else []
    for outputs in (data.expected.get(index) for index in data.indices[1:] if fixed):
        fixed = [name for name in fixed if _same(first[name], outputs[name])]
    return fixed


def _same(first: Any, second: Any) -> bool:
    first, second = as_array(first), as_array(second)
    return np.array_equal(first, second, equal_nan=is_float_array(first))
