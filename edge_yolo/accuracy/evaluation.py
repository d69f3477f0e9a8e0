"""What an evaluation found, as figures and as a page."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from edge_yolo.accuracy.categories import CategoryMap
from edge_yolo.accuracy.scoring import (
    IOU_50,
    IOU_75,
    Flags,
    Floats,
    Predictions,
    Scores,
    ThresholdSweep,
    mean_precision,
)
from edge_yolo.accuracy.worst_images import worst_images
from edge_yolo.core.settings import Settings
from edge_yolo.datasets.dataset import DataSet
from edge_yolo.reports.page import polyline, render

EVALUATION_VERSION = 1
LOWEST_CONF = 0.001  # the trainers validate at this, so published mAPs are comparable only there
_WEAKEST = 5
_RECALLS = np.linspace(0, 1, 101)
_SIZES = ("small", "medium", "large")


@dataclass(frozen=True)
class ClassResult:
    name: str
    labels: int
    ap: float
    ap50: float
    precision: float  # at the whole run's best threshold, as is recall
    recall: float
    best_conf: float  # this class's own best threshold
    curve: Floats = field(repr=False, compare=False)  # precision at IoU 0.5, at 101 recalls from 0 to 1


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation:
    """Precision, recall and thresholds are at IoU 0.5, over all scored boxes."""

    model: str
    backend: str
    settings: Settings
    dataset: DataSet
    categories: CategoryMap
    scored: Flags  # by label: its image was read and the model knows its category
    precision: Floats  # behind mAP: of the detections above `settings.conf`, laid out as in Scores
    lowest_conf: float  # the threshold of the next two, among which the best one is sought
    found: Predictions
    scores: Scores
    task: str
    most_labels: int  # in one image
    images: int
    unreadable: int  # images that were left out
    diagnosis: str | None = None  # the likely cause of a very low score
    loss: dict[str, float] | None = None
    task_maps: dict[str, float] = field(default_factory=dict)  # mask_map, keypoint_map50 and so on

    def __repr__(self) -> str:
        return f"Evaluation(map={self.map:.4f}, map50={self.map50:.4f}, images={self.images})"

    @property
    def map(self) -> float:
        return mean_precision(self.precision[..., 0]) or 0.0

    @property
    def map50(self) -> float:
        return mean_precision(self.precision[IOU_50, ..., 0]) or 0.0

    @cached_property
    def wanted(self) -> Flags:
        """By label: the objects that the model should find."""
        return self.scored & ~self.dataset.crowd

    @cached_property
    def sweep(self) -> ThresholdSweep:
        return self._sweep(self.scores.counted, int(self.wanted.sum()))

    @cached_property
    def best_conf(self) -> float:
        """The threshold with the highest F1."""
        return float(self.sweep.conf[self.sweep.best])

    @cached_property
    def kept(self) -> Flags:
        """By detection: those that count at the best threshold."""
        return self.scores.counted & (self.found.confidence > self.best_conf)

    @cached_property
    def per_class(self) -> list[ClassResult]:
        """For each category that has labels and a class in the model."""
        categories, counts = np.unique(self.dataset.class_id[self.wanted], return_counts=True)
        return [self._class_result(*pair) for pair in zip(categories.tolist(), counts.tolist(), strict=True)]

    def caveats(self) -> list[str]:
        """What a reader must know before trusting the figures. Every form of the result carries them."""
        dataset, settings, categories = self.dataset, self.settings, self.categories
        counts = {
            "Images that could not be used, and are left out": self.unreadable,
            "Images that have no label file, and count as background": len(dataset.unlabelled),
            "Labels that repeat another, and are left out": dataset.repeated_labels,
            "Labels that are off the picture or have no area, and are left out": dataset.invisible_labels,
        }
        sentences = {
            self.diagnosis or "": self.diagnosis,
            f"mAP counts only detections above conf {settings.conf:g}, so it does not compare with figures "
            f"made at the usual {LOWEST_CONF}.": settings.conf > LOWEST_CONF,
            f"This engine gives nothing below conf {self.lowest_conf:g}, so a lower threshold may be better "
            "than the best one here.": self.lowest_conf > LOWEST_CONF,
            f"An image has {self.most_labels} labels, but max_det allows only {settings.max_det} boxes, "
            "which limits recall.": self.most_labels > settings.max_det,
            f"Not scored, as the model lacks them: {', '.join(categories.unmatched)}.": categories.unmatched,
            "Classes were paired with the labels by their order, not by name.": categories.guessed,
            "Rotated boxes are scored by the upright boxes that enclose them.": self.task == "obb",
            "The labels have no masks or keypoints for this model, so only boxes are scored.": (
                self.task in ("segment", "pose") and not self.task_maps
            ),
            **{f"{what}: {count}.": count for what, count in counts.items()},
        }
        return [sentence for sentence, applies in sentences.items() if applies]

    def to_dict(self) -> dict[str, Any]:
        """What `eval --json` writes."""
        precision, sweep = self.precision, self.sweep
        return {
            "version": EVALUATION_VERSION,
            "model": self.model,
            "data": str(self.dataset.origin),
            "backend": self.backend,
            "settings": msgspec.to_builtins(self.settings),
            "images": self.images,
            "labels": int(self.wanted.sum()),
            "map": self.map,
            "map50": self.map50,
            "map75": mean_precision(precision[IOU_75, ..., 0]),
            **{f"map_{size}": mean_precision(precision[..., at]) for at, size in enumerate(_SIZES, 1)},
            **self.task_maps,
            "best_conf": self.best_conf,
            "precision": float(sweep.precision[sweep.best]),
            "recall": float(sweep.recall[sweep.best]),
            "f1": float(sweep.f1[sweep.best]),
            "unmatched_categories": list(self.categories.unmatched),
            "images_without_label_file": len(self.dataset.unlabelled),
            "unreadable_images": self.unreadable,
            "repeated_labels": self.dataset.repeated_labels,
            "invisible_labels": self.dataset.invisible_labels,
            "caveats": self.caveats(),
            **({"loss": self.loss} if self.loss else {}),
            "per_class": [
                {k: v for k, v in vars(result).items() if k != "curve"} for result in self.per_class
            ],
        }

    def to_html(self) -> str:
        """A report that needs no other file. It reads the worst images again."""
        precision, sweep = self.precision[..., 0], self.sweep
        mean_curves = np.nanmean(precision, axis=2)
        shown = np.unique(np.searchsorted(-sweep.conf, -np.linspace(0, 1, 200)).clip(max=len(sweep.conf) - 1))
        swept = {"precision": sweep.precision, "recall": sweep.recall, "F1": sweep.f1}
        return render(
            "accuracy.html.jinja",
            figures=self.to_dict(),
            model_name=Path(self.model).name,
            pr_curves={
                "IoU 0.5": polyline(_RECALLS, mean_curves[IOU_50]),
                "IoU 0.75": polyline(_RECALLS, mean_curves[IOU_75]),
                "IoU 0.5 to 0.95": polyline(_RECALLS, mean_curves.mean(axis=0)),
            },
            threshold_curves={name: polyline(sweep.conf[shown], at[shown]) for name, at in swept.items()},
            classes=[
                (result, polyline(_RECALLS[::2], result.curve[::2]))
                for result in sorted(self.per_class, key=lambda result: result.ap)
            ],
            # By objects missed, since a class with one label says little however low its AP.
            most_missed=sorted(
                (result for result in self.per_class if result.recall < 1),
                key=lambda result: result.labels * (result.recall - 1),
            )[:_WEAKEST],
            worst=worst_images(  # at the best threshold
                self.dataset,
                self.found,
                self.categories.names,
                missed=self.wanted & (self.scores.found_at <= self.best_conf),
                false=self.kept & ~self.scores.correct,
                right=self.kept & self.scores.correct,
            ),
        )

    def _sweep(self, picked: Flags, labels: int) -> ThresholdSweep:
        return ThresholdSweep.over(
            self.found.confidence[picked], self.scores.correct[picked], labels, self.lowest_conf
        )

    def _class_result(self, category: int, labels: int) -> ClassResult:
        own = self.found.category == category
        sweep = self._sweep(own & self.scores.counted, labels)
        correct = self.scores.correct[own & self.kept]
        precision = self.precision[:, :, category, 0]
        return ClassResult(
            name=self.categories.names[category],
            labels=labels,
            ap=float(precision.mean()),
            ap50=float(precision[IOU_50].mean()),
            precision=float(correct.mean()) if len(correct) else 0.0,
            recall=float(correct.sum() / labels),
            best_conf=float(sweep.conf[sweep.best]),
            curve=precision[IOU_50],
        )
