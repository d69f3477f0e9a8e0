import json
import re
from importlib.resources import files

import av
import numpy as np
import pytest

from edge_yolo import Detector, evaluate
from edge_yolo.accuracy.demo_scene import scene_accuracy
from edge_yolo.media.images import read_image, write_image
from edge_yolo.media.scene import NAMES, SIZE, scene_frames

UNSEEN = range(500, 520)


def test_the_command(edge_yolo, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, report, _ = edge_yolo("demo", "--backend", "cpu")
    assert status == 0
    assert float(re.search(r"mAP50 ([\d.]+)", report)[1]) >= 0.9
    assert all(words in report for words in ("synthetic", "ms median", "edge-yolo detect MODEL"))

    ((frame, truth),) = scene_frames(count=1)
    with Detector("demo", backend="cpu") as detector:
        found = detector(frame)
    assert sorted(found.labels) == sorted(truth.labels)
    saved = read_image("edge-yolo-demo/demo.jpg").astype(int)
    assert np.square(saved - found.draw(frame)).mean() < np.square(saved - frame.planes[0]).mean() / 5
    with av.open("edge-yolo-demo/demo.mp4") as clip:
        stream = clip.streams.video[0]
        assert (stream.frames, stream.codec_context.height, stream.codec_context.width) == (90, *SIZE)


@pytest.fixture(scope="module")
def unseen_scenes(tmp_path_factory):
    """As a COCO data set."""
    folder, images, labels = tmp_path_factory.mktemp("scenes"), [], []
    for seed in UNSEEN:
        ((frame, truth),) = scene_frames(seed, 1)
        write_image(folder / f"{seed}.bmp", frame.planes[0])
        images.append({"id": seed, "file_name": f"{seed}.bmp", "height": SIZE[0], "width": SIZE[1]})
        for (x1, y1, x2, y2), class_id in zip(truth.xyxy.tolist(), truth.class_id.tolist(), strict=True):
            box = [x1, y1, x2 - x1, y2 - y1]
            labels.append({"id": len(labels) + 1, "image_id": seed, "category_id": class_id, "bbox": box})
    categories = [{"id": class_id, "name": name} for class_id, name in enumerate(NAMES)]
    (folder / "scenes.json").write_text(
        json.dumps({"images": images, "annotations": labels, "categories": categories})
    )
    return folder / "scenes.json"


@pytest.mark.parametrize("options", [{"fit": False}, {"fit": True, "imgsz": 384}], ids=str)
def test_accuracy_on_unseen_scenes(unseen_scenes, options):
    assert evaluate("demo", unseen_scenes, backend="cpu", **options).map50 >= 0.9


def test_the_demo_reports_what_eval_would(unseen_scenes):
    evaluation = evaluate("demo", unseen_scenes, backend="cpu", fit=True)
    with Detector("demo", backend="cpu") as detector:
        assert scene_accuracy(detector, UNSEEN) == pytest.approx((evaluation.map50, evaluation.map))
    assert evaluation.map50 >= 0.9


def test_the_model_is_under_a_megabyte():
    assert len((files("edge_yolo") / "assets" / "demo.onnx").read_bytes()) < 1_000_000
