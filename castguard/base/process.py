"""Python child processes that end, with their descendants, when the parent says so or dies."""

import contextlib
import ctypes
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import IO, Any

# The signals that ask a process to stop. Windows has only the first two.
STOPS = [n for n in signal.Signals if n.name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT")]
_is_child = threading.Event()


def spawn(
    module: str,
    arguments: Sequence[str],
    environment: Mapping[str, str],
    stdout: IO[bytes] | int,
    stderr: IO[bytes],
) -> subprocess.Popen[bytes]:
    """Run `module`, which must call `attach_to_parent`, with these additions to the environment."""
    return subprocess.Popen(
        # -P keeps a file in the working folder from standing in for a library.
        [sys.executable, "-P", "-m", module, *arguments],
        stdin=subprocess.PIPE,
        stdout=stdout,
        stderr=stderr,
        env={**os.environ, **environment},
        # A child's own children stay in its process group, so that one signal ends them all.
        start_new_session=not _is_child.is_set(),
    )


def kill_tree(child: subprocess.Popen[bytes]) -> None:
    """Kill a spawned child and its descendants. Any thread may call this."""
    _kill_group(child.pid)
    child.kill()


def end(child: subprocess.Popen[bytes]) -> None:
    """Kill a spawned child and its descendants, close its pipes, and wait for it."""
    with contextlib.suppress(BrokenPipeError), child:
        kill_tree(child)


def attach_to_parent(cleanup: Callable[[], None] = lambda: None) -> queue.SimpleQueue[Any]:
    """In a child: return the queue of the objects that the parent pickles to standard input.

    That pipe closes however the parent dies. Then `cleanup` runs, and this process tree ends.
    """
    _is_child.set()
    pipe, messages = os.fdopen(os.dup(0), "rb"), queue.SimpleQueue[Any]()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def listen() -> None:
        try:
            while pipe.peek(1):
                messages.put(pickle.load(pipe))
        except Exception:
            traceback.print_exc()
        finally:
            cleanup()
            _kill_group(os.getpid())
            os._exit(1)

    threading.Thread(target=listen, daemon=True).start()
    return messages


@contextlib.contextmanager
def handling(numbers: Iterable[int], handler: Any) -> Iterator[None]:
    """Handle these signals within the block. Only the main thread can."""
    is_main = threading.current_thread() is threading.main_thread()
    with contextlib.ExitStack() as stack:
        for number in numbers if is_main else ():
            stack.callback(signal.signal, number, signal.signal(number, handler))
        yield


def trim_heap() -> None:
    """Give back to the system the freed memory that glibc keeps."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)


def _kill_group(leader: int) -> None:
    if sys.platform == "win32":
        subprocess.run(["taskkill", "/F", "/T", "/PID", str(leader)], capture_output=True)
    else:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(leader, signal.SIGKILL)
