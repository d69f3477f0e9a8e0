"""One frame's result, as an object, as a line of JSON and as a picture."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from typing_extensions import NotRequired, TypedDict

from edge_yolo.core.detections import Detections, SecondResult
from edge_yolo.core.frame import Frame
from edge_yolo.core.settings import Settings

Overlay = Callable[[NDArray[np.uint8], "Result"], None]  # draws a result on a BGR picture, in place
THEN_COLUMNS = ("then_labels", "then")


class Event(TypedDict):
    """Something that a tracked object did at a zone or a line, with the keys of its JSON."""

    id: str  # never used twice, by any camera or run
    type: Literal["enter", "exit", "loiter", "cross"]
    zone: NotRequired[str]
    line: NotRequired[str]
    direction: NotRequired[Literal["in", "out"]]
    tracker_id: int
    label: str
    xyxy: list[float]
    confidence: float
    dwell_s: NotRequired[float]
    then: NotRequired[list[dict[str, Any]]]
    # Only the exit of an object that vanished has these: they are those of its last sighting.
    frame: NotRequired[int]
    time_s: NotRequired[float]
    timestamp: NotRequired[float | None]
    # From the events sink.
    snapshot: NotRequired[str]
    clip: NotRequired[str]


class TrackMemory(NamedTuple):
    """What the tracker knows beyond the ids, for later stages. A track has a key from its first sighting."""

    now_s: float  # the tracker's clock, which runs on where the frames' times stand still
    keys: list[int]  # for each detection; -1 where it shows no track
    last_seen_s: Mapping[int, float]  # for every track that is remembered, by its key


@dataclass(frozen=True)
class Result:
    """One item of a Pipeline, or of `Detector.stream`."""

    frame: Frame
    detections: Detections
    age_ms: float  # from when the frame was read to when its detections were ready
    wait_ms: float = 0.0  # the part of that before detection started
    timestamp: float | None = None  # Unix time at which a live frame arrived; None for a recorded one
    camera: str = ""  # the feed's name, which all of `detect`'s files share
    connection: int = 0  # changes after every break in the stream
    settings: Settings = field(default_factory=Settings, repr=False)  # the camera's thresholds
    held: bool = False  # the network was skipped, and the detections are the last frame's
    zones: Mapping[str, int] = field(default_factory=dict)  # objects inside now
    lines: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # crossings: in, out and by_class
    events: Sequence[Event] = ()
    arrived_s: float = field(default=0.0, repr=False)  # when the frame was read, on the monotonic clock
    overlays: tuple[Overlay, ...] = field(default=(), repr=False)
    tracks: TrackMemory | None = field(default=None, repr=False)

    @property
    def live(self) -> bool:
        return self.timestamp is not None

    def to_dict(self) -> dict[str, Any]:
        """The frame's JSON line."""
        frame, found = self.frame, self.detections
        record = {
            "source": frame.source,
            "frame": frame.index,
            "time_s": round(frame.time_s, 6),
            "width": frame.size[1],
            "height": frame.size[0],
            "detections": _entries(found),
        }
        if found.classes is not None:
            record["classes"] = _classes(found)
        marks = {"overflowed": found.overflowed, "capped": found.capped, "held": self.held}
        record |= {key: True for key, holds in marks.items() if holds}
        if self.timestamp is not None:
            record |= {"timestamp": round(self.timestamp, 3), "age_ms": round(self.age_ms, 1)}
        if self.zones or self.lines:
            record |= {"zones": self.zones, "lines": self.lines, "events": list(self.events)}
        return record

    def to_json(self) -> str:
        return json.dumps(self.to_dict())

    def dated_events(self) -> list[dict[str, Any]]:
        """Each event with where and when it happened, so that it can stand alone."""
        moment = {
            "source": self.camera,
            "frame": self.frame.index,
            "time_s": round(self.frame.time_s, 6),
            "timestamp": self.timestamp and round(self.timestamp, 3),
        }
        return [{**event, **moment, **event} for event in self.events]

    def draw(self) -> NDArray[np.uint8]:
        """A BGR copy of the frame with its boxes, zones and lines."""
        picture = self.detections.draw(self.frame)
        for overlay in self.overlays:
            overlay(picture, self)
        return picture


def _entries(found: Detections) -> list[dict[str, Any]]:
    columns: dict[str, list[Any]] = {
        "xyxy": found.xyxy.astype(np.float64).round(2).tolist(),
        "confidence": found.confidence.astype(np.float64).round(5).tolist(),
        "class_id": found.class_id.tolist(),
        "label": found.labels,
    }
    for key, values, lengths in (("keypoints", found.keypoints, 2), ("xywhr", found.xywhr, 4)):
        if values is not None:
            rounded = values.astype(np.float64).round(5)
            rounded[..., :lengths] = rounded[..., :lengths].round(2)
            columns[key] = rounded.tolist()
    if found.masks:
        columns["mask"] = [found.masks.rle(index) for index in range(len(found))]
    if found.tracker_id is not None:
        columns["tracker_id"] = found.tracker_id.tolist()
    entries = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    for entry, results in zip(entries, found.then or (), strict=False):
        entry |= then_entry(results)
    return entries


def _classes(found: Detections) -> list[dict[str, Any]]:
    return [each._asdict() | {"confidence": round(each.confidence, 5)} for each in found.classes or ()]


def then_entry(results: Sequence[SecondResult]) -> dict[str, Any]:
    """One object's `then`. With no key, nothing has looked at it; with an empty list, nothing was found."""
    entries = [
        {"model": model, **entry} for model, found in results for entry in _classes(found) or _entries(found)
    ]
    return {"then": entries} if results else {}


def then_cells(entry: Mapping[str, Any]) -> list[str | None]:
    """A detection's or an event's `then` for a table: its labels, and the whole as JSON."""
    if (then := entry.get("then")) is None:
        return [None, None]
    return ["; ".join(each["label"] for each in then), json.dumps(then, ensure_ascii=False)]
