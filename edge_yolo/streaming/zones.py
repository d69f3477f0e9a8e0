"""Counts and events from tracked objects: polygons that they enter and leave, and lines that they cross.

Points are fractions of the frame's width and height, so they hold when a camera comes back at another size.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Annotated, Any, Literal

import cv2
import msgspec
import numpy as np
from numpy.typing import NDArray

from edge_yolo.streaming.result import Result
from edge_yolo.streaming.stage import Stage

Fraction = Annotated[float, msgspec.Meta(ge=0, le=1)]
Point = tuple[Fraction, Fraction]
Anchor = Literal["bottom", "centre"]

# An object must be this far over a border before it counts, so a box that trembles there makes no events.
_MARGIN = 0.01
_FORGET_S = 2.0


class Zone(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    name: str
    polygon: Annotated[tuple[Point, ...], msgspec.Meta(min_length=3)]

    def __post_init__(self) -> None:
        if not cv2.contourArea(np.array(self.polygon, np.float32)):
            raise ValueError("this polygon has no area. List its corners in order around it")


class Line(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """On a line drawn from left to right, "in" is downwards."""

    name: str
    start: Point = msgspec.field(name="from")
    end: Point = msgspec.field(name="to")

    def __post_init__(self) -> None:
        if self.start == self.end:
            raise ValueError("from and to are the same point")


@dataclass
class _Track:
    label: str
    seen_s: float
    inside: dict[str, bool] = field(default_factory=dict)
    last_clear: dict[str, Point] = field(default_factory=dict)  # where it last stood clear of each line


class Counting(Stage):
    """For one camera."""

    def __init__(self, zones: Sequence[Zone], lines: Sequence[Line], anchor: Anchor = "bottom") -> None:
        self.zones, self.lines, self._anchor = zones, lines, anchor
        self._outlines = {zone.name: np.array(zone.polygon, np.float32) for zone in zones}
        self._crossings = {line.name: {"in": 0, "out": 0} for line in lines}
        self._tracks: dict[int, _Track] = {}

    def __str__(self) -> str:
        counts = {"zone": len(self.zones), "line": len(self.lines)}
        return ", ".join(f"{count} {noun}{'s' * (count > 1)}" for noun, count in counts.items() if count)

    def inherit(self, earlier: "Counting") -> None:
        self._crossings |= {
            name: kept for name, kept in earlier._crossings.items() if name in self._crossings
        }
        if (self.zones, self.lines) == (earlier.zones, earlier.lines):
            self._tracks = earlier._tracks

    def after(self, result: Result) -> Result:
        found, now_s = result.detections, result.frame.time_s
        assert found.tracker_id is not None
        counts, events, seen = dict.fromkeys(self._outlines, 0), [], set(found.tracker_id.tolist())
        for track_id, track in list(self._tracks.items()):
            if track_id not in seen and now_s - track.seen_s > _FORGET_S:
                del self._tracks[track_id]
                left = (name for name, inside in track.inside.items() if inside)
                events += [_event(track_id, track, {"type": "exit", "zone": name}) for name in left]
        points = self._points(found.xyxy, result.frame.size)
        for track_id, label, point in zip(found.tracker_id.tolist(), found.labels, points, strict=True):
            if track_id < 0:
                continue
            track = self._tracks.setdefault(track_id, _Track(label, now_s))
            track.label, track.seen_s = label, now_s
            happened = [*self._moves(track, point), *self._crosses(track, point)]
            events += [_event(track_id, track, what) for what in happened]
            for name, inside in track.inside.items():
                counts[name] += inside
        totals = {name: dict(crossed) for name, crossed in self._crossings.items()}
        overlay = partial(self._draw, counts, totals)
        return replace(
            result, zones=counts, lines=totals, events=events, overlays=(*result.overlays, overlay)
        )

    def _draw(
        self, counts: dict[str, int], totals: dict[str, dict[str, int]], picture: NDArray[np.uint8]
    ) -> None:
        # Most runs draw nothing, and fonts load slowly.
        from edge_yolo.streaming.zone_drawing import draw_line, draw_zone

        for zone in self.zones:
            draw_zone(picture, zone.name, zone.polygon, counts[zone.name])
        for line in self.lines:
            draw_line(picture, line.name, (line.start, line.end), totals[line.name])

    def _points(self, xyxy: NDArray[np.float32], size: tuple[int, int]) -> list[Point]:
        y = xyxy[:, 3] if self._anchor == "bottom" else xyxy[:, 1::2].mean(axis=1)
        return list(zip((xyxy[:, ::2].mean(axis=1) / size[1]).tolist(), (y / size[0]).tolist(), strict=True))

    def _moves(self, track: _Track, point: Point) -> Iterator[dict[str, str]]:
        for name, outline in self._outlines.items():
            was = track.inside.get(name, False)
            # Only leaving needs the margin: a box cut by the frame's edge stands exactly on a zone's border.
            track.inside[name] = cv2.pointPolygonTest(outline, point, True) >= (-_MARGIN if was else -1e-6)
            if track.inside[name] != was:
                yield {"type": "exit" if was else "enter", "zone": name}

    def _crosses(self, track: _Track, point: Point) -> Iterator[dict[str, str]]:
        for line in self.lines:
            side = _offset(line.start, line.end, point)
            if abs(side) < _MARGIN:
                continue
            before, track.last_clear[line.name] = track.last_clear.get(line.name), point
            if before is None or side * _offset(line.start, line.end, before) > 0:
                continue
            between_its_ends = _offset(before, point, line.start) * _offset(before, point, line.end) <= 0
            if between_its_ends:
                direction = "in" if side > 0 else "out"
                self._crossings[line.name][direction] += 1
                yield {"type": "cross", "line": line.name, "direction": direction}


def _offset(start: Point, end: Point, point: Point) -> float:
    """The point's distance from the line through start and end; above 0 on its right in the picture."""
    along = complex(*end) - complex(*start)
    return ((complex(*point) - complex(*start)) / along).imag * abs(along)


def _event(track_id: int, track: _Track, what: dict[str, str]) -> dict[str, Any]:
    return {**what, "tracker_id": track_id, "label": track.label}
