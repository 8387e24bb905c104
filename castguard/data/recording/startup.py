"""Taps ONNX Runtime when the application imports it. A copy serves as its `sitecustomize`."""

from __future__ import annotations

import importlib.util
import json
import sys
from pathlib import Path
from typing import Any

SETTINGS = "settings.json"
_PACKAGE = "_castguard_recording"


class _Finder:
    """Finds nothing itself, and taps the module that the other finders find."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings, self._is_searching = settings, False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "onnxruntime" or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec is not None and spec.origin is not None:
            execute = spec.loader.exec_module

            def execute_and_tap(module: Any) -> None:
                execute(module)
                if self in sys.meta_path and hasattr(module, "InferenceSession"):
                    sys.meta_path.remove(self)
                    self._tap().Tap(*self._settings["tap"]).attach(module)

            spec.loader.exec_module = execute_and_tap
        return spec

    def _tap(self) -> Any:
        spec: Any = importlib.util.spec_from_file_location(_PACKAGE, self._settings["package"])
        sys.modules[_PACKAGE] = importlib.util.module_from_spec(spec)
        return importlib.import_module(f"{_PACKAGE}.tap")


def _start() -> None:
    home = Path(__file__).parent
    sys.meta_path.insert(0, _Finder(json.loads((home / SETTINGS).read_bytes())))
    sys.path[:] = [entry for entry in sys.path if Path(entry) != home]
    # The environment's own sitecustomize, which this one hides, still has to run.
    own = sys.modules.pop(__name__)
    try:
        if importlib.util.find_spec(__name__) is not None:
            importlib.import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, own)


if __name__ == "sitecustomize":
    _start()
