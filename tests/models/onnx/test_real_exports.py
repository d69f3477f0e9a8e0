"""Real exports, against the boxes that their makers' own code gives."""

import json

import cv2
import numpy as np
import pytest

from edge_yolo import Detector
from edge_yolo.models.onnx.session import open_session
from tests.matching import overlap, rows_of, unmatched
from tests.real_data import real

FP32 = [
    *("yolov5n", "yolov5n_dynamic", "yolov5n_raw", "yolov8n", "yolo11n", "yolo11n_dynamic", "yolo11n_nms"),
    *("yolo26n", "untrained_yolov8", "untrained_yolov10", "untrained_yolo11", "untrained_yolo26"),
    *("untrained_yolo26_default", "untrained_yolov7tiny_raw", "untrained_yolov7tiny_nms"),
    "untrained_yolov7tiny_trtnms",
]


def beside_the_maker(name, tmp_path, **keywords):
    """Our rows and the maker's, for each photo."""
    recorded = json.loads(real(f"expected/{name}.json").read_text())
    if name.endswith("_raw"):
        keywords["spec"] = tmp_path / "spec.yaml"
        keywords["spec"].write_text(f"family: yolov5\nanchors: {recorded['anchors_px']}")
    with Detector(real(f"models/{name}.onnx"), backend="cpu", fit=False, iou=0.45, **keywords) as detector:
        for photo, boxes in recorded["detections"].items():
            frame = cv2.imread(real(f"coco/images/{photo}"))
            limits = frame.shape[1::-1] * 2
            theirs = [[*np.clip(box["xyxy"], 0, limits), box["score"], box["class"]] for box in boxes]
            yield rows_of(detector(frame)), np.reshape(theirs, (-1, 6))


@pytest.mark.parametrize("name", FP32)
def test_fp32_files_give_the_makers_boxes(name, tmp_path):
    pairs = list(beside_the_maker(name, tmp_path))
    assert sum(len(theirs) for _, theirs in pairs) > 100
    for ours, theirs in pairs:
        assert unmatched(ours, theirs, 1, 0.005) == ([], [])


def test_yolox_gives_the_makers_boxes(tmp_path):
    for ours, theirs in beside_the_maker("yolox_nano", tmp_path, multi_label=True):
        new, lost = unmatched(ours, theirs, 1, 0.005)
        assert lost == []
        for box in new:  # YOLOX's NMS counts each box a pixel larger, and so drops a borderline one more
            rivals = theirs[(theirs[:, 5] == box[5]) & (theirs[:, 4] > box[4])]
            grown = np.array([0, 0, 1, 1])
            assert any(overlap(box[:4] + grown, rival[:4] + grown) > 0.45 for rival in rivals)


@pytest.mark.parametrize("name", ["yolov5n_fp16", "yolov8n_int8"])
def test_rounded_files_find_the_makers_objects(name, tmp_path):
    """Their own tails round boxes, and integer kernels differ between processors, so overlap decides."""
    checked = 0
    for ours, theirs in beside_the_maker(name, tmp_path):
        for sure, others in ((ours, theirs), (theirs, ours)):
            for box in sure[sure[:, 4] > 0.5]:
                assert any(other[5] == box[5] and overlap(box, other) > 0.7 for other in others)
                checked += 1
    assert checked > 40


def test_the_qdq_file_scores_as_it_does_whole_and_finds_the_makers_faces(tmp_path):
    """Integer kernels round otherwise than the recorded run, so it is held to the file as run here."""
    path, frame = (
        real("models/custom_face_yolo11n_qdq.onnx"),
        cv2.imread(real("coco/images/000000005001.jpg")),
    )
    frame = cv2.resize(frame, (640, 640))
    pixels = (frame[..., ::-1].transpose(2, 0, 1)[None] / 255).astype(np.float32)
    scores = open_session(path.read_bytes()).run(None, {"images": pixels})[0][0, 4]
    with Detector(path, backend="cpu", iou=1.0) as detector:
        np.testing.assert_allclose(
            detector(frame).confidence, np.sort(scores[scores > 0.25])[::-1], atol=1e-6
        )
    faces = [
        (face, ours)
        for ours, theirs in beside_the_maker(path.stem, tmp_path)
        for face in theirs
        if face[4] > 0.5
    ]
    assert len(faces) > 20
    assert all(any(overlap(face, box) > 0.5 for box in ours) for face, ours in faces)


def test_a_fitted_static_export_equals_the_dynamic_export():
    frame = cv2.resize(cv2.imread(real("coco/images/000000184324.jpg")), (1920, 1080))
    with (
        Detector(real("models/yolo11n.onnx"), backend="cpu") as static,
        Detector(real("models/yolo11n_dynamic.onnx"), backend="cpu", imgsz="384x640", fit=False) as dynamic,
    ):
        assert len(static(frame)) > 10
        assert unmatched(rows_of(static(frame)), rows_of(dynamic(frame)), 0.01, 1e-4) == ([], [])
