"""Pictures to an H.264 file."""

from contextlib import suppress
from fractions import Fraction
from pathlib import Path
from types import TracebackType

import av
import cv2
import numpy as np
from numpy.typing import NDArray

from edge_yolo.core.errors import InputError
from edge_yolo.core.files import PathLike

_TICKS_PER_SECOND = 90_000
_TIME_BASE = Fraction(1, _TICKS_PER_SECOND)
# One fragment a second while it is written, so that a power cut or a full disk leaves a file that plays;
# an ordinary MP4 once it is closed.
_MUXER_OPTIONS = {"movflags": "hybrid_fragmented", "frag_duration": "1000000", "flush_packets": "1"}
_ENCODER_OPTIONS = {"preset": "superfast", "crf": "22", "bf": "0"}
_MARK = b"Written by edge-yolo"
# Version 0.1 left no mark. Its files are known by the settings that x264 notes in the first frame.
_EARLIER_MARKS = (b"Lavf", b" subme=1 ", b" bframes=0 ", b" keyint=60 ", b" crf=22.0 ")
_MARKS_WITHIN_BYTES = 8192
_BT601, _LIMITED_RANGE = 6, 1  # what OpenCV's conversion gives, in FFmpeg's numbers


class VideoWriter:
    """An MP4 in which each picture appears at its own time, so an uneven frame rate is kept.

    The first picture sets the size. An odd side gains one pixel, as 4:2:0 needs.
    """

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)
        self._output: tuple[av.container.OutputContainer, av.VideoStream] | None = None
        self._held: av.VideoFrame | None = None  # until the next picture tells how long it lasts
        self._last_tick = -1
        self._interval = _TICKS_PER_SECOND // 30

    def __enter__(self) -> "VideoWriter":
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        self.close()

    def write(self, bgr: NDArray[np.uint8], time_s: float) -> None:
        height, width = bgr.shape[:2]
        even = (
            cv2.copyMakeBorder(bgr, 0, height % 2, 0, width % 2, cv2.BORDER_REPLICATE)
            if (height | width) & 1
            else bgr
        )
        if self._held and even.shape[:2] != (self._held.height, self._held.width):
            even = cv2.resize(even, (self._held.width, self._held.height), interpolation=cv2.INTER_AREA)
        planes = np.asarray(cv2.cvtColor(even, cv2.COLOR_BGR2YUV_I420), np.uint8)
        picture = av.VideoFrame.from_ndarray(planes, "yuv420p")
        tick = max(round(time_s * _TICKS_PER_SECOND), self._last_tick + 1)
        picture.pts, picture.time_base = tick, _TIME_BASE
        earlier, self._held = self._held, picture
        if earlier:
            self._interval = tick - self._last_tick
        self._last_tick = tick
        if earlier:
            self._encode(earlier)

    def close(self) -> None:
        """Repeatable."""
        last, self._held = self._held, None
        if last:
            self._encode(last, finish=True)

    def _encode(self, picture: av.VideoFrame, finish: bool = False) -> None:
        try:
            container, stream = self._output or self._open(picture.width, picture.height)
            for packet in stream.encode(picture) + (stream.encode(None) if finish else []):
                # The muxer takes every duration but the last from the timestamps.
                packet.duration = self._interval
                container.mux(packet)
            if finish:
                container.close()
        except (OSError, av.FFmpegError) as error:
            self._held = None
            if self._output:
                with suppress(OSError, av.FFmpegError):
                    self._output[0].close()
            raise InputError(f"{self.path}: cannot be written: {error.strerror}.") from None

    def _open(self, width: int, height: int) -> tuple[av.container.OutputContainer, av.VideoStream]:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        container = av.open(f"file:{self.path}", "w", "mp4", container_options=_MUXER_OPTIONS)
        container.metadata["comment"] = _MARK.decode()
        rate = Fraction(_TICKS_PER_SECOND, max(self._interval, _TICKS_PER_SECOND // 240))
        stream = container.add_stream("libx264", rate, _ENCODER_OPTIONS)
        assert isinstance(stream, av.VideoStream)
        encoder = stream.codec_context
        encoder.width, encoder.height, encoder.pix_fmt = width, height, "yuv420p"
        stream.time_base = encoder.time_base = _TIME_BASE
        encoder.colorspace, encoder.color_range = _BT601, _LIMITED_RANGE
        encoder.gop_size = 60
        self._output = container, stream
        return self._output


def written_by_us(path: Path) -> bool:
    """The mark is at the start while a file is written, and stays there, unused, once it is closed."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                start = file.read(_MARKS_WITHIN_BYTES)
            return _MARK in start or all(mark in start for mark in _EARLIER_MARKS)
    return False


def playable_s(path: Path) -> float:
    """How long a video lasts, or 0 if not even its first picture shows. OSError if it cannot be read."""
    with (
        path.open("rb") as file,
        suppress(av.FFmpegError),
        av.open(file, "r", "mp4", metadata_errors="ignore") as video,
    ):
        if video.streams.video and any(True for _ in video.decode(video=0)):
            return max((video.duration or 0) / av.time_base, 1e-3)
    return 0.0
