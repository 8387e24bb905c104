import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnx_graphsurgeon as gs
import pytest

from castguard import BuildRequest, InputError, build, check
from castguard.base.errors import GraphError
from castguard.base.options import Options
from castguard.commands.cli.main import build_parser
from castguard.graph.protobuf import import_model
from castguard.targets.tensorrt.backend import TensorRTBackend
from castguard.targets.tensorrt.profile import (
    abbreviated,
    profile_of,
    resolve_profile,
    with_shapes_spelled_out,
)
from castguard.targets.tensorrt.shapes import ShapeRange
from graphs import LINEAR, graph_of, model_of, rows, weights

PAIR = graph_of(
    "(float[B,S] x, float[B,S] m, int64[2] s) => (float[P,Q] y) { a = Add(x, m) y = Reshape(a, s) }"
)
SEEN = profile_of({"x": np.zeros(d), "m": np.zeros(d), "s": np.array(d)} for d in [(2, 9), (1, 30)])


def resolved(seen=SEEN, **options):
    return resolve_profile(PAIR.inputs, Options(**options), seen)


def positions(use):
    return (
        "(float[1,S,32] x) => (float[1,S,32] y) { shape = Shape(x) length = Gather(shape, one)"
        f" positions = Range(zero, length, one) {use} h = Add(x, p) y = MatMul(h, W) }}"
    )


def warnings_at(convert, text, most, **constants):
    model = model_of(text, one=np.int64(1), zero=np.int64(0), **constants)
    shapes = {"min_shapes": {"x": (1, 1, 32)}, "max_shapes": {"x": (1, most, 32)}}
    report = convert(
        model, {"x": rows(shape=(1, 8, 32))}, include_op=["Unsqueeze"] * ("Unsq" in text), **shapes
    ).report
    return [text for text in report.warnings if "largest shapes" in text]


def test_without_flags_the_profile_spans_the_data():
    assert resolved().shapes["x"] == ((1, 9), (2, 9), (2, 30))
    assert resolved().values == {"s": ((1, 9), (2, 9), (2, 30))}


def test_a_given_size_holds_for_each_axis_of_its_name_and_the_data_gives_the_rest():
    assert resolved(max_shapes={"x": (8, 128)}).shapes["m"] == ((1, 9), (2, 9), (8, 128))
    assert resolved(min_shapes={"x": (4, 1)}).shapes["m"] == ((4, 1), (4, 9), (4, 30))
    assert resolved(shape={"m": (3, 5)}).shapes["x"] == ((3, 5),) * 3
    assert resolved(opt_shapes={"m": (3, 5)}).shapes["x"] == ((3, 5),) * 3


def test_a_shape_tensor_is_given_by_its_values():
    profile = resolved(max_shapes={"s": (4, 64)})
    assert profile.values["s"].max == (4, 64) and profile.shapes["s"].max == (2,)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shape": {"X": (1, 2)}}, "Did you mean 'x'"),
        ({"shape": {"x": (1, 2, 3)}}, "1x2x3, but it is BxS"),
        ({"shape": {"x": "1x2"}}, "Give each input's sizes"),
        ({"shape": {"x": (1, 2), "m": (1, 3)}}, "'S' is given as both 2 and 3"),
        ({"shape": {"x": (1, 2)}, "max_shapes": {"x": (1, 2)}}, "both give 'x'"),
        ({"min_shapes": {"x": (4, 2)}, "max_shapes": {"x": (2, 2)}}, "given as 4, 2"),
        ({"seen": profile_of([])}, "nothing gives a size to axis 0 of the input 'x'"),
    ],
)
def test_a_profile_that_cannot_be_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        resolved(**options)


