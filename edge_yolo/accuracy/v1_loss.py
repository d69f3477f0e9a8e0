"""The sum-of-squares loss of the YOLOv1 paper, for one image and for a data set."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from edge_yolo.accuracy.categories import CategoryMap
from edge_yolo.accuracy.scoring import Flags
from edge_yolo.core.errors import InputError
from edge_yolo.core.frame import Frame
from edge_yolo.core.head import BoxRule, HeadSpec
from edge_yolo.datasets.dataset import DataSet
from edge_yolo.models.prepare import Prepared
from edge_yolo.ops.boxes import decode_boxes
from edge_yolo.ops.fields import Outputs, view
from edge_yolo.ops.letterbox import letterbox
from edge_yolo.ops.nms import pairwise_iou

COORDINATE_WEIGHT = 5.0
NO_OBJECT_WEIGHT = 0.5


class V1Loss(NamedTuple):
    """Each term already has its weight, so they add up to `total`."""

    coordinates: float  # x, y, sqrt w and sqrt h of each object's responsible box
    object: float  # the confidence of those boxes
    no_object: float  # the confidence of all other boxes
    classes: float  # the class values of cells that hold an object

    @property
    def total(self) -> float:
        return sum(self)


def require_v1(head: HeadSpec) -> None:
    if head.box_rule not in (BoxRule.CELL_SQUARE, BoxRule.CELL_LINEAR):
        raise InputError("The loss is YOLOv1's, and this model has another head. Leave --loss out.")


def v1_loss(
    head: HeadSpec, outputs: Outputs, boxes_xyxy: ArrayLike, class_ids: ArrayLike, rescore: bool = True
) -> V1Loss:
    """`outputs` are one frame's raw outputs, and `boxes_xyxy` its N x 4 true boxes in network pixels.

    An object belongs to the cell of its centre, and a cell keeps only its first object. The responsible
    box's confidence should be its IoU with the object, or 1 without `rescore`.
    """
    require_v1(head)
    (level,) = head.levels
    assert level.objectness is not None
    truth, labels = _checked_truth(boxes_xyxy, class_ids, head.class_channels)
    raw = view(outputs, level, level.box, 4).astype(np.float64)  # boxes x 4 x cells
    confidence = view(outputs, level, level.objectness, 1)[:, 0].astype(np.float64)
    class_values = view(outputs, level, level.classes, head.class_channels)[0].astype(np.float64)

    grid = np.array([level.columns, level.rows])
    image_wh = grid * level.stride_xy
    centres = (truth[:, :2] + truth[:, 2:]) / 2 / level.stride_xy  # in cells
    column_row = np.clip(centres.astype(int), 0, grid - 1)
    cells, firsts = np.unique(column_row @ (1, level.columns), return_index=True)
    responsible = np.zeros(confidence.shape, bool)
    coordinate_error = object_error = class_error = 0.0
    for cell, at in zip(cells, firsts, strict=True):
        predicted = decode_boxes(head, outputs, np.arange(len(raw)) * level.cells + cell)
        box, iou = _responsible_box(predicted / np.tile(image_wh, 2), truth[at] / np.tile(image_wh, 2))
        shift, roots = raw[box, :2, cell], raw[box, 2:, cell]
        if head.box_rule is BoxRule.CELL_LINEAR:
            roots = np.sign(roots) * np.sqrt(np.abs(roots))
        true_roots = np.sqrt((truth[at, 2:] - truth[at, :2]) / image_wh)
        coordinate_error += _squared(shift - (centres[at] - column_row[at])) + _squared(roots - true_roots)
        object_error += _squared(confidence[box, cell] - (iou if rescore else 1))
        class_error += _squared(class_values[:, cell] - (np.arange(head.class_channels) == labels[at]))
        responsible[box, cell] = True
    no_object_error = _squared(confidence[~responsible])
    return V1Loss(
        COORDINATE_WEIGHT * coordinate_error, object_error, NO_OBJECT_WEIGHT * no_object_error, class_error
    )


def _checked_truth(
    boxes_xyxy: ArrayLike, class_ids: ArrayLike, classes: int
) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
    truth, labels = np.asarray(boxes_xyxy, np.float64).reshape(-1, 4), np.asarray(class_ids, np.int64).ravel()
    if not (np.isfinite(truth).all() and (truth[:, 2:] >= truth[:, :2]).all()):
        raise InputError("Each true box must be x1, y1, x2, y2, with x1 <= x2 and y1 <= y2.")
    if len(labels) != len(truth) or not ((labels >= 0) & (labels < classes)).all():
        raise InputError(f"Each of the {len(truth)} true boxes needs one class id from 0 to {classes - 1}.")
    return truth, labels


def _responsible_box(predicted: NDArray[np.float64], true: NDArray[np.float64]) -> tuple[int, float]:
    """The best IoU wins; if no box overlaps, the nearest in centre and size does. Corners are fractions."""
    iou = np.nan_to_num(pairwise_iou(predicted.astype(np.float32), true[None].astype(np.float32))[:, 0])
    low, high = (predicted - true)[:, :2], (predicted - true)[:, 2:]
    distance = (np.square((low + high) / 2) + np.square(high - low)).sum(axis=1)
    box = int(iou.argmax() if iou.max() > 0 else distance.argmin())
    return box, float(iou[box])


def _squared(errors: ArrayLike) -> float:
    return float(np.square(errors).sum())


def mean_v1_loss(
    model: Prepared, frames: Iterable[Frame], dataset: DataSet, categories: CategoryMap, wanted: Flags
) -> dict[str, float]:
    """Each term's mean over `frames`, whose indices are their images' numbers. `wanted` picks the labels."""
    # Backends keep raw outputs to themselves, so this runs a session of its own.
    from edge_yolo.models.onnx.session import open_session, run_on_picture

    spec, session = model.spec, open_session(model.onnx)
    class_of = {category: class_id for class_id, category in enumerate(categories.of_class.tolist())}
    rows = np.flatnonzero(wanted)
    rows = rows[np.argsort(dataset.image[rows], kind="stable")]
    starts = np.searchsorted(dataset.image[rows], np.arange(len(dataset.paths) + 1))
    losses = []
    for frame in frames:
        tensor, at = letterbox(frame, spec.input, spec.input.size)
        outputs = run_on_picture(session, spec.head.tensors, tensor)
        own = rows[starts[frame.index] : starts[frame.index + 1]]
        gain = (at.width / at.source_width, at.height / at.source_height)
        corner, extent = dataset.xywh[own, :2] * gain + (at.left, at.top), dataset.xywh[own, 2:] * gain
        classes = [class_of[category] for category in dataset.class_id[own].tolist()]
        losses.append(v1_loss(spec.head, outputs, np.hstack([corner, corner + extent]), classes))
    mean = V1Loss(*np.mean(losses, axis=0).tolist())
    return {**mean._asdict(), "total": mean.total}
