"""Time and peak memory of a whole process."""

import os
import subprocess
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple


class Usage(NamedTuple):
    status: int
    seconds: float
    peak_bytes: int


def measure(command: Sequence[str | Path], log: Path, timeout: float) -> Usage:
    """A process that outlasts `timeout` is killed. Peak memory is Linux's maximum resident size."""
    start = time.perf_counter()
    with log.open("wb") as file:
        process = subprocess.Popen(command, stdout=file, stderr=subprocess.STDOUT)
        timer = threading.Timer(timeout, process.kill)
        timer.start()
        _, status, usage = os.wait4(process.pid, 0)
        timer.cancel()
        process.returncode = os.waitstatus_to_exitcode(status)
    return Usage(process.returncode, time.perf_counter() - start, usage.ru_maxrss * 1024)
