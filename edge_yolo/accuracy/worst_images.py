"""The images with the most mistakes, ready for the report to draw."""

import base64
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from edge_yolo.accuracy.scoring import Flags, Predictions
from edge_yolo.datasets.dataset import DataSet
from edge_yolo.media.images import encode_image, read_image

_WORST_IMAGES = 12
_PICTURE_SIDE = 640


def worst_images(
    dataset: DataSet, found: Predictions, names: Sequence[str], *, missed: Flags, false: Flags, right: Flags
) -> list[dict[str, Any]]:
    """`missed` picks labels; `false` and `right` pick detections."""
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