def test_trtexecs_syntax_is_read(capsys):
    flags = ["--minShapes=input:0:1x3,'a,b':2", "--minShapes", "k:scalar"]
    parsed = build_parser().parse_args(["run", "m.onnx", *flags])
    assert parsed.min_shapes == {"input:0": (1, 3), "a,b": (2,), "k": ()}
    with pytest.raises(SystemExit):
        build_parser().parse_args(["run", "m.onnx", "--shape", "x:1,3"])
    assert "Write it like" in capsys.readouterr().err


def test_it_warns_of_a_profile_beyond_the_data_and_of_a_pinned_axis(convert):
    def warnings(**options):
        return " ".join(convert(model_of(LINEAR), {"x": rows()}, **options).report.warnings)

    assert not warnings() and not warnings(max_shapes={"x": (64, 32)})
    assert "lets 'x' reach 64x32, but the data stops at 2 on axis 0" in warnings(
        max_shapes={"x": (64, 32)}, batch_size=2
    )
    assert "pins 'N=6'" in (pinned := warnings(shape={"x": (6, 32)})) and "data" not in pinned
    assert "outside the profile" in warnings(shape={"x": (4, 32)}, batch_size=2)


def test_unasked_the_engine_takes_the_array_that_calibrated_it(convert):
    commands = convert(model_of(LINEAR), {"x": rows()}, max_error=5e-3).report.commands
    assert "--minShapes=x:1x32 --optShapes=x:1x32 --maxShapes=x:6x32" in commands["trtexec"]
    assert "--rtol 0.005" in commands["polygraphy"]


@pytest.mark.needs("tensorrt_rtx")
def test_an_input_without_a_rank_takes_that_of_its_data(convert):
    model = model_of(LINEAR)
    model.graph.input[0].type.tensor_type.ClearField("shape")
    report = convert(
        model, {"x": rows()}, max_shapes={"x": (40, 32)}, backends=["tensorrt-rtx"]
    ).report
    assert report.passed and "--maxShapes=x:40x32" in report.commands["trtexec"]
    with pytest.raises(InputError, match="no single rank"):
        convert(model, {"x": rows()}, max_shapes={"x": (4, 4, 32)})


@pytest.mark.needs("tensorrt_rtx")
def test_values_are_taken_only_for_an_input_that_is_a_shape(convert):
    data, options = {"k": np.array([5])}, {"max_shapes": {"k": (7,)}, "backends": ["tensorrt-rtx"]}
    fill = model_of("(int64[1] k) => (float[M] y) { y = ConstantOfShape(k) }")
    report = convert(fill, data, **options).report
    assert "'k' is a shape, and may contain only 5 to 7" in report.stages[-1].checks[1].detail
    assert any("lets 'k' reach 7, but the data stops at 5" in text for text in report.warnings)
    with pytest.raises(InputError, match="gives 'k' 7, but it is fixed at 1"):
        convert(model_of("(int64[1] k) => (float[1,32] y) { y = Gather(W, k) }"), data, **options)


def test_the_largest_shape_is_checked_against_a_table_of_positions(convert):
    text, table = positions("[lookup] p = Gather(T, positions)"), weights(shape=(512, 32))
    assert warnings_at(convert, text, 512, T=table) == []
    (warning,) = warnings_at(convert, text, 513, T=table)
    assert "'lookup' can need 513 entries of a table that has 512" in warning


def test_positions_that_fall_into_buckets_fit_their_table_at_any_length(convert):
    text = positions(
        "near = Less(positions, eight) far = Min(positions, last) bucket = Where(near, positions, far) [lookup] p = Gather(T, bucket)"
    )
    limits = {"eight": np.int64(8), "last": np.int64(15)}
    assert warnings_at(convert, text, 64, T=weights(shape=(16, 32)), **limits) == []
    (warning,) = warnings_at(convert, text, 64, T=weights(shape=(15, 32)), **limits)
    assert "'lookup' can need 16 entries" in warning


