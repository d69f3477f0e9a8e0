"""Calling the product on the emulated Jetson CPU that scripts/test_arm_setup.sh makes."""

import os
import pickle
import platform
import subprocess
from pathlib import Path

from tests.simgpu.fixtures import unavailable

ON_ARM = platform.machine() in ("aarch64", "arm64")
ROOT = Path(__file__).parents[1]
PYTHON = ROOT / f".cache/jetpack{os.environ.get('JETPACK', 6)}/bin/python"

_WORKER = """
import pickle, sys
function, calls = pickle.load(sys.stdin.buffer)
pickle.dump([function(*arguments) for arguments in calls], sys.stdout.buffer)
"""


def on_arm(function, calls):
    """What `function` returns there for each tuple of arguments."""
    if not PYTHON.exists():
        unavailable("the emulated Jetson CPU needs scripts/test_arm_setup.sh")
    job = pickle.dumps((function, calls), protocol=4)  # NumPy 1.26 cannot read NumPy 2's protocol 5
    return pickle.loads(subprocess.check_output([PYTHON, "-c", _WORKER], input=job, cwd=ROOT))
