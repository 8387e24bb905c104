"""What a pass and a hook are."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import ClassVar

import onnx_graphsurgeon as gs

from castguard.base.errors import CastguardError
from castguard.base.findings import Finding, Section
from castguard.base.formats.report import Stage
from castguard.base.options import Options
from castguard.pipeline.context import Context


class Pass(ABC):
    """One job on a graph. Subclass it as a frozen dataclass whose fields are its options.

    When a pass is chosen by name, each field that is named like an option of the run takes that
    option's value.
    """

    name: ClassVar[str]
    # The types of the results that it needs from earlier passes.
    requires: ClassVar[tuple[type, ...]] = ()
    # The types of the results that it may `give`.
    provides: ClassVar[tuple[type, ...]] = ()
    # The types of the analyses that are still true after it has changed the graph.
    preserves: ClassVar[tuple[type, ...]] = ()
    # It fails if it changes the graph.
    only_reads: ClassVar[bool] = False
    # Whether the report has a stage for it when it changed nothing and found nothing.
    is_listed_when_idle: ClassVar[bool] = True
    # The flag that cannot work without this built-in pass, in a run that the pass applies to.
    needed_by: ClassVar[str | None] = None

    def applies_to(self, options: Options) -> bool:
        """Whether the pass belongs in a run with these options."""
        return True

    @abstractmethod
    def run(self, graph: gs.Graph, context: Context) -> Iterable[Finding | Section] | None:
        """Edit `graph` in place. The manager sorts, validates and checks it afterwards."""


def warning(message: str) -> Finding:
    return Finding(message, severity="warning")


class Rejected(CastguardError):
    """A pass fails the run, and `result` says why. The report keeps it; all else is undone."""

    def __init__(self, cause: str, result: object) -> None:
        super().__init__(cause)
        self.result = result


class Hook:
    """Watches a pipeline. Override the methods that you need."""

    def before(self, stage: Stage) -> None:
        """A pass is about to run."""

    def progress(self, text: str) -> None:
        """A pass or a check says what it is doing."""

    def changed(self, stage: Stage, graph: gs.Graph) -> None:
        """A pass changed the graph. Raising a CastguardError here blames that pass."""

    def after(self, stage: Stage) -> None:
        """A pass and its checks are over."""

    def failed(self, stage: Stage, error: Exception) -> None:
        """A pass raised, or broke the graph. No later pass runs."""
