"""Mask and keypoint mAP, on labels made from a model's own results and then spoilt by a known amount."""

import json

import cv2
import numpy as np
import pytest

from edge_yolo import Detector, InputError, evaluate
from edge_yolo.datasets.reader import read_dataset
from edge_yolo.media.images import write_image
from tests.backends.backends import picture
from tests.task_exports import save_task_export

HEIGHT, WIDTH = 192, 256
OPTIONS = {"backend": "cpu", "conf": 0.2, "iou": 0.1, "max_det": 4, "agnostic": True, "multi_label": False}


def found_by(folder, kind, **options):
    model = save_task_export(folder / "m.onnx", kind, metadata={"names": "['a', 'b']"}, **options)
    photos = [folder / "images" / f"{seed}.png" for seed in range(3)]
    for seed, photo in enumerate(photos):
        write_image(photo, picture(HEIGHT, WIDTH, seed).planes[0])
    with Detector(model, fit=False, **OPTIONS) as detector:
        return model, detector(photos)


def coco(folder, results, shape_of):
    annotations = [
        {"image_id": image, "category_id": int(found.class_id[row]), "bbox": [x, y, far - x, low - y]}
        | shape_of(found, row)
        for image, found in enumerate(results)
        for row, (x, y, far, low) in enumerate(found.xyxy.tolist())
    ]
    images = [
        {"id": i, "file_name": f"{i}.png", "height": HEIGHT, "width": WIDTH} for i in range(len(results))
    ]
    categories = [{"id": 0, "name": "a"}, {"id": 1, "name": "b"}]
    document = {"images": images, "annotations": annotations, "categories": categories}
    (folder / "labels.json").write_text(json.dumps(document))
    return folder / "labels.json"


def yolo(folder, rows_by_image, extra=""):
    (folder / "labels").mkdir(exist_ok=True)
    for image, rows in enumerate(rows_by_image):
        (folder / "labels" / f"{image}.txt").write_text(
            "".join(" ".join(map(str, row)) + "\n" for row in rows)
        )
    (folder / "data.yaml").write_text(f"val: images\nnames: [a, b]\n{extra}")
    return folder / "data.yaml"


def shifted(points, area, sigmas, similarity):
    """Each point moves by as much as gives it this object keypoint similarity."""
    moved = points.astype(float)
    moved[:, 0] += 2 * np.array(sigmas) * np.sqrt(-2 * area * np.log(similarity))
    moved[:, 2] = 2
    return moved


@pytest.mark.parametrize(("share", "expected"), [(1, 1), (0.72, 0.5), (0.3, 0)])
def test_mask_map_follows_the_overlap(tmp_path, share, expected):
    model, results = found_by(tmp_path, "seg8")

    def part_of_mask(found, row):
        flat = found.mask[row].T.flatten()
        flat[np.flatnonzero(flat)[round(flat.sum() * share) :]] = False
        edges = np.flatnonzero(np.diff(flat, prepend=False))
        return {"segmentation": {"size": [HEIGHT, WIDTH], "counts": np.diff([0, *edges, flat.size]).tolist()}}

    figures = evaluate(model, coco(tmp_path, results, part_of_mask), **OPTIONS).to_dict()
    assert (figures["map"], figures["mask_map"]) == pytest.approx((1, expected))
    assert (figures["mask_map50"], figures["mask_map75"]) == (int(share > 0.5), int(share > 0.75))


@pytest.mark.parametrize(("similarity", "expected"), [(1, 1), (0.82, 0.7)])
@pytest.mark.parametrize("count", [17, 5])
def test_keypoint_map_follows_the_similarity(edge_yolo, tmp_path, count, similarity, expected):
    model, results = found_by(tmp_path, "pose8", points=(count, 3))
    person = np.array([26, 25, 25, 35, 35, 79, 79, 72, 72, 62, 62, 107, 107, 87, 87, 89, 89]) / 1000

    def keypoints(found, row):
        points = shifted(found.keypoints[row], 900, person if count == 17 else [0.2] * 5, similarity)
        points[1] = 0  # not labelled
        return {"keypoints": points.ravel().tolist(), "area": 900}

    flags = "--backend cpu --conf 0.2 --iou 0.1 --max-det 4 --agnostic --no-multi-label"
    data = coco(tmp_path, results, keypoints)
    outcome = edge_yolo("eval", model, data, *flags.split(), "--html", tmp_path / "r.html")
    assert outcome.status == 0
    assert f"keypoint mAP50-95 {expected:.4f}, mAP50 1.0000" in outcome.out
    assert "Keypoint mAP50-95" in (tmp_path / "r.html").read_text()


