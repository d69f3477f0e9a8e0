import json
from importlib.resources import files

import pytest
import yaml

from edge_yolo import build
from edge_yolo.core.options import Options
from edge_yolo.models.layouts.hints import Hints, gather_hints
from edge_yolo.models.prepare import prepare
from tests.exports import ANCHORS, save_export


@pytest.fixture
def inspect(edge_yolo):
    def printed(*arguments):
        outcome = edge_yolo("inspect", *arguments)
        assert outcome.status == 0
        return outcome.out

    return printed


def test_it_prints_the_facts_and_their_evidence(tmp_path, inspect):
    model = save_export(
        tmp_path / "m.onnx", "yolov5", metadata={"license": "AGPL-3.0", "names": "['no', '1', 'ü']"}
    )
    facts = json.loads(inspect(model, "--json"))
    assert yaml.safe_load(inspect(model)) == facts
    shown = [facts[key] for key in ("family", "names", "imgsz", "anchors", "boxes", "licence")]
    assert shown == ["yolov5", ["no", "1", "ü"], "96x128", ANCHORS[:3], 3 * (192 + 48 + 12), "AGPL-3.0"]
    assert any("the same 756 boxes" in line for line in facts["evidence"])


def test_its_output_is_the_spec_of_the_same_models_raw_export(tmp_path, inspect):
    decoded = save_export(tmp_path / "m.onnx", "yolov4")
    (tmp_path / "spec.yaml").write_text(inspect(decoded))
    raw = prepare(
        save_export(tmp_path / "raw.onnx", "yolov4", ending="raw"),
        gather_hints(Options(spec=tmp_path / "spec.yaml")),
    )
    assert raw.spec.head == prepare(decoded, Hints()).spec.head


def test_a_prepared_file_opens_as_it_was_stored(tmp_path, inspect):
    model = save_export(tmp_path / "m.onnx", "yolox")
    (tmp_path / "prepared.onnx").write_bytes(prepare(model, Hints()).onnx)
    assert inspect(tmp_path / "prepared.onnx") == inspect(model)


def test_a_model_yaml(inspect):
    path = files("edge_yolo") / "assets" / "demo.yaml"
    facts = json.loads(inspect(path, "--imgsz", "736x1280", "--json"))
    assert facts["boxes"] == sum(3 * (736 // stride) * (1280 // stride) for stride in facts["strides"])
    assert f"{facts['boxes']:,} boxes" in inspect(path, "--imgsz", "736x1280")


def test_a_static_engine_shows_the_size_that_it_was_built_for(tmp_path, inspect, simulated_gpu):
    engine = build(save_export(tmp_path / "m.onnx"), imgsz=256, fit="1920x1080")
    facts = json.loads(inspect(engine, "--json"))
    assert (facts["imgsz"], facts["boxes"]) == ("160x256", 20 * 32 + 10 * 16 + 5 * 8)
    assert "Input: images float16 [1, 3, 160, 256]." in facts["evidence"]
