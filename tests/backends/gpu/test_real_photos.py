import pytest

from tests.backends.real_photos import MODELS, check_real_photos


@pytest.mark.parametrize("name", MODELS)
def test_the_gpu_gives_the_cpus_boxes(device, name):
    check_real_photos(device, name)
