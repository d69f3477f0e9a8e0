"""Where results go. A camera's results never wait for a sink; a file's do, so that none is lost."""

import re
import threading
import time
import unicodedata
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from edge_yolo.core.addresses import masked
from edge_yolo.core.errors import EdgeYoloError
from edge_yolo.core.files import free_name
from edge_yolo.core.log import log
from edge_yolo.core.outputs import STDOUT, LineOutput
from edge_yolo.service.config import CameraConfig
from edge_yolo.service.health import STUCK_S, Fault, Health
from edge_yolo.streaming.feeds import Feed
from edge_yolo.streaming.result import Result

if TYPE_CHECKING:
    from edge_yolo.service.events.database import EventReader
    from edge_yolo.service.events.journal import EventJournal

_Item = TypeVar("_Item")

_POLL_S, _IDLE_S = 0.05, 0.2
_BACKLOG = "backlog"  # a key of Health


class Outlet(Generic[_Item]):
    """A queue, the thread that writes its items, and their health."""

    def __init__(
        self,
        name: str,
        write: Callable[[_Item], object],
        backlog: int,
        finish: Callable[[], object] = lambda: None,
        grace_s: float = 0.4,
        persistent: bool = False,
        thinning: bool = False,
        idle: Callable[[], object] | None = None,
        owes_rest: bool = True,
    ) -> None:
        """`finish` runs after the last item. Once the run is stopping, all that is left gets `grace_s`.

        A `persistent` outlet goes on after a failure to write, as a service must when its disk fills.
        Skipping items for want of time is a fault, unless the outlet is `thinning`, as video may be.
        `idle` runs whenever no item has come for a moment. If it `owes_rest`, what a stop leaves is a fault.
        """
        self.name, self.dropped, self.health = name, 0, Health(name)
        self.failure: Exception | None = None
        self.stopping = threading.Event()
        self._write, self._backlog, self._finish, self._grace_s = write, backlog, finish, grace_s
        self._queue: deque[_Item] = deque()
        self._changed = threading.Condition()
        self._ending = self._busy = self._raised = False
        self.persistent, self._thinning, self._busy_since_s = persistent, thinning, 0.0
        self._owes_rest = owes_rest and not thinning
        self._idle, self._deadline_s = idle, float("inf")
        self._thread = threading.Thread(target=self._run, name=f"edge-yolo-output {name}", daemon=True)

    @property
    def pending(self) -> int:
        with self._changed:
            return len(self._queue) + self._busy

    @property
    def fault(self) -> Fault | None:
        since_s = self._busy_since_s
        stuck = self._busy and time.monotonic() - since_s > STUCK_S
        return self.health.fault or (
            Fault.dated("sink", self.name, "a write has not ended", since_s) if stuck else None
        )

    @property
    def working(self) -> bool:
        return self.fault is None

    def start(self, stopping: threading.Event) -> None:
        self.stopping = stopping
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
                if not self._thinning:
                    cause = "it cannot keep up, and skips its oldest results"
                    self.health.fail(cause, _BACKLOG, quiet=not self.working)
                elif self.dropped == 1:
                    log.warning("%s cannot keep up, so it skips its oldest results.", self.name)
        self.raise_failure()

    def raise_failure(self) -> None:
        if self.failure and not self._raised:
            self._raised = True
            raise self.failure

    def end(self, hurry: bool = False) -> None:
        with self._changed:
            self._ending = True
            self._changed.notify_all()
        if hurry or self.stopping.is_set():
            self._deadline_s = min(self._deadline_s, time.monotonic() + self._grace_s)

    def join(self) -> None:
        while self._thread.is_alive() and time.monotonic() < self._deadline_s:
            self.end()
            self._thread.join(_POLL_S)
        with self._changed:
            if self.pending and self._owes_rest:
                self.health.fail(
                    f"it had {self.pending} results left to write when it was stopped", _BACKLOG, True
                )
            self.dropped += self.pending
            self._queue.clear()
            self._busy = False

    def _run(self) -> None:
        while not self.failure:
            with self._changed:
                self._busy = False
                self._changed.wait_for(lambda: self._queue or self._ending, _IDLE_S if self._idle else None)
                if self._ending and not self._queue:
                    break
                items = [self._queue.popleft()] if self._queue else []
                self._busy_since_s, self._busy = time.monotonic(), bool(items)
                self._changed.notify_all()
            self.attempt(self._write if items or not self._idle else self._idle, *items)
        self.attempt(self._finish)

    def attempt(self, action: Callable[..., object], *item: object) -> None:
        """On the outlet's own thread. A failure loses the item, and is the outlet's fault."""
        try:
            action(*item)
        except Exception as error:
            self.health.fail(cause_of(error), quiet=not self.persistent)
            if not self.persistent:
                self.failure = self.failure or error
            with self._changed:
                self.dropped += len(item)
        else:
            if item:
                self.health.recover()
                self.health.recover(_BACKLOG)


