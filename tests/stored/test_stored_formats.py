"""Files as each version of each format wrote them. They must open whole for ever: never make them again."""

import json
from pathlib import Path

import cv2
import msgspec
import numpy as np
import pytest

from edge_yolo import Detector
from edge_yolo.backends.gpu.engine.manifest import Manifest
from edge_yolo.profiling.figures import read_earlier
from edge_yolo.service.config import read_config
from edge_yolo.service.document import Document
from tests.export_forms import save_detr
from tests.exports import save_export
from tests.matching import rows_of, unmatched

V1 = Path(__file__).with_name("v1")
FRAME = cv2.resize(np.random.default_rng(0).integers(0, 256, (12, 16, 3), np.uint8), (96, 64))


def holds(now, stored):
    """Whether every stored value is still there. New keys may have joined them."""
    if isinstance(stored, dict):
        return all(key in now and holds(now[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return len(now) == len(stored) and all(map(holds, now, stored))
    return now == stored


def test_a_prepared_model_and_a_spec_give_the_same_boxes(tmp_path):
    raw = save_export(tmp_path / "raw.onnx", "yolov5", size=(64, 96), ending="raw")
    with (
        Detector(V1 / "prepared.onnx", backend="cpu") as stored,
        Detector(raw, spec=V1 / "spec.yaml", backend="cpu") as fresh,
    ):
        assert stored.spec.names == fresh.spec.names == ("cat", "dog", "bird")
        assert len(stored(FRAME)) > 3
        assert unmatched(rows_of(stored(FRAME)), rows_of(fresh(FRAME)), 0.01, 1e-4) == ([], [])


@pytest.mark.parametrize("version", [1, 2])
def test_a_manifest(version):
    path = V1.with_name(f"v{version}") / "manifest.json"
    stored = json.loads(path.read_text())
    assert stored["version"] == version
    assert holds(json.loads(msgspec.json.encode(Manifest.read(path))), stored)


def test_a_pipeline(monkeypatch):
    for name in ("CAMERA_PASSWORD", "MQTT_PASSWORD"):
        monkeypatch.setenv(name, "secret")
    pipeline = read_config(Document.read(V1 / "pipeline.yaml"))
    assert [camera.name for camera in pipeline.cameras] == ["gate", "workshop", "bench"]
    assert (pipeline.cameras[0].zones[0].name, pipeline.sinks.video.keep) == ("driveway", 144)


def test_a_profile():
    stored = json.loads((V1 / "profile.json").read_text())
    assert holds(msgspec.to_builtins(read_earlier(V1 / "profile.json").stages), stored["stages"])


def test_a_prepared_detr_with_a_mean_and_its_spec_give_the_same_boxes(tmp_path):
    second = V1.with_name("v2")
    with (
        Detector(second / "prepared.onnx", backend="cpu") as stored,
        Detector(save_detr(tmp_path / "m.onnx", "sized"), spec=second / "spec.yaml", backend="cpu") as fresh,
    ):
        assert (stored.spec.input.mean, stored.spec.head.queries) == ((0.5, 0.4, 0.3), True)
        assert len(stored(FRAME)) > 3
        assert unmatched(rows_of(stored(FRAME)), rows_of(fresh(FRAME)), 0.01, 1e-4) == ([], [])
