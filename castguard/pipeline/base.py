"""What a pass is."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Literal

import onnx_graphsurgeon as gs

from castguard.options import Options

if TYPE_CHECKING:
    from castguard.pipeline.context import Context


@dataclass(frozen=True)
class Finding:
    """Something that a pass did or noticed. Warnings also reach the summary."""

    message: str
    node: str | None = None
    severity: Literal["info", "warning"] = "info"


class Pass(ABC):
    """One job on a graph. Subclass it as a frozen dataclass whose fields are its options.

    When a pass is chosen by name, each field that is named like an option of the run takes that
    option's value.
    """

    name: ClassVar[str]
    # Passes that must come earlier.
    requires: ClassVar[tuple[str, ...]] = ()
    # Whether `context.ranges` is still true after this pass has changed the graph.
    keeps_ranges: ClassVar[bool] = False
    # A pass that only reads gets the graph itself, which saves a copy.
    only_reads: ClassVar[bool] = False
    # Whether the report has a stage for it when it changed nothing and found nothing.
    is_listed_when_idle: ClassVar[bool] = True

    def applies_to(self, options: Options) -> bool:
        """A pass that says no is left out of the run."""
        return True

    @abstractmethod
    def run(self, graph: gs.Graph, context: "Context") -> Iterable[Finding] | None:
        """Edit `graph` in place. The manager sorts, validates and checks it afterwards."""
