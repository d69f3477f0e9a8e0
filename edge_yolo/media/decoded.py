"""Opening video with PyAV, and its pictures as upright Frames, copied as little as their format allows."""

import re
import struct
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path
from typing import IO, Any

import av
import cv2
import numpy as np
from av import VideoFrame
from av.sidedata.sidedata import SideDataContainer
from av.video.plane import VideoPlane
from numpy.typing import NDArray

from edge_yolo.core.colour import ColourMatrix
from edge_yolo.core.frame import Frame, PixelFormat, is_square, with_square_pixels

# FFmpeg's AVColorSpace. Like FFmpeg and OpenCV, we take an untagged stream for BT.601.
_MATRICES: dict[int, ColourMatrix] = {1: "bt709", 7: "bt709", 9: "bt2020", 10: "bt2020"}
_FULL_RANGE = 2  # AVCOL_RANGE_JPEG
_PLANAR_YUV = re.compile(r"yuv[aj]?4\d\dp(?:(\d+)le)?")
_ROTATIONS = {1: cv2.ROTATE_90_COUNTERCLOCKWISE, 2: cv2.ROTATE_180, 3: cv2.ROTATE_90_CLOCKWISE}

_PYAV_RELEASE = int(av.__version__.partition(".")[0])


@dataclass
class GpuPicture:
    """What a hardware decoder gives in place of a VideoFrame: the fields that readers use, by its names."""

    frame: Frame
    pts: int | None
    is_corrupt: bool = False
    time_base: Fraction | None = None
    interlaced_frame = False

    @property
    def time(self) -> float | None:
        return None if self.pts is None or not self.time_base else float(self.pts * self.time_base)


def open_input(source: Path | str | IO[bytes], **options: Any) -> av.container.InputContainer:
    """A file, or as text a URL or a device. The options are `av.open`'s."""
    if isinstance(source, Path):
        source = f"file:{source}"  # or FFmpeg would take "10:30.mp4" for a URL
    if _PYAV_RELEASE < 19:  # which refuses a file whose title is not UTF-8 unless it is told not to
        options["metadata_errors"] = "replace"
    container: av.container.InputContainer = av.open(source, "r", **options)
    return container


def as_frame(
    picture: VideoFrame | GpuPicture, stream: av.VideoStream, source: str, index: int, time_s: float
) -> Frame:
    """As a player shows it. Plain 8-bit 4:2:0 is not copied: its planes are views of the decoder's."""
    if isinstance(picture, GpuPicture):
        return replace(picture.frame, source=source, index=index, time_s=time_s)
    planes, pixel_format = _planes(picture)
    matrix = _MATRICES.get(picture.colorspace, "bt601")
    full_range = picture.color_range == _FULL_RANGE or picture.format.name.startswith("yuvj")
    frame = Frame(tuple(planes), pixel_format, matrix, full_range, source, index, time_s)
    return _upright(with_square_pixels(frame, _pixel_aspect(stream)), picture)


def is_plain(picture: VideoFrame, stream: av.VideoStream) -> bool:
    """Whether its pixels are shown just as a hardware decoder gives them."""
    is_8_bit_420 = picture.format.name in ("yuv420p", "yuvj420p") and not picture.interlaced_frame
    return (
        is_8_bit_420 and is_square(_pixel_aspect(stream)) and not (picture.rotation or _is_mirrored(picture))
    )


def _pixel_aspect(stream: av.VideoStream) -> float:
    """The container's word comes first. A camera's may be known only to the decoder."""
    return float(stream.sample_aspect_ratio or stream.codec_context.sample_aspect_ratio or 0)


def _upright(frame: Frame, picture: VideoFrame) -> Frame:
    planes = frame.planes
    # PyAV 17 and 18 crash on side data that has a name, as a PNG's colour profile does. PNG is never YUV.
    if frame.format != "bgr" and _is_mirrored(picture):
        planes = tuple(cv2.flip(plane, 0) for plane in planes)  # FFmpeg's angle is what remains after this
    if quarter_turns := round(picture.rotation / 90) % 4:
        planes = tuple(cv2.rotate(plane, _ROTATIONS[quarter_turns]) for plane in planes)
    return frame if planes is frame.planes else replace(frame, planes=planes)


def _is_mirrored(picture: VideoFrame) -> bool:
    try:
        # PyAV 17's `picture.side_data` makes a cycle, which keeps the pixels until the collector runs.
        matrix = SideDataContainer(picture)["DISPLAYMATRIX"]  # type: ignore[call-arg]
    except (KeyError, ValueError):  # ValueError: PyAV 17 met a kind of side data that it does not know
        return False
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
    return bool(a * d < b * c)


def _planes(picture: VideoFrame) -> tuple[list[Any], PixelFormat]:
    if picture.format.name == "nv12":
        return [_view(picture.planes[0], np.uint8), _view(picture.planes[1], np.uint8, channels=2)], "nv12"
    planar = _PLANAR_YUV.fullmatch(picture.format.name)
    if not planar:
        return [np.ascontiguousarray(picture.to_ndarray(format="bgr24"))], "bgr"
    bits = int(planar[1] or 8)
    luma, *chroma = (_view(plane, np.uint8 if bits == 8 else np.uint16) for plane in picture.planes[:3])
    half = ((picture.width + 1) // 2, (picture.height + 1) // 2)
    if chroma[0].shape != half[::-1]:
        chroma = [cv2.resize(plane, half, interpolation=cv2.INTER_AREA) for plane in chroma]
    if bits > 8:
        return [cv2.convertScaleAbs(plane, alpha=2 ** (8 - bits)) for plane in (luma, *chroma)], "i420"
    return [luma, *chroma], "i420"


def _view(plane: VideoPlane, sample: type[np.integer[Any]], channels: int = 1) -> NDArray[Any]:
    rows = np.frombuffer(memoryview(plane), sample).reshape(plane.height, -1)[:, : plane.width * channels]
    rows.flags.writeable = False  # the decoder predicts later frames from these pixels
    return rows if channels == 1 else rows.reshape(plane.height, plane.width, channels)
