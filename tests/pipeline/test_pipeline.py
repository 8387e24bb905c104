"""The pass manager, with users' own passes."""

import re
import runpy
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnx_graphsurgeon as gs
import pytest

import castguard
from castguard import Finding, Hook, InputError, Pass, PassManager
from castguard.base.options import DEFAULT_PASSES
from graphs import FP16, LINEAR, heavy_types, model_of, ops_of, rows, weights

X = {"x": rows()}
NEEDS_SCALING = model_of(LINEAR, W=weights(scale=1e5), V=weights(2, 1e-5))


@dataclass(frozen=True)
class Edit(Pass):
    name = "edit"
    change: object

    def run(self, graph, context):
        self.change(graph)
        return [Finding("edited", severity="warning")]


def with_edit(change):
    return ["prepare", Edit(change), *DEFAULT_PASSES[1:]]


def test_each_change_is_checked_recorded_and_kept(convert):
    run = convert(NEEDS_SCALING, X, keep_passes=True)
    assert [stage.name for stage in run.report.stages] == [
        n for n in DEFAULT_PASSES if n != "unfuse"
    ][:7]
    checked = {stage.name: stage for stage in run.report.stages if stage.checks}
    assert list(checked) == ["rescale", "autocast"]
    assert checked["rescale"].checks[0].error < 1e-6 < checked["autocast"].checks[0].error
    assert checked["autocast"].changes.added == 2
    assert onnx.load(run.result.folder / "passes/07-autocast.onnx") == run.model
    assert "passes/05-rescale.onnx" in run.report.files


def test_verify_final_checks_only_the_last(convert):
    stages = convert(NEEDS_SCALING, X, verify="final").report.stages
    assert [stage.name for stage in stages if stage.checks] == ["autocast"]


def test_a_model_that_no_pass_changes_is_still_checked(convert):
    overflowing = model_of("(float[2] x) => (float[2] y) { h = Cast<to=10>(x) y = Cast<to=1>(h) }")
    assert not convert(overflowing, np.float32([1, 1e6]), passes="scan-casts").result.passed


def crash(graph):
    raise KeyError("oops")


def unknown_op(graph):
    graph.nodes[1].op = "Relux"


def dangle(graph):
    graph.nodes[1].inputs[0] = gs.Variable("nowhere", np.float32)


def mistype(graph):
    graph.nodes[0].inputs[1].values = graph.nodes[0].inputs[1].values.astype(np.float16)


def rename(graph):
    graph.outputs[0].name = "z"


def cycle(graph):
    graph.nodes[0].inputs[0] = graph.nodes[1].outputs[0]


@pytest.mark.parametrize("verify", ["each", "final"])
@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (crash, "KeyError: 'oops'"),
        (unknown_op, "Relux"),
        (dangle, "nowhere"),
        (mistype, "float16"),
        (rename, "'y', 'z'"),
        (cycle, "cycle"),
    ],
)
def test_a_pass_that_breaks_the_graph_is_named(convert, change, expected, verify):
    report = convert(model_of(LINEAR), X, passes=with_edit(change), verify=verify).report
    assert (
        not report.passed
        and report.verdict.startswith("The pass 'edit' failed")
        and expected in report.verdict
    )
    assert report.files == ["report.html", "report.json"]


def test_a_pass_that_changes_the_results_is_named_and_cannot_touch_the_reference(convert):
    def double(graph):
        graph.nodes[0].inputs[1].values *= 2

    report = convert(model_of(LINEAR), X, passes=with_edit(double)).report
    assert not report.passed and "the pass 'edit'" in report.verdict
    assert report.stages[1].checks[0].error == pytest.approx(1)


def test_reading_a_weight_is_no_change(convert):
    report = convert(
        model_of(LINEAR), X, passes=with_edit(lambda g: g.nodes[0].inputs[1].values)
    ).report
    assert not report.stages[1].changed and report.warnings == ["edited"]


def test_new_tensors_from_a_users_pass_are_measured_and_lowered(convert):
    def add_identity(graph):
        copy = gs.Variable("copy", np.float32)
        graph.nodes.append(gs.Node("Identity", inputs=[graph.nodes[2].inputs[0]], outputs=[copy]))
        graph.nodes[2].inputs[0] = copy
        graph.cleanup().toposort()

    run = convert(model_of(LINEAR), X, passes=with_edit(add_identity))
    assert "Identity" in ops_of(run.model) and run.kept == {} and heavy_types(run.model) == {FP16}