def test_the_largest_shape_is_checked_against_the_types(convert):
    text = positions("[narrow] n = Cast<to=3>(positions) f = Cast<to=1>(n) p = Unsqueeze(f, last)")
    assert warnings_at(convert, text, 128, last=np.array([1])) == []
    (warning,) = warnings_at(convert, text, 129, last=np.array([1]))
    assert "'narrow' can meet 128, more than int8 can represent" in warning


def test_random_inputs_take_the_given_shape(convert):
    model = model_of(
        "(float[B,S] x, float[B,S] m) => (float[B,32] y) { a = Add(x, m) y = MatMul(a, L) }",
        L=weights(shape=(7, 32)),
    )
    assert convert(model, None, random_inputs=True, shape={"x": (2, 7)}).report.passed


def test_the_commands_carry_the_profile_and_keep_names_as_text(convert):
    model = model_of(LINEAR)
    model.graph.input[0].name = model.graph.node[0].input[0] = name = "in:0 $(x)"
    run = convert(model, {name: rows()}, max_shapes={name: (8, 32)})
    trtexec, polygraphy = (
        shlex.split(run.report.commands[tool]) for tool in ("trtexec", "polygraphy")
    )
    assert f"--onnx={run.result.model_path}" in trtexec and "--stronglyTyped" in trtexec
    assert f"--minShapes='{name}':1x32" in trtexec and f"--maxShapes='{name}':8x32" in trtexec
    assert polygraphy[polygraphy.index("--trt-max-shapes") + 1] == f"{name}:[8,32]"


def test_check_gives_the_commands_and_the_warnings_too(convert, tmp_path):
    converted = convert(model_of(LINEAR), {"x": rows()}).result.model_path
    report = check(
        tmp_path / "input0.onnx",
        converted,
        {"x": rows()},
        shape={"x": (2, 32)},
        backends=["simulate"],
    )
    assert (
        f"--onnx={converted}" in report.commands["trtexec"]
        and "--optShapes=x:2x32" in report.commands["trtexec"]
    )
    assert any("pins 'N=2'" in text for text in report.warnings)


def test_a_placeholder_is_no_name_that_axes_share():
    model = model_of("(float[A,B,32] x) => (float[C,D,32] y) { y = MatMul(x, W) }")
    for dimension in model.graph.input[0].type.tensor_type.shape.dim[:2]:
        dimension.dim_param = "?"
    options = Options(shape={"x": (8, 5, 32)})
    profile = resolve_profile(import_model(model).inputs, options, profile_of([]))
    assert profile.shapes["x"].max == (8, 5, 32)


def test_the_commands_give_the_values_of_shape_inputs_alone(convert):
    text = """(float[2,32] x, int64[2] s, int64[2] k) => (float[A,B] y) {
        h = MatMul(x, W) g = Gather(h, k) t = Abs(s) y = Reshape(g, t) }"""
    feed = {"x": rows(shape=(2, 32)), "s": np.array([8, 8]), "k": np.array([1, 0])}
    assert "--optShapes=s:8x8 " in convert(model_of(text), feed).report.commands["trtexec"]


def test_the_polygraphy_lines_pass_the_result_and_fail_a_wrong_one(convert, tmp_path):
    """ONNX Runtime stands in for TensorRT here, so this checks the flags and their tolerance."""
    run = convert(model_of(LINEAR, V=weights(scale=1e-3)), {"x": rows()})
    record, compare = map(shlex.split, run.report.commands["polygraphy"].split(" && "))
    onnx.save(model_of(LINEAR, V=weights(scale=0)), wrong := tmp_path / "wrong.onnx")

    def status(*arguments):
        command = [sys.executable, Path(sys.executable).with_name("polygraphy"), *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True).returncode

    flags = ["--onnxrt", *compare[compare.index("--load-inputs") :]]
    assert status(*record[1:]) == 0
    assert [status("run", model, *flags) for model in (run.result.model_path, wrong)] == [0, 1]


