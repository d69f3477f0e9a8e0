"""One frame's result as a line of JSON."""

import json
from typing import Any

import numpy as np

from edge_yolo.core.detections import Detections
from edge_yolo.core.frame import Frame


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
