"""A profile in the Trace Event format, which Perfetto and chrome://tracing open."""

from collections.abc import Iterator
from typing import Any

from edge_yolo.core.tracing import Span
from edge_yolo.profiling.figures import VERSION
from edge_yolo.profiling.result import Profile

_COUNTERS = {"watts": "W", "gpu_mhz": "GPU MHz", "cpu_mhz": "CPU MHz", "temperature_c": "degrees C"}


def trace_of(profile: Profile) -> dict[str, Any]:
    figures, tracks = profile.figures, _Tracks()
    timings = profile.plain if profile.marked is profile.plain else profile.plain + profile.marked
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
        "otherData": {"version": VERSION},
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
