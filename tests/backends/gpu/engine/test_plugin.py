"""The TensorRT plugin. No package has TensorRT's headers, so most of this runs only where they are given:

EDGE_YOLO_TEST_HEADERS=TensorRT-10.3/include:TensorRT-11.1/include pytest -k test_plugin
"""

import importlib.util
import os
import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import onnx
import pytest
from msgspec.structs import replace

import edge_yolo
from edge_yolo import Detector
from edge_yolo.backends.gpu.cuda import compiler
from edge_yolo.backends.gpu.cuda.device import Device
from edge_yolo.backends.gpu.engine import plugin
from edge_yolo.building import engine as making
from edge_yolo.building.tensorrt_graph import with_plugin
from edge_yolo.core.cache import read_verified
from edge_yolo.core.errors import CheckError, InputError, ModelError, SetupError
from edge_yolo.core.settings import Settings
from edge_yolo.models.model import Model
from tests.backends.backends import (
    Reference,
    assert_same,
    gpu_backend,
    picture,
    small_model,
    small_model_path,
)
from tests.backends.gpu.cuda.heads import KINDS
from tests.backends.gpu.engine.plugin_models import SIZE, head_model
from tests.simgpu.building import REAL_NVCC

ROOT = Path(__file__).parents[4]
HEADERS = [
    Path(folder) for folder in os.environ.get("EDGE_YOLO_TEST_HEADERS", "").split(os.pathsep) if folder
]
NO_HEADERS = "EDGE_YOLO_TEST_HEADERS does not name TensorRT's include folders"


def is_release_10(folder):
    return "NV_TENSORRT_MAJOR 10" in (folder / "NvInferVersion.h").read_text()


@pytest.fixture
def headers(gpu, monkeypatch):
    """A GPU, with the headers of the release that the double stands for."""
    tens = list(filter(is_release_10, HEADERS))
    if not tens:
        pytest.skip(NO_HEADERS)
    monkeypatch.setenv(plugin.HEADERS_VARIABLE, str(tens[0]))
    return tens[0]


@pytest.fixture
def device(headers):
    with closing(Device()) as opened:
        plugin.load_plugin(opened.compute_capability)
        yield opened


@pytest.mark.parametrize("folder", HEADERS or [None], ids=str)
def test_real_nvcc_compiles_it_and_tensorrt_rtx_builds_every_head(folder, tmp_path):
    if not (folder and REAL_NVCC and importlib.util.find_spec("tensorrt_rtx")):
        pytest.skip(f"{NO_HEADERS}, or nvcc or TensorRT-RTX is missing")
    env = {**os.environ, "EDGE_YOLO_CACHE": str(tmp_path)}

    def python(*arguments, **more):
        done = subprocess.run(
            [sys.executable, *arguments], env=env | more, cwd=ROOT, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    assert python("-m", "tests.backends.gpu.engine.plugin_models", folder).split()[::2] == list(KINDS)
    if is_release_10(folder):
        return  # its plugin interfaces suit TensorRT-RTX, but its registry's does not
    (library,) = tmp_path.glob("kernels/*")
    libraries = Path(importlib.util.find_spec("tensorrt_rtx_libs").origin).parent
    listing = "import tensorrt_rtx as t; print([c.name for c in t.get_plugin_registry().all_creators])"
    assert "EdgeYoloSelect" in python("-c", listing, LD_PRELOAD=str(library), LD_LIBRARY_PATH=str(libraries))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("settings", "half"),
    [
        (Settings(iou=0.45), False),
        (Settings(conf=0.001, multi_label=True, max_det=600, hier=0.1, classes=(0, 1, 2, 5, 33)), True),
    ],
    ids=["defaults", "low-conf-half"],
)
def test_enqueue_matches_numpy_for_every_head(device, kind, settings, half):
    model = head_model(kind, half)
    backend = gpu_backend(device, with_plugin(model, SIZE, settings), batch=2)
    frames = [picture(*SIZE, seed) for seed in range(5)]
    for found, frame in zip(backend.detect(frames, settings), frames, strict=True):
        assert len(found)
        assert_same(found, Reference(model)(frame, settings))


