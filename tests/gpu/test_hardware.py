import shutil

import pytest

from edge_yolo import Detector, build
from edge_yolo.backends.gpu.engine.manifest import Manifest
from edge_yolo.backends.gpu.engine.plugin import find_headers
from edge_yolo.backends.gpu.engine.store import manifest_path
from edge_yolo.building.check.compare import compare, faults_in
from edge_yolo.building.check.observe import observation
from edge_yolo.building.engine import checked_engine
from edge_yolo.building.recipe import Recipe
from edge_yolo.core.errors import SetupError
from edge_yolo.doctor.self_test import self_test_model
from edge_yolo.media.scene import scene_frames
from tests.backends.backends import assert_same, check_graph_replay, gpu_backend
from tests.backends.contract import BackendContract
from tests.backends.real_photos import MODELS, check_real_photos
from tests.real_data import real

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


@pytest.mark.parametrize("fit", [True, False], ids=["every shape", "static"])
@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_split_and_attention_pass_the_self_check(hardware, precision, fit):
    recipe = Recipe(precision, fit=fit, batch=2)
    _, manifest = checked_engine(self_test_model(), recipe, hardware)
    assert (manifest.precision, manifest.check.subject) == (precision, "engine")
    assert manifest.fallback is None, "the product recovered, and this TensorRT's fault is worth reporting"


# INT8 ranks the layers of each model on the CPU, which takes minutes, so one model stands for them.
@pytest.mark.parametrize(("name", "precision"), [*((name, "fp16") for name in MODELS), ("yolo11n", "int8")])
def test_real_models_in_lower_precision(hardware, tmp_path, monkeypatch, name, precision):
    """The build is checked on some photos, and the engine is then held to the CPU on others."""
    monkeypatch.setattr("edge_yolo.building.build.note_int8_speed", lambda *_: None)
    model, photos = real(f"models/{name}.onnx"), sorted(real("coco/images").iterdir())
    for photo in photos[::15]:
        shutil.copy(photo, tmp_path)
    images = {"calib" if precision == "int8" else "check": tmp_path}
    engine = build(model, tmp_path / "out/m.engine", precision=precision, **images)
    assert Manifest.read(manifest_path(engine)).precision == precision
    with Detector(model, backend="cpu", conf=0.05) as on_cpu, Detector(engine, conf=0.05) as on_gpu:
        expected, found = (
            [observation(one, {}, 0.05) for one in run(photos[1::15])] for run in (on_cpu, on_gpu)
        )
    report = compare(expected, found, 0.25, "engine")
    assert report.matched > 30
    assert not faults_in(report, precision), report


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