def test_shapes_may_be_given_by_pattern_and_a_name_outranks_one():
    inputs = [gs.Variable(n, np.float32, [None, 4]) for n in ("k.0", "k.1", "k.10", "v.0", "kk")]
    shapes = {"k.1": (3, 4), "k.*": (2, 4), r"v\.\d+": (5, 4)}
    spelled = with_shapes_spelled_out(inputs, Options(max_shapes=shapes)).max_shapes
    assert spelled == {"k.0": (2, 4), "k.1": (3, 4), "k.10": (2, 4), "v.0": (5, 4)}
    with pytest.raises(InputError, match=r"'q\*', which is not an input"):
        with_shapes_spelled_out(inputs, Options(shape={"q*": (1, 4)}))


def test_printed_shapes_share_a_pattern_only_where_all_that_it_matches_agree():
    one, two = (ShapeRange(*[(size,)] * 3) for size in (1, 2))
    spans = {f"k.{i}": one for i in range(3)} | {"v.0": one, "v.1": one, "v.2": two}
    assert list(abbreviated(spans, list(spans))) == ["k.*", "v.0", "v.1", "v.2"]
    assert "k.*" not in abbreviated(spans, [*spans, "k.scale"])


@pytest.mark.needs("tensorrt_rtx")
def test_a_shape_input_may_have_more_than_eight_elements(convert):
    text = "(float[1,1,1,4,32] x, int64[10] pads) => (float[A,B,C,D,E] y) { h = MatMul(x, W) y = Pad(h, pads) }"
    data = [{"x": rows(shape=(1, 1, 1, 4, 32)), "pads": np.arange(10) % 2}]
    report = convert(model_of(text), data, backends=["tensorrt-rtx"], verify="final").report
    assert report.passed and "'pads' is a shape" in report.stages[-1].checks[1].detail


@pytest.mark.needs("tensorrt_rtx")
def test_a_refused_range_that_castguard_inferred_is_only_a_warning(convert, monkeypatch):
    build = TensorRTBackend._build

    def refusing_ranges(self, graph, profiles, *rest):
        if profiles != [profiles[0].pinned()]:
            raise GraphError("the build failed: kMAX values violate shape constraints")
        return build(self, graph, profiles, *rest)

    monkeypatch.setattr(TensorRTBackend, "_build", refusing_ranges)
    data = [{"x": rows(shape=(size, 32))} for size in (2, 5)]
    options = {"backends": ["tensorrt-rtx"], "verify": "final", "probes": False, "batch_size": 5}
    report = convert(model_of(LINEAR), data, **options).report
    assert report.passed and any("castguard inferred" in text for text in report.warnings)
    assert "--maxShapes=x:2x32" in report.commands["trtexec"]
    assert not convert(model_of(LINEAR), data, max_shapes={"x": (5, 32)}, **options).report.passed


def profile_for(convert, text, feeds, constants=None, **options):
    report = convert(model_of(text, **constants or {}), feeds, stress="off", **options).report
    assert report.passed
    return {name: (row.min, row.opt, row.max) for name, row in report.profile.items()}


def clips(*lengths):
    return [{"x": rows(seed=n, shape=(1, length, 32))} for n, length in enumerate(lengths)]


SEQUENCE = "(float[1,S,32] x) => (float[1,T,32] y) {{ {} y = MatMul(h, W) }}"
WINDOWED = "t = Transpose<perm=[0,2,1]>(x) c = {} h = Transpose<perm=[0,2,1]>(c)"


