"""Stage times by CUDA events. They go into the graph, so no stage includes Python's time to launch it."""

import time
from ctypes import c_float, c_int, c_void_p
from itertools import pairwise

from edge_yolo.backends.gpu.cuda.driver import call
from edge_yolo.backends.gpu.cuda.streams import Stream
from edge_yolo.core.tracing import Recorder, Span, listening

_AS_GRAPH_NODE = 1  # CU_EVENT_RECORD_EXTERNAL, which only a capture accepts


class Timeline:
    """One slot's events, if a profiler listens. Every launch passes the same points in the same order."""

    def __init__(self) -> None:
        self._recorder: Recorder | None = None
        self._events: dict[str, c_void_p] = {}
        self._started_s = 0.0

    @property
    def recording(self) -> bool:
        return self._recorder is not None

    def start(self, idle: Stream) -> None:
        """An idle stream reaches its event at once, which ties the GPU's clock to ours."""
        self._recorder = listening.get()
        if self._recorder:
            self.passed("start", idle)
            self._started_s = time.monotonic()

    def passed(self, stage: str, stream: Stream) -> None:
        """The work queued since the previous point was this stage."""
        if not self._recorder:
            return
        if stage not in self._events:
            event = c_void_p()
            call("cuEventCreate", event, 0)
            self._events[stage] = event
        capturing = c_int()
        call("cuStreamIsCapturing", stream.handle, capturing)
        call("cuEventRecordWithFlags", self._events[stage], stream.handle, _AS_GRAPH_NODE if capturing else 0)

    def report(self, uploaded: bool) -> None:
        """Once the launch has finished. The wait for its turn on the engine's stream is no stage."""
        assert self._recorder
        moments = [(stage, self._moment_s(event)) for stage, event in self._events.items()]
        self._recorder.spans += [
            Span(stage, start_s, end_s, "GPU upload" if stage == "upload" else "GPU")
            for (_, start_s), (stage, end_s) in pairwise(moments)
            if stage != "wait" and (uploaded or stage != "upload")
        ]

    def close(self) -> None:
        while self._events:
            call("cuEventDestroy_v2", self._events.popitem()[1])

    def _moment_s(self, event: c_void_p) -> float:
        elapsed_ms = c_float()
        call("cuEventElapsedTime", elapsed_ms, self._events["start"], event)
        return self._started_s + elapsed_ms.value / 1000
