"""Any picture's planes as BGR, at any size."""

import platform
from collections.abc import Sequence
from functools import cache
from typing import Any, Literal, cast

import cv2
import numpy as np
from numpy.typing import NDArray

ColourMatrix = Literal["bt601", "bt709", "bt2020"]

_RED_AND_BLUE_WEIGHTS = {"bt601": (0.299, 0.114), "bt709": (0.2126, 0.0722), "bt2020": (0.2627, 0.0593)}
_STRIP_PIXELS = 2**15  # a whole picture's floats would miss the cache, and be mapped afresh each time
_ON_ARM = platform.machine() in ("aarch64", "arm64")


@cache
def yuv_to_bgr_matrix(matrix: ColourMatrix, full_range: bool) -> NDArray[np.float32]:
    """3 x 4: rows give B, G and R from (Y, U, V, 1).

    Entries are multiples of 1/4096, so float32 sums are exact in any order and every device agrees.
    """
    red, blue = _RED_AND_BLUE_WEIGHTS[matrix]
    green = 1 - red - blue
    luma, chroma, black = (1.0, 1.0, 0) if full_range else (255 / 219, 255 / 224, 16)
    from_u, from_v = 2 * (1 - blue) * chroma, 2 * (1 - red) * chroma
    gains = [[luma, from_u, 0], [luma, -from_u * blue / green, -from_v * red / green], [luma, 0, from_v]]
    exact = np.round(np.array(gains) * 4096) / 4096
    return np.column_stack([exact, -exact @ (black, 128, 128)]).astype(np.float32)


def planes_to_bgr(
    planes: Sequence[NDArray[np.uint8]],
    matrix: ColourMatrix,
    full_range: bool,
    size: tuple[int, int],
    exact: bool,
) -> NDArray[np.uint8]:
    """H x W x 3 from one BGR or BGRx plane, or from YUV planes. The result may be that one plane.

    Each plane is resized on its own with OpenCV's INTER_LINEAR, and colour is converted afterwards, so no
    full-size BGR is made. Without `exact`, that conversion is several times faster and may be one level off.
    """
    if exact and _ON_ARM:
        planes = _regrouped(planes)
    resized = [plane if plane.shape[:2] == size else cv2.resize(plane, size[::-1]) for plane in planes]
    if len(resized) == 1:
        bgr = resized[0] if resized[0].shape[2] == 3 else cv2.cvtColor(resized[0], cv2.COLOR_BGRA2BGR)
    elif not exact:
        bgr = cv2.transform(cv2.merge(resized), yuv_to_bgr_matrix(matrix, full_range))
    else:
        bgr, rows = cv2.merge(resized), max(_STRIP_PIXELS // size[1], 1)
        for strip in (bgr[top : top + rows] for top in range(0, size[0], rows)):
            levels = cv2.transform(strip.astype(np.float32), yuv_to_bgr_matrix(matrix, full_range))
            cv2.threshold(levels, 0, 0, cv2.THRESH_TOZERO, levels)
            cv2.convertScaleAbs(levels, strip)  # rounds half to even, and saturates
    return cast("NDArray[np.uint8]", bgr)


def _regrouped(planes: Sequence[NDArray[np.uint8]]) -> Sequence[NDArray[Any]]:
    """BGRx as BGR, and I420 as NV12, so that a picture gives the same boxes in either.

    Arm's OpenCV resizes one and four channels more coarsely than two and three.
    """
    if len(planes) == 3:
        return planes[0], cv2.merge(planes[1:])
    if planes[0].shape[2:] == (4,):
        return (cv2.cvtColor(planes[0], cv2.COLOR_BGRA2BGR),)
    return planes
