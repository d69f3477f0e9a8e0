"""An evaluation as one HTML page that loads nothing else."""

import base64
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from edge_yolo.accuracy.evaluation import Evaluation
from edge_yolo.accuracy.scoring import IOU_50, IOU_75
from edge_yolo.media.images import encode_image, read_image
from edge_yolo.reports.page import polyline, render

_WORST_IMAGES = 12
_PICTURE_SIDE = 640
_RECALLS = np.linspace(0, 1, 101)


def html_report(evaluation: Evaluation) -> str:
    precision, sweep = evaluation.scores.precision[..., 0], evaluation.sweep
    mean_curves = np.nanmean(precision, axis=2)
    shown = np.unique(np.searchsorted(-sweep.conf, -np.linspace(0, 1, 200)).clip(max=len(sweep.conf) - 1))
    return render(
        "accuracy.html.jinja",
        figures=evaluation.to_dict(),
        model_name=Path(evaluation.model).name,
        pr_curves={
            "IoU 0.5": polyline(_RECALLS, mean_curves[IOU_50]),
            "IoU 0.75": polyline(_RECALLS, mean_curves[IOU_75]),
            "IoU 0.5 to 0.95": polyline(_RECALLS, mean_curves.mean(axis=0)),
        },
        threshold_curves={
            name: polyline(sweep.conf[shown], values[shown])
            for name, values in (("precision", sweep.precision), ("recall", sweep.recall), ("F1", sweep.f1))
        },
        classes=[
            (result, polyline(_RECALLS[::2], result.curve[::2]))
            for result in sorted(evaluation.per_class, key=lambda result: result.ap)
        ],
        worst=_worst_images(evaluation),
    )


def _worst_images(evaluation: Evaluation) -> list[dict[str, Any]]:
    """Those with the most misses and false alarms at the best threshold."""
    dataset, found, names = evaluation.dataset, evaluation.found, evaluation.categories.names
    missed = evaluation.wanted & (evaluation.scores.found_at <= evaluation.best_conf)
    false = evaluation.kept & ~evaluation.scores.correct
    right = evaluation.kept & evaluation.scores.correct
    errors = np.bincount(np.concatenate([dataset.image[missed], found.image[false]]))
    worst = []
    for image in np.argsort(-errors, kind="stable")[: min(_WORST_IMAGES, np.count_nonzero(errors))]:
        scale = _PICTURE_SIDE / dataset.sizes[image].max()
        height, width = np.maximum(dataset.sizes[image] * scale, 1).round().astype(int).tolist()
        small = cv2.resize(read_image(dataset.paths[image]), (width, height), interpolation=cv2.INTER_AREA)
        boxes = {
            kind: [
                (
                    (found.xywh[row] * scale).round(1),
                    f"{names[found.category[row]]} {found.confidence[row]:.2f}",
                )
                for row in np.flatnonzero(picked & (found.image == image))
            ]
            for kind, picked in (("right", right), ("false", false))
        }
        boxes["missed"] = [
            ((dataset.xywh[row] * scale).round(1), names[dataset.class_id[row]])
            for row in np.flatnonzero(missed & (dataset.image == image))
        ]
        jpeg = base64.b64encode(encode_image(np.asarray(small, np.uint8), ".jpg")).decode()
        worst.append(
            {"name": Path(dataset.paths[image]).name, "size": (width, height), "jpeg": jpeg, "boxes": boxes}
        )
    return worst
