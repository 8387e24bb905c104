"""End with a message, and exit status 1, when a library's native code crashes in this process.

ONNX Runtime's CPU kernels run in the process, since each tensor is observed. Python's own signal
handlers run only after the faulting instruction has returned, which it never does.
"""

import contextlib
import ctypes
import os
import signal
import sys
import traceback
from collections.abc import Iterator

from castguard.base.pace import current_step
from castguard.base.text import printable
from castguard.runtime.session import Stepper

_FAULTS = [
    each for each in signal.Signals if each.name in ("SIGSEGV", "SIGFPE", "SIGBUS", "SIGILL")
]
_SECONDS_TO_REPORT = 5

_get_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
_set_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(
    ("PyOS_setsig", ctypes.pythonapi)
)


@contextlib.contextmanager
def explaining_crashes() -> Iterator[None]:
    """Handle the faults that the application has no handler for."""
    unhandled = [number for number in _FAULTS if not _get_handler(number)]
    for number in unhandled:
        _set_handler(number, _HANDLER)
    try:
        yield
    finally:
        for number in unhandled:
            _set_handler(number, None)


def _report(number: int) -> None:
    if sys.platform != "win32":
        # The crash may have left the allocator locked.
        signal.alarm(_SECONDS_TO_REPORT)
    try:
        os.write(2, f"\ncastguard: error: {printable(_explain(number))}\n".encode())
    finally:
        os._exit(1)


_HANDLER = ctypes.CFUNCTYPE(None, ctypes.c_int)(_report)


def _explain(number: int) -> str:
    frames = (f for top in sys._current_frames().values() for f, _ in traceback.walk_stack(top))
    owners = (frame.f_locals.get("self") for frame in frames)
    node = next((each.running for each in owners if isinstance(each, Stepper)), None)
    what = f"ONNX Runtime's kernel for node {node.name!r} ({node.op})" if node else "a library"
    when = f" while {step}" if (step := current_step()) else ""
    return (
        f"{what} crashed with {signal.Signals(number).name}{when}. Check that the model runs in "
        "ONNX Runtime on the same data: empty tensors and integer division by zero are the usual "
        "causes. If it does, give --stress off, or try another version of ONNX Runtime."
    )
