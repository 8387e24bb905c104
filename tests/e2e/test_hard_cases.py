"""Each hard case must come out right on unseen data, with its heavy op low."""

import pytest

from graphs import BF16, FP16, heavy_types, model_of
from hard_cases import CASES, assert_right_on_unseen_data


@pytest.mark.parametrize(
    "converter", ["builtin", pytest.param("auto", marks=pytest.mark.needs("modelopt"))]
)
@pytest.mark.parametrize("name", CASES)
def test_right_in_fp16(name, converter, convert):
    case = CASES[name]
    run = convert(
        model_of(case.text, **case.constants), case.calibration, **case.options, converter=converter
    )
    assert heavy_types(run.model) == {FP16}
    assert run.report.low_precision_share == 1
    uses_modelopt = converter == "auto" and "branch" not in name
    assert run.report.conversion.converter == ("autocast" if uses_modelopt else "builtin")
    assert_right_on_unseen_data(case, run.model, 1e-2)


@pytest.mark.parametrize("name", CASES)
def test_right_in_bf16(name, convert):
    case = CASES[name]
    model = model_of(case.text, **case.constants)
    run = convert(model, case.calibration, **case.options, precision="bf16", validation=case.unseen)
    assert heavy_types(run.model) == {BF16}
    assert 0 < run.report.error < 5e-2
    assert_right_on_unseen_data(case, run.model, 5e-2)


@pytest.mark.needs("tensorrt_rtx")
@pytest.mark.parametrize(
    "name", ["zero times a mask constant", "an overflow inside a branch", "ids wrap in INT32"]
)
def test_builds_in_tensorrt_rtx(name, convert):
    case = CASES[name]
    model = model_of(case.text, **case.constants)
    run = convert(
        model, case.calibration, **case.options, backends=["tensorrt-rtx"], verify="final"
    )
    assert run.result.passed, run.report.verdict
    assert "heavy layers 1 FP16" in run.report.stages[-1].checks[1].detail
