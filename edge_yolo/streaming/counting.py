"""The stage that turns tracks into occupancy, totals and events. Its memory is the tracker's."""

import uuid
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, cast

import cv2
import numpy as np
from numpy.typing import NDArray

from edge_yolo.core.detections import SecondResult
from edge_yolo.core.errors import InputError
from edge_yolo.core.options import class_ids
from edge_yolo.core.spec import ModelSpec
from edge_yolo.streaming.result import Event, Result, then_entry
from edge_yolo.streaming.stage import ROUNDING_S, Stage
from edge_yolo.streaming.zones import Anchor, Line, Point, Zone, anchor_points

# An object must be this far over a border before it counts, so a box that trembles there makes no events.
_MARGIN = 0.01
_MOST_WAITING = 16  # crossings of one object

_Direction = Literal["in", "out"]


@dataclass
class _Visit:
    since_s: float
    entered: bool = False  # whether it has had its event, and counts
    loitered: bool = False


@dataclass
class _Object:
    tracker_id: int = -1
    label: str = ""
    xyxy: Sequence[float] = ()
    confidence: float = 0
    then: Sequence[SecondResult] = ()
    seen_s: float = 0  # on the tracker's clock
    seen_in: tuple[int, float, float | None] = (0, 0, None)  # that frame's index, time_s and timestamp
    visits: dict[str, _Visit] = field(default_factory=dict)  # by zone
    last_clear: dict[Line, Point] = field(default_factory=dict)  # where it last stood clear of each line
    # Crossings wait here until the object has an id, and a label that the line counts.
    waiting: deque[tuple[str, _Direction]] = field(default_factory=lambda: deque(maxlen=_MOST_WAITING))

    def event(self, kind: Literal["enter", "exit", "loiter", "cross"], **details: Any) -> Event:
        event: Any = {"id": uuid.uuid4().hex, "type": kind, **details}
        event |= {"tracker_id": self.tracker_id, "label": self.label}
        event |= {"xyxy": [round(at, 2) for at in self.xyxy], "confidence": round(self.confidence, 5)}
        return cast(Event, event | then_entry(self.then))


