"""A bounded queue and a thread, between detection and anything that may be slow."""

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Generic, TypeVar

from edge_yolo.core.errors import EdgeYoloError
from edge_yolo.core.log import log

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
