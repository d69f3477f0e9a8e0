import os
import subprocess
import sys

import numpy as np
import onnx
import pytest

from edge_yolo.models.onnx.session import open_session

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


@pytest.mark.parametrize("opset", [11, 17, 19])
@pytest.mark.parametrize(("pool", "reduce"), [("MaxPool", np.max), ("AveragePool", np.mean)])
def test_fp16_pools_run_at_every_opset(pool, reduce, opset):
    """YOLOX has MaxPool at opset 11, and YOLOv9 has AveragePool. Only Arm has kernels of its own for them."""
    proto = onnx.parser.parse_model(
        f"""<ir_version: 9, opset_import: ["": {opset}]>
        g (float16[1, 8, 2, 2] x) => (float16[1, 8, 1, 1] y) {{
            before = Conv(x, same)
            pooled = {pool}<kernel_shape = [2, 2]>(before)
            y = Conv(pooled, same)
        }}"""
    )
    same = np.eye(8, dtype=np.float16)[..., None, None]
    proto.graph.initializer.append(onnx.numpy_helper.from_array(same, "same"))
    x = np.arange(32, dtype=np.float16).reshape(1, 8, 2, 2)
    (y,) = open_session(proto.SerializeToString()).run(None, {"x": x})
    np.testing.assert_array_equal(y, reduce(x, axis=(2, 3), keepdims=True))
