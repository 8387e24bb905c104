"""Runs for the DLA targets. Placement is a prediction here, as it is for a user without a DLA."""

import pickle
import re
from types import SimpleNamespace

import numpy as np
import pytest

import castguard
from castguard.base.formats.report import KernelRow
from castguard.base.options import DEFAULT_PASSES, Options
from castguard.report.short_form import render_markdown
from castguard.report.target_view import add_dla
from castguard.report.view import Facts, Form, View
from castguard.targets.base import target_for
from castguard.targets.dla.building import DlaSettings
from castguard.targets.dla.placement import engine_differences
from graphs import FP16, error, graph_of, model_of, node_types, ops_of, rows, run_ort, run_truly

IMAGES = rows(shape=(4, 4, 8, 8))
K = rows(2, 0.5, (4, 4, 1, 1))


def network(body, opset=17, outputs="float[N,4,?,?] y", **constants):
    return model_of(f"(float[N,4,H,W] x) => ({outputs}) {{ {body} }}", opset, K=K, **constants)


def around(middle, **constants):
    return network(f"[first] a = Conv(x, K) {middle} [last] y = Conv(b, K)", **constants)


PLAIN = around("[act] b = Relu(a)")


def devices(run):
    return {row.node: row.device for row in run.report.dla.nodes if row.op != "Cast"}


def dims(info):
    return [dim.dim_value for dim in info.type.tensor_type.shape.dim]


def summary(run):
    add_dla(view := View("run", "", True, ""), run.report.dla)
    blocks = view.sections_in(Form.TERMINAL)[0].blocks
    facts = (block for block in blocks if isinstance(block, Facts))
    return "\n".join(f"{label} {text}" for block in facts for label, text in block.items)


def test_orin_gets_static_fp16_at_opset_20(convert, converter):
    run = convert(PLAIN, IMAGES, target="dla-orin", converter=converter)
    model, dla = run.model, run.report.dla
    assert dims(model.graph.input[0]) == dims(model.graph.output[0]) == [1, 4, 8, 8]
    assert model.opset_import[0].version == 20
    assert ops_of(model) == ["Cast", "Conv", "Relu", "Conv", "Cast"]
    assert devices(run) == dict.fromkeys(("first", "act", "last"), "DLA")
    assert (dla.totals.loadables, dla.totals.transitions, dla.totals.dla_share) == (1, 2, 1)
    assert dla.trtexec_flags == ["--useDLACore=0", "--allowGPUFallback", "--adjustForDLA"]
    assert "only a prediction" in summary(run)
    feed = {"x": IMAGES[:1]}
    assert error(run_ort(PLAIN, feed)[0], run_truly(model, feed)[0]) < 1e-2


def test_shape_cuts_the_data_to_its_batch(convert):
    run = convert(PLAIN, IMAGES, target="dla-orin", shape={"x": (2, 4, 8, 8)})
    assert dims(run.model.graph.output[0]) == [2, 4, 8, 8] and run.report.data.samples == 2


def test_shape_is_enough_without_data(convert):
    run = convert(PLAIN, None, random_inputs=True, target="dla-woa", shape={"x": (1, 4, 5, 7)})
    assert dims(run.model.graph.output[0]) == [1, 4, 5, 7]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"precision": "bf16"}, "not BF16"),
        ({"io_type": {"x": "bf16"}}, "not BF16"),
        ({"quantize": "fp8"}, "not FP8.*Use --quantize int8"),
        ({"target": "dla-woa", "quantize": "int8"}, "storage format.*Leave --quantize out"),
        ({"target": "dla-woa", "gpu_fallback": True}, "no GPU fallback"),
        ({"target": "dla-woa", "overflow": "flag"}, "needs GPU fallback"),
        ({"target": "dla-woa", "shape": {"x": (2, 4, 8, 8)}}, "at most 1"),
        ({"target": "dla-woa", "batch_size": 2}, "at most 1"),
        ({"target": "tensorrt", "dla_core": 1}, "do not apply"),
        ({"shape": {"z": (1, 4, 8, 8)}}, "not an input"),
        ({"shape": {"x": (1, 3, 8, 8)}}, "cannot change the fixed size"),
        ({"max_shapes": {"x": (8, 4, 8, 8)}}, "one shape"),
    ],
)
def test_what_a_target_cannot_do_is_refused(convert, options, words):
    with pytest.raises(castguard.InputError, match=words):
        convert(PLAIN, IMAGES, **{"target": "dla-orin"} | options)


