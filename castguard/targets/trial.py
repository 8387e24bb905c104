"""The tiny model that a backend has to get right before it is said to work."""

import numpy as np
import onnx.parser
import onnx_graphsurgeon as gs

from castguard.base.errors import GraphError
from castguard.graph.importer import import_model
from castguard.targets.backend import Loaded

# ONNX Runtime loads cuDNN only at its first Conv.
_MODEL = """<ir_version: 9, opset_import: ["": 19]>
trial (float16[1,1,4,4] trial_x) => (float16[1,1,3,3] trial_y) { trial_y = Conv(trial_x, ones) }"""
FEED = {"trial_x": np.arange(16, dtype=np.float16).reshape(1, 1, 4, 4)}
_SUMS = [10, 14, 18, 26, 30, 34, 42, 46, 50]


def graph() -> gs.Graph:
    model, ones = onnx.parser.parse_model(_MODEL), np.ones((1, 1, 2, 2), np.float16)
    model.graph.initializer.append(onnx.numpy_helper.from_array(ones, "ones"))
    return import_model(model)


def require_right_answer(loaded: Loaded) -> None:
    """Raise GraphError unless the trial gives its sums. A backend that only builds passes."""
    if loaded.run and (found := loaded.run(FEED)["trial_y"].ravel().tolist()) != _SUMS:
        raise GraphError(f"a trial Conv gave {found}, not {_SUMS}")
    loaded.placement()
