"""Build and run one engine. This runs in a worker, and no other file imports Polygraphy.

Polygraphy picks TensorRT or TensorRT-RTX from the environment when it is imported.
"""

import collections
import ctypes
import sys
from typing import Any

import numpy as np
from polygraphy import config
from polygraphy.backend import trt as polygraphy_trt
from polygraphy.logger import G_LOGGER
from polygraphy.mod.trt_importer import lazy_import_trt

trt = lazy_import_trt()


class Engine:
    def __init__(self) -> None:
        self._serialized: Any = None
        self._runner: Any = None
        G_LOGGER.module_severity = G_LOGGER.ERROR
        G_LOGGER.colors = False

    def describe(self) -> tuple[str, bool]:
        """The builder's version, and whether there is a GPU to run on."""
        return trt.__version__, _has_gpu()

    def build(
        self, path: str, shapes: dict[str, Any], values: dict[str, Any]
    ) -> tuple[int, dict[str, int]]:
        """Returns the engine's size, and the output types of the network's heavy layers."""
        parsed = polygraphy_trt.network_from_onnx_path(path, strongly_typed=True)
        network = parsed[1]
        profile = polygraphy_trt.Profile()
        for tensor in map(network.get_input, range(network.num_inputs)):
            if tensor.is_shape_tensor:
                profile.add(tensor.name, *values[tensor.name])
            elif -1 in tuple(tensor.shape):
                profile.add(tensor.name, *shapes[tensor.name])
        settings = {"profiles": [profile]}
        if config.USE_TENSORRT_RTX:
            from polygraphy.backend.tensorrt_rtx import CreateConfigRTX

            create_config = CreateConfigRTX(use_gpu=_has_gpu(), **settings)
        else:
            # TF32 would blur the comparison of the passes that are still FP32.
            create_config = polygraphy_trt.CreateConfig(tf32=False, **settings)
        heavy = (
            trt.LayerType.MATRIX_MULTIPLY,
            trt.LayerType.CONVOLUTION,
            trt.LayerType.DECONVOLUTION,
        )
        types = [layer.get_output(0).dtype.name for layer in network if layer.type in heavy]
        self._serialized = polygraphy_trt.engine_bytes_from_network(parsed, create_config)
        return self._serialized.nbytes, dict(collections.Counter(types))

    def run(self, feed: dict[str, Any]) -> dict[str, Any]:
        if self._runner is None:
            self._runner = polygraphy_trt.TrtRunner(
                polygraphy_trt.engine_from_bytes(self._serialized)
            )
            self._runner.activate()
        # The runner reuses its output buffers.
        return {name: np.array(values) for name, values in self._runner.infer(feed).items()}


def _has_gpu() -> bool:
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    count = ctypes.c_int()
    return (
        driver.cuInit(0) == 0
        and driver.cuDeviceGetCount(ctypes.byref(count)) == 0
        and count.value > 0
    )
