"""Decide each node's precision. The graph does not change."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import onnx_graphsurgeon as gs

from castguard import dtypes
from castguard.analysis.ranges import Ranges
from castguard.errors import InputError, counted, listed
from castguard.graph import walk
from castguard.options import DEFAULTS, flag_of
from castguard.pipeline.base import Finding, Pass
from castguard.pipeline.context import Context
from castguard.pipeline.tuning import RAISED, Tuner
from castguard.precision.flatten import Flat
from castguard.precision.masks import find_masks
from castguard.precision.plan import Plan
from castguard.precision.planner import Planner
from castguard.precision.protection import Protection
from castguard.precision.rules import apply_rules
from castguard.precision.slots import is_planned, obstacle
from castguard.precision.wishes import resolve_wishes

_DECIDED_BY_A_PLAN = (
    "exclude",
    "exclude_op",
    "include",
    "include_op",
    "io_type",
    "low_precision_io",
    "data_max",
    "init_max",
)


@dataclass(frozen=True)
class PlanPrecision(Pass):
    name: ClassVar[str] = "plan"
    search_time: float = DEFAULTS.search_time

    def run(self, graph: gs.Graph, context: Context) -> Iterator[Finding]:
        ranges = context.ranges(graph)
        flat = context.flat(graph)
        if context.replayed_plan is not None:
            _check_replay(context.replayed_plan, flat, context)
            context.plan = context.replayed_plan
            yield Finding(f"Replayed {context.options.plan}.")
            return
        options, limits = context.options, context.limits
        masks = find_masks(flat.graph, ranges, limits.dtype, limits.largest)
        wishes = resolve_wishes(graph, options)
        wishes.included.update(
            {
                name: f"--trust {name}"
                for name in context.reference.trusted_casts & flat.narrowing_casts
            }
        )
        planner = Planner(flat, masks, wishes, options.precision)
        planner.protect(
            apply_rules(flat, planner.candidates, ranges, masks, limits, options.target)
        )
        if options.converter == "autocast":
            planner.protect(_nested_nodes(flat.graph))
        tuner = Tuner(planner, ranges, context, self.search_time)
        if self.search_time:
            tuner.tune()
        if tuner.ran_out_of_time:
            message = (
                f"The search used up its {self.search_time:g} s. More --search-time may lower more."
            )
            yield Finding(message, severity="warning")
        context.plan = planner.plan({}).model_copy(update={"scales": context.scales})
        lowered = (
            f"{len(context.plan.low_nodes):,} of {counted(len(context.plan.nodes), 'float node')}"
        )
        yield Finding(
            f"{lowered} go to {options.precision}, after {counted(tuner.trials, 'trial')}."
        )
        for warning in (*planner.warnings, *_disappointments(context.plan, flat, ranges, context)):
            yield Finding(warning, severity="warning")


def _nested_nodes(graph: gs.Graph) -> Iterator[Protection]:
    for scope, node in walk.scoped_nodes(graph):
        if scope is not graph:
            yield Protection(
                node, "not supported", "AutoCast cannot lower nested graphs; builtin can"
            )


def _disappointments(plan: Plan, flat: Flat, ranges: Ranges, context: Context) -> Iterator[str]:
    low = plan.low_nodes
    if not low or (ranges.flops and low.isdisjoint(ranges.flops)):
        what = "MatMul, Gemm or Conv" if low else "node"
        yield (
            f"No {what} is in {plan.precision}, so expect no speed-up. "
            "The report gives each node's reason."
        )
    reasons = {plan.nodes[name].reason for name in ranges.flops.keys() & plan.nodes.keys()}
    if (
        RAISED in reasons
        and not low.isdisjoint(ranges.flops)
        and context.options.validation is None
    ):
        samples = counted(len(context.reference.samples), "sample")
        yield (
            f"This model is sensitive to rounding, and its plan was fitted to {samples}. "
            "Other data may miss the budget: check with --validation."
        )
    for name, kind in plan.io_types.items():
        stats = ranges.tensors.get(name)
        if stats is not None and stats.magnitude > dtypes.limits(dtypes.BY_NAME[kind])[1]:
            yield (
                f"{name!r} reaches {stats.magnitude:.4g}, beyond {kind}. "
                "Make it fp32 with --io-type."
            )
    if stuck := [
        n
        for n in context.options.state
        if plan.io_types.get(n, dtypes.name_of(flat.interface[n])) == "fp32"
    ]:
        yield f"The state {listed(stuck, 3)} is FP32, since a node that reads or writes it is FP32."


def _check_replay(plan: Plan, flat: Flat, context: Context) -> None:
    options = context.options
    for option in _DECIDED_BY_A_PLAN:
        if getattr(options, option):
            raise InputError(
                f"--plan already decides what {flag_of(option)} would",
                "Leave one out, or edit the plan.",
            )
    if plan.precision != options.precision:
        raise InputError(
            f"the plan is for {plan.precision}, not {options.precision}", "Leave --precision out."
        )
    nodes = {node.name: node for node in walk.all_nodes(flat.graph) if is_planned(node)}
    planned = {(name, decision.op) for name, decision in plan.nodes.items()}
    differing = {name for name, _ in planned ^ {(name, node.op) for name, node in nodes.items()}}
    if differing := differing | (plan.io_types.keys() - flat.interface.keys()):
        cause = (
            f"the plan {options.plan} is for another model: "
            f"they differ in {listed(sorted(differing), 3)}"
        )
        raise InputError(cause, "Run without --plan to make a new one.")
    for name in sorted(plan.low_nodes):
        if why := obstacle(nodes[name], plan.dtype, flat.graph.opset):
            raise InputError(f"the plan lowers {name!r}, but {why}", 'Set its type to "fp32".')
