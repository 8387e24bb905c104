"""An object in a process of its own, so that a vendor's crash or hang does not end the run."""

import contextlib
import importlib
import itertools
import os
import pickle
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from pkgutil import resolve_name
from typing import IO, Any, TypeVar

from castguard.base import process
from castguard.base.errors import GraphError, Hang, is_full_disk
from castguard.base.text import one_line

T = TypeVar("T")
_while_waiting: ContextVar[Callable[[], None]] = ContextVar("chore", default=lambda: None)


@contextlib.contextmanager
def meanwhile(chore: Callable[[], T]) -> Iterator[Future[T]]:
    """Run `chore` when the block first waits for a worker, or else after the block."""
    future, pending = Future[T](), [chore]

    def do() -> None:
        if pending:
            try:
                future.set_result(pending.pop()())
            except Exception as error:  # It must not be mistaken for the worker's error.
                future.set_exception(error)

    token = _while_waiting.set(do)
    try:
        yield future
    finally:
        _while_waiting.reset(token)
    do()
    future.result()


class Worker(contextlib.AbstractContextManager["Worker"]):
    """Serves `module` or `module:Class(*arguments)`. A call starts it, and anew after a death."""

    def __init__(
        self,
        target: str,
        arguments: Sequence[Any] = (),
        environment: Mapping[str, str] | None = None,
        timeout: float = threading.TIMEOUT_MAX,
        log: Path | None = None,
    ) -> None:
        """`log` is a file for what the process prints, which then outlasts it."""
        self._recipe, self._log_path = (target, tuple(arguments)), log
        self._environment = environment or {}
        self._timeout = min(timeout, threading.TIMEOUT_MAX)
        self._child: subprocess.Popen[bytes] | None = None

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def is_alive(self) -> bool:
        return self._child is not None

    def start(self) -> subprocess.Popen[bytes]:
        """Let the process start and import its module, without waiting for that."""
        if self._child is None:
            module, path = self._recipe[0].split(":")[0], self._log_path
            log = path.open("w+b") if path else tempfile.TemporaryFile()  # noqa: SIM115
            self._log, self._bytes_read = log, 0
            self._child = process.spawn(__name__, [module], self._environment, subprocess.PIPE, log)
            self._end = weakref.finalize(self, _end, self._child, log)
        return self._child

    def call(self, method: str, *arguments: Any) -> Any:
        """Call a method of the remote object. Its failure, death or hang raises GraphError.

        A full disk says nothing of the graph, and stays an OSError.
        """
        child = self.start()
        assert child.stdin is not None and child.stdout is not None
        try:
            with self._watched(child):
                pickle.dump((self._recipe, method, arguments), child.stdin, pickle.HIGHEST_PROTOCOL)
                child.stdin.flush()
            _while_waiting.get()()
            with self._watched(child):
                succeeded, result = pickle.load(child.stdout)
        except BaseException:
            self.close()
            raise
        if not succeeded:
            raise result
        return result

    def printed(self) -> str:
        """Return what the process has printed since the last call."""
        if self._child is None:
            return ""
        self._log.seek(self._bytes_read)
        self._bytes_read += len(text := self._log.read())
        return text.decode(errors="replace")

    def close(self) -> None:
        if self._child is not None:
            self._end()
        self._child = None

    @contextlib.contextmanager
    def _watched(self, child: subprocess.Popen[bytes]) -> Iterator[None]:
        timeout, hung = self._timeout, threading.Event()

        def give_up() -> None:
            hung.set()
            process.kill_tree(child)

        watchdog = threading.Timer(timeout, give_up)
        watchdog.start()
        try:
            yield
        except (EOFError, BrokenPipeError, pickle.UnpicklingError) as error:
            status = child.wait()
            if hung.is_set():
                problem = f"it gave no answer in {timeout:g} s (--backend-timeout), and was stopped"
                raise Hang(problem) from error
            last_words = one_line(self.printed()[-400:] or "no message")
            raise GraphError(f"its process died with status {status} ({last_words})") from error
        finally:
            watchdog.cancel()


class SharedWorker:
    """A worker shared by all threads and runs, for when starting takes longer than a call.

    It ends after its first call, since most processes make no other. From the second on it stays.
    """

    def __init__(self, target: str, timeout: float = threading.TIMEOUT_MAX) -> None:
        # These workers multiply no matrices, and NumPy's idle threads would spin as they start.
        settings = (), {"OPENBLAS_NUM_THREADS": "1"}, timeout
        # A fork must neither use nor end its parent's worker.
        self._of_process = cache(lambda _: (Worker(target, *settings), threading.Lock()))
        self._calls = itertools.count()

    def start(self) -> None:
        worker, lock = self._of_process(os.getpid())
        with lock:
            worker.start()

    def call(self, method: str, *arguments: Any) -> Any:
        worker, lock = self._of_process(os.getpid())
        is_first = next(self._calls) == 0
        with lock, worker if is_first else contextlib.nullcontext():
            return worker.call(method, *arguments)


def _end(child: subprocess.Popen[bytes], log: IO[bytes]) -> None:
    with log:
        process.end(child)


def _serve() -> None:
    # Libraries print to standard output, so the replies move to a descriptor of their own.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    served, requests = None, process.attach_to_parent()
    # A failed import is repeated by the first call, which can report it.
    with contextlib.suppress(Exception):
        importlib.import_module(sys.argv[1])
    while True:
        (target, recipe), method, arguments = requests.get()
        try:
            if served is None:
                served = resolve_name(target)
                served = served(*recipe) if callable(served) else served
            reply = (True, getattr(served, method)(*arguments))
        except Exception as error:  # Whatever the vendor raises is the answer.
            is_kept = isinstance(error, GraphError) or is_full_disk(error)
            reply = (False, error if is_kept else GraphError(one_line(error)))
        pickle.dump(reply, replies, pickle.HIGHEST_PROTOCOL)
        replies.flush()


if __name__ == "__main__":
    _serve()
