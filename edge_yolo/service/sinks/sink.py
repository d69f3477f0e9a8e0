"""Where results go. A camera's results never wait for a sink; a file's do, so that none is lost."""

import itertools
import re
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, TypeVar

from edge_yolo.core.detections import Detections
from edge_yolo.core.errors import EdgeYoloError
from edge_yolo.core.frame import Frame
from edge_yolo.core.log import log
from edge_yolo.streaming.feeds import Feed
from edge_yolo.streaming.result import Report

_Item = TypeVar("_Item")

_POLL_S = 0.05


class Outlet(Generic[_Item]):
    def __init__(
        self,
        name: str,
        write: Callable[[_Item], object],
        backlog: int,
        finish: Callable[[], object] = lambda: None,
        grace_s: float = 0.4,
    ) -> None:
        """`finish` runs after the last item. Once the run is stopping, all that is left gets `grace_s`."""
        self.name, self.dropped, self.working = name, 0, True
        self.failure: Exception | None = None
        self.stopping = threading.Event()
        self._write, self._backlog, self._finish, self._grace_s = write, backlog, finish, grace_s
        self._queue: deque[_Item] = deque()
        self._changed = threading.Condition()
        self._ending = self._busy = self._persistent = False
        self._deadline_s = float("inf")
        self._thread = threading.Thread(target=self._run, name="edge-yolo-output", daemon=True)

    @property
    def pending(self) -> int:
        with self._changed:
            return len(self._queue) + self._busy

    def start(self, stopping: threading.Event, persistent: bool) -> None:
        """A `persistent` outlet goes on after a failure to write, as a service must when its disk fills."""
        self.stopping, self._persistent = stopping, persistent
        self._thread.start()

    def put(self, item: _Item, patient: Callable[[], bool]) -> None:
        """If the queue is full, wait for as long as `patient()` holds, and then drop the oldest item."""
        with self._changed:
            self._queue.append(item)
            self._changed.notify_all()
            while len(self._queue) > self._backlog and not self.failure and not self.stopping.is_set():
                if patient():
                    self._changed.wait(_POLL_S)
                    continue
                self._queue.popleft()
                self.dropped += 1
                if self.dropped == 1:
                    log.warning("%s cannot keep up, so it skips its oldest results.", self.name)
        if self.failure:
            raise self.failure

    def end(self) -> None:
        with self._changed:
            self._ending = True
            self._changed.notify_all()
        if self.stopping.is_set():
            self._deadline_s = min(self._deadline_s, time.monotonic() + self._grace_s)

    def join(self) -> None:
        while self._thread.is_alive() and time.monotonic() < self._deadline_s:
            self.end()
            self._thread.join(_POLL_S)
        with self._changed:
            self.dropped += self.pending
            self._queue.clear()
            self._busy = False

    def _run(self) -> None:
        while not self.failure:
            with self._changed:
                self._busy = False
                self._changed.wait_for(lambda: self._queue or self._ending)
                if not self._queue:
                    break
                item, self._busy = self._queue.popleft(), True
                self._changed.notify_all()
            self._attempt(self._write, item)
        self._attempt(self._finish)

    def _attempt(self, action: Callable[..., object], *item: _Item) -> None:
        try:
            action(*item)
            self.working = True
        except Exception as error:
            if not (self._persistent and isinstance(error, EdgeYoloError)):
                self.failure = self.failure or error
                return
            self.dropped += len(item)
            if self.working:
                log.error("%s Detection goes on, and %s is tried again.", error, self.name)
            self.working = False


FRAME_BACKLOG = 4
LINE_BACKLOG = 2000
VIDEO_FINISH_S = 10.0  # a video that plays matters more than a prompt exit


class Sink:
    outlets: Sequence[Outlet[Any]] = ()

    def open(self, feeds: Sequence[Feed], outlets: Sequence[Outlet[Any]], backend: str) -> None:
        """Called once the detector is ready, before any feed starts. `outlets` are those of every sink."""

    def add(self, report: Report) -> None:
        """Called between detections, so it only hands work to an outlet."""
        raise NotImplementedError

    def drain(self) -> None:
        """Called when recordings have been read to their end, to wait until all is written."""
        for outlet in self.outlets:
            outlet.join()

    def close(self) -> None:
        """Called last, also if `open` never was."""


class LineSink(Sink):
    """A line of text for each report that has one."""

    def __init__(
        self, name: str, write: Callable[[str], None], line: Callable[[Report], str | None] = Report.json
    ) -> None:
        self._line = line
        self.outlets = [Outlet(name, write, LINE_BACKLOG)]

    def add(self, report: Report) -> None:
        if line := self._line(report):
            self.outlets[0].put(line, lambda: not report.live)


class CopySink(Sink):
    """An annotated copy of each image and video file that the feed called `camera` reads."""

    def __init__(
        self, camera: str, add: Callable[[Frame, Detections], None], finish: Callable[[], None]
    ) -> None:
        self._camera = camera
        self.outlets = [Outlet("saving", lambda found: add(*found), FRAME_BACKLOG, finish, VIDEO_FINISH_S)]

    def add(self, report: Report) -> None:
        if report.camera == self._camera:
            self.outlets[0].put((report.result.frame, report.result.detections), lambda: True)


_MAX_STEM = 50  # characters, of up to four bytes each


def plain_names(cameras: Iterable[str]) -> dict[str, str]:
    """For each camera, a distinct name that is safe in a path and in an MQTT topic."""
    names: dict[str, str] = {}
    for camera in cameras:
        plain = re.sub(r"[^\w.]+", "-", camera)[:_MAX_STEM].strip("-.") or "camera"
        taken = {name.casefold() for name in names.values()}
        choices = itertools.chain([plain], (f"{plain}-{number}" for number in itertools.count(2)))
        names[camera] = next(name for name in choices if name.casefold() not in taken)
    return names
