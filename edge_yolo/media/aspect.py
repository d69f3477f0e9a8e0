"""Video with pixels that are not square, at the shape that a player gives it."""

from dataclasses import replace

import cv2

from edge_yolo.core.frame import Frame
from edge_yolo.media.images import check_pixel_count

_NEARLY_SQUARE = 0.02  # scaling to an even size leaves ratios such as 853:854
_MOST_STRETCH = 4  # beyond it, the tag is wrong


def is_square(pixel_aspect: float) -> bool:
    return abs(pixel_aspect - 1) < _NEARLY_SQUARE or not 1 / _MOST_STRETCH <= pixel_aspect <= _MOST_STRETCH


def with_square_pixels(frame: Frame, pixel_aspect: float) -> Frame:
    """`pixel_aspect` is a pixel's width over its height, or 0 if unknown. The frame's height stays."""
    if is_square(pixel_aspect):
        return frame
    height, width = frame.size[0], max(round(frame.size[1] * pixel_aspect), 1)
    check_pixel_count(frame.source, height, width)
    first, *chroma = frame.on_host().planes
    resized_chroma = (cv2.resize(plane, ((width + 1) // 2, len(plane))) for plane in chroma)
    return replace(frame, planes=(cv2.resize(first, (width, height)), *resized_chroma))
