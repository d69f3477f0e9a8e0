"""What `detect` and `run` share: a pipeline runs until it ends or a signal comes."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from edge_yolo.cli.output import counted, printable
from edge_yolo.core.errors import EdgeYoloError, InputError
from edge_yolo.core.log import log
from edge_yolo.core.settings import MAX_CANDIDATES
from edge_yolo.media.sources import OnError
from edge_yolo.service.pipeline import Pipeline
from edge_yolo.streaming.result import Result


class Outcome(NamedTuple):
    summary: str
    frames: int
    signalled: bool


def run_to_end(
    pipeline: Pipeline, progress: Callable[[int], None] | None = None, on_fault: OnError | None = None
) -> Outcome:
    """`on_fault` is told of each camera and sink that is not healthy at the end."""
    started_s, done, objects, classified, warned = time.perf_counter(), 0, 0, 0, set[str]()
    with _stopped_by_signals(pipeline) as signals, pipeline:
        for done, result in enumerate(pipeline, 1):
            _warn_of_limits(result, warned)
            objects += len(result.detections)
            classified += result.detections.classes is not None
            if progress:
                progress(done)
    if on_fault:
        _report_faults(pipeline, bool(signals), on_fault)
    seconds, dropped = time.perf_counter() - started_s, sum(lane.feed.dropped for lane in pipeline.lanes)
    summary = f"{counted(objects, 'detection')} in {counted(done, 'frame')}"
    if done and classified == done:
        summary = f"{counted(done, 'frame')} classified"
    summary += f", {seconds:.1f} s ({done / seconds:.1f} frames/s)"
    return Outcome(summary + (f", {dropped} dropped for newer ones" if dropped else ""), done, bool(signals))


def _report_faults(pipeline: Pipeline, signalled: bool, on_fault: OnError) -> None:
    """A signal is how cameras end, so it is no failure that one was down then. A sink has lost results."""
    silent = {lane.feed.name for lane in pipeline.lanes if not lane.feed.captured}
    for fault in pipeline.faults:
        if fault.kind == "sink":
            on_fault(InputError(f"{fault.name} was failing at the end: {fault.cause}."))
        elif not signalled:
            what = "no frame came" if fault.name in silent else "it was down at the end"
            on_fault(InputError(f"{fault.name}: {what}: {fault.cause}."))


def _warn_of_limits(result: Result, warned: set[str]) -> None:
    found, frame = result.detections, result.frame
    for key, reached, advice in (
        ("capped", found.capped, f"reached {len(found)} boxes; raise --max-det to get more"),
        ("overflowed", found.overflowed, f"had over {MAX_CANDIDATES} candidates; raise --conf"),
    ):
        if reached and key not in warned:
            warned.add(key)
            place = f"{printable(frame.source)}, frame {frame.index}"
            log.warning('%s %s. The best were kept. JSON marks every such frame "%s".', place, advice, key)


@contextmanager
def _handling(handler: Callable[[int, object], None], *numbers: int) -> Iterator[None]:
    with ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():
            for number in numbers:
                restore.callback(signal.signal, number, signal.signal(number, handler))
        yield


@contextmanager
def _stopped_by_signals(pipeline: Pipeline) -> Iterator[list[int]]:
    """The first signal only asks, so every sink ends on the same frame. A later Ctrl-C interrupts."""
    received: list[int] = []

    def on_signal(number: int, frame: object) -> None:
        if received and number == signal.SIGINT:
            raise KeyboardInterrupt
        received.append(number)
        pipeline.stop()

    # A terminal that hangs up ends the run too, unless nohup or `run` has another use for that.
    hangup = [signal.SIGHUP] if signal.getsignal(signal.SIGHUP) is signal.SIG_DFL else []
    with _handling(on_signal, signal.SIGINT, signal.SIGTERM, *hangup):
        yield received


@contextmanager
def reloaded_on_hangup(open_pipeline: Callable[[], Pipeline]) -> Iterator[Pipeline]:
    """A SIGHUP that comes while the pipeline opens, which may take minutes, is served afterwards."""
    opened: Future[Pipeline] = Future()

    def reload() -> None:
        try:
            opened.result().reload()
            log.info("the pipeline file was reloaded")
        except EdgeYoloError as error:
            log.error("The pipeline goes on as it was. %s", printable(str(error)))

    with _handling(lambda *_: threading.Thread(target=reload, daemon=True).start(), signal.SIGHUP):
        opened.set_result(open_pipeline())
        yield opened.result()
