"""Detections as a data set to correct and train on, in YOLO's or COCO's format."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import yaml
from numpy.typing import NDArray

from edge_yolo.core.detections import Detections, rotated_corners
from edge_yolo.core.errors import InputError
from edge_yolo.core.files import file_identity, read_bytes, require_writable
from edge_yolo.core.masks import Crop
from edge_yolo.core.outputs import GrowingOutput, OutputKind, write_output
from edge_yolo.core.yaml_files import read_yaml
from edge_yolo.media.images import encode_image
from edge_yolo.service.exports.export import Export, FrameNames, delete
from edge_yolo.streaming.result import Result

_TRAINERS_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp")
_VISIBLE = 0.5  # a keypoint with less confidence is written as not labelled


def _credit(model: str) -> str:
    return f"Model-labelled by edge-yolo with {Path(model).name}. No person has checked these labels."


def _save_frame(result: Result, path: Path) -> Path:
    """Without loss, so that the labels are what the model finds in the very file."""
    write_output(path, encode_image(result.frame.bgr(copy=False), path.suffix), "picture")
    return path


class YoloDataSet(Export):
    """FOLDER/data.yaml, images/ and labels/. Other sources' files stay, so that runs can add to one set."""

    def __init__(self, folder: Path, names: FrameNames, model: str, force: bool) -> None:
        require_writable(folder)
        self._folder, self._names, self._model, self._force = folder, names, model, force
        self._in_place = {
            still for still in names.stills if Path(still).parent.resolve() == (folder / "images").resolve()
        }
        for still in self._in_place:
            if names.stem(still) != Path(still).stem:
                raise InputError(
                    f"{still}: another image has this stem, so they would share a label file. Rename one."
                )
        originals = set(map(file_identity, self._in_place))
        images = [
            path for path in names.earlier(folder.glob("images/*")) if file_identity(path) not in originals
        ]
        labels = names.earlier(folder.glob("labels/*.txt"))
        self._earlier, self._described = images + labels, False
        replaces: list[tuple[Path, OutputKind]] = [
            (path, "labels") for path in (folder / "data.yaml", *labels)
        ]
        super().__init__("the labels", replaces + [(path, "picture") for path in images])

    def write(self, result: Result) -> None:
        if not self._described:
            self._describe(result.detections)
            delete(self._earlier)
        if result.held:
            return
        source, name = Path(result.frame.source), self._names.of(result)
        if result.frame.source in self._in_place and not result.frame.index:
            pass
        elif self._names.is_photo(result) and source.suffix.lower() in _TRAINERS_SUFFIXES:
            write_output(self._folder / "images" / f"{name}{source.suffix}", read_bytes(source), "picture")
        else:
            _save_frame(result, self._folder / "images" / f"{name}.png")
        rows = "".join(f"{row}\n" for row in _yolo_rows(result.detections, result.frame.size))
        write_output(self._folder / "labels" / f"{name}.txt", rows.encode(), "labels")

    def _describe(self, found: Detections) -> None:
        path = self._folder / "data.yaml"
        keys: dict[str, Any] = {"names": dict(enumerate(found.names))}
        if found.keypoints is not None:
            keys["kpt_shape"] = list(found.keypoints.shape[1:])
        others = set(self._folder.glob("labels/*.txt")) - set(self._earlier)
        if (
            others
            and path.exists()
            and not self._force
            and any(read_yaml(path).get(k) != v for k, v in keys.items())
        ):
            raise InputError(
                f"{self._folder}: its other labels are for other classes. Choose another folder."
            )
        document = {"description": _credit(self._model), "train": "images", "val": "images", **keys}
        write_output(path, yaml.safe_dump(document, sort_keys=False, allow_unicode=True).strip(), "labels")
        self._described = True


def _yolo_rows(found: Detections, size: tuple[int, int]) -> Iterator[str]:
    scale = np.array(size[::-1], np.float64)
    for row, class_id in enumerate(found.class_id.tolist()):
        corners = found.xyxy[row].reshape(2, 2) / scale
        if (corners[1] <= corners[0]).any():
            continue
        if found.xywhr is not None:
            values = (rotated_corners(found.xywhr[row : row + 1])[0] / scale).clip(0, 1).ravel()
        elif found.masks is not None:
            outline = _outline(found.masks.crop(row))
            values = (
                outline / scale if len(outline) > 2 else corners[[[0, 0], [1, 0], [1, 1], [0, 1]], [0, 1]]
            ).ravel()
        else:
            values = np.concatenate([corners.mean(axis=0), corners[1] - corners[0]])
        if found.keypoints is not None:
            values = np.concatenate([values, (_labelled(found.keypoints[row]) / (*scale, 1)).ravel()])
        yield " ".join([str(class_id), *(f"{value:.6f}".rstrip("0").rstrip(".") for value in values)])


