"""Lay out a trend as the coordinates of a small line chart."""

import math
from typing import NamedTuple

from castguard.report.view import Point, Trend

WIDTH, HEIGHT = 320, 110
_MARGIN = 12
# An error that grows by more than this is drawn on a logarithmic axis.
_LINEAR_RATIO = 30


class Dot(NamedTuple):
    x: float
    y: float
    point: Point


class Chart(NamedTuple):
    dots: list[Dot]
    # An SVG path through the measured points, broken at the others.
    line: str
    baseline_y: float | None
    is_logarithmic: bool


def chart_of(trend: Trend) -> Chart:
    """Lay out the points. A missing value lies on the bottom edge, an infinite one on the top."""
    values = [trend.baseline, *(point.value for point in trend.points)]
    finite = [value for value in values if value is not None and math.isfinite(value)]
    low, high = min(finite, default=0), max(finite, default=0)
    is_logarithmic = low > 0 and high > low * _LINEAR_RATIO

    def height(value: float | None) -> float:
        if value is None or not math.isfinite(value):
            return HEIGHT - _MARGIN if value is None else _MARGIN / 2
        # A linear axis starts at zero, so that noise looks as small as it is.
        part = math.log(value / low, high / low) if is_logarithmic else value / (high or 1)
        return round(HEIGHT - _MARGIN * 1.5 - part * (HEIGHT - 3 * _MARGIN), 1)

    step = (WIDTH - 2 * _MARGIN) / max(len(trend.points) - 1, 1)
    dots = [
        Dot(round(WIDTH - _MARGIN - age * step, 1), height(point.value), point)
        for age, point in enumerate(reversed(trend.points))
    ][::-1]
    line, pen = "", "M"
    for dot in dots:
        if dot.point.value is not None:
            line += f"{pen}{dot.x} {dot.y}"
        pen = "M" if dot.point.value is None else "L"
    baseline_y = None if trend.baseline is None else height(trend.baseline)
    return Chart(dots, line, baseline_y, is_logarithmic)
