"""Raw box values to corners, by each BoxRule."""

import numpy as np

from edge_yolo.core.head import BoxRule, HeadSpec, Level
from edge_yolo.ops.fields import Floats, Indices, Outputs, by_level, cell_places, gather, sigmoid


@np.errstate(all="ignore")
def decode_boxes(head: HeadSpec, outputs: Outputs, boxes: Indices, angles: Floats | None = None) -> Floats:
    """N x 4 corners in network pixels for the given box numbers, which may repeat.

    Rotated boxes need their `angles`. Their corners are those from before the turn about their centres.
    """
    corners = np.empty((len(boxes), 4), np.float32)
    for level, here, within in by_level(head, boxes):
        if len(here):
            values = gather(outputs, level, level.box, 4 * head.bins, within)
            corners[here] = _corners(head, level, values, within, None if angles is None else angles[here])
    return corners


def _corners(head: HeadSpec, level: Level, values: Floats, boxes: Indices, angles: Floats | None) -> Floats:
    rule = head.box_rule
    anchors, cell_xy = cell_places(level, boxes)
    if rule.is_decoded:
        corners = values if rule is BoxRule.CORNERS else _around(values[:, :2], values[:, 2:])
        return corners * np.array([unit * 2 for unit in level.anchors_px], np.float32)[anchors]

    stride = np.array(level.stride_xy, np.float32)
    if rule is BoxRule.DISTANCES:
        if head.bins > 1:
            values = _expected_bins(values, head.bins)
        centre = cell_xy + np.float32(level.centre_gain / 2)
        if angles is not None:
            x, y = (values[:, 2:] - values[:, :2]).T * np.float32(0.5)
            cos, sin = np.cos(angles), np.sin(angles)
            centre += np.column_stack([x * cos - y * sin, x * sin + y * cos])
            return _around(centre * stride, (values[:, :2] + values[:, 2:]) * stride)
        return np.hstack([(centre - values[:, :2]) * stride, (centre + values[:, 2:]) * stride])

    shift, size = values[:, :2], values[:, 2:]
    if rule in (BoxRule.ANCHOR_EXP, BoxRule.ANCHOR_SQUARE):
        shift = sigmoid(shift) * np.float32(level.centre_gain) - np.float32((level.centre_gain - 1) / 2)
    if rule in (BoxRule.ANCHOR_EXP, BoxRule.CELL_EXP):
        size = np.exp(size)
    elif rule is BoxRule.ANCHOR_SQUARE:
        size = np.square(sigmoid(size) * np.float32(2))
    elif rule is BoxRule.CELL_SQUARE:
        size = np.square(size)
    return _around((cell_xy + shift) * stride, size * np.array(level.anchors_px, np.float32)[anchors])


def _expected_bins(logits: Floats, bins: int) -> Floats:
    """N x 4: the mean of each side's softmax. With the bins first, NumPy works on long rows."""
    weights = logits.reshape(-1, bins).T.copy()
    weights -= weights.max(axis=0)
    np.exp(weights, out=weights)
    means: Floats = np.einsum("b,bn->n", np.arange(bins, dtype=np.float32), weights) / weights.sum(axis=0)
    return means.reshape(-1, 4)


def centre_size(boxes_xyxy: Floats) -> Floats:
    low, high = boxes_xyxy[:, :2], boxes_xyxy[:, 2:]
    return np.hstack([(low + high) * np.float32(0.5), high - low])


def _around(centre: Floats, size: Floats) -> Floats:
    half = size * np.float32(0.5)
    return np.hstack([centre - half, centre + half])
