"""The input shapes that one engine serves."""

import msgspec

from edge_yolo.core.errors import InputError
from edge_yolo.core.spec import InputSpec, Size
from edge_yolo.ops.geometry import fitted_size

# An engine for every shape is tuned for this one, which most cameras and videos have.
_COMMON_FRAME = (1080, 1920)


class Profile(msgspec.Struct, frozen=True):
    """1 to `batch` frames, at any network size from `smallest` to `largest`."""

    batch: int
    smallest: Size
    tuned: Size
    largest: Size

    def __post_init__(self) -> None:
        sides = zip(self.smallest, self.tuned, self.largest, strict=True)
        if self.batch < 1 or not all(0 < low <= tuned <= high for low, tuned, high in sides):
            raise ValueError("a profile's sizes must rise from 1")

    @classmethod
    def choose(cls, spec: InputSpec, fit: bool | Size, batch: int) -> "Profile":
        """`fit` is one frame size, True for frames of every shape, or False for the model's full size."""
        if batch > 1 and not spec.batchable:
            raise InputError(
                f"batch is {batch}, but this model's layers fix how many frames it takes. Leave --batch out."
            )
        if fit is True and spec.multiple and spec.resize == "letterbox":
            return cls(batch, (spec.multiple, spec.multiple), fitted_size(spec, _COMMON_FRAME), spec.size)
        size = spec.size if isinstance(fit, bool) else fitted_size(spec, fit)
        return cls(batch, size, size, size)

    @property
    def only_size(self) -> Size | None:
        return self.largest if self.smallest == self.largest else None

    @property
    def shapes(self) -> list[tuple[int, int, int, int]]:
        """The minimum, optimum and maximum, as TensorRT takes them."""
        return [(1, 3, *self.smallest), (self.batch, 3, *self.tuned), (self.batch, 3, *self.largest)]

    def size_for(self, spec: InputSpec, frame: Size) -> Size:
        return self.only_size or fitted_size(spec, frame)

    def __str__(self) -> str:
        size = "{}x{}".format(*self.largest)
        sizes = size if self.only_size else f"every fitted size up to {size}"
        return sizes + (f", 1 to {self.batch} frames" if self.batch > 1 else "")
