import csv
import json
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

from edge_yolo import Detector, evaluate
from edge_yolo.core.masks import Crop
from edge_yolo.media.images import write_image
from edge_yolo.media.scene import scene_frames
from edge_yolo.service.exports.datasets import _outline
from tests.clips import save_clip
from tests.squares import picture, save_model, save_picture, yolo_rows
from tests.task_exports import save_task_export

SQUARES = (0, 1, 2), (2, 4, 2, 200)


@pytest.fixture
def detect(tmp_path, monkeypatch, edge_yolo):
    monkeypatch.chdir(tmp_path)
    save_model(Path("m.onnx"), names=("=1+1", "no", "../門"))
    save_picture(Path("in/a.png"), *SQUARES)
    save_picture(Path("in/empty.png"))
    save_clip(Path("a.mp4"), picture((1, 0, 0)), [0, 100, 200])
    return lambda *arguments, model="m.onnx": edge_yolo("detect", model, "--backend", "cpu", *arguments)


def names(folder):
    return sorted(str(path.relative_to(folder)) for path in Path(folder).rglob("*.*"))


def test_each_export_holds_the_true_boxes_and_names_stay_text(detect):
    flags = "--labels", "set", "--coco", "out/c.json", "--csv", "t.csv", "--crops", "crops"
    outcome = detect("in", "a.mp4", *flags)
    assert (outcome.status, outcome.out) == (0, "")
    written, true = (
        np.loadtxt(text.splitlines()) for text in (Path("set/labels/a.txt").read_text(), yolo_rows(*SQUARES))
    )
    np.testing.assert_allclose(written, true, atol=1e-3)
    assert Path("set/labels/empty.txt").read_text() == ""
    assert Path("set/images/a.png").read_bytes() == Path("in/a.png").read_bytes()
    coco = json.loads(Path("out/c.json").read_text())
    assert [image["file_name"] for image in coco["images"]][1:3] == [
        "../in/empty.png",
        "c_images/a_000000.png",
    ]
    assert [(at["category_id"], at["bbox"]) for at in coco["annotations"][:2]] == [
        (1, [16, 32, 16, 16]),
        (3, [64, 32, 16, 16]),
    ]
    assert (
        "Model-labelled" in coco["info"]["description"]
        and "Model-labelled" in Path("set/data.yaml").read_text()
    )
    rows = list(csv.DictReader(Path("t.csv").read_text().splitlines()))
    assert [(row["label"], row["frame"], row["x1"]) for row in rows[:3]] == [
        ("'=1+1", "0", "16.0"),
        ("../門", "0", "64.0"),
        ("no", "0", "0.0"),
    ]
    assert names("crops") == ["1-1/a_0.jpg", *(f"no/a_00000{at}_0.jpg" for at in range(3)), "門/a_1.jpg"]
    assert np.abs(cv2.imread("crops/1-1/a_0.jpg").astype(int) - (0, 0, 255)).max() < 4
    for data in ("set/data.yaml", "out/c.json"):
        assert evaluate("m.onnx", data, backend="cpu").map > 0.98


def test_a_model_scores_full_marks_on_its_own_labels(detect):
    assert (
        detect("demo://", "--duration", "0.1", "--labels", "set", "--coco", "c.json", model="demo").status
        == 0
    )
    assert min(evaluate("demo", data, backend="cpu").map for data in ("set/data.yaml", "c.json")) > 0.98


def test_a_second_run_replaces_its_own_files_and_keeps_others_and_corrections(detect):
    assert detect("a.mp4", "--labels", "set").status == detect("in", "--labels", "set").status == 0
    assert detect("a.mp4", "--labels", "set", "--duration", "0.05").status == 0
    assert names("set/labels") == ["a.txt", "a_000000.txt", "empty.txt"]
    before = names("set")
    Path("m.txt").write_text("a\nb\nc")
    assert "other classes" in detect("a.mp4", "--labels", "set", "--names", "m.txt").err
    Path("set/labels/a.txt").write_text("1 0.5 0.5 0.1 0.1\n")
    assert "set/labels/a.txt: it exists" in detect("in", "--labels", "set").err
    assert (names("set"), Path("set/labels/a.txt").read_text()) == (before, "1 0.5 0.5 0.1 0.1\n")