def test_hooks_see_each_step(convert):
    events = []

    class Spy(Hook):
        def before(self, stage):
            events.append(f"before {stage.name}")

        def changed(self, stage, graph):
            events.append(f"changed {len(graph.nodes)}")

        def after(self, stage):
            events.append("after")

        def failed(self, stage, error):
            events.append(type(error).__name__)

    convert(model_of(LINEAR), X, passes=PassManager(["plan", "autocast", Edit(crash)], [Spy()]))
    assert events == [
        "before plan",
        "after",
        "before autocast",
        "changed 5",
        "after",
        "before edit",
        "KeyError",
    ]


@pytest.mark.parametrize(
    ("passes", "expected"),
    [("prepare,rangs", "Did you mean 'ranges'"), ("autocast,plan", "needs 'plan'")],
)
def test_a_wrong_pipeline_is_refused(convert, passes, expected):
    with pytest.raises(InputError, match=expected):
        convert(model_of(LINEAR), X, passes=passes)


def test_a_pass_is_found_by_entry_point_and_gets_its_options(cli, workspace, monkeypatch):
    (workspace / "plugin.py").write_text(
        "import dataclasses, castguard\n"
        "@dataclasses.dataclass(frozen=True)\n"
        "class Greet(castguard.Pass):\n"
        "    name = 'greet'\n"
        "    headroom: float = 0\n"
        "    def run(self, graph, context):\n"
        "        yield castguard.Finding(f'headroom {self.headroom}', severity='warning')\n"
    )
    (info := workspace / "plugin-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: plugin\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[castguard.passes]\ngreet = plugin:Greet\n")
    monkeypatch.syspath_prepend(workspace)
    status, out, _ = cli("--passes", "greet,plan,autocast", "--headroom", "8", "-v")
    assert status == 0 and "headroom 8.0" in out


def test_the_examples_in_the_library_guide_run(workspace):
    guide = (Path(__file__).parents[2] / "docs/library.md").read_text()
    Path("example.py").write_text("\n".join(re.findall(r"```python\n(.*?)```", guide, re.DOTALL)))
    onnx.save(model_of(LINEAR.replace("Relu", "Dropout")), "model.onnx")
    result = runpy.run_path("example.py")["result"]
    assert isinstance(result, castguard.Result) and result.passed
    assert "Dropout" not in ops_of(onnx.load(result.model_path))


def test_types_are_checked_even_if_the_input_fails_onnxs_checker(convert):
    model = model_of(LINEAR)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    assert convert(model, X).result.passed
    assert "The pass 'edit' failed" in convert(model, X, passes=with_edit(mistype)).report.verdict


@pytest.mark.parametrize(("factor", "compared"), [(1.0, 1), (1.001, 6)])
def test_only_a_pass_that_is_exact_on_the_first_samples_is_spared_the_rest(
    convert, monkeypatch, factor, compared
):
    class Scale(castguard.Pass):
        name = "scale"

        def run(self, graph, context):
            graph.nodes[1].name = "renamed"
            graph.nodes[0].inputs[1].values *= factor

    monkeypatch.setattr("castguard.verify.reference.GLANCE_WORK", 1)
    stages = convert(model_of(LINEAR), rows(), passes=[Scale(), "plan", "autocast"]).report.stages
    assert [stage.checks[0].sets[0].samples for stage in stages if stage.checks] == [compared, 6]


@pytest.mark.needs("modelopt")
@pytest.mark.parametrize(("asked", "used"), [("auto", "builtin"), ("autocast", "autocast")])
def test_a_huge_graph_goes_to_modelopt_only_by_name(convert, monkeypatch, asked, used):
    starts = []
    monkeypatch.setattr("castguard.transforms.modelopt.MOST_NODES", 2)
    monkeypatch.setattr("castguard.transforms.modelopt.AUTOCAST.start", lambda: starts.append(1))
    assert convert(model_of(LINEAR), rows(), converter=asked).report.conversion.converter == used
    assert bool(starts) == (used == "autocast")