@pytest.mark.parametrize(
    ("body", "constants", "least"),
    [
        ("h = Relu(x)", {}, 1),
        (WINDOWED.format("Conv<strides=[4]>(t, K)"), {"K": weights(shape=(32, 32, 11))}, 11),
        (WINDOWED.format("MaxPool<kernel_shape=[5],strides=[5]>(t)"), {}, 5),
        ("h = Slice(x, a, b, c)", {"a": np.array([3]), "b": np.array([99]), "c": np.array([1])}, 4),
        # It also runs on a single position, which is broadcast, but on no length in between.
        ("h = Add(x, P)", {"P": weights(shape=(1, 40, 32))}, 40),
    ],
    ids=["any", "conv", "pool", "slice", "table"],
)
def test_a_free_length_starts_at_the_least_that_runs(convert, body, constants, least):
    found = profile_for(convert, SEQUENCE.format(body), clips(40, 40), constants)
    assert found["x"] == ([1, least, 32], [1, 40, 32], [1, 40, 32])


@pytest.mark.parametrize("lengths", [(90, 20, 20, 10), (90, 20, 10), (90, 20)])
def test_opt_is_the_commonest_shape_and_not_a_warm_up(convert, lengths):
    found = profile_for(convert, SEQUENCE.format("h = Relu(x)"), clips(*lengths))
    assert found["x"] == ([1, 1, 32], [1, 20, 32], [1, 90, 32])


@pytest.mark.parametrize(
    ("calls", "usual", "most"),
    [
        ([(4, 64), (1, 20), (1, 20), (2, 9)], [1, 20], [4, 64]),
        ([(1, 64), (8, 20), (8, 20), (2, 9)], [8, 20], [8, 64]),
        ([(40, 5), (40, 5)], [1, 5], [32, 5]),
    ],
)
def test_the_batch_comes_from_all_the_calls(convert, calls, usual, most):
    text = "(float[N,S,32] x) => (float[N,S,32] y) { y = MatMul(x, W) }"
    feeds = [{"x": rows(seed, shape=(*call, 32))} for seed, call in enumerate(calls)]
    assert profile_for(convert, text, feeds)["x"] == ([1, 1, 32], [*usual, 32], [*most, 32])


def test_tied_axes_are_cut_together_and_others_as_far_as_each_goes(convert):
    text = """(float[1,S,32] x, float[1,L,32] m, float[1,F,32] z) => (float[1,T,32] y) {
        a = Add(x, m) b = Slice(a, three, end, one) h = Concat<axis=1>(b, z) y = MatMul(h, W) }"""
    constants = {"three": np.array([3]), "end": np.array([99]), "one": np.array([1])}
    feed = {name: rows(shape=(1, size, 32)) for name, size in {"x": 9, "m": 9, "z": 7}.items()}
    found = profile_for(convert, text, [feed], constants)
    assert [found[name][0][1] for name in "xmz"] == [4, 4, 1]


def test_a_given_least_length_stands(convert):
    given = {"min_shapes": {"x": (1, 6, 32)}}
    assert profile_for(convert, SEQUENCE.format("h = Relu(x)"), clips(9), **given)["x"][0][1] == 6


def refuse_lengths_below(least, monkeypatch, is_refused=lambda graph: True):
    attempt = TensorRTBackend._build

    def refusing_short_inputs(self, graph, profiles, *rest):
        if is_refused(graph) and profiles[0].shapes["x"].min[1] < least:
            raise GraphError("the build failed: kMIN values violate shape constraints")
        return attempt(self, graph, profiles, *rest)

    monkeypatch.setattr(TensorRTBackend, "_build", refusing_short_inputs)


@pytest.mark.needs("tensorrt_rtx")
@pytest.mark.parametrize("given", [{}, {"max_shapes": {"x": (1, 9, 32)}}])
def test_a_builder_that_refuses_the_least_length_gets_the_datas(convert, monkeypatch, given):
    refuse_lengths_below(5, monkeypatch)
    options = {"backends": ["tensorrt-rtx"], "verify": "final", "probes": False}
    found = profile_for(convert, SEQUENCE.format("h = Relu(x)"), clips(5, 9), **options, **given)
    assert found["x"] == ([1, 5, 32], [1, 5, 32], [1, 9, 32])


