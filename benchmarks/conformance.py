"""Convert ONNX's own operator tests, and judge each result without castguard's help.

A result is wrong if castguard passed it, and ONNX's checker or ONNX Runtime refuses it, or it is
more than 1e-2 from the test's expected outputs there, or in `onnx.reference`, which really rounds.
"""

import argparse
import multiprocessing
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

import castguard
from benchmarks.bench import Bench, Kept, Key, Table
from benchmarks.pages import markdown

TESTS = Path(onnx.__file__).parent / "backend/test/data/node"
BUDGET, MOST_REFUSED = 1e-2, 7
_OUTCOMES = ("converted, computing in FP16", "converted, all FP32", "refused", "wrong")
_PASSING = 1e-3
_FP32 = onnx.TensorProto.FLOAT

Runner = Callable[[onnx.ModelProto, dict[str, Any]], Sequence[Any]]


class Result(NamedTuple):
    name: str
    outcome: str
    detail: str = ""
    # False where `onnx.reference` cannot run the test, or its conversion.
    was_rounded: bool = True


def on_onnx_runtime(model: onnx.ModelProto, feed: dict[str, Any]) -> Sequence[Any]:
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    providers = ["CPUExecutionProvider"]
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers)
    return list(session.run(None, feed))


def on_numpy(model: onnx.ModelProto, feed: dict[str, Any]) -> Sequence[Any]:
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        return list(ReferenceEvaluator(model).run(None, feed))


def error_of(expected: Sequence[Any], got: Sequence[Any]) -> float:
    """The worst relative L2 error. Shapes, NaNs and infinities have to match."""
    errors = [0.0]
    for first, second in zip(expected, map(np.asarray, got), strict=True):
        finite = np.isfinite(first)
        if first.shape != second.shape:
            return np.inf
        if not np.array_equal(first[~finite], second[~finite], equal_nan=True):
            return np.inf
        wide = first[finite].astype(np.float64)
        errors.append(float(np.linalg.norm(second[finite] - wide) / (np.linalg.norm(wide) or 1)))
    return float(np.max(np.nan_to_num(errors, nan=np.inf)))


def convert(folder: Path, converter: Literal["auto", "builtin"] = "builtin") -> Result | None:
    """None for a test without an FP32 input and output, or one that ONNX Runtime does not pass."""
    model, name = onnx.load(folder / "model.onnx"), folder.name
    inputs, outputs = model.graph.input, model.graph.output
    if not (
        all(each.type.HasField("tensor_type") for each in (*inputs, *outputs))
        and any(each.type.tensor_type.elem_type == _FP32 for each in inputs)
        and any(each.type.tensor_type.elem_type == _FP32 for each in outputs)
    ):
        return None

    def stored(kind: str, index: int) -> Any:
        return numpy_helper.to_array(
            onnx.load_tensor(folder / f"test_data_set_0/{kind}_{index}.pb")
        )

    feed = {each.name: stored("input", index) for index, each in enumerate(inputs)}
    expected = [stored("output", index) for index in range(len(outputs))]

    def error_on(runner: Runner, judged: onnx.ModelProto) -> float:
        try:
            return error_of(expected, runner(judged, feed))
        except Exception:  # The runtimes' errors share no other base.
            # NumPy lacks FP16 in places, as for a determinant. That says nothing of the model.
            return np.nan if runner is on_numpy else np.inf

    if error_on(on_onnx_runtime, model) > _PASSING:
        return None
    with tempfile.TemporaryDirectory() as scratch:
        try:
            result = castguard.run(
                folder / "model.onnx", feed, scratch, converter=converter, backends=["simulate"]
            )
        except castguard.CastguardError as refusal:
            return Result(name, "refused", str(refusal))
        if result.model_path is None:
            return Result(name, "refused", result.report.verdict)
        converted = onnx.load(result.model_path)
    if converted.graph.output != model.graph.output:
        return Result(name, "wrong", "its outputs changed")
    if _is_valid(model) and not _is_valid(converted):
        return Result(name, "wrong", "ONNX's checker refuses it")
    # A runtime that fails the FP32 test itself is no judge.
    errors = {
        runner: error_on(runner, converted) if error_on(runner, model) <= _PASSING else np.nan
        for runner in (on_onnx_runtime, on_numpy)
    }
    for runner, error in errors.items():
        if error > BUDGET:
            return Result(name, "wrong", f"error {error:.2g} {runner.__name__}")
    if not _computes_in_fp16(converted):
        return Result(name, "converted, all FP32")
    return Result(name, "converted, computing in FP16", was_rounded=not np.isnan(errors[on_numpy]))


def _is_valid(model: onnx.ModelProto) -> bool:
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        return False
    return True


def _computes_in_fp16(model: onnx.ModelProto) -> bool:
    """Whether any node but a Cast reads an FP16 tensor."""
    graphs = [onnx.shape_inference.infer_shapes(model).graph]
    for graph in graphs:
        graphs += [a.g for node in graph.node for a in node.attribute if a.HasField("g")]
    half = {
        info.name
        for graph in graphs
        for info in graph.value_info
        if info.type.tensor_type.elem_type == onnx.TensorProto.FLOAT16
    }
    nodes = (node for graph in graphs for node in graph.node)
    return any(node.op_type != "Cast" and not half.isdisjoint(node.input) for node in nodes)


def convert_all(patterns: Sequence[str], converter: str, jobs: int | None) -> dict[str, Any]:
    """The counts of each outcome, over the tests that match."""
    if not TESTS.is_dir():
        raise FileNotFoundError(
            f"onnx {onnx.__version__} ships no operator tests: use the one in constraints.txt."
        )
    folders = sorted({folder for pattern in patterns for folder in TESTS.glob(pattern)})
    with multiprocessing.get_context("spawn").Pool(jobs) as pool:
        tasks = [(folder, converter) for folder in folders]
        results = list(filter(None, pool.starmap(convert, tasks, chunksize=8)))
    counts = Counter(result.outcome for result in results)
    return {
        "counts": {outcome: counts[outcome] for outcome in _OUTCOMES},
        "unrounded": sum(not result.was_rounded for result in results),
        "details": [f"{r.outcome}: {r.name}: {r.detail}" for r in results if r.detail],
        "fault": not results or counts["wrong"] > 0 or counts["refused"] > MOST_REFUSED,
    }


def rows(bench: Bench) -> list[Key]:
    return [("all",)]


def measure(bench: Bench, key: Key, folder: Path) -> dict[str, Any]:
    return convert_all(["*"], "auto", None)


def tables(kept: Kept) -> dict[str, Table]:
    [row] = kept.values()
    table = [[f"of {sum(row['counts'].values()):,} tests", ""]]
    table += [[outcome, f"{count:,}"] for outcome, count in row["counts"].items()]
    table.append(["of those in FP16, judged by ONNX Runtime alone", str(row["unrounded"])])
    return {"conformance": table}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="such as 'test_conv*'")
    parser.add_argument("--converter", choices=("auto", "builtin"), default="auto")
    parser.add_argument("--jobs", type=int, help="default: one for each core")
    arguments = parser.parse_args()
    row = convert_all(arguments.patterns, arguments.converter, arguments.jobs)
    print(*row["details"], markdown(tables({("all",): row})["conformance"]), sep="\n")
    return int(row["fault"])


if __name__ == "__main__":
    sys.exit(main())