def cause_of(error: Exception) -> str:
    return str(error) if isinstance(error, EdgeYoloError) else masked(f"{type(error).__name__}: {error}")


FRAME_BACKLOG = 4
LINE_BACKLOG = 2000
VIDEO_FINISH_S = 10.0  # a video that plays matters more than a prompt exit


_MAX_STEM = 50  # characters, of up to four bytes each


class Site(NamedTuple):
    """What sinks may know of their pipeline."""

    feeds: Sequence[Feed]
    cameras: Mapping[str, CameraConfig]
    plain_names: Mapping[str, str]
    model: str
    backend: str
    outlets: Callable[[], Sequence[Outlet[Any]]]  # of every sink
    faults: Callable[[], list[Fault]] = list  # of every camera and sink
    events: "EventReader | None" = None  # with the events sink
    outbox: "EventJournal | None" = None  # with it too: where MQTT takes its events from


class Sink:
    """Making one only checks its keys, so that `run --check` can stand beside the service."""

    outlets: Sequence[Outlet[Any]] = ()

    def open(self, stopping: threading.Event) -> None:
        """Take the ports and files. At the start, this comes before the model is loaded."""
        self._stopping = stopping
        for outlet in self.outlets:
            outlet.start(stopping)

    def offer(self, site: Site) -> Site:
        """The site, with whatever this sink has for the others."""
        return site

    def watch(self, site: Site) -> None:
        """Called before the first result, and again after each change to the pipeline."""

    def amend(self, result: Result) -> Result:
        """What every sink, and the caller, is to get in place of this result."""
        return result

    def add(self, result: Result) -> None:
        """Called between detections, so it only hands work to an outlet."""
        raise NotImplementedError

    def drain(self) -> None:
        """Called when recordings have been read to their end, to wait until all is written."""
        for outlet in self.outlets:
            outlet.join()

    def close(self) -> None:
        """Called last, once the outlets have ended."""


class JsonSink(Sink):
    """A line for each result, or whatever else `line` makes of it."""

    def __init__(
        self,
        destination: str,
        append: bool = False,
        line: Callable[[Result], str | None] = Result.to_json,
    ) -> None:
        self._output, self._line = LineOutput(destination, "log" if append else "lines"), line
        if destination == STDOUT:  # a reader that has paused, such as a pager, must not hold up Ctrl-C
            self.outlets = [Outlet("JSON", self._output.write, LINE_BACKLOG, owes_rest=False)]
        else:
            self.outlets = [Outlet("JSON", self._output.write, LINE_BACKLOG, grace_s=VIDEO_FINISH_S)]

    def add(self, result: Result) -> None:
        if line := self._line(result):
            self.outlets[0].put(line, lambda: not result.live)

    def close(self) -> None:
        self._output.close()


def plain_names(cameras: Iterable[str]) -> dict[str, str]:
    """For each camera, a distinct name that is safe in a path and in an MQTT topic."""
    names, taken = dict[str, str](), set[str]()
    for camera in cameras:
        kept = "".join(c if c in "_." or unicodedata.category(c)[0] in "LMN" else "-" for c in camera)
        plain = re.sub("-+", "-", kept)[:_MAX_STEM].strip("-.") or "camera"
        names[camera] = free_name(plain, "-{}", lambda name: _folded(name) in taken)
        taken.add(_folded(names[camera]))
    return names


def _folded(name: str) -> str:
    """Some file systems tell apart neither case nor the two spellings of an accent."""
    return unicodedata.normalize("NFD", name).casefold()
