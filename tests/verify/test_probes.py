"""The four probes, in `run` and on their own."""

from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from candidates import lowered

from castguard.base.formats.report import Check, KernelRow
from castguard.base.options import DEFAULTS
from castguard.commands import check as checking
from castguard.graph import walk
from castguard.runtime.session import Session
from castguard.runtime.simulate.rounding_model import simulated
from castguard.runtime.simulate.simulator import Arithmetic, Simulator
from castguard.targets.backend import Backend, Loaded, SimulatorBackend
from castguard.targets.backends import Backends
from castguard.verify.diagnose.lockstep import Lockstep
from castguard.verify.diagnose.probes import Prober, add_kernels
from castguard.verify.error import CHUNK, error_between
from graphs import LINEAR, error, graph_of, model_of, rows, run_truly, weights
from hard_cases import CASES, ROW

PAIR = "[q] q = QuantizeLinear{0}({1}, s, z) [dq] d = DequantizeLinear{0}(q, s, z)"


def probed(candidate, feed, reference=f"{ROW} {{ y = Identity(x) }}", checks=(), **constants):
    """The probes, with their warnings."""
    evaluator = SimpleNamespace(
        reference=SimpleNamespace(graph=graph_of(reference, opset=21, **constants), ranges=None),
        simulator=Simulator(),
        options=DEFAULTS,
        backends=SimpleNamespace(real=[]),
        progress=print,
    )
    graph = graph_of(candidate, opset=21, **constants)
    probes = Prober(evaluator, feed, "sample 0").probe([(None, graph)], checks)
    assert not probes.notes
    return SimpleNamespace(warnings=add_kernels(probes, graph, checks), **dict(probes))


def test_a_run_maps_each_tensor_to_its_true_error(convert):
    model = model_of(LINEAR)
    run = convert(model, {"x": (x := rows(shape=(1, 32)))})
    errors = run.report.probes.errors
    assert [(row.name, row.node) for row in errors.tensors] == [
        ("x", None),
        ("h", "first"),
        ("a", "act"),
        ("y", "second"),
    ]
    (column,) = errors.columns
    assert (column.stage, column.backend) == ("autocast", "simulate")
    assert column.errors[0] == pytest.approx(error(x, x.astype(np.float16)), rel=0.01)
    assert column.errors[-1] == pytest.approx(run.report.error, rel=0.01)
    assert column.errors[-1] == pytest.approx(
        error(run_truly(model, {"x": x})[0], run_truly(run.model, {"x": x})[0]), rel=0.5
    )
    assert convert(model, {"x": x}, probes=False).report.probes is None


def test_an_exact_pass_is_not_run_again_and_its_scales_are_no_error(convert, monkeypatch):
    runs = []
    run = Lockstep.run
    monkeypatch.setattr(Lockstep, "run", lambda self, feed: runs.append(1) or run(self, feed))
    case = CASES["residual beyond the format"]
    errors = convert(model_of(case.text, **case.constants), case.calibration).report.probes.errors
    assert errors.exact_stages == ["rescale"] and len(runs) == 1
    assert max(errors.columns[0].errors) < 2e-3


@pytest.mark.parametrize(
    "scale, last, got, expected",
    [
        (1, 1, 1.01, 0.01),
        (1e-25, 1e-25, 1.01e-25, 0.01),
        (1e20, 1e20, 1.01e20, 0.01),
        # A mask must not outweigh the values beside it, whether it is kept or cut short.
        (1, -9000, -9000, 0.01),
        (1, -1e9, -65504, 0.01),
        (1, -np.inf, -np.inf, 0.01),
        (1, 1, np.nan, np.inf),
    ],
)
def test_a_large_tensor_s_last_value_counts(scale, last, got, expected):
    wanted = np.full(3 * CHUNK + 5, scale, np.float32)
    values = wanted * np.float32(1.01)
    wanted[-1], values[-1] = last, got
    assert error_between(wanted, values).error == pytest.approx(expected, rel=1e-3)


def test_a_softmax_that_an_upgrade_has_flattened(convert):
    model = model_of(
        "(float[N,2,3,32] x) => (float[N,2,3,32] y) { s = Softmax<axis=2>(x) y = MatMul(s, W) }",
        opset=11,
    )
    errors = convert(model, {"x": rows(shape=(2, 2, 3, 32))}).report.probes.errors
    assert "s" in [row.name for row in errors.tensors] and max(errors.columns[0].errors) < 1e-2


