"""Zones, lines and their counts on a picture, drawn in place."""

from collections.abc import Mapping, Sequence

import cv2
import numpy as np
from numpy.typing import NDArray

from edge_yolo.media.drawing import caption

_INK = (255, 255, 255)
_ZONE_WASH = 0.14

_Points = Sequence[tuple[float, float]]


def draw_zone(picture: NDArray[np.uint8], name: str, polygon: _Points, count: int) -> None:
    corners, thickness = _in_pixels(picture, polygon)
    washed = cv2.fillPoly(picture.copy(), [corners], _INK)
    cv2.addWeighted(washed, _ZONE_WASH, picture, 1 - _ZONE_WASH, 0, picture)
    cv2.polylines(picture, [corners], True, _INK, thickness, cv2.LINE_AA)
    caption(picture, name, str(count), min(corners.tolist(), key=sum))


def draw_line(picture: NDArray[np.uint8], name: str, ends: _Points, totals: Mapping[str, int]) -> None:
    """Its arrow points the way that counts as in."""
    (start, end), thickness = _in_pixels(picture, ends)
    middle, along = (start + end) / 2, end - start
    across = np.array([-along[1], along[0]]) / max(np.hypot(*along), 1) * sum(picture.shape[:2]) / 45
    cv2.line(picture, start.tolist(), end.tolist(), _INK, thickness, cv2.LINE_AA)
    tail, tip = (point.round().astype(int).tolist() for point in (middle, middle + across))
    cv2.arrowedLine(picture, tail, tip, _INK, thickness, cv2.LINE_AA, tipLength=0.35)
    caption(picture, name, f"{totals['in']} in, {totals['out']} out", start.tolist())


def _in_pixels(picture: NDArray[np.uint8], points: _Points) -> tuple[NDArray[np.int32], int]:
    """The points, and a thickness of line that suits the picture."""
    height, width = picture.shape[:2]
    pixels = np.array(np.multiply(points, (width - 1, height - 1)).round(), np.int32)
    return pixels, max(round((height + width) / 800), 1)
