"""A picture as its producer laid it out, on the host or already on the GPU."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, cast, get_args

import cv2
import numpy as np
from numpy.typing import NDArray

from edge_yolo.core.colour import ColourMatrix, planes_to_bgr
from edge_yolo.core.errors import InputError
from edge_yolo.core.limits import check_pixel_count
from edge_yolo.core.planes import Plane, sliced

PixelFormat = Literal["bgr", "bgrx", "nv12", "i420"]

_CHOICES = {"format": get_args(PixelFormat), "matrix": get_args(ColourMatrix)}
_THUMBNAIL_SAMPLES = 4  # along each side of a thumbnail's pixel
_NEARLY_SQUARE = 0.02  # scaling to an even size leaves ratios such as 853:854
_MOST_STRETCH = 4  # beyond it, the tag is wrong


@dataclass(frozen=True)
class Frame:
    """Planes by format; chroma planes have half the rows and columns, rounded up. Rows may be padded.

    bgr: (H x W x 3). bgrx: (H x W x 4). nv12: (Y, H/2 x W/2 x 2). i420: (Y, U, V).
    """

    planes: tuple[Plane, ...]
    format: PixelFormat = "bgr"
    matrix: ColourMatrix = "bt601"
    full_range: bool = False
    source: str = ""
    index: int = 0
    time_s: float = 0.0
    decode_s: float | None = None  # how long decoding took, where that was timed

    def __post_init__(self) -> None:
        for field, known in _CHOICES.items():
            if getattr(self, field) not in known:
                object.__setattr__(self, field, _chosen(field, getattr(self, field)))
        found = [_shape_and_type(plane) for plane in self.planes]
        height, width = (*found[0][0], 0, 0)[:2] if found else (0, 0)
        expected = [(shape, "uint8") for shape in plane_shapes(self.format, height, width)]
        if not height * width or found != expected:
            arrived = ", ".join(f"{dtype} {shape}" for shape, dtype in found)
            raise InputError(
                f"A frame arrived as {arrived}, which is not a {self.format} picture. Pass a uint8 array of "
                "height x width (grey), x 3 (BGR) or x 4 (BGRA), or a Frame with one array for each plane."
            )
        if len({isinstance(plane, np.ndarray) for plane in self.planes}) > 1:
            raise InputError("A frame has planes both on the host and on the GPU. Put them all on one side.")

    @cached_property  # a device array builds its interface anew each time that it is asked
    def size(self) -> tuple[int, int]:
        """Height and width."""
        shape = _shape_and_type(self.planes[0])[0]
        return shape[0], shape[1]

    @property
    def on_device(self) -> bool:
        return not isinstance(self.planes[0], np.ndarray)

    def on_host(self) -> "Frame":
        """This frame, with its pixels fetched if they are on the GPU."""
        if not self.on_device:
            return self
        from edge_yolo.backends.gpu.cuda.transfers import download

        return self._with(download(self.planes))

    def to_gpu(self) -> "Frame":
        """This frame, with its pixels uploaded if they are on the host."""
        if self.on_device:
            return self
        from edge_yolo.backends.gpu.cuda.transfers import upload

        return self._with(upload(self.planes))

    def copy(self) -> "Frame":
        """The frame as it is now, on the same side, whatever its owner does to the pixels afterwards."""
        if not self.on_device:
            return self._with(plane.copy() for plane in self.planes)
        from edge_yolo.backends.gpu.cuda.transfers import duplicate

        return self._with(duplicate(self.planes))

    def crop(self, left: int, top: int, right: int, bottom: int) -> "Frame":
        """The part inside these whole pixels, sharing this frame's memory. `right` and `bottom` lie outside.

        In NV12 and I420, an odd `left` or `top` moves the colour, but not the brightness, by one pixel.
        """
        height, width = self.size
        if not (0 <= left < right <= width and 0 <= top < bottom <= height):
            raise InputError(
                f"The crop from ({left}, {top}) to ({right}, {bottom}) is empty, or reaches outside the "
                f"{width}x{height} frame."
            )
        luma = slice(top, bottom), slice(left, right)
        chroma = [
            slice(side.start // 2, side.start // 2 + (side.stop - side.start + 1) // 2) for side in luma
        ]
        return self._with(sliced(plane, *(chroma if at else luma)) for at, plane in enumerate(self.planes))

    def bgr(
        self, size: tuple[int, int] | None = None, *, exact: bool = True, copy: bool = True
    ) -> NDArray[np.uint8]:
        """A height x width x 3 array on the host, at the frame's own size or resized to `size`.

        It is the caller's to draw on, unless `copy` is off. With `exact` off it is good for display and
        much cheaper: colours may be one level off, and a small picture reads only the rows that it needs.
        """
        size = size or self.size
        planes = self.on_host().planes if exact else _rows_on_host(self.planes, 2 * size[0])
        bgr = planes_to_bgr(planes, self.matrix, self.full_range, size, exact)
        return bgr.copy() if copy and bgr is planes[0] and not self.on_device else bgr

    def thumbnail(self, width: int) -> NDArray[np.uint8]:
        """The brightness as a small height x `width` array on the host, in the frame's own range of levels.

        Each pixel is the mean of 16 or more spread over its area (or of all, if it has fewer), which leaves
        a quarter of the noise. Only their rows are read, or fetched. It is never wider than the frame.
        """
        if width < 1:
            raise InputError(f"A thumbnail's width is {width}; it must be 1 or more.")
        width = min(width, self.size[1])
        height = max(round(self.size[0] * width / self.size[1]), 1)
        small: Any = _rows_on_host(self.planes[:1], _THUMBNAIL_SAMPLES * height)[0]
        if self.size[1] < _THUMBNAIL_SAMPLES * width:
            small = cv2.resize(small, (width, height), interpolation=cv2.INTER_AREA)
        else:
            samples = _THUMBNAIL_SAMPLES * width, _THUMBNAIL_SAMPLES * height
            blending = cv2.INTER_NEAREST if small.ndim == 3 else cv2.INTER_LINEAR  # it is dear in colour
            small = cv2.resize(small, samples, interpolation=blending)
        if small.ndim == 3:
            small = cv2.cvtColor(small, cv2.COLOR_BGR2GRAY)
        while small.shape[1] > width:  # OpenCV halves far faster than it takes any other mean
            small = cv2.resize(small, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
        return cast("NDArray[np.uint8]", small)

    def _with(self, planes: Iterable[Plane]) -> "Frame":
        return replace(self, planes=tuple(planes))

    @classmethod
    def from_array(cls, pixels: Plane) -> "Frame":
        """Wrap a BGR or BGRA array without copying it. Grey host arrays are expanded."""
        shape = _shape_and_type(pixels)[0]
        if isinstance(pixels, np.ndarray) and len(shape) >= 2 and shape[2:] in ((), (1,)):
            return cls((np.repeat(pixels.reshape(*shape[:2], 1), 3, axis=2),))
        return cls((pixels,), "bgrx" if shape[2:] == (4,) else "bgr")


def plane_shapes(pixel_format: PixelFormat, height: int, width: int) -> list[tuple[int, ...]]:
    if pixel_format in ("bgr", "bgrx"):
        return [(height, width, 3 if pixel_format == "bgr" else 4)]
    luma, chroma = (height, width), ((height + 1) // 2, (width + 1) // 2)
    return [luma, (*chroma, 2)] if pixel_format == "nv12" else [luma, chroma, chroma]


def _shape_and_type(plane: Plane) -> tuple[tuple[int, ...], str]:
    if isinstance(plane, np.ndarray):
        return plane.shape, "uint8" if plane.dtype == np.uint8 else str(plane.dtype)
    interface = getattr(plane, "__cuda_array_interface__", None)
    if interface is None:
        raise InputError(f"A frame arrived as {type(plane).__name__}. Pass a BGR uint8 array or a path.")
    return tuple(interface["shape"]), np.dtype(interface["typestr"]).name


def _chosen(field: str, given: object) -> str:
    """Names are also taken as standards and other libraries write them, such as BT.709 and NV12."""
    name = str(given).lower().replace(".", "")
    if name not in _CHOICES[field]:
        raise InputError(f"A frame's {field} is {given!r}; it must be one of {', '.join(_CHOICES[field])}.")
    return name


def _rows_on_host(planes: Iterable[Plane], wanted: int) -> Sequence[NDArray[np.uint8]]:
    """Evenly spaced rows of each plane: at least `wanted`, where it has that many."""
    steps = [(plane, max(_shape_and_type(plane)[0][0] // wanted, 1)) for plane in planes]
    views = [sliced(plane, slice(step // 2, None, step)) for plane, step in steps]
    if isinstance(views[0], np.ndarray):
        return views
    from edge_yolo.backends.gpu.cuda.transfers import download

    return download(views)


def is_square(pixel_aspect: float) -> bool:
    return abs(pixel_aspect - 1) < _NEARLY_SQUARE or not 1 / _MOST_STRETCH <= pixel_aspect <= _MOST_STRETCH


def with_square_pixels(frame: Frame, pixel_aspect: float) -> Frame:
    """As a player shows it. `pixel_aspect` is a pixel's width over its height, or 0. The height stays."""
    if is_square(pixel_aspect):
        return frame
    height, width = frame.size[0], max(round(frame.size[1] * pixel_aspect), 1)
    check_pixel_count(frame.source, height, width)
    first, *chroma = frame.on_host().planes
    resized_chroma = (cv2.resize(plane, ((width + 1) // 2, len(plane))) for plane in chroma)
    return replace(frame, planes=(cv2.resize(first, (width, height)), *resized_chroma))
