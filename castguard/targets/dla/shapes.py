"""Give a model's inputs the static shapes that a DLA needs."""

import math
from collections.abc import Iterable, Sequence

import onnx_graphsurgeon as gs

from castguard.base.declare import flag_of
from castguard.base.errors import InputError
from castguard.base.options import Options
from castguard.data.fit import dims_text, is_dynamic
from castguard.runtime.batching import Feed
from castguard.targets.dla.devices import DEVICES


def is_static(tensor: gs.Tensor) -> bool:
    return tensor.shape is not None and not any(map(is_dynamic, tensor.shape))


def dimensions(tensor: gs.Tensor) -> list[int]:
    """Return a tensor's shape, with -1 for a dynamic axis."""
    return [size if isinstance(size, int) else -1 for size in tensor.shape or ()]


def batch_of(shape: Sequence[int]) -> int:
    """Return the batch size. TensorRT takes the last three axes as C, H and W."""
    return math.prod(shape[:-3])


def fix_given_shapes(graph: gs.Graph, options: Options) -> None:
    """Apply a validated --shape before the data is read, so that the data is cut to fit it."""
    for option in ("min_shapes", "opt_shapes", "max_shapes"):
        if getattr(options, option):
            raise InputError(f"a DLA takes one shape, so no {flag_of(option)}", "Use --shape.")
    inputs = {tensor.name: tensor for tensor in graph.inputs}
    sizes = {
        symbol: size
        for name, shape in options.shape.items()
        for symbol, size in zip(inputs[name].shape or (), shape, strict=False)
        if isinstance(symbol, str)
    }
    for name, tensor in inputs.items():
        if name in options.shape:
            _fix(tensor, options.shape[name], options.target)
        elif tensor.shape is not None:
            tensor.shape = [sizes.get(d, d) if isinstance(d, str) else d for d in tensor.shape]


def fix_shapes_from_data(graph: gs.Graph, feeds: Iterable[Feed], target: str) -> None:
    """Give each input the shape of its samples. Raises InputError if they differ."""
    seen: dict[str, dict[tuple[int, ...], None]] = {tensor.name: {} for tensor in graph.inputs}
    for feed in feeds:
        for name, values in feed.items():
            seen[name][values.shape] = None
    for tensor in graph.inputs:
        first, *others = seen[tensor.name]
        if others:
            raise InputError(
                f"a DLA needs static shapes, but the data gives {tensor.name!r} both "
                f"{dims_text(first)} and {dims_text(others[0])}",
                "Pad or crop the samples to one shape.",
            )
        _fix(tensor, first, target)


def _fix(tensor: gs.Tensor, shape: Sequence[int], target: str) -> None:
    # In fewer than four dimensions, a first one that the model left free is still its batch.
    has_free_batch = len(shape) > 1 and tensor.shape and is_dynamic(tensor.shape[0])
    batch = max(batch_of(shape), shape[0] if has_free_batch else 1)
    if batch > (most := DEVICES[target].largest_batch):
        raise InputError(
            f"{tensor.name!r} is {dims_text(shape)}, a batch of {batch}, but the DLA of "
            f"{DEVICES[target].title} takes at most {most}",
            "Give a smaller batch with --shape, or export the model with one.",
        )
    tensor.shape = list(shape)
