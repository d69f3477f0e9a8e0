"""The stage that runs further models on the crops of what a camera's model found."""

import math
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from edge_yolo.backends.protocol import Backend
from edge_yolo.core.detections import ClassScore, Detections, SecondResult
from edge_yolo.core.errors import InputError
from edge_yolo.core.frame import Frame
from edge_yolo.core.masks import Bounds
from edge_yolo.core.options import THRESHOLDS, class_ids, overridden
from edge_yolo.core.settings import Settings
from edge_yolo.core.spec import ModelSpec
from edge_yolo.ops.nms import pairwise_iou
from edge_yolo.streaming.feeds import Feed
from edge_yolo.streaming.result import Result
from edge_yolo.streaming.second_options import SecondOptions
from edge_yolo.streaming.stage import MOST_SOURCES, ROUNDING_S, Stage

_VOTES = 10  # the looks that count, so that an object whose class really changes is soon seen to
_SAME_OBJECT_IOU = 0.5
_BLANK = Frame((np.zeros((128, 64, 3), np.uint8),))
_USUAL_PERIOD_S = 1 / 30  # until a camera's own is known
_MOST_SHARE, _LEAST_SHARE = 0.5, 0.1  # of the time, for the looks of all live cameras together
_LONGEST_WAIT = 0.75  # of a camera's period; after a whole one, its waiting frame is dropped


@dataclass(eq=False)
class SecondModel:
    name: str
    backend: Backend
    settings: Settings
    classes: Sequence[int] | None  # the first model's; None for all
    every_s: float
    crop_s: float = math.inf  # what a look has lately cost

    @classmethod
    def of(
        cls, options: SecondOptions, first: ModelSpec, load: Callable[[SecondOptions], Backend]
    ) -> "SecondModel":
        name, classes = Path(options.model).stem, None
        if options.classes is not None:
            try:
                classes = class_ids(THRESHOLDS["classes"].parse("classes", options.classes), first)
            except InputError as error:
                raise InputError(f"then {name}, on the first model's {error}") from None
        backend = load(options)
        spec = backend.spec
        settings = overridden(spec.defaults, spec, {} if options.conf is None else {"conf": options.conf})
        if spec.baked:  # which would refuse this conf only at the first object
            backend.detect([_BLANK], settings)
        return cls(name, backend, settings, classes, options.every_s)


def warm_up(backend: Backend) -> None:
    """A first run is slow, and a model that loads but cannot run must fail now."""
    backend.detect([_BLANK], backend.spec.defaults)
    backend.submit([_BLANK], backend.spec.defaults).collect()


@dataclass
class _Looks:
    """What one model has seen of one object."""

    at_s: float = -math.inf
    found: Detections | None = None  # in the pixels of the last crop
    size: tuple[int, int] = (1, 1)  # that crop's
    votes: deque[Sequence[ClassScore]] = field(default_factory=lambda: deque(maxlen=_VOTES))

    def add(self, found: Detections, size: tuple[int, int], now_s: float, conf: float) -> None:
        if found.classes is not None:
            self.votes.append(found.classes)
            found = replace(found, classes=_elected(self.votes, found.names, conf))
        self.at_s, self.found, self.size = now_s, found, size


_Object = defaultdict[SecondModel, _Looks]


class _Job(NamedTuple):
    model: SecondModel
    looks: _Looks
    bounds: Bounds


class SecondModels(Stage):
    """For one camera, after its Tracking. `feeds` are all those that the same scheduler serves."""

    def __init__(self, models: Sequence[SecondModel], feed: Feed, feeds: Sequence[Feed]) -> None:
        self._models, self._feed, self._feeds = list(models), feed, feeds
        self._source = lru_cache(MOST_SOURCES)(lambda name: _Source())
        self._rested_s = 0.0  # from when a look may be taken that there is no time for
        self._turn = 0

    def __str__(self) -> str:
        return f"then {' and '.join(model.name for model in self._models)}"

    def inherit(self, earlier: "SecondModels") -> None:
        """A model that is still run in the same way keeps its answers and votes."""
        self._source, unclaimed = earlier._source, list(earlier._models)
        for number, new in enumerate(self._models):
            same = (old for old in unclaimed if old.backend is new.backend and old.settings == new.settings)
            if old := next(same, None):
                unclaimed.remove(old)
                old.classes, old.every_s, self._models[number] = new.classes, new.every_s, old

    def after(self, result: Result) -> Result:
        found, frame, now_s = result.detections, result.frame, result.tracks.now_s if result.tracks else 0.0
        objects, crops = self._source(frame.source).objects_in(result), _crops(found, frame.size)
        rows, due = [], []
        for seen, class_id, bounds in zip(objects, found.class_id.tolist(), crops, strict=True):
            chosen = (model for model in self._models if model.classes is None or class_id in model.classes)
            rows.append([_Job(model, seen[model], bounds) for model in chosen])
            for replaced in seen.keys() - self._models:
                del seen[replaced]
            due += [job for job in rows[-1] if _is_due(job, now_s, result.held)]
        if due and result.live:
            self._look_live(due, frame, now_s)
        elif due:
            _look(due, frame, now_s, live=False)
        then = tuple(tuple(filter(None, (_answer(job, frame.size) for job in row))) for row in rows)
        return replace(result, detections=replace(found, then=then))

    def _look_live(self, due: list[_Job], frame: Frame, now_s: float) -> None:
        """Longest unseen first, for as long as no camera loses a frame by it."""
        first = self._turn % len(due)  # with no tracking all are equally due, and take turns
        due = sorted(due[first:] + due[:first], key=lambda job: job.looks.at_s)
        live = [feed for feed in self._feeds if feed.state == "up" and feed.period_s is not None]
        cameras, started_s = max(len(live), 1), time.monotonic()
        own_s = (self._feed.period_s or _USUAL_PERIOD_S) * _MOST_SHARE / cameras
        spare_s = min([own_s, *(_patience_s(feed, started_s) for feed in live)])
        count = int(np.searchsorted(np.cumsum([job.model.crop_s for job in due]), spare_s))
        if not count and started_s >= self._rested_s:
            count = due[0].model.backend.batch
        if count:
            timed = [job.model for job in due[:count] if job.model.crop_s < math.inf]  # a first run is slow
            _look(due[:count], frame, now_s, live=True)
            self._turn += count
            self._rested_s = started_s + sum(model.crop_s for model in timed) * cameras / _LEAST_SHARE