def test_a_failing_probe_leaves_a_note_and_the_verdict(convert, monkeypatch):
    monkeypatch.setattr(Lockstep, "run", lambda self, feed: 1 / 0)
    report = convert(model_of(LINEAR), {"x": rows()}).report
    assert report.passed and "ZeroDivisionError" in report.probes.notes[0]


def test_distributions_before_and_after_a_cast():
    x = np.float32([[1e-9, 1, 3, 1e5] * 8])
    down, up = probed(f"{ROW} {{ h = Cast<to=10>(x) y = Cast<to=1>(h) }}", {"x": x}).casts
    assert (down.before.maximum, down.before.zeros, down.before.infs) == (1e5, 0, 0)
    assert (down.after.maximum, down.after.zeros, down.after.infs) == (3, 8, 8)
    assert down.after.exponents == {0: 8, 1: 8}
    assert up.before == up.after == down.after


@pytest.mark.parametrize(
    "scale, fit, clipped", [(1 / 127, "fits", 0), (0.5 / 127, "clips", 0.5), (1 / 8, "wastes", 0)]
)
def test_a_scale_against_its_range(scale, fit, clipped):
    x = np.linspace(-1, 1, 32, dtype=np.float32)[None]
    probes = probed(
        f"{ROW} {{ {PAIR.format('', 'x')} y = Identity(d) }}",
        {"x": x},
        s=np.float32(scale),
        z=np.int8(0),
    )
    (row,) = probes.scales
    assert (row.quantize, row.dequantize, row.fit, row.clipped) == ("q", "dq", fit, clipped)
    assert row.observed == (-1, 1) and row.representable == pytest.approx(
        (-128 * scale, 127 * scale)
    )
    assert (row.cast, row.shifted) == (None, False)
    assert len(probes.warnings) == (fit != "fits")


@pytest.mark.parametrize(
    "settings, shape", [("<axis=1>", (32,)), ("<axis=0, block_size=16>", (2, 32))]
)
def test_the_one_bad_scale_of_many(settings, shape):
    w = np.sign(weights())
    scales = np.full(shape, 1 / 127, np.float32)
    scales.flat[5] /= 2
    text = f"{ROW} {{ {PAIR.format(settings, 'W')} y = MatMul(x, d) }}"
    (row,) = probed(
        text,
        {"x": rows()},
        f"{ROW} {{ y = MatMul(x, W) }}",
        W=w,
        s=scales,
        z=np.zeros(shape, np.int8),
    ).scales
    assert (row.scales, row.fit, row.scale) == (scales.size, "clips", scales.flat[5])
    assert row.clipped == pytest.approx(1 / scales.size)


@pytest.mark.parametrize(
    "body, size, shifted",
    [
        (f"{PAIR.format('', 'x')} [cast] h = Cast<to=10>(d) y = Cast<to=1>(h)", 1, False),
        (f"{PAIR.format('', 'x')} [cast] h = Cast<to=10>(d) y = Cast<to=1>(h)", 1e-5, True),
        (f"{PAIR.format('', 'x')} [cast] h = Cast<to=10>(d) y = Cast<to=1>(h)", 1e5, True),
        (
            "q = QuantizeLinear(x, s, z) [cast] t = Cast<to=10>(s) d = DequantizeLinear(q, t, z) y = Cast<to=1>(d)",
            1e-5,
            True,
        ),
    ],
)
def test_a_cast_that_shifts_a_scale(body, size, shifted):
    x = np.linspace(-size, size, 32, dtype=np.float32)[None]
    (row,) = probed(f"{ROW} {{ {body} }}", {"x": x}, s=np.float32(size / 127), z=np.int8(0)).scales
    assert (row.cast, row.shifted, row.cast_shift > 0.05) == ("cast", shifted, shifted)


