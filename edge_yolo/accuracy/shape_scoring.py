"""Mask and keypoint mAP. hotcoco does the matching, as it does for boxes."""

from dataclasses import dataclass, field
from typing import Any

import hotcoco
import msgspec
import numpy as np

from edge_yolo.accuracy.scoring import (
    IOU_50,
    IOU_75,
    Flags,
    Found,
    coco_catalogue,
    mean_precision,
    precision_of,
)
from edge_yolo.core.detections import Detections
from edge_yolo.core.errors import InputError
from edge_yolo.core.head import HeadSpec
from edge_yolo.core.log import log
from edge_yolo.datasets.dataset import DataSet, RunLengths, Shape

_COCO_POINTS = 17


@dataclass
class ShapeScorer:
    """Collects a run's masks or keypoints, in the order of its boxes."""

    dataset: DataSet
    labels: list[Shape]
    point_count: int  # 0 for masks
    found: list[dict[str, Any]] = field(default_factory=list)

    @classmethod
    def of(cls, head: HeadSpec, dataset: DataSet) -> "ShapeScorer | None":
        """None where the model or the labels have only boxes."""
        if head.task == "obb":
            log.info("rotated boxes are scored by the upright boxes that enclose them.")
        if head.extra is None or head.task == "obb":
            return None
        labels, count = dataset.read_shapes(), head.extra.point_count
        if not any(any((label.keypoints or ())[2::3]) if count else label.segmentation for label in labels):
            log.warning("the labels have no %s, so only boxes are scored.", "keypoints" if count else "masks")
            return None
        lengths = {len(label.keypoints) // 3 for label in labels if label.keypoints}
        if count and (wrong := (lengths | {len(dataset.keypoint_sigmas or range(count))}) - {count}):
            raise InputError(
                f"{dataset.origin}: it describes {wrong.pop()} keypoints an object, and the model gives "
                f"{count}. Use the labels that the model was trained for."
            )
        return cls(dataset, labels, count)

    def add(self, found: Detections) -> None:
        if found.masks is not None:
            self.found += [{"segmentation": found.masks.rle(row)} for row in range(len(found))]
        elif found.keypoints is not None:
            self.found += [{"keypoints": points.ravel().tolist()} for points in found.keypoints]

    def figures(self, scored: Flags, boxes: Found, categories: int) -> dict[str, float]:
        """`scored` picks the labels that count."""
        annotations = [self._annotation(row) for row in np.flatnonzero(scored).tolist()]
        images, names = coco_catalogue(self.dataset, categories)
        truth = hotcoco.COCO({"images": images, "categories": names, "annotations": annotations})
        columns = (boxes.image.tolist(), boxes.category.tolist(), boxes.confidence.tolist(), self.found)
        results = [
            {"image_id": image + 1, "category_id": category + 1, "score": confidence, **shape}
            for image, category, confidence, shape in zip(*columns, strict=True)
        ]
        evaluator = hotcoco.COCOeval(
            truth, truth.load_res(results), "keypoints" if self.point_count else "segm"
        )
        if sigmas := self.dataset.keypoint_sigmas:
            evaluator.params.kpt_oks_sigmas = list(sigmas)
        elif self.point_count not in (0, _COCO_POINTS):
            evaluator.params.kpt_oks_sigmas = [1 / self.point_count] * self.point_count  # as Ultralytics
        precision = precision_of(evaluator, self.dataset, scored, categories)[..., 0]
        kind = "keypoint" if self.point_count else "mask"
        parts = {"map": precision, "map50": precision[IOU_50], "map75": precision[IOU_75]}
        return {f"{kind}_{name}": mean_precision(part) or 0.0 for name, part in parts.items()}

    def _annotation(self, row: int) -> dict[str, Any]:
        dataset, label = self.dataset, self.labels[row]
        left, top, width, height = box = dataset.xywh[row].tolist()
        entry = {
            "id": row + 1,
            "image_id": int(dataset.image[row]) + 1,
            "category_id": int(dataset.class_id[row]) + 1,
            "bbox": box,
            "area": label.area or float(dataset.area[row]),
            "iscrowd": int(dataset.crowd[row]),
        }
        if self.point_count:
            points = label.keypoints or [0.0] * 3 * self.point_count
            return entry | {"keypoints": points, "num_keypoints": sum(seen > 0 for seen in points[2::3])}
        if isinstance(label.segmentation, RunLengths):
            size = dataset.sizes[dataset.image[row]].tolist()
            if list(label.segmentation.size) != size:
                raise InputError(
                    f"{dataset.origin}: a mask of {dataset.paths[dataset.image[row]]} has the wrong size: "
                    f"{list(label.segmentation.size)}, but the image's height and width are {size}."
                )
        if label.segmentation:
            return entry | {"segmentation": msgspec.to_builtins(label.segmentation)}
        # With no outline to hold it to, a mask inside this box is neither right nor wrong.
        right, bottom = left + width, top + height
        return entry | {"segmentation": [[left, top, right, top, right, bottom, left, bottom]], "iscrowd": 1}