def test_data_of_two_shapes_is_refused(convert):
    feeds = [{"x": IMAGES[:1]}, {"x": IMAGES[:1, :, :4]}]
    with pytest.raises(castguard.InputError, match="static shapes"):
        convert(PLAIN, feeds, target="dla-orin")


def test_shape_arithmetic_and_its_branches_are_folded(convert):
    model = around(
        """s = Shape(a) n = Gather(s, zero) single = Equal(n, one)
        r = If(single) <then_branch = t () => (float[?,?,?,?] u) { [turn] u = Reshape(a, s) },
                        else_branch = e () => (float[?,?,?,?] v) { v = Neg(a) }>
        b = Dropout(r)""",
        zero=np.int64(0),
        one=np.int64(1),
    )
    run = convert(model, [{"x": IMAGES[:1]}], target="dla-woa")
    assert ops_of(run.model) == ["Cast", "Conv", "Reshape", "Conv", "Cast"]


def test_folded_work_counts_in_no_share(convert):
    run = convert(network("k = Conv(K, K) y = Conv(x, k)"), IMAGES, target="dla-orin")
    assert ops_of(run.model).count("Conv") == 1 and run.report.low_precision_share == 1


def test_a_shape_that_depends_on_values_is_not_folded(convert):
    model = network(
        "[conv] a = Conv(x, K) r = Relu(a) [find] i = NonZero(r) y = Shape(i)", outputs="int64[2] y"
    )
    run = convert(model, IMAGES, target="dla-orin")
    assert "Shape" in ops_of(run.model) and devices(run)["find"] == "GPU"


def test_a_node_that_falls_back_is_named_with_its_limit(convert):
    run = convert(around("[odd] b = Erf(a)"), IMAGES, target="dla-orin")
    dla = run.report.dla
    assert [(s.first, s.flops_share) for s in dla.subgraphs] == [("first", 0.5), ("last", 0.5)]
    assert ("a", "DLA", "GPU", 512) in [tuple(t.model_dump().values()) for t in dla.transitions]
    assert "no Exp, Log, Sqrt or Erf ('odd')" in summary(run)


def test_no_path_leaves_a_loadable_and_comes_back(convert):
    run = convert(around("e = Erf(a) [join] b = Add(a, e)"), IMAGES, target="dla-orin")
    assert [(s.first, s.last) for s in run.report.dla.subgraphs] == [
        ("first", "first"),
        ("join", "last"),
    ]


def test_too_many_loadables_get_a_warning(convert):
    for count, warns in ((16, False), (17, True)):
        steps = [f"c{n} = Conv(t{n}, K) t{n + 1} = Erf(c{n})" for n in range(count)]
        model = network(f"t0 = Erf(x) {' '.join(steps)} y = Erf(t{count})")
        report = convert(model, IMAGES, target="dla-orin", max_error=0.5).report
        assert report.dla.totals.loadables == count
        assert any("holds 16" in warning for warning in report.warnings) == warns


def test_the_policy_gives_up_a_memory_bound_node_to_save_transitions(convert):
    run = convert(around("e = Erf(a) [lone] r = Relu(e) b = Erf(r)"), IMAGES, target="dla-orin")
    dla = run.report.dla
    assert run.kept["lone"] == "saves DLA transitions" and "lone" in dla.policy_changes
    assert (dla.totals.loadables, dla.without_policy.loadables) == (2, 3)
    assert dla.totals.transitions == dla.without_policy.transitions - 2
    assert re.search(r"Without the DLA policy(.|\n)*Loadables\W+2\W+3", render_markdown(run.report))


