"""Backends serving any number of feeds, with reading, inference and the caller's own work overlapped."""

import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import NamedTuple

import msgspec
import numpy as np

from edge_yolo.backends.protocol import Backend
from edge_yolo.core.detections import Detections
from edge_yolo.core.frame import Frame
from edge_yolo.core.settings import Settings
from edge_yolo.streaming.feeds import Arrival, Feed
from edge_yolo.streaming.result import Result
from edge_yolo.streaming.stage import Stage

_POLL_S = 0.1
_JOIN_S = 0.3


class Lane(NamedTuple):
    """A feed, and how its frames are to be treated."""

    feed: Feed
    settings: Settings
    stages: Sequence[Stage] = ()
    backend: Backend | None = None  # in place of the scheduler's
    fps: float | None = None


@dataclass(eq=False)
class _Queue:
    """A lane while it is served."""

    lane: Lane
    backend: Backend
    wanted: Settings  # the lane's, as its stages loosened them
    shared: Settings  # what its batches run with
    started: bool = False  # whether a frame has gone to the network, so that there is something to hold
    last: Detections | None = None
    served_s: float = 0.0  # when it last gave a result


class _Job(NamedTuple):
    queue: _Queue
    arrival: Arrival
    view: Frame | None  # None if the network is skipped


class _Batch(NamedTuple):
    jobs: deque[_Job]
    started_s: float
    collect: Callable[[], list[Detections]]


