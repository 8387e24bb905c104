"""TensorRT-RTX's own parser, with an engine that is the ONNX model run by `onnx.reference`.

STAND_IN_FAULT picks a fault: "turing" refuses portable engines, and "launch" fails each run.
"""

import ctypes
import json
import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import tensorrt_rtx_bindings as real
from tensorrt_rtx_bindings import *  # noqa: F403

__version__ = real.__version__
_FAULT = os.environ.get("STAND_IN_FAULT")
_TYPES = {"float32": real.float32, "float16": real.float16, "bfloat16": real.bfloat16, "int64": real.int64}  # fmt: skip
_build = SimpleNamespace(model=b"", kind=b"P")
_parse = real.OnnxParser.parse_from_file


def _remember(parser, path):
    _build.model = Path(path).read_bytes()
    return _parse(parser, path)


real.OnnxParser.parse_from_file = _remember
real.IBuilderConfig.set_compute_capability = lambda *_: setattr(_build, "kind", b"G")
real.Builder.build_serialized_network = lambda *_: memoryview(_build.kind + _build.model)


class Runtime:
    def __init__(self, logger):
        self._logger = logger

    def deserialize_cuda_engine(self, data):
        if _FAULT == "turing" and data[:1] == b"P":
            self._logger.log(real.ILogger.ERROR, "compute capability 7.5 is not in the engine")
            return None
        self._logger.log(real.ILogger.WARNING, "this engine is a stand-in")
        return ICudaEngine(onnx.load_from_string(data[1:]), self._logger)


class ICudaEngine:
    streamable_weights_size = 0
    num_optimization_profiles = 1

    def __init__(self, model, logger):
        self.model, self.logger = model, logger
        self.inputs = [value.name for value in model.graph.input]
        self.dtypes = {
            value.name: onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
            for value in (*model.graph.input, *model.graph.output)
        }
        self.num_io_tensors = len(self.dtypes)

    def get_tensor_name(self, index):
        return list(self.dtypes)[index]

    def get_tensor_mode(self, name):
        return real.TensorIOMode.INPUT if name in self.inputs else real.TensorIOMode.OUTPUT

    def get_tensor_dtype(self, name):
        return _TYPES[self.dtypes[name].name]

    def get_tensor_format(self, name, profile=0):
        return real.TensorFormat.LINEAR

    def is_shape_inference_io(self, name):
        return self.dtypes[name] == np.int64

    def create_runtime_config(self):
        return SimpleNamespace()

    def create_execution_context(self, config):
        return IExecutionContext(self)

    def create_engine_inspector(self):
        layers = [{"Name": node.name, "LayerType": node.op_type} for node in self.model.graph.node]
        return SimpleNamespace(get_engine_information=lambda _: json.dumps({"Layers": layers}))


class IExecutionContext:
    active_optimization_profile = 0

    def __init__(self, engine):
        from onnx.reference import ReferenceEvaluator

        self.engine, self._evaluator = engine, ReferenceEvaluator(engine.model)
        self._shapes, self._addresses, self._allocators = {}, {}, {}
        self.get_tensor_shape, self.get_tensor_address = self._shapes.get, self._addresses.get
        self.set_input_shape = _setter(self._shapes)
        self.set_tensor_address = _setter(self._addresses)
        self.set_output_allocator = _setter(self._allocators)

    def execute_async_v3(self, stream):
        if _FAULT == "launch":
            self.engine.logger.log(real.ILogger.ERROR, "Cuda Runtime (out of memory)")
            return False
        feed = {
            name: np.empty(self._shapes[name], self.engine.dtypes[name]) for name in self._shapes
        }
        for name, values in feed.items():
            ctypes.memmove(values.ctypes.data, self._addresses[name], values.nbytes)
        for name, values in zip(
            self._evaluator.output_names, self._evaluator.run(None, feed), strict=True
        ):
            data = values.astype(self.engine.dtypes[name]).tobytes()
            # TensorRT may ask for more room than the values take.
            address = self._allocators[name].reallocate_output(name, 0, len(data) + 256, 256)
            ctypes.memmove(address, data, len(data))
            self._allocators[name].notify_shape(name, values.shape)
        return True


def _setter(table):
    return lambda name, value: table.update({name: value}) or True
