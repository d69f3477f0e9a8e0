"""Marks in the detector that tell a profiler where each stage begins. Unheard, a mark is one look-up."""

import threading
import time
from contextvars import ContextVar
from typing import Literal, NamedTuple

# In the order in which a frame meets them.
Stage = Literal[
    "decode", "queue", "upload", "letterbox", "network", "box_decode", "nms", "extras", "download", "rescale",
    "merge",
]  # fmt: skip


class Span(NamedTuple):
    stage: str
    start_s: float  # on the monotonic clock
    end_s: float
    track: str  # the thread or GPU stream that did the work


class Recorder:
    """The spans of one submission, from however many threads."""

    def __init__(self) -> None:
        self.spans: list[Span] = []
        self._open: dict[str, tuple[Stage | None, float]] = {}

    def begin(self, stage: Stage | None) -> Stage | None:
        now_s, thread = time.monotonic(), threading.current_thread().name
        ended, since_s = self._open.get(thread, (None, now_s))
        if ended:
            self.spans.append(Span(ended, since_s, now_s, thread))
        self._open[thread] = stage, now_s
        return ended


# Not a global, so that other detectors in the process are neither slowed nor counted.
listening: ContextVar[Recorder | None] = ContextVar("recorder", default=None)


def begin(stage: Stage | None) -> Stage | None:
    """End this thread's stage, which is returned, and begin another or none."""
    recorder = listening.get()
    return recorder.begin(stage) if recorder else None