def test_photos_in_the_data_set_are_labelled_in_place_and_like_names_are_kept_apart(detect):
    save_picture(Path("set/images/b.png"), *SQUARES)
    save_picture(Path("in/a_000001.png"))
    for _ in range(2):
        assert detect("set/images/b.png", "a.mp4", "in/a_000001.png", "--labels", "set").status == 0
    assert names("set/images") == [*(f"a-2_00000{at}.png" for at in range(3)), "a_000001.png", "b.png"]


@pytest.mark.parametrize("task", ["pose8", "seg8", "obb8"])
def test_other_tasks_keep_their_shapes(detect, task):
    model = save_task_export(Path("task.onnx"), task)
    write_image("noise.png", noise := next(scene_frames(size=(96, 128)))[0].planes[0])
    flags = "--max-det", "5", "--conf", "0.01", "--labels", "set", "--coco", "c.json", "--csv", "t.csv"
    assert detect("noise.png", *flags, model=model).status == 0
    with Detector(model, backend="cpu", fit=False, max_det=5, conf=0.01) as detector:
        found = detector(noise)
    row = np.array(Path("set/labels/noise.txt").read_text().splitlines()[0].split(), float)[1:]
    annotation = json.loads(Path("c.json").read_text())["annotations"][0]
    cells = next(csv.DictReader(Path("t.csv").read_text().splitlines()))
    if task == "pose8":
        visible = found.keypoints[0, :, 2] >= 0.5
        assert visible.any()
        for points in (row[4:].reshape(-1, 3) * (128, 96, 1), np.reshape(annotation["keypoints"], (-1, 3))):
            np.testing.assert_allclose(points[visible, :2], found.keypoints[0, visible, :2], atol=0.01)
            assert points[:, 2].tolist() == (2 * visible).tolist()
        assert float(cells["keypoint1_y"]) == pytest.approx(found.keypoints[0, 1, 1], abs=0.01)
    elif task == "obb8":
        centre, size, radians = found.xywhr[0, :2], found.xywhr[0, 2:4], found.xywhr[0, 4]
        corners = cv2.boxPoints((centre.tolist(), size.tolist(), float(np.degrees(radians))))
        np.testing.assert_allclose(
            np.sort(np.reshape(annotation["segmentation"], (4, 2)), 0), np.sort(corners, 0), atol=0.01
        )
        np.testing.assert_allclose(
            np.sort(row.reshape(4, 2), 0), np.sort(corners / (128, 96), 0).clip(0, 1), atol=1e-4
        )
        assert float(cells["radians"]) == pytest.approx(radians, abs=1e-4)
    else:
        assert annotation["area"] == found.mask[0].sum() > 0
        assert (covered(row.reshape(-1, 2) * (128, 96), (96, 128)) == found.mask[0]).mean() > 0.999


def covered(polygon, size):
    outline = polygon.astype(np.float32)
    inside = [cv2.pointPolygonTest(outline, (x + 0.51, y + 0.503), False) > 0 for y, x in np.ndindex(size)]
    return np.reshape(inside, size)


def test_one_polygon_holds_a_masks_parts_and_leaves_out_its_holes():
    mask = np.zeros((12, 14), bool)
    mask[1:8, 1:8], mask[3:6, 3:6], mask[9:11, 10:13] = True, False, True
    wrong = covered(_outline(Crop(0, 0, mask)), mask.shape) != mask
    assert not wrong.any()


def test_each_page_of_a_tiff_gets_its_own_files(detect):
    Image.fromarray(picture()).save(
        "t.tif", save_all=True, append_images=[Image.fromarray(picture(*SQUARES))]
    )
    assert [detect("t.tif", "--save", "out", "--labels", "set").status for _ in range(2)] == [0, 0]
    assert (names("out"), names("set/labels")) == (["t-page2.tif", "t.tif"], ["t.txt", "t_000001.txt"])
