"""Second models and classifiers as users reach them: by flag, keyword and pipeline."""

import csv
import json

import cv2
import numpy as np
import pytest

from edge_yolo import Detector, InputError, Pipeline
from edge_yolo.streaming.second_options import SecondOptions
from tests.backends.backends import picture as blobs
from tests.classifiers import TIMM, save_classifier, save_colour_classifier
from tests.clips import save_clip
from tests.exports import save_export
from tests.real_data import real
from tests.servers import until
from tests.service.brokers import listen
from tests.squares import picture, save_coco, save_model, save_picture
from tests.streaming.doubles import bgr

SQUARES = (0, 1, 1), (2, 4, 2, 200)
DETECT = "detect", "m.onnx", "p.png", "--backend", "cpu"
CLASSIFY = "detect", "colour.onnx", "p.png", "--backend", "cpu"
EVERYWHERE = [{"name": "all", "polygon": [[0, 0], [1, 0], [1, 1], [0, 1]]}]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_model(tmp_path / "m.onnx")
    save_colour_classifier(tmp_path / "colour.onnx")
    save_picture(tmp_path / "p.png", *SQUARES)
    return tmp_path


@pytest.fixture(params=["cpu", "tensorrt"])
def backend(request):
    if request.param == "tensorrt":
        request.getfixturevalue("gpu")
    return request.param


def assert_as_by_hand(first, second, pixels, **keywords):
    with Detector(first, **keywords) as outer, Detector(second, **keywords | {"max_det": None}) as inner:
        (result,) = outer.stream([pixels], then=second)
        entries, count = result.to_dict()["detections"], 0
        assert len(entries) > 1
        for entry, box in zip(entries, outer(pixels).xyxy.round().astype(int), strict=True):
            crop = pixels[box[1] : box[3], box[0] : box[2]].copy()
            expected = inner(crop)
            count += len(expected)
            assert [each["class_id"] for each in entry["then"]] == expected.class_id.tolist()
            for each, xyxy, score in zip(entry["then"], expected.xyxy, expected.confidence, strict=True):
                assert each["xyxy"] == pytest.approx(xyxy + np.tile(box[:2], 2), abs=0.02)
                assert each["confidence"] == pytest.approx(score, abs=1e-4)
        assert count


def test_it_is_cropping_by_hand_and_calling_two_detectors(folder, backend):
    model = save_export(folder / "random.onnx")
    assert_as_by_hand(model, model, blobs(200, 300).bgr(), backend=backend, precision="fp32", max_det=3)


def test_real_faces_on_real_people(backend):
    pixels = cv2.imread(real("coco/images/000000252219.jpg"))
    models = real("models/yolo11n.onnx"), real("models/custom_face_yolo11n_qdq.onnx")
    assert_as_by_hand(*models, pixels, backend=backend, max_det=3)


def test_crops_are_batched_and_read_from_one_upload(simulated_gpu, monkeypatch):
    from edge_yolo.backends.gpu.launcher import Slot

    batches, load = [], Slot.load
    with Detector("m.onnx") as detector:
        stream = detector.stream([bgr(*SQUARES, (1, 3, 0))], then="colour.onnx")
        monkeypatch.setattr(Slot, "load", lambda *given: batches.append(given[1]) or load(*given))
        (result,) = stream
    _, crops = batches
    assert [crop.size for crop in crops] == [(16, 16)] * 3
    assert len({crop.planes[0].owner for crop in crops}) == 1
    found = result.detections
    assert [row[0].detections.classes[0].label for row in found.then] == found.labels
    assert found[2].then == found.then[2:]


