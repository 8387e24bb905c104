"""Convert one model with one peer: python -m benchmarks.peers PEER MODEL CALIB OUTPUT."""

import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx


def autocast(model: str, calib: str) -> onnx.ModelProto:
    from modelopt.onnx.autocast import convert_to_mixed_precision

    converted: onnx.ModelProto = convert_to_mixed_precision(
        model, keep_io_types=True, calibration_data=calib
    )
    return converted


def ort_float16(model: str, calib: str) -> onnx.ModelProto:
    from onnxruntime.transformers.float16 import convert_float_to_float16

    converted: onnx.ModelProto = convert_float_to_float16(onnx.load(model), keep_io_types=True)
    return converted


class _Reader:
    """The calibration data, one sample at a time, as both quantizers take it."""

    def __init__(self, calib: str) -> None:
        if Path(calib).is_dir():
            self._feeds = [dict(np.load(file)) for file in sorted(Path(calib).glob("*.npz"))]
        else:
            arrays = dict(np.load(calib))
            rows = range(len(next(iter(arrays.values()))))
            self._feeds = [{name: x[i : i + 1] for name, x in arrays.items()} for i in rows]
        self.rewind()

    def rewind(self) -> None:
        self._left = iter(self._feeds)

    def get_first(self) -> dict[str, np.ndarray]:
        return self._feeds[0]

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._left, None)


def modelopt_int8(model: str, calib: str) -> onnx.ModelProto:
    from modelopt.onnx.quantization import quantize

    with tempfile.TemporaryDirectory() as folder:
        reader, path = _Reader(calib), f"{folder}/model.onnx"
        quantize(model, calibration_data_reader=reader, calibration_eps=["cpu"], output_path=path)
        return onnx.load(path)


def ort_int8(model: str, calib: str) -> onnx.ModelProto:
    from onnxruntime.quantization import quantize_static

    with tempfile.TemporaryDirectory() as folder:
        # It writes a file beside its input.
        quantize_static(shutil.copy(model, folder), path := f"{folder}/int8.onnx", _Reader(calib))
        return onnx.load(path)


PEERS: dict[str, Callable[[str, str], onnx.ModelProto]] = {
    "autocast": autocast,
    "ort-float16": ort_float16,
    "modelopt-int8": modelopt_int8,
    "ort-int8": ort_int8,
}

if __name__ == "__main__":
    peer, model_path, calib_path, output_path = sys.argv[1:]
    onnx.save(PEERS[peer](model_path, calib_path), output_path)
