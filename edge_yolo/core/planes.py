"""One plane of a picture: a NumPy array, or bytes in GPU memory that are described like one."""

import math
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

# A uint8 NumPy array, or any object with __cuda_array_interface__.
Plane = Any

LEGACY_STREAM = 1  # CUDA's default stream, as that interface names it


class DevicePlane(NamedTuple):
    """Bytes in GPU memory, which stays valid for as long as `owner` lives."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    stream: int | None = None  # what writes them; None if they are ready
    owner: object = None

    @classmethod
    def of(cls, plane: Plane) -> "DevicePlane":
        if isinstance(plane, cls):
            return plane
        interface = plane.__cuda_array_interface__
        shape = tuple(interface["shape"])
        packed = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        # Version 2, which torch gives, names no stream. DLPack makes the default one wait for the writer's.
        if "stream" not in interface and hasattr(plane, "__dlpack__"):
            with suppress(BufferError):  # it is on another GPU, which is refused later in plainer words
                plane.__dlpack__(stream=LEGACY_STREAM)
        stream = interface.get("stream", LEGACY_STREAM)
        return cls(interface["data"][0], shape, tuple(interface.get("strides") or packed), stream, plane)

    @property
    def extent(self) -> range:
        return strided_extent(self.address, self.shape, self.strides)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        layout = {"shape": self.shape, "strides": self.strides, "typestr": "|u1"}
        return {"version": 3, "data": (self.address, False), "stream": self.stream, **layout}


def sliced(plane: Plane, rows: slice, columns: slice = slice(None)) -> Plane:
    """`plane[rows, columns]` on either side, with no copy."""
    if isinstance(plane, np.ndarray):
        return plane[rows, columns]
    whole = DevicePlane.of(plane)
    down, across = range(whole.shape[0])[rows], range(whole.shape[1])[columns]
    row_step, pixel_step, *rest = whole.strides
    return whole._replace(
        address=whole.address + down.start * row_step + across.start * pixel_step,
        shape=(len(down), len(across), *whole.shape[2:]),
        strides=(down.step * row_step, across.step * pixel_step, *rest),
    )


def strided_extent(origin: int, sides: Iterable[int], steps: Iterable[int]) -> range:
    """The positions from its lowest element to its highest. Steps may be negative."""
    spans = [(side - 1) * step for side, step in zip(sides, steps, strict=True)]
    below, above = sum(min(span, 0) for span in spans), sum(max(span, 0) for span in spans)
    return range(origin + below, origin + above + 1)
