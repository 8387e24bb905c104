"""Stand-ins that compute an op for which ONNX Runtime has no CPU kernel."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx import helper

from castguard.base import dtypes
from castguard.base.errors import GraphError, LoadError
from castguard.base.options import OLDEST_OPSET
from castguard.base.text import counted, one_line
from castguard.graph import walk
from castguard.graph.schemas import signature_of
from castguard.graph.weights import weight_of
from castguard.runtime.kernels import Kernel, fed_tensors, kernel_of, model_of_node, open_session

_LOCAL_DOMAIN = "castguard.local"


def without_kernels(graph: gs.Graph) -> list[gs.Node]:
    """Return the nodes whose op ONNX Runtime does not know, or cannot run in FP32 on the CPU."""
    by_op: dict[str, bool] = {}
    found = []
    for node in walk.all_nodes(graph):
        if (op := walk.op_of(node)) not in by_op:
            by_op[op] = _is_unknown(node, graph) or _is_not_implemented(node, graph)
        if by_op[op] or _is_missing_form(node):
            found.append(node)
    return found


def _is_missing_form(node: gs.Node) -> bool:
    """Whether this is a valid form of attention that its op's CPU kernel does not run."""
    op = walk.op_of(node)
    if op == "Attention" and (mask := walk.operand(node, 3)) and mask.shape is not None:
        # One row of a mask for all queries.
        rows, queries = [1, *mask.shape][-2:][0], (node.inputs[0].shape or [None] * 2)[-2]
        return rows == 1 and queries != 1
    if op == "RotaryEmbedding" and walk.operand(node, 3) is None:
        # One table for the whole batch, as torch gives it.
        batch, tables = ((tensor.shape or [None])[0] for tensor in node.inputs[:2])
        return tables == 1 and batch != 1
    # Packed inputs; and no bias, beside weights of unknown width.
    is_contrib = op in ("com.microsoft::MultiHeadAttention", "com.microsoft::Attention")
    return is_contrib and walk.operand(node, 2) is None


def _is_unknown(node: gs.Node, graph: gs.Graph) -> bool:
    """Whether the op is a plugin or a custom op. A standard op of a later opset is neither."""
    if onnx.defs.has(node.op, node.domain or ""):
        return False
    # ONNX Runtime has schemas for some of TensorRT's plugins, only to pass them on.
    return signature_of(node, graph.opset) is None or node.op.endswith("_TRT")


def _is_not_implemented(node: gs.Node, graph: gs.Graph) -> bool:
    # Old opsets and other types get their kernels from an upgrade and from widening.
    types = [tensor.dtype for tensor in fed_tensors(node)]
    is_current = node.domain or graph.opset >= OLDEST_OPSET
    if not is_current or walk.bodies(node) or not types or any(each is None for each in types):
        return False
    if types[0] != dtypes.FP32 or any(t.dtype in dtypes.LOW_PRECISION for t in node.outputs):
        return False
    try:
        open_session(model_of_node(node, graph, types), threads=1)
    except LoadError as error:
        return "Could not find an implementation" in str(error)
    return False


@dataclass(frozen=True)
class StandIn:
    """Computes one op. `origin` names it in messages; `make` gets a node and a model of it."""

    origin: str
    make: Callable[[gs.Node, onnx.ModelProto], Kernel]

    def kernel(self, node: gs.Node, model: onnx.ModelProto) -> Kernel:
        """Return a kernel that raises GraphError unless its results match the declared outputs."""
        run, outputs = self.make(node, model), [tensor for tensor in node.outputs if tensor.name]

        def checked(values: list[Any]) -> list[Any]:
            try:
                results = [np.asarray(result) for result in run(values)]
            except Exception as error:  # The user's code may raise anything.
                cause = f"{self.origin} failed: {type(error).__name__}: {one_line(error)}"
                raise GraphError(cause) from error
            if len(results) != len(outputs):
                given = counted(len(results), "array")
                raise GraphError(f"{self.origin} gave {given}, not {len(outputs)}")
            return [self._typed(*pair) for pair in zip(results, outputs, strict=True)]

        return checked

    def _typed(self, values: dtypes.Array, tensor: gs.Tensor) -> dtypes.Array:
        if tensor.dtype is None:
            return values
        if dtypes.is_float(values.dtype) != dtypes.is_float(tensor.dtype):
            raise GraphError(
                f"{self.origin} gave {values.dtype} for {tensor.name!r}, which is "
                f"{dtypes.name_of(tensor.dtype)} unless the model declares another type"
            )
        return values.astype(tensor.dtype, order="C")


def from_function(origin: str, function: Callable[..., Any]) -> StandIn:
    """Wrap a Python function. It gets the node's inputs, and the attributes that it names."""
    parameters = inspect.signature(function).parameters
    takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())

    def make(node: gs.Node, model: onnx.ModelProto) -> Kernel:
        names = [each.name for each in model.graph.input]
        attributes = {
            name: weight_of(value).read() if isinstance(value, gs.Constant) else value
            for name, value in node.attrs.items()
            if takes_all or name in parameters
        }

        def run(values: list[Any]) -> list[Any]:
            # Copies, since other nodes read these too.
            given = {name: np.array(value) for name, value in zip(names, values, strict=True)}
            results = function(*(given.get(tensor.name) for tensor in node.inputs), **attributes)
            return list(results) if isinstance(results, tuple | list) else [results]

        return run

    return StandIn(origin, make)


def from_model(origin: str, decomposition: onnx.ModelProto) -> StandIn:
    """Wrap an ONNX model: its local function of the op's name, or else its graph."""

    def make(node: gs.Node, model: onnx.ModelProto) -> Kernel:
        own = next((each for each in decomposition.functions if each.name == node.op), None)
        function, call = own or _as_function(decomposition, node.op), model.graph.node[0]
        known = {*function.attribute, *(each.name for each in function.attribute_proto)}
        attributes = [each for each in call.attribute if each.name in known]
        call.ClearField("attribute")
        call.attribute.extend(attributes)
        call.domain = function.domain
        model.functions.extend([*decomposition.functions, *([] if own else [function])])
        versions = {each.domain: 1 for each in model.functions}
        for each in (*decomposition.opset_import, *function.opset_import):
            versions[each.domain] = each.version
        model.ClearField("opset_import")
        model.opset_import.extend(helper.make_opsetid(*entry) for entry in versions.items())
        model.ir_version = max(model.ir_version, decomposition.ir_version, 8)
        return kernel_of(model)

    return StandIn(origin, make)


def _as_function(model: onnx.ModelProto, name: str) -> onnx.FunctionProto:
    graph = model.graph
    weights = {weight.name: weight for weight in graph.initializer}
    constants = [helper.make_node("Constant", [], [n], value=w) for n, w in weights.items()]
    inputs = [each.name for each in graph.input if each.name not in weights]
    outputs, nodes = [each.name for each in graph.output], [*constants, *graph.node]
    return helper.make_function(_LOCAL_DOMAIN, name, inputs, outputs, nodes, model.opset_import)


def from_libraries(node: gs.Node, paths: list[Path], graph: gs.Graph) -> StandIn | None:
    """Wrap the custom-op libraries if one has the op. Raises InputError if one does not load."""
    if not paths:
        return None
    types = [dtypes.FP32 if t.dtype is None else t.dtype for t in fed_tensors(node)]
    try:
        open_session(model_of_node(node, graph, types), libraries=paths)
    except LoadError as error:
        if "not a registered function/op" in str(error) or "No Op registered" in str(error):
            return None
    origin = ", ".join(path.name for path in paths)
    return StandIn(origin, lambda _, model: kernel_of(model, libraries=paths))
