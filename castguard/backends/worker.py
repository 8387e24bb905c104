"""An object in a process of its own, so that a crash in a vendor's library does not end the run."""

import contextlib
import importlib
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from typing import IO, Any

from castguard.errors import GraphError, one_line


class Worker:
    def __init__(self, process: subprocess.Popen[bytes], log: IO[bytes]) -> None:
        self._process, self._log = process, log

    def call(self, method: str, *arguments: Any) -> Any:
        """Call a method of the remote object. Its failure or its death raises GraphError."""
        requests, replies = self._process.stdin, self._process.stdout
        assert requests is not None and replies is not None
        try:
            pickle.dump((method, arguments), requests)
            requests.flush()
            succeeded, result = pickle.load(replies)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError) as error:
            status = self._process.wait()
            last_words = one_line(self.log()[-400:] or "no message")
            raise GraphError(f"its process died with status {status} ({last_words})") from error
        if not succeeded:
            raise GraphError(result)
        return result

    def log(self) -> str:
        """All that the process has printed."""
        self._log.seek(0)
        return self._log.read().decode(errors="replace")


@contextlib.contextmanager
def spawn(class_path: str, environment: Mapping[str, str]) -> Iterator[Worker]:
    """Start a process that serves an instance of `module:Class`."""
    # -P keeps a file in the working folder from standing in for a library.
    command = [sys.executable, "-P", "-m", __name__, class_path]
    pipe = subprocess.PIPE
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=log, env={**os.environ, **environment}
        )
        try:
            yield Worker(process, log)
        finally:
            process.kill()
            with contextlib.suppress(BrokenPipeError):
                process.communicate()


def _serve(class_path: str) -> None:
    # Libraries print to standard output, so the replies move to a descriptor of their own.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    module, name = class_path.split(":")
    served = None
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        method, arguments = pickle.load(sys.stdin.buffer)
        try:
            served = served or getattr(importlib.import_module(module), name)()
            reply = (True, getattr(served, method)(*arguments))
        except Exception as error:  # Whatever the vendor raises is the answer.
            reply = (False, one_line(error))
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    _serve(sys.argv[1])