@pytest.mark.needs("tensorrt_rtx")
@pytest.mark.parametrize(("refused", "least"), [("fp32", 1), ("fp16", 5)])
def test_only_the_final_graphs_refusal_narrows_the_profile(convert, monkeypatch, refused, least):
    def is_refused(graph):
        return refused == ("fp16" if any(node.op == "Cast" for node in graph.nodes) else "fp32")

    refuse_lengths_below(5, monkeypatch, is_refused)
    # `prepare` removes the unused node, so that an FP32 graph is built too.
    text = SEQUENCE.format("h = Relu(x) unused = Neg(x)")
    found = profile_for(convert, text, clips(5, 9), backends=[], probes=False)
    assert found["x"] == ([1, least, 32], [1, 5, 32], [1, 9, 32])


@pytest.mark.needs("tensorrt_rtx")
def test_a_bundle_gets_the_datas_range_if_the_least_length_is_refused(tmp_path, monkeypatch):
    refuse_lengths_below(3, monkeypatch)
    model, calib = model_of(SEQUENCE.format("h = Relu(x)")), [clips(5, 9)]
    bundle = build(BuildRequest([model], tmp_path / "b", builder="tensorrt-rtx", calib=calib))
    span = bundle.manifest.engines[0].profile["x"]
    assert (span.min, span.max) == ([1, 5, 32], [1, 9, 32])
    assert "--minShapes=x:1x5x32" in bundle.report.engines[0].commands["trtexec"]


FIXED = "(float[1,4,32] x) => (float[1,4,32] y) {{ a = MatMul(x, W) {} }}"


@pytest.mark.parametrize("shape", [(3, 4, 32), (1, 9, 32)])
def test_a_shape_overrides_a_fixed_size(convert, shape):
    model = model_of(FIXED.format("b = Reshape(a, s) y = Relu(b)"), s=np.array([0, -1, 32]))
    run = convert(model, {"x": rows(shape=shape)}, shape={"x": shape})
    assert run.report.passed
    for port in (*run.model.graph.input, *run.model.graph.output):
        assert tuple(size.dim_value for size in port.type.tensor_type.shape.dim) == shape
    options = {"shape": {"x": shape}, "backends": ["simulate"]}
    assert check(model, run.model, {"x": rows(shape=shape)}, **options).passed


@pytest.mark.parametrize(
    ("body", "target", "shape", "message"),
    [
        ("[view] y = Reshape(a, s)", [1, 4, 32], (3, 4, 32), "'view' cannot run"),
        # This would run, with the rows of the batch joined into one sequence.
        ("[view] y = Reshape(a, s)", [1, -1, 32], (3, 4, 32), "'view' reshapes to the old size"),
        ("[view] y = Reshape(a, s)", [-1, 4, 32], (1, 8, 32), "'view' reshapes to the old size"),
        ("y = Reshape(a, s)", [0, 0, 0], (1, 4, 16), "cannot change the fixed size of 'x'.*MatMul"),
    ],
)
def test_a_fixed_size_that_a_node_needs_is_not_overridden(convert, body, target, shape, message):
    model = model_of(FIXED.format(body), s=np.array(target))
    with pytest.raises(InputError, match=message):
        convert(model, {"x": rows(shape=shape)}, shape={"x": shape})


@pytest.mark.needs("tensorrt_rtx")
@pytest.mark.parametrize("tf32", [False, True])
def test_polygraphy_builds_in_tensorrt_rtx_with_tf32_only_if_asked(convert, tmp_path, tf32):
    options = {"backends": ["tensorrt-rtx"], "verify": "final", "probes": False, "tf32": tf32}
    line = convert(model_of(LINEAR), {"x": rows()}, **options).report.commands["polygraphy"]
    printed = subprocess.run(line, shell=True, cwd=tmp_path, capture_output=True, text=True).stdout
    (flags,) = (row for row in printed.splitlines() if "Flags " in row)
    assert ("TF32" in flags) == tf32 and "Finished engine building" in printed
