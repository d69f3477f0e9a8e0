"""YOLO's label files: one object a row, in fractions of the upright image."""

from array import array
from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVar

import numpy as np

from edge_yolo.core.errors import InputError
from edge_yolo.core.files import read_text
from edge_yolo.core.limits import MAX_CLASSES
from edge_yolo.core.log import log
from edge_yolo.datasets.dataset import DataSet, MaskAndKeypoints
from edge_yolo.datasets.yolo_layout import YoloFiles
from edge_yolo.media.images import image_size
from edge_yolo.media.sources import OnError, report_or_raise

# Tools let a box reach over the edge. Beyond this, the values must be pixels or percentages.
_LOWEST, _HIGHEST = -0.5, 1.5
_NOT_FRACTIONS = "coordinates must be fractions of the image, from 0 to 1."
_MORE_COLUMNS = "Remove any confidence or track id after the box; keypoints need kpt_shape in data.yaml."
_ENOUGH_ROWS = 10  # for it to be no chance that all of them look like boxes
_CORNER_VALUES = 8  # of a rotated box
_FILL = 0.53  # the share of its box that a person covers, on average

_Row = TypeVar("_Row")


def read_yolo(layout: YoloFiles, on_error: OnError | None) -> DataSet:
    if not any(layout.labels):
        raise InputError(
            f"{layout.origin}: none of its {len(layout.images)} images has a label file. "
            "Expected images/NAME.jpg with labels/NAME.txt, or the two side by side."
        )
    paths, sizes, counts, unlabelled = [], [], [], []
    values, polygons = array("d"), _PolygonCheck()
    for path, label_file in zip(layout.images, layout.labels, strict=True):
        try:
            sizes.append(image_size(path))
        except InputError as error:
            report_or_raise(error, on_error)
            continue
        rows = _read_rows(label_file, layout, polygons) if label_file else []
        values.fromlist(rows)
        paths.append(path)
        counts.append(len(rows) // 5)
        if not label_file:
            unlabelled.append(path)
    polygons.require_polygons()
    if unlabelled:
        log.warning(
            "images that have no label file count as background: %d, such as %s.",
            len(unlabelled),
            unlabelled[0],
        )
    table = np.array(values).reshape(-1, 5)
    image = np.repeat(np.arange(len(paths)), counts)
    image_sizes = np.array(sizes, np.int64).reshape(-1, 2)
    scale = image_sizes[image, ::-1]
    extent = table[:, 3:] * scale
    return DataSet(
        origin=layout.origin,
        names=layout.names,
        paths=paths,
        sizes=image_sizes,
        image=image,
        class_id=table[:, 0].astype(np.int64),
        xywh=np.hstack([table[:, 1:3] * scale - extent / 2, extent]),
        area=extent.prod(axis=1),
        crowd=np.zeros(len(table), bool),
        label_files=[*map(str, layout.descriptions), *filter(None, layout.labels)],
        unreadable=len(layout.images) - len(paths),
        unlabelled=tuple(unlabelled),
        read_masks_and_keypoints=lambda: list(_read_masks_and_keypoints(layout, paths, image_sizes.tolist())),
        keypoint_sigmas=layout.kpt_oks_sigmas,
    )


class _PolygonCheck:
    """A box with more columns after it can pass for a polygon. One row cannot tell, but a whole set can."""

    def __init__(self) -> None:
        self._example, self._count, self._lengths = "", 0, set[int]()
        self._start_with_boxes = self._end_with_ids = True

    def add(self, path: str, words: list[str]) -> None:
        x, y, width, height = map(float, words[1:5])
        self._example = self._example or f"{path}: the row {' '.join(words)[:80]!r}"
        self._count += 1
        self._lengths.add(len(words) - 1)
        self._start_with_boxes &= max(abs(x - 0.5) + width / 2, abs(y - 0.5) + height / 2) < 0.52
        self._end_with_ids &= float(words[-1]).is_integer()

    def require_polygons(self) -> None:
        alike = len(self._lengths) == 1 and self._lengths != {_CORNER_VALUES}
        tracked = self._lengths == {6} and self._end_with_ids
        if tracked or (alike and self._start_with_boxes and self._count >= _ENOUGH_ROWS):
            raise InputError(
                f"{self._example} looks like a box with more columns, not a polygon, as does every long row "
                f"of this data set. {_MORE_COLUMNS} If they are polygons, repeat the last point of one."
            )


def _read_rows(path: str, layout: YoloFiles, polygons: _PolygonCheck) -> list[float]:
    """Class, centre x, centre y, width and height of each row, end to end."""
    classes = len(layout.names) if layout.names else MAX_CLASSES

    def parse(words: list[str]) -> tuple[float, ...]:
        row = _parse_row(words[:5] if layout.kpt_shape else words, classes)
        if len(words) > 5 and not layout.kpt_shape:
            polygons.add(path, words)
        return row

    return [value for row in _each_row(path, parse) for value in row]


def _each_row(path: str, parse: Callable[[list[str]], _Row]) -> Iterator[_Row]:
    for number, line in enumerate(read_text(path).splitlines(), 1):
        if words := line.partition("#")[0].split():
            try:
                yield parse(words)
            except InputError as error:
                raise InputError(
                    f"{path}, line {number}: {error} The row is {line.strip()[:80]!r}."
                ) from None


def _read_masks_and_keypoints(
    layout: YoloFiles, paths: list[str], sizes: list[list[int]]
) -> Iterator[MaskAndKeypoints]:
    label_files = dict(zip(layout.images, layout.labels, strict=True))
    for path, (height, width) in zip(paths, sizes, strict=True):
        if label_file := label_files[path]:
            parse = partial(_parse_mask_or_keypoints, layout.kpt_shape, width, height)
            yield from _each_row(label_file, parse)


def _parse_mask_or_keypoints(
    kpt_shape: tuple[int, int] | None, width: int, height: int, words: list[str]
) -> MaskAndKeypoints:
    if len(words) == 5:
        return MaskAndKeypoints()
    if kpt_shape is None:
        polygon = np.array(words[1:], float).reshape(-1, 2) * (width, height)
        return MaskAndKeypoints([polygon.ravel().tolist()])
    try:
        given = np.asarray_chkfinite(words[5:], float).reshape(kpt_shape)
    except ValueError:
        raise InputError(
            f"expected {kpt_shape[0]} keypoints of {kpt_shape[1]} numbers after the box."
        ) from None
    visibility = given[:, 2] if kpt_shape[1] == 3 else (given >= 0).all(axis=1)
    points = np.column_stack([given[:, :2] * (width, height), np.ceil(visibility.astype(float))])
    area = float(words[3]) * width * float(words[4]) * height * _FILL
    return MaskAndKeypoints(keypoints=points.ravel().tolist(), area=area)


def _parse_row(words: list[str], classes: int) -> tuple[float, ...]:
    try:
        class_id, *box = map(float, words)
    except ValueError:
        raise InputError("expected a class id and numbers, with spaces between them and no commas.") from None
    if len(box) != 4:
        box = _polygon_bounds(box)
    x, y, width, height = box
    if not (class_id.is_integer() and 0 <= class_id < classes):
        raise InputError(f"the class must be a whole number from 0 to {classes - 1}.")
    is_placed = _LOWEST <= x <= _HIGHEST and _LOWEST <= y <= _HIGHEST
    if not (is_placed and 0 <= width <= _HIGHEST and 0 <= height <= _HIGHEST):
        raise InputError(_NOT_FRACTIONS)
    return class_id, x, y, width, height


def _polygon_bounds(points: list[float]) -> list[float]:
    if len(points) < 6 or len(points) % 2:
        raise InputError(
            f"found {len(points) + 1} values, but expected 'class x y width height', or a class and three or "
            f"more x y pairs. {_MORE_COLUMNS}"
        )
    if not all(_LOWEST <= value <= _HIGHEST for value in points):
        raise InputError(f"{_NOT_FRACTIONS} {_MORE_COLUMNS}")
    xs, ys = points[::2], points[1::2]
    left, top, right, bottom = (min(max(edge, 0), 1) for edge in (min(xs), min(ys), max(xs), max(ys)))
    return [(left + right) / 2, (top + bottom) / 2, right - left, bottom - top]
