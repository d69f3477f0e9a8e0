"""However a program ends, pycuda neither aborts nor complains."""

import signal
from pathlib import Path

import pytest

OPENING = """
import os, signal, sys, threading
from edge_yolo.backends.gpu.availability import open_device
from edge_yolo.core.errors import SetupError
from edge_yolo.core.settings import Settings
from edge_yolo.backends.gpu.cuda.device import Device
from tests.backends.backends import gpu_backend, picture, small_model

device, frames = Device(), [picture()] * 5
backend = gpu_backend(device, small_model())
pending = backend.submit(frames, Settings())
"""

ENDINGS = {
    "an exception, with a thread still detecting": (
        """
def camera():
    try:
        while True:
            backend.detect(frames, Settings())
    except ValueError:
        pass
threading.Thread(target=camera, daemon=True).start()
backend.detect(frames, Settings())
raise KeyError("ours")
""",
        1,
        "KeyError: 'ours'",
    ),
    "Ctrl-C": (
        """
threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
while True:
    backend.detect(frames, Settings())
""",
        -signal.SIGINT,
        "KeyboardInterrupt",
    ),
    "Ctrl-C just after the context was pushed": (
        "device._context.push()\nraise KeyboardInterrupt",
        -signal.SIGINT,
        "KeyboardInterrupt",
    ),
    "a forked child that tries the GPU and exits normally": (
        """
if not os.fork():
    for attempt in (lambda: backend.detect(frames, Settings()), pending.collect, Device, open_device):
        try:
            attempt()
            os._exit(9)
        except SetupError as error:
            message = str(error)
            assert "spawn" in message
    backend.close()
    print(message, file=sys.stderr)
    sys.exit()
assert os.wait()[1] == 0 and len(pending.collect()) == 5
""",
        0,
        "first Detector after the fork.",
    ),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_clean_exit(gpu, ending):
    code, status, last_words = ENDINGS[ending]
    done = gpu.run("-c", OPENING + code, cwd=Path(__file__).parents[3])
    assert done.returncode == status, done.stderr
    assert done.stderr.strip().endswith(last_words), done.stderr
    assert "pycuda" not in done.stderr.lower().replace("pycuda()", "")


def test_a_worker_forked_after_another_library_started_cuda_is_told_so(gpu):
    script = """
import ctypes, multiprocessing
from edge_yolo.backends.gpu.availability import open_device
ctypes.CDLL("libcuda.so.1").cuInit(0)
multiprocessing.get_context("fork").Process(target=open_device).start()
"""
    assert gpu.run("-c", script).stderr.strip().endswith("first Detector after the fork.")
