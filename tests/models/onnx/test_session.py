import os
import subprocess
import sys

import pytest

CONFINED = """
import os, pathlib
import onnxruntime.datasets
from edge_yolo.models.onnx.session import open_session
session = open_session(pathlib.Path(onnxruntime.datasets.get_example("sigmoid.onnx")).read_bytes())
print(session.get_session_options().intra_op_num_threads)
print(len({core for thread in os.listdir("/proc/self/task") for core in os.sched_getaffinity(int(thread))}))
"""


@pytest.mark.skipif(sys.platform != "linux" or os.cpu_count() < 2, reason="needs Linux and two cores")
def test_a_session_keeps_to_the_cores_that_taskset_allows():
    command = ["taskset", "--cpu-list", str(min(os.sched_getaffinity(0))), sys.executable, "-c", CONFINED]
    assert subprocess.check_output(command, text=True).split() == ["1", "1"]
