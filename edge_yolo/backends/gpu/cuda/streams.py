"""Streams, events, CUDA graphs and stage times. Everything here needs the device to be current."""

import gc
import threading
import time
from collections.abc import Callable
from ctypes import c_float, c_int, c_void_p
from itertools import pairwise
from typing import Any

from edge_yolo.backends.gpu.cuda.device import call, pycuda
from edge_yolo.core.tracing import Recorder, Span, listening

_NON_BLOCKING = 1
_BLOCKING_SYNC, _DISABLE_TIMING = 1, 2
_THREAD_LOCAL = 1

# Allocating or freeing may wait for the whole device, which would spoil a capture on another thread.
capture_lock = threading.RLock()


class Stream:
    """Non-blocking, so that others' use of the default stream neither stalls it nor spoils a capture."""

    def __init__(self) -> None:
        self.raw: Any = pycuda().Stream(_NON_BLOCKING)
        self.handle: int = self.raw.handle
        self._marker = c_void_p()
        call("cuEventCreate", self._marker, _DISABLE_TIMING)

    def follow(self, other_handle: int) -> None:
        """Make later work here wait for what is now queued on another stream, whoever made that."""
        call("cuEventRecord", self._marker, other_handle)
        call("cuStreamWaitEvent", self.handle, self._marker, 0)

    def wait(self) -> None:
        self.raw.synchronize()

    def close(self) -> None:
        # pycuda frees on the last reference, and can only do so while the context is current.
        self.raw = None
        call("cuEventDestroy_v2", self._marker)


class Event:
    """A wait for it spins, which answers soonest, unless it `sleeps`."""

    def __init__(self, sleeps: bool) -> None:
        self._raw = pycuda().Event(_DISABLE_TIMING | (_BLOCKING_SYNC if sleeps else 0))

    def record(self, stream: Stream) -> None:
        self._raw.record(stream.raw)

    def wait(self) -> None:
        self._raw.synchronize()

    def close(self) -> None:
        self._raw = None


class Graph:
    """What `enqueue` puts on the stream, recorded and not run. Its pointers and sizes are frozen."""

    def __init__(self, stream: Stream, enqueue: Callable[[], None]) -> None:
        self._stream = stream.handle
        self._executable = c_void_p()
        recording = c_void_p()
        with capture_lock:
            # A pycuda object that is collected now would free its memory, which a capture forbids.
            was_collecting = gc.isenabled()
            gc.disable()
            try:
                _capture(stream, enqueue, recording)
                call("cuGraphInstantiateWithFlags", self._executable, recording, 0)
            finally:
                if recording:
                    call("cuGraphDestroy", recording)
                if was_collecting:
                    gc.enable()

    def launch(self) -> None:
        call("cuGraphLaunch", self._executable, self._stream)

    def close(self) -> None:
        call("cuGraphExecDestroy", self._executable)


def _capture(stream: Stream, enqueue: Callable[[], None], recording: c_void_p) -> None:
    try:
        call("cuStreamBeginCapture_v2", stream.handle, _THREAD_LOCAL)
        enqueue()
    finally:
        call("cuStreamEndCapture", stream.handle, recording)


_AS_GRAPH_NODE = 1  # CU_EVENT_RECORD_EXTERNAL, which only a capture accepts


class StageTimer:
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
