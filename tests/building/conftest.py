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


@pytest.fixture
def bugs(simulated_gpu, monkeypatch):
    """Functions of a Build that the double of TensorRT calls in each build; see its _bugs.py."""
    monkeypatch.setattr(simulated_gpu.tensorrt._bugs, "active", [])
    return simulated_gpu.tensorrt._bugs.active


@pytest.fixture
def builds(bugs):
    """Each build from now on."""
    seen = []
    bugs.append(seen.append)
    return seen
