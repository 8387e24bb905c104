"""ONNX Runtime's `float16` clamps a BatchNormalization's variance, and `check` must see it."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnxruntime.transformers.float16 import convert_float_to_float16

from castguard.commands.cli.main import main
from graphs import model_of

F = np.float32
DETECTOR = Path(__file__).parents[2] / "build/models/ocr-det"


def status_after_float16(model, data, folder):
    converted = folder / "float16.onnx"
    onnx.save(convert_float_to_float16(onnx.load(model), keep_io_types=True), converted)
    return main(["check", str(model), str(converted), "--calib", str(data), "--backend=simulate"])


@pytest.mark.skipif(not DETECTOR.exists(), reason="run: python -m models ocr-det")
def test_paddleocrs_detector_fails(tmp_path, capsys):
    assert status_after_float16(DETECTOR / "model.onnx", DETECTOR / "test/003.npz", tmp_path) == 1
    assert "of a mask's weight moved" in capsys.readouterr().out


@pytest.mark.parametrize(("deviation", "status"), [(100, 0), (1e4, 1)])
def test_a_mask_fails_only_if_its_variance_is_beyond_fp16(tmp_path, capsys, deviation, status):
    model = model_of(
        """(float[1,3,64,64] x) => (float[1,1,64,64] y) { c = Conv(x, K)
            n = BatchNormalization(c, gain, bias, mean, variance) y = Sigmoid(n) }""",
        K=np.full((1, 3, 1, 1), deviation / 3, F),
        gain=F([60]),
        bias=F([-30]),
        mean=F([0]),
        variance=F([deviation**2]),
    )
    # Ink is at 1 and a stain at 0.2. The mask contains only the ink.
    page = np.zeros((1, 3, 64, 64), F)
    page[..., 8:20, :], page[..., 40:52, :] = 1, 0.2
    onnx.save(model, tmp_path / "model.onnx")
    np.savez(tmp_path / "page.npz", x=page)
    assert status_after_float16(tmp_path / "model.onnx", tmp_path / "page.npz", tmp_path) == status
    assert "masks overlap" in capsys.readouterr().out