def test_the_flag_may_be_repeated_and_reaches_every_output(edge_yolo, folder):
    flags = "--then", "colour.onnx", "--then", "m.onnx:blue", "--csv", "t.csv", "--save", "with"
    red, blue = edge_yolo(*DETECT, *flags, "--json", "-").lines[0]["detections"]
    assert red["then"] == [{"model": "colour", "label": "red", "class_id": 0, "confidence": 0.99507}]
    assert [(each["model"], each["label"]) for each in blue["then"]] == [
        ("colour", "blue"),
        *[("m", "blue")] * 16,
    ]
    corners = np.array([each["xyxy"] for each in blue["then"][1:]])
    assert [*corners.min(axis=0)[:2], *corners.max(axis=0)[2:]] == blue["xyxy"]
    rows = list(csv.DictReader((folder / "t.csv").read_text().splitlines()))
    assert [json.loads(row["then"]) for row in rows] == [red["then"], blue["then"]]
    assert rows[0]["then_labels"] == "red"
    edge_yolo(*DETECT, "--save", "without")
    assert (cv2.imread("with/p.png") != cv2.imread("without/p.png"))[36:44, 68:76].any()


@pytest.mark.parametrize(
    ("text", "keys"),
    [
        ("a.onnx:person,2", {"model": "a.onnx", "classes": "person,2"}),
        ("hf://a/b/c.onnx", {"model": "hf://a/b/c.onnx"}),
        ("hf://a/b/c.onnx:x:y", {"model": "hf://a/b/c.onnx", "classes": "x:y"}),
        ("09:15.onnx", {"model": "09:15.onnx"}),
        ("09:15.onnx:red", {"model": "09:15.onnx", "classes": "red"}),
    ],
)
def test_where_the_model_ends_and_the_classes_begin(folder, text, keys):
    (folder / "09:15.onnx").touch()
    assert SecondOptions.keys_of(text) == keys


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--then", "gone.onnx"], "gone.onnx: cannot be read"),
        (["--then", "p.png"], "not an ONNX file"),
        (["--then", "colour.onnx:rde"], "Did you mean 'red'?"),
        (["--coco", "-"], "Name the file"),
        (["--fps", "0"], "fps: expected a number > 0"),
        (["--then", "colour.onnx", "--json", "colour.onnx", "--force"], "colour.onnx"),
    ],
)
def test_what_cannot_work_is_refused_before_any_frame(edge_yolo, folder, flags, message):
    before = (folder / "colour.onnx").read_bytes()
    outcome = edge_yolo(*DETECT, *flags)
    assert (outcome.status, outcome.out, (folder / "colour.onnx").read_bytes()) == (2, "", before)
    assert message in outcome.err


def test_a_spec_beside_a_second_model_is_found(edge_yolo, folder):
    save_classifier(folder / "plain.onnx")
    assert "plain.spec.yaml" in edge_yolo(*DETECT, "--then", "plain.onnx").err
    (folder / "plain.spec.yaml").write_text(json.dumps(TIMM))
    assert edge_yolo(*DETECT, "--then", "plain.onnx").lines[0]["detections"][0]["then"]


def test_a_file_finds_its_second_models_beside_it_and_events_carry_their_answers(
    edge_yolo, folder, monkeypatch
):
    save_clip(folder / "c.mp4", picture((1, 2, 1)), range(0, 1000, 100))
    camera = {
        "name": "a",
        "source": "c.mp4",
        "zones": EVERYWHERE,
        "then": [{"model": "colour.onnx", "classes": [1]}],
    }
    keys = {"version": 1, "model": "m.onnx", "detector": {"backend": "cpu"}, "cameras": [camera]}
    (folder / "p.yaml").write_text(json.dumps(keys | {"sinks": {"events": {"folder": "e", "clip": False}}}))
    monkeypatch.chdir("/")
    assert edge_yolo("run", folder / "p.yaml").status == 0
    assert edge_yolo("events", folder / "e", "--json", "-").lines[0]["then"][0]["label"] == "green"
    assert (
        next(csv.DictReader(edge_yolo("events", folder / "e", "--csv", "-").out.splitlines()))["then_labels"]
        == "green"
    )
    (folder / "colour.onnx").unlink()
    assert "cameras[0].then[0]: " in edge_yolo("run", folder / "p.yaml", "--check").err


