"""Faults in a candidate's inputs and outputs, which no comparison of its nodes can show."""

from collections.abc import Iterator

import numpy as np
import onnx_graphsurgeon as gs

from castguard.base import dtypes
from castguard.base.formats.audit import Fault, Kind
from castguard.data.fit import fits, shape_text
from castguard.graph import walk
from castguard.verify.diagnose.localize import FailingSample
from castguard.verify.error import is_numeric


def misshapen_inputs(graph: gs.Graph, sample: FailingSample) -> Iterator[Fault]:
    feed = sample.feed
    for tensor in graph.inputs:
        if tensor.shape is None or not isinstance(values := feed.get(tensor.name), np.ndarray):
            continue
        if not fits(values.shape, tensor.shape):
            detail = (
                f"The candidate takes {tensor.name!r} with shape {shape_text(tensor.shape)}, "
                f"and the reference is fed {list(values.shape)}."
            )
            advice = "Export both models with the same input shapes."
            yield _fault("crash", tensor, sample, detail, advice)


def truncated_inputs(graph: gs.Graph, sample: FailingSample, blamed: str | None) -> Iterator[Fault]:
    """Integer inputs that are fed fractions. The node that reads one gets the blame otherwise."""
    feed = sample.feed
    for tensor in graph.inputs:
        values = feed.get(tensor.name)
        if values is None or not (dtypes.is_integer(tensor.dtype) and is_numeric(values)):
            continue
        is_read = any(blamed in (None, node.name) for node in tensor.outputs)
        if is_read and dtypes.is_float(values.dtype) and (values != np.rint(values)).any():
            detail = (
                f"The input {tensor.name!r} is {dtypes.name_of(tensor.dtype).upper()}, "
                "and the data's fractions are cut off."
            )
            advice = "Make this input a float. If it is quantized, start with a QuantizeLinear."
            yield _fault("lost-resolution", tensor, sample, detail, advice)


def integer_outputs(graph: gs.Graph, reference: gs.Graph, sample: FailingSample) -> Iterator[Fault]:
    """Failed outputs that hold whole numbers in place of the reference's floats."""
    floats = {tensor.name for tensor in reference.outputs if dtypes.is_float(tensor.dtype)}
    for tensor in graph.outputs:
        if tensor.name in floats.intersection(sample.failed) and dtypes.is_integer(tensor.dtype):
            detail = (
                f"It gives the output {tensor.name!r} as {dtypes.name_of(tensor.dtype).upper()}, "
                "where the reference has floats."
            )
            advice = "Make this output a float. If it is quantized, end with a DequantizeLinear."
            yield _fault("divergence", tensor, sample, detail, advice)


def _fault(kind: Kind, tensor: gs.Tensor, sample: FailingSample, detail: str, advice: str) -> Fault:
    node = walk.producer(tensor)
    return Fault(
        kind=kind,
        role="cause",
        node=node.name if node else None,
        op=node.op if node else None,
        tensor=tensor.name,
        type=dtypes.name_of(tensor.dtype),
        sample=sample.name,
        detail=detail,
        advice=advice,
    )
