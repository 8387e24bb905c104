"""The table of what a DLA is and runs, and the measures of a node that its limits test."""

import math
import tomllib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from importlib import resources

import onnx_graphsurgeon as gs
from pydantic import BaseModel

from castguard.base import dtypes
from castguard.base.formats.target import Device, NodePlacement
from castguard.data.fit import is_dynamic
from castguard.graph import ops, walk
from castguard.graph.weights import scalar_of, weight_of

Value = bool | int | float | str

_SEVERITY = {"DLA": 0, "unknown": 1, "GPU": 2}
_NOT_LISTED = "no source says whether the DLA has this op"
_COMPARISONS = ("Equal", "Greater", "Less")


class _Entry(BaseModel, frozen=True, extra="forbid"):
    ops: tuple[str, ...] = ()
    says: str = ""
    source: str


class OpPlacement(_Entry, frozen=True):
    device: Device


class Limit(_Entry, frozen=True):
    """A limit on one measure. Without `ops`, it applies to every op but `except_ops`."""

    except_ops: tuple[str, ...] = ()
    measure: str
    range: tuple[float, float] | None = None
    values: tuple[Value, ...] = ()
    # Whole results that pass, though their values are outside the range.
    also: tuple[tuple[int, ...], ...] = ()
    outside: Device = "GPU"

    def applies_to(self, op: str) -> bool:
        return op in self.ops if self.ops else op not in self.except_ops

    def allows(self, found: list[Value]) -> bool:
        if self.range is None:
            return all(value in self.values for value in found)
        low, high = self.range
        return tuple(found) in self.also or all(low <= float(value) <= high for value in found)

    def evidence(self, found: list[Value]) -> str:
        """Describe the values that break the limit. A boolean would only repeat the limit."""
        words = ", ".join(f"{x:g}" if isinstance(x, float) else str(x) for x in found)
        return "" if isinstance(found[0], bool) else f"{self.measure.replace('_', ' ')} {words}"


class LimitTable(BaseModel, frozen=True, extra="forbid"):
    """One DLA's facts. `loadables` and `weight_bytes` are None where unconfirmed."""

    title: str
    has_gpu_fallback: bool
    # The values of --quantize that it computes in, and those that it can only store.
    schemes: tuple[str, ...] = ()
    storage_schemes: tuple[str, ...] = ()
    largest_batch: int
    # The releases that build strongly typed networks for it, and the machine that they need.
    oldest_tensorrt: tuple[int, int, int]
    tensorrt_without_dla: tuple[tuple[int, int, int], ...] = ()
    needs: str
    loadables: int | None = None
    weight_bytes: int | None = None
    sources: dict[str, str]
    support: list[OpPlacement]
    limit: list[Limit]

    def place(self, measures: "Measures") -> NodePlacement:
        """Return the node's worst placement, preferring one that has a reason."""
        return max(
            self._verdicts(measures), key=lambda row: (_SEVERITY[row.device], bool(row.reason))
        )

    def _verdicts(self, measures: "Measures") -> Iterator[NodePlacement]:
        op = walk.op_of(measures.node)
        row = partial(NodePlacement, node=measures.node.name, op=op)
        entry = next((entry for entry in self.support if op in entry.ops), None)
        if entry is None:
            yield row(device="unknown", reason=_NOT_LISTED, evidence=op)
        else:
            source = self.sources.get(entry.source, "")
            yield row(device=entry.device, reason=entry.says, source=source)
        for limit in self.limit:
            if not limit.applies_to(op):
                continue
            found = getattr(measures, limit.measure)()
            if not limit.allows(found):
                source, evidence = self.sources.get(limit.source, ""), limit.evidence(found)
                yield row(device=limit.outside, reason=limit.says, source=source, evidence=evidence)
                # The later limits are in terms of shapes.
                if limit.measure == "static":
                    return


@cache
def table_of(target: str) -> LimitTable:
    text = resources.files(__package__).joinpath(f"{target}.toml").read_text("utf-8")
    return LimitTable.model_validate(tomllib.loads(text))


def is_static(tensor: gs.Tensor) -> bool:
    return tensor.shape is not None and not any(map(is_dynamic, tensor.shape))


def dimensions(tensor: gs.Tensor) -> list[int]:
    """Return a tensor's shape, with -1 for a dynamic axis."""
    return [size if isinstance(size, int) else -1 for size in tensor.shape or ()]


