import importlib.util

import pytest

from edge_yolo.system import machine
from tests.exports import save_export
from tests.simgpu.fixtures import unavailable


@pytest.fixture
def rtx():
    """The real TensorRT-RTX, building with no GPU."""
    if machine.gpu_present() or importlib.util.find_spec("tensorrt"):
        pytest.skip("this machine builds for its GPU; see scripts/check_gpu.sh")
    if not importlib.util.find_spec("tensorrt_rtx"):
        unavailable("real engines need the rtx extra")


@pytest.fixture
def model(tmp_path):
    """A small YOLOv8 export of 96x128, fixed at one frame."""
    return save_export(tmp_path / "model.onnx", metadata={"names": "['a', 'b', 'c']"})
