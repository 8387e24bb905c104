"""The commands of docs/recipes.md, as they stand there, on small generated models."""

import re
import shlex
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import castguard
from castguard.commands.cli.main import main
from graphs import FP16, FP32, model_of, rows, weights

PAGE = (Path(__file__).parents[2] / "docs/recipes.md").read_text()
F = np.float32
SESSIONS = """
import sys, numpy as np, onnxruntime
def session(path):
    return onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
"""


@pytest.fixture
def follow(workspace, capfd, monkeypatch):
    """Run a recipe's commands, and yield what each printed. All must exit with `status`."""
    # As in the base install, without ModelOpt, whose import takes longer than all the recipes.
    monkeypatch.setattr("castguard.transforms.modelopt.installed_version", lambda: None)

    def run(title, status=0):
        section = PAGE.split(f"\n## {title}\n")[1].split("\n## ")[0]
        script = "".join(re.findall(r"```sh\n(.*?)```", section, re.DOTALL))
        for line in script.replace("\\\n", "").splitlines():
            program, *words = (sys.executable if w == "python" else w for w in shlex.split(line))
            if words[0] != "record":
                words += ["--backend", "simulate"]
            assert (program, main(words)) == ("castguard", status), capfd.readouterr()
            yield "".join(capfd.readouterr())

    return run


def test_a_detector(follow):
    text = """(float[N,3,320,320] images) => (float[N,7,100] y) {
        c = Conv<strides=[32,32]>(images, B) u = Sigmoid(c) b = Mul(u, pixels)
        d = Conv<strides=[32,32]>(images, S, rare) s = Sigmoid(d) g = Concat<axis=1>(b, s) y = Reshape(g, flat) }"""
    heads = {"B": rows(1, 0.2, (4, 3, 2, 2)), "S": rows(2, 0.6, (3, 3, 2, 2)), "rare": F([-4] * 3)}
    model = model_of(text, pixels=F(320), flat=np.array([0, 7, 100]), **heads)
    onnx.save(model, "detector.onnx")
    for seed, name in enumerate(("calib", "test")):
        np.savez(name, images=rows(seed, shape=(2, 3, 320, 320)))
    plain, batched = follow("A detector")
    assert re.search(r"^(PASSED|NO GAIN) .* detections", plain, re.MULTILINE)
    assert re.search(r"^Build .*images:8x3x320x320", batched, re.MULTILINE)


def test_an_ocr_pair(follow):
    text = "(float[1,3,H,W] x) => (float[1,1,H,W] y) { c = Conv(x, K) y = Sigmoid(c) }"
    onnx.save(model_of(text, K=np.full((1, 3, 1, 1), 3, F)), "det.onnx")
    text = """(float[1,3,8,T] x) => (float[1,T,12] y) {
        c = Conv(x, K, blank) f = Reshape(c, flat) t = Transpose<perm=[0,2,1]>(f) y = Softmax(t) }"""
    head = {"K": rows(1, 1, (12, 3, 8, 1)), "blank": F([9] + [0] * 11)}
    onnx.save(model_of(text, flat=np.array([1, 12, -1]), **head), "rec.onnx")
    Path("ocr.py").write_text(f"""{SESSIONS}
det, rec = session("det.onnx"), session("rec.onnx")
for width in (32, 48, 64):
    page = np.full((1, 3, 32, width), -1, np.float32)
    page[..., 8:16, :] = np.random.default_rng(width).uniform(0.5, 1.5, (3, 8, width))
    is_text = det.run(None, dict(x=page))[0][0, 0].mean(1) > 0.5
    rec.run(None, dict(x=3 * (page[:, :, is_text] - 1)))
""")
    recorded, detector, recognizer = follow("An OCR pair")
    for name in ("det", "rec"):
        assert f"castguard run {name}.onnx --calib feeds/{name}" in recorded
    assert re.search(r"^(PASSED|NO GAIN) .*masks", detector, re.MULTILINE)
    assert re.search(r"^(PASSED|NO GAIN) .* of 3 lines", recognizer, re.MULTILINE)


def test_a_decoder(follow):
    text = """(int64[B,S] input_ids, float[B,1,P,32] past) => (float[B,S,300] logits, float[B,1,T,32] present) {
        x = Gather(E, input_ids) h = Unsqueeze(x, one) k = MatMul(h, W) present = Concat<axis=2>(past, k)
        c = Squeeze(present, one) t = Transpose<perm=[0,2,1]>(c) s = MatMul(x, t) a = Softmax(s)
        o = MatMul(a, c) r = Add(o, x) logits = MatMul(r, U) }"""
    text = text.replace("past", '"past_key_values.0.key"').replace("present", '"present.0.key"')
    tables = {"E": weights(1, 16, (300, 32)), "W": weights(4, 0.2), "U": weights(3, 4, (32, 300))}
    onnx.save(model_of(text, one=np.array([1]), **tables), "decoder.onnx")
    Path("generate.py").write_text(f"""{SESSIONS}
decoder, ids, cache = session("decoder.onnx"), np.array([[5, 6, 7]]), np.zeros((1, 1, 0, 32), np.float32)
for _ in range(4):
    logits, cache = decoder.run(None, {{"input_ids": ids, "past_key_values.0.key": cache}})
    ids = logits[:, -1:].argmax(-1)
""")
    steps = follow("A decoder")
    assert "castguard run decoder.onnx" in next(steps)
    for cache_type, summary in zip((FP32, FP16), steps, strict=True):
        assert re.search(r"^Decode .* agree in simulation", summary, re.MULTILINE)
        cache = onnx.load("decoder.castguard/model.onnx").graph.input[1]
        assert cache.type.tensor_type.elem_type == cache_type


def test_a_ci_gate(follow):
    np.savez("test.npz", x=rows(2))
    assert len(list(follow("A CI gate"))) == 2
    assert castguard.load_report("converted/report.json").low_precision_share == 1
    assert all("<failure" not in Path(name).read_text() for name in ("castguard.xml", "check.xml"))

    # No sample of this data can be had in FP16.
    np.savez("test.npz", x=rows(2, 1e6))
    next(follow("A CI gate", status=1))
    assert "<failure" in Path("castguard.xml").read_text()
    assert not Path("converted/model.onnx").exists()