def test_kernels_that_ran_in_another_type_or_place():
    text = f"{ROW} {{ h = Cast<to=10>(x) [a] a = Abs(h) [b] b = Sqrt(a) [move] t = Identity(b) w = Cast<to=1>(t) [c] y = Neg(w) }}"
    ran = [
        ("a", "GPU", "fp16"),
        ("b", "CPU", "fp32"),
        ("move", "CPU", "fp16"),
        ("c", "CPU", "fp32"),
    ]
    kernels = [KernelRow(node=node, op="", provider=place, type=kind) for node, place, kind in ran]
    probes = probed(
        text, {"x": rows()}, checks=[Check(backend="real", status="ran", kernels=kernels)]
    )
    (summary,) = probes.kernels
    assert (summary.widened, summary.elsewhere) == (["b"], ["b", "c"])
    assert (summary.counts[0].provider, summary.counts[0].type, summary.counts[0].count) == (
        "CPU",
        "fp32",
        2,
    )
    assert len(probes.warnings) == 2


@pytest.mark.parametrize(("accumulator", "narrowed"), [("fp16", ["dot"]), ("fp32", []), (None, [])])
def test_a_kernel_that_lacks_the_fp32_accumulator_that_was_asked_for(accumulator, narrowed):
    text = f"{ROW} {{ h = Cast<to=10>(x) a = Cast<to=1>(h) t = Transpose(a) [dot] s = MatMul(t, a) y = MatMul(x, s) }}"
    row = KernelRow(node="dot", op="gemm", provider="GPU", type="fp16", accumulator=accumulator)
    probes = probed(
        text, {"x": rows()}, checks=[Check(backend="real", status="ran", kernels=[row])]
    )
    assert probes.kernels[0].narrowed == narrowed and len(probes.warnings) == len(narrowed)


class Faulty(Backend):
    """Its Relu kernel lets negative values through."""

    name = "ort-cuda"

    def start(self):
        return "1"

    @contextmanager
    def load(self, graph, feeds):
        graph = simulated(graph)
        for node in walk.all_nodes(graph):
            node.op = "Identity" if node.op == "Relu" else node.op
        yield Loaded(Session(graph).run)


def test_a_fault_that_only_a_real_backend_has(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "castguard.verify.evaluator.start_backends",
        lambda *_: Backends(SimulatorBackend(Arithmetic()), real=[Faulty()]),
    )
    onnx.save(model := model_of(LINEAR), tmp_path / "a.onnx")
    onnx.save(lowered(model), tmp_path / "b.onnx")
    report = checking.check(tmp_path / "a.onnx", tmp_path / "b.onnx", {"x": rows()})
    assert [each.passed for each in report.checks] == [True, False]
    assert (report.culprit.node, report.culprit.backend) == ("act", "ort-cuda")
    columns = {(c.backend, c.against): c.errors for c in report.probes.errors.columns}
    assert max(columns["simulate", "reference"]) < 1e-3
    assert columns["ort-cuda", "simulate"][1] == 0 and columns["ort-cuda", "simulate"][2] > 0.5


def test_few_tensors_wait_though_the_candidate_has_another_order():
    def text(order):
        branches = " ".join(f"a{i} = Add(x, k{i}) b{i} = ReduceMax(a{i})" for i in order)
        return f"(float[N,32] x) => (float[1,1] y) {{ {branches} y = Sum({', '.join(f'b{i}' for i in range(50))}) }}"

    constants = {f"k{i}": np.float32(i) for i in range(50)}
    lockstep = Lockstep(
        graph_of(text(range(50)), **constants),
        graph_of(text(range(49, -1, -1)), **constants),
        Simulator(),
        keeps_exact=False,
    )

    x = rows()
    steps = lockstep.run({"x": x})
    waiting = []
    for step in steps:
        assert all(np.array_equal(output.counterpart, output.value) for output in step.outputs)
        waiting.append(len(lockstep._reference._held))
    assert max(waiting) <= 1


@pytest.mark.parametrize(
    "kind, most", [(onnx.TensorProto.FLOAT8E4M3FN, 448), (onnx.TensorProto.INT4, 7)]
)
def test_types_that_numpy_cannot_hand_over(kind, most):
    x = np.linspace(-2, 2, 32, dtype=np.float32)[None]
    zero = np.zeros((), onnx.helper.tensor_dtype_to_np_dtype(kind))
    text = f"{ROW} {{ {PAIR.format('', 'x')} y = Identity(d) }}"
    probes = probed(text, {"x": x}, s=np.float32(1 / most), z=zero)
    assert (probes.scales[0].fit, probes.scales[0].fill) == ("clips", pytest.approx(2, rel=0.1))
    assert probes.errors.columns[0].errors[-1] > 0.3