def test_the_policy_pays_a_cast_to_keep_a_node_on_the_dla(convert):
    model = around("[p] p = Erf(a) [q] q = Exp(a) [sum] b = Add(p, q)")
    options = {"exclude": ["p", "q"], "stress": "off"}
    assert convert(model, IMAGES, **options).kept["sum"] == "saves Casts"
    run = convert(model, IMAGES, target="dla-orin", **options)
    assert (
        devices(run)["sum"] == "DLA" and "stay on the DLA" in run.report.dla.policy_changes["sum"]
    )


def test_without_fallback_an_unsupported_node_fails_the_run_by_name(convert):
    run = convert(around("[mean] b = ReduceMean<axes=[3]>(a)"), IMAGES, target="dla-woa")
    assert not run.result.passed and run.result.model_path is None
    assert "'mean'" in run.report.verdict and devices(run)["mean"] == "GPU"


def test_without_fallback_an_fp32_node_fails_the_run_by_name(convert):
    run = convert(PLAIN, IMAGES, target="dla-woa", exclude="act")
    assert not run.result.passed
    assert "'act'" in run.report.verdict and "excluded" in run.report.verdict


def test_without_fallback_only_the_budget_itself_raises_a_node(convert):
    needed = convert(PLAIN, IMAGES, target="dla-woa").report.error
    assert convert(PLAIN, IMAGES, target="dla-woa", max_error=needed * 1.05).result.passed
    missed = convert(PLAIN, IMAGES, target="dla-woa", max_error=needed / 2)
    assert not missed.result.passed and "needed for the budget" in missed.report.verdict


def test_without_fallback_an_unconfirmed_node_gets_a_warning(convert):
    run = convert(around("[odd] b = Erf(a)"), IMAGES, target="dla-woa")
    assert run.result.passed and any("'odd'" in warning for warning in run.report.warnings)


def test_orin_without_fallback_needs_fp16_inputs_and_outputs(convert):
    options = {"target": "dla-orin", "gpu_fallback": False}
    assert "--low-precision-io" in convert(PLAIN, IMAGES, **options).report.verdict
    run = convert(PLAIN, IMAGES, low_precision_io=True, **options)
    assert ops_of(run.model) == ["Conv", "Relu", "Conv"]


@pytest.mark.parametrize(
    "body",
    [
        "a = Conv(x, L) b = Relu(a) y = Conv(b, S)",
        "a = Mul(x, large) b = Relu(a) c = Mul(b, small) y = Conv(c, K)",
    ],
)
def test_rescaling_keeps_an_overflowing_model_on_the_dla(convert, body):
    model = network(body, L=K * 1e5, S=K * 1e-3, large=np.float32(5e4), small=np.float32(1e-3))
    run = convert(model, IMAGES, target="dla-woa")
    assert run.report.plan.scales and not run.kept
    feed = {"x": IMAGES[:1]}
    assert error(run_ort(model, feed)[0], run_truly(run.model, feed)[0]) < 1e-2


def test_a_guard_is_listed_on_the_gpu_or_left_out_with_a_warning(convert):
    unscaled = [name for name in DEFAULT_PASSES if name != "rescale"]
    orin = convert(PLAIN, IMAGES * 1000, target="dla-orin", overflow="saturate", passes=unscaled)
    (clip,) = [row for row in orin.report.dla.nodes if row.op == "Clip"]
    assert clip.device == "GPU" and "guards" in clip.evidence
    assert set(devices(orin).values()) == {"DLA", "GPU"} and orin.report.dla.totals.dla_nodes == 3
    woa = convert(PLAIN, IMAGES * 1000, target="dla-woa", passes=unscaled)
    assert "Clip" not in ops_of(woa.model)
    assert any("No Clip guards" in warning for warning in woa.report.warnings)


def test_an_arriving_pair_takes_fp16_scales_on_a_dla(convert):
    model = network(
        "q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) [conv] y = Conv(d, K)",
        s=np.float32(0.03),
        z=np.int8(0),
    )
    run = convert(model, IMAGES, target="dla-woa", max_error=0.05)
    assert node_types(run.model)["conv"] == FP16 and devices(run) == {"conv": "DLA"}


