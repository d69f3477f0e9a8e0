"""Pose, masks, rotated boxes and tiles from end to end: real exports, and what users get."""

import importlib
import json
from pathlib import Path

import cv2
import hotcoco
import numpy as np
import pytest

from edge_yolo import Detector, Frame, InputError
from edge_yolo.core.spec import InputSpec
from edge_yolo.ops.letterbox import letterbox
from tests.backends.backends import picture
from tests.matching import assert_same_shapes, partners, rows_of
from tests.real_data import real
from tests.task_exports import save_task_export

PICTURE = picture(192, 256).planes[0]


@pytest.mark.parametrize("backend", ["cpu", "tensorrt"])
@pytest.mark.parametrize("task", ["pose", "seg", "obb"])
def test_real_exports_give_ultralytics_results(request, task, backend):
    recorded = json.loads(real(f"expected/untrained_yolo11_{task}.json").read_text())["detections"]
    options = {"backend": backend, "fit": False, "iou": 0.45}
    if backend == "tensorrt":
        request.getfixturevalue("device")
        options["precision"] = "fp32"
    with Detector(real(f"models/untrained_yolo11_{task}.onnx"), **options) as detector:
        for photo, theirs in recorded.items():
            frame = cv2.imread(real(f"coco/images/{photo}"))
            found, limits = detector(frame), frame.shape[1::-1] * 2
            rows = np.array(
                [[*np.clip(box["xyxy"], 0, limits), box["score"], box["class"]] for box in theirs]
            )
            order = partners(rows_of(found), rows)
            assert sorted(order) == list(range(len(found)))
            assert (np.abs(rows_of(found)[order] - rows) <= (1, 1, 1, 1, 0.005, 0)).all()
            if task == "pose":
                assert (
                    np.abs(found.keypoints[order] - [box["keypoints"] for box in theirs]) <= (1, 1, 0.005)
                ).all()
            elif task == "obb":
                assert (
                    np.abs(found.xywhr[order] - [box["xywhr"] for box in theirs]) <= (1, 1, 1, 1, 0.01)
                ).all()
            else:  # its areas were counted in the network's input, so that is given as the frame
                tensor, _ = letterbox(
                    Frame.from_array(frame), InputSpec(320, 320, channels="bgr", scale=1), (320, 320)
                )
                areas = detector(tensor[0].transpose(1, 2, 0).astype(np.uint8)).mask[order].sum(axis=(1, 2))
                np.testing.assert_allclose(
                    areas, [box["mask_pixels_at_input_size"] for box in theirs], 0.002, 2
                )


def test_tiles_of_a_4k_mosaic_find_what_its_photos_hold(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "scripts")
    compare = importlib.import_module("measure_tiling").compare
    singly, whole, tiled = compare(
        real("models/yolo11n.onnx"), real("coco/annotations.json"), [640], count=2, backend="cpu"
    ).values()
    assert whole.recall < 0.3 * singly.recall
    assert tiled.recall >= 0.8 * singly.recall
    assert tiled.precision >= singly.precision - 0.05


@pytest.mark.parametrize("tile", [0, 31, -640, 640.0, "big", True])
def test_a_tile_that_is_no_size_is_refused(tile):
    with pytest.raises(InputError, match="tile is"):
        Detector("demo", tile=tile)


def test_a_frame_within_one_tile_is_run_once_as_it_is(tmp_path):
    path = save_task_export(tmp_path / "m.onnx", "pose8")
    with Detector(path, backend="cpu", tile=256) as tiled, Detector(path, backend="cpu") as plain:
        assert_same_shapes(tiled(PICTURE), plain(PICTURE), px=0)


@pytest.mark.parametrize("tile", [None, 128])
@pytest.mark.parametrize("kind", ["pose8", "seg8", "obb8"])
def test_detect_writes_the_shapes_of_tracked_objects(edge_yolo, tmp_path, kind, tile):
    path, photo = save_task_export(tmp_path / "m.onnx", kind), tmp_path / "a.png"
    cv2.imwrite(photo, PICTURE)
    flags = ["--backend", "cpu", "--track", "--save", tmp_path / "out", *(["--tile", tile] if tile else [])]
    outcome = edge_yolo("detect", path, photo, "--json", "-", *flags)
    assert outcome.status == 0
    (written,) = (line["detections"] for line in outcome.lines)
    with Detector(path, backend="cpu", tile=tile) as detector:
        (found,) = (result.detections for result in detector.stream(photo, track=True))
    assert [entry["tracker_id"] for entry in written] == found.tracker_id.tolist() != []
    assert (cv2.imread(tmp_path / "out" / "a.png") == found.draw(PICTURE)).all()
    if kind == "seg8":
        assert (np.array([hotcoco.mask.decode(entry["mask"]) for entry in written]) == found.mask).all()
    else:
        key = {"pose8": "keypoints", "obb8": "xywhr"}[kind]
        np.testing.assert_allclose([entry[key] for entry in written], getattr(found, key), atol=0.0051)
