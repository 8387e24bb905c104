"""Each case is right on data unlike its calibration data, with every heavy op in FP16."""

import pytest
from unseen_cases import CASES, run_simulated

from graphs import FP16, FP32, error, heavy_types, model_of, node_types, run_ort

RELEASED_PASSES = "prepare,scan-casts,ranges,guard-casts,rescale,plan,autocast"
GRAM = "the Gram matrix of an image"


def unseen_error(convert, name, **options):
    case = CASES[name]
    model = model_of(case.text, **case.constants)
    run = convert(model, case.calibration, probes=False, **options)
    return run, error(run_ort(model, case.unseen)[0], run_simulated(run.model, case.unseen)[0])


@pytest.mark.parametrize("name", [name for name in CASES if name != GRAM])
def test_right_with_every_heavy_op_low(convert, name):
    run, found = unseen_error(convert, name)
    assert found < 1e-2
    kept = {why for node, why in run.kept.items() if node.startswith(("MatMul", "Gemm", "Conv"))}
    assert kept == ({"long reduction"} if "linear attention" in name else set())
    assert FP16 in heavy_types(run.model)
    assert not [warning for warning in run.report.warnings if warning.startswith("On ")]


def test_a_product_that_no_scale_holds_from_quietest_to_longest_stays_fp32(convert):
    run, found = unseen_error(convert, GRAM)
    assert found < 1e-2
    types = node_types(run.model)
    assert (types["Conv_c"], types["MatMul_g"]) == (FP16, FP32)
    assert run.kept["MatMul_g"] == "long reduction"


@pytest.mark.parametrize("name", ["a log mel spectrum", "linear attention", "volumes"])
def test_it_is_the_variants_that_mend_it(convert, name):
    run, found = unseen_error(convert, name, stress="off")
    assert not found < 1e-2
    assert not [
        section
        for stage in run.report.stages
        for section in stage.sections
        if section.title == "Holds"
    ]
    assert unseen_error(convert, name, passes=RELEASED_PASSES)[1] < 1e-2


def test_a_replayed_plan_gives_the_same_model(convert):
    first, _ = unseen_error(convert, "a max pool before a norm")
    again, _ = unseen_error(
        convert, "a max pool before a norm", plan=first.result.folder / "plan.json"
    )
    assert again.model.graph == first.model.graph
