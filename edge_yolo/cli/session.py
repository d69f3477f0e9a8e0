"""What `detect` and `run` share: a scheduler's results go to the sinks until they end or a signal comes."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from edge_yolo.cli.output import counted, printable
from edge_yolo.core.errors import require_extra
from edge_yolo.core.log import log
from edge_yolo.core.settings import MAX_CANDIDATES
from edge_yolo.service.delivery import delivered
from edge_yolo.service.page.access import Access
from edge_yolo.service.sinks.sink import Sink
from edge_yolo.streaming.result import Report
from edge_yolo.streaming.scheduler import Scheduler
from edge_yolo.streaming.zones import Surveyor


@dataclass
class Session:
    stack: ExitStack
    persistent: bool = False  # a sink that cannot write is tried again, and does not end the run
    sinks: list[Sink] = field(default_factory=list)
    surveyors: dict[str, Surveyor] = field(default_factory=dict)
    signalled: bool = False
    frame_count: int = 0
    _warned: set[str] = field(default_factory=set)

    def add(self, sink: Sink) -> None:
        self.sinks.append(self.stack.enter_context(closing(sink)))

    def serve(self, access: Access, model: str) -> None:
        require_extra("serve", "The live page", "aiohttp", "prometheus_client")
        from edge_yolo.service.page.server import PageSink

        self.add(PageSink(access, Path(model).name))

    def run(
        self, scheduler: Scheduler, duration_s: float | None, progress: Callable[[int], None] | None = None
    ) -> str:
        """Gives a summary."""
        stopping, started_s, done, objects = threading.Event(), time.perf_counter(), 0, 0
        reports = delivered(scheduler, self.sinks, self.surveyors, stopping, duration_s, self.persistent)
        with _stopped_by_signals(stopping) as signals, closing(reports):
            for done, report in enumerate(reports, 1):
                self._warn_of_limits(report)
                objects += len(report.result.detections)
                if progress:
                    progress(done)
        self.signalled, self.frame_count = bool(signals), done
        seconds, dropped = time.perf_counter() - started_s, sum(feed.dropped for feed in scheduler.feeds)
        summary = f"{counted(objects, 'detection')} in {counted(done, 'frame')}"
        summary += f", {seconds:.1f} s ({done / seconds:.1f} frames/s)"
        return summary + (f", {dropped} dropped for newer ones" if dropped else "")

    def _warn_of_limits(self, report: Report) -> None:
        found, frame = report.result.detections, report.result.frame
        for key, reached, advice in (
            ("capped", found.capped, f"reached {len(found)} boxes; raise --max-det to get more"),
            ("overflowed", found.overflowed, f"had over {MAX_CANDIDATES} candidates; raise --conf"),
        ):
            if reached and key not in self._warned:
                self._warned.add(key)
                place = f"{printable(frame.source)}, frame {frame.index}"
                log.warning(
                    '%s %s. The best were kept. JSON marks every such frame "%s".', place, advice, key
                )


@contextmanager
def _stopped_by_signals(stopping: threading.Event) -> Iterator[list[int]]:
    """The first signal only asks, so every sink ends on the same frame. A later Ctrl-C interrupts."""
    received: list[int] = []

    def on_signal(number: int, frame: object) -> None:
        if received and number == signal.SIGINT:
            raise KeyboardInterrupt
        received.append(number)
        if len(received) == 1 and not stopping.is_set():
            stopping.set()

    with ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                restore.callback(signal.signal, number, signal.signal(number, on_signal))
        yield received