@pytest.mark.parametrize(
    ("zero", "needed"), [(np.int8(0), False), (np.int8(3), True), (np.uint8(0), True)]
)
def test_the_uint8_flag_is_set_exactly_when_needed(zero, needed):
    text = (
        "(float[4] x) => (float[4] y) { q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z) }"
    )
    graph = graph_of(text, s=np.float32(1), z=zero)
    target = target_for(Options(target="dla-woa", dla_core=1))
    settings = pickle.loads(pickle.dumps(target.dla_settings(graph)))
    flags = ["--useDLACore=1", "--adjustForDLA", "--reportCapabilityDLA"]
    assert settings.trtexec_flags() == flags + ["--uint8AsymmetricQuantizationDLA"] * needed
    assert ("ENABLE_UINT8_AND_ASYMMETRIC_QUANTIZATION_DLA" in settings.parser_flags()) == needed


@pytest.mark.parametrize(
    ("target", "version", "is_rtx", "cores", "words"),
    [
        ("dla-orin", "11.4.1.7", False, 2, None),
        ("dla-woa", "11.4.0", False, 2, None),
        ("dla-woa", "11.3.0", False, 2, "TensorRT 11.4"),
        ("dla-orin", "10.7.0", False, 2, "JetPack 7.2.2"),
        ("dla-orin", "11.4.0", False, 2, "no strongly typed DLA"),
        ("dla-orin", "11.5.0.post1", False, 2, "no strongly typed DLA"),
        ("dla-orin", "11.4.1", False, 0, "no DLA core"),
        ("dla-orin", "11.4.1", False, 1, "last core"),
        ("dla-orin", "1.7.1", True, 0, "TensorRT-RTX"),
    ],
)
def test_a_builder_without_the_dla_is_refused(target, version, is_rtx, cores, words):
    refusal = target_for(Options(target=target, dla_core=1)).builder_refusal(version, is_rtx, cores)
    assert refusal is None if words is None else words in refusal


@pytest.mark.parametrize("fallback", [True, False])
def test_configure_sets_the_device_core_and_fallback(fallback):
    """With a stand-in for TensorRT, this checks only what castguard asks for."""
    flags = []
    config = SimpleNamespace(set_flag=flags.append)
    trt = SimpleNamespace(
        DeviceType=SimpleNamespace(DLA="DLA"),
        BuilderFlag=SimpleNamespace(GPU_FALLBACK="fallback", DIRECT_IO="direct"),
    )
    DlaSettings("dla-orin", 1, fallback, False).configure(config, trt)
    assert (config.default_device_type, config.DLA_core, flags) == (
        "DLA",
        1,
        ["fallback" if fallback else "direct"],
    )


def test_the_prediction_is_compared_with_an_engines_layers(convert):
    def layers(*each):
        return [
            KernelRow(node="k", nodes=n.split(), op=op, provider=where, type="fp16")
            for n, op, where in each
        ]

    dla = convert(PLAIN, IMAGES, target="dla-orin").report.dla
    agreeing = layers(
        ("first last", "DLA", "DLA"),
        ("act", "Reformat", "GPU"),
        ("act_2", "PointWise", "GPU"),
    )
    assert engine_differences(dla, agreeing) == []
    parted = layers(
        ("first", "DLA", "DLA"),
        ("act", "PointWise", "GPU"),
        ("last", "DLA", "DLA"),
    )
    assert engine_differences(dla, parted) == [
        "'act' is on the GPU; predicted: DLA.",
        "The engine has 2 loadables; predicted: 1.",
    ]


def test_an_output_declared_with_the_batch_of_the_export_gets_the_static_one(convert):
    model = model_of("(float[N,32] x) => (float[2,32] y) { h = MatMul(x, W) y = Relu(h) }")
    (output,) = convert(model, rows(), target="dla-orin").model.graph.output
    assert [size.dim_value for size in output.type.tensor_type.shape.dim] == [1, 32]
