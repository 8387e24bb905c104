"""The time that `castguard record` adds to a call of a model with 48 inputs."""

import contextlib
import io
import statistics
import time
from pathlib import Path

import numpy as np
import onnx.parser
import onnxruntime

import castguard
from benchmarks.bench import Bench, Kept, Key, Table

INPUTS, ROUNDS, CALLS = 48, 9, 200
STREAMS = {
    "same": "one feed, over and over",
    "new": "new values in each call",
    "growing": "longer in each call, so that each is saved",
}


def rows(bench: Bench) -> list[Key]:
    return [(stream,) for stream in STREAMS]


def _feed(stream: str, call: int) -> dict[str, np.ndarray]:
    generator = np.random.default_rng(0 if stream == "same" else call)
    shape = (1, 2, 1 + call if stream == "growing" else CALLS // 2, 16)
    return {f"x{n}": generator.standard_normal(shape, np.float32) for n in range(INPUTS)}


def _seconds(session: onnxruntime.InferenceSession, stream: str) -> list[float]:
    seconds = []
    for call in range(CALLS):
        feed = _feed(stream, call)
        start = time.perf_counter()
        session.run(None, feed)
        seconds.append(time.perf_counter() - start)
    return seconds


def measure(bench: Bench, key: Key, folder: Path) -> dict[str, float]:
    """Return milliseconds for a call: the median over rounds, which take turns, of their means."""
    inputs, outputs = (", ".join(f"float[1,2,T,16] {v}{n}" for n in range(INPUTS)) for v in "xy")
    nodes = " ".join(f"y{n} = Relu(x{n})" for n in range(INPUTS))
    text = f'<ir_version: 9, opset_import: ["": 19]> g ({inputs}) => ({outputs}) {{ {nodes} }}'
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    model = onnx.parser.parse_model(text).SerializeToString()
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    plain, recorded = [], []
    for _ in range(ROUNDS):
        plain.append(statistics.mean(_seconds(session, key[0])))
        with contextlib.redirect_stderr(io.StringIO()), castguard.record(folder / "feeds"):
            recorded.append(statistics.mean(_seconds(session, key[0])))
    return {"plain": 1e3 * statistics.median(plain), "recorded": 1e3 * statistics.median(recorded)}


def tables(kept: Kept) -> dict[str, Table]:
    table = [["feeds", "without `record`", "with it", "added"]]
    for stream, title in STREAMS.items():
        if row := kept.get((stream,)):
            times = row["plain"], row["recorded"], row["recorded"] - row["plain"]
            table.append([title, *(f"{each:.2f} ms" for each in times)])
    return {"record": table}
