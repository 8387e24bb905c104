"""Decide which operands are quantized: calibrate, set floors, and search for the budget."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from castguard.base import dtypes
from castguard.base.dtypes import FP16, Array
from castguard.base.formats.plan import Plan, QuantSpec
from castguard.base.schemes import QUANTIZATION_SCHEMES, Reason, Rung
from castguard.graph import ops, protobuf, walk
from castguard.graph.edit import Editor
from castguard.graph.weights import weight_of
from castguard.planning.planner import Planner, Promotion
from castguard.planning.search.driver import SearchDriver
from castguard.runtime.batching import Feed
from castguard.transforms import modelopt
from castguard.transforms.fp32_graph import Fp32Graph


class Calibration(NamedTuple):
    """The pairs that a calibrator proposes, and its words for the report."""

    # By node name and operand. None stands for a scale that FP16 cannot represent.
    operands: Mapping[str, Mapping[int, QuantSpec | None]]
    quantizer: str
    method: str


def calibrate_with_modelopt(
    fp32: Fp32Graph, samples: Iterable[Feed], scheme: str, for_dla: bool
) -> Calibration:
    """Ask ModelOpt's quantizer, which gets FP32 since a CPU hides FP16's errors. Edits `fp32`."""
    graph, editor = fp32.graph, Editor(fp32.graph)
    # What stands in for the plan's Casts would hide the patterns that ModelOpt looks for.
    for node in walk.all_nodes(graph):
        if node.name in fp32.narrowing_casts:
            editor.bypass(node)
    editor.finish()
    operands = read_pairs(modelopt.quantize(graph, samples, scheme, for_dla), scheme)
    return Calibration(operands, f"ModelOpt {modelopt.installed_version()}", "max calibration")


# Each takes a copy of the graph, the data, the scheme's name, and whether the target is a DLA.
CALIBRATORS: dict[str, Callable[[Fp32Graph, Iterable[Feed], str, bool], Calibration]] = {
    "ModelOpt": calibrate_with_modelopt,
}


def read_pairs(model: onnx.ModelProto, scheme: str) -> dict[str, dict[int, QuantSpec | None]]:
    """Return the quantized operands of an FP32 model with Q/DQ pairs, with FP16 scales."""
    operands: dict[str, dict[int, QuantSpec | None]] = {}
    for node in protobuf.import_model(model).nodes:
        if node.op != "DequantizeLinear" or not isinstance(scale := node.inputs[1], gs.Constant):
            continue
        values = _rounded_up(weight_of(scale).read())
        axis = node.attrs.get("axis", 1) if values.size > 1 else None
        spec = QuantSpec.of(scheme, values, axis=axis) if np.isfinite(values).all() else None
        for consumer in walk.consumers(node):
            places = [i for i, tensor in enumerate(consumer.inputs) if tensor is node.outputs[0]]
            if walk.op_of(consumer) not in ops.SHAPE_READERS:
                operands.setdefault(consumer.name, {}).update(dict.fromkeys(places, spec))
    return operands


def _rounded_up(scale: Array) -> Array:
    """Round scales up to FP16. One rounded down would clip, and a zero would give NaN."""
    rounded = dtypes.convert(scale, FP16)
    is_short = (rounded < scale) | (rounded == 0)
    with np.errstate(over="ignore"):
        return np.where(is_short, np.nextafter(rounded, np.float16(np.inf)), rounded)


def propose(planner: Planner, typed: gs.Graph, calibration: Calibration, scheme: str) -> None:
    """Give the planner the pairs that suit the `typed` graph, and a reason for each other layer."""
    planned = {node.name: node for node in planner.below(Rung.FP32_ACCUMULATOR)}
    masks = set(planner.start.masks)
    needed, quantizable, floors = set(QUANTIZATION_SCHEMES[scheme].operands), {}, []
    for scope, node in walk.scoped_nodes(typed):
        proposed, is_heavy = calibration.operands.get(node.name, {}), walk.op_of(node) in ops.HEAVY
        specs = {i: spec for i, spec in proposed.items() if node.inputs[i].dtype in {FP16}}
        if node.name not in planned or not (specs or is_heavy):
            continue
        if scope is not typed:
            reason = Reason.NESTED
        elif is_heavy and not needed <= specs.keys():
            reason = Reason.LEFT_OUT
        # No scale suits both a mask and the scores beside it.
        elif any(tensor.name in masks for tensor in (*node.inputs, *node.outputs)):
            reason = Reason.READS_MASK
        elif None in specs.values():
            reason = Reason.SCALE_BEYOND_FP16
        else:
            quantizable[node.name] = {i: spec for i, spec in specs.items() if spec}
            continue
        floors.append(Promotion(planned[node.name], reason, "", Rung.LOW_PRECISION))
    planner.quantizable = quantizable
    planner.promote(floors)


def take_out_for_the_budget(driver: SearchDriver) -> float:
    """Promote the most harmful layers to FP16 until the budget is met. Returns the error before.

    None is promoted if quantization is not why the budget is missed.
    """
    planner, backend = driver.planner, driver.evaluator.backends.simulate
    found = driver.trial(planner.plan(), backend)
    if found.budget_ratio > 1 and driver.evaluator.options.search_time:
        unquantized = planner.plan(_take_out_all(planner, ""))
        if driver.trial(unquantized, backend).budget_ratio <= 1:
            promotions, after = driver.search(backend, found)
            planner.promote(promotions)
            if after.budget_ratio > 1:
                planner.promote(_take_out_all(planner, "no choice of layers passed"))
    return found.error


def finished_plan(planner: Planner) -> Plan:
    """Return the plan, with no pair at all unless a compute-heavy op is quantized.

    Such pairs would add error and gain nothing, and FP16's budget applies then.
    """
    if not any(walk.op_of(node) in ops.HEAVY for node in planner.below(Rung.LOW_PRECISION)):
        planner.promote(_take_out_all(planner, "no compute-heavy op is quantized"))
    return planner.plan()


def _take_out_all(planner: Planner, evidence: str) -> Iterator[Promotion]:
    for node in planner.below(Rung.LOW_PRECISION):
        yield Promotion(node, Reason.TAKEN_OUT, evidence, Rung.LOW_PRECISION)
