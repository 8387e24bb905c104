"""Carry chosen scales through a graph, so that its FP32 results stay exactly the same.

One forward sweep tracks the exponent that each tensor really has. A weight, a bias or a norm's
epsilon absorbs a change of exponent for free. Where nothing can, a Mul by a power of two does.

    x -> MatMul(W) -> Add(x) -> LayerNorm(eps)
    x -> Mul(2^-9) -> MatMul(W) -> Add -> LayerNorm(eps * 2^-18)
"""

from collections.abc import Collection, Mapping

import onnx_graphsurgeon as gs

from castguard.analysis.limits import Limits
from castguard.analysis.ranges import Ranges
from castguard.base import dtypes
from castguard.base.dtypes import FP32
from castguard.graph import ops, walk
from castguard.graph.edit import Editor
from castguard.graph.weights import scalar_of, weight_of
from castguard.transforms.scaling import Window, is_fp32, scaled_alike, window_of

_POWERS = {"Sqrt": 0.5, "Reciprocal": -1.0}

# For a node: the exponent that it needs on each input (0 if not listed), and that of its outputs.
Demand = tuple[dict[int, int], int]


class Rescaler:
    def __init__(
        self,
        graph: gs.Graph,
        scales: Mapping[str, int],
        ranges: Ranges,
        limits: Limits,
        untouched: Collection[str],
    ) -> None:
        self._editor = Editor(graph)
        self._scales, self._ranges, self._limits = scales, ranges, limits
        self._untouched = untouched
        self._home = {t: scope for scope in walk.all_graphs(graph) for t in scope.inputs}
        self._exponent: dict[gs.Tensor, int] = {}
        self._versions: dict[tuple[gs.Tensor, int], gs.Tensor] = {}
        # By name: the nodes that now read or write scaled values, with their outputs' exponent.
        self.changed: dict[str, int] = {}

    def run(self) -> int:
        """Apply the scales in place. Returns the number of Mul nodes that it had to add."""
        for scope, node in list(walk.scoped_nodes(self._editor.graph)):
            self._home.update(dict.fromkeys(node.outputs, scope))
            needs, result = ({}, 0) if node.name in self._untouched else self._demand(node)
            for index, tensor in enumerate(list(node.inputs)):
                if (version := self._at(tensor, needs.get(index, 0))) is not tensor:
                    node.inputs[index] = version
            if result or (any(needs.values()) and walk.op_of(node) not in ops.SHAPE_READERS):
                self.changed[node.name] = result
            for index, output in enumerate(list(node.outputs)):
                if result and output.name and is_fp32(output):
                    self._scale_output(node, index, result)
        if self.changed:
            self._editor.finish()
        return sum(bool(node.outputs) for node in self._editor.added)

    def _scale_output(self, node: gs.Node, index: int, exponent: int) -> None:
        output = node.outputs[index]
        scaled = self._editor.replace_output(node, index, f"{output.name}_scaled", FP32)
        self._ranges.derive(scaled, output, exponent)
        self._exponent[output], self._versions[output, exponent] = exponent, scaled
        if output in self._editor.interface:
            self._at(output, 0)

    def _has(self, tensor: gs.Tensor) -> int:
        return self._exponent.get(tensor, 0)

    def _wants(self, tensor: gs.Tensor, otherwise: int) -> int:
        return self._scales.get(tensor.name, otherwise)

    def _window(self, tensor: gs.Tensor) -> Window:
        return window_of(tensor, self._ranges, self._limits)

    def _at(self, tensor: gs.Tensor, exponent: int) -> gs.Tensor:
        """Return `tensor` times 2**exponent, adding a Mul or a scaled constant if needed."""
        has, editor = self._has(tensor), self._editor
        if exponent == has == 0:
            return tensor
        if (tensor, exponent) not in self._versions:
            name = f"{tensor.name}_scaled"
            if isinstance(tensor, gs.Constant):
                version: gs.Tensor = editor.constant(name, weight_of(tensor).scaled(exponent))
            else:
                version = editor.variable(name, FP32, tensor) if exponent else tensor
                factor = editor.constant(f"{name}_factor", 2.0 ** (exponent - has), FP32)
                editor.connect(self._home[tensor], "Mul", [self._at(tensor, has), factor], version)
            self._ranges.derive(version, tensor, exponent)
            self._versions[tensor, exponent] = version
        return self._versions[tensor, exponent]

    def _demand(self, node: gs.Node) -> Demand:
        op = walk.op_of(node)
        if op in ops.SHAPE_READERS:
            return {0: self._has(node.inputs[0])}, 0
        if places := scaled_alike(node):
            arriving = {
                self._has(t) for i in places if isinstance(t := node.inputs[i], gs.Variable)
            }
            passing = arriving.pop() if len(arriving) == 1 else 0
            exponent = self._wants(node.outputs[0], passing)
            return dict.fromkeys(places, exponent), exponent
        if not all(is_fp32(tensor) for tensor in (*node.inputs[:1], *node.outputs[:1])):
            return {}, 0
        if ops.is_bilinear(node) or op in ("Mul", "Div"):
            return self._product(node)
        norm = ops.traits_of(node).normalization
        # A norm's further outputs, such as its mean, would need exponents of their own.
        if norm and not any(tensor.name for tensor in node.outputs[1:]):
            return self._normalization(node, norm)
        if op == "LpNormalization":
            return {0: self._has(node.inputs[0])}, 0
        power = scalar_of(node.inputs[1]) if op == "Pow" else _POWERS.get(op)
        if power in (2, 0.5, -0.5, -1) and (self._has(node.inputs[0]) * power) % 1 == 0:
            return {0: self._has(node.inputs[0])}, int(self._has(node.inputs[0]) * power)
        return {}, 0

    def _product(self, node: gs.Node) -> Demand:
        """Choose a product's exponents. One factor, a constant if possible, absorbs the change."""
        is_heavy = ops.is_bilinear(node)
        factors, output = node.inputs[:2], node.outputs[0]
        signs = (1, -1 if node.op == "Div" else 1)
        exponents = [self._wants(t, self._has(t)) if is_heavy else self._has(t) for t in factors]
        natural = exponents[0] + signs[1] * exponents[1]
        constants = [i for i, tensor in enumerate(factors) if isinstance(tensor, gs.Constant)]
        # A scalar is often an algorithm's own, as in 1 / rms: leave it, and the scales cancel.
        absorbs = bool(constants) and not (node.op == "Div" and constants == [0])
        drifts = not absorbs and (not is_heavy or self._window(output).contains(natural))
        wanted = self._wants(output, natural if drifts else 0)
        for index in constants[-1:] or (0, 1):
            missing = wanted - exponents[0] - signs[1] * exponents[1]
            if not (missing or (is_heavy and constants)):
                break
            exact = exponents[index] + signs[index] * missing
            fitting = self._window(factors[index]).nearest(exact, self._limits)
            result = wanted + signs[index] * (fitting - exact)
            is_last = bool(constants) or index == 1
            exponents[index] = (
                exact if is_last and not self._window(output).contains(result) else fitting
            )
        result = exponents[0] + signs[1] * exponents[1]
        # The third input of a Gemm or Conv is added to the product.
        return {0: exponents[0], 1: exponents[1], 2: result}, result

    def _normalization(self, node: gs.Node, norm: ops.Normalization) -> Demand:
        """Choose a norm's exponents. Epsilon absorbs the data's; scale and bias set the rest."""
        data = ops.given_inputs(node, norm.data)
        arriving = min(filter(None, (self._has(node.inputs[i]) for i in data)), default=0)
        result = self._wants(node.outputs[0], 0)
        epsilon = node.attrs.get("epsilon", norm.default_epsilon) * 4.0**arriving
        if 0 < epsilon < dtypes.smallest_normal(FP32):
            arriving = 0
        elif arriving:
            node.attrs["epsilon"] = epsilon
        needs = {index: power * arriving for index, power in norm.statistics.items()}
        needs |= dict.fromkeys(data, arriving)
        return needs | dict.fromkeys(ops.given_inputs(node, norm.affine), result), result
