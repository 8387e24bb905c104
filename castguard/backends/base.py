"""The interface of a backend."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import onnx_graphsurgeon as gs

from castguard.data.batching import Feed, Run
from castguard.errors import CastguardError
from castguard.judge.compare import Judge, Verdict
from castguard.judge.suite import Suite


class Unavailable(CastguardError):
    """A backend cannot start on this machine."""

    def __init__(self, reason: str, remedy: str) -> None:
        super().__init__(reason)
        self.remedy = remedy


@dataclass(frozen=True)
class Loaded:
    """A graph that a backend has accepted. `run` is None where it can build but not run."""

    run: Run | None
    detail: str = ""


@dataclass(frozen=True)
class Outcome:
    """One verdict for each suite, or none from a backend that only built."""

    verdicts: list[Verdict]
    detail: str = ""


class Backend(ABC):
    name: str
    # False where it can only build. Known once it has started.
    runs = True

    @abstractmethod
    def start(self) -> str:
        """Returns the version of what is behind it, or raises Unavailable."""

    @abstractmethod
    def load(self, graph: gs.Graph, feeds: Iterable[Feed]) -> AbstractContextManager[Loaded]:
        """Prepare to run `feeds`. Raises GraphError, now or in a run, if the graph is refused."""

    def judge(self, graph: gs.Graph, suites: Sequence[Suite], judge: Judge) -> Outcome:
        with self.load(
            graph, (feed for suite in suites for feed in suite.feeds_as_run())
        ) as loaded:
            verdicts = [suite.judge(loaded.run, judge) for suite in suites] if loaded.run else []
            return Outcome(verdicts, loaded.detail)
