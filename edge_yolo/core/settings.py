"""The thresholds, which may change from one frame to the next, and how any option is declared."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from numbers import Integral, Real
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec.structs import force_setattr

from edge_yolo.core.errors import InputError

# Only this many of a frame's best (box, class) pairs enter NMS. Ultralytics has the same limit.
MAX_CANDIDATES = 30_000

ClassChoice = str | tuple[str | int, ...]

_TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


class Kind(NamedTuple):
    """A type of value. `read` takes a Python value, or the text of a flag or of a pipeline file."""

    read: Callable[[Any], Any]  # gives None, or raises ValueError or TypeError, for what it cannot take
    expected: str
    metavar: str | None  # None for a flag that is on or off


class Option(NamedTuple):
    """Annotates a field, which makes it a Python keyword, a flag and a key of the pipeline file."""

    kind: Kind
    help: str

    def parse(self, name: str, value: object, shown: bool = True) -> Any:
        """In a file that holds secrets, a value is not `shown`."""
        with suppress(ValueError, TypeError):
            if (parsed := self.kind.read(value)) is not None:
                return parsed
        problem = f"{name} is {value!r}; it must be" if shown else "expected"
        raise InputError(f"{problem} {self.kind.expected}.")


@cache
def options_of(struct: type) -> dict[str, Option]:
    return {
        name: annotation.__metadata__[0]
        for name, annotation in struct.__annotations__.items()
        if hasattr(annotation, "__metadata__")
    }


def _fraction(value: Any) -> float | None:
    return float(value) if isinstance(value, Real | str) and 0 <= float(value) <= 1 else None


def _truth(value: Any) -> bool | None:
    return _TRUTHS.get(value.lower()) if isinstance(value, str) else {0: False, 1: True}.get(value)


def _classes(value: Any) -> ClassChoice | None:
    """Text stays whole until the model's names are known, since a name may hold a comma."""
    if isinstance(value, str):
        return value if value.strip(", ") else None
    entries = value if isinstance(value, Iterable) else [value]
    return tuple(int(entry) if isinstance(entry, Integral) else str(entry) for entry in entries) or None


def whole_number(least: int, most: int) -> Kind:
    return Kind(
        lambda value: (
            int(value) if isinstance(value, Integral | str) and least <= int(value) <= most else None
        ),
        f"a whole number from {least} to {most}",
        "N",
    )


def one_of(*words: str) -> Kind:
    return Kind(lambda word: word if word in words else None, f"one of {', '.join(words)}", "|".join(words))


FRACTION = Kind(_fraction, "a number from 0 to 1", "0..1")
SWITCH = Kind(_truth, "true or false", None)
CLASSES = Kind(_classes, "one or more names or ids, as in person,2. Leave it out to keep every class", "LIST")


class Settings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    # A score must be strictly above conf, and NMS drops a box whose overlap is strictly above iou.
    conf: Annotated[float, Option(FRACTION, "Keep scores above this. Default: 0.25, or the model's.")] = 0.25
    iou: Annotated[float, Option(FRACTION, "The overlap limit of NMS. Default: 0.7, or the model's.")] = 0.7
    max_det: Annotated[
        int, Option(whole_number(1, MAX_CANDIDATES), "Most boxes in a frame. Default: 300.")
    ] = 300
    # Applied after a box's best class is chosen.
    classes: Annotated[tuple[int, ...] | None, Option(CLASSES, "Keep only these, as in person,2.")] = None
    multi_label: Annotated[bool, Option(SWITCH, "Let one box have several labels.")] = False
    agnostic: Annotated[bool, Option(SWITCH, "Run NMS across classes.")] = False
    hier: Annotated[float, Option(FRACTION, "YOLO9000's WordTree threshold. Default: 0.5.")] = 0.5

    def __post_init__(self) -> None:
        for name, option in options_of(Settings).items():
            if option.kind is not CLASSES:  # those are ids by now
                force_setattr(self, name, option.parse(name, getattr(self, name)))
