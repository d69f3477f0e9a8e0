"""The YOLOv1 loss over a data set. Backends keep raw outputs to themselves, so this runs its own session."""

from collections.abc import Iterable

import numpy as np

from edge_yolo.accuracy.categories import CategoryMap
from edge_yolo.accuracy.scoring import Flags
from edge_yolo.accuracy.v1_loss import V1Loss, v1_loss
from edge_yolo.core.frame import Frame
from edge_yolo.datasets.dataset import DataSet
from edge_yolo.models.onnx.session import open_session, run_on_picture
from edge_yolo.models.prepare import Prepared
from edge_yolo.ops.letterbox import letterbox


def mean_v1_loss(
    model: Prepared, frames: Iterable[Frame], dataset: DataSet, categories: CategoryMap, wanted: Flags
) -> dict[str, float]:
    """Each term's mean over `frames`, whose indices are their images' numbers. `wanted` picks the labels."""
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
