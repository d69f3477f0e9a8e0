"""The part of a camera's picture that matters: `roi` goes to the network, and `ignore` is left out."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated

import cv2
import msgspec
import numpy as np
from numpy.typing import NDArray

from edge_yolo.core.frame import Frame
from edge_yolo.core.masks import Bounds
from edge_yolo.core.spec import Size
from edge_yolo.streaming.result import Result
from edge_yolo.streaming.stage import Stage
from edge_yolo.streaming.zones import Anchor, Fraction, Point, anchor_points

Roi = tuple[Fraction, Fraction, Fraction, Fraction]  # left, top, right, bottom
Polygon = Annotated[tuple[Point, ...], msgspec.Meta(min_length=3)]

WHOLE = (0.0, 0.0, 1.0, 1.0)


@dataclass
class Region(Stage):
    """Results stay in the whole frame's pixels."""

    roi: Roi = WHOLE
    ignore: Sequence[Polygon] = ()
    anchor: Anchor = "bottom"

    def __str__(self) -> str:
        parts = {"roi": self.roi != WHOLE, "ignore": self.ignore}
        return ", ".join(name for name, used in parts.items() if used)

    def bounds(self, size: Size) -> Bounds:
        """Never empty, and from even pixels, where the colour samples of YUV frames begin."""
        height, width = size
        left, top, right, bottom = (
            round(at * side) for at, side in zip(self.roi, (width, height) * 2, strict=True)
        )
        left, top = min(left, width - 1) & ~1, min(top, height - 1) & ~1
        return left, top, max(right, left + 1), max(bottom, top + 1)

    def view_size(self, size: Size) -> Size:
        left, top, right, bottom = self.bounds(size)
        return bottom - top, right - left

    def ignored(self, size: Size) -> NDArray[np.bool_]:
        """For each pixel of the roi, shown at this size."""
        mask, (left, top, right, bottom) = np.zeros(size, np.uint8), self.roi
        for polygon in self.ignore:
            corners = np.subtract(polygon, (left, top)) / (right - left, bottom - top) * size[::-1] - 0.5
            cv2.fillPoly(mask, [corners.round().astype(np.int32)], 1)
        return mask > 0

    def before(self, view: Frame) -> Frame:
        return view if self.roi == WHOLE else view.crop(*self.bounds(view.size))

    def after(self, result: Result) -> Result:
        found, size = result.detections, result.frame.size
        if self.roi != WHOLE:
            found = found.moved(*self.bounds(size)[:2], size)
        if self.ignore:
            outlines = [np.array(polygon, np.float32) for polygon in self.ignore]
            points = anchor_points(found.xyxy, size, self.anchor)
            found = found[
                [all(cv2.pointPolygonTest(at, point, False) < 0 for at in outlines) for point in points]
            ]
        return replace(result, detections=found)
