"""Holding a frame that stayed on the GPU against the same frame through system memory."""

from functools import lru_cache

import cv2
import numpy as np
from numpy.typing import NDArray

from edge_yolo.core.errors import SetupError
from edge_yolo.core.frame import Frame
from edge_yolo.core.log import log

# Converters spread subsampled colour in different ways, so the means of blocks are compared.
_BLOCK = 8
_MEAN_LEVELS = 3
_STRAY_LEVELS, _STRAY_SHARE = 32, 0.01
_DETAIL_LEVELS = 32


def confirms(reference: Frame, frame: Frame) -> bool:
    """For an NV12 `frame`. Raises SetupError if they differ; False if they are too blank to prove much."""
    if frame.size != reference.size:
        sizes = (f"{width}x{height}" for height, width in (frame.size, reference.size))
        raise SetupError("a frame is {} on the GPU and {} through system memory".format(*sizes))
    frame = frame.on_host()
    expected = _block_means(reference)
    if reference.format == "i420":  # the software decoder's, and a codec's standard fixes every sample
        luma, chroma = frame.planes
        agree = all(map(np.array_equal, reference.planes, (luma, chroma[..., 0], chroma[..., 1])))
    else:
        off = np.abs(_block_means(frame) - expected)
        agree = off.mean() <= _MEAN_LEVELS and (off > _STRAY_LEVELS).mean() <= _STRAY_SHARE
    if not agree:
        raise SetupError("a frame on the GPU differs from the same frame through system memory")
    return bool(np.ptp(expected.mean(axis=2)) > _DETAIL_LEVELS)


def _block_means(frame: Frame) -> NDArray[np.int16]:
    blocks = [max(side // _BLOCK, 1) for side in frame.size[::-1]]
    bgr = frame.bgr(exact=False, copy=False)
    return cv2.resize(bgr, blocks, interpolation=cv2.INTER_AREA).astype(np.int16)


def warn_of_fall_back(name: str, fault: Exception) -> None:
    """Once for each cause, since every clip of a folder may meet the same one."""
    told = _told(cause := str(fault).rstrip("."))
    (log.info if told else log.warning)(
        "%s: frames cannot stay on the GPU: %s. They go through system memory, which costs more CPU time.",
        name,
        cause,
    )
    told[:] = [name]


@lru_cache(maxsize=64)
def _told(cause: str) -> list[str]:
    return []
