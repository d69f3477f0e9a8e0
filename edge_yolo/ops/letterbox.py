"""A frame as the network's input. Inference, calibration and checks all come through here."""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from edge_yolo.core.colour import planes_to_bgr
from edge_yolo.core.frame import Frame
from edge_yolo.core.spec import InputSpec, Interpolation, Size
from edge_yolo.ops.geometry import Placement, place


def letterbox(frame: Frame, spec: InputSpec, size: Size) -> tuple[NDArray[np.float32], Placement]:
    """A new 1 x 3 x height x width tensor, and where the frame lies in it."""
    at = place(spec, frame.size, size)
    scale = np.float32(spec.scale)
    tensor = np.empty((1, 3, *size), np.float32)
    rows, columns = at.shown(size)
    padding = np.float32(spec.pad) * scale
    tensor[..., : rows.start, :] = tensor[..., rows.stop :, :] = padding
    tensor[..., rows, : columns.start] = tensor[..., rows, columns.stop :] = padding
    if spec.interpolation == "opencv":
        channels = cv2.split(frame.bgr((at.height, at.width), copy=False))
    else:
        channels = cv2.split(_resampled(frame, at, (rows, columns), spec.interpolation))
    for plane, channel in zip(tensor[0], channels[::-1] if spec.channels == "rgb" else channels, strict=True):
        np.multiply(channel, scale, out=plane[rows, columns], dtype=np.float32)
    return tensor, at


def _resampled(
    frame: Frame, at: Placement, shown: tuple[slice, slice], how: Interpolation
) -> NDArray[np.uint8]:
    """Pillow's antialiased resize, which classifiers are trained with. plugins/resample.cuh is its GPU twin.

    BGR for the input's rows and columns `shown`. The whole of a long, thin picture is never enlarged.
    """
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
