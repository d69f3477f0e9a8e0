import pytest

from edge_yolo import Detector
from edge_yolo.backends.gpu.engine.plugin import find_headers
from edge_yolo.core.errors import SetupError
from edge_yolo.media.scene import scene_frames
from tests.backends.backends import assert_same, check_graph_replay, gpu_backend
from tests.backends.contract import BackendContract
from tests.backends.real_photos import MODELS, check_real_photos

# TensorRT sums in another order than ONNX Runtime, which tips a few boxes over a threshold.
FP32 = {"box_px": 1.0, "score": 0.005, "borderline": 0.03}


class TestHardware(BackendContract):
    tolerance = FP32

    @pytest.fixture
    def open_backend(self, hardware):
        return lambda model, fit, batch: gpu_backend(hardware, model, fit, batch)


@pytest.mark.parametrize("name", MODELS)
def test_real_photos(hardware, name):
    check_real_photos(hardware, name, **FP32)


def test_a_graph_is_captured_and_replays_host_and_device_frames_alike(hardware):
    check_graph_replay(hardware)


def test_the_plugin_gives_the_kernels_boxes(hardware):
    try:
        find_headers()
    except SetupError as error:
        pytest.skip(str(error))
    frames = [frame for frame, _ in scene_frames(seed=5, count=3)] * 3
    results = []
    for post in ("kernel", "plugin"):
        with Detector(
            "demo", backend="tensorrt", precision="fp32", post=post, fit=False, batch=2
        ) as detector:
            results.append(detector(frames))
    for expected, found in zip(*results, strict=True):
        assert len(found)
        assert_same(found, expected, **FP32)