class _Source:
    """The objects of one camera or file. A track is forgotten when its tracker forgets it."""

    def __init__(self) -> None:
        self._tracks: dict[int, _Object] = {}
        self._untracked: list[_Object] = []  # those of the last frame, with their boxes
        self._boxes = np.empty((0, 4), np.float32)
        self._index = 0

    def objects_in(self, result: Result) -> list[_Object]:
        tracks, found = result.tracks, result.detections
        goes_on = result.frame.index >= self._index  # or it is the same file once more
        alive = tracks.last_seen_s if tracks and goes_on else {}
        self._tracks = {key: seen for key, seen in self._tracks.items() if key in alive}
        keys = tracks.keys if tracks else [-1] * len(found)
        boxes = found.xyxy[np.less(keys, 0)]
        untracked: list[_Object] = [_Object(_Looks) for _ in boxes]
        # A box too weak for a track would otherwise cost a look in every frame.
        if goes_on and (tracks or result.held) and untracked and self._untracked:
            overlaps = np.nan_to_num(pairwise_iou(boxes, self._boxes))
            for row, earlier in enumerate(overlaps.argmax(axis=1).tolist()):
                if overlaps[row, earlier] > _SAME_OBJECT_IOU and overlaps[:, earlier].argmax() == row:
                    untracked[row] = self._untracked[earlier]
        self._untracked, self._boxes, self._index, rest = (
            untracked,
            boxes,
            result.frame.index,
            iter(untracked),
        )
        return [next(rest) if key < 0 else self._tracks.setdefault(key, _Object(_Looks)) for key in keys]


def _crops(found: Detections, size: tuple[int, int]) -> list[Bounds]:
    whole = np.nan_to_num(found.xyxy).round().clip(0, size[::-1] * 2)
    return list(map(tuple, whole.astype(int).tolist()))


def _size_of(bounds: Bounds) -> tuple[int, int]:
    return max(bounds[3] - bounds[1], 0), max(bounds[2] - bounds[0], 0)


def _is_due(job: _Job, now_s: float, held: bool) -> bool:
    if not min(_size_of(job.bounds)):
        return False
    return job.looks.found is None or (not held and now_s - job.looks.at_s >= job.model.every_s - ROUNDING_S)


def _patience_s(feed: Feed, now_s: float) -> float:
    """How long the camera's next frame can be kept waiting."""
    waiting_since_s = min((arrival.at_s for arrival in feed.waiting.copy()), default=now_s)
    return waiting_since_s + (feed.period_s or _USUAL_PERIOD_S) * _LONGEST_WAIT - now_s


def _look(jobs: Sequence[_Job], frame: Frame, now_s: float, live: bool) -> None:
    if len(jobs) > 1 and any(job.model.backend.on_gpu for job in jobs):
        frame = frame.to_gpu()  # one upload serves every crop
    for model in dict.fromkeys(job.model for job in jobs):
        own, started_s = [job for job in jobs if job.model is model], time.monotonic()
        crops, backend, settings = [frame.crop(*job.bounds) for job in own], model.backend, model.settings
        if backend.spec.head.classifier:  # every score counts in the vote, and conf judges its outcome
            settings = backend.spec.defaults
        # A recording keeps the other cores busy with its next frames.
        results = backend.detect(crops, settings) if live else backend.submit(crops, settings).collect()
        for job, crop, found in zip(own, crops, results, strict=True):
            job.looks.add(found, crop.size, now_s, model.settings.conf)
        # One slow run, as a GPU's first at a new shape is, must not hold up the looks after it.
        model.crop_s = min((time.monotonic() - started_s) / len(own), 2 * model.crop_s)


def _elected(
    votes: Sequence[Sequence[ClassScore]], names: Sequence[str], conf: float
) -> tuple[ClassScore, ...]:
    """The class with the best mean score, if that is above `conf`."""
    means = defaultdict[int, float](float)
    for each in chain(*votes):
        means[each.class_id] += each.confidence / len(votes)
    best = max(means, key=means.__getitem__, default=0)
    return (ClassScore(names[best], best, means[best]),) if means[best] > conf else ()


def _answer(job: _Job, frame_size: tuple[int, int]) -> SecondResult | None:
    """The last one, moved and stretched as its object has been since. None while a look is awaited."""
    found, size = job.looks.found, _size_of(job.bounds)
    if found is None and not min(size):
        found = Detections.empty(job.model.backend.spec.labels)
    if found is None:
        return None
    if len(found):
        found = found.scaled(job.looks.size, size).moved(job.bounds[0], job.bounds[1], frame_size)
    return SecondResult(job.model.name, found)