def batch_of(shape: Sequence[int]) -> int:
    """Return the batch size. TensorRT takes the last three axes as C, H and W."""
    return math.prod(shape[:-3])


def bytes_of(tensor: gs.Tensor) -> int | None:
    if tensor.dtype is None or not is_static(tensor):
        return None
    return dtypes.stored_bytes(tensor.dtype, math.prod(dimensions(tensor)))


@dataclass(frozen=True)
class Measures:
    """The properties of a node that limits test. All but `static` need static shapes."""

    node: gs.Node
    # The tensors that are computed at run time, and the model's inputs and outputs.
    live: Collection[gs.Tensor]
    interface: Collection[gs.Tensor]

    def _tensors(self) -> list[gs.Tensor]:
        return [t for t in (*self.node.inputs, *self.node.outputs) if t.name and t in self.live]

    def _shapes(self) -> tuple[list[int], list[int]]:
        return dimensions(self.node.inputs[0]), dimensions(self.node.outputs[0])

    def _per_axis(self, attribute: str) -> list[int]:
        return list(self.node.attrs.get(attribute, [1] * (len(self._shapes()[0]) - 2)))

    def static(self) -> list[bool]:
        return [all(map(is_static, self._tensors()))]

    def types(self) -> list[str]:
        """Return the node's types, ignoring the BOOL between a comparison and its Cast."""
        node = self.node
        names = [dtypes.name_of(tensor.dtype) for tensor in self._tensors()]
        if node.op in _COMPARISONS or (node.op == "Cast" and self.producers()[0] in _COMPARISONS):
            names = [name for name in names if name != "bool"]
        if node.op in ops.QUANTIZING or all(self.quantized_inputs()):
            names = ["quantized fp32" if name == "fp32" else name for name in names]
        return list(dict.fromkeys(names))

    def quantized_inputs(self) -> list[bool]:
        producers = [walk.producer(tensor) for tensor in self.node.inputs if tensor in self.live]
        return [bool(producers) and all(m and m.op == "DequantizeLinear" for m in producers)]

    def inner_uint8(self) -> list[bool]:
        inner = (tensor for tensor in self._tensors() if tensor not in self.interface)
        return [any(dtypes.name_of(tensor.dtype) == "uint8" for tensor in inner)]

    def batch(self) -> list[int]:
        return [max(batch_of(dimensions(tensor)) for tensor in self._tensors())]

    def dimensions(self) -> list[int]:
        return sorted({size for tensor in self._tensors() for size in dimensions(tensor)[-3:]})

    def tensor_bytes(self) -> list[int]:
        return [max(bytes_of(tensor) or 0 for tensor in self._tensors())]

    def ranks(self) -> list[int]:
        return sorted({len(dimensions(tensor)) for tensor in self._tensors()})

    def has_3d_tensor(self) -> list[bool]:
        return [3 in self.ranks()]

    def kernel(self) -> list[int]:
        if "kernel_shape" in self.node.attrs:
            return list(self.node.attrs["kernel_shape"])
        # A convolution's weights have the kernel's shape, and a global pool's input has.
        return dimensions(self.node.inputs[:2][-1])[2:]

    def strides(self) -> list[int]:
        return self._per_axis("strides")

    def dilations(self) -> list[int]:
        return self._per_axis("dilations")

    def groups(self) -> list[int]:
        return [self.node.attrs.get("group", 1)]

    def size(self) -> list[int]:
        return [self.node.attrs["size"]]

    def padding(self) -> list[int]:
        """Return the padding of each axis's larger side."""
        attrs, (wide, narrow) = self.node.attrs, self._shapes()
        if not attrs.get("auto_pad", "").startswith("SAME") and "output_shape" not in attrs:
            pads = attrs.get("pads", [0] * 2 * (len(wide) - 2))
            return list(map(max, pads[: len(pads) // 2], pads[len(pads) // 2 :]))
        if self.node.op == "ConvTranspose":
            wide, narrow = narrow, wide
        window = self.kernel(), self.strides(), self.dilations()
        axes = zip(wide[2:], narrow[2:], *window, strict=True)
        totals = [(n - 1) * stride + (k - 1) * gap + 1 - w for w, n, k, stride, gap in axes]
        return [max(math.ceil(total / 2), 0) for total in totals]

    def padding_below_kernel(self) -> list[bool]:
        return [all(pad < k for pad, k in zip(self.padding(), self.kernel(), strict=True))]

    def buffer_banks(self) -> list[int]:
        """Return the 32 KiB banks that a Conv needs for one kernel and its input rows."""
        image, kernel = self._shapes()[0], self.kernel()
        size = 1 if all(self.quantized_inputs()) else 2
        weights = image[1] // self.groups()[0] * math.prod(kernel) * size
        # An entry is 128 bytes: four columns of 32 bytes of channels.
        entries = math.ceil(math.ceil(image[1] * size / 32) * image[-1] / 4)
        rows = (kernel[0] - 1) * self.dilations()[0] + 1 if len(kernel) > 1 else 1
        return [math.ceil(weights / 2**15) + math.ceil(entries * rows / 256)]

    def constant_operands(self) -> list[bool]:
        """Whether what follows the first input is constant. A Gemm's addend is another layer's."""
        operands = self.node.inputs[1 : 2 if self.node.op == "Gemm" else None]
        return [not any(tensor in self.live for tensor in operands)]

    def lower_bound(self) -> list[float]:
        bound = scalar_of(walk.operand(self.node, 1))
        return [-math.inf if bound is None else bound]

    def upper_bound(self) -> list[float]:
        bound = scalar_of(walk.operand(self.node, 2))
        return [math.inf if bound is None else bound]

    def _broadcast_inputs(self) -> list[gs.Tensor]:
        return [tensor for tensor in self.node.inputs if dimensions(tensor) != self._shapes()[1]]

    def broadcasts(self) -> list[bool]:
        return [bool(self._broadcast_inputs())]

    def broadcast_constant_ranks(self) -> list[int]:
        return [len(dimensions(t)) for t in self._broadcast_inputs() if t not in self.live]

    def readers(self) -> list[str]:
        found = [
            f"Cast to {dtypes.name_of(node.outputs[0].dtype)}" if node.op == "Cast" else node.op
            for node in walk.consumers(self.node)
        ]
        return [*found, "output"] if self.node.outputs[0] in self.interface else found

    def producers(self) -> list[str]:
        return [node.op for node in walk.producers(self.node)] or ["input"]

    def input_count(self) -> list[int]:
        return [len(self.node.inputs)]

    def axis(self) -> list[str]:
        """Return N, C, H or W for the `axis` attribute, or nothing below rank 4."""
        rank = len(self._shapes()[0])
        return ["CHW".rjust(rank, "N")[self.node.attrs.get("axis", -1)]] if rank >= 4 else []

    def length_of_many_rows(self) -> list[int]:
        shape = self._shapes()[0]
        length = shape[self.node.attrs.get("axis", -1)]
        return [length] if math.prod(shape[-3:]) > length else []

    def resize_mode(self) -> list[str]:
        attrs = self.node.attrs
        mode = attrs.get("mode", "nearest")
        words = [mode, attrs.get("coordinate_transformation_mode", "half_pixel")]
        if mode == "nearest":
            words.append(attrs.get("nearest_mode", "round_prefer_floor"))
        return [" ".join(words)]

    def scales(self) -> list[float]:
        before, after = self._shapes()
        given = walk.operand(self.node, 2)
        if isinstance(given, gs.Constant) and weight_of(given).size == len(before):
            return list(weight_of(given).read().tolist())
        return [new / max(old, 1) for old, new in zip(before, after, strict=True)]

    def batch_and_channel_scales(self) -> list[float]:
        return self.scales()[:2]

    def whole_scales(self) -> list[bool]:
        return [all(scale.is_integer() for scale in self.scales())]

    def linear_scales(self) -> list[float]:
        return self.scales() if self.node.attrs.get("mode") == "linear" else []

    def keeps_batch(self) -> list[bool]:
        before, after = self._shapes()
        order = self.node.attrs.get("perm", range(len(before))[::-1])
        is_moved = self.node.op == "Transpose" and any(order[:1])
        return [before[:1] == after[:1] and not is_moved]

    def steps(self) -> list[int]:
        steps = walk.operand(self.node, 4)
        return list(weight_of(steps).read().tolist()) if isinstance(steps, gs.Constant) else []