def test_the_outputs_are_efficient_nmss(device):
    settings = Settings(conf=0.7, max_det=100)
    backend = gpu_backend(device, with_plugin(head_model("yolov5"), SIZE, settings), batch=2)
    engine, outputs = backend._engine, backend.run_network(np.zeros((2, 3, *SIZE)))
    assert [(output.name, output.shape, output.dtype) for output in engine.outputs] == [
        ("num_dets", (-1, 1), "i4"),
        ("det_boxes", (-1, 100, 4), "f4"),
        ("det_scores", (-1, 100), "f4"),
        ("det_classes", (-1, 100), "i4"),
    ]
    with device.current():
        (count,), (again,) = engine.buffers["num_dets"].read((2, 1), "i4", engine.stream)
    assert 0 < count == again == np.count_nonzero(outputs["det_scores"][1]) < 100
    assert not any(values[:, count:].any() for values in outputs.values())


@pytest.mark.parametrize(("name", "value"), [("conf", 1.5), ("max_det", 0), ("layout", "00"), ("iou", "x")])
def test_a_node_with_a_bad_field_is_refused(device, name, value):
    model = with_plugin(head_model("yolov5"), SIZE, Settings())
    (attribute,) = (item for item in model.proto.graph.node[-1].attribute if item.name == name)
    attribute.CopyFrom(onnx.helper.make_attribute(name, value))
    with pytest.raises(ModelError, match="Could not create the plugin"):
        gpu_backend(device, model)


def test_tensors_too_small_for_the_head_are_not_read(device):
    model = head_model("yolov5")
    wider = replace(model.spec, head=replace(model.spec.head, class_channels=50))
    backend = gpu_backend(device, with_plugin(Model(model.proto, wider), SIZE, Settings()))
    with pytest.raises(SetupError, match="could not run the engine"):
        backend.detect([picture()], Settings())


def test_a_built_engine_finds_its_library_on_a_machine_with_no_compiler(headers, gpu, tmp_path, caplog):
    built = tmp_path / "built" / "x.engine"
    edge_yolo.build(small_model_path(), built, precision="fp32", post="plugin", fit="1920x1080", conf=0.4)
    (library,) = built.parent.glob("libedge_yolo_plugin-*.so")
    assert f"--dynamicPlugins={library}" in caplog.text
    moved = shutil.move(built.parent, tmp_path / "moved")
    script = f"""
import os, pathlib, edge_yolo
from edge_yolo.backends.gpu.cuda import compiler
from tests.backends.backends import *
os.environ["EDGE_YOLO_CACHE"], compiler.find_nvcc = {str(tmp_path / "empty")!r}, lambda: None
with edge_yolo.Detector({f"{moved}/x.engine"!r}) as detector:
    assert detector.settings.conf == 0.4
    assert_same(detector(picture(90, 160)), Reference(small_model())(picture(90, 160), detector.settings))
"""
    done = gpu.run("-c", script, cwd=ROOT)
    assert done.returncode == 0, done.stderr


def test_a_detector_builds_its_own_thresholds_in(headers):
    frame, reference = picture(), Reference(small_model())
    for thresholds in ({"conf": 0.1, "agnostic": True, "multi_label": True}, {"classes": "1", "max_det": 20}):
        with Detector(small_model_path(), precision="fp32", post="plugin", **thresholds) as detector:
            assert_same(detector(frame), reference(frame, detector.settings, (160, 160)))
            stricter = replace(detector.settings, conf=0.5, max_det=5)
            assert_same(detector(frame, conf=0.5, max_det=5), reference(frame, stricter, (160, 160)))


