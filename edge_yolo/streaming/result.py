"""One frame's result with what its camera's zones made of it, as JSON and as a picture."""

import json
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge_yolo.core.detections import Detections, Result
from edge_yolo.core.frame import Frame
from edge_yolo.streaming.zones import Survey, Surveyor


@dataclass(frozen=True)
class Report:
    camera: str  # the feed's name
    result: Result
    surveyor: Surveyor | None = None
    survey: Survey | None = None

    @property
    def live(self) -> bool:
        return self.result.timestamp is not None

    def json(self) -> str:
        more: dict[str, Any] = {}
        if self.result.timestamp is not None:
            more = {"timestamp": round(self.result.timestamp, 3), "age_ms": round(self.result.age_ms, 1)}
        if self.survey:
            more |= self.survey._asdict()
        return json_line(self.result.frame, self.result.detections, more)

    def events_json(self) -> list[str]:
        """Each event on its own, with where and when it happened."""
        frame, timestamp = self.result.frame, self.result.timestamp
        moment = {
            "source": self.camera,
            "frame": frame.index,
            "time_s": round(frame.time_s, 6),
            "timestamp": timestamp and round(timestamp, 3),
        }
        return [json.dumps(event | moment) for event in self.survey.events] if self.survey else []

    def picture(self) -> NDArray[np.uint8]:
        # Most runs draw nothing, and fonts load slowly.
        from edge_yolo.streaming.zone_drawing import draw_survey

        picture = self.result.detections.draw(self.result.frame)
        if self.surveyor and self.survey:
            draw_survey(picture, self.surveyor, self.survey)
        return picture


def json_line(frame: Frame, detections: Detections, more: dict[str, Any] | None = None) -> str:
    height, width = frame.size
    rows = zip(
        detections.xyxy.astype(np.float64).round(2).tolist(),
        detections.confidence.astype(np.float64).round(5).tolist(),
        detections.class_id.tolist(),
        detections.labels,
        strict=True,
    )
    record: dict[str, Any] = {
        "source": frame.source,
        "frame": frame.index,
        "time_s": round(frame.time_s, 6),
        "width": width,
        "height": height,
        "detections": [
            dict(zip(("xyxy", "confidence", "class_id", "label"), row, strict=True)) for row in rows
        ],
    }
    _add_shapes(record["detections"], detections)
    if detections.tracker_id is not None:
        for entry, tracker_id in zip(record["detections"], detections.tracker_id.tolist(), strict=True):
            entry["tracker_id"] = tracker_id
    if detections.overflowed:
        record["overflowed"] = True
    if detections.capped:
        record["capped"] = True
    return json.dumps(record | (more or {}))


def _add_shapes(entries: list[dict[str, Any]], found: Detections) -> None:
    for key, values, lengths in (("keypoints", found.keypoints, 2), ("xywhr", found.xywhr, 4)):
        if values is not None:
            rounded = values.astype(np.float64).round(5)
            rounded[..., :lengths] = rounded[..., :lengths].round(2)
            for entry, row in zip(entries, rounded.tolist(), strict=True):
                entry[key] = row
    if found.masks:
        for index, entry in enumerate(entries):
            entry["mask"] = found.masks.rle(index)
