"""What is known of each followed object, and the Kalman filter that moves it through time.

Every array has one column, its last axis, for each box or track. Places are in pixels. Noise is reckoned in
lengths of the object itself, its longer side, so one set of constants serves near and far, large and small.
"""

import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from edge_yolo.streaming.tracker.appearance import VALUES
from edge_yolo.streaming.tracker.matching import Reals, Rows

NOISE = 0.055  # of a box's centre, in lengths
_DRIFT = 0.3  # how much a velocity changes in a second, in lengths a second
_FIRST_SPEED = 2.0  # how fast something seen once may be going, in lengths a second
_CLOCK_NOISE_S = 0.02  # a live frame's time is that of its arrival
# The share of a new size that is believed: at once, more for each second since the last, and at most.
_SIZE_GAIN, _SIZE_GAIN_A_SECOND, _MOST_SIZE_GAIN = 0.15, 0.5, 0.6
_SUDDEN = 4.0  # standard deviations
_COLOUR_GAIN = 0.2

_KEYS = itertools.count()
_Table = TypeVar("_Table", bound="Boxes")


class Matches(NamedTuple):
    tracks: Rows
    boxes: Rows
    offset: Reals  # 2 x N: from where each was expected to where it is
    doubt: Reals  # 2 x N: the variance that a box of the wrong size adds to its centre
    cost: Reals
    misfit: Reals  # the squared error of place and size, in standard deviations


@dataclass
class Boxes:
    """One frame's detections."""

    centre: Reals  # 2 x N
    size: Reals  # 2 x N
    cut: Reals  # 2 x N: -1 where the frame's left or top edge cuts the box, 1 for the right or bottom, else 0
    colour: NDArray[np.float32]  # VALUES x N; NaN where there was no picture
    score: NDArray[np.float32]
    class_id: Rows

    def __len__(self) -> int:
        return len(self.score)

    def take(self: _Table, columns: Rows) -> _Table:
        return type(self)(*(values.take(columns, axis=-1) for values in vars(self).values()))

    @property
    def length(self) -> Reals:
        longer: Reals = np.maximum(self.size[0], self.size[1])
        return longer


