"""Skipping the network while a camera's picture does not change."""

import math
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from edge_yolo.core.frame import Frame
from edge_yolo.streaming.region import Region
from edge_yolo.streaming.stage import ROUNDING_S, Stage

LONGEST_SKIP_S = 2.0

_WIDTH = 96  # of the thumbnail; a cell is 20 pixels of a 1080p frame wide
_SAMPLE = np.s_[::4, ::4]  # enough cells to measure the light and the noise
_LEVELS = 8.0, 25.0  # a cell has changed if it is off by five deviations of the noise, within these limits
_DEVIATIONS = 5 * 1.48  # in median absolute differences
# A burnt-in clock is a change of a few cells that keeps coming back in one place.
_CLOCK_SHARE, _CLOCK_STEP_S, _CLOCK_STEPS, _CLOCK_MEMORY_S = 0.02, 0.75, 2.5, 60.0


class Motion(Stage):
    """Compares each frame with the last that the network saw, so that slow movement adds up."""

    def __init__(self, region: Region) -> None:
        self._region = region
        self._scene: object = None
        self._inferred_s = self._learned_s = 0.0
        self._changed = False  # in the last frame

    def before(self, view: Frame) -> Frame | None:
        cells = view.thumbnail(_WIDTH)
        scene, waited_s = (view.source, view.size, view.format), view.time_s - self._inferred_s
        if scene != self._scene or waited_s <= 0:
            self._scene, self._learned_s = scene, view.time_s
            self._heeded = self._wanted = ~self._region.ignored((cells.shape[0], cells.shape[1]))
            self._recurrences = np.zeros(cells.shape, np.float32)
        else:
            # The frame after a change is seen too: what has just appeared gets its id at a second sighting.
            follows_change, self._changed = self._changed, self._has_changed(cells, view.time_s)
            if not (self._changed or follows_change) and waited_s < LONGEST_SKIP_S - ROUNDING_S:
                return None
        self._reference, self._inferred_s = cells, view.time_s
        return view

    def _has_changed(self, cells: NDArray[np.uint8], time_s: float) -> bool:
        # Light multiplies the whole picture, and most of the picture is background.
        gain = _median((cells[_SAMPLE] + np.float32(1)) / (self._reference[_SAMPLE] + np.float32(1)))
        expected = cv2.convertScaleAbs(self._reference, alpha=min(max(gain, 0.75), 1.33))
        differences = np.asarray(cv2.absdiff(cells, expected))
        noise = _median(differences[_SAMPLE]) + 0.25  # levels are whole numbers, which can hide some
        changed = differences > round(min(max(_DEVIATIONS * noise, _LEVELS[0]), _LEVELS[1]))
        if not changed.any():
            return False
        # Noise changes single cells, and an object changes neighbours.
        heeded = changed & self._heeded
        if time_s - self._learned_s >= _CLOCK_STEP_S:
            self._learn(changed & self._wanted, time_s)
        return bool((heeded[1:] & heeded[:-1]).any() or (heeded[:, 1:] & heeded[:, :-1]).any())

    def _learn(self, changed: NDArray[np.bool_], time_s: float) -> None:
        self._recurrences *= math.exp((self._learned_s - time_s) / _CLOCK_MEMORY_S)
        self._learned_s = time_s
        if np.count_nonzero(changed) <= _CLOCK_SHARE * changed.size:
            self._recurrences += cv2.dilate(changed.astype(np.uint8), np.ones((3, 3), np.uint8))
            np.minimum(self._recurrences, 2 * _CLOCK_STEPS, out=self._recurrences)
        restless = self._recurrences >= _CLOCK_STEPS
        # More than a clock's worth is something else, such as traffic far away.
        self._heeded = self._wanted & ~restless if restless.mean() <= _CLOCK_SHARE else self._wanted


def _median(values: NDArray[Any]) -> float:
    """Several times quicker than NumPy's own, on so few values."""
    flat = values.ravel()
    return float(np.partition(flat, flat.size // 2)[flat.size // 2])
