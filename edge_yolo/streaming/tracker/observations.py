"""A frame's detections as the tracker needs them: checked, measured, and with their duplicates known."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from edge_yolo.core.detections import Detections
from edge_yolo.core.errors import InputError
from edge_yolo.core.frame import Frame
from edge_yolo.core.names import names_in_order
from edge_yolo.streaming.tracker.appearance import VALUES, colours
from edge_yolo.streaming.tracker.matching import Reals, Rows, nearby
from edge_yolo.streaming.tracker.tracks import Boxes

_EDGE = 0.02  # of the frame: a box that ends so near its edge is cut by it
_THINNEST = 0.02  # of a box's length; one may be clipped to nothing
_SAME = 0.7  # the IoU of two boxes around one object, whatever their classes
_PART = 0.2  # the least IoU of a box around part of an object
_ALIKE, _INSIDE = 0.45, 0.8  # within a class: the IoU, or the share of the smaller box, that suggests as much


def checked(found: Detections) -> Detections:
    """With arrays of the documented types, from lists or from arrays of any type."""
    if not isinstance(found, Detections):
        raise InputError(
            f"This is a {type(found).__name__}. Pass Detections(xyxy, confidence, class_id, names)."
        )
    try:
        xyxy, confidence = np.asarray(found.xyxy, np.float32), np.asarray(found.confidence, np.float32)
        class_id, count = np.asarray(found.class_id, np.int32), confidence.size
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"xyxy, confidence and class_id must be arrays of numbers ({error}).") from None
    if not (count or xyxy.size):
        xyxy = xyxy.reshape(0, 4)
    if (xyxy.shape, confidence.shape, class_id.shape) != ((count, 4), (count,), (count,)):
        raise InputError(
            f"xyxy, confidence and class_id have the shapes {xyxy.shape}, {confidence.shape} and "
            f"{class_id.shape}; they must be (N, 4), (N,) and (N,)."
        )
    names = found.names if isinstance(found.names, tuple) else names_in_order(found.names, "Detections")
    if count:
        if not (np.isfinite(xyxy).all() and (xyxy[:, 2:] >= xyxy[:, :2]).all()):
            raise InputError("A box has a corner that is no number, or a negative size. Pass x1, y1, x2, y2.")
        if not 0 <= confidence.min() <= confidence.max() <= 1.001:
            raise InputError(
                f"confidence runs from {confidence.min()} to {confidence.max()}, not within 0 to 1."
            )
        if not 0 <= class_id.min() <= class_id.max() < len(found.names):
            raise InputError(
                f"class_id runs from {class_id.min()} to {class_id.max()}, with only {len(names)} names."
            )
    same_arrays = xyxy is found.xyxy and confidence is found.confidence and class_id is found.class_id
    if same_arrays and names is found.names:
        return found
    return replace(found, xyxy=xyxy, confidence=confidence, class_id=class_id, names=names)


def observed(found: Detections, rows: Rows, frame: Frame | None, edges: Reals | None) -> Boxes:
    xyxy = found.xyxy[rows]
    corners = xyxy.T.astype(np.float64, order="C")
    low, high = corners[:2], corners[2:]
    size = np.maximum(high - low, _THINNEST * (high - low).max(axis=0) + 1e-6)
    cut, colour = np.zeros(size.shape), np.full((VALUES, len(rows)), np.nan, np.float32)
    if edges is not None:
        margin = (edges[1] - edges[0]) * _EDGE
        cut += high >= edges[1] - margin
        cut -= low <= edges[0] + margin
    if frame and len(rows) and not frame.on_device:  # fetching the pixels would cost more than they are worth
        colour[:] = colours(frame, xyxy).T
    return Boxes(
        (low + high) / 2, size, cut, colour, found.confidence[rows], found.class_id[rows].astype(np.intp)
    )


def duplicates(boxes: Boxes) -> tuple[NDArray[np.bool_], tuple[Rows, Rows]]:
    """Of boxes sorted best first: which repeat a better one, and pairs (better, worse) that may do so."""
    first, second = nearby(boxes.centre, boxes.size / 2, boxes.centre)
    differ, repeated = first != second, np.zeros(len(boxes), bool)
    first, second = first[differ], second[differ]
    if not len(first):
        return repeated, (first, second)
    better, worse = np.minimum(first, second), np.maximum(first, second)
    size, other = boxes.size.take(better, axis=-1), boxes.size.take(worse, axis=-1)
    apart = np.abs(boxes.centre.take(better, axis=-1) - boxes.centre.take(worse, axis=-1))
    shared = np.minimum((size + other) / 2 - apart, np.minimum(size, other)).prod(axis=0)
    area, other_area = size[0] * size[1], other[0] * other[1]
    iou = shared / (area + other_area - shared)
    repeated[worse[iou > _SAME]] = True
    alike = (iou > _ALIKE) | (iou > _PART) & (shared > _INSIDE * np.minimum(area, other_area))
    alike &= boxes.class_id[better] == boxes.class_id[worse]
    return repeated, (better[alike], worse[alike])
