"""The one reader of DATA: a COCO .json, or a YOLO data set by its data.yaml or its folder."""

from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from edge_yolo.core.errors import InputError
from edge_yolo.core.files import PathLike
from edge_yolo.core.log import log
from edge_yolo.datasets.coco_json import read_coco
from edge_yolo.datasets.dataset import DataSet
from edge_yolo.datasets.yolo_labels import read_yolo
from edge_yolo.datasets.yolo_layout import layout_from_folder, layout_from_yaml
from edge_yolo.media.sources import OnError, files_in

_YAML = frozenset({".yaml", ".yml"})
# More labels than both of these off the picture are no slips: they were made for other pictures.
_STRAY_COUNT, _STRAY_SHARE = 5, 0.1


def read_dataset(
    data: PathLike,
    images: PathLike | None = None,
    split: str | None = None,
    usual_split: str = "val",
    on_error: OnError | None = None,
) -> DataSet:
    """`split` must exist if it is given; `usual_split` is only preferred.

    A bad label always raises InputError. An image whose size cannot be read does too, or goes to `on_error`
    and is left out.
    """
    path, images = Path(data), None if images is None else Path(images)
    if images is not None and not images.is_dir():
        raise InputError(f"{images}: no such folder of images. Check --images.")
    if path.is_dir():
        path = _description_in(path) or path
    if path.is_dir():
        dataset = read_yolo(layout_from_folder(path, images, split, usual_split), on_error)
    elif path.suffix.lower() in _YAML:
        dataset = read_yolo(layout_from_yaml(path, images, split, usual_split), on_error)
    elif path.suffix.lower() == ".json":
        if split is not None:
            raise InputError(
                f"{path}: a COCO file holds one split. Leave --split out, and name that split's file."
            )
        dataset = read_coco(path, images, on_error)
    else:
        found = "this is not a data set" if path.exists() else "no such file or folder"
        raise InputError(f"{path}: {found}. Pass a COCO .json, or a YOLO data.yaml or its folder.")
    dataset = _cleaned(dataset)
    if dataset.crowd.all():
        raise InputError(f"{path}: its {len(dataset.paths)} images have no labelled boxes. Check the labels.")
    return dataset


def _cleaned(dataset: DataSet) -> DataSet:
    """Only what a perfect detector could find: each object once, as far as it is in the picture."""
    near, far = dataset.xywh[:, :2], dataset.xywh[:, :2] + dataset.xywh[:, 2:]
    limits = dataset.sizes[dataset.image, ::-1]
    corner = near.clip(0, limits)
    extent = far.clip(0, limits) - corner
    visible = (extent > 0).all(axis=1)
    stray = np.flatnonzero(~visible & (far > near).all(axis=1))
    if len(stray) > max(_STRAY_COUNT, _STRAY_SHARE * len(visible)):
        raise InputError(
            f"{dataset.origin}: {len(stray)} of its {len(visible)} labels lie wholly outside their images, "
            f"as in {dataset.paths[dataset.image[stray[0]]]}. Were they resized after labelling?"
        )
    repeated = _repeated(dataset) & visible
    for kind, rows in (("are off the picture or have no area", ~visible), ("repeat another", repeated)):
        if rows.any():
            example = dataset.paths[dataset.image[rows.argmax()]]
            log.warning("labels that %s are left out: %d, as in %s.", kind, rows.sum(), example)
    clipped, kept = np.flatnonzero(((near < 0) | (far > limits)).any(axis=1)), visible & ~repeated
    xywh, area = dataset.xywh.copy(), dataset.area.copy()
    xywh[clipped] = np.hstack([corner, extent])[clipped]
    area[clipped] = np.minimum(area, extent.prod(axis=1))[clipped]
    return replace(
        dataset,
        image=dataset.image[kept],
        class_id=dataset.class_id[kept],
        xywh=xywh[kept],
        area=area[kept],
        crowd=dataset.crowd[kept],
        read_masks_and_keypoints=lambda: list(compress(dataset.read_masks_and_keypoints(), kept)),
        repeated_labels=int(repeated.sum()),
        invisible_labels=int((~visible).sum()),
    )


def _repeated(dataset: DataSet) -> NDArray[np.bool_]:
    """By label: an earlier one is the same. Two objects with different masks may share a box."""
    columns: list[NDArray[Any]] = [dataset.image, dataset.class_id, dataset.crowd, *dataset.xywh.round(2).T]
    # Sorting one number a label is far quicker than sorting rows, and leaves few to compare in full.
    mixed = np.sum([column * np.pi**power for power, column in enumerate(columns)], axis=0)
    _, group, counts = np.unique(mixed, return_inverse=True, return_counts=True)
    suspects, repeated = np.flatnonzero(counts[group] > 1), np.zeros(len(mixed), bool)
    keys = list(zip(*(column[suspects].tolist() for column in columns), strict=True))
    if len(set(keys)) < len(keys):
        details, seen = dataset.read_masks_and_keypoints(), set()
        for row, box in zip(suspects.tolist(), keys, strict=True):
            label = box, msgspec.json.encode([details[row].segmentation, details[row].keypoints])
            repeated[row] = label in seen
            seen.add(label)
    return repeated


def _description_in(folder: Path) -> Path | None:
    """The folder's data.yaml or, where it has no YOLO labels, its COCO file."""
    found = files_in(folder.iterdir(), _YAML)
    found = [path for path in found if path.stem in ("data", "dataset")] or found
    if not found and not (folder / "labels").is_dir():
        texts = {path.stem for path in folder.glob("*.txt")}
        if not any(path.stem in texts and path.suffix != ".txt" for path in folder.iterdir()):
            found = sorted([*folder.glob("[!.]*.json"), *folder.glob("annotations/[!.]*.json")])
    if len(found) > 1:
        raise InputError(f"{folder}: it holds both {found[0].name} and {found[1].name}. Pass the one to use.")
    return found[0] if found else None
