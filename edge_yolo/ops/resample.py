"""Pillow's antialiased resize, which classifiers are trained with. plugins/resample.cuh is its GPU twin."""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from edge_yolo.core.colour import planes_to_bgr
from edge_yolo.core.frame import Frame
from edge_yolo.core.spec import Interpolation
from edge_yolo.ops.geometry import Placement


def resampled(
    frame: Frame, at: Placement, shown: tuple[slice, slice], how: Interpolation
) -> NDArray[np.uint8]:
    """BGR for the input's rows and columns `shown`. The whole of a long, thin picture is never enlarged."""
    from PIL import Image  # detectors do without it

    rows, columns = shown
    size = rows.stop - rows.start, columns.stop - columns.start
    left, right = ((edge - at.left) / at.width for edge in (columns.start, columns.stop))
    top, bottom = ((edge - at.top) / at.height for edge in (rows.start, rows.stop))

    def resized(plane: NDArray[Any]) -> NDArray[Any]:
        height, width = plane.shape[:2]
        image, kernel = Image.fromarray(np.ascontiguousarray(plane)), Image.Resampling[how.upper()]
        # Columns first, as in the kernel. In one call, Pillow would pick the order, and so the rounding.
        image = image.resize((size[1], height), kernel, (left * width, 0, right * width, height))
        return np.asarray(image.resize(size[::-1], kernel, (0, top * height, size[1], bottom * height)))

    planes = frame.on_host().planes
    # Pillow would take a second or fourth channel for transparency.
    if frame.format == "nv12":
        planes = planes[0], *cv2.split(planes[1])
    elif frame.format == "bgrx":
        planes = (cv2.cvtColor(planes[0], cv2.COLOR_BGRA2BGR),)
    return planes_to_bgr(list(map(resized, planes)), frame.matrix, frame.full_range, size, exact=True)
