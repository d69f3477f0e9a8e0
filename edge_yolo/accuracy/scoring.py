"""Detections against labels, by box, mask or keypoints. hotcoco does the matching and the COCO averages."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import hotcoco
import msgspec
import numpy as np
from numpy.typing import NDArray

from edge_yolo.core.detections import Detections
from edge_yolo.core.errors import InputError
from edge_yolo.core.head import HeadSpec
from edge_yolo.core.log import log
from edge_yolo.core.settings import MAX_CANDIDATES
from edge_yolo.datasets.dataset import DataSet, MaskAndKeypoints, RunLengths

Floats = NDArray[np.float64]
Indices = NDArray[np.int64]
Flags = NDArray[np.bool_]

IOU_50, IOU_75 = 0, 5  # places among COCO's ten IoU thresholds


@dataclass(frozen=True, eq=False)
class Predictions:
    """Every detection of a run, one row each."""

    image: Indices
    category: Indices
    xywh: Floats
    confidence: Floats

    @classmethod
    def of(cls, images: Iterable[tuple[int, Detections]], category_of_class: Indices) -> "Predictions":
        """From each image's number and detections, which are let go as they come."""
        rows = [np.empty((0, 7))]
        for image, found in images:
            categories = category_of_class[found.class_id]
            rows.append(
                np.column_stack([np.full(len(found), image), categories, found.xyxy, found.confidence])
            )
        table = np.concatenate(rows)
        table[:, 4:6] -= table[:, 2:4]
        return cls(table[:, 0].astype(np.int64), table[:, 1].astype(np.int64), table[:, 2:6], table[:, 6])


@dataclass(frozen=True, eq=False)
class Scores:
    """Matches are made at IoU 0.5. Precision is NaN for a category that has no labels of that size."""

    precision: Floats  # 10 IoU thresholds x 101 recalls x categories x (all, small, medium, large)
    counted: Flags  # by detection: False inside a crowd region or past COCO's limit
    correct: Flags  # by detection
    found_at: Floats  # by label: the confidence of the detection that matched it, or -1


def score(dataset: DataSet, scored: Flags, found: Predictions, categories: int) -> Scores:
    """`scored` picks the labels that count."""
    evaluator, precision = _evaluate(dataset, scored, found, categories)
    matches = evaluator.image_diagnostics(iou_thr=0.5, score_thr=1.0)
    counted, correct = np.zeros((2, len(found.image)), bool)
    counted[np.fromiter(matches["dt_status"], np.int64) - 1] = True
    detection, label = np.array(list(matches["dt_match"].items()), np.int64).reshape(-1, 2).T - 1
    correct[detection] = True
    found_at = np.full(len(scored), -1.0)
    found_at[label] = found.confidence[detection]
    return Scores(precision, counted, correct, found_at)


def map50_ignoring_classes(dataset: DataSet, scored: Flags, found: Predictions) -> float:
    unsorted = replace(dataset, class_id=np.zeros_like(dataset.class_id))
    _, precision = _evaluate(unsorted, scored, replace(found, category=np.zeros_like(found.category)), 1)
    return mean_precision(precision[IOU_50, ..., 0]) or 0.0


def _evaluate(
    dataset: DataSet, scored: Flags, found: Predictions, categories: int
) -> tuple[hotcoco.COCOeval, Floats]:
    truth = hotcoco.COCO.from_arrays(
        *_coco_images_and_categories(dataset, categories),
        dataset.image[scored] + 1,
        dataset.class_id[scored] + 1,
        dataset.xywh[scored],
        ids=np.flatnonzero(scored) + 1,
        area=dataset.area[scored],
        iscrowd=dataset.crowd[scored],
    )
    rows = np.column_stack([found.image + 1, found.xywh, found.confidence, found.category + 1])
    evaluator = hotcoco.COCOeval(truth, truth.load_res(rows), "bbox")
    return evaluator, _precision_of(evaluator, dataset, scored, categories)


def _coco_images_and_categories(
    dataset: DataSet, categories: int
) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """Images and categories. Ids start at 1, since 0 means "no match" to COCO's tools."""
    return (
        [{"id": image + 1, "height": h, "width": w} for image, (h, w) in enumerate(dataset.sizes.tolist())],
        [{"id": category + 1, "name": str(category)} for category in range(categories)],
    )


def _precision_of(evaluator: hotcoco.COCOeval, dataset: DataSet, scored: Flags, categories: int) -> Floats:
    """Run the evaluator. The result is laid out as `Scores.precision` is."""
    limit = max(evaluator.params.max_dets)  # detections scored for each image and class
    _, crowding = np.unique((dataset.image * categories + dataset.class_id)[scored], return_counts=True)
    # On a crowded data set, COCO's limit would cap recall however good the model.
    evaluator.params.max_dets = [MAX_CANDIDATES if crowding.max() > limit else limit]
    evaluator.evaluate()
    evaluator.accumulate()
    assert evaluator.eval is not None
    precision = evaluator.eval["precision"][..., 0]
    return np.where(precision < 0, np.nan, precision)


def mean_precision(precision: Floats) -> float | None:
    """Over the entries that have labels behind them."""
    known = precision[~np.isnan(precision)]
    return float(known.mean()) if known.size else None


@dataclass(frozen=True, eq=False)
class ThresholdSweep:
    """Precision and recall at every threshold that makes a difference, from the highest down."""

    conf: Floats
    precision: Floats
    recall: Floats

    @classmethod
    def over(cls, confidence: Floats, correct: Flags, labels: int, lowest: float) -> "ThresholdSweep":
        """`lowest` is the threshold that the detections were made with."""
        if not len(confidence):
            return cls(np.array([lowest]), np.zeros(1), np.zeros(1))
        order = np.argsort(-confidence, kind="stable")
        ranked, hits = confidence[order], np.cumsum(correct[order])
        below = np.append(ranked[1:], min(lowest, np.nextafter(ranked[-1], -1)))
        cuts = np.flatnonzero(ranked > below)  # no threshold can part equal scores
        return cls((ranked + below)[cuts] / 2, hits[cuts] / (cuts + 1), hits[cuts] / labels)

    @property
    def f1(self) -> Floats:
        return 2 * self.precision * self.recall / np.maximum(self.precision + self.recall, 1e-12)

    @property
    def best(self) -> int:
        return int(self.f1.argmax())


_COCO_POINTS = 17


@dataclass
class MaskOrKeypointScorer:
    """Collects a run's masks or keypoints, in the order of its boxes."""

    dataset: DataSet
    labels: list[MaskAndKeypoints]
    point_count: int  # 0 for masks
    found: list[dict[str, Any]] = field(default_factory=list)

    @classmethod
    def of(cls, head: HeadSpec, dataset: DataSet) -> "MaskOrKeypointScorer | None":
        """None where the model or the labels have only boxes."""
        if head.extra is None or head.task == "obb":
            return None
        labels, count = dataset.read_masks_and_keypoints(), head.extra.point_count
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

    def figures(self, scored: Flags, boxes: Predictions, categories: int) -> dict[str, float]:
        """`scored` picks the labels that count."""
        annotations = [self._annotation(row) for row in np.flatnonzero(scored).tolist()]
        images, names = _coco_images_and_categories(self.dataset, categories)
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
        precision = _precision_of(evaluator, self.dataset, scored, categories)[..., 0]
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