def _labelled(keypoints: NDArray[np.float32]) -> NDArray[np.float64]:
    """x, y and 2 for each visible point, and zeros for the rest, as both formats have them."""
    points = np.column_stack([keypoints[:, :2], np.full(len(keypoints), 2.0)])
    return np.where(keypoints[:, 2:] >= _VISIBLE, points, 0.0)


def _outline(mask: Crop) -> NDArray[np.float64]:
    """One polygon along the pixels' edges. Separate parts are joined by lines of no width."""
    if not mask.pixels.any():
        return np.zeros((0, 2))
    # Contours run through pixels' centres. At twice the size, those lie next to the corners that are wanted.
    doubled = mask.pixels.view(np.uint8).repeat(2, axis=0).repeat(2, axis=1)
    contours = cv2.findContours(doubled, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0]
    parts = [(np.asarray(contour)[:, 0] + 1) // 2 for contour in contours]
    joined = parts[0]
    for part in parts[1:]:
        distances = np.abs(joined[:, None] - part).sum(axis=2)
        here, there = np.unravel_index(distances.argmin(), distances.shape)
        joined = np.concatenate([joined[: here + 1], part[there:], part[: there + 1], joined[here:]])
    distinct = joined[(joined != np.roll(joined, 1, axis=0)).any(axis=1)]
    return np.asarray(distinct + (mask.left, mask.top), np.float64)  # noqa: RUF005


class CocoFile(Export):
    """Images are named where they lie. Frames of videos and cameras go to the folder FILE_images."""

    def __init__(self, path: Path, names: FrameNames, model: str) -> None:
        require_writable(path.parent)
        self._path, self._names, self._model = path, names, model
        self._folder = path.with_name(f"{path.stem}_images")
        self._earlier = names.earlier(self._folder.glob("*.png"))
        self._entries: dict[str, list[str]] = {"images": [], "annotations": [], "categories": []}
        super().__init__("the COCO file", [(path, "labels"), *((at, "picture") for at in self._earlier)])
        self._listed: set[tuple[str, int]] = set()  # a source may be named twice
        self._claim: GrowingOutput | None = None  # keeps a second run off the file until it is written

    def write(self, result: Result) -> None:
        self._claim = self._claim or GrowingOutput(self._path, "labels")
        delete(self._earlier)
        found, frame, images = result.detections, result.frame, self._entries["images"]
        if result.held or (frame.source, frame.index) in self._listed:
            return
        self._listed.add((frame.source, frame.index))
        if self._names.is_photo(result):
            file = Path(frame.source)
        else:
            file = _save_frame(result, self._folder / f"{self._names.of(result)}.png")
        name = os.path.relpath(file.parent.resolve() / file.name, self._path.parent.resolve())
        images.append(
            json.dumps(
                {"id": len(images) + 1, "file_name": name, "width": frame.size[1], "height": frame.size[0]}
            )
        )
        annotations = self._entries["annotations"]
        for annotation in _coco_annotations(found):
            annotations.append(
                json.dumps({"id": len(annotations) + 1, "image_id": len(images), **annotation})
            )
        if not self._entries["categories"]:
            points = (
                {}
                if found.keypoints is None
                else {"keypoints": list(map(str, range(found.keypoints.shape[1])))}
            )
            categories = ({"id": at, "name": label, **points} for at, label in enumerate(found.names, 1))
            self._entries["categories"] = list(map(json.dumps, categories))

    def finish(self) -> None:
        if self._entries["images"]:
            lists = (f'"{key}": [\n' + ",\n".join(entries) + "\n]" for key, entries in self._entries.items())
            info = json.dumps({"description": _credit(self._model)})
            write_output(self._path, f'{{"info": {info},\n' + ",\n".join(lists) + "}", "labels")
        if self._claim:
            self._claim.close()


def _coco_annotations(found: Detections) -> Iterator[dict[str, Any]]:
    for row, (left, top, right, bottom) in enumerate(found.xyxy.tolist()):
        if right <= left or bottom <= top:
            continue
        annotation: dict[str, Any] = {
            "category_id": int(found.class_id[row]) + 1,
            "bbox": [round(value, 2) for value in (left, top, right - left, bottom - top)],
            "area": round((right - left) * (bottom - top), 2),
            "iscrowd": 0,
            "score": round(float(found.confidence[row]), 5),
        }
        if found.masks is not None:
            annotation |= {
                "segmentation": found.masks.rle(row),
                "area": int(found.masks.crop(row).pixels.sum()),
            }
        if found.xywhr is not None:
            corners = rotated_corners(found.xywhr[row : row + 1]).astype(np.float64)
            annotation["segmentation"] = [corners.ravel().round(2).tolist()]
        if found.keypoints is not None:
            points = _labelled(found.keypoints[row])
            annotation |= {
                "keypoints": points.ravel().round(2).tolist(),
                "num_keypoints": int(points[:, 2].sum()) // 2,
            }
        yield annotation
