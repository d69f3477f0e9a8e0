#!/usr/bin/env python3
"""Measures what --tile gains and costs, on 4K mosaics of labelled photos.

    scripts/measure_tiling.py yolo11n.onnx annotations.json

Each photo keeps its own pixels, at a random place in a cell of the mosaic, so objects fall on seams as they
would in a camera's view. The same photos, run one by one, are the yardstick. Precision and recall are at IoU
0.5 and the model's default thresholds. The data set must be a COCO .json or a YOLO data set.
"""

import argparse
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from edge_yolo import Detections, Detector
from edge_yolo.accuracy.categories import map_categories
from edge_yolo.accuracy.scoring import Predictions, score
from edge_yolo.datasets.dataset import DataSet
from edge_yolo.datasets.reader import read_dataset
from edge_yolo.media.images import read_image

HEIGHT, WIDTH = 2160, 3840
ROWS, COLUMNS = 3, 5


class Figures(NamedTuple):
    recall: float
    precision: float
    seconds: float


def mosaics(photos: DataSet, count: int | None) -> tuple[list[NDArray[np.uint8]], DataSet, DataSet]:
    """The pictures, their labels, and the labels of only the photos that are in them."""
    cell = np.array((HEIGHT // ROWS, WIDTH // COLUMNS))
    used = np.flatnonzero((photos.sizes <= cell).all(axis=1))
    count = min(len(used) // (ROWS * COLUMNS), count or len(used))
    used = used[: count * ROWS * COLUMNS]
    pictures = [np.full((HEIGHT, WIDTH, 3), 114, np.uint8) for _ in range(count)]
    random, corners = np.random.default_rng(0), np.zeros((len(used), 4))
    for slot, photo in enumerate(used):
        picture, *place = np.unravel_index(slot, (count, ROWS, COLUMNS))
        height, width = size = photos.sizes[photo]
        top, left = cell * place + random.integers(cell - size + 1)
        pictures[picture][top : top + height, left : left + width] = read_image(photos.paths[photo])
        corners[slot, :2] = left, top
    rows = np.isin(photos.image, used)
    columns: dict[str, Any] = {
        key: getattr(photos, key)[rows] for key in ("class_id", "xywh", "area", "crowd")
    }
    slots = np.searchsorted(used, photos.image[rows])
    singly = replace(
        photos, paths=[photos.paths[i] for i in used], sizes=photos.sizes[used], image=slots, **columns
    )
    sizes = np.tile((HEIGHT, WIDTH), (count, 1))
    return (
        pictures,
        replace(singly, sizes=sizes, image=slots // (ROWS * COLUMNS), xywh=singly.xywh + corners[slots]),
        singly,
    )


def timed(detector: Detector, pictures: Sequence[Any]) -> Iterator[tuple[Detections, float]]:
    for picture in pictures:
        start = time.process_time()
        yield detector(picture), time.process_time() - start


def measure(detector: Detector, pictures: Sequence[Any], labels: DataSet) -> Figures:
    categories = map_categories(detector.spec, labels)
    results, seconds = zip(*timed(detector, pictures), strict=True)
    found = Predictions.of(enumerate(map(categories.scored, results)), categories.of_class)
    scored = np.isin(labels.class_id, categories.of_class)
    scores = score(labels, scored, found, len(categories.names))
    hits = scores.correct.sum()
    return Figures(hits / (scored & ~labels.crowd).sum(), hits / scores.counted.sum(), min(seconds))


def compare(
    model: Path, data: Path, tiles: Sequence[int], count: int | None = None, **keywords: Any
) -> dict[str, Figures]:
    pictures, labels, singly = mosaics(read_dataset(data), count)
    print(f"{len(pictures)} mosaics of {len(singly.paths)} photos, with {(~labels.crowd).sum()} objects")
    with Detector(model, **keywords) as detector:
        figures = {
            "photos one by one": measure(detector, singly.paths, singly),
            "mosaic, whole": measure(detector, pictures, labels),
        }
    for tile in tiles:
        with Detector(model, tile=tile, max_det=1000, **keywords) as detector:
            figures[f"mosaic, --tile {tile}"] = measure(detector, pictures, labels)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("--tile", type=int, nargs="+", default=[640, 960, 1280])
    parser.add_argument("--mosaics", type=int, help="default: as many as the photos fill")
    arguments = parser.parse_args()
    for name, figures in compare(arguments.model, arguments.data, arguments.tile, arguments.mosaics).items():
        print(
            f"{name:22} recall {figures.recall:.3f}  precision {figures.precision:.3f}  "
            f"least CPU time a frame {figures.seconds * 1000:5.0f} ms"
        )


if __name__ == "__main__":
    main()
