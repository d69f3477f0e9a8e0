"""Sampling power, clocks and memory while frames run, and reading a Jetson's from sysfs."""

import math
import platform
import re
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, NamedTuple, Protocol

from edge_yolo.system import machine
from edge_yolo.system.machine import kernel_text, listed_bytes

_PERIOD_S = 0.1

Throttling = Literal["heat", "over-current", "the power limit"]


class Reading(NamedTuple):
    """None: the hardware did not say."""

    watts: float | None = None
    gpu_mhz: float | None = None
    cpu_mhz: float | None = None
    temperature_c: float | None = None
    memory_mb: float | None = None  # what the GPU draws on, in use by all programs
    throttling: tuple[Throttling, ...] = ()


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


def processor_name() -> str:
    named = re.search(r"^model name\s*: (.+)", kernel_text(Path("/proc/cpuinfo")), re.MULTILINE)
    return named[1] if named else platform.machine()


def _process_mb(key: str) -> float | None:
    return listed_bytes("/proc/self/status", key) / 1e6 or None


# Where a board has one of these rails, every other rail lies behind it.
_INPUT_RAILS = ("VIN", "VDD_IN")
# An unconnected channel, the driver's own sum, and AGX Orin's memory rail, which is part of VIN_SYS_5V0.
_NOT_ADDED = re.compile(r"NC|sum of .*|VDDQ_VDD2_1V8AO|")
_THERMAL_LIMITS = re.compile(r"(cpufreq|devfreq)-.*|.*-throttle-alert")


class JetsonSensors:
    """Devices are found by name, since their numbers change."""

    is_jetson = True

    def __init__(self) -> None:
        root = machine.ROOT
        self.name = machine.board_name()
        self.power_mode = mode.name if (mode := machine.power_mode()) else None
        self._rails = _rails(root)
        self.power_source = " + ".join(self._rails)
        self._gpus = machine.gpu_clock_folders()
        self.gpu_max_mhz = _highest((gpu / "max_freq" for gpu in self._gpus), 1e6)
        self._cpus = list(root.glob("sys/devices/system/cpu/cpufreq/policy*/scaling_cur_freq"))
        self._zones = [
            zone / "temp"
            for zone in root.glob("sys/class/thermal/thermal_zone*")
            if re.match("cpu|gpu|soc|tj", kernel_text(zone / "type"), re.IGNORECASE)
        ]
        self._limits = [
            device / "cur_state"
            for device in root.glob("sys/class/thermal/cooling_device*")
            if _THERMAL_LIMITS.fullmatch(kernel_text(device / "type"))
        ]
        self._surges = {path: _number(path) for path in root.glob("sys/class/hwmon/hwmon*/oc?_event_cnt")}

    def read(self) -> Reading:
        total, available = (listed_bytes("proc/meminfo", f"Mem{key}") / 1e6 for key in ("Total", "Available"))
        causes: dict[Throttling, bool] = {
            "heat": any(map(_number, self._limits)),
            "over-current": self._surged(),
        }
        return Reading(
            self._watts(),
            _highest((gpu / "cur_freq" for gpu in self._gpus), 1e6),
            _highest(self._cpus, 1e3),
            _highest(self._zones, 1e3),
            total - available if total and available else None,
            tuple(cause for cause, active in causes.items() if active),
        )

    def close(self) -> None:
        """Nothing stays open."""

    def _watts(self) -> float | None:
        """A sum that lacks a rail would be too low, so it is none at all."""
        watts = []
        for files in self._rails.values():
            factors = [value for value in map(_number, files) if value is not None]
            if len(factors) < len(files):
                return None
            watts.append(math.prod(factors) / 1e6)
        return sum(watts) if watts else None

    def _surged(self) -> bool:
        """The counters run from boot, and each event is over long before the next reading."""
        before, self._surges = self._surges, {path: _number(path) for path in self._surges}
        return any((self._surges[path] or 0) > count for path, count in before.items() if count is not None)


def _rails(root: Path) -> dict[str, tuple[Path, ...]]:
    """The rails that add up to the board's power, each with the files whose product is its microwatts."""
    rails: dict[str, tuple[Path, ...]] = {}
    for monitor in sorted(root.glob("sys/class/hwmon/hwmon*")):
        chip = kernel_text(monitor / "name")
        if chip == "ina238":  # at the input of Thor's carrier board
            rails["VIN"] = (monitor / "power1_input",)
        for channel in (1, 2, 3) if chip == "ina3221" else ():
            label = kernel_text(monitor / f"in{channel}_label")
            if not _NOT_ADDED.fullmatch(label):
                rails[label] = monitor / f"in{channel}_input", monitor / f"curr{channel}_input"
    return next(({name: rails[name]} for name in _INPUT_RAILS if name in rails), rails)


def _number(path: Path) -> int | None:
    text = kernel_text(path)
    return int(text) if re.fullmatch(r"-?\d+", text) else None


def _highest(paths: Iterable[Path], per_unit: float) -> float | None:
    return max((value / per_unit for value in map(_number, paths) if value is not None), default=None)
