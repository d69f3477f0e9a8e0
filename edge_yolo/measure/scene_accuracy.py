"""A detector's accuracy on the demo scene, whose true boxes are exact."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from edge_yolo.core.detections import Detections
from edge_yolo.core.spec import Size
from edge_yolo.detector import Detector
from edge_yolo.measure.accuracy.scoring import IOU_50, Found, mean_precision, score
from edge_yolo.measure.datasets.dataset import DataSet
from edge_yolo.media.scene import NAMES, SIZE, scene_frames


def scene_accuracy(detector: Detector, seeds: Iterable[int], size: Size = SIZE) -> tuple[float, float]:
    """COCO's mAP50 and mAP50-95 over the first frame of each seed's scene, at the thresholds of `eval`."""
    results = [
        (truth, detector(frame, conf=0.001, multi_label=True))
        for seed in seeds
        for frame, truth in scene_frames(seed, 1, size)
    ]
    image, class_id, xywh, _ = _columns([truth for truth, _ in results])
    every = np.ones(len(image), bool)
    sizes = np.tile(size, (len(results), 1))
    boxes = image, class_id, xywh, xywh[:, 2:].prod(axis=1)
    labels = DataSet(Path("demo"), NAMES, [], sizes, *boxes, crowd=~every, label_files=[], unreadable=0)
    found = Found(*_columns([found for _, found in results]))
    precision = score(labels, every, found, len(NAMES)).precision[..., 0]
    return mean_precision(precision[IOU_50]) or 0.0, mean_precision(precision) or 0.0


def _columns(
    frames: Sequence[Detections],
) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.float64], NDArray[np.float64]]:
    """Every box's frame number, class, left-top-width-height and confidence."""
    boxes = np.concatenate([frame.xyxy for frame in frames], dtype=np.float64)
    boxes[:, 2:] -= boxes[:, :2]
    return (
        np.repeat(np.arange(len(frames)), [len(frame) for frame in frames]),
        np.concatenate([frame.class_id for frame in frames], dtype=np.int64),
        boxes,
        np.concatenate([frame.confidence for frame in frames], dtype=np.float64),
    )
