"""The interface of a backend."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import onnx_graphsurgeon as gs

from castguard.data.samples import Feed
from castguard.errors import CastguardError


class Unavailable(CastguardError):
    """A backend cannot start on this machine."""

    def __init__(self, reason: str, remedy: str) -> None:
        super().__init__(reason)
        self.remedy = remedy


@dataclass(frozen=True)
class Loaded:
    """A graph that a backend has accepted. `run` is None where it can build but not run."""

    run: Callable[[Feed], dict[str, Any]] | None
    detail: str = ""


class Backend(ABC):
    name: str

    @abstractmethod
    def start(self) -> str:
        """Returns the version of what is behind it, or raises Unavailable."""

    @abstractmethod
    def load(self, graph: gs.Graph, feeds: Iterable[Feed]) -> AbstractContextManager[Loaded]:
        """Prepare to run `feeds`. This and `Loaded.run` raise GraphError if the graph is refused."""
