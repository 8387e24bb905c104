"""Small graphs in ONNX's text syntax, and an oracle that shares no code with castguard."""

import math

import numpy as np
import onnx
import onnx.parser
import onnxruntime
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun
from onnx.reference.ops import op_loop, op_scan

from castguard.data.samples import open_samples, read_inputs
from castguard.graph.canonicalize import canonicalize
from castguard.graph.protobuf import import_model

FP32, FP16, BF16 = onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16
LINEAR = "(float[N,32] x) => (float[N,32] y) { [first] h = MatMul(x, W) [act] a = Relu(h) [second] y = MatMul(a, V) }"


def weights(seed=0, scale=1.0, shape=(32, 32)):
    values = np.random.default_rng(seed).standard_normal(shape) * scale / shape[0] ** 0.5
    return values.astype(np.float32)


def rows(seed=1, scale=1.0, shape=(6, 32)):
    return (np.random.default_rng(seed).standard_normal(shape) * scale).astype(np.float32)


def model_of(text, opset=19, functions="", domains="", **constants):
    """W and V are ordinary 32x32 weights unless given."""
    header = f'<ir_version: 9, opset_import: ["": {opset}{domains}]>'
    model = onnx.parser.parse_model(f"{header} graph {text} {functions}")
    defaults = {
        name: weights(seed) for seed, name in enumerate("WV", 10) if name in _read(model.graph)
    }
    for name, values in (defaults | constants).items():
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(values), name))
    return model


def _read(graph):
    return {name for node in nodes_of(graph) for name in node.input}


def graph_of(text, **arguments):
    return canonicalize(import_model(model_of(text, **arguments)))


def nodes_of(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from nodes_of(attribute.g)


def types_of(model):
    """Each tensor's element type, by ONNX's own strict inference."""
    graphs = [onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True).graph]
    graphs += [attribute.g for node in nodes_of(graphs[0]) for attribute in node.attribute]
    types = {tensor.name: tensor.data_type for graph in graphs for tensor in graph.initializer}
    for graph in graphs:
        for info in (*graph.input, *graph.value_info, *graph.output):
            types[info.name] = info.type.tensor_type.elem_type
    return types


def node_types(model):
    """The type of each node's first output, by node name."""
    types = types_of(model)
    return {node.name: types.get(node.output[0]) for node in nodes_of(model.graph)}


def heavy_types(model):
    types = node_types(model)
    return {types[n.name] for n in nodes_of(model.graph) if n.op_type in ("MatMul", "Gemm", "Conv")}


def ops_of(model):
    return [node.op_type for node in nodes_of(model.graph)]


class Loop(op_loop.Loop):
    """ONNX's evaluator takes an omitted condition for False."""

    def _run(self, count, condition, *state, **rest):
        return super()._run(
            count, np.array(True) if condition is None else condition, *state, **rest
        )


class Scan(op_scan.Scan):
    """ONNX's evaluator hides the outer scope, and miscounts the state. Only axis 0, forwards."""

    def need_context(self):
        return True

    def _run(self, *inputs, context, **_):
        count = len(inputs) - self.num_scan_inputs
        state, scanned = inputs[:count], []
        for slices in zip(*inputs[count:], strict=True):
            feed = dict(zip(self.input_names, (*state, *slices), strict=True))
            outputs = self.body.run(None, context | feed)
            state = outputs[:count]
            scanned.append(outputs[count:])
        return (*state, *map(np.stack, zip(*scanned, strict=True)))


try:
    from onnx.reference.ops_optimized import op_conv_optimized as op_conv
except ImportError:  # Gone in onnx 1.24.
    from onnx.reference.ops import op_conv


class Conv(op_conv.Conv):
    """ONNX's evaluator works out SAME_UPPER from the batch and channel axes."""

    def _run(self, x, w, *bias, **attributes):
        if attributes["auto_pad"] == "SAME_UPPER":
            axes = zip(x.shape[2:], w.shape[2:], attributes["strides"], strict=True)
            totals = [max(kernel - 1 - (size - 1) % stride, 0) for size, kernel, stride in axes]
            pads = [total // 2 for total in totals] + [total - total // 2 for total in totals]
            attributes |= {"auto_pad": "NOTSET", "pads": pads}
        return super()._run(x, w, *bias, **attributes)


class Gelu(OpRun):
    op_domain = "com.microsoft"

    def _run(self, x, **_):
        return ((x * (1 + np.vectorize(math.erf)(x / np.float64(2) ** 0.5)) / 2).astype(x.dtype),)


def run_truly(model, feed):
    """NumPy computes FP16 and BF16 tensors in their own types, so nothing is hidden."""
    with np.errstate(all="ignore"):
        return ReferenceEvaluator(model, new_ops=[Loop, Scan, Conv, Gelu]).run(None, feed)


def run_ort(model, feed):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"]
    )
    return session.run(None, feed)


def error(expected, got):
    expected, got = np.asarray(expected, np.float64), np.asarray(got, np.float64)
    assert got.shape == expected.shape
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)


def samples_of(data, graph, scratch, batch_size=None):
    return open_samples(read_inputs(data, graph, scratch), graph.inputs, batch_size, None)


def quantized_layers(model):
    """The products whose first two inputs come straight from a DQ."""
    results = {n.output[0] for n in model.graph.node if n.op_type == "DequantizeLinear"}
    heavy = ("MatMul", "Gemm", "Conv", "ConvTranspose")
    return {n.name for n in model.graph.node if n.op_type in heavy and {*n.input[:2]} <= results}
