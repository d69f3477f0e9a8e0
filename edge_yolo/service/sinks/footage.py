"""Which of a camera's results become video, at what size, and drawn how."""

import time
from dataclasses import replace
from typing import Any

import cv2
import numpy as np
from av import VideoFrame
from av.video.reformatter import ColorRange, Colorspace, VideoReformatter
from numpy.typing import NDArray

from edge_yolo.core.frame import Frame
from edge_yolo.core.log import log
from edge_yolo.media.sampling import Sampler, Timeline
from edge_yolo.service.config import Encoding
from edge_yolo.service.sinks.sink import Outlet
from edge_yolo.streaming.result import Result

WINDOW_S, EASED_S = 10.0, 3600.0

_EASED_HEIGHT = 720
_MOST_SKIPPED = 0.2


class Footage:
    """`offer` is for the detector's thread, and the rest for the outlet's.

    Where a camera's frames come faster than they are encoded, the outlet skips some. If that lasts, and the
    user chose no height, the picture is made smaller for a while.
    """

    def __init__(self, name: str, encoding: Encoding) -> None:
        self.encoding, self.name = encoding, name
        self._timeline = Timeline(Sampler(encoding.fps))
        self._offered = self._dropped = 0
        self._since_s, self._eased_until_s = time.monotonic(), 0.0

    def offer(self, result: Result, outlet: Outlet[Result], patient: bool) -> None:
        if self._timeline.take(result.frame.time_s) is None:
            return
        self._offered += 1
        if (now_s := time.monotonic()) - self._since_s > WINDOW_S:
            could_ease = not self.encoding.height and min(result.frame.size) > _EASED_HEIGHT
            if (
                could_ease
                and outlet.working
                and outlet.dropped - self._dropped > _MOST_SKIPPED * self._offered
            ):
                if not self._eased_until_s:
                    log.warning(
                        "%s cannot keep up at full size, so it drops to %dp. Or set its height or fps.",
                        self.name,
                        _EASED_HEIGHT,
                    )
                self._eased_until_s = now_s + EASED_S
            self._since_s, self._offered, self._dropped = now_s, 0, outlet.dropped
        outlet.put(result, lambda: patient)

    def size_for(self, frame: Frame) -> tuple[int, int]:
        height, width = frame.size
        eased = time.monotonic() < self._eased_until_s
        scale = _EASED_HEIGHT / min(height, width) if eased else (self.encoding.height or height) / height
        if scale >= 1:
            return height, width
        return max(round(height * scale / 2), 1) * 2, max(round(width * scale / 2), 1) * 2


def drawn(result: Result, size: tuple[int, int]) -> NDArray[np.uint8]:
    """Made small first and drawn on afterwards, which is cheaper and keeps the letters sharp."""
    frame, found = result.frame, result.detections.scaled(result.frame.size, size)
    return replace(result, frame=Frame((_bgr(frame, size),)), detections=found).draw()


def _bgr(frame: Frame, size: tuple[int, int]) -> NDArray[np.uint8]:
    """FFmpeg's converter is several times faster than Frame.bgr, as it does not smooth the colour planes."""
    if frame.format not in ("nv12", "i420") or frame.matrix == "bt2020" or (size[0] | size[1]) & 1:
        return frame.bgr(size, exact=False, copy=False)
    planes: Any = frame.on_host().planes
    planes = planes if frame.format == "i420" else (planes[0], *cv2.split(planes[1]))
    yuv: Any = VideoFrame(size[1], size[0], "yuv420p")
    for source, plane in zip(planes, yuv.planes, strict=True):
        rows = np.frombuffer(plane, np.uint8).reshape(plane.height, -1)[:, : plane.width]
        cv2.resize(source, (plane.width, plane.height), rows)
    matrix = Colorspace.ITU709 if frame.matrix == "bt709" else Colorspace.ITU601
    levels = ColorRange.JPEG if frame.full_range else ColorRange.MPEG
    bgr = VideoReformatter().reformat(
        yuv, format="bgr24", src_colorspace=matrix, src_color_range=levels, threads=1
    )
    return np.asarray(bgr.to_ndarray(), np.uint8)
