"""The contract on the CPU, and on a GPU with the double of TensorRT. tests/gpu runs it with the real one."""

from functools import partial

import pytest

from edge_yolo.backends.cpu.backend import CpuBackend
from edge_yolo.backends.cpu.rewrites import plan_for_cpu
from tests.backends.backends import gpu_backend
from tests.backends.contract import BackendContract
from tests.simgpu.simulation import Simulation


class TestCpu(BackendContract):
    @pytest.fixture
    def open_backend(self):
        return lambda model, fit, batch: CpuBackend(plan_for_cpu(model), model.spec, fit)


class TestGpu(BackendContract):
    @pytest.fixture(params=["desktop", "jetson"])
    def open_backend(self, request, gpu, device):
        device.integrated = request.param == "jetson"
        if isinstance(gpu, Simulation):
            gpu.controls.reverse_threads = device.integrated
        return partial(gpu_backend, device)
