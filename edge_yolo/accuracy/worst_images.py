"""The images with the most mistakes, ready for the report to draw."""

import base64
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import cv2
import numpy as np
from rich.cells import cell_len

from edge_yolo.accuracy.scoring import Flags, Predictions
from edge_yolo.datasets.dataset import DataSet
from edge_yolo.media.images import encode_image, read_image

_WORST_IMAGES = 12
_PICTURE_SIDE = 640
_MOST_TAGS = 12  # more would hide the picture
_TAG_HEIGHT, _LETTER_WIDTH, _MOST_LETTERS = 22, 10, 24


class Box(NamedTuple):
    kind: Literal["right", "false", "missed"]
    xywh: list[float]
    name: str
    confidence: float | None = None


class Tag(NamedTuple):
    """A mistake's name, where it is drawn."""

    kind: str
    text: str
    x: float
    y: float
    width: float
    height: float = _TAG_HEIGHT

    def overlaps(self, other: "Tag") -> bool:
        return -self.width < self.x - other.x < other.width and abs(self.y - other.y) < _TAG_HEIGHT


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
        boxes = []
        for row in np.flatnonzero((right | false) & (found.image == image)):
            xywh, name = (found.xywh[row] * scale).round(1).tolist(), names[found.category[row]]
            boxes.append(Box("right" if right[row] else "false", xywh, name, found.confidence[row]))
        for row in np.flatnonzero(missed & (dataset.image == image)):
            xywh, name = (dataset.xywh[row] * scale).round(1).tolist(), names[dataset.class_id[row]]
            boxes.append(Box("missed", xywh, name))
        kinds = "missed", "false", "right"
        worst.append(
            {
                "name": Path(dataset.paths[image]).name,
                "size": (width, height),
                "jpeg": base64.b64encode(encode_image(np.asarray(small, np.uint8), ".jpg")).decode(),
                "boxes": boxes,
                "tags": _tags([box for box in boxes if box.kind != "right"], width, height),
                "counts": {kind: Counter(box.name for box in boxes if box.kind == kind) for kind in kinds},
            }
        )
    return worst


def _tags(mistakes: list[Box], width: int, height: int) -> list[Tag]:
    """Largest box first, each at the free corner that hides least of the mistakes, if one is free."""
    placed: list[Tag] = []
    corners, sizes = np.hsplit(np.array([box.xywh for box in mistakes]), 2)

    def hidden(tag: Tag) -> float:
        far = np.minimum(corners + sizes, (tag.x + tag.width, tag.y + tag.height))
        covered = (far - np.maximum(corners, (tag.x, tag.y))).clip(0).prod(axis=1)
        return round(float((covered / sizes.prod(axis=1).clip(1)).sum()), 1)

    for box in sorted(mistakes, key=lambda box: -box.xywh[2] * box.xywh[3]):
        text = box.name if len(box.name) <= _MOST_LETTERS else f"{box.name[: _MOST_LETTERS - 1]}…"
        text += "" if box.confidence is None else f" {box.confidence:.2f}"
        left, top, across, down = map(round, box.xywh)
        length = min(_LETTER_WIDTH * cell_len(text) + 6, width)
        places = (
            Tag(box.kind, text, min(max(x, 0), width - length), min(max(y, 0), height - _TAG_HEIGHT), length)
            for y in (top - _TAG_HEIGHT, top + down, top, top + down - _TAG_HEIGHT)
            for x in (left, left + across - length)
        )
        if free := [tag for tag in places if not any(map(tag.overlaps, placed))]:
            placed.append(min(free, key=hidden))
        if len(placed) == _MOST_TAGS:
            break
    return placed
