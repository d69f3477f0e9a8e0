"""One frame's result with what its camera's zones made of it, as JSON and as a picture."""

import json
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge_yolo.core.detections import Result
from edge_yolo.streaming.records import json_line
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
