"""A precision plan: a type and a reason for each node. It is also the format of plan.json."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from castguard.base import dtypes
from castguard.base.formats.loading import load_document

# Version 2 adds `wide_sums`. A plan without any is written as version 1.
FORMAT_VERSION = 2

# TensorRT fuses these with Casts up into one kernel with an FP32 accumulator.
WIDE_SUM_OPS = ("MatMul", "Gemm")

TypeName = Literal["fp32", "fp16", "bf16"]


class Decision(BaseModel):
    """`reason` is one of a few short phrases; `evidence` is particular to the node."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    op: str
    type: TypeName
    reason: str
    evidence: str = ""


class Plan(BaseModel):
    model_config = ConfigDict(extra="forbid")

    format: Literal["castguard-plan"] = "castguard-plan"
    format_version: int = 1
    precision: Literal["fp16", "bf16"]
    # By node name. Nodes without float arithmetic are not listed.
    nodes: dict[str, Decision]
    # By tensor name: the power of two that `rescale` aims to multiply it by.
    scales: dict[str, int] = Field(default_factory=dict)
    # Attention masks, which saturate at `mask_floor` where they enter low precision.
    masks: list[str] = Field(default_factory=list)
    mask_floor: float = 0.0
    # The inputs and outputs whose type changes.
    io_types: dict[str, TypeName] = Field(default_factory=dict)
    # Low-precision MatMuls and Gemms that accumulate in FP32.
    wide_sums: list[str] = Field(default_factory=list, exclude_if=lambda names: not names)

    @model_validator(mode="after")
    def _has_one_low_type(self) -> "Plan":
        for name, decision in self.nodes.items():
            if decision.type not in ("fp32", self.precision):
                raise ValueError(f"node {name!r} is {decision.type} in a plan for {self.precision}")
        return self

    @model_validator(mode="after")
    def _widens_only_low_products(self) -> "Plan":
        low = self.low_precision_nodes
        for name in self.wide_sums:
            if name not in low or self.nodes[name].op not in WIDE_SUM_OPS:
                raise ValueError(f"wide_sums has {name!r}, which is no low MatMul or Gemm")
        return self

    @property
    def dtype(self) -> dtypes.DType:
        return dtypes.BY_NAME[self.precision]

    @property
    def low_precision_nodes(self) -> frozenset[str]:
        return frozenset(name for name, decision in self.nodes.items() if decision.type != "fp32")


def load_plan(path: Path) -> Plan:
    return load_document(path, Plan, "plan", FORMAT_VERSION)
