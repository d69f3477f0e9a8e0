"""These tests need a GPU and TensorRT, and never switch the simulation on. scripts/check_gpu.sh runs them."""

from contextlib import closing

import pytest

from edge_yolo.backends.gpu.availability import open_device
from edge_yolo.backends.gpu.engine.bindings import installed_module
from edge_yolo.system.machine import gpu_present


@pytest.fixture
def hardware():
    if not (gpu_present() and installed_module()):
        pytest.skip("needs an NVIDIA GPU and TensorRT")
    with closing(open_device()) as device:
        yield device
