"""Copy the feeds of ONNX Runtime's sessions to journals. No fault here reaches the application."""

from __future__ import annotations

import contextlib
import copy
import ctypes
import functools
import hashlib
import inspect
import math
import os
import threading
import uuid
import weakref
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .journal import Journal, Unreadable, stamp_of

# The name of the feed among each method's parameters.
_RUNS = {
    "run": "input_feed",
    "run_async": "input_feed",
    "run_with_ort_values": "input_dict_ort_values",
    "run_with_iobinding": "iobinding",
}
_BINDS = ("bind_cpu_input", "bind_ortvalue_input", "bind_input", "clear_binding_inputs")
_WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"
_NUMPY_NAMES = {"float": "float32", "double": "float64"}


class _Model(NamedTuple):
    # What the sessions of one model share, in any process.
    key: str
    source: Path | bytes
    weights: str
    # The type of each input, and the names of those that have a default.
    types: dict[str, str]
    optional: set[str]


class Tap:
    """Writes a journal for each process and model, to `folder`/MODEL-PROCESS, while that exists."""

    def __init__(self, folder: str, most: int, most_bytes: float) -> None:
        self._folder, self._bounds = Path(folder), (most, most_bytes)
        self._models: weakref.WeakKeyDictionary[Any, _Model] = weakref.WeakKeyDictionary()
        self._bound: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()
        self._undo: list[tuple[type, str, Any]] = []
        self._begin_process()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._begin_process)

    def _begin_process(self) -> None:
        self._process, self._lock = uuid.uuid4().hex, threading.RLock()
        self._journals: dict[str, Journal] = {}

    def attach(self, onnxruntime: Any) -> None:
        """Watch every session, those that are open already included."""
        session = onnxruntime.InferenceSession
        self._wrap(session, "__init__", self._opening)
        for name, parameter in _RUNS.items():
            self._wrap(session, name, functools.partial(self._running, parameter))
        for name in _BINDS:
            self._wrap(onnxruntime.IOBinding, name, self._binding)

    def detach(self) -> None:
        with self._lock:
            while self._undo:
                setattr(*self._undo.pop())

    def _wrap(self, kind: type, name: str, watch: Callable[[Any, dict[str, Any]], Any]) -> None:
        """Patch a method, so that the context `watch(instance, arguments)` surrounds each call."""
        owner = next((each for each in kind.__mro__ if name in vars(each)), None)
        if owner is None:
            return
        original = getattr(owner, name)
        parameters = list(inspect.signature(original).parameters)[1:]

        @functools.wraps(original)
        def watched(instance: Any, *arguments: Any, **keywords: Any) -> Any:
            with watch(instance, {**dict(zip(parameters, arguments)), **keywords}):  # noqa: B905
                return original(instance, *arguments, **keywords)

        self._undo.append((owner, name, original))
        setattr(owner, name, watched)

    @contextlib.contextmanager
    def _opening(self, session: Any, arguments: dict[str, Any]) -> Iterator[None]:
        yield
        with self._harmless(session):
            self._journal(session)

    @contextlib.contextmanager
    def _binding(self, binding: Any, arguments: dict[str, Any]) -> Iterator[None]:
        yield
        bound = self._bound.setdefault(binding, {})
        if "name" not in arguments:
            bound.clear()
        else:
            # A buffer is read at each run, since the application may fill it again.
            value = arguments.get("arr_on_cpu", arguments.get("ortvalue", arguments))
            bound[arguments["name"]] = value

    @contextlib.contextmanager
    def _running(self, parameter: str, session: Any, arguments: dict[str, Any]) -> Iterator[None]:
        feed = None
        with self._harmless(session):
            given = arguments.get(parameter, {})
            if parameter != "iobinding":
                feed = _arrays(self._model(session), given)
            else:
                # An output may be bound to an input's memory.
                feed = copy.deepcopy(_arrays(self._model(session), self._bound.get(given, {})))
        # A feed that the model refuses is no sample.
        yield
        with self._harmless(session):
            self._journal(session).count_call()
            if feed is not None:
                self._journal(session).offer(feed)

    @contextlib.contextmanager
    def _harmless(self, session: Any) -> Iterator[None]:
        with self._lock, np.errstate(all="ignore"):
            try:
                yield
            except Exception as error:
                # A server may outlive the recording.
                if not os.path.exists(self._folder):  # noqa: PTH110 (Path.exists may raise.)
                    self.detach()
                why = error if isinstance(error, Unreadable) else f"of {error!r}"
                with contextlib.suppress(Exception):
                    self._journal(session).warn(f"Some feeds were left out, because {why}.")

    def _model(self, session: Any) -> _Model:
        if session not in self._models:
            self._models[session] = _model_of(session)
        return self._models[session]

    def _journal(self, session: Any) -> Journal:
        key, source, weights, _, _ = self._model(session)
        if key not in self._journals:
            folder = self._folder / f"{key}-{self._process}"
            self._journals[key] = Journal(folder, source, weights, *self._bounds)
        return self._journals[key]


def _model_of(session: Any) -> _Model:
    weights = Path()
    if session._model_path:
        source = Path(os.fsdecode(session._model_path)).absolute()
        identity = os.fsencode(f"{source.resolve()} {stamp_of(source)}")
    else:
        source = identity = session._model_bytes
        weights = Path.cwd()
        with contextlib.suppress(RuntimeError):  # It is not set.
            weights /= session.get_session_options().get_session_config_entry(_WEIGHTS_FOLDER)
    optional = session.get_overridable_initializers()
    types = {each.name: each.type for each in (*session.get_inputs(), *optional)}
    key = hashlib.sha256(identity).hexdigest()[:24]
    return _Model(key, source, str(weights), types, {each.name for each in optional})


def _arrays(model: _Model, feed: Mapping[str, Any]) -> dict[str, np.ndarray[Any, Any] | None]:
    """Return the array of each input, or None where it keeps its default."""
    arrays: dict[str, np.ndarray[Any, Any] | None] = dict.fromkeys(model.types)
    for name, kind in model.types.items():
        if not kind.startswith("tensor("):
            raise Unreadable(f"the input {name!r} is not a plain tensor")
        if name in feed:
            arrays[name] = _array(name, feed[name], kind[len("tensor(") : -1])
        elif name not in model.optional:
            raise Unreadable(f"the input {name!r} was not given while recording")
    return arrays


def _array(name: str, value: Any, element: str) -> np.ndarray[Any, Any]:
    if element == "string":
        return np.asarray(value).astype(str)
    if isinstance(value, np.ndarray):
        return value
    # NumPy has no BF16, and saves that of ml_dtypes as two raw bytes.
    dtype = np.dtype("V2" if element == "bfloat16" else _NUMPY_NAMES.get(element, element))
    if isinstance(value, dict):
        device, address, shape = value["device_type"], value["buffer_ptr"], value["shape"]
    elif not hasattr(value, "data_ptr"):
        return np.asarray(value, dtype)
    elif element != "bfloat16":
        return np.asarray(value.numpy())
    else:
        device, address, shape = value.device_name(), value.data_ptr(), value.shape()
    if device != "cpu":
        raise Unreadable(f"{name!r} is bound to raw {device} memory; record on the CPU provider")
    raw = ctypes.string_at(address, math.prod(shape) * dtype.itemsize)
    return np.frombuffer(raw, dtype).reshape(shape)
