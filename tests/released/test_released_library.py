"""The names and keywords of the library that the manual shows, with passes and hooks."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import onnx
import onnx_graphsurgeon as gs
import pytest

import castguard

NAMES = """BuildError BuildRequest Bundle BundleWriter CastguardError CheckReport Context Cosine Custom
Finding Hook InputError MaxError Pass PassManager Report Result ScanReport ShapeProfile Tolerance TopK
RecordedModel Section SimulatedSession build check load_check load_report load_scan read_bundle record run scan"""
PASSES = (
    "prepare,unfuse,scan-casts,ranges,guard-casts,rescale,plan,autocast,quantize,specialize,place"
)
QUICK = {"converter": "builtin", "backends": ["simulate"]}
PROFILE = {"min_shapes": {"x": [1, 32]}, "opt_shapes": {"x": [2, 32]}, "max_shapes": {"x": [8, 32]}}


def run(output=None, **keywords):
    return castguard.run("model.onnx", "calib.npz", output, **QUICK | keywords)


def recorded(report, names):
    options = json.loads(report.model_dump_json())["options"]
    return {name: options[name] for name in names}


def test_every_name_is_still_exported():
    assert set(NAMES.split()) <= set(castguard.__all__)
    assert all(getattr(castguard, name).__name__ == name for name in NAMES.split())


def test_a_result_and_its_stored_report():
    feeds = iter([dict(np.load("calib.npz"))])
    result = castguard.run(model=Path("model.onnx"), calib=feeds, output="out", **QUICK)
    assert isinstance(result, castguard.Result) and isinstance(result.report, castguard.Report)
    assert result.passed and (result.folder, result.model_path) == (
        Path("out"),
        Path("out/model.onnx"),
    )
    assert 0 < castguard.load_report("out/report.json").error == result.report.error < 1e-2
    assert (
        run("again", plan="out/plan.json").model_path.read_bytes() == result.model_path.read_bytes()
    )


def test_a_missed_budget_is_a_result_and_bad_input_an_error():
    result = run(max_error=1e-9, search_time=0)
    assert (result.passed, result.folder, result.model_path) == (False, None, None)
    with pytest.raises(castguard.CastguardError) as caught:
        run(headrom=2)
    assert isinstance(caught.value, castguard.InputError)
    assert "'headrom'" in caught.value.cause and "'headroom'" in caught.value.next_step


KEYWORDS = {
    "plan": {
        "exclude": ["first"],
        "exclude_op": ["Relu"],
        "include": ["second"],
        "include_op": ["Dropout"],
        "data_max": 900.0,
        "init_max": 800.0,
        "headroom": 2.0,
        "search_time": 0.0,
        "overflow": "flag",
        "max_error": 0.02,
        "batch_size": 2,
        "seed": 3,
        "verify": "final",
        "probes": False,
        "keep_passes": True,
    },
    "interface": {
        "precision": "bf16",
        "opset": 22,
        "low_precision_io": True,
        "io_type": {"y": "fp32"},
        "tf32": True,
        "backend_timeout": 60.0,
        **PROFILE,
    },
    "state": {
        "state": {"y": "x"},
        "state_steps": 2,
        "target": "onnxruntime",
        "assert_integers": False,
    },
    "dla": {"target": "dla-orin", "dla_core": 1, "gpu_fallback": True, "shape": {"x": [6, 32]}},
    "defaults": {"quantize": None, "plugins": [], "build": False, "trust": [], "plan": None},
}


@pytest.mark.parametrize("group", KEYWORDS)
def test_keywords_are_taken_and_recorded(group):
    result = run("out", **KEYWORDS[group])
    assert result.passed, result.report.verdict
    assert recorded(result.report, KEYWORDS[group]) == KEYWORDS[group]


def test_one_item_stands_for_a_list_and_none_for_an_empty_one():
    report = run(backends="simulate", exclude="first", include=None, io_type=None).report
    assert [report.plan.nodes[name].type for name in ("first", "second")] == ["fp32", "fp16"]


def test_validation_data_and_saved_outputs():
    assert run(validation="unseen.npz", save_outputs="next.npz", save_as={"y": "z"}).passed
    np.testing.assert_allclose(np.load("next.npz")["z"], np.load("expected.npz")["y"], atol=1e-5)
    assert not run(validation={"x": np.full((1, 32), 1e9, np.float32)}, search_time=0).passed


def test_criteria():
    criteria = [
        castguard.MaxError(limit=0.02),
        castguard.Tolerance(rtol=0.1, atol=0.1),
        castguard.Cosine(minimum=0.99, output="y"),
        castguard.TopK(k=2, agreement=0.5),
        castguard.Custom(function=lambda reference, candidate: reference.shape == candidate.shape),
    ]
    assert run(criteria=criteria).passed
    assert not run(criteria=[castguard.Custom(lambda *_: False)], search_time=0).passed


def test_a_simulated_session():
    session = castguard.SimulatedSession(run("out").model_path)
    (y,) = session.run(None, dict(np.load("calib.npz")))
    assert 0 < abs(y - np.load("expected.npz")["y"]).max() < 0.02


@dataclasses.dataclass(frozen=True)
class DropDropout(castguard.Pass):
    name = "drop-dropout"

    def run(self, graph, context):
        assert isinstance(graph, gs.Graph) and isinstance(context, castguard.Context)
        context.progress(f"headroom {context.options.headroom:g}")
        for node in graph.nodes:
            if node.op == "Dropout":
                assert context.ranges(graph).of(node.inputs[0]).minimum == 0
                node.op, node.attrs, node.inputs = "Identity", {}, node.inputs[:1]
                yield castguard.Finding("Replaced by Identity.", node.name, "warning")


class OnlyForBf16(castguard.Pass):
    name = "only-for-bf16"
    only_reads = True

    def applies_to(self, options):
        return options.precision == "bf16"

    def run(self, graph, context):
        raise ValueError("no luck")


class Log(castguard.Hook):
    def __init__(self):
        self.events = []

    def before(self, stage):
        self.events.append(("before", stage.name))

    def progress(self, text):
        self.events.append(("progress", text))

    def changed(self, stage, graph):
        self.events.append(("changed", stage.name, "Dropout" in {node.op for node in graph.nodes}))

    def after(self, stage):
        self.events.append(("after", stage.name, [(c.backend, c.error) for c in stage.checks]))

    def failed(self, stage, error):
        self.events.append(("failed", stage.name, str(error)))


def test_a_pass_and_a_hook_of_one_s_own():
    log, passes = Log(), ["prepare", DropDropout(), OnlyForBf16(), "plan", "autocast"]
    result = run("out", passes=castguard.PassManager(passes, hooks=[log]), headroom=3)
    expected = [
        ("before", "drop-dropout"),
        ("progress", "headroom 3"),
        ("changed", "drop-dropout", False),
        ("after", "drop-dropout", [("simulate", 0.0)]),
    ]
    assert result.passed and [event for event in log.events if event in expected] == expected
    stages = result.report.stages
    assert [stage.name for stage in stages] == ["prepare", "drop-dropout", "plan", "autocast"]
    assert [(f.message, f.node) for f in stages[1].findings] == [("Replaced by Identity.", "drop")]
    assert any("Replaced by Identity." in warning for warning in result.report.warnings)
    assert "Dropout" not in {node.op_type for node in onnx.load(result.model_path).graph.node}


def test_a_pass_that_raises_is_blamed():
    log = Log()
    result = run(passes=castguard.PassManager([OnlyForBf16(), "prepare"], [log]), precision="bf16")
    assert not result.passed and "only-for-bf16" in result.report.verdict
    assert ("failed", "only-for-bf16", "no luck") in log.events
    assert ("before", "prepare") not in log.events


class Count(castguard.Pass):
    name, provides = "count", (int,)

    def run(self, graph, context):
        context.give(context.analysis(int, lambda: len(graph.nodes)))


class Show(castguard.Pass):
    name, requires = "show", (int,)

    def run(self, graph, context):
        yield castguard.Section("Nodes", f"{context.get(int)} in all", ["count"], [["4"]])


def test_a_pass_hands_a_result_to_one_that_requires_it():
    assert run(passes=[Count(), Show()]).report.stages[1].sections[0].summary == "4 in all"
    with pytest.raises(castguard.InputError, match="'show' needs 'count'"):
        run(passes=[Show(), Count()])


def test_a_registered_pass_takes_the_options_that_its_fields_name(tmp_path, monkeypatch):
    Path("registered.py").write_text(
        "import castguard, dataclasses\n"
        "@dataclasses.dataclass(frozen=True)\n"
        "class Say(castguard.Pass):\n"
        "    name = 'say'\n"
        "    headroom: float = 1.0\n"
        "    def run(self, graph, context):\n"
        "        return [castguard.Finding(message=f'{self.headroom:g}')]\n"
    )
    (info := Path("registered-1.dist-info")).mkdir()
    (info / "METADATA").write_text("Name: registered\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[castguard.passes]\nsay = registered:Say\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert run(passes=["say"], headroom=7).report.stages[0].findings[0].message == "7"


@pytest.mark.parametrize("passes", [PASSES, PASSES.split(","), castguard.PassManager()])
def test_the_passes_by_name(passes):
    report = run(passes=passes).report
    busy = ["prepare", "scan-casts", "ranges", "guard-casts", "rescale", "plan", "autocast"]
    assert report.passed and [stage.name for stage in report.stages] == busy


def test_scan():
    said, options = [], {"headroom": 2, "batch_size": 2, "progress": lambda text: said.append(text)}
    report = castguard.scan(model="wrapping.onnx", calib="large_ids.npz", output="out", **options)
    assert isinstance(report, castguard.ScanReport) and said and not report.passed
    assert [cast.node for cast in report.casts] == ["narrow"]
    assert castguard.load_scan("out/report.json").casts == report.casts
    assert castguard.scan("wrapping.onnx", "large_ids.npz", trust=["narrow"]).passed


def test_check():
    said = []
    report = castguard.check(
        reference="model.onnx",
        candidate="fp16.onnx",
        calib="calib.npz",
        output="out",
        reproducer="out",
        progress=said.append,
        max_error=1e-6,
        criteria=[castguard.Cosine(0.9)],
        validation="unseen.npz",
        batch_size=2,
        seed=1,
        trust=[],
        probes=False,
        backends=["simulate"],
        plugins=[],
        tf32=True,
        backend_timeout=60,
        dla_core=0,
        gpu_fallback=None,
        **PROFILE,
    )
    assert isinstance(report, castguard.CheckReport) and said and not report.passed
    assert report.culprit.tensor == "x" and Path("out", report.reproducer.model).exists()
    assert castguard.load_check("out/report.json").verdict == report.verdict
    saved = {"reference_outputs": "expected.npz", "shape": {"x": (6, 32)}, "backends": ["simulate"]}
    assert castguard.check(None, "fp16.onnx", "calib.npz", **saved).passed


def test_a_request_takes_its_fields_in_order():
    profile = castguard.ShapeProfile({"x": (1, 32)}, {"x": (2, 32)}, {"x": (8, 32)}, {"z": (1,)})
    assert (profile.min_shapes, profile.opt_shapes) == ({"x": (1, 32)}, {"x": (2, 32)})
    assert (profile.max_shapes, profile.shape) == ({"x": (8, 32)}, {"z": (1,)})
    fields = {
        "models": (Path("model.onnx"),),
        "output": Path("bundle"),
        "precision": "fp16",
        "target": "dla-orin",
        "profiles": (profile,),
        "builder": "tensorrt",
        "calib": ("calib.npz",),
        "graph_transform": print,
        "plugins": (Path("plugin.so"),),
        "tf32": True,
        "dla_core": 1,
        "gpu_fallback": False,
        "backend_timeout": 5.0,
    }
    request = castguard.BuildRequest(**fields)
    assert {name: getattr(request, name) for name in fields} == fields
    with pytest.raises(castguard.InputError, match="no model"):
        castguard.BuildRequest([], "bundle")


def test_build_and_a_bundle_written_again():
    pytest.importorskip("tensorrt_rtx")
    indices, log = [], Log()
    request = castguard.BuildRequest(
        "fp16.onnx",
        "bundle",
        builder="tensorrt-rtx",
        profiles=castguard.ShapeProfile(**PROFILE),
        graph_transform=lambda network, index: indices.append(index),
    )
    bundle = castguard.build(request, hooks=[log])
    assert isinstance(bundle, castguard.Bundle) and indices == [0] and log.events
    assert castguard.read_bundle("bundle", builder="tensorrt-rtx") == bundle

    engines = list(zip(bundle.manifest.engines, bundle.report.engines, strict=True))
    with castguard.BundleWriter("copy") as writer:
        writer.engine_path("fp16").write_bytes(bundle.engines["fp16"].read_bytes())
        writer.publish(engines, request.options_for(0), bundle.manifest.builder_version)
    assert castguard.read_bundle("copy").manifest == bundle.manifest

    text = (
        '<ir_version: 9, opset_import: ["": 19]> g (float[1,4,4] x) => (float[1] y) { y = Det(x) }'
    )
    onnx.save(onnx.parser.parse_model(text), "det.onnx")
    with pytest.raises(castguard.BuildError, match="Det"):
        castguard.build(dataclasses.replace(request, models=["det.onnx"], profiles=()))


def test_a_bundle_that_is_not_published_leaves_nothing():
    before = set(Path().iterdir())
    with castguard.BundleWriter("bundle") as writer:
        writer.engine_path("model").write_bytes(b"engine")
    assert set(Path().iterdir()) == before


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"builder": "tensorrt-rtx"}, "--builder says what --build builds with"),
        ({"build": True, "builder": "tensorrt-rtx"}, "build writes into the output folder"),
        ({"quantize": "int8", "passes": ["prepare"]}, "quantize"),
        ({"plugins": ["absent.so"]}, r"absent\.so"),
    ],
)
def test_keywords_that_need_more_say_so(keywords, cause):
    with pytest.raises(castguard.InputError, match=cause):
        run(**keywords)
