"""Predict where each node runs on a DLA target. The graph does not change."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import onnx_graphsurgeon as gs

from castguard.pipeline.base import Finding, Pass
from castguard.pipeline.context import Context


@dataclass(frozen=True)
class Place(Pass):
    name: ClassVar[str] = "place"

    def run(self, graph: gs.Graph, context: Context) -> Iterator[Finding]:
        yield from ()
