"""Files that strangers published, against results made from each repository's own facts."""

import json

import cv2
import numpy as np
import pytest

from edge_yolo import Detector, ModelError
from tests.matching import overlap, rows_of
from tests.real_data import real

FACE_ANCHORS = "anchors: [[4, 5, 8, 10, 13, 16], [23, 29, 43, 55, 73, 105], [146, 217, 231, 300, 335, 433]]"
SPECS = {
    "yolox_nano_2021a": "",
    "untrained_yolov6n_preprocess": "",
    "yolov9n_wholebody25_post": "iou: 0.4",  # its own NMS's
    "deimv2_atto": "",
    "nanodet_m_320": "",
    "v5face_n05": f"{FACE_ANCHORS}\nkpt_shape: [5, 2]",
    "v5lite_e_coco": "anchors: yolov5\nresize: stretch",
}


def opened(name, spec, tmp_path):
    (tmp_path / "spec.yaml").write_text(spec if "iou" in spec else f"iou: 0.45\n{spec}")
    return Detector(real(f"public/{name}.onnx"), backend="cpu", fit=False, spec=tmp_path / "spec.yaml")


@pytest.mark.parametrize("name", SPECS)
def test_the_right_boxes_and_no_others(tmp_path, monkeypatch, name):
    recorded = json.loads(real(f"public/{name}.json").read_text())
    if recorded.get("settings", {}).get("preprocess", {}).get("area"):  # resize as their scripts do
        resize = cv2.resize
        monkeypatch.setattr(
            cv2, "resize", lambda pixels, size: resize(pixels, size, interpolation=cv2.INTER_AREA)
        )
    with opened(name, SPECS[name], tmp_path) as detector:
        for photo, boxes in recorded["detections"].items():
            found = detector(cv2.imread(real(f"coco/images/{photo}")))
            assert len(found) == len(boxes)
            for box in boxes:
                same = [
                    row[5] == box["class"] and abs(row[4] - box["score"]) < 0.002 for row in rows_of(found)
                ]
                at = max(np.flatnonzero(same), key=lambda row: overlap(found.xyxy[row], box["xyxy"]))
                assert overlap(found.xyxy[at], box["xyxy"]) > 0.8
                if "keypoints" in box:
                    np.testing.assert_allclose(found.keypoints[at], box["keypoints"], atol=0.1)


def test_a_face_model_with_anchors_alone_is_told_what_is_missing(tmp_path):
    with pytest.raises(ModelError, match="kpt_shape"):
        opened("v5face_n05", f"family: yolov5\n{FACE_ANCHORS}", tmp_path)


@pytest.mark.parametrize("name", ["fastestdet", "fastestv2"])
@pytest.mark.parametrize(
    "spec",
    [
        "",
        "family: yolov5\nanchors: [[30, 40]]",
        "family: yolox",
        "family: rt-detr",
        "family: yolov8\nlayout: decoded",
        "family: yolox\nkpt_shape: [5, 2]",
        "family: yolov5\nkpt_shape: [5, 2]\nanchors: [[30, 40]]",
        "family: yolov8\ntask: obb",
        "family: yolov1\nclasses: 80\nboxes_per_cell: 1\nlayout: interleaved",
        "family: yolov1\nclasses: 80\nboxes_per_cell: 1\nlayout: blocks",
        "family: yolov1\nclasses: 470\nboxes_per_cell: 1\nlayout: blocks",
    ],
)
def test_arithmetic_of_its_own_is_refused_whatever_the_spec(tmp_path, name, spec):
    with pytest.raises(ModelError):
        opened(name, spec, tmp_path)
