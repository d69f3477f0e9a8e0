import json
from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import Image

from tests.exports import ANCHORS, save_export
from tests.models.darknet import models
from tests.squares import save_picture

SIZES = [[4, 6], [10, 5], [8, 20], [30, 12], [24, 40], [80, 60]]  # in a 96 x 64 image


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_picture(Path("set/a.png"))
    Path("set/a.txt").write_text("".join(f"0 0.5 0.5 {w / 96} {h / 64}\n" for w, h in [*SIZES, (0, 5)]))


@pytest.mark.parametrize(
    ("flags", "gain"), [(["--imgsz", "192"], (2, 2)), (["--imgsz", "128x288", "--resize", "stretch"], (3, 2))]
)
def test_sizes_are_in_network_pixels(edge_yolo, flags, gain):
    outcome = edge_yolo("anchors", "set", "-k", "6", "--json", "-", *flags)
    figures = json.loads(outcome.out)
    assert figures["anchors"] == np.multiply(SIZES, gain).tolist()
    assert figures["mean_iou"] == pytest.approx(1)
    assert "no area are left out: 1" in outcome.err


def test_the_text_pastes_into_a_yaml_and_a_cfg(edge_yolo):
    _, for_yaml, for_cfg = edge_yolo("anchors", "set", "-k", "6", "--imgsz", "96").out.split("\n\n")
    assert yaml.safe_load(for_yaml) == {"anchors": np.reshape(SIZES, (2, 6)).tolist()}
    assert for_cfg.splitlines()[1:] == ["anchors = 4,6, 10,5, 8,20, 30,12, 24,40, 80,60", "num = 6"]


def test_each_way_of_naming_a_models_anchors(edge_yolo):
    cfg = models.write("v3", Path())
    Path("v3.weights").unlink()
    Path("m.yaml").write_text("nc: 1\nanchors: [[4,6, 10,5], [8,20, 30,12]]")
    for model, anchors, imgsz in [
        (save_export(Path("m.onnx"), "yolov5"), ANCHORS[:3], [96, 128]),
        (cfg, [10, 14, 23, 27, 30, 18, 37, 50], [64, 96]),
        ("m.yaml", SIZES[:4], [640, 640]),
        ("yolov3-tiny", [10, 14, 23, 27, 37, 58, 81, 82, 135, 169, 344, 319], [640, 640]),
    ]:
        figures = json.loads(edge_yolo("anchors", "set", "-k", "6", "--model", model, "--json", "-").out)
        assert (figures["model"]["anchors"], figures["imgsz"]) == (
            np.reshape(anchors, (-1, 2)).tolist(),
            imgsz,
        )
        assert figures["model"]["mean_iou"] < figures["mean_iou"]
    assert "no anchors" in edge_yolo("anchors", "set", "--model", save_export(Path("v8.onnx"))).err


def test_the_plot_and_the_json_replace_no_input(edge_yolo):
    assert edge_yolo("anchors", "set", "-k", "3", "--plot", "plot.png").status == 0
    orange = (np.asarray(Image.open("plot.png")) == (255, 130, 20)).all(axis=2)
    assert orange.sum() == pytest.approx(4 * np.pi * 7**2, rel=0.2)  # three anchors and the key
    for flags in (("--plot", "set/a.png"), ("--json", "set/a.txt")):
        assert "one of the inputs" in edge_yolo("anchors", "set", "-k", "3", *flags).err


def test_a_spec_with_no_model_is_not_ignored(edge_yolo):
    Path("m.yaml").write_text("imgsz: 96")
    outcome = edge_yolo("anchors", "set", "-k", "3", "--spec", "m.yaml")
    assert (outcome.status, outcome.out) == (2, "")
    assert "--model" in outcome.err


@pytest.mark.parametrize(("preset", "gain"), [("yolov4-tiny", (2, 3)), ("yolov3-tiny", (2, 2))])
def test_a_preset_resizes_as_its_family_does(edge_yolo, preset, gain):
    figures = json.loads(edge_yolo("anchors", "set", "--model", preset, "--imgsz", "192", "--json", "-").out)
    assert figures["anchors"] == np.multiply(SIZES, gain).tolist()
