"""The speed estimate beside published TensorRT figures, on rebuilt networks."""

import pytest

from benchmarks import estimate
from benchmarks.published import PUBLISHED


@pytest.mark.parametrize(
    "row",
    [row for row in PUBLISHED if row.fp32 and not row.is_fitted],
    ids=lambda row: f"{row.network} on {row.gpu}",
)
def test_a_gain_that_was_kept_aside_is_within_the_tolerance_and_a_quarter(row, tmp_path, request):
    least, most = estimate.speed_of(row, "predicted", tmp_path).estimated_gain
    assert least <= row.fp32 / row.fp16 <= most
    if row.gpu == "T4":
        reason = "a known miss: docs/benchmarks.md#the-speed-estimate"
        request.applymarker(pytest.mark.xfail(strict=True, reason=reason))
    assert (least + most) / 2 == pytest.approx(row.fp32 / row.fp16, rel=0.25)


def test_a_table_gives_each_estimates_miss():
    times = {"fp32_ms": 2, "ms": 1}
    kept = {
        ("resnet-18", "32", "A100", "predicted"): times | {"gain": 4.62, "fault": True},
        ("yolov8n", "8", "A100", "predicted"): times | {"gain": 1.683, "fault": False},
    }
    first = estimate.tables(kept)["estimate-gains"][1]
    assert first == ["resnet-18", "32", "A100", "fitted", "2.31", "**4.62 (+100%)**", "not run"]
