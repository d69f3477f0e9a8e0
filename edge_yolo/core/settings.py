"""What a caller may change from one frame to the next, with no rebuild."""

from numbers import Integral, Real

import msgspec
from msgspec.structs import force_setattr

from edge_yolo.core.errors import InputError

# Only this many of a frame's best (box, class) pairs enter NMS. Ultralytics has the same limit.
MAX_CANDIDATES = 30_000

_PLAIN_TYPES = {
    "conf": float,
    "iou": float,
    "hier": float,
    "max_det": int,
    "multi_label": bool,
    "agnostic": bool,
}


class Settings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    conf: float = 0.25  # a score must be strictly above this
    iou: float = 0.7  # NMS drops a box whose overlap with a better one is strictly above this
    max_det: int = 300
    classes: tuple[int, ...] | None = None  # applied after a box's best class is chosen
    multi_label: bool = False
    agnostic: bool = False
    hier: float = 0.5  # how sure the WordTree walk must be to go one step down

    def __post_init__(self) -> None:
        for name in ("conf", "iou", "hier"):
            value = getattr(self, name)
            if not (isinstance(value, Real) and 0 <= float(value) <= 1):
                raise InputError(f"{name} is {value!r}; it must be a number from 0 to 1.")
        max_det: object = self.max_det
        if not (isinstance(max_det, Integral) and 1 <= int(max_det) <= MAX_CANDIDATES):
            raise InputError(f"max_det is {max_det!r}; it must be a whole number from 1 to {MAX_CANDIDATES}.")
        for (
            name,
            plain,
        ) in _PLAIN_TYPES.items():  # NumPy's numbers could not be stored in a report or manifest
            force_setattr(self, name, plain(getattr(self, name)))
