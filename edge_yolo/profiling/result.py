"""What `profile` returns, and its three forms: JSON, a page, and a trace for Perfetto."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from edge_yolo.core.tracing import Span
from edge_yolo.profiling import service_summary, summary
from edge_yolo.profiling.figures import Figures, Times
from edge_yolo.profiling.passes import FrameTiming
from edge_yolo.profiling.sensors import Reading
from edge_yolo.reports.page import polyline, render

TRACE_VERSION = 1
_LAYERS = 20
_MOST_POINTS = 1000

Curve = tuple[Sequence[float], Sequence[float]]


_COUNTERS = {"watts": "W", "gpu_mhz": "GPU MHz", "cpu_mhz": "CPU MHz", "temperature_c": "degrees C"}


@dataclass(frozen=True)
class Profile:
    figures: Figures
    untraced: list[FrameTiming]  # the frames behind `total`
    traced: list[FrameTiming]  # those behind the stages; on a CPU, the same
    readings: list[tuple[float, Reading]]

    @property
    def stages(self) -> dict[str, Times]:
        return self.figures.stages

    def to_dict(self) -> dict[str, Any]:
        """What --json writes."""
        return dict(msgspec.to_builtins(self.figures))

    def to_html(self) -> str:
        figures = self.figures
        return render(
            "profile.html.jinja",
            figures=figures,
            model_name=Path(figures.model).name,
            summary=summary,
            tables=service_summary.tables(figures),
            layers=summary.slowest_layers(figures, _LAYERS),
            charts=_latency_charts(self) + _sensor_charts(self),
        )

    def to_trace(self) -> dict[str, Any]:
        """What --trace writes."""
        return _trace_events(self)


def _latency_charts(profile: Profile) -> list[dict[str, Any]]:
    times_ms = [timing.ms("total") or 0 for timing in profile.untraced]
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


def _trace_events(profile: Profile) -> dict[str, Any]:
    figures, tracks = profile.figures, _Tracks()
    timings = profile.untraced if profile.traced is profile.untraced else profile.untraced + profile.traced
    origin_s = min(span.start_s for timing in timings for span in timing.spans)

    def microseconds(at_s: float) -> int:
        return round((at_s - origin_s) * 1e6)  # whole, so that neighbours cannot overlap by rounding

    def event(span: Span, track: int, **details: Any) -> dict[str, Any]:
        start, end = microseconds(span.start_s), microseconds(span.end_s)
        return {"ph": "X", "name": span.stage, "ts": start, "dur": end - start, "tid": track, "args": details}

    events = []
    for timing in sorted(timings, key=lambda timing: timing.spans[0].start_s):
        total, *inner = (span for span in timing.spans if span.track == "frames")
        track = tracks.free_for(total)
        events.append(event(total, track, source=timing.source, detections=timing.detections))
        events += [event(span, track) for span in inner]
    work = {span for timing in timings for span in timing.spans if span.track != "frames"}
    events += [event(span, tracks.free_for(span)) for span in sorted(work, key=lambda span: span[1:])]
    events += [
        {"ph": "C", "name": name, "ts": microseconds(at_s), "args": {"value": getattr(reading, field)}}
        for at_s, reading in profile.readings
        for field, name in _COUNTERS.items()
        if at_s >= origin_s and getattr(reading, field) is not None
    ]
    title = {"ph": "M", "name": "process_name", "args": {"name": f"{figures.model}, {figures.backend}"}}
    return {
        "otherData": {"version": TRACE_VERSION},
        "displayTimeUnit": "ms",
        "traceEvents": [{"pid": 1, **entry} for entry in (title, *tracks.names(), *events)],
    }


class _Tracks:
    """Slices on one track must nest, so frames that overlap in time get a track each."""

    def __init__(self) -> None:
        self._tracks: list[Span] = []  # the last span on each

    def free_for(self, span: Span) -> int:
        """Spans come in the order of their starts."""
        for index, last in enumerate(self._tracks):
            if last.track == span.track and last.end_s <= span.start_s:
                self._tracks[index] = span
                return index + 1
        self._tracks.append(span)
        return len(self._tracks)

    def names(self) -> Iterator[dict[str, Any]]:
        for number, span in enumerate(self._tracks, 1):
            yield {"ph": "M", "name": "thread_name", "tid": number, "args": {"name": span.track}}
