"""A plan in the making: the user's lists first, then whatever else keeps a node in FP32."""

import logging
from collections.abc import Collection, Iterable, Mapping

import onnx_graphsurgeon as gs

from castguard.analysis.limits import KeepFp32
from castguard.base import dtypes
from castguard.base.errors import InputError
from castguard.base.formats.plan import FORMAT_VERSION, Decision, Plan, TypeName
from castguard.base.options import Precision
from castguard.base.text import listed
from castguard.graph import walk
from castguard.graph.slots import is_planned, unsupported_reason
from castguard.planning.cast_minimizer import CastMinimizer
from castguard.planning.overrides import PrecisionOverrides
from castguard.transforms.fp32_graph import Fp32Graph
from castguard.transforms.masks import Masks

log = logging.getLogger(__name__)

# By node name: the reason for FP32, and the evidence.
Reasons = dict[str, tuple[str, str]]

PROMOTED = "needed for the budget"
SAVES_CASTS = ("saves Casts", "its neighbours are FP32")
BEFORE_AN_OUTPUT = ("before an FP32 output", "")
_KEPT_WHEN_PLAIN = ("excluded", "not supported", "builds a mask")


class Planner:
    def __init__(
        self,
        fp32: Fp32Graph,
        masks: Masks,
        overrides: PrecisionOverrides,
        precision: Precision,
        on_dla: Collection[str] = (),
    ) -> None:
        self.fp32, self._overrides, self.on_dla = fp32, overrides, on_dla
        self._blank = Plan(
            precision=precision, nodes={}, masks=sorted(masks.tensors), mask_floor=masks.floor
        )
        self._nodes = list(filter(is_planned, walk.all_nodes(fp32.graph)))
        self.kept: Reasons = {}
        # The nodes that accumulate in FP32 while they are low, each with the evidence.
        self.wide_sums: dict[str, str] = {}
        self.warnings: list[str] = []
        for node in self._nodes:
            if node.name in overrides.excluded:
                self.kept[node.name] = ("excluded", overrides.excluded[node.name])
            elif why := unsupported_reason(node, self._blank.dtype, fp32.graph.opset):
                self.kept[node.name] = ("not supported", why)
        self._refuse_impossible_inclusions()
        declared = {name: dtypes.name_of(dtype) for name, dtype in fp32.interface.items()}
        low_io = {name for name, kind in (declared | overrides.io_types).items() if kind != "fp32"}
        self._cast_minimizer = CastMinimizer(
            fp32.graph,
            {*overrides.included, *on_dla},
            {*low_io, *overrides.state, *overrides.state.values()},
        )

    @property
    def candidates(self) -> list[gs.Node]:
        """The nodes that are low so far, but need not be."""
        decided = self.kept.keys() | self._overrides.included.keys()
        return [node for node in self._nodes if node.name not in decided]

    @property
    def low(self) -> list[gs.Node]:
        """The candidates, and the nodes that the user has included."""
        return [node for node in self._nodes if node.name not in self.kept]

    def protect(self, protections: Iterable[KeepFp32]) -> None:
        open_nodes = set(self.candidates)
        for node, reason, evidence in protections:
            if node in open_nodes and node.name not in self.kept:
                log.debug("%s stays in FP32, %s: %s", node.name, reason, evidence)
                self.kept[node.name] = (reason, evidence)

    def plan(self, promoted: Mapping[str, tuple[str, str]]) -> Plan:
        """The plan if `promoted` stays FP32 too."""
        low = self.low_without(promoted)
        return self._plan_of(
            low - self._cast_minimizer.nodes_to_promote(low), {**self.kept, **promoted}
        )

    def low_without(self, promoted: Collection[str]) -> set[str]:
        return {node.name for node in self._nodes}.difference(self.kept, promoted)

    def plain(self) -> Plan:
        """What a converter without rules would do. It too keeps a mask finite."""
        kept = {name: why for name, why in self.kept.items() if why[0] in _KEPT_WHEN_PLAIN}
        return self._plan_of({node.name for node in self._nodes} - kept.keys(), kept, {})

    def plan_of_only(self, low: Collection[str]) -> Plan:
        """An experiment, in which nothing else is low."""
        return self._plan_of(low, {})

    def _plan_of(
        self, low: Collection[str], reasons: Reasons, wide: Mapping[str, str] | None = None
    ) -> Plan:
        nodes, wide = {}, self.wide_sums if wide is None else wide
        for node in self._nodes:
            kind: TypeName = "fp32"
            reason, evidence = reasons.get(node.name, SAVES_CASTS)
            if node.name in low:
                kind, evidence = self._blank.precision, self._overrides.included.get(node.name, "")
                reason = "included" if evidence else "allowed"
                if node.name in wide:
                    reason, evidence = "accumulates in FP32", wide[node.name]
            nodes[node.name] = Decision(op=node.op, type=kind, reason=reason, evidence=evidence)
        plan = self._blank.model_copy(update={"nodes": nodes, "io_types": self._io_types(low)})
        if wide_sums := [name for name in wide if name in low]:
            plan.wide_sums, plan.format_version = wide_sums, FORMAT_VERSION
        return plan

    def _io_types(self, low: Collection[str]) -> dict[str, str]:
        """State is low when the nodes that read and write it are, so that no step casts it."""
        types, graph = dict(self._overrides.io_types), self.fp32.graph
        ends = {tensor.name: tensor for tensor in (*graph.inputs, *graph.outputs)}
        for output, source in self._overrides.state.items():
            users = list(filter(is_planned, (*ends[output].inputs, *ends[source].outputs)))
            if output not in types and ends[output].dtype in dtypes.PLANNED:
                is_low = bool(users) and all(node.name in low for node in users)
                types |= dict.fromkeys(
                    (output, source), self._blank.precision if is_low else "fp32"
                )
        return {
            n: kind for n, kind in types.items() if kind != dtypes.name_of(self.fp32.interface[n])
        }

    def _refuse_impossible_inclusions(self) -> None:
        possible, included = (
            {node.name for node in self._nodes} - self.kept.keys(),
            self._overrides.included,
        )
        for option in dict.fromkeys(included.values()):
            names = [name for name, chosen_by in included.items() if chosen_by == option]
            refused = [name for name in names if name in self.kept]
            why = self.kept[refused[0]][1] if refused else "it does no float arithmetic"
            if possible.isdisjoint(names):
                cause = f"{option} cannot be honoured for {listed(refused or names, 3)}: {why}"
                raise InputError(cause, "Leave it out.")
            if refused:
                self.warnings.append(f"{option} leaves {listed(refused, 3)} in FP32: {why}.")
