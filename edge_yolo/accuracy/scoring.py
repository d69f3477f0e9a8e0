"""Detections against labels. hotcoco does the matching and the COCO averages."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import hotcoco
import numpy as np
from numpy.typing import NDArray

from edge_yolo.core.detections import Detections
from edge_yolo.core.settings import MAX_CANDIDATES
from edge_yolo.datasets.dataset import DataSet

Floats = NDArray[np.float64]
Indices = NDArray[np.int64]
Flags = NDArray[np.bool_]

IOU_50, IOU_75 = 0, 5  # places among COCO's ten IoU thresholds


@dataclass(frozen=True, eq=False)
class Found:
    """Every detection of a run, one row each."""

    image: Indices
    category: Indices
    xywh: Floats
    confidence: Floats

    @classmethod
    def of(cls, images: Iterable[tuple[int, Detections]], category_of_class: Indices) -> "Found":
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


def score(dataset: DataSet, scored: Flags, found: Found, categories: int) -> Scores:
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


def map50_ignoring_classes(dataset: DataSet, scored: Flags, found: Found) -> float:
    unsorted = replace(dataset, class_id=np.zeros_like(dataset.class_id))
    _, precision = _evaluate(unsorted, scored, replace(found, category=np.zeros_like(found.category)), 1)
    return mean_precision(precision[IOU_50, ..., 0]) or 0.0


def _evaluate(
    dataset: DataSet, scored: Flags, found: Found, categories: int
) -> tuple[hotcoco.COCOeval, Floats]:
    truth = hotcoco.COCO.from_arrays(
        *coco_catalogue(dataset, categories),
        dataset.image[scored] + 1,
        dataset.class_id[scored] + 1,
        dataset.xywh[scored],
        ids=np.flatnonzero(scored) + 1,
        area=dataset.area[scored],
        iscrowd=dataset.crowd[scored],
    )
    rows = np.column_stack([found.image + 1, found.xywh, found.confidence, found.category + 1])
    evaluator = hotcoco.COCOeval(truth, truth.load_res(rows), "bbox")
    return evaluator, precision_of(evaluator, dataset, scored, categories)


def coco_catalogue(dataset: DataSet, categories: int) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """Images and categories. Ids start at 1, since 0 means "no match" to COCO's tools."""
    return (
        [{"id": image + 1, "height": h, "width": w} for image, (h, w) in enumerate(dataset.sizes.tolist())],
        [{"id": category + 1, "name": str(category)} for category in range(categories)],
    )


def precision_of(evaluator: hotcoco.COCOeval, dataset: DataSet, scored: Flags, categories: int) -> Floats:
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
class Sweep:
    """Precision and recall at every threshold that makes a difference, from the highest down."""

    conf: Floats
    precision: Floats
    recall: Floats

    @classmethod
    def over(cls, confidence: Floats, correct: Flags, labels: int, lowest: float) -> "Sweep":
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
