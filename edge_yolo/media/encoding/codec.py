"""What every H.264 encoder takes and gives, and the two that FFmpeg has."""

from fractions import Fraction
from typing import NamedTuple, Protocol

import av
import numpy as np
from av.video.frame import PictureType
from numpy.typing import NDArray

TICKS_PER_SECOND = 90_000
TIME_BASE = Fraction(1, TICKS_PER_SECOND)
KEY_FRAMES = 60  # at most so many frames apart

_BT601, _LIMITED_RANGE = 6, 1  # what OpenCV's conversion gives, in FFmpeg's numbers
_OPTIONS = {
    "libx264": {"preset": "superfast", "crf": "22"},
    "h264_nvenc": {"preset": "p4", "tune": "ll", "delay": "0", "rc": "vbr", "cq": "25", "b": "0"},
}


class Picture(NamedTuple):
    i420: NDArray[np.uint8]  # (3/2 x height) x width, in BT.601's limited range
    tick: int
    key: bool = False  # it should be a key frame


class Packet(NamedTuple):
    """One frame, in Annex B. A key frame carries its parameter sets. There are no B-frames."""

    content: bytes
    tick: int
    key: bool


class Format(NamedTuple):
    size: tuple[int, int]  # height and width, both even
    rate: Fraction = Fraction(30)  # a hint only
    live: bool = False  # someone is watching, so frames are not held back


class EncoderFault(Exception):
    pass


class Codec(Protocol):
    """Making one, and `encode`, may raise EncoderFault."""

    def encode(self, picture: Picture | None) -> list[Packet]:
        """None ends the stream, and gives all that is left."""

    def close(self) -> None: ...


class AvCodec:
    def __init__(self, name: str, form: Format) -> None:
        try:
            context = av.CodecContext.create(name, "w")
        except ValueError:
            raise EncoderFault("this PyAV was built without it") from None
        assert isinstance(context, av.VideoCodecContext)
        context.height, context.width = form.size
        context.pix_fmt, context.colorspace, context.color_range = "yuv420p", _BT601, _LIMITED_RANGE
        context.time_base, context.framerate, context.gop_size = TIME_BASE, form.rate, KEY_FRAMES
        prompt = {"tune": "zerolatency"} if form.live else {}
        context.options = prompt | _OPTIONS[name] | {"bf": "0", "forced-idr": "1"}
        self._context: av.VideoCodecContext | None = context

    def encode(self, picture: Picture | None) -> list[Packet]:
        frame = None
        if picture:
            frame = av.VideoFrame.from_ndarray(picture.i420, "yuv420p")
            frame.pts, frame.time_base = picture.tick, TIME_BASE
            frame.pict_type = PictureType.I if picture.key else PictureType.NONE
        assert self._context
        try:
            return [Packet(bytes(at), at.pts or 0, at.is_keyframe) for at in self._context.encode(frame)]
        except av.FFmpegError as error:
            cause = str(error.strerror)
            if not self._context.is_open and self._context.name == "h264_nvenc":
                cause += "; it needs a card with NVENC, a free session and driver 570 or later"
            raise EncoderFault(cause) from None

    def close(self) -> None:
        self._context = None  # which frees NVENC's session


def add_track(
    container: av.container.OutputContainer, size: tuple[int, int], codec: str = "h264"
) -> av.stream.Stream:
    stream = container.add_mux_stream(codec, height=size[0], width=size[1])
    stream.time_base = TIME_BASE
    return stream


def mux(stream: av.stream.Stream, packet: Packet, duration: int = 0, dts: int | None = None) -> None:
    """`dts` is for a camera's packets, whose B-frames are decoded at another tick than they are shown."""
    muxed = av.Packet(packet.content)
    muxed.stream, muxed.time_base, muxed.is_keyframe = stream, TIME_BASE, packet.key
    muxed.pts, muxed.dts, muxed.duration = packet.tick, packet.tick if dts is None else dts, duration
    assert isinstance(stream.container, av.container.OutputContainer)
    stream.container.mux(muxed)
