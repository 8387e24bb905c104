"""Load a model as an application would. This runs in a worker."""

import onnxruntime

from castguard.base.process import trim_heap


def load(path: str) -> None:
    options = onnxruntime.SessionOptions()
    # These two only prepare for runs, and take half of the time.
    options.add_session_config_entry("session.disable_prepacking", "1")
    options.enable_mem_reuse = False
    onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    # The worker stays for later runs, beside the last build.
    trim_heap()
