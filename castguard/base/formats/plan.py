"""A precision plan: a scheme and a reason for each node. It is also the format of plan.json."""

import base64
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, model_validator

from castguard.base import dtypes
from castguard.base.formats.record import load_document
from castguard.base.schemes import QUANTIZATION_SCHEMES, Rung

FORMAT_VERSION = 3

# TensorRT fuses these with Casts up into one kernel with an FP32 accumulator.
WIDE_SUM_OPS = ("MatMul", "Gemm", "Einsum")

TypeName = Literal["fp32", "fp16", "bf16"]


def _optional(**default: Any) -> Any:
    """Return a field that is left out of the file while it is empty."""
    return Field(exclude_if=lambda value: value in (None, {}), **default)


class QuantSpec(BaseModel):
    """How one operand is quantized: a symmetric Q/DQ pair with FP16 scales."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    # A key of QUANTIZATION_SCHEMES.
    scheme: str
    # With an axis there is a scale for each channel.
    axis: int | None = _optional(default=None)
    # Little-endian FP16 in Base64: exact, and a tenth of the size of a JSON list.
    scales: str
    # The rest is for each input channel of a layer with weights, stored likewise. Q reads
    # (x - centres) * factors, and the layer's weights and bias undo that.
    centres: str | None = _optional(default=None)
    factors: str | None = _optional(default=None)
    # The bias also takes off the error that rounded weights have on these.
    means: str | None = _optional(default=None)

    @classmethod
    def of(
        cls, scheme: str, scales: dtypes.Array, axis: int | None = None, **vectors: dtypes.Array
    ) -> Self:
        arrays = {"scales": scales, **vectors}.items()
        encoded = {k: base64.b64encode(x.astype("<f2").tobytes()).decode() for k, x in arrays}
        return cls(scheme=scheme, axis=axis, **encoded)

    @property
    def dtype(self) -> dtypes.DType:
        return np.dtype(QUANTIZATION_SCHEMES[self.scheme])

    def scale_values(self) -> dtypes.Array:
        """Return the scales as a flat array."""
        return _decoded(self.scales)

    def vectors(self) -> dict[str, dtypes.Array]:
        """Return those of `centres`, `factors` and `means` that it has, in FP32."""
        given = self.model_dump(include={"centres", "factors", "means"})
        return {name: _decoded(text).astype(np.float32) for name, text in given.items()}

    @model_validator(mode="after")
    def _is_usable(self) -> Self:
        if self.scheme not in QUANTIZATION_SCHEMES:
            raise ValueError(f"there is no quantization scheme {self.scheme!r}")
        for name, values in {"scales": self.scale_values(), **self.vectors()}.items():
            least, bound = (0, " and above 0") if name in ("scales", "factors") else (-np.inf, "")
            if not (values.size and (np.isfinite(values) & (values > least)).all()):
                raise ValueError(f"its {name} must be finite{bound}")
        if self.axis is None and self.scale_values().size > 1:
            raise ValueError("more than one scale needs an axis")
        return self


def _decoded(text: str) -> dtypes.Array:
    return np.frombuffer(base64.b64decode(text, validate=True), "<f2")


class Decision(BaseModel):
    """A node's scheme (`type`, `accumulator` and `quantized`), and why it has that one."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    op: str
    # The type of its operands and results. In FP32, the next two fields have no effect.
    type: TypeName
    # None leaves the choice to the runtime.
    accumulator: Literal["fp32"] | None = _optional(default=None)
    # By the index of the operand.
    quantized: dict[int, QuantSpec] = _optional(default_factory=dict)
    # A `Reason`, unless a user wrote it. `evidence` is particular to the node.
    reason: str
    evidence: str = ""

    @property
    def rung(self) -> Rung:
        if self.type == "fp32":
            return Rung.FP32
        if self.accumulator:
            return Rung.FP32_ACCUMULATOR
        return Rung.QUANTIZED if self.quantized else Rung.LOW_PRECISION


class Plan(BaseModel):
    model_config = ConfigDict(extra="forbid")

    format: Literal["castguard-plan"] = "castguard-plan"
    format_version: int = FORMAT_VERSION
    precision: Literal["fp16", "bf16"]
    # The value of --quantize that it was made with.
    quantize: str | None = _optional(default=None)
    # By node name. Nodes without float arithmetic are not listed.
    nodes: dict[str, Decision]
    # By tensor name: the power of two that `rescale` aims to multiply it by.
    scales: dict[str, int] = Field(default_factory=dict)
    # Attention masks, which saturate at `mask_floor` where they enter low precision.
    masks: list[str] = Field(default_factory=list)
    mask_floor: float = 0.0
    # The inputs and outputs whose type changes.
    io_types: dict[str, TypeName] = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _migrate_version_2(cls, content: Any) -> Any:
        """Move the list of nodes with FP32 accumulators into their decisions."""
        if not isinstance(content, dict) or "wide_sums" not in content:
            return content
        content = content | {"format_version": FORMAT_VERSION}
        try:
            names, nodes = content.pop("wide_sums"), content["nodes"]
            content["nodes"] = nodes | {n: nodes[n] | {"accumulator": "fp32"} for n in names}
        except (KeyError, TypeError) as error:
            raise ValueError(f"wide_sums must list nodes of the plan: {error}") from error
        return content

    @model_validator(mode="after")
    def _has_possible_schemes(self) -> Self:
        if self.quantize not in (None, *QUANTIZATION_SCHEMES):
            raise ValueError(f"there is no quantization scheme {self.quantize!r}")
        for name, decision in self.nodes.items():
            if decision.quantized and not self.quantize:
                raise ValueError(f'node {name!r} is quantized in a plan without "quantize"')
            if decision.type not in ("fp32", self.precision):
                raise ValueError(f"node {name!r} is {decision.type} in a plan for {self.precision}")
            if decision.accumulator and decision.op not in WIDE_SUM_OPS:
                raise ValueError(f"node {name!r} has an accumulator, but is no matrix product")
            if decision.accumulator and decision.quantized:
                raise ValueError(f'node {name!r} needs "accumulator" or "quantized" deleted')
        return self

    @property
    def dtype(self) -> dtypes.DType:
        return dtypes.BY_NAME[self.precision]

    @property
    def low_precision_nodes(self) -> frozenset[str]:
        """The nodes whose type is `precision`, with the quantized ones."""
        return frozenset(name for name, decision in self.nodes.items() if decision.type != "fp32")

    @property
    def wide_sums(self) -> list[str]:
        """The low-precision nodes that have an FP32 accumulator."""
        return [n for n, d in self.nodes.items() if d.accumulator and d.type != "fp32"]

    @property
    def quantized(self) -> dict[str, dict[int, QuantSpec]]:
        """The quantized operands of each node that has any."""
        return {n: d.quantized for n, d in self.nodes.items() if d.quantized and d.type != "fp32"}

    def with_pairs(self, specs: Mapping[str, Mapping[int, QuantSpec]]) -> Self:
        """Return the same plan with these operands quantized, for a trial."""
        changed = {
            name: self.nodes[name].model_copy(update={"accumulator": None, "quantized": operands})
            for name, operands in specs.items()
        }
        return self.model_copy(update={"nodes": self.nodes | changed})

    def unquantized(self) -> Self:
        """Return the same plan without Q/DQ pairs."""
        changed = {n: self.nodes[n].model_copy(update={"quantized": {}}) for n in self.quantized}
        return self.model_copy(update={"quantize": None, "nodes": self.nodes | changed})


def load_plan(path: Path) -> Plan:
    return load_document(path, Plan)
