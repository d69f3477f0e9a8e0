"""The only import of ONNX Runtime, which on Arm can abort the process if some CPU cores are switched off."""

import functools
import os
import platform
import subprocess
import sys
from pathlib import Path
from typing import Any

from edge_yolo.core.errors import SetupError
from edge_yolo.system.machine import fastest_power_mode

OFFLINE_CORES = Path("/sys/devices/system/cpu/offline")

_TRIAL = """
import resource
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
import onnxruntime.datasets
onnxruntime.InferenceSession(onnxruntime.datasets.get_example("sigmoid.onnx"))
"""


@functools.cache
def load_onnxruntime() -> Any:
    """Jetson power modes switch cores off, and ONNX Runtime 1.23 then indexes past its table of them.

    Whether that is fatal depends on the release and on which cores they are, so another process tries first.
    """
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or recent wheels report to Microsoft
    if (cores := _offline_cores()) and _trial_crashes():
        mode = fastest_power_mode()
        on_jetson = f" (or: sudo nvpmodel -m {mode.number})" if mode else ""
        raise SetupError.with_fix(
            f"ONNX Runtime, which checks builds and runs the CPU backend, crashes while CPU cores {cores} "
            "are switched off",
            f"Switch them on with: echo 1 | sudo tee /sys/devices/system/cpu/cpu*/online{on_jetson}. "
            "An engine that is already built does not need that.",
        )
    import onnxruntime

    return onnxruntime


def _offline_cores() -> str:
    on_arm = platform.machine() == "aarch64" and OFFLINE_CORES.is_file()
    return OFFLINE_CORES.read_text().strip() if on_arm else ""


def _trial_crashes() -> bool:
    return subprocess.run([sys.executable, "-c", _TRIAL], capture_output=True).returncode < 0
