import numpy as np
import pytest

from edge_yolo import Detections
from edge_yolo.core.masks import Masks, Patch


@pytest.mark.parametrize("rows", [np.array([1, 2]), [1, 2], np.array([False, True, True])], ids=repr)
def test_a_subset_keeps_each_detections_own_mask(rows):
    boxes = [(left, 0, left + 2, 2) for left in (0, 3, 6)]
    patches = [(Patch(np.ones((1, 1), "f4"), box[:2], (2, 2), box),) for box in boxes]
    masks = Masks(patches, (2, 8))
    found = Detections(np.array(boxes, "f4"), np.ones(3, "f4"), np.zeros(3, "i4"), ("a",), masks=masks)
    subset = found.take(rows)
    assert subset.xyxy[:, 0].tolist() == [3, 6]
    assert [np.flatnonzero(mask[0]).tolist() for mask in subset.mask] == [[3, 4], [6, 7]]
