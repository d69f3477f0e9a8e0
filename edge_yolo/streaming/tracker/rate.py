"""Whether frames come often enough for what moves in them."""

import math

import numpy as np

from edge_yolo.streaming.tracker.tracks import Tracks

_MEMORY = 100  # sightings
_ENOUGH = 8  # bad sightings, before anything is said
_LONG_STEPS, _STRAYS = 0.08, 0.25  # the shares of all sightings that are too many


class RateCheck:
    """There are two signs: objects that move further than their own length between frames, and sure boxes
    that are never seen again. Identical, evenly spaced objects that move by a whole space give neither."""

    def __init__(self) -> None:
        self._sightings = self._long_steps = self._strays = 0.0

    def note(self, tracks: Tracks, strays: int, step_s: float) -> None:
        whole = (tracks.misses == 0) & (tracks.id > 0) & ~tracks.cut.any(axis=0)
        long_steps = np.count_nonzero(whole & (np.hypot(*tracks.velocity) * step_s > tracks.length))
        sightings = np.count_nonzero(whole) + strays
        kept = math.exp(-min(sightings / _MEMORY, 0.25))
        self._sightings = self._sightings * kept + sightings
        self._long_steps = self._long_steps * kept + long_steps
        self._strays = self._strays * kept + strays

    @property
    def too_low(self) -> bool:
        signs = (self._long_steps, _LONG_STEPS), (self._strays, _STRAYS)
        return any(count > max(share * self._sightings, _ENOUGH) for count, share in signs)
