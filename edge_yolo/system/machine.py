"""What this machine has, read from files and the driver alone: neither TensorRT nor pycuda is imported."""

import ctypes
import importlib.util
import os
import re
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path("/")
OLDEST_L4T = (36, 4)  # JetPack 6.1, the first with TensorRT 10.3

_NOT_INITIALIZED = 3  # CUDA_ERROR_NOT_INITIALIZED: from cuInit, in a child of a process that had called it
_NO_DEVICE = 100  # CUDA_ERROR_NO_DEVICE
_STUB_LIBRARY = 34  # CUDA_ERROR_STUB_LIBRARY: the toolkit's link-time stand-in, common in containers


def l4t_release() -> tuple[int, int] | None:
    """The Jetson Linux release, such as (36, 4), or None on any other machine."""
    found = re.search(r"R(\d+) .*?REVISION: (\d+)", kernel_text("etc/nv_tegra_release"))
    return (int(found[1]), int(found[2])) if found else None


def is_jetson() -> bool:
    # Containers lack the release file, and some hide the device tree, but each sees one of these.
    return (
        l4t_release() is not None
        or "nvidia,tegra" in kernel_text("proc/device-tree/compatible")
        or (ROOT / "dev/nvmap").exists()
    )


def board_name() -> str:
    return kernel_text("proc/device-tree/model").strip("\0\n") or "Jetson"


class PowerMode(NamedTuple):
    number: int  # as `nvpmodel -m` takes it; boards number their modes differently
    name: str


def power_mode() -> PowerMode | None:
    status = re.search(r"pmode:(\d+)", kernel_text("var/lib/nvpmodel/status"))
    if not status:
        return None
    number = int(status[1])
    return next((m for m in _power_modes() if m.number == number), PowerMode(number, f"mode {number}"))


def fastest_power_mode() -> PowerMode | None:
    """An uncapped mode, MAXN_SUPER before MAXN, and otherwise the one with most watts."""

    def rank(mode: PowerMode) -> tuple[bool, bool, int]:
        watts = re.search(r"(\d+)W", mode.name)
        return "MAXN" in mode.name, "SUPER" in mode.name, int(watts[1]) if watts else 0

    return max(_power_modes(), key=rank, default=None)


def _power_modes() -> list[PowerMode]:
    found = re.findall(r"(?m)^<\s*POWER_MODEL\s+ID=(\d+)\s+NAME=([^\s>]+)", kernel_text("etc/nvpmodel.conf"))
    return [PowerMode(int(number), name) for number, name in found]


def gpu_clock_folders() -> list[Path]:
    """Orin's is 17000000.gpu or .ga10b. Thor's is gpu-gpc-0, beside gpu-nvd-0 for video."""
    clocks = sorted(ROOT.glob("sys/class/devfreq/*"))
    return [path for path in clocks if re.search(r"\.(gpu|ga10b)$|gpu-gpc", path.name)]


def gpu_clock_range_mhz() -> tuple[int, int] | None:
    """What a Jetson's governor may choose from. jetson_clocks makes the two equal."""
    for folder in gpu_clock_folders():
        low, high = (kernel_text(folder / name) for name in ("min_freq", "max_freq"))
        if low.isdecimal() and high.isdecimal():
            return int(low) // 10**6, int(high) // 10**6
    return None


def usable_cores() -> int:
    """Those that this process may run on, as `taskset` or a container limits them."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def gpu_present() -> bool:
    """Whether this process is meant to have an NVIDIA GPU. One with a broken driver counts."""
    status = None if is_jetson() else _driver_status()
    if status is None:
        return is_jetson() or (ROOT / "dev/nvidiactl").exists()
    return status not in (_NO_DEVICE, _STUB_LIBRARY)


def forked_from_cuda() -> bool:
    """Whichever library started it in the parent."""
    import multiprocessing  # here, so that starting on a CPU does not pay for it

    return _driver_status() == _NOT_INITIALIZED and multiprocessing.parent_process() is not None


def driver_fault() -> str | None:
    status = _driver_status()
    if status is None:
        return "the driver's library, libcuda.so.1, cannot be loaded"
    return f"the driver does not start (CUDA error {status})" if status else None


def _driver_status() -> int | None:
    try:
        return int(ctypes.CDLL("libcuda.so.1").cuInit(0))
    except OSError:
        return None


def has_module(name: str) -> bool:
    return name in sys.modules or importlib.util.find_spec(name) is not None


def kernel_text(path: str | Path) -> str:
    """From ROOT. Empty if the file is missing or for root alone, or its sensor is powered down."""
    try:
        return ((ROOT / path).read_bytes() or b"").decode(errors="replace").strip()  # EAGAIN reads as None
    except OSError:
        return ""


def listed_bytes(path: str, key: str) -> int:
    """From a file like /proc/meminfo. 0 if it is not known."""
    found = re.search(rf"(?m)^{key}:\s*(\d+) kB", kernel_text(path))
    return int(found[1]) * 1024 if found else 0
