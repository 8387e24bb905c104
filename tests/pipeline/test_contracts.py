"""What a pass declares, and what happens when it or its order breaks that."""

import dataclasses
import inspect
import logging
from dataclasses import dataclass
from importlib import metadata

import numpy as np
import onnx
import pytest

import castguard
from castguard import Hook, InputError, Pass, PassManager, Section
from castguard.base.options import DEFAULT_PASSES, Options
from castguard.report.short_form import render_markdown
from graphs import FP16, LINEAR, heavy_types, model_of, ops_of, rows, weights

X = {"x": rows()}
SQUARE = "(float[32,32] x) => (float[32,32] y) { h = MatMul(x, W) y = Transpose<perm=[0,1]>(h) }"


def a_pass(run, **declared):
    return type(
        "Mine", (Pass,), {"name": "mine", "run": lambda _, *given: run(*given)} | declared
    )()


def negate(graph, context=None):
    next(node for node in graph.nodes if node.op == "Relu").op = "Neg"


@pytest.mark.parametrize("verify", ["each", "final"])
def test_a_pass_that_edits_though_it_only_reads_fails(convert, verify):
    passes = [*DEFAULT_PASSES, a_pass(negate, only_reads=True)]
    result = convert(model_of(LINEAR), X, passes=passes, verify=verify).result
    assert result.model_path is None and "only_reads" in result.report.verdict


def test_an_attribute_that_is_edited_in_place_is_a_change(convert):
    def reverse(graph, context):
        next(node for node in graph.nodes if node.op == "Transpose").attrs["perm"].reverse()

    passes = [*DEFAULT_PASSES, a_pass(reverse)]
    report = convert(model_of(SQUARE), {"x": rows(shape=(32, 32))}, passes=passes).report
    assert not report.passed and "since the pass 'mine'" in report.verdict


def test_the_verdict_is_of_the_graph_that_a_hook_left(convert):
    class Meddler(Hook):
        def changed(self, stage, graph):
            negate(graph)

    report = convert(model_of(LINEAR), X, passes=PassManager(hooks=[Meddler()])).report
    assert not report.passed and report.error > 1


def test_a_plan_that_the_graph_has_outgrown_is_made_again(convert):
    def rename(graph, context):
        for node in graph.nodes:
            node.name = f"encoder/{node.name}"

    run = convert(model_of(LINEAR), X, passes=["plan", a_pass(rename), "autocast"])
    assert heavy_types(run.model) == {FP16} and "encoder/first" in run.report.plan.nodes
    assert run.report.warnings == ["The graph changed after the pass 'plan', so it ran again."]


def test_scales_reach_the_plan_in_any_order_of_passes(convert):
    model = model_of(LINEAR, W=weights(scale=1e5), V=weights(2, 1e-5))
    report = convert(model, X, passes="prepare,plan,rescale,autocast").report
    assert report.plan.scales and report.low_precision_share == 1


def test_a_built_in_pass_reads_the_options_of_the_run_as_an_instance_too(convert):
    found = metadata.entry_points(group="castguard.passes")
    passes = [found[name].load()() for name in DEFAULT_PASSES]
    model = model_of(
        "(float[N,32] x) => (float[N] y) { h = MatMul(x, S) s = Reshape(h, to) y = Det(s) }",
        S=weights(shape=(32, 1)),
        to=np.array([0, 1, 1]),
    )
    report = convert(model, X, passes=passes, target="onnxruntime", opset=20).report
    assert not any("TensorRT has no" in warning for warning in report.warnings)
    assert (report.output.opset, report.conversion.converter) == (20, "builtin")


def test_validation_data_never_changes_the_model(convert):
    model = model_of(
        "(int64[N] ids) => (float[N,32] y) { n = Cast<to=6>(ids) b = Mod(n, size) e = Gather(W, b) y = MatMul(e, V) }",
        size=np.int32(29),
    )
    small, wrapping = {"ids": np.arange(6)}, {"ids": 2**33 + 977 * np.arange(6)}
    checked = convert(model, small, validation=wrapping).result
    assert not checked.passed and "wraps on the data" in checked.report.verdict
    assert onnx.load(checked.folder / "rejected.onnx") == convert(model, small).model


@dataclass
class Count:
    nodes: int


def count_nodes(graph, context):
    context.give(Count(len(graph.nodes)))


def test_passes_hand_on_results_and_add_sections(convert):
    def tell(graph, context):
        yield Section(
            "Census", "<b>3</b> nodes", ["Kind", "Nodes"], [["all", context.get(Count).nodes]]
        )

    giver, teller = a_pass(count_nodes, provides=(Count,)), a_pass(tell, requires=(Count,))
    result = convert(model_of(LINEAR), X, passes=[giver, *DEFAULT_PASSES, teller]).result
    report = castguard.load_report(result.folder / "report.json")
    assert report.stages[-1].sections[0].rows == [["all", "3"]]
    assert "&lt;b&gt;3&lt;/b&gt; nodes" in (result.folder / "report.html").read_text()
    assert "Census" in render_markdown(report)
    with pytest.raises(InputError, match="needs 'Count'"):
        convert(model_of(LINEAR), X, passes=[teller])
    assert "`provides`" in convert(model_of(LINEAR), X, passes=[a_pass(count_nodes)]).report.verdict


@pytest.mark.parametrize(("preserves", "computed"), [((), [3, 5]), ((Count,), [3])])
def test_an_analysis_lasts_until_the_graph_changes(convert, preserves, computed):
    seen = []

    def ask(graph, context):
        context.analysis(Count, lambda: seen.append(len(graph.nodes)) or Count(0))

    autocast = metadata.entry_points(group="castguard.passes")["autocast"].load()
    lower = type("Lower", (autocast,), {"preserves": preserves})()
    convert(model_of(LINEAR), X, passes=[a_pass(ask), "plan", a_pass(ask), lower, a_pass(ask)])
    assert seen == computed


def test_results_roll_back_with_the_graph(convert):
    class Veto(Hook):
        def changed(self, stage, graph):
            raise castguard.CastguardError("no")

    report = convert(model_of(LINEAR), X, passes=PassManager(hooks=[Veto()])).report
    assert report.verdict == "The pass 'autocast' failed: no"
    assert report.conversion is None and report.plan is not None and report.low_precision_share == 0


def test_a_dla_with_fallback_gets_the_repairs_of_tensorrt(convert):
    model = model_of(
        "(float[4,32] x) => (float[4,32] y) { h = MatMul(x, W) a = Add(h, x) y = Clip(a, low, high) }",
        low=np.float32(0),
        high=np.float32(6),
    )
    assert "Min" in ops_of(convert(model, {"x": rows(shape=(4, 32))}, target="dla-orin").model)


def test_decisions_can_be_traced(convert, caplog):
    with caplog.at_level(logging.DEBUG, "castguard"):
        convert(model_of(LINEAR), X, data_max=0.1)
    assert "first gets FP32, above --data-max" in caplog.text and "trial 1 on" in caplog.text


def test_the_keywords_are_in_the_signature():
    parameters = inspect.signature(castguard.run).parameters
    assert {field.name for field in dataclasses.fields(Options)} < parameters.keys()
    assert (parameters["headroom"].annotation, parameters["headroom"].default) == (float, 4)


def test_a_requirement_that_is_no_type_is_refused(convert):
    class Needy(castguard.Pass):
        name, requires = "needy", ("prepare",)

        def run(self, graph, context):
            pass

    with pytest.raises(castguard.InputError, match="requires 'prepare', which is no type"):
        convert(model_of(LINEAR), rows(), passes=["prepare", Needy()])
