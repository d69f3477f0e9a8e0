import sys
from types import SimpleNamespace

import cv2
import numpy as np
import pytest

from edge_yolo import Detections
from edge_yolo.core.masks import Masks, Patch
from edge_yolo.media.drawing import class_colour


@pytest.mark.parametrize("rows", [np.array([1, 2]), [1, 2], np.array([False, True, True])], ids=repr)
def test_a_subset_keeps_each_detections_own_mask(rows):
    boxes = [(left, 0, left + 2, 2) for left in (0, 3, 6)]
    patches = [(Patch(np.ones((1, 1), "f4"), box[:2], (2, 2), box),) for box in boxes]
    masks = Masks(patches, (2, 8))
    found = Detections(np.array(boxes, "f4"), np.ones(3, "f4"), np.zeros(3, "i4"), ("a",), masks=masks)
    subset = found.take(rows)
    assert subset.xyxy[:, 0].tolist() == [3, 6]
    assert [np.flatnonzero(mask[0]).tolist() for mask in subset.mask] == [[3, 4], [6, 7]]


def one(**shapes):
    box = np.array([[100, 100, 300, 300]], np.float32)
    return Detections(box, np.ones(1, "f4"), np.zeros(1, "i4"), ("a",), **shapes)


LEFT_HALF = Masks(
    [(Patch(np.array([[1, -1]], "f4"), (100, 100), (100, 200), (100, 100, 300, 300)),)], (640, 640)
)
SLANTED = np.array([[200, 200, 200, 40, np.pi / 4]], np.float32)


def test_each_shape_is_drawn_where_it_is():
    black, colour = np.zeros((640, 640, 3), np.uint8), np.array(class_colour(0))
    masked = one(masks=LEFT_HALF).draw(black)
    assert np.abs(masked[110:290, 110:200] - colour * 0.45).max() <= 1
    assert not masked[110:290, 200:290].any()

    turned = one(xywhr=SLANTED).draw(black)
    assert (turned[270, 270] == colour).all()  # clockwise: the long axis ends at the lower right
    assert not turned[[200, 270, 299], [200, 130, 200]].any()

    points = np.zeros((1, 17, 3), np.float32)
    points[0, 5:8] = (150, 150, 0.9), (250, 150, 0.9), (150, 250, 0.2)  # the shoulders, and an unsure elbow
    posed = one(keypoints=points).draw(black)
    assert (posed[150, 150] == 255).all()
    assert (posed[150, 200] == colour).all()
    assert not posed[160:290, 110:290].any()


def test_supervision_gets_the_shapes_by_its_own_names(monkeypatch):
    monkeypatch.setitem(sys.modules, "supervision", SimpleNamespace(Detections=SimpleNamespace))
    given = one(masks=LEFT_HALF, xywhr=SLANTED, keypoints=np.ones((1, 5, 3), "f4")).to_supervision()
    assert (given.mask.shape, given.mask.dtype, given.mask.sum()) == ((1, 640, 640), bool, 100 * 200)
    assert given.data["keypoints"].shape == (1, 5, 3)
    expected = cv2.boxPoints(((200, 200), (200, 40), 45))
    np.testing.assert_allclose(
        np.sort(given.data["xyxyxyxy"][0], axis=0), np.sort(expected, axis=0), atol=1e-3
    )
