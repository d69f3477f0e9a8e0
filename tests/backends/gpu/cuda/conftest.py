import pytest

from tests.simgpu.simulation import real_driver_present


@pytest.fixture(params=["forward", "reverse"])
def any_order(request, device):
    """The device, with the simulation running its threads in each order. A real GPU picks its own."""
    if not real_driver_present():
        request.getfixturevalue("simulated_gpu").controls.reverse_threads = request.param == "reverse"
    return device
