"""Ids that follow objects from frame to frame, by trackforge's ByteTrack."""

from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from edge_yolo.core.detections import Detections
from edge_yolo.core.errors import require_extra
from edge_yolo.streaming.result import Result
from edge_yolo.streaming.stage import Stage

_MEMORY_FRAMES = 30  # how long a hidden object keeps its id
_LEAST_OVERLAP = 0.1  # low, since objects move far between the frames of a camera that drops some
_MOST_SOURCES = 256  # a folder of stills is one source for each


class Tracking(Stage):
    """For one feed. Each source in it has ids of its own, from 1."""

    def __init__(self) -> None:
        require_extra("track", "Tracking", "trackforge")
        self._tracks_of = lru_cache(_MOST_SOURCES)(lambda source: _Tracks())

    def __str__(self) -> str:
        return "tracked"

    def after(self, result: Result) -> Result:
        return replace(
            result, detections=self._tracks_of(result.frame.source).update(result, result.detections)
        )

    def inherit(self, earlier: "Tracking") -> None:
        self._tracks_of = earlier._tracks_of


class _Tracks:
    def __init__(self) -> None:
        self._view: object = None
        self._tracker: Any = None
        self._index = self._highest_id = self._first_id = 0

    def update(self, result: Result, found: Detections) -> Detections:
        view = (result.connection, result.frame.size)
        if view != self._view or result.frame.index < self._index:
            self._start_again()
        self._view, self._index = view, result.frame.index
        corner, size = found.xyxy[:, :2], found.xyxy[:, 2:] - found.xyxy[:, :2]
        # A box clipped to nothing at the frame's edge would have no aspect ratio.
        boxes = np.hstack([corner, np.maximum(size, 1)]).tolist()
        ids = np.full(len(found), -1, np.int64)
        rows = list(zip(boxes, found.confidence.tolist(), found.class_id.tolist(), strict=True))
        for track_id, _, _, _, position in self._tracker.update(rows):
            if position is not None:
                ids[position] = self._first_id + track_id
        self._highest_id = int(ids.max(initial=self._highest_id))
        return replace(found, tracker_id=ids)

    def _start_again(self) -> None:
        """After a break, what stands in an object's old place may be another. No id is used twice."""
        from trackforge import BYTETRACK

        # The caller's own threshold has already chosen the boxes, so every one may start a track.
        self._tracker = BYTETRACK(
            track_thresh=0, det_thresh=0, track_buffer=_MEMORY_FRAMES, match_thresh=1 - _LEAST_OVERLAP
        )
        self._first_id = self._highest_id
