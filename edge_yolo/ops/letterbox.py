"""A frame as the network's input. Inference, calibration and checks all come through here."""

import cv2
import numpy as np
from numpy.typing import NDArray

from edge_yolo.core.frame import Frame
from edge_yolo.core.spec import InputSpec, Size
from edge_yolo.ops.geometry import Placement, place
from edge_yolo.ops.resample import resampled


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
        channels = cv2.split(resampled(frame, at, (rows, columns), spec.interpolation))
    for plane, channel in zip(tensor[0], channels[::-1] if spec.channels == "rgb" else channels, strict=True):
        np.multiply(channel, scale, out=plane[rows, columns], dtype=np.float32)
    return tensor, at
