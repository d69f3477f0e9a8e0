"""One backend serving any number of feeds, with reading, inference and the caller's own work overlapped."""

import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import msgspec
import numpy as np

from edge_yolo.backends.protocol import Backend
from edge_yolo.core.detections import Detections, Result
from edge_yolo.core.settings import Settings
from edge_yolo.streaming.feeds import Arrival, Feed
from edge_yolo.streaming.tracking import Tracker

_POLL_S = 0.1
_JOIN_S = 0.3


@dataclass(frozen=True, eq=False)
class Lane:
    """A feed, and how its frames are to be treated."""

    feed: Feed
    settings: Settings
    tracker: Tracker | None = None


class _Flight(NamedTuple):
    taken: list[tuple[Lane, Arrival]]
    started_s: float
    collect: Callable[[], list[Detections]]


class Scheduler:
    """Each turn takes whatever is ready, longest unserved feed first, and never waits to fill a batch."""

    def __init__(self, backend: Backend, lanes: Sequence[Lane]) -> None:
        own = [lane.settings for lane in lanes]
        self.feeds, self.description = [lane.feed for lane in lanes], backend.description
        self._backend, self._lanes = backend, list(lanes)
        self._shared = dict(zip(lanes, shared_settings(own) if backend.batch > 1 else own, strict=True))
        self._changed = threading.Condition()
        self._flying: deque[_Flight] = deque()
        self._turn_s = 0.0  # how long one batch holds up the next, the caller's work included

    def results(
        self, duration_s: float | None = None, stopping: threading.Event | None = None
    ) -> Generator[tuple[Feed, Result], None, None]:
        """Each feed's results in order. `duration_s` ends the cameras; recordings are read to their end.

        If a feed fails, the frames before its failure are delivered first.
        """
        end_s = time.monotonic() + (duration_s or float("inf"))
        try:
            for feed in self.feeds:
                feed.start(self._changed, ahead=self._backend.batch + 1)
            while (self._lanes or self._flying) and not (stopping and stopping.is_set()):
                while self._has_room() and (taken := self._take(wait=not self._flying)):
                    self._flying.append(self._launch(taken))
                if self._flying:
                    began_s = time.monotonic()
                    yield from self._land(self._flying.popleft())
                    took_s = time.monotonic() - began_s
                    self._turn_s = max(took_s, 0.9 * self._turn_s + 0.1 * took_s)
                self._retire(cameras=time.monotonic() >= end_s)
        finally:
            self._stop()

    def _has_room(self) -> bool:
        return not self._flying or (
            len(self._flying) < self._backend.depth and self._may_queue(len(self._flying))
        )

    def _may_queue(self, ahead: int) -> bool:
        """A live frame would grow old behind other work, while a newer one could have taken its place."""
        periods = [lane.feed.period_s for lane in self._lanes if lane.feed.state == "up"]
        return all(period is None or 0 < ahead * self._turn_s < period / 2 for period in periods)

    def _take(self, wait: bool) -> list[tuple[Lane, Arrival]]:
        taken: list[tuple[Lane, Arrival]] = []
        with self._changed:
            if wait and not any(lane.feed.waiting or lane.feed.state == "ended" for lane in self._lanes):
                self._changed.wait(_POLL_S)
            while len(taken) < self._backend.batch:
                ready = (lane for lane in self._lanes if lane.feed.waiting)
                lane = next(
                    (at for at in ready if not taken or self._shared[at] == self._shared[taken[0][0]]), None
                )
                if lane is None:
                    break
                taken.append((lane, lane.feed.waiting.popleft()))
                self._lanes.remove(lane)
                self._lanes.append(lane)
                self._changed.notify_all()
        return taken

    def _launch(self, taken: list[tuple[Lane, Arrival]]) -> _Flight:
        frames, settings = [arrival.frame for _, arrival in taken], self._shared[taken[0][0]]
        started_s = time.monotonic()
        if self._flying or self._may_queue(1):
            return _Flight(taken, started_s, self._backend.submit(frames, settings).collect)
        # Nothing will overlap with this batch, so it takes the way with the least latency.
        return _Flight(taken, started_s, partial(self._backend.detect, frames, settings))

    def _land(self, flight: _Flight) -> Iterator[tuple[Feed, Result]]:
        for (lane, arrival), loose in zip(flight.taken, flight.collect(), strict=True):
            found = narrowed(loose, self._shared[lane], lane.settings)
            if found is None:
                (found,) = self._backend.detect([arrival.frame], lane.settings)
            if lane.tracker:
                found = lane.tracker(arrival, found)
            age_ms, wait_ms = ((at_s - arrival.at_s) * 1000 for at_s in (time.monotonic(), flight.started_s))
            yield lane.feed, Result(arrival.frame, found, age_ms, wait_ms, arrival.timestamp)

    def _retire(self, cameras: bool) -> None:
        for lane in list(self._lanes):
            feed = lane.feed
            if cameras and feed.is_camera:
                feed.stop()
                self._lanes.remove(lane)
            elif feed.state == "ended" and not feed.waiting:
                if any(lane is flown for flight in self._flying for flown, _ in flight.taken):
                    continue
                if feed.failure:
                    raise feed.failure
                self._lanes.remove(lane)

    def _stop(self) -> None:
        for feed in self.feeds:
            feed.stop()
        with self._changed:
            self._changed.notify_all()
        deadline_s = time.monotonic() + _JOIN_S
        for feed in self.feeds:
            feed.join(deadline_s)


def shared_settings(own: Sequence[Settings]) -> list[Settings]:
    """For each, what it runs with. Those that come out equal can share a batch."""
    groups: dict[Settings, list[Settings]] = {}
    for settings in own:
        groups.setdefault(_fixed_part(settings), []).append(settings)
    return [_loosest(groups[_fixed_part(settings)]) for settings in own]


def narrowed(found: Detections, shared: Settings, own: Settings) -> Detections | None:
    """Exactly what `own` would have given, or None if boxes that it wants may have been crowded out.

    NMS goes best first and class by class, so a worse box, or one of another class, never removed one.
    """
    if shared == own:
        return found
    if found.overflowed or (found.capped and shared.classes != own.classes):
        return None
    wanted = found.confidence > np.float32(own.conf)
    if own.classes is not None:
        wanted &= np.isin(found.class_id, own.classes)
    kept = np.flatnonzero(wanted)[: own.max_det]
    return replace(found.take(kept), capped=len(kept) >= own.max_det)


def _fixed_part(settings: Settings) -> Settings:
    # Under agnostic NMS an unwanted class would remove wanted boxes.
    return msgspec.structs.replace(
        settings, conf=0, max_det=1, classes=settings.classes if settings.agnostic else None
    )


def _loosest(group: list[Settings]) -> Settings:
    every_class = any(settings.classes is None for settings in group)
    classes = {class_id for settings in group for class_id in settings.classes or ()}
    return msgspec.structs.replace(
        group[0],
        conf=min(settings.conf for settings in group),
        max_det=max(settings.max_det for settings in group),
        classes=None if every_class else tuple(sorted(classes)),
    )
