"""Which part of a running service uses the CPU, from each thread's own clock."""

import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from edge_yolo.profiling import loopback

CAMERAS, DETECTOR, STAND_INS, OTHER = "receiving and decoding", "detector", "stand-ins", "other"

_SCHEDULER = "scheduling, and handing to sinks"
_OUTLET = "edge-yolo-output"
_PARTS = {  # by how a thread's name begins
    **dict.fromkeys(("edge-yolo-read", "edge-yolo-watchdog"), CAMERAS),
    **dict.fromkeys(("edge-yolo-page", "edge-yolo-draw"), "sink: the page"),
    "edge-yolo-cpu": DETECTOR,
    "edge-yolo-mqtt": "sink: MQTT",
    loopback.THREAD: STAND_INS,
}
_TASKS = Path("/proc/self/task")


class CpuMeter:
    """For the scheduler's thread. Where Linux does not list the other threads, their time is OTHER."""

    def __init__(self) -> None:
        self._spent_s: defaultdict[str, float] = defaultdict(float)
        self._read_s: dict[int, float] = {}  # each thread's clock at the last reading
        self._detectors = set[int]()

    def note_detector_threads(self) -> None:
        """Before any camera starts, a library's threads are ONNX Runtime's or the GPU driver's."""
        self._detectors = {int(task.name) for task in _TASKS.glob("*")}

    @contextmanager
    def charging(self, part: str) -> Iterator[None]:
        began_s = time.thread_time()
        try:
            yield
        finally:
            took_s = time.thread_time() - began_s
            self._spent_s[part] += took_s
            self._spent_s[_SCHEDULER] -= took_s

    def read(self) -> dict[str, float]:
        """Seconds so far. A thread that ends takes its clock with it, so read often."""
        names = {thread.native_id: thread.name for thread in threading.enumerate()}
        own = threading.get_native_id()
        self._advance(own, time.thread_time(), _SCHEDULER)
        for task in _TASKS.glob("*"):
            with suppress(OSError):  # it has just ended
                if (number := int(task.name)) != own:
                    clock_s = time.clock_gettime(~number << 3 | 6)  # Linux's id for that thread's clock
                    self._advance(number, clock_s, self._part(task, names.get(number, "")))
        return self._spent_s | {
            OTHER: self._spent_s[OTHER] + time.process_time() - sum(self._spent_s.values())
        }

    def _advance(self, thread: int, clock_s: float, part: str) -> None:
        self._spent_s[part] += clock_s - self._read_s.get(thread, 0)
        self._read_s[thread] = clock_s

    def _part(self, task: Path, name: str) -> str:
        if name.startswith(_OUTLET):
            return f"sink: {name.removeprefix(_OUTLET).strip() or 'any'}"
        if part := next((part for start, part in _PARTS.items() if name.startswith(start)), None):
            return part
        if int(task.name) in self._detectors:
            return OTHER if name else DETECTOR
        # FFmpeg and GStreamer name their threads. An encoder's and OpenCV's keep the process's name.
        return OTHER if (task / "comm").read_bytes() == (_TASKS.parent / "comm").read_bytes() else CAMERAS
