"""COCO's annotation format."""

import json
import os
import re
from collections import Counter
from collections.abc import Sequence
from itertools import compress
from pathlib import Path
from typing import TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from edge_yolo.core.errors import InputError
from edge_yolo.core.files import read_text
from edge_yolo.core.limits import MAX_FILE_BYTES
from edge_yolo.datasets.dataset import DataSet, MaskAndKeypoints
from edge_yolo.media.images import image_size
from edge_yolo.media.sources import OnError, report_or_raise

Id = int | str


class _Image(msgspec.Struct, gc=False):
    id: Id
    file_name: str = ""
    coco_url: str | None = None  # LVIS names its files only here
    width: float | None = None
    height: float | None = None


class _Annotation(msgspec.Struct, gc=False):
    image_id: Id
    category_id: Id
    bbox: tuple[float, float, float, float]
    area: float | None = None
    iscrowd: bool | float | None = None


class _Category(msgspec.Struct):
    id: Id
    name: str | int
    supercategory: object = None


class _Document(msgspec.Struct):
    images: list[_Image]
    annotations: list[_Annotation]
    categories: list[_Category]


class _MasksAndKeypoints(msgspec.Struct):
    annotations: list[MaskAndKeypoints]


_Parsed = TypeVar("_Parsed")


def read_coco(path: Path, images: Path | None, on_error: OnError | None) -> DataSet:
    """Class ids follow the order of the category ids. Categories of one name become one class."""
    document = _parse(path, _Document)
    listed, boxes = document.images, document.annotations
    categories = sorted(document.categories, key=lambda category: _natural_order(category.id))
    class_of = {name: i for i, name in enumerate(dict.fromkeys(str(c.name).strip() for c in categories))}
    category = _positions(path, "category", [c.id for c in categories], [box.category_id for box in boxes])
    image = _positions(path, "image", [entry.id for entry in listed], [box.image_id for box in boxes])
    xywh = np.array([box.bbox for box in boxes], np.float64).reshape(-1, 4)
    _check_boxes(path, xywh)
    area = np.array([box.area or 0 for box in boxes], np.float64)
    paths = _image_paths(path, images, listed)
    pairs = [_size(entry, name, on_error) for entry, name in zip(listed, paths, strict=True)]
    sizes = np.array(pairs, np.int64).reshape(-1, 2)
    known = sizes[:, 0] > 0
    kept = known[image]
    class_id = np.array([class_of[str(c.name).strip()] for c in categories], np.int64)[category]
    groups = {str(c.supercategory).strip() for c in categories if c.supercategory != c.name}
    return DataSet(
        origin=path,
        names=tuple(class_of),
        paths=list(compress(paths, known)),
        sizes=sizes[known],
        image=(np.cumsum(known) - 1)[image[kept]],
        class_id=class_id[kept],
        xywh=xywh[kept],
        area=np.where(area > 0, area, xywh[:, 2] * xywh[:, 3])[kept],
        crowd=np.array([bool(box.iscrowd) for box in boxes], bool)[kept],
        parent_categories=tuple(at for name, at in class_of.items() if name in groups and at not in class_id),
        label_files=[str(path)],
        unreadable=int((~known).sum()),
        read_masks_and_keypoints=lambda: list(compress(_parse(path, _MasksAndKeypoints).annotations, kept)),
    )


def _parse(path: Path, kind: type[_Parsed]) -> _Parsed:
    text = read_text(path, MAX_FILE_BYTES)
    try:
        return msgspec.json.decode(text, type=kind, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(
            f"{path}: not COCO annotations with 'images', 'annotations' and 'categories': "
            f"{str(error).replace('$.', '')}."
        ) from None
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"{path}{_line_of_fault(text)}: not valid JSON: {error}. Export it again.") from None


def _line_of_fault(text: str) -> str:
    """msgspec gives the place only in words; the standard parser gives it as a number."""
    try:
        json.loads(re.sub("NaN|Infinity", "?", text))  # which it alone would accept
    except json.JSONDecodeError as error:
        return f", line {error.lineno}"
    except (RecursionError, ValueError):
        pass
    return ""


def _natural_order(given: Id) -> tuple[int, str]:
    return (int(given), "") if re.fullmatch(r"-?\d+", str(given)) else (0, str(given))


def _positions(path: Path, kind: str, declared: Sequence[Id], used: Sequence[Id]) -> NDArray[np.int64]:
    """Where each used id stands among the declared ones. 7 and "7" are one id."""
    place = {str(given): position for position, given in enumerate(declared)}
    if len(place) < len(declared):
        [(repeated, _)] = Counter(map(str, declared)).most_common(1)
        raise InputError(f"{path}: more than one {kind} has the id {repeated}. Give each its own.")
    try:
        return np.array([place[str(given)] for given in used], np.int64)
    except KeyError as error:
        number = list(map(str, used)).index(error.args[0])
        raise InputError(
            f"{path}: annotations[{number}] has {kind}_id {error.args[0]}, but no {kind} has that id."
        ) from None


def _check_boxes(path: Path, xywh: NDArray[np.float64]) -> None:
    for number in np.flatnonzero(~np.isfinite(xywh).all(axis=1) | (xywh[:, 2:] < 0).any(axis=1))[:1]:
        raise InputError(
            f"{path}: annotations[{number}] has the bbox {xywh[number].tolist()}. "
            "Expected left, top, width and height in pixels."
        )
    if len(xywh) and xywh.max() <= 1:
        raise InputError(f"{path}: every bbox lies within 0 to 1. COCO boxes are in pixels, not fractions.")


def _image_paths(path: Path, images: Path | None, listed: list[_Image]) -> list[str]:
    """In the first of the usual folders that holds any of a sample. `anchors` works even if none does."""
    names = [(entry.file_name or entry.coco_url or "").replace("\\", "/") for entry in listed]
    for name, count in Counter(filter(None, names)).most_common(1):
        if count > 1:
            raise InputError(
                f"{path}: {count} images have the file name {name}, so each would be scored against a part "
                "of its labels, or against another picture's. List each file once."
            )
    here, above = path.parent, Path(os.path.normpath(path.parent / ".."))
    split = path.stem.rpartition("_")[2]  # instances_val2017.json
    usual = f"images/{split}", split, "images", ".", "data"
    folders = [images] if images else [root / folder for root in (here, above) for folder in usual]
    bare = [name.rpartition("/")[2] for name in names]
    # Labelling tools often record the paths of the machine that they ran on.
    for spelling in (names, bare) if len(set(bare)) == len(set(names)) else (names,):
        for folder in folders:
            if any((folder / name).is_file() for name in spelling[:: len(names) // 16 + 1]):
                return [os.path.join(folder, name) for name in spelling]  # noqa: PTH118 - ten times as fast
    return [os.path.join(images or here, name) for name in names]  # noqa: PTH118


def _size(entry: _Image, path: str, on_error: OnError | None) -> tuple[int, int]:
    """(0, 0) for an image that has to be left out."""
    if entry.height and entry.width and 1 <= entry.height < 2**31 and 1 <= entry.width < 2**31:
        return int(entry.height), int(entry.width)
    try:
        return image_size(path)
    except InputError as error:
        report_or_raise(error, on_error)
        return 0, 0
