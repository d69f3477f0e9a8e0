"""What this machine has, read from files and the driver alone: neither TensorRT nor pycuda is imported."""

import ctypes
import importlib.util
import re
import sys
from pathlib import Path

ROOT = Path("/")
OLDEST_L4T = (36, 4)  # JetPack 6.1, the first with TensorRT 10.3

_NOT_INITIALIZED = 3  # CUDA_ERROR_NOT_INITIALIZED: from cuInit, in a child of a process that had called it
_NO_DEVICE = 100  # CUDA_ERROR_NO_DEVICE
_STUB_LIBRARY = 34  # CUDA_ERROR_STUB_LIBRARY: the toolkit's link-time stand-in, common in containers


def l4t_release() -> tuple[int, int] | None:
    """The Jetson Linux release, such as (36, 4), or None on any other machine."""
    found = re.search(r"R(\d+) .*?REVISION: (\d+)", _contents("etc/nv_tegra_release"))
    return (int(found[1]), int(found[2])) if found else None


def is_jetson() -> bool:
    # Containers lack the release file, and some hide the device tree, but each sees one of these.
    return (
        l4t_release() is not None
        or "nvidia,tegra" in _contents("proc/device-tree/compatible")
        or (ROOT / "dev/nvmap").exists()
    )


def board_name() -> str:
    return _contents("proc/device-tree/model").strip("\0\n") or "Jetson"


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


def _contents(relative: str) -> str:
    try:
        return (ROOT / relative).read_text("utf-8", "replace")
    except OSError:
        return ""
