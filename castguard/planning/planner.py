"""The planner keeps each node's floor on the ladder of precisions, and makes plans from those."""

import logging
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import onnx_graphsurgeon as gs

from castguard.base import dtypes
from castguard.base.errors import InputError
from castguard.base.formats.plan import FORMAT_VERSION, Decision, Plan
from castguard.base.schemes import Reason, Rung
from castguard.base.text import listed
from castguard.graph import walk
from castguard.graph.schemas import is_planned, unsupported_reason
from castguard.planning.cast_minimizer import CastMinimizer
from castguard.planning.overrides import Overrides
from castguard.transforms.guards import crowded_tensors
from castguard.transforms.lowering import Lowering
from castguard.transforms.qdq import QuantizedOperands

log = logging.getLogger(__name__)

SAVES_CASTS = "its neighbours are FP32"
_KEPT_WHEN_PLAIN = (Reason.EXCLUDED, Reason.NOT_SUPPORTED, Reason.BUILDS_MASK)


class Promotion(NamedTuple):
    """A floor for a node: it must be computed at least as precisely as `rung`."""

    node: gs.Node
    reason: str
    evidence: str
    rung: Rung = Rung.FP32


class Planner:
    """Every node gets the lowest rung that its floor allows. `promote` alone raises a floor."""

    def __init__(
        self,
        lowering: Lowering,
        start: Plan,
        overrides: Overrides,
        on_dla: Collection[str] = (),
        tied: Iterable[tuple[list[gs.Node], str]] = (),
    ) -> None:
        """If `start` lists nodes, their types and accumulators stay as they are.

        Each of the `tied` groups goes to FP32 as one, for the reason beside it.
        """
        self._tied = list(tied)
        self.fp32 = fp32 = lowering.fp32
        self.lowering, self.start, self._overrides, self.on_dla = lowering, start, overrides, on_dla
        self.nodes = list(filter(is_planned, walk.all_nodes(fp32.graph)))
        self.floors: dict[str, Promotion] = {}
        # The quantizer's choice. It outranks a floor, which is about floats' sums and roundings.
        self.quantized: QuantizedOperands = {}
        self.warnings: list[str] = []
        self._cast_minimizer = None
        if start.nodes:
            for node in self.nodes:
                if (old := start.nodes[node.name]).rung > Rung.LOW_PRECISION:
                    self.floors[node.name] = Promotion(node, old.reason, old.evidence, old.rung)
            return
        for node in self.nodes:
            if option := overrides.excluded.get(node.name):
                self.floors[node.name] = Promotion(node, Reason.EXCLUDED, option)
            elif why := unsupported_reason(node, start.dtype, fp32.graph.opset):
                self.floors[node.name] = Promotion(node, Reason.NOT_SUPPORTED, why)
        self._refuse_impossible_inclusions()
        types = {n: dtypes.name_of(t) for n, t in fp32.interface.items()} | overrides.io_types
        lowered_io = {name for name, kind in types.items() if kind != "fp32"}
        lowered_io.update(overrides.state, overrides.state.values())
        self._cast_minimizer = CastMinimizer(fp32.graph, {*overrides.included, *on_dla}, lowered_io)
        self._crowded = crowded_tensors(fp32.graph, lowering.ranges, start.dtype)

    def below(self, rung: Rung) -> list[gs.Node]:
        """Return the nodes whose floor is still below `rung`."""
        return [node for node in self.nodes if self._rung(node.name, self.floors) < rung]

    @property
    def candidates(self) -> list[gs.Node]:
        """The nodes that may yet be promoted to FP32. The user's --include forbids that."""
        return [n for n in self.below(Rung.FP32) if n.name not in self._overrides.included]

    def promote(self, promotions: Iterable[Promotion]) -> None:
        """Raise these floors. Of several promotions to one rung, a node keeps the first."""
        before, self.floors = self.floors, self._raised(promotions, self.floors)
        for name, floor in self.floors.items():
            if floor is not before.get(name):
                log.debug("%s gets %s, %s: %s", name, floor.rung.name, floor.reason, floor.evidence)

    def plan(self, promotions: Iterable[Promotion] = ()) -> Plan:
        """Return the plan that the floors give, as if these `promotions` were made too."""
        floors = self._raised(promotions, self.floors)
        if self._cast_minimizer is not None:
            for node in self._cast_minimizer.nodes_to_promote(self._low_precision(floors)):
                floors[node.name] = Promotion(node, Reason.SAVES_CASTS, SAVES_CASTS)
            lowered = self._low_precision(floors)
            for node in self._cast_minimizer.sparing_guards(lowered, self._crowded):
                floors[node.name] = Promotion(node, Reason.TOO_LARGE, "a Cast would need a guard")
        for group, why in self._tied:
            if any(self._rung(node.name, floors) == Rung.FP32 for node in group):
                together = (Promotion(node, Reason.NOT_SUPPORTED, why) for node in group)
                floors = self._raised(together, floors)
        return self._plan_of(floors)

    def plain(self) -> Plan:
        """Return the plan of a converter without rules. It too keeps a mask finite."""
        kept = {name: f for name, f in self.floors.items() if f.reason in _KEPT_WHEN_PLAIN}
        return self._plan_of(kept).unquantized()

    def plan_of_only(self, names: Collection[str]) -> Plan:
        """Return an experiment, in which every node but the named is FP32."""
        rest = (node for node in self.below(Rung.FP32) if node.name not in names)
        raised = {node.name: Promotion(node, Reason.BUDGET, "") for node in rest}
        return self._plan_of(self.floors | raised)

    def _rung(self, name: str, floors: Mapping[str, Promotion]) -> Rung:
        if name in self.quantized:
            return Rung.QUANTIZED
        return floors[name].rung if name in floors else Rung.LOW_PRECISION

    def _raised(
        self, promotions: Iterable[Promotion], floors: Mapping[str, Promotion]
    ) -> dict[str, Promotion]:
        floors, planned, included = dict(floors), set(self.nodes), self._overrides.included
        for each in promotions:
            name = each.node.name
            is_allowed = each.node in planned and not (each.rung == Rung.FP32 and name in included)
            if is_allowed and (name not in floors or floors[name].rung < each.rung):
                floors[name] = each
        return floors

    def _low_precision(self, floors: Mapping[str, Promotion]) -> set[str]:
        return {node.name for node in self.nodes if self._rung(node.name, floors) < Rung.FP32}

    def _plan_of(self, floors: Mapping[str, Promotion]) -> Plan:
        nodes = {node.name: self._decision(node, floors) for node in self.nodes}
        io_types = self.start.io_types if self.start.nodes else self._io_types(floors)
        schemes = (spec.scheme for specs in self.quantized.values() for spec in specs.values())
        update = {"nodes": nodes, "io_types": io_types, "quantize": next(schemes, None)}
        return self.start.model_copy(update={"format_version": FORMAT_VERSION, **update})

    def _decision(self, node: gs.Node, floors: Mapping[str, Promotion]) -> Decision:
        rung, evidence = self._rung(node.name, floors), self._overrides.included.get(node.name, "")
        reason: str = Reason.INCLUDED if evidence else Reason.ALLOWED
        earlier = self.start.nodes.get(node.name)
        is_still_true = earlier and (earlier.rung == rung or earlier.reason == Reason.INCLUDED)
        floor = None if rung == Rung.QUANTIZED else floors.get(node.name)
        if why := floor or (earlier if is_still_true else None):
            reason, evidence = why.reason, why.evidence
        return Decision(
            op=node.op,
            type="fp32" if rung == Rung.FP32 else self.start.precision,
            accumulator="fp32" if rung == Rung.FP32_ACCUMULATOR else None,
            quantized=dict(self.quantized[node.name]) if rung == Rung.QUANTIZED else {},
            reason=reason,
            evidence=evidence,
        )

    def _io_types(self, floors: Mapping[str, Promotion]) -> dict[str, str]:
        """Return the changed I/O types. State follows its nodes, so that no step casts it."""
        types, graph = dict(self._overrides.io_types), self.fp32.graph
        ends = {tensor.name: tensor for tensor in (*graph.inputs, *graph.outputs)}
        for output, source in self._overrides.state.items():
            users = list(filter(is_planned, (*ends[output].inputs, *ends[source].outputs)))
            if output not in types and ends[output].dtype in dtypes.PLANNED:
                highest = max((self._rung(n.name, floors) for n in users), default=Rung.FP32)
                kind = "fp32" if highest == Rung.FP32 else self.start.precision
                types |= dict.fromkeys((output, source), kind)
        declared = {name: dtypes.name_of(dtype) for name, dtype in self.fp32.interface.items()}
        return {name: kind for name, kind in types.items() if kind != declared[name]}

    def _refuse_impossible_inclusions(self) -> None:
        possible, included = self._low_precision(self.floors), self._overrides.included
        for option in dict.fromkeys(included.values()):
            names = [name for name, chosen_by in included.items() if chosen_by == option]
            refused = [name for name in names if name in self.floors]
            why = self.floors[refused[0]].evidence if refused else "it does no float arithmetic"
            if possible.isdisjoint(names):
                cause = f"{option} cannot be honoured for {listed(refused or names, 3)}: {why}"
                raise InputError(cause, "Leave it out.")
            if refused:
                self.warnings.append(f"{option} leaves {listed(refused, 3)} in FP32: {why}.")
