"""A detector's accuracy on the demo scene, whose true boxes are exact."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from edge_yolo.accuracy.scoring import IOU_50, Predictions, mean_precision, score
from edge_yolo.core.spec import Size
from edge_yolo.datasets.dataset import DataSet
from edge_yolo.detector import Detector
from edge_yolo.media.scene import NAMES, SIZE, scene_frames


def scene_accuracy(detector: Detector, seeds: Iterable[int], size: Size = SIZE) -> tuple[float, float]:
    """COCO's mAP50 and mAP50-95 over the first frame of each seed's scene, at the thresholds of `eval`."""
    results = [
        (truth, detector(frame, conf=0.001, multi_label=True))
        for seed in seeds
        for frame, truth in scene_frames(seed, 1, size)
    ]
    true, found = (
        Predictions.of(enumerate(side), np.arange(len(NAMES))) for side in zip(*results, strict=True)
    )
    every = np.ones(len(true.image), bool)
    labels = DataSet(
        origin=Path("demo"),
        names=NAMES,
        paths=[],
        sizes=np.tile(size, (len(results), 1)),
        image=true.image,
        class_id=true.category,
        xywh=true.xywh,
        area=true.xywh[:, 2:].prod(axis=1),
        crowd=~every,
        label_files=[],
        unreadable=0,
    )
    precision = score(labels, every, found, len(NAMES)).precision[..., 0]
    return mean_precision(precision[IOU_50]) or 0.0, mean_precision(precision) or 0.0
