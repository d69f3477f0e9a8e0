"""Mask logits from the prototypes, inside each kept box only."""

import numpy as np
from numpy.typing import NDArray

from edge_yolo.core.head import Prototypes
from edge_yolo.core.masks import Patch, pixel_bounds
from edge_yolo.ops.fields import Floats, Indices, Outputs


def windows_of(boxes_xyxy: Floats, maps: Prototypes) -> Indices:
    """N x (left, top, right, bottom): the cells that each box's pixels are blended from. Never empty."""
    cells = boxes_xyxy / np.float32(maps.stride)
    limit = np.array((maps.columns, maps.rows), np.float32)
    first = np.minimum(np.maximum(np.floor(cells[:, :2] - np.float32(0.5)), 0), limit - 1)
    stop = np.maximum(np.minimum(np.floor(cells[:, 2:]) + 2, limit), first + 1)
    return np.hstack([first, stop]).astype(np.intp)


@np.errstate(all="ignore")
def mask_logits(maps: Prototypes, outputs: Outputs, boxes_xyxy: Floats, weights: Floats) -> list[Floats]:
    """A new array for each box's window."""
    planes = outputs[maps.tensor].reshape(-1, maps.rows, maps.columns).astype(np.float32, copy=False)
    windows = windows_of(boxes_xyxy, maps).tolist()
    # A matrix product would wake BLAS's threads, which then spin on the cores that the network needs.
    return [
        np.einsum("c,cyx->yx", mix, planes[:, top:bottom, left:right])
        for mix, (left, top, right, bottom) in zip(weights, windows, strict=True)
    ]


def network_patches(maps: Prototypes, boxes_xyxy: Floats, logits: list[Floats]) -> list[Patch]:
    """The masks in network pixels."""
    size = np.array((maps.columns, maps.rows) * 2) * maps.stride
    origins = (windows_of(boxes_xyxy, maps)[:, :2] * maps.stride).tolist()
    boxes = np.minimum(np.maximum(boxes_xyxy, 0), size).tolist()
    return [
        Patch(values, (x, y), (maps.stride, maps.stride), pixel_bounds(box))
        for values, (x, y), box in zip(logits, origins, boxes, strict=True)
    ]


def has_pixels(patch: Patch) -> bool:
    """Four neighbouring cells above 0, well inside the window, settle it with no enlarging."""
    inner: NDArray[np.bool_] = patch.logits[2:-2, 2:-2] > 0
    upright = inner[1:] & inner[:-1]
    return bool((upright[:, 1:] & upright[:, :-1]).any() or patch.pixels().any())