def test_a_broker_gets_the_answers(rig, edge_yolo):
    heard = listen(rig, broker := rig.broker().start())
    save_picture(rig.folder / "p.png", *SQUARES)
    save_colour_classifier(rig.folder / "colour.onnx")
    edge_yolo(*DETECT, "--then", "colour.onnx", "--mqtt", f"{broker.url}/site?device=d")
    (line,) = until(lambda: heard.get("site/d/files/detections"))
    assert [entry["then"][0]["label"] for entry in json.loads(line)["detections"]] == ["red", "blue"]


def test_cameras_share_a_second_model_which_outlives_changes_and_closes_at_the_end(folder, monkeypatch):
    save_clip(folder / "c.mp4", picture((1, 2, 1)), range(0, 900, 100))
    cameras = [
        {"name": name, "source": "c.mp4", "then": [{"model": folder / "colour.onnx"}]} for name in "ab"
    ]
    with Pipeline("m.onnx", cameras, track=True, detector={"backend": "cpu"}) as pipeline:
        (second,) = {lane.stages[-1]._models[0].backend for lane in pipeline.lanes}
        looks, submit = [], second.submit
        monkeypatch.setattr(second, "submit", lambda *given: looks.append(given) or submit(*given))
        for number, result in enumerate(pipeline):
            assert result.to_dict()["detections"][0]["then"][0]["label"] == "green"
            if number == 4:
                pipeline.update("a", conf=0.3)
                with pytest.raises(InputError, match="gone"):
                    pipeline.update("b", then=[{"model": "gone.onnx"}])
    assert (number, len(looks)) == (17, 2)
    with pytest.raises(InputError, match="closed"):
        second.detect([result.frame], second.spec.defaults)


def test_a_classifier_lists_draws_and_writes_its_classes(edge_yolo, folder):
    (line,) = edge_yolo(*CLASSIFY, "--json", "-", "--csv", "t.csv", "--save", "out").lines
    assert line["detections"] == []
    assert [(each["label"], each["class_id"]) for each in line["classes"]] == [
        ("red", 0),
        ("blue", 2),
        ("green", 1),
    ]
    rows = csv.DictReader((folder / "t.csv").read_text().splitlines())
    assert [float(row["confidence"]) for row in rows] == [each["confidence"] for each in line["classes"]]
    assert cv2.imread("out/p.png")[:13, :10].all()


def test_cameras_that_share_a_classifier_keep_their_own_thresholds(simulated_gpu, folder):
    save_clip(folder / "c.mp4", picture((1, 2, 1)), range(0, 300, 100))
    cameras = [{"name": str(most), "source": "c.mp4", "max_det": most} for most in (1, 3)]
    with Pipeline("colour.onnx", cameras, detector={"batch": 2}) as pipeline:
        assert {(result.camera, len(result.detections.classes)) for result in pipeline} == {
            ("1", 1),
            ("3", 3),
        }


@pytest.mark.parametrize(
    "flags", ["--track", "--labels d", "--coco c.json", "--crops d", "--tile 32", "--then m.onnx"]
)
def test_what_needs_boxes_is_refused_for_a_classifier(edge_yolo, folder, flags):
    before = [path for path in folder.rglob("*") if path.is_file()]
    outcome = edge_yolo(*CLASSIFY, *flags.split())
    assert (outcome.status, outcome.out) == (2, "")
    assert "is a classifier" in outcome.err
    assert [path for path in folder.rglob("*") if path.is_file()] == before


def test_so_are_zones_and_eval(edge_yolo, folder):
    with (
        Detector("colour.onnx", backend="cpu") as detector,
        pytest.raises(InputError, match="zones needs them"),
    ):
        detector.stream("p.png", zones=EVERYWHERE)
    assert "eval scores boxes" in edge_yolo("eval", "colour.onnx", save_coco(folder, [SQUARES[:1]])).err
