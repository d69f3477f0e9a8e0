"""The stage that gives a camera's detections their ids."""

from dataclasses import replace
from functools import lru_cache

import msgspec
import numpy as np

from edge_yolo.core.settings import Settings
from edge_yolo.streaming.region import WHOLE, Roi
from edge_yolo.streaming.result import Result, TrackMemory
from edge_yolo.streaming.stage import MOST_SOURCES, Stage
from edge_yolo.streaming.tracker.tracker import Step, Tracker, TrackOptions

_UNTIMED_STEP_S = 0.1  # between bare arrays, which have no times


class Tracking(Stage):
    """For one feed. Each source in it has ids of its own, from 1."""

    def __init__(self, options: TrackOptions, roi: Roi = WHOLE) -> None:
        self._options, self._roi = options, roi
        self._source = lru_cache(MOST_SOURCES)(lambda name: _Source())

    def __str__(self) -> str:
        return "tracked"

    def loosened(self, settings: Settings) -> Settings:
        return msgspec.structs.replace(settings, conf=min(settings.conf, self._options.low_conf))

    def after(self, result: Result) -> Result:
        return self._source(result.frame.source).track(result, self._options, self._roi)

    def inherit(self, earlier: "Tracking") -> None:
        self._source = earlier._source


class _Source:
    def __init__(self) -> None:
        self._tracker = Tracker()
        self._last: Step | None = None
        self._index, self._time_s = 0, 0.0  # of the last frame
        self._clock_s, self._step_s = 0.0, _UNTIMED_STEP_S

    def track(self, result: Result, options: TrackOptions, roi: Roi) -> Result:
        tracker, frame = self._tracker, result.frame
        tracker.conf, tracker.options, tracker.roi = result.settings.conf, options, roi
        if frame.index < self._index:  # the same file once more
            tracker.reset()
            self._last = None
        elif self._last and frame.time_s > self._time_s:
            self._step_s = frame.time_s - self._time_s
        # A frame whose time stands still or goes back is taken to follow at the same rate as the last.
        self._index, self._time_s, self._clock_s = frame.index, frame.time_s, self._clock_s + self._step_s
        if result.held and self._last:
            tracker.hold(self._clock_s)
        else:
            self._last = _reported(tracker.step(result.detections, self._clock_s, frame), result.settings)
        memory = TrackMemory(self._clock_s, self._last.keys.tolist(), tracker.last_seen)
        return replace(result, detections=self._last.detections, tracks=memory)


def _reported(step: Step, settings: Settings) -> Step:
    """Without the weak boxes that were asked for only for the tracker's sake."""
    found, strong = step.detections, step.detections.confidence > np.float32(settings.conf)
    if strong.all():
        return step
    # The limits drop the worst boxes first, so while a weak one is left they have cost no other.
    return Step(replace(found[strong], capped=False, overflowed=False), step.keys[strong])
