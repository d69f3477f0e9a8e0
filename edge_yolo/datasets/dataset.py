"""Labelled images, whichever format they came in."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np
from numpy.typing import NDArray


class RunLengths(msgspec.Struct):
    size: tuple[int, int]
    counts: Annotated[str, msgspec.Meta(pattern="^[0-o]+$")] | list[Annotated[int, msgspec.Meta(ge=0)]]

    def __post_init__(self) -> None:
        if isinstance(self.counts, list) and sum(self.counts) != self.size[0] * self.size[1]:
            raise ValueError("a mask's counts must add up to its height x width")


class MaskAndKeypoints(msgspec.Struct):
    """A label's mask and keypoints, as COCO writes them."""

    segmentation: list[list[float]] | RunLengths | None = None
    keypoints: list[float] | None = None  # x, y, visibility for each; visibility 0 is "not labelled"
    area: float | None = None  # scales the keypoints' errors

    def __post_init__(self) -> None:
        if len(self.keypoints or ()) % 3:
            raise ValueError("keypoints must be x, y and visibility for each point")
        if isinstance(self.segmentation, list):
            if any(len(polygon) % 2 for polygon in self.segmentation):
                raise ValueError("a polygon must be x and y for each point")
            self.segmentation = [polygon for polygon in self.segmentation if len(polygon) >= 6]


@dataclass(frozen=True, eq=False)
class DataSet:
    """Images are numbered by their place in `paths`. The arrays from `image` on have one row for each box."""

    origin: Path
    names: tuple[str, ...] | None  # by class id; None if the labels have only ids
    paths: list[str]
    sizes: NDArray[np.int64]  # images x 2: the height and width that the boxes refer to
    image: NDArray[np.int64]
    class_id: NDArray[np.int64]
    xywh: NDArray[np.float64]  # left, top, width and height in pixels
    area: NDArray[np.float64]  # decides small, medium or large; COCO gives the mask's
    crowd: NDArray[np.bool_]  # regions in which detections are neither right nor wrong
    label_files: list[str]  # every file that was read, images aside
    unreadable: int  # images that were reported and left out
    unlabelled: tuple[str, ...] = ()  # images that have no label file, and count as background
    read_masks_and_keypoints: Callable[[], list[MaskAndKeypoints]] = list  # by box; large, seldom needed
    parent_categories: tuple[int, ...] = ()  # class ids that only group others, as Roboflow's first does
    repeated_labels: int = 0  # left out, as are the next
    invisible_labels: int = 0  # off the picture, or with no width or height
    keypoint_sigmas: tuple[float, ...] | None = None
