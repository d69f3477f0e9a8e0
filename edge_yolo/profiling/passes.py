"""Running frames through the scheduler, as `detect` does, and noting when each thing happened."""

import itertools
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from contextvars import Context, copy_context
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

from edge_yolo.backends.protocol import Backend, Pending
from edge_yolo.core.detections import Detections
from edge_yolo.core.errors import InputError
from edge_yolo.core.frame import Frame
from edge_yolo.core.settings import Settings
from edge_yolo.core.spec import Size
from edge_yolo.core.tracing import Recorder, Span, listening
from edge_yolo.profiling.workload import LockstepFeed, PacedFeed, Workload
from edge_yolo.streaming.feeds import Feed, RecordedFeed
from edge_yolo.streaming.result import Result
from edge_yolo.streaming.scheduler import Lane, Scheduler


class FrameTiming(NamedTuple):
    """One frame's way from capture to result. Frames of one batch share the backend's spans."""

    source: str
    size: Size
    detections: int
    spans: list[Span]

    def ms(self, stage: str) -> float | None:
        """Summed over the frame's tiles. None if the frame had no such stage."""
        parts = [span.end_s - span.start_s for span in self.spans if span.stage == stage]
        return 1000 * sum(parts) if parts else None


class Rate(NamedTuple):
    frames: int
    start_s: float
    end_s: float
    captured: int
    dropped: int

    @property
    def fps(self) -> float:
        return self.frames / (self.end_s - self.start_s)


class RecordingBackend:
    """Stands before a backend. While `traced`, each submission gets a recorder of its own."""

    def __init__(
        self, inner: Backend, around: Callable[[], AbstractContextManager[None]] = nullcontext
    ) -> None:
        """Each call runs within `around()`."""
        self.traced, self.last_spans = False, list[Span]()  # of the submission collected last
        self._inner, self._around = inner, around

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def submit(self, frames: Sequence[Frame], settings: Settings) -> Pending:
        context = self._context()
        with self._around():
            return _RecordingPending(self, context, context.run(self._inner.submit, frames, settings))

    def detect(self, frames: Sequence[Frame], settings: Settings) -> list[Detections]:
        return self.collect_in(self._context(), lambda: self._inner.detect(frames, settings))

    def collect_in(self, context: Context, collect: Callable[[], list[Detections]]) -> list[Detections]:
        with self._around():
            found, recorder = context.run(collect), context[listening]
        self.last_spans = recorder.spans if recorder else []
        return found

    def _context(self) -> Context:
        context = copy_context()
        context.run(listening.set, Recorder() if self.traced else None)
        return context


@dataclass
class _RecordingPending:
    backend: RecordingBackend
    context: Context
    inner: Pending

    def collect(self) -> list[Detections]:
        return self.backend.collect_in(self.context, self.inner.collect)


class Passes:
    """`on_frame` hears of each measured frame."""

    def __init__(
        self, backend: Backend, settings: Settings, workload: Workload, on_frame: Callable[[], object]
    ) -> None:
        self._backend, self._settings, self._workload = backend, settings, workload
        self._recording, self._on_frame = RecordingBackend(backend), on_frame
        self._feeds: list[Feed] = []
        # Each GPU slot captures its graph once the engine has run plainly.
        self._warm_up = max(8, 2 * backend.depth)
        self.last_frame: Frame | None = None

    @contextmanager
    def arriving(self, paced: bool, fps: float | None) -> Iterator[Iterator[Result]]:
        """The results for `latency`. Cameras stay open from one pass to the next."""
        workload, lost = self._workload, threading.Event()
        self._feeds = [*workload.cameras]
        if paced:
            self._feeds += [PacedFeed(recorded, fps) for recorded in workload.as_cameras()]
        elif workload.has_recordings:
            self._feeds.append(LockstepFeed(workload.recorded()))
        reasons: list[str] = []

        def on_state(name: str, state: str, reason: str) -> None:
            if state == "down":
                reasons.append(f"{name}: {reason}")
                lost.set()

        def results() -> Iterator[Result]:
            while True:
                if isinstance(self._feeds[0], LockstepFeed):
                    self._feeds[0].ask()
                feed, result = next(scheduled, (None, None))
                if feed is None or result is None:
                    reason = reasons[0] if reasons else "The source ended"
                    raise InputError(f"{reason}. A profile needs every camera up from start to end.")
                if feed.period_s is None:
                    raise InputError(f"{feed.name}: this is a recording. Download it, and profile the file.")
                yield result

        for camera in workload.cameras:
            camera.listeners.append(on_state)
        lanes = [Lane(feed, self._settings) for feed in self._feeds]
        with closing(Scheduler(cast(Backend, self._recording), lanes).results(stopping=lost)) as scheduled:
            yield results()

    def latency(self, results: Iterator[Result], count: int, traced: bool) -> tuple[list[FrameTiming], Rate]:
        self._recording.traced = traced
        for done, _ in enumerate(results, 1):
            if done >= self._warm_up * len(self._feeds) and all(feed.captured for feed in self._feeds):
                break
        timings, start_s, dropped = [], time.monotonic(), self._dropped()
        for result in itertools.islice(results, count):
            timings.append(frame_timing(result, self._recording.last_spans))
            self.last_frame = result.frame
            self._on_frame()
        dropped = self._dropped() - dropped
        return timings, Rate(count, start_s, time.monotonic(), count + dropped, dropped)

    def throughput(self, count: int, least_s: float) -> Rate:
        """With reading and inference overlapped. Filling and draining the pipeline are counted in."""
        with closing(self._workload.recorded()) as recorded:
            for _ in self._overlapped(itertools.islice(recorded, self._warm_up * self._backend.batch)):
                pass
            start_s, done = time.monotonic(), 0
            wanted = itertools.takewhile(
                lambda index: index < count or time.monotonic() < start_s + least_s, itertools.count()
            )
            for _ in self._overlapped(next(recorded) for _ in wanted):
                done, end_s = done + 1, time.monotonic()
                self._on_frame()
        return Rate(done, start_s, end_s, done, 0)

    def _overlapped(self, frames: Iterator[Frame]) -> Iterator[object]:
        return Scheduler(self._backend, [Lane(RecordedFeed(frames), self._settings)]).results()

    def _dropped(self) -> int:
        return sum(feed.dropped for feed in self._feeds)


def frame_timing(result: Result, backend_spans: list[Span]) -> FrameTiming:
    frame, arrived_s, end_s = result.frame, result.arrived_s, time.monotonic()
    captured_s = arrived_s - (frame.decode_s or 0)
    spans = [
        Span("total", captured_s, end_s, "frames"),
        *([] if frame.decode_s is None else [Span("decode", captured_s, arrived_s, "frames")]),
        Span("queue", arrived_s, arrived_s + result.wait_ms / 1000, "frames"),
    ]
    return FrameTiming(frame.source, frame.size, len(result.detections), spans + backend_spans)