@dataclass
class Tracks(Boxes):
    """Here `score` is the best so far, and `class_id` has the most votes."""

    key: NDArray[np.int64]  # a serial number, which a track has from its first sighting
    id: NDArray[np.int64]  # -1 until it is confirmed
    hits: NDArray[np.int64]
    misses: NDArray[np.int64]  # frames since it was seen
    seen_s: Reals
    alone_s: Reals  # how much longer it has lately been seen apart from older tracks than on top of one
    votes: NDArray[np.float32]  # classes x N: the sum of the scores
    velocity: Reals  # 2 x N, in pixels a second
    covariance: Reals  # 3 x 2 x N: for each axis, of the centre, of centre with velocity, and of the velocity

    @classmethod
    def started(cls, boxes: Boxes, time_s: float, classes: int) -> "Tracks":
        count = len(boxes)
        votes = np.zeros((classes, count), np.float32)
        votes[boxes.class_id, np.arange(count)] = boxes.score
        spread = np.array([[NOISE**2] * 2, [0, 0], [_FIRST_SPEED**2] * 2])
        return cls(
            **vars(boxes),
            key=np.fromiter(_KEYS, np.int64, count),
            id=np.full(count, -1, np.int64),
            hits=np.ones(count, np.int64),
            misses=np.zeros(count, np.int64),
            seen_s=np.full(count, time_s, np.float64),
            alone_s=np.zeros(count),
            votes=votes,
            velocity=np.zeros((2, count)),
            covariance=spread[:, :, None] * boxes.length**2,
        )

    @classmethod
    def none(cls, classes: int) -> "Tracks":
        pairs, colour = np.zeros((2, 0)), np.zeros((VALUES, 0), np.float32)
        return cls.started(Boxes(pairs, pairs, pairs, colour, colour[0], np.zeros(0, np.intp)), 0, classes)

    def joined(self, more: "Tracks") -> "Tracks":
        pairs = zip(vars(self).values(), vars(more).values(), strict=True)
        return Tracks(*(np.concatenate(pair, axis=-1) for pair in pairs))

    def noise(self) -> Reals:
        """2 x N: the variance of a measured centre."""
        return (NOISE * self.length) ** 2 + (_CLOCK_NOISE_S * self.velocity) ** 2

    def predict(self, step_s: float) -> None:
        """Constant velocity, under random acceleration."""
        self.centre += self.velocity * step_s
        carry = np.array([[1, 2 * step_s, step_s**2], [0, 1, step_s], [0, 0, 1]])
        drift = np.array([step_s**3 / 3, step_s**2 / 2, step_s])[:, None, None] * (_DRIFT * self.length) ** 2
        self.covariance = (carry @ self.covariance.reshape(3, -1)).reshape(3, 2, -1) + drift

    def stand_still(self, time_s: float) -> None:
        """What was in view is there still, and has not moved. It may set off again as it was going."""
        seen = self.misses == 0
        self.covariance[2] += (self.velocity * seen) ** 2
        self.velocity *= ~seen
        self.seen_s[seen] = time_s

    def correct(self, matches: Matches, boxes: Boxes, time_s: float) -> None:
        """Learn from the boxes, of which there is one for each match."""
        rows = matches.tracks
        covariance, size = self.covariance.take(rows, axis=-1), self.size.take(rows, axis=-1)
        noise, unseen_s = self.noise().take(rows, axis=-1) + matches.doubt, time_s - self.seen_s[rows]
        # An error far beyond what was expected means a sudden change of speed, and the old one is distrusted.
        excess = matches.offset**2 - _SUDDEN**2 * (covariance[0] + noise)
        if (excess > 0).any():
            per_s = 1 / np.maximum(unseen_s, 0.1)
            covariance += np.maximum(excess, 0) * np.array([per_s**0, per_s, per_s**2])[:, None]
        gain = covariance[:2] / (covariance[0] + noise)
        covariance[2] -= gain[1] * covariance[1]
        covariance[:2] *= 1 - gain[0]
        self.covariance[..., rows] = covariance
        self.velocity[:, rows] += gain[1] * matches.offset

        # Something that comes into view or leaves it really does change size, and its uncut side stays put.
        cut = np.sign(self.cut.take(rows, axis=-1) + boxes.cut)
        believed = _SIZE_GAIN + unseen_s * _SIZE_GAIN_A_SECOND + cut.any(axis=0)
        growth = (boxes.size - size) * np.where(cut, 1, np.minimum(believed, _MOST_SIZE_GAIN))
        self.centre[:, rows] += gain[0] * matches.offset + cut * growth / 2
        self.size[:, rows], self.cut[:, rows] = size + growth, boxes.cut

        hits, colour = self.hits[rows] + 1, self.colour.take(rows, axis=-1)
        # A box with a low score is often half hidden, so its colours count for less.
        blend = np.maximum(_COLOUR_GAIN * boxes.score**2, boxes.score / hits, dtype=np.float32)
        mixed = colour + blend * (boxes.colour - colour)
        self.colour[:, rows] = np.where(np.isnan(mixed), np.fmax(colour, boxes.colour), mixed)

        self.votes[boxes.class_id, rows] += boxes.score
        leads = self.votes[boxes.class_id, rows] > self.votes[self.class_id[rows], rows]
        self.class_id[rows[leads]] = boxes.class_id[leads]
        self.score[rows] = np.maximum(self.score[rows], boxes.score)
        self.misses += 1
        self.hits[rows], self.misses[rows], self.seen_s[rows] = hits, 0, time_s


_MEMORY = 100  # sightings
_ENOUGH = 3.5  # bad sightings, before anything is said
_LONG_STEP = 0.85  # in lengths
_SURE = 0.6  # a box with such a score is seldom false; one that is never seen again is a stray
_LONG_STEPS, _STRAYS = 0.1, 0.25  # the shares of all sightings that are too many
_FAST_ENOUGH_S = 0.2  # with frames this close, strays are the detector's doing


class RateCheck:
    """Whether frames come often enough for what moves in them.

    The signs are objects that move about their own length between frames, and sure boxes never seen again.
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
