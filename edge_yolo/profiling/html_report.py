"""A profile as one HTML page."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from edge_yolo.profiling import summary
from edge_yolo.profiling.result import Profile
from edge_yolo.reports.page import polyline, render

_LAYERS = 20
_MOST_POINTS = 1000

Curve = tuple[Sequence[float], Sequence[float]]


def html_report(profile: Profile) -> str:
    figures = profile.figures
    return render(
        "profile.html.jinja",
        figures=figures,
        model_name=Path(figures.model).name,
        summary=summary,
        layers=summary.slowest_layers(figures, _LAYERS),
        charts=_latency_charts(profile) + _sensor_charts(profile),
    )


def _latency_charts(profile: Profile) -> list[dict[str, Any]]:
    times_ms = [timing.ms("total") or 0 for timing in profile.plain]
    count, budget = len(times_ms), profile.figures.budget
    by_frame: dict[str, Curve] = {"total": (range(count), times_ms)}
    if budget:
        by_frame["budget for p99"] = (0, count), (budget.p99_ms, budget.p99_ms)
    ranked = np.linspace(100 / count, 100, count).tolist(), sorted(times_ms)
    return [
        _chart("Capture to result, in ms", "frame", by_frame),
        _chart("The same, by percentile", "percent of frames", {"total": ranked}),
    ]


def _sensor_charts(profile: Profile) -> list[dict[str, Any]]:
    def curve(field: str) -> Curve:
        known = [
            (at_s, getattr(at, field)) for at_s, at in profile.readings if getattr(at, field) is not None
        ]
        return [at_s - profile.readings[0][0] for at_s, _ in known], [value for _, value in known]

    charts = []
    for title, fields in (
        ("Power, in watts", {"power": "watts"}),
        ("Clocks, in MHz", {"GPU": "gpu_mhz", "CPU": "cpu_mhz"}),
    ):
        if curves := {name: found for name, field in fields.items() if (found := curve(field))[0]}:
            charts.append(_chart(title, "seconds, over all passes", curves))
    return charts


def _chart(title: str, across: str, curves: Mapping[str, Curve]) -> dict[str, Any]:
    right, top = (_axis_end(max(max(curve[axis]) for curve in curves.values())) for axis in (0, 1))
    lines = {}
    for name, (xs, ys) in curves.items():
        # Of a long run, each group's highest, so that no spike is lost.
        starts = np.arange(0, len(xs), math.ceil(len(xs) / _MOST_POINTS))
        lines[name] = polyline(np.array(xs)[starts] / right, np.maximum.reduceat(ys, starts) / top)
    return {"title": title, "across": across, "curves": lines, "right": right, "top": top}


def _axis_end(highest: float) -> float:
    """A value at or above `highest` whose fifths are round."""
    decade = 10.0 ** math.floor(math.log10(highest or 1))
    return next(end * decade for end in (1, 1.5, 2, 2.5, 3, 4, 5, 7.5, 10) if end * decade >= highest)