class Scheduler:
    """Each turn takes whatever is ready, longest unserved feed first, and never waits to fill a batch."""

    def __init__(self, backend: Backend | None, lanes: Sequence[Lane], batch: int | None = None) -> None:
        self._backend = backend
        self._changed = threading.Condition()
        self._lanes: Sequence[Lane] = ()
        self._queues: list[_Queue] = []  # those of the lanes that have not ended
        self._running: deque[_Batch] = deque()
        self._turn_s = 0.0  # how long one batch holds up the next, the caller's work included
        self._changes: deque[tuple[Sequence[Lane], int | None, Callable[[], object]]] = deque()
        self.change(lanes, batch)

    def change(
        self, lanes: Sequence[Lane], batch: int | None = None, then: Callable[[], object] = lambda: None
    ) -> None:
        """From any thread. Every result asked for later comes from these lanes; a feed loses no frame.

        `batch` limits the backends' own. `then` is called once the earlier lanes are out of use.
        """
        self._changes.append((lanes, batch, then))

    def results(
        self, duration_s: float | None = None, stopping: threading.Event | None = None
    ) -> Generator[tuple[Feed, Result], None, None]:
        """Each feed's results in order. `duration_s` ends the cameras; recordings are read to their end.

        If a feed fails, the frames before its failure are delivered first. With no lane, it waits for one.
        """
        end_s = time.monotonic() + (duration_s or float("inf"))
        try:
            while not (stopping and stopping.is_set()):
                while self._changes:
                    self._switch(*self._changes.popleft())
                over = time.monotonic() >= end_s
                self._retire(cameras=over)
                if not (self._queues or self._running) and (self._lanes or over):
                    return
                while self._has_room() and (jobs := self._take(wait=not self._running)):
                    self._running.append(self._launch(jobs))
                if self._running:
                    began_s = time.monotonic()
                    yield from self._finish(self._running[0])
                    took_s = time.monotonic() - began_s
                    self._turn_s = max(took_s, 0.9 * self._turn_s + 0.1 * took_s)
        finally:
            self._stop([lane.feed for lane in self._lanes], _JOIN_S)

    def _switch(self, lanes: Sequence[Lane], batch: int | None, then: Callable[[], object]) -> None:
        with self._changed:  # frames in flight are run again, as the new lanes want them
            while self._running:
                for job in reversed(self._running.pop().jobs):
                    job.queue.lane.feed.waiting.appendleft(job.arrival)
        started = {lane.feed for lane in self._lanes}
        earlier = {(lane.feed.name, type(stage)): stage for lane in self._lanes for stage in lane.stages}
        self._stop(list(started - {lane.feed for lane in lanes}), 0)
        served_s = {queue.lane.feed: queue.served_s for queue in self._queues}
        self._lanes, self._batch, self._queues = lanes, batch, self._queues_of(lanes)
        for queue in self._queues:
            queue.served_s = served_s.get(queue.lane.feed, 0.0)
            for stage in queue.lane.stages:
                if replaced := earlier.get((queue.lane.feed.name, type(stage))):
                    stage.inherit(replaced)
            queue.lane.feed.fps = queue.lane.fps
            if queue.lane.feed not in started:
                queue.lane.feed.start(self._changed, queue.backend.batch + 1, queue.backend.on_gpu)
        self._queues.sort(key=lambda queue: queue.served_s)  # or frequent changes would serve only the first
        then()

    def _queues_of(self, lanes: Sequence[Lane]) -> list[_Queue]:
        queues = []
        for lane in lanes:
            backend, wanted = lane.backend or self._backend, lane.settings
            assert backend
            if lane.stages and not backend.spec.baked:  # a plugin gives nothing below its own threshold
                wanted = reduce(lambda settings, stage: stage.loosened(settings), lane.stages, wanted)
            queues.append(_Queue(lane, backend, wanted, wanted))
        # A classifier has no boxes by which its results could be narrowed for each camera.
        for backend in {
            at.backend for at in queues if at.backend.batch > 1 and not at.backend.spec.head.classifier
        }:
            sharing = [queue for queue in queues if queue.backend is backend]
            for queue, shared in zip(sharing, shared_settings([at.wanted for at in sharing]), strict=True):
                queue.shared = shared
        return queues

    def _has_room(self) -> bool:
        ahead = len(self._running)
        depth = min((queue.backend.depth for queue in self._queues), default=0)
        return not self._changes and (not ahead or (ahead < depth and self._may_queue(ahead)))

    def _may_queue(self, ahead: int) -> bool:
        """A live frame would grow old behind other work, while a newer one could have taken its place."""
        backends = [queue.backend for queue in self._queues if queue.lane.feed.waiting]
        # But on a CPU, all but the last in flight have a core each, so there it would start at once.
        has_a_core = backends and all(not at.on_gpu and ahead < at.depth - 1 for at in backends)
        if has_a_core and len(self._queues) > 1:
            return True
        periods = [queue.lane.feed.period_s for queue in self._queues if queue.lane.feed.state == "up"]
        return all(period is None or 0 < ahead * self._turn_s < period / 2 for period in periods)

    def _take(self, wait: bool) -> list[_Job]:
        taken: list[tuple[_Queue, Arrival]] = []
        with self._changed:
            if wait and not any(at.lane.feed.waiting or at.lane.feed.state == "ended" for at in self._queues):
                self._changed.wait(_POLL_S)
            while queue := self._next_for([queue for queue, _ in taken]):
                taken.append((queue, queue.lane.feed.waiting.popleft()))
                self._queues.remove(queue)
                self._queues.append(queue)
                self._changed.notify_all()
        return [_Job(queue, arrival, _view_of(arrival.frame, queue)) for queue, arrival in taken]

    def _next_for(self, batch: Sequence[_Queue]) -> _Queue | None:
        ready = (queue for queue in self._queues if queue.lane.feed.waiting)
        if not batch:
            return next(ready, None)
        backend, shared = batch[0].backend, batch[0].shared
        if len(batch) >= min(backend.batch, self._batch or backend.batch):
            return None
        return next((queue for queue in ready if queue.backend is backend and queue.shared == shared), None)

    def _launch(self, jobs: list[_Job]) -> _Batch:
        views, queue, started_s = [job.view for job in jobs if job.view], jobs[0].queue, time.monotonic()
        if not views:
            return _Batch(deque(jobs), started_s, list)
        if self._running or self._may_queue(1):
            return _Batch(deque(jobs), started_s, queue.backend.submit(views, queue.shared).collect)
        # Nothing will overlap with this batch, so it takes the way with the least latency.
        return _Batch(deque(jobs), started_s, partial(queue.backend.detect, views, queue.shared))

    def _finish(self, batch: _Batch) -> Iterator[tuple[Feed, Result]]:
        collected = iter(batch.collect())
        while batch.jobs:
            queue, arrival, view = batch.jobs.popleft()
            if view:
                queue.last = narrowed(next(collected), queue.shared, queue.wanted)
                if queue.last is None:
                    (queue.last,) = queue.backend.detect([view], queue.wanted)
            assert queue.last is not None
            lane, wait_ms = queue.lane, (batch.started_s - arrival.at_s) * 1000
            result = Result(
                arrival.frame, queue.last, 0.0, wait_ms, arrival.timestamp, lane.feed.name,
                arrival.connection, lane.settings, held=not view, arrived_s=arrival.at_s,
            )  # fmt: skip
            for stage in lane.stages:
                result = stage.after(result)
            queue.served_s = time.monotonic()
            yield lane.feed, replace(result, age_ms=(queue.served_s - arrival.at_s) * 1000)
            if self._changes:  # only here, so that changes that outpace the network still let results through
                return
        self._running.popleft()

    def _retire(self, cameras: bool) -> None:
        for queue in list(self._queues):
            feed = queue.lane.feed
            if cameras and feed.is_camera:
                feed.stop()
                self._queues.remove(queue)
            elif feed.state == "ended" and not feed.waiting:
                if any(queue is job.queue for batch in self._running for job in batch.jobs):
                    continue
                if feed.failure:
                    raise feed.failure
                self._queues.remove(queue)

    def _stop(self, feeds: Sequence[Feed], wait_s: float) -> None:
        for feed in feeds:
            feed.stop()
        with self._changed:
            self._changed.notify_all()
        deadline_s = time.monotonic() + wait_s
        for feed in feeds:
            feed.join(deadline_s)


def _view_of(frame: Frame, queue: _Queue) -> Frame | None:
    view = frame
    for stage in queue.lane.stages:
        seen = stage.before(view)
        if seen is None and queue.started:
            return None
        view = seen or view
    queue.started = True
    return view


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
