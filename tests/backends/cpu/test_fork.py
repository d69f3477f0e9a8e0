"""A forked child, as gunicorn and multiprocessing make, uses the Detector that it inherits."""

import subprocess
import sys
from pathlib import Path

from tests.backends.backends import small_model_path

SCRIPT = """
import os, signal, sys, threading
from edge_yolo import Detector, InputError
from tests.backends.backends import assert_same, picture

detector, frames = Detector(sys.argv[1], backend="cpu"), [picture(720, 1280, seed) for seed in range(3)]
expected = detector(frames)
detector(frames[0])
gate = threading.Event()
for _ in range(detector.runtime.depth):
    detector.runtime._pool.submit(gate.wait)
pending = detector.runtime.submit(frames, detector.settings)
with detector.runtime._lock:  # as when another thread is in the middle of a call
    child = os.fork()
    if not child:
        signal.alarm(60)
        streamed = [result.detections for result in detector.stream(frames)]
        for found in ([*map(detector, frames)], detector(frames), streamed):
            for one, wanted in zip(found, expected, strict=True):
                assert_same(one, wanted)
        try:
            pending.collect()
        except InputError as error:
            print(error, flush=True)
        detector.close()
        sys.exit()
gate.set()
assert os.waitpid(child, 0)[1] == 0
assert_same(pending.collect()[0], expected[0])
"""


def test_a_child_calls_streams_closes_and_exits():
    command = [sys.executable, "-c", SCRIPT, small_model_path()]
    done = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    assert "before this process was forked" in done.stdout
