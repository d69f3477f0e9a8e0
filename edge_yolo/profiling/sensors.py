"""Sampling power, clocks and memory while frames run."""

import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, Protocol

_PERIOD_S = 0.1


class Reading(NamedTuple):
    """None: the hardware did not say."""

    watts: float | None = None
    gpu_mhz: float | None = None
    cpu_mhz: float | None = None
    temperature_c: float | None = None
    memory_mb: float | None = None  # what the GPU draws on, in use by all programs
    throttling: tuple[str, ...] = ()


class Sensors(Protocol):
    name: str
    power_source: str  # what the watts cover
    power_mode: str | None
    gpu_max_mhz: float | None
    is_jetson: bool

    def read(self) -> Reading: ...

    def close(self) -> None: ...


class Samples:
    def __init__(self, sensors: Sensors | None) -> None:
        self.readings: list[tuple[float, Reading]] = []
        self._sensors, self._resident_mb = sensors, list[float]()
        self._earlier_peak_mb = _process_mb("VmHWM")

    def take(self) -> None:
        if self._sensors:
            self.readings.append((time.monotonic(), self._sensors.read()))
        # The kernel's peak is exact, but may date from a build. Then the samples have to do.
        peak_mb = _process_mb("VmHWM")
        if resident_mb := _process_mb("VmRSS") if peak_mb == self._earlier_peak_mb else peak_mb:
            self._resident_mb.append(resident_mb)

    @property
    def peak_memory_mb(self) -> float | None:
        return max(self._resident_mb, default=None)


@contextmanager
def sampling(sensors: Sensors | None) -> Iterator[Samples]:
    samples, stopping = Samples(sensors), threading.Event()

    def keep_taking() -> None:
        while not stopping.wait(_PERIOD_S):
            samples.take()

    thread = threading.Thread(target=keep_taking, name="edge-yolo-sensors", daemon=True)
    samples.take()
    thread.start()
    try:
        yield samples
    finally:
        stopping.set()
        thread.join()
    samples.take()


def kernel_text(path: Path) -> str:
    """Empty if the file is missing or for root alone, or its sensor is powered down."""
    try:
        return (path.read_bytes() or b"").decode(errors="replace").strip()  # EAGAIN reads as None
    except OSError:
        return ""


def listed_mb(path: Path, key: str) -> float | None:
    """From a file like /proc/meminfo."""
    found = re.search(rf"^{key}:\s*(\d+) kB", kernel_text(path), re.MULTILINE)
    return int(found[1]) * 1024 / 1e6 if found else None


def _process_mb(key: str) -> float | None:
    return listed_mb(Path("/proc/self/status"), key)