class Counting(Stage):
    """For one camera, after its Tracking."""

    def __init__(self, zones: Sequence[Zone], lines: Sequence[Line], anchor: Anchor, spec: ModelSpec) -> None:
        self._anchor = anchor
        self._zones = [(zone, np.array(zone.polygon, np.float32), _labels(zone, spec)) for zone in zones]
        self._lines = {line.name: (line, _labels(line, spec)) for line in lines}
        self._crossings = {line.name: Counter[tuple[str, str]]() for line in lines}
        self._objects: dict[int, _Object] = {}  # by the track's key

    def __str__(self) -> str:
        counts = {"zone": len(self._zones), "line": len(self._lines)}
        return ", ".join(f"{count} {noun}{'s' * (count > 1)}" for noun, count in counts.items() if count)

    def inherit(self, earlier: "Counting") -> None:
        """Zones and lines that keep their names keep their visitors and totals."""
        self._crossings = {name: earlier._crossings.get(name, new) for name, new in self._crossings.items()}
        self._objects, names = earlier._objects, {zone.name for zone, _, _ in self._zones}
        for seen in self._objects.values():
            seen.visits = {name: visit for name, visit in seen.visits.items() if name in names}
            seen.waiting.clear()
            if self._anchor != earlier._anchor:
                seen.last_clear.clear()

    def after(self, result: Result) -> Result:
        found, frame, memory = result.detections, result.frame, result.tracks
        assert memory and found.tracker_id is not None
        events: list[Event] = []
        for key in [key for key in self._objects if key not in memory.last_seen_s]:
            events += _vanished(self._objects.pop(key))
        points = anchor_points(found.xyxy, frame.size, self._anchor)
        sightings = zip(
            found.tracker_id.tolist(),
            found.labels,
            found.xyxy.tolist(),
            found.confidence.tolist(),
            found.then or [()] * len(found),
            strict=True,
        )
        for key, point, sighting in zip(memory.keys, points, sightings, strict=True):
            if key in memory.last_seen_s:
                seen = self._objects.get(key) or self._objects.setdefault(key, _Object())
                seen.tracker_id, seen.label, seen.xyxy, seen.confidence, seen.then = sighting
                events += self._at_zones(seen, point, memory.now_s)
                events += self._at_lines(seen, point)
        inside = {zone.name: 0 for zone, _, _ in self._zones}
        for key, seen in self._objects.items():
            if memory.last_seen_s[key] == memory.now_s:  # if only by a weak box
                seen.seen_s, seen.seen_in = memory.now_s, (frame.index, frame.time_s, result.timestamp)
            for name, visit in seen.visits.items():
                inside[name] += visit.entered
        totals = {name: line_totals(crossings) for name, crossings in self._crossings.items()}
        return replace(
            result, zones=inside, lines=totals, events=events, overlays=(*result.overlays, self._draw)
        )

    def _at_zones(self, seen: _Object, point: Point, now_s: float) -> Iterator[Event]:
        depths = {zone.name: cv2.pointPolygonTest(outline, point, True) for zone, outline, _ in self._zones}
        for name in [name for name in seen.visits if depths[name] < -_MARGIN]:
            if (left := seen.visits.pop(name)).entered:
                yield seen.event("exit", zone=name, dwell_s=round(now_s - left.since_s, 3))
        for zone, _, labels in self._zones:
            visit, depth = seen.visits.get(zone.name), depths[zone.name]
            if not visit:
                # Between neighbours, it belongs to the zone that it is leaving until it is past the margin.
                if depth < 0 or (depth <= _MARGIN and any(depths[name] <= 0 for name in seen.visits)):
                    continue
                visit = seen.visits[zone.name] = _Visit(now_s)
            dwell_s = now_s - visit.since_s + ROUNDING_S
            if not visit.entered and seen.tracker_id > 0 and seen.label in labels and dwell_s >= zone.min_s:
                visit.entered = True
                yield seen.event("enter", zone=zone.name)
            if (
                visit.entered
                and not visit.loitered
                and zone.loiter_s is not None
                and dwell_s >= zone.loiter_s
            ):
                visit.loitered = True
                yield seen.event("loiter", zone=zone.name, dwell_s=round(dwell_s, 3))

    def _at_lines(self, seen: _Object, point: Point) -> Iterator[Event]:
        for line, _ in self._lines.values():
            if abs(side := line.side(point)) >= _MARGIN:
                before, seen.last_clear[line] = seen.last_clear.get(line), point
                if before and line.lies_between(before, point):
                    seen.waiting.append((line.name, "in" if side > 0 else "out"))
        if seen.tracker_id > 0:
            for name, direction in [at for at in seen.waiting if seen.label in self._lines[at[0]][1]]:
                seen.waiting.remove((name, direction))
                self._crossings[name][seen.label, direction] += 1
                yield seen.event("cross", line=name, direction=direction)

    def _draw(self, picture: NDArray[np.uint8], result: Result) -> None:
        # Most runs draw nothing, and fonts load slowly.
        from edge_yolo.media.drawing import draw_line, draw_zone

        for zone, _, _ in self._zones:
            draw_zone(picture, zone.name, zone.polygon, result.zones[zone.name])
        for name, (line, _) in self._lines.items():
            draw_line(picture, name, (line.start, line.end), result.lines[name])


def _labels(place: Zone | Line, spec: ModelSpec) -> frozenset[str]:
    """Those that it counts."""
    if place.classes is None:
        return frozenset(spec.labels)
    try:
        chosen = class_ids((place.classes,) if isinstance(place.classes, int) else place.classes, spec)
    except InputError as error:
        raise InputError(f"{type(place).__name__.lower()} {place.name!r}: {error}") from None
    return frozenset(spec.labels[class_id] for class_id in chosen)


def _vanished(seen: _Object) -> Iterator[Event]:
    index, time_s, timestamp = seen.seen_in
    moment = {"frame": index, "time_s": round(time_s, 6), "timestamp": timestamp and round(timestamp, 3)}
    for name, visit in seen.visits.items():
        if visit.entered:
            yield seen.event("exit", zone=name, dwell_s=round(seen.seen_s - visit.since_s, 3), **moment)


def line_totals(crossings: Mapping[tuple[str, str], int]) -> dict[str, Any]:
    """A line's part of the JSON, from its counts by label and direction."""
    totals: dict[str, Any] = {"in": 0, "out": 0, "by_class": {}}
    for (label, direction), count in crossings.items():
        totals[direction] += count
        totals["by_class"].setdefault(label, {"in": 0, "out": 0})[direction] = count
    return totals
