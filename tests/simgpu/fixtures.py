"""Fixtures for tests that need a GPU."""

import os
from contextlib import closing

import pytest

from edge_yolo.backends.gpu.cuda.device import Device
from edge_yolo.system.machine import gpu_present
from tests.simgpu.building import missing_parts
from tests.simgpu.simulation import DoubledGpu, Simulation, real_driver_present

pytest.register_assert_rewrite(
    "tests.backends.gpu.cuda.kernel_bench", "tests.backends.backends", "tests.backends.contract"
)


def unavailable(reason):
    """CI has the tools, so there a missing one must not pass for a skip."""
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


@pytest.fixture
def simulated_gpu():
    """A Simulation, in which this process sees one GPU. A broken CUDA or TensorRT rule fails the test."""
    if real_driver_present():
        pytest.skip("a real CUDA driver is loaded; `python -m tests.simgpu.simulation pytest` hides it")
    if missing := missing_parts():
        unavailable(f"the simulated GPU needs {' and '.join(missing)}")
    with Simulation().switched_on() as simulation:
        yield simulation


@pytest.fixture
def gpu(request):
    """The machine's GPU if it has one, and otherwise the simulated one. On both, TensorRT is the double."""
    if not real_driver_present():
        yield request.getfixturevalue("simulated_gpu")
        return
    if not gpu_present():
        pytest.skip("the CUDA driver finds no GPU")
    with DoubledGpu().switched_on() as doubled:
        yield doubled


@pytest.fixture
def device(gpu):
    with closing(Device()) as opened:
        yield opened
