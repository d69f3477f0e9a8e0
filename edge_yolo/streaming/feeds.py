"""Where frames wait for the detector: each source is read on a thread of its own."""

import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable
from typing import TYPE_CHECKING, Literal, NamedTuple

from edge_yolo.core.frame import Frame
from edge_yolo.media.sampling import Sampler

if TYPE_CHECKING:
    from edge_yolo.media.clips import Clips

_POLL_S = 0.1

State = Literal["connecting", "up", "down", "ended"]
OnState = Callable[[str, State, str], object]  # a camera's name, its new state, and why if it is down


class Arrival(NamedTuple):
    frame: Frame
    at_s: float  # on the monotonic clock
    timestamp: float | None  # Unix time; only live frames have one
    connection: int  # changes after every break in the stream


class Feed:
    """The part that files and cameras share. A subclass's `_read` calls `_put` with each frame."""

    is_camera = False  # whether it may go on for ever

    def __init__(self, name: str, sampler: Sampler | None = None) -> None:
        """`sampler` is the one that the source's reader asks."""
        self.name, self._sampler = name, sampler or Sampler()
        self.state: State = "connecting"
        self.reason = ""  # why it is down
        self.listeners: list[OnState] = []
        self.path = ""  # how it is read
        self.size: tuple[int, int] | None = None  # height and width, if they are known before it starts
        self.captured = 0  # frames handed on
        self.dropped = 0  # those of them that a newer frame replaced
        self.reconnects = 0
        self.period_s: float | None = None  # between the frames that a camera hands on; None for a recording
        self.failure: BaseException | None = None
        self.waiting: deque[Arrival] = deque()
        self._stopping = threading.Event()
        self._threads = [threading.Thread(target=self._run, name="edge-yolo-read", daemon=True)]

    @property
    def fps(self) -> float | None:
        """How many frames a second to use, or None for all. Any thread may change it at any time."""
        return self._sampler.fps

    @fps.setter
    def fps(self, fps: float | None) -> None:
        self._sampler.fps = fps

    @property
    def skipped(self) -> int:
        """Frames left out for `fps`."""
        return self._sampler.skipped

    @property
    def seen(self) -> int:
        return self.captured + self.skipped

    def clips(self, keep_s: float) -> "Clips | None":
        """Where to cut clips of the last `keep_s` seconds, from now on. None if there can be none."""
        return None

    def start(self, changed: threading.Condition, ahead: int, on_gpu: bool = False) -> None:
        """`changed` guards `waiting`. A recording is read at most `ahead` frames ahead.

        With `on_gpu`, frames that the GPU can decode are left there.
        """
        self._changed, self._ahead, self._sampler.on_gpu = changed, ahead, on_gpu
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        self._stopping.set()

    def join(self, deadline_s: float) -> None:
        """A frozen camera, or a caller's own iterator, may block for longer than anyone should wait."""
        for thread in self._threads:
            if thread.is_alive():
                thread.join(max(deadline_s - time.monotonic(), 0))

    def _read(self) -> None:
        raise NotImplementedError

    def _run(self) -> None:
        try:
            self._read()
        except BaseException as error:
            self.failure = self.failure or error
        finally:
            with self._changed:
                self.state = "ended"
                self._changed.notify_all()
            self.stop()

    def _put(self, frame: Frame, live: bool) -> None:
        """A live frame replaces the one that waits. A recorded one waits its turn."""
        arrival = Arrival(frame, time.monotonic(), time.time() if live else None, self.reconnects)
        with self._changed:
            if live:
                self._drop_waiting()
            while len(self.waiting) >= self._ahead and not self._stopping.is_set():
                self._changed.wait(_POLL_S)
            self.waiting.append(arrival)
            self.captured += 1
            self._changed.notify_all()

    def _drop_waiting(self) -> None:
        with self._changed:
            self.dropped += len(self.waiting)
            self.waiting.clear()


class RecordedFeed(Feed):
    """Files, or a caller's own frames. None is dropped."""

    def __init__(self, frames: Iterable[Frame], name: str = "files", sampler: Sampler | None = None) -> None:
        super().__init__(name, sampler)
        self.state, self.path = "up", "recorded"
        self._frames = frames

    def _read(self) -> None:
        try:
            for frame in self._frames:
                self._put(frame, live=False)
                if self._stopping.is_set():
                    break
        finally:
            if isinstance(self._frames, Generator):
                self._frames.close()