def test_the_self_check_sees_below_the_engines_own_conf(headers, tmp_path, monkeypatch):
    options = {"precision": "fp32", "post": "plugin", "conf": 1.0}
    edge_yolo.build(small_model_path(), tmp_path / "good.engine", **options)

    def with_wrong_anchors(model, *rest):
        levels = tuple(replace(level, anchors_px=level.anchors_px[::-1]) for level in model.spec.head.levels)
        spec = replace(model.spec, head=replace(model.spec.head, levels=levels))
        return with_plugin(Model(model.proto, spec), *rest)

    monkeypatch.setattr(making, "with_plugin", with_wrong_anchors)
    with pytest.raises(CheckError):
        edge_yolo.build(small_model_path(), tmp_path / "bad.engine", **options)


@pytest.mark.parametrize(
    "change",
    [
        {"conf": 0.2},
        {"iou": 0.5},
        {"max_det": 301},
        {"classes": (1,)},
        {"multi_label": True},
        {"agnostic": True},
    ],
)
def test_a_threshold_that_the_plugin_cannot_honour_is_an_error(simulated_gpu, change):
    model = small_model()
    with closing(gpu_backend(Device(), Model(model.proto, replace(model.spec, baked=Settings())))) as backend:
        assert len(backend.detect([picture()], Settings(conf=0.3, max_det=4))[0]) == 4
        with pytest.raises(InputError, match=f"{next(iter(change))} is .* plugin was built with"):
            backend.detect([picture()], Settings(**change))


def test_thresholds_are_refused_for_an_engine_that_would_not_hold_them(tmp_path):
    with pytest.raises(InputError, match="Only --post plugin builds iou"):
        edge_yolo.build(small_model_path(), tmp_path / "x.engine", iou=0.5)


def test_the_node_reads_the_head_even_when_it_has_the_plugins_names():
    model = head_model("yolov5")
    graph, names = model.proto.graph, {"level0": "det_boxes", "level1": "level1"}
    graph.node[2].output[0] = graph.output[0].name = "det_boxes"
    spec = replace(model.spec, head=model.spec.head.renamed(names))
    appended = with_plugin(Model(model.proto, spec), SIZE, Settings()).proto
    onnx.checker.check_model(appended)
    assert appended.graph.node[-1].input[:2] == [appended.graph.node[2].output[0], "level1"]


def test_missing_headers_and_nvcc_are_named_with_their_fixes(simulated_gpu, tmp_path, monkeypatch):
    monkeypatch.setenv("EDGE_YOLO_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv(plugin.HEADERS_VARIABLE, str(tmp_path))
    with pytest.raises(SetupError, match=r"NvInferRuntime.h.*TENSORRT_INCLUDE_DIR.*release 10.3"):
        plugin.plugin_library((8, 7))
    (tmp_path / "NvInferRuntime.h").touch()
    (tmp_path / "NvInferVersion.h").write_text("#define TRT_MAJOR_ENTERPRISE 11\n")
    with pytest.raises(SetupError, match=r"TensorRT 11's headers, and this is TensorRT 10.3"):
        plugin.plugin_library((8, 7))
    (tmp_path / "NvInferVersion.h").write_text("#define NV_TENSORRT_MAJOR 10\n")
    monkeypatch.setattr(compiler, "find_nvcc", lambda: None)
    with pytest.raises(SetupError, match=r"nvcc, which compiles plugin.cu.*CUDA_HOME"):
        plugin.plugin_library((8, 7))


def test_a_library_made_with_no_gpu_serves_ampere_and_later(simulated_gpu, tmp_path, monkeypatch):
    monkeypatch.setenv("EDGE_YOLO_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(plugin, "find_headers", lambda: tmp_path)
    monkeypatch.setattr(plugin, "compile_plugin", lambda headers, target, library: target.encode())
    engine = tmp_path / "x.engine"
    assert read_verified(plugin.plugin_library((9, 0), engine)) == b"sm_90"
    portable = plugin.plugin_library(None, engine)
    assert (portable.parent, read_verified(portable)) == (tmp_path, b"sm_80")
    assert plugin.plugin_library((12, 0), engine) == portable
    assert read_verified(plugin.plugin_library((7, 5), engine)) == b"sm_75"
