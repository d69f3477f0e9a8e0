import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.models.darknet import models
from tests.squares import save_coco, save_model


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_model(Path("m.onnx"))
    save_coco(Path("set"), [[(0, 0, 0), (1, 2, 1)], [(2, 5, 3)]])


@pytest.fixture
def run(edge_yolo):
    return lambda *arguments, model="m.onnx": edge_yolo("eval", model, "--backend", "cpu", *arguments)


def test_the_table_the_json_and_the_report(run):
    outcome = run("set/labels.json", "--json", "out/e.json", "--html", "out/e.html")
    assert outcome.status == 0
    assert "mAP50-95 1.0000" in outcome.out
    figures = json.loads(Path("out/e.json").read_text())
    settings = figures["settings"]
    assert (figures["images"], settings["conf"], settings["multi_label"]) == (2, 0.001, True)
    assert "Accuracy of m.onnx" in Path("out/e.html").read_text("utf-8")
    assert not json.loads(run("set", "--no-multi-label", "--json", "-").out)["settings"]["multi_label"]


def test_a_bad_image_is_reported_and_left_out_with_its_labels(run):
    Path("set/images/0.png").write_text("lost")
    outcome = run("set", "--json", "-")
    figures = json.loads(outcome.out)
    assert outcome.status == 2
    assert "0.png" in outcome.err
    assert [figures[key] for key in ("images", "unreadable_images", "map")] == pytest.approx([1, 1, 1])


def test_images_elsewhere(run):
    Path("set/images").rename("photos")
    assert "--images" in run("set").err
    assert run("set", "--images", "photos").status == 0


@pytest.mark.parametrize(
    "flags", [("--json", "set/labels.json"), ("--html", "m.onnx"), ("--html", "set/images/1.png")]
)
def test_no_output_replaces_an_input(run, flags):
    assert "one of the inputs" in run("set", *flags).err


def test_the_v1_loss_is_the_mean_over_images(run):
    cfg, rgb = models.write("v1", Path()), np.full((128, 192, 3), 90, np.uint8)
    Path("v1").mkdir()
    for name, rows in (("a", "2 0.9 0.5 0.16 0.25"), ("background", "")):
        Image.fromarray(rgb).save(f"v1/{name}.png")
        Path(f"v1/{name}.txt").write_text(rows)
    loss = json.loads(run("v1", "--loss", "--json", "-", model=cfg).out)["loss"]

    output = models.run_reference(models.MODELS["v1"], np.full((3, *models.SIZE), 90 / 255))[0][-1].ravel()
    classes, confidences, boxes = (
        output[:27].reshape(9, 3),
        output[27:45].reshape(9, 2),
        output[45:].reshape(9, 2, 4),
    )
    cell = 5  # middle row, last column
    assert loss["classes"] == pytest.approx(np.square(classes[cell] - (0, 0, 1)).sum() / 2, rel=1e-3)
    by_responsible_box = [
        (
            5 * np.square(box - (0.7, 0.5, 0.4, 0.5)).sum() / 2,
            0.5 * (np.square(confidences).sum() - own**2 / 2),
        )
        for box, own in zip(boxes[cell], confidences[cell], strict=True)
    ]
    assert pytest.approx((loss["coordinates"], loss["no_object"]), rel=1e-3) in by_responsible_box
    assert "YOLOv1" in run("set", "--loss").err


@pytest.mark.parametrize(
    "command",
    [
        ("eval", "m.onnx", "set"),
        ("anchors", "set", "-k", 1),
        ("profile", "m.onnx", "set/images", "--frames", 1),
    ],
)
def test_only_force_replaces_a_file_that_is_not_an_earlier_report(edge_yolo, command):
    Path("mine.json").write_text("precious")
    assert edge_yolo(*command, "--json", "mine.json").status == 2
    assert Path("mine.json").read_text() == "precious"
    assert edge_yolo(*command, "--json", "mine.json", "--force").status == 0
    assert edge_yolo(*command, "--json", "mine.json").status == 0
