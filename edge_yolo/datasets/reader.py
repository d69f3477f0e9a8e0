"""The one reader of DATA: a COCO .json, or a YOLO data set by its data.yaml or its folder."""

from pathlib import Path

from edge_yolo.core.errors import InputError
from edge_yolo.core.files import PathLike
from edge_yolo.datasets.coco_json import read_coco
from edge_yolo.datasets.dataset import DataSet
from edge_yolo.datasets.yolo_labels import read_yolo
from edge_yolo.datasets.yolo_layout import layout_from_folder, layout_from_yaml
from edge_yolo.media.sources import OnError, files_in

_YAML = frozenset({".yaml", ".yml"})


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
    if dataset.crowd.all():
        raise InputError(f"{path}: its {len(dataset.paths)} images have no labelled boxes. Check the labels.")
    return dataset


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
