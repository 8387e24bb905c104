"""What a runtime lacks, from the TOML file of its name. Each fact there has its source."""

import tomllib
from functools import cache
from importlib import resources

import onnx_graphsurgeon as gs
from pydantic import BaseModel

from castguard.graph import walk


class KernelGap(BaseModel, frozen=True, extra="forbid"):
    """Kernels that are missing or wrong in one precision. Without `ops`, all but `except_ops`."""

    precision: str
    ops: frozenset[str] = frozenset()
    except_ops: frozenset[str] = frozenset()
    below_opset: int | None = None
    # It shows only where a spatial axis of the first input may be longer than this.
    longest_axis: int | None = None
    says: str = ""
    source: str

    def applies_to(self, node: gs.Node, opset: int) -> bool:
        op = walk.op_of(node)
        is_listed = op in self.ops if self.ops else op not in self.except_ops
        if not is_listed or (self.below_opset is not None and opset >= self.below_opset):
            return False
        if self.longest_axis is None:
            return True
        sizes = [None] if node.inputs[0].shape is None else node.inputs[0].shape[2:]
        return not all(isinstance(size, int) and size <= self.longest_axis for size in sizes)


class Missing(BaseModel, frozen=True, extra="forbid"):
    """Ops and types that a runtime has in no precision."""

    ops: frozenset[str] = frozenset()
    types: frozenset[str] = frozenset()
    source: str


class RuntimeSupport(BaseModel, frozen=True, extra="forbid"):
    title: str
    sources: dict[str, str]
    gap: list[KernelGap]
    missing: list[Missing] = []
    missing_in_rtx: Missing = Missing(source="")


@cache
def support_of(runtime: str) -> RuntimeSupport:
    folder = "onnxruntime" if runtime == "webgpu" else runtime
    text = resources.files(__package__).joinpath(f"{folder}/{runtime}.toml").read_text("utf-8")
    return RuntimeSupport.model_validate(tomllib.loads(text))
