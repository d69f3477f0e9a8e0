"""A box's colours from top to bottom, cheap enough to take for every box of every frame."""

from functools import cache

import cv2
import numpy as np
from numpy.typing import NDArray

from edge_yolo.core.colour import ColourMatrix, yuv_to_bgr_matrix
from edge_yolo.core.frame import Frame

_BANDS, _ROWS_IN_BAND, _COLUMNS = 6, 3, 4
VALUES = 3 * _BANDS

# Brightness, and two colour differences that count three times as much, since shadows change them less.
_FROM_BGR = np.array([[0.114, 0.587, 0.299], [-0.243, -1.257, 1.5], [1.5, -0.993, -0.507]], np.float32)


def _grid() -> NDArray[np.float32]:
    """4 x (points * 2): from a box's corners to points in its middle, where there is least background."""
    across, down = np.meshgrid(
        np.linspace(0.32, 0.68, _COLUMNS), np.linspace(0.09, 0.91, _BANDS * _ROWS_IN_BAND)
    )
    weights = np.zeros((4, across.size, 2), np.float32)
    weights[0, :, 0], weights[2, :, 0] = 1 - across.ravel(), across.ravel()
    weights[1, :, 1], weights[3, :, 1] = 1 - down.ravel(), down.ravel()
    return weights.reshape(4, -1)


_GRID = _grid()


def colours(frame: Frame, boxes_xyxy: NDArray[np.float32]) -> NDArray[np.float32]:
    """N x VALUES, in 8-bit levels, alike for every pixel format. The frame is on the host, and N is not 0."""
    count, yuv = len(boxes_xyxy), frame.format in ("nv12", "i420")
    points = (boxes_xyxy @ _GRID).reshape(count, -1, 2).astype(np.int16)
    bands = []
    for number, plane in enumerate(frame.planes):
        at = points >> 1 if number else points
        sampled = cv2.remap(plane, at, None, cv2.INTER_NEAREST, borderMode=cv2.BORDER_REPLICATE)
        means = cv2.resize(sampled, (_BANDS, count), interpolation=cv2.INTER_AREA)
        bands.append(means.reshape(count * _BANDS, -1))
    levels = np.concatenate(bands, axis=1, dtype=np.float32)[:, :3]
    matrix = _from_yuv(frame.matrix, frame.full_range) if yuv else _FROM_BGR
    values: NDArray[np.float32] = levels @ matrix[:, :3].T
    if yuv:
        values += matrix[:, 3]
    return values.reshape(count, VALUES)


@cache
def _from_yuv(matrix: ColourMatrix, full_range: bool) -> NDArray[np.float32]:
    return _FROM_BGR @ yuv_to_bgr_matrix(matrix, full_range)
