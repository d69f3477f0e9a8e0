"""Frames as small JPEGs, for the page and for clips."""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray


def small_jpeg(bgr: NDArray[np.uint8], longest_side: int = 1280, quality: int = 82) -> bytes:
    picture: Any = bgr
    if (scale := longest_side / max(bgr.shape)) < 1:
        picture = cv2.resize(bgr, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    return cv2.imencode(".jpg", picture, (cv2.IMWRITE_JPEG_QUALITY, quality))[1].tobytes()
