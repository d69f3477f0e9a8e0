"""The life of a track: started by a box, confirmed, followed, hidden and forgotten."""

import math
from dataclasses import replace
from numbers import Integral, Real
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from edge_yolo.core.detections import Detections
from edge_yolo.core.errors import InputError
from edge_yolo.core.frame import Frame
from edge_yolo.core.log import log
from edge_yolo.core.settings import Settings
from edge_yolo.streaming.tracker.association import Flow, associate
from edge_yolo.streaming.tracker.matching import Reals, Rows, rows_where
from edge_yolo.streaming.tracker.observations import checked, duplicates, observed
from edge_yolo.streaming.tracker.tracks import Matches, RateCheck, Tracks

MAX_BOXES = 10_000  # of one frame; the best are tracked

_ODD_MISFIT, _ODD_TIMES_USUAL = 4.0, 3.0
_MOST_MISFIT = 12.0  # that one box adds to the usual
_MISFIT_MEMORY = 100  # sightings
_UNSURE_RETURN = 14.0  # the cost above which a hidden object must be seen twice to be believed
_SHADOW_S, _ALONE_S = 1.0, 3.0  # how long a spell on top of another track counts, and a spell apart
_WARN_EVERY_S = 3600.0


class TrackOptions(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    low_conf: float = 0.1  # a box from here to conf keeps a track alive, and is not reported
    start_conf: float = 0.45  # a track needs one score as high as this,
    min_hits: int = 2  # and this many sightings, to get an id
    lost_s: float = 3.0  # how long a hidden object is remembered

    def __post_init__(self) -> None:
        for name, kind, least, most, wanted in (
            ("low_conf", Real, 0, 1, "a number from 0 to 1"),
            ("start_conf", Real, 0, 1, "a number from 0 to 1"),
            ("min_hits", Integral, 1, 10**6, "a whole number, 1 or more"),
            ("lost_s", Real, 0, 86_400, "a number of seconds from 0 to 86400"),
        ):
            value = getattr(self, name)
            if not (isinstance(value, kind) and least <= float(value) <= most):
                raise InputError(f"{name} is {value!r}; it must be {wanted}.")


_USUAL = TrackOptions()


class Step(NamedTuple):
    """What the tracker made of a frame."""

    detections: Detections
    keys: NDArray[np.int64]  # for each detection, its track's serial number, with or without an id yet; or -1


class Tracker:
    """Gives ids to one camera's detections, at any frame rate, even or not.

    Pass it every box above `low_conf`. Those at or below `conf` keep a track alive, and get no id themselves.
    """

    _tracks: Tracks
    _flow: Flow
    _rate: RateCheck

    def __init__(
        self,
        *,
        conf: float = 0.25,
        low_conf: float = _USUAL.low_conf,
        start_conf: float = _USUAL.start_conf,
        min_hits: int = _USUAL.min_hits,
        lost_s: float = _USUAL.lost_s,
    ) -> None:
        self.conf = Settings(conf=conf).conf
        self.options = TrackOptions(low_conf, start_conf, min_hits, lost_s)
        self.roi = (0.0, 0.0, 1.0, 1.0)  # the part of the frame that the detector sees
        self._last_id = 0
        self._size: tuple[int, int] | None = None
        self._names: tuple[str, ...] = ()
        self.reset()

    def reset(self) -> None:
        """Forget every object and the time, as for another video. No id is used again."""
        self._forget()
        self._time_s: float | None = None
        self._step_s, self._warned_s = math.inf, -math.inf

    @property
    def rate_too_low(self) -> bool:
        """Whether objects have lately moved too far between frames to be followed with confidence."""
        return self._rate.too_low

    @property
    def last_seen(self) -> dict[int, float]:
        """The time of each remembered track's last sighting, by its serial number."""
        return dict(zip(self._tracks.key.tolist(), self._tracks.seen_s.tolist(), strict=True))

    def update(
        self, detections: Detections, time_s: float, frame: Frame | NDArray[np.uint8] | None = None
    ) -> Detections:
        """The same boxes in the same order, with `tracker_id`, which is -1 for a box that has none.

        A tracked box has the class that its track has mostly had. `frame` adds colours and edges to go by.
        """
        return self.step(detections, time_s, frame).detections

    def step(
        self, detections: Detections, time_s: float, frame: Frame | NDArray[np.uint8] | None = None
    ) -> Step:
        found = checked(detections)
        picture = frame if frame is None or isinstance(frame, Frame) else Frame.from_array(frame)
        time_s = self._advance(time_s)
        size = picture.size if picture else self._size
        if found.names != self._names or size != (self._size or size):  # another model, or another picture
            self._names = found.names
            self._forget()
        self._size = size

        usable = rows_where(found.confidence > np.float32(min(self.options.low_conf, self.conf)))
        usable = usable[(-found.confidence[usable]).argsort(kind="stable")[:MAX_BOXES]]
        boxes = observed(found, usable, picture, self._edges(size) if size else None)
        repeated, overlapping = duplicates(boxes)
        distinct = rows_where(~repeated)
        strong = boxes.score > np.float32(self.conf)

        tracks = self._tracks
        matches = associate(tracks, boxes.take(distinct), ~strong[distinct], self._flow, time_s)
        matched = distinct[matches.boxes]
        sure = (
            strong[matched]
            & ~self._doubtful(matches)
            & ~self._shadows(matches, matched, overlapping, len(boxes))
        )
        tracks.correct(matches, boxes.take(matched), time_s)
        self._flow.learn(tracks)

        new = _unexplained(strong & ~repeated, matched, overlapping)
        rows = np.concatenate([matches.tracks[sure], np.arange(len(tracks), len(tracks) + len(new))])
        if len(new):
            tracks = self._tracks = tracks.joined(Tracks.started(boxes.take(new), time_s, len(found.names)))
        self._confirm(rows)

        shown = usable[np.concatenate([matched[sure], new])]
        ids, keys, class_id = np.full(len(found), -1), np.full(len(found), -1), found.class_id.copy()
        ids[shown], keys[shown], class_id[shown] = tracks.id[rows], tracks.key[rows], tracks.class_id[rows]
        self._end_frame(time_s, picture)
        return Step(replace(found, tracker_id=ids, class_id=class_id), keys)

    def hold(self, time_s: float) -> None:
        """In place of `update`, for a frame in which nothing has moved since the last."""
        self._advance(time_s, still=True)
        self._keep(time_s - self._tracks.seen_s <= self.options.lost_s)

    def _forget(self) -> None:
        self._tracks, self._flow, self._rate = Tracks.none(len(self._names)), Flow(), RateCheck()
        self._usual_misfit = 2.0

    def _advance(self, time_s: float, still: bool = False) -> float:
        if not (isinstance(time_s, Real) and math.isfinite(time_s)):
            raise InputError(f"time_s is {time_s!r}; it must be the frame's time, as a number of seconds.")
        time_s, before_s = float(time_s), self._time_s
        if before_s is not None:
            if time_s < before_s:
                raise InputError(
                    f"time_s went back from {before_s} to {time_s}. Pass frames in order; for another "
                    "video, call reset() or make a new Tracker."
                )
            # A camera slower than lost_s has lost nothing from one frame to the next; an outage has.
            slow = (self._tracks.misses == 0) & (time_s - before_s <= 1.5 * self._step_s)
            self._keep(slow | (time_s - self._tracks.seen_s <= self.options.lost_s))
            self._step_s = time_s - before_s
            if still:
                self._tracks.stand_still(time_s)
            self._tracks.predict(self._step_s)
        self._time_s = time_s
        return time_s

    def _edges(self, size: tuple[int, int]) -> Reals:
        """2 x 2 x 1: the least x and y, and the greatest, of what the detector sees."""
        return np.multiply(self.roi, size[::-1] * 2).reshape(2, 2, 1)

    def _keep(self, wanted: NDArray[np.bool_]) -> None:
        if not wanted.all():
            self._tracks = self._tracks.take(rows_where(wanted))

    def _doubtful(self, matches: Matches) -> NDArray[np.bool_]:
        """A box around half of an object, or around two, keeps a track alive but does not show it."""
        tracks, rows = self._tracks, matches.tracks
        odd = matches.misfit > _ODD_MISFIT + _ODD_TIMES_USUAL * self._usual_misfit
        if len(rows):
            now = np.minimum(matches.misfit, _MOST_MISFIT).sum() / len(rows)
            self._usual_misfit += (1 - math.exp(-len(rows) / _MISFIT_MEMORY)) * (now - self._usual_misfit)
        doubtful: NDArray[np.bool_] = odd | (tracks.misses[rows] > 0) & (matches.cost > _UNSURE_RETURN)
        return doubtful & (tracks.id[rows] > 0)

    def _shadows(
        self, matches: Matches, matched: Rows, overlapping: tuple[Rows, Rows], boxes: int
    ) -> NDArray[np.bool_]:
        """A track that is mostly on top of an older one follows a second box around the same object."""
        tracks, rows = self._tracks, matches.tracks
        change_s = np.full(len(tracks), min(self._step_s, 1))
        if len(overlapping[0]):
            row_of = np.full(boxes, -1)
            row_of[matched] = rows
            pairs = row_of[np.array(overlapping)]
            change_s[pairs.max(axis=0)[pairs.min(axis=0) >= 0]] *= -1  # later rows are younger
        alone_s = tracks.alone_s[rows] = np.minimum(
            np.maximum(tracks.alone_s[rows] + change_s[rows], -_SHADOW_S), _ALONE_S
        )
        shadows: NDArray[np.bool_] = alone_s < 0
        return shadows

    def _confirm(self, rows: Rows) -> None:
        tracks, options = self._tracks, self.options
        rows = rows[tracks.id[rows] < 0]
        if len(rows):
            ready = (tracks.hits[rows] >= options.min_hits) & (
                tracks.score[rows] >= np.float32(options.start_conf)
            )
            rows = np.sort(rows[ready])
            tracks.id[rows] = self._last_id + 1 + np.arange(len(rows))
            self._last_id += len(rows)

    def _end_frame(self, time_s: float, frame: Frame | None) -> None:
        tracks = self._tracks
        gone = (tracks.id < 0) & (tracks.misses > 1) | (time_s - tracks.seen_s > self.options.lost_s)
        if self._size and (leaving := tracks.cut * (tracks.misses > 0)).any():
            # What has left the picture is not hidden.
            low, high = self._edges(self._size)
            outside = (tracks.centre + tracks.size / 2 < low) | (tracks.centre - tracks.size / 2 > high)
            gone |= (outside & (leaving != 0)).any(axis=0)
        if math.isfinite(self._step_s):
            self._rate.note(tracks, gone, self._step_s)
        self._keep(~gone)
        if self.rate_too_low and self._step_s and time_s - self._warned_s > _WARN_EVERY_S:
            self._warned_s = time_s
            log.warning(
                "%sthe frame rate, %.3g a second, is too low for how fast objects move here, so ids and "
                "counts may be wrong. Use a higher fps, a faster model or fewer cameras.",
                f"{frame.source}: " if frame and frame.source else "",
                1 / self._step_s,
            )


def _unexplained(candidates: NDArray[np.bool_], matched: Rows, overlapping: tuple[Rows, Rows]) -> Rows:
    """The candidates that no track took, and that are not a second view of a matched or a better box."""
    taken, free = np.zeros(len(candidates), bool), candidates.copy()
    taken[matched], free[matched] = True, False
    better, worse = overlapping
    free[np.concatenate([worse[(taken | free)[better]], better[taken[worse]]])] = False
    return rows_where(free)
