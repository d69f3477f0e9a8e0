"""Whether frames come often enough for what moves in them."""

import math

import numpy as np
from numpy.typing import NDArray

from edge_yolo.streaming.tracker.tracks import Tracks

_MEMORY = 100  # sightings
_ENOUGH = 3.5  # bad sightings, before anything is said
_LONG_STEP = 0.85  # in lengths
_SURE = 0.6  # a box with such a score is seldom false; one that is never seen again is a stray
_LONG_STEPS, _STRAYS = 0.1, 0.25  # the shares of all sightings that are too many
_FAST_ENOUGH_S = 0.2  # with frames this close, strays are the detector's doing


class RateCheck:
    """The signs are objects that move about their own length between frames, and sure boxes never seen again.

    Identical, evenly spaced objects that move by a whole space give neither.
    """

    def __init__(self) -> None:
        self._sightings = self._long_steps = self._strays = 0.0

    def note(self, tracks: Tracks, ending: NDArray[np.bool_], step_s: float) -> None:
        seen = (tracks.misses == 0) & (tracks.id > 0)
        long_steps = int(
            np.count_nonzero(seen & (np.hypot(*tracks.velocity) * step_s > _LONG_STEP * tracks.length))
        )
        strays = 0
        if step_s > _FAST_ENOUGH_S:
            strays = int(np.count_nonzero(ending & (tracks.hits == 1) & (tracks.score > _SURE)))
        sightings = int(np.count_nonzero(seen)) + strays
        kept = math.exp(-min(sightings / _MEMORY, 0.25))
        self._sightings = self._sightings * kept + sightings
        self._long_steps = self._long_steps * kept + long_steps
        self._strays = self._strays * kept + strays

    @property
    def too_low(self) -> bool:
        signs = (self._long_steps, _LONG_STEPS), (self._strays, _STRAYS)
        return any(count > max(share * self._sightings, _ENOUGH) for count, share in signs)
