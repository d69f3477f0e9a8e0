"""Where a YOLO data set keeps its images, labels and names. Trainers and labelling tools all differ."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import msgspec

from edge_yolo.core.errors import InputError
from edge_yolo.core.files import read_text, unreadable
from edge_yolo.core.limits import MAX_FILE_BYTES
from edge_yolo.core.log import log
from edge_yolo.core.names import load_names, names_in_order
from edge_yolo.core.yaml_files import read_yaml
from edge_yolo.media.images import IMAGE_SUFFIXES

_Place = TypeVar("_Place")

_SPLITS = {"val": ("val", "valid", "validation"), "test": ("test",), "train": ("train",)}
_IMAGE_FOLDERS = ("images", "JPEGImages")
_NAMES_FILES = ("classes.txt", "*.names", "labels/classes.txt")


_Count = Annotated[int, msgspec.Meta(ge=1)]
_Sigma = Annotated[float, msgspec.Meta(gt=0)]


@dataclass(frozen=True)
class YoloFiles:
    origin: Path
    names: tuple[str, ...] | None
    # Plain strings, since a Path for each of 100,000 files costs seconds.
    images: list[str]
    labels: list[str | None]  # for each image
    descriptions: list[Path]  # the other files that were read
    kpt_shape: tuple[int, int] | None = None  # if given, each row goes on after its box
    kpt_oks_sigmas: tuple[float, ...] | None = None


def layout_from_yaml(path: Path, images: Path | None, split: str | None, usual_split: str) -> YoloFiles:
    document = read_yaml(path, ["path", split or usual_split, *chain(*_SPLITS.values())])
    names = names_in_order(document["names"], path) if "names" in document else None
    if names and str(document.get("nc", len(names))) != str(len(names)):
        raise InputError(f"{path}: nc is {document['nc']}, but {len(names)} names are listed. Correct one.")
    if images:
        places = [images]
    else:
        entry = _choose_split(path, split, usual_split, lambda name: document.get(name) or None)
        if entry is None:
            raise InputError(f"{path}: it has no 'val' or 'train'. Add one that names a folder of images.")
        entries = entry if isinstance(entry, list) else [entry]
        places = [_locate(path, document.get("path"), one) for one in entries]
    found, labels = _pair(places, path.parent, None, None if images else path)
    lists = [place for place in places if not place.is_dir()]
    try:
        shape = msgspec.convert(document.get("kpt_shape"), tuple[_Count, Literal[2, 3]] | None, strict=False)
        sigmas = msgspec.convert(document.get("kpt_oks_sigmas"), tuple[_Sigma, ...] | None, strict=False)
    except msgspec.ValidationError:
        raise InputError(
            f"{path}: 'kpt_shape' must be like [17, 3] or [5, 2], and 'kpt_oks_sigmas' numbers above 0."
        ) from None
    return YoloFiles(path, names, found, labels, [path, *lists], shape, sigmas)


def layout_from_folder(folder: Path, images: Path | None, split: str | None, usual_split: str) -> YoloFiles:
    def split_folder(name: str) -> Path | None:
        return next((place for place in (folder / "images" / name, folder / name) if place.is_dir()), None)

    place = images or _choose_split(folder, split, usual_split, split_folder)
    if place is None:
        place = folder.with_name("images") if folder.name == "labels" else folder / "images"
        place = place if place.is_dir() else folder
    found, labels = _pair([place], folder, folder if images else None)
    names_file = next((file for pattern in _NAMES_FILES for file in sorted(folder.glob(pattern))), None)
    if names_file is None:
        return YoloFiles(folder, None, found, labels, [])
    return YoloFiles(folder, load_names(names_file), found, labels, [names_file])


def _choose_split(
    origin: Path, split: str | None, usual: str, find: Callable[[str], _Place | None]
) -> _Place | None:
    for wanted in [split] if split else dict.fromkeys([usual, *_SPLITS]):
        for spelling in _SPLITS.get(wanted, (wanted,)):
            if (found := find(spelling)) is not None:
                if wanted == "train" != (split or usual):
                    raise InputError(
                        f"{origin}: it has only a train split, and a model scores far too well on the images "
                        "that it learnt from. Add a val split, or pass --split train."
                    )
                if wanted != (split or usual):
                    log.warning("%s has no %s split, so its %s split is used.", origin, usual, spelling)
                return found
    if split:
        raise InputError(f"{origin}: it has no split named {split!r}. Check --split.")
    return None


def _locate(yaml: Path, root: Any, entry: Any) -> Path:
    """`path` often names the trainer's machine, and Roboflow starts each entry with a spurious ../"""
    top, below = (str(text).strip().replace("\\", "/") for text in (root or ".", entry))
    declared = yaml.parent / Path(top).expanduser() / below
    nearby = (
        [] if Path(below).is_absolute() else [yaml.parent / below, yaml.parent / below.removeprefix("../")]
    )
    found = [place for place in (_in_this_copy(declared, yaml), *nearby) if place.exists()]
    if not found:
        raise InputError(f"{yaml}: its images should be at {declared}, which does not exist. Correct 'path'.")
    for other in found[1:]:
        if not other.samefile(found[0]) and not yaml.resolve().is_relative_to(other.resolve()):
            raise InputError(
                f"{yaml}: its images could be those at {found[0]} or those at {other}. "
                "Correct 'path', or name the folder with --images."
            )
    return found[0]


