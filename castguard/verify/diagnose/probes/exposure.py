"""Read a graph's tensors on a real backend, by making them outputs of a copy.

That changes what the backend fuses, so these values never decide a verdict.
"""

import math
from collections.abc import Mapping

import onnx_graphsurgeon as gs

from castguard.base import dtypes
from castguard.base.dtypes import FP32, Array
from castguard.base.errors import GraphError
from castguard.graph import edit
from castguard.graph.edit import Editor
from castguard.runtime.batching import Feed
from castguard.targets.backend import Backend

# A backend returns all its outputs at once, and builds slowly with many.
_MOST_ELEMENTS = 2**25
_MOST_TENSORS = 512


def exposed_values(
    backend: Backend, graph: gs.Graph, feed: Feed, sizes: Mapping[str, int]
) -> dict[str, Array]:
    """The values of as many of the main graph's tensors in `sizes` as fit, evenly spread."""
    copy = edit.clone(graph)
    editor = Editor(copy)
    wanted = [t for node in copy.nodes for t in node.outputs if sizes.get(t.name, 0) > 0]
    outputs = {tensor.name: tensor for tensor in copy.outputs if tensor.name in sizes}
    for tensor in _spread([t for t in wanted if t.name not in outputs], sizes):
        # NumPy has no BF16 that a backend could return.
        output = editor.converted(copy, tensor, FP32) if tensor.dtype == dtypes.BF16 else tensor
        outputs[tensor.name] = output
        copy.outputs.append(output)
    editor.finish()
    with backend.load(copy, [feed]) as loaded:
        if loaded.run is None:
            raise GraphError(loaded.detail or "it only builds")
        results = loaded.run(feed)
    return {name: dtypes.convert(results[output.name], FP32) for name, output in outputs.items()}


def _spread(tensors: list[gs.Tensor], sizes: Mapping[str, int]) -> list[gs.Tensor]:
    stride = math.ceil(len(tensors) / _MOST_TENSORS) or 1
    chosen = sorted(tensors[::stride], key=lambda tensor: sizes[tensor.name])
    # The largest go first: a network's small tensors are spread all through it.
    total = sum(sizes[tensor.name] for tensor in chosen)
    while total > _MOST_ELEMENTS:
        total -= sizes[chosen.pop().name]
    return chosen
