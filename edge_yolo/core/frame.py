"""A picture as its producer laid it out, on the host or already on the GPU."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from edge_yolo.core.errors import InputError

PixelFormat = Literal["bgr", "bgrx", "nv12", "i420"]
ColourMatrix = Literal["bt601", "bt709", "bt2020"]

# A uint8 NumPy array, or any object with __cuda_array_interface__.
Plane = Any


_LEGACY_STREAM = 1


class DevicePlane(NamedTuple):
    """Bytes in GPU memory, which stays valid for as long as `owner` lives."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    stream: int | None = None  # what writes them; None if they are ready
    owner: object = None

    @classmethod
    def of(cls, plane: Plane) -> "DevicePlane":
        interface = plane.__cuda_array_interface__
        shape = tuple(interface["shape"])
        packed = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        # Version 2, which torch gives, names no stream.
        stream = interface.get("stream", _LEGACY_STREAM)
        return cls(interface["data"][0], shape, tuple(interface.get("strides") or packed), stream, plane)

    @property
    def extent(self) -> range:
        return strided_extent(self.address, self.shape, self.strides)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        layout = {"shape": self.shape, "strides": self.strides, "typestr": "|u1"}
        return {"version": 3, "data": (self.address, False), "stream": self.stream, **layout}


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
        found = [_shape_and_type(plane) for plane in self.planes]
        height, width = (*found[0][0], 0, 0)[:2] if found else (0, 0)
        chroma = ((height + 1) // 2, (width + 1) // 2)
        layouts: dict[str, list[tuple[int, ...]]] = {
            "bgr": [(height, width, 3)],
            "bgrx": [(height, width, 4)],
            "nv12": [(height, width), (*chroma, 2)],
            "i420": [(height, width), chroma, chroma],
        }
        if self.format not in layouts:
            raise InputError(f"The pixel format is {self.format!r}; it must be one of {', '.join(layouts)}.")
        if not height * width or found != [(shape, "uint8") for shape in layouts[self.format]]:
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

    def host_copy(self) -> "Frame":
        return replace(self, planes=tuple(plane.copy() for plane in self.planes))

    @classmethod
    def from_array(cls, pixels: Plane) -> "Frame":
        """Wrap a BGR or BGRA array without copying it. Grey host arrays are expanded."""
        shape = _shape_and_type(pixels)[0]
        if isinstance(pixels, np.ndarray) and len(shape) >= 2 and shape[2:] in ((), (1,)):
            return cls((np.repeat(pixels.reshape(*shape[:2], 1), 3, axis=2),))
        return cls((pixels,), "bgrx" if shape[2:] == (4,) else "bgr")


def _shape_and_type(plane: Plane) -> tuple[tuple[int, ...], str]:
    if isinstance(plane, np.ndarray):
        return plane.shape, "uint8" if plane.dtype == np.uint8 else str(plane.dtype)
    interface = getattr(plane, "__cuda_array_interface__", None)
    if interface is None:
        raise InputError(f"A frame arrived as {type(plane).__name__}. Pass a BGR uint8 array or a path.")
    return tuple(interface["shape"]), np.dtype(interface["typestr"]).name


def strided_extent(origin: int, sides: Iterable[int], steps: Iterable[int]) -> range:
    """The positions from its lowest element to its highest. Steps may be negative."""
    spans = [(side - 1) * step for side, step in zip(sides, steps, strict=True)]
    below, above = sum(min(span, 0) for span in spans), sum(max(span, 0) for span in spans)
    return range(origin + below, origin + above + 1)