def _in_this_copy(place: Path, yaml: Path) -> Path:
    """A copied data set still names the original, which is known by holding this very YAML."""
    whole, home = Path(os.path.normpath(place.absolute())), Path(os.path.normpath(yaml.parent.absolute()))
    if not whole.is_relative_to(home):
        for original in (whole, *whole.parents):
            twin, own = original / yaml.name, yaml.parent / whole.relative_to(original)
            if os.path.isfile(twin) and own.exists() and read_text(twin) == read_text(yaml):  # noqa: PTH113
                return own
    return place


def _pair(
    places: list[Path], root: Path, label_root: Path | None, yaml: Path | None = None
) -> tuple[list[str], list[str | None]]:
    """Every image, and its label file if it has one."""
    images = list(dict.fromkeys(image for place in places for image in _images_at(place, root, yaml)))
    if not images:
        raise InputError(f"{places[0]}: no images here. Name their folder with --images.")
    by_folder: dict[str, dict[str, str]] = {}
    labels = []
    for image in images:
        folder, _, name = image.rpartition(os.sep)
        if folder not in by_folder:
            by_folder[folder] = _label_files(Path(folder), places[0], label_root)
        labels.append(by_folder[folder].get(name.rpartition(".")[0]))
    if all(place.is_dir() for place in places):  # a list may well leave images out
        unused = {file for files in by_folder.values() for file in files.values()}.difference(labels)
        if orphans := sorted(file for file in unused if not file.endswith("classes.txt")):
            log.warning(
                "label files that have no image are left out: %d, such as %s.", len(orphans), orphans[0]
            )
    return images, labels


def _images_at(place: Path, root: Path, yaml: Path | None) -> list[str]:
    """In a folder and its subfolders, or listed in a text file."""
    if not place.is_dir():
        text = read_text(place, MAX_FILE_BYTES).replace("\\", "/")
        lines = filter(None, map(str.strip, text.splitlines()))
        listed = [_listed_image(line, (place.parent, root, place.parent.parent)) for line in lines]
        own = cache(lambda folder: str(_in_this_copy(Path(folder), yaml) if yaml else Path(folder)))
        return [os.path.join(own(folder), name) for folder, name in map(os.path.split, listed)]  # noqa: PTH118
    found: list[str] = []
    visited = set()
    for folder, subfolders, files in os.walk(place, followlinks=True, onerror=_refuse_folder):
        visited.add(os.path.realpath(folder))
        shown = sorted(name for name in subfolders if name[0] != "." and name != "__MACOSX")
        subfolders[:] = [name for name in shown if os.path.realpath(f"{folder}{os.sep}{name}") not in visited]
        found += [f"{folder}{os.sep}{name}" for name in sorted(files) if _has_suffix(name, IMAGE_SUFFIXES)]
    return found


def _refuse_folder(error: OSError) -> None:
    raise unreadable(error.filename, error)


def _listed_image(line: str, bases: tuple[Path, ...]) -> str:
    candidates = [os.path.normpath(os.path.join(base, line)) for base in bases]  # noqa: PTH118
    return next(filter(os.path.exists, candidates), candidates[0])


def _label_files(images: Path, top: Path, label_root: Path | None) -> dict[str, str]:
    """By stem: under `label_root`, else in the matching `labels` folder, else beside the images."""
    folders = [images]
    if label_root:
        folders += [base / images.relative_to(top) for base in (label_root, label_root / "labels")]
    parts = images.absolute().parts
    for at in [at for at, part in enumerate(parts) if part in _IMAGE_FOLDERS][-1:]:
        folders.insert(1, Path(*parts[:at], "labels", *parts[at + 1 :]))
    return {
        name[:-4]: f"{folder}{os.sep}{name}"
        for folder in map(str, filter(Path.is_dir, folders))
        for name in os.listdir(folder)  # noqa: PTH208
        if _has_suffix(name, frozenset({".txt"}))
    }


def _has_suffix(name: str, suffixes: frozenset[str]) -> bool:
    return name[0] != "." and name[name.rfind(".") :].lower() in suffixes
