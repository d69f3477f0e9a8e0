"""The GPU's keypoints, angles and masks against NumPy's, from the same engine's raw outputs."""

import numpy as np

from edge_yolo.core.detections import Detections
from edge_yolo.core.errors import CheckError
from edge_yolo.core.masks import Masks
from edge_yolo.ops.nms import pairwise_iou

_COMPARED = 9
_SAME_BOX_IOU = 0.98
# Both read one network, so only rounding lies between them. This is a share of the box, or radians.
_LIMIT = 0.05


def require_same_shapes(found: Detections, expected: Detections) -> None:
    """The median decides, since two neighbouring cells can give one box and different shapes."""
    overlaps = np.nan_to_num(pairwise_iou(found.xyxy[:_COMPARED], expected.xyxy))
    overlaps *= found.class_id[:_COMPARED, None] == expected.class_id
    pairs = [(row, int(line.argmax())) for row, line in enumerate(overlaps) if (line > _SAME_BOX_IOU).any()]
    gaps = [_gap(found, expected, *pair) for pair in pairs]
    if gaps and not np.median(gaps) <= _LIMIT:
        shapes = "masks" if found.masks else "keypoints" if found.xywhr is None else "angles"
        raise CheckError(
            f"The GPU's kernels give other {shapes} than the CPU does from the same engine's outputs. "
            "Use --backend cpu, and report a bug with what edge-yolo doctor prints."
        )


def _gap(found: Detections, expected: Detections, row: int, other: int) -> float:
    if found.masks and expected.masks:
        ours, theirs = (
            Masks([m.patches[at]], m.size).full() for m, at in ((found.masks, row), (expected.masks, other))
        )
        return int((ours ^ theirs).sum()) / max(int(found.masks.crop(row).pixels.size), 1)
    if found.keypoints is not None and expected.keypoints is not None:
        side = float((found.xyxy[row, 2:] - found.xyxy[row, :2]).max())
        errors = np.abs(found.keypoints[row] - expected.keypoints[other]) / (side, side, 1)
        return float(errors.mean(axis=0).max())
    assert found.xywhr is not None and expected.xywhr is not None
    return abs(float(found.xywhr[row, 4] - expected.xywhr[other, 4]))