@pytest.mark.parametrize("values", [2, 3])
def test_yolo_keypoint_rows_with_their_own_sigmas(tmp_path, values):
    model, results = found_by(tmp_path, "pose8")

    def row(found, at):
        low, high = found.xyxy[at].reshape(2, 2).astype(float)
        points = shifted(found.keypoints[at], np.prod(high - low) * 0.53, [0.05] * 5, 0.67)
        points /= (WIDTH, HEIGHT, 1)
        box = np.hstack([(low + high) / 2, high - low]) / ((WIDTH, HEIGHT) * 2)
        return [found.class_id[at], *box, *points[:, :values].ravel()]

    rows = [[row(found, at) for at in range(len(found))] for found in results]
    data = yolo(tmp_path, rows, f"kpt_shape: [5, {values}]\nkpt_oks_sigmas: {[0.05] * 5}")
    assert evaluate(model, data, **OPTIONS).task_maps["keypoint_map"] == pytest.approx(0.4)
    with pytest.raises(InputError, match=r"0\.txt, line 1: expected 4 keypoints"):
        evaluate(model, yolo(tmp_path, rows, f"kpt_shape: [4, {values}]"), **OPTIONS)
    with pytest.raises(InputError, match="describes 4 keypoints an object, and the model gives 5"):
        evaluate(
            model,
            yolo(tmp_path, [[r[:-values] for r in image] for image in rows], f"kpt_shape: [4, {values}]"),
        )


def test_yolo_polygons_score_as_cocos_do(tmp_path):
    model, results = found_by(tmp_path, "seg8")

    def hull(found, row):
        pixels = cv2.findNonZero(found.mask[row].astype(np.uint8)).reshape(-1, 2)
        return cv2.convexHull(np.vstack([pixels, pixels + 1])).reshape(-1, 2)

    rows = [
        [[found.class_id[at], *(hull(found, at) / (WIDTH, HEIGHT)).ravel()] for at in range(len(found))]
        for found in results
    ]
    as_coco = coco(tmp_path, results, lambda found, at: {"segmentation": [hull(found, at).ravel().tolist()]})
    first, second = (evaluate(model, data, **OPTIONS).task_maps for data in (as_coco, yolo(tmp_path, rows)))
    assert 0.1 < first["mask_map"] < 1
    assert first == pytest.approx(second)
    assert len(read_dataset(as_coco).read_masks_and_keypoints()) == sum(map(len, results))


def test_labels_with_boxes_only_say_so(tmp_path, caplog):
    model, results = found_by(tmp_path, "pose8")
    result = evaluate(model, coco(tmp_path, results, lambda *_: {}), **OPTIONS)
    assert (result.map, result.task_maps) == (pytest.approx(1), {})
    assert "no keypoints, so only boxes are scored" in caplog.text


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ({"segmentation": [[1, 2, 3, 4, 9, 9, 7]]}, "x and y for each point"),
        ({"segmentation": {"size": [HEIGHT, WIDTH], "counts": [5, 5]}}, "add up"),
        ({"segmentation": {"size": [HEIGHT, WIDTH], "counts": "~"}}, "counts"),
        ({"segmentation": {"size": [9, 9], "counts": [81]}}, "wrong size"),
        ({"keypoints": [1, 2]}, "x, y and visibility"),
    ],
)
def test_a_malformed_shape_is_refused(tmp_path, shape, message):
    model, results = found_by(tmp_path, "seg8")
    with pytest.raises(InputError, match=rf"labels\.json.*{message}"):
        evaluate(model, coco(tmp_path, results, lambda *_: shape), **OPTIONS)
