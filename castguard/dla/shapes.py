"""Give a model's inputs the static shapes that a DLA needs."""

import math
from collections.abc import Sequence

import onnx_graphsurgeon as gs

from castguard.data.samples import Samples
from castguard.dla.targets import TARGETS
from castguard.errors import InputError, suggest
from castguard.options import Options, flag_of


def is_static(tensor: gs.Tensor) -> bool:
    return tensor.shape is not None and all(map(_is_fixed, tensor.shape))


def dimensions(tensor: gs.Tensor) -> list[int]:
    """The shape of a static tensor."""
    return [int(size or 0) for size in tensor.shape or ()]


def batch_of(shape: Sequence[int]) -> int:
    """TensorRT takes the last three dimensions as C, H and W, and the rest as the batch."""
    return math.prod(shape[:-3])


def shape_text(shape: Sequence[int | str | None]) -> str:
    return "x".join("?" if size is None else str(size) for size in shape) or "scalar"


def fix_given_shapes(graph: gs.Graph, options: Options) -> None:
    """Apply --shape before the data is read, so that the data is cut to fit it."""
    if not options.for_dla:
        return
    for option in ("min_shapes", "opt_shapes", "max_shapes"):
        if getattr(options, option):
            raise InputError(f"a DLA takes one shape, so no {flag_of(option)}", "Use --shape.")
    inputs = {tensor.name: tensor for tensor in graph.inputs}
    for name, shape in options.shape.items():
        if name not in inputs:
            cause = f"--shape names {name!r}, which is not an input"
            raise InputError(cause, suggest(name, inputs))
        declared = inputs[name].shape
        if declared is not None and not _fits(shape, declared):
            cause = f"--shape gives {name!r} {shape_text(shape)}, but it is {shape_text(declared)}"
            raise InputError(cause, "Change only the free dimensions.")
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


def fix_shapes_from_data(graph: gs.Graph, samples: Sequence[Samples], target: str) -> None:
    """Every sample must then have the one shape of each input."""
    seen: dict[str, dict[tuple[int, ...], None]] = {tensor.name: {} for tensor in graph.inputs}
    for feed in (feed for each in samples for feed in each):
        for name, values in feed.items():
            seen[name][values.shape] = None
    for tensor in graph.inputs:
        first, *others = seen[tensor.name]
        if others:
            raise InputError(
                f"a DLA needs static shapes, but the data gives {tensor.name!r} both "
                f"{shape_text(first)} and {shape_text(others[0])}",
                "Pad or crop the samples to one shape.",
            )
        _fix(tensor, first, target)


def _is_fixed(size: int | str | None) -> bool:
    return isinstance(size, int) and size >= 0


def _fits(shape: Sequence[int], declared: Sequence[int | str | None]) -> bool:
    return len(shape) == len(declared) and all(
        not _is_fixed(old) or old == new for old, new in zip(declared, shape, strict=True)
    )


def _fix(tensor: gs.Tensor, shape: Sequence[int], target: str) -> None:
    # In fewer than four dimensions, a first one that the model left free is still its batch.
    has_free_batch = len(shape) > 1 and tensor.shape and not _is_fixed(tensor.shape[0])
    batch = max(batch_of(shape), shape[0] if has_free_batch else 1)
    if batch > (most := TARGETS[target].largest_batch):
        raise InputError(
            f"{tensor.name!r} is {shape_text(shape)}, a batch of {batch}, but the DLA of "
            f"{TARGETS[target].title} takes at most {most}",
            "Give a smaller batch with --shape, or export the model with one.",
        )
    tensor.shape = list(shape)
