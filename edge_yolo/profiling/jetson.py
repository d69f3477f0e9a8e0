"""A Jetson's power, clocks and throttling, from sysfs. Devices are found by name: their numbers change."""

import math
import re
from collections.abc import Iterable
from pathlib import Path

from edge_yolo.profiling.sensors import Reading, kernel_text, listed_mb
from edge_yolo.system import machine

# Where a board has one of these rails, every other rail lies behind it.
_INPUT_RAILS = ("VIN", "VDD_IN")
# An unconnected channel, the driver's own sum, and AGX Orin's memory rail, which is part of VIN_SYS_5V0.
_NOT_ADDED = re.compile(r"NC|sum of .*|VDDQ_VDD2_1V8AO|")
_THERMAL_LIMITS = re.compile(r"(cpufreq|devfreq)-.*|.*-throttle-alert")


class JetsonSensors:
    is_jetson = True

    def __init__(self) -> None:
        root = self._root = machine.ROOT
        self.name, self.power_mode = machine.board_name(), _power_mode(root)
        self._rails = _rails(root)
        self.power_source = " + ".join(self._rails)
        # Orin's is 17000000.gpu or .ga10b. Thor's is gpu-gpc-0, beside gpu-nvd-0 for video.
        clocks = sorted(root.glob("sys/class/devfreq/*"))
        self._gpus = [path for path in clocks if re.search(r"\.(gpu|ga10b)$|gpu-gpc", path.name)]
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
        total, available = (
            listed_mb(self._root / "proc/meminfo", f"Mem{key}") for key in ("Total", "Available")
        )
        causes = {"heat": any(map(_number, self._limits)), "over-current": self._surged()}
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


def _power_mode(root: Path) -> str | None:
    status = re.search(r"pmode:(\d+)", kernel_text(root / "var/lib/nvpmodel/status"))
    if not status:
        return None
    modes = kernel_text(root / "etc/nvpmodel.conf")
    named = re.search(rf"^<\s*POWER_MODEL\s+ID={int(status[1])}\s+NAME=([^\s>]+)", modes, re.MULTILINE)
    return named[1] if named else f"mode {int(status[1])}"


def _number(path: Path) -> int | None:
    text = kernel_text(path)
    return int(text) if re.fullmatch(r"-?\d+", text) else None


def _highest(paths: Iterable[Path], per_unit: float) -> float | None:
    return max((value / per_unit for value in map(_number, paths) if value is not None), default=None)
