"""How a model is read and run. Flags, pipeline keys and Python keywords are all parsed here.

A caller's thresholds and class choices are then laid over the model's own.
"""

import difflib
import os
import unicodedata
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any

import msgspec

from edge_yolo.core.errors import InputError
from edge_yolo.core.limits import MAX_SIDE
from edge_yolo.core.settings import (
    SWITCH,
    ClassChoice,
    Kind,
    Option,
    Settings,
    one_of,
    options_of,
    whole_number,
)

if TYPE_CHECKING:
    from edge_yolo.core.spec import ModelSpec

PRECISIONS = ("fp16", "fp32", "int8")
POST_STAGES = ("kernel", "plugin")
MAX_BATCH = 256

Thresholds = Mapping[str, Any]  # some of Settings' fields, parsed, with classes not yet looked up


def _size(value: Any) -> tuple[int, int]:
    from edge_yolo.core.spec import parse_size  # which --help must not wait for

    return parse_size(value)


def _fit(value: Any) -> bool | tuple[int, int]:
    """Text is width first, as cameras are described. A pair is height first, as `Frame.size` is."""
    with suppress(TypeError):
        if (switch := SWITCH.read(value)) is not None:
            return bool(switch)
    return _size(value)[::-1] if isinstance(value, str) else _size(value)


def _names(value: Any) -> str | tuple[str, ...]:
    from edge_yolo.core.names import names_in_order

    if isinstance(value, str | os.PathLike):
        return os.fspath(value)
    return names_in_order(value if isinstance(value, dict) else list(value), "names")


_SIZE = Kind(_size, f"a size such as 640 or 384x640, with sides from 1 to {MAX_SIDE}", "N|HxW")
_FIT = Kind(_fit, "true, false, or the frames' size, such as 1920x1080", None)
_NAMES = Kind(_names, "a file, the word coco or voc, or a list of names", "FILE")
_SPEC = Kind(os.fspath, "the path of a YAML file", "FILE.yaml")


class Options(msgspec.Struct, frozen=True, kw_only=True):
    """None leaves a choice to the model, or to the machine."""

    imgsz: Annotated[tuple[int, int] | None, Option(_SIZE, "The network's input size, height first.")] = None
    resize: Annotated[
        str | None,
        Option(one_of("letterbox", "stretch"), "How frames are resized. Default: the model's way."),
    ] = None
    names: Annotated[
        str | tuple[str, ...] | None,
        Option(_NAMES, "Class names: one a line, a data.yaml, or the word coco or voc."),
    ] = None
    spec: Annotated[
        str | None, Option(_SPEC, "What the model's file cannot say, or a YOLOv5 model YAML.")
    ] = None
    fit: Annotated[
        bool | tuple[int, int], Option(_FIT, "Shrink the network's input to the frame's shape.")
    ] = True
    backend: Annotated[
        str, Option(one_of("auto", "tensorrt", "cpu"), "Default: auto, TensorRT where there is a GPU.")
    ] = "auto"
    precision: Annotated[str | None, Option(one_of(*PRECISIONS), "Of a TensorRT engine. Default: fp16.")] = (
        None
    )
    post: Annotated[
        str, Option(one_of(*POST_STAGES), "Where decode and NMS run on a GPU. Default: kernel.")
    ] = "kernel"
    batch: Annotated[
        int | None,
        Option(
            whole_number(1, MAX_BATCH),
            "Frames in one run of the network. Default: one for each camera, to 8.",
        ),
    ] = None
    tile: Annotated[
        int | None,
        Option(whole_number(32, 2**16), "Also look in overlapping tiles of N pixels, for small objects."),
    ] = None
    thresholds: Thresholds = {}
    cameras: int = 1  # how many sources will be served at once

    @classmethod
    def parse(cls, keywords: Mapping[str, object]) -> "Options":
        given = _parsed(keywords, OPTIONS)
        thresholds = {name: given.pop(name) for name in THRESHOLDS if name in given}
        return cls(**given, thresholds=thresholds)

    def for_frames(self, sizes: Sequence[tuple[int, int] | None]) -> "Options":
        """Sources known to have one size get one static engine. Any others get an engine for every shape."""
        one_size = len(set(sizes)) == 1 and sizes[0]
        return msgspec.structs.replace(self, fit=one_size) if one_size and self.fit is True else self


THRESHOLDS = options_of(Settings)
OPTIONS = options_of(Options) | THRESHOLDS
HINTS = ("spec", "names", "imgsz", "resize")  # the options that describe one model's file


def parse_thresholds(keywords: Mapping[str, object]) -> dict[str, Any]:
    return _parsed(keywords, THRESHOLDS)


def _parsed(keywords: Mapping[str, object], known: Mapping[str, Option]) -> dict[str, Any]:
    if unknown := [name for name in keywords if name not in known]:
        raise TypeError(f"unexpected keyword argument {unknown[0]!r}")
    return {name: known[name].parse(name, value) for name, value in keywords.items() if value is not None}


def overridden(settings: Settings, spec: "ModelSpec", thresholds: Thresholds) -> Settings:
    """Pass all of a caller's choices at once, so that their order cannot matter."""
    given = dict(thresholds)
    if "classes" in given:
        given["classes"] = class_ids(given["classes"], spec)
    if given.get("agnostic") and not spec.head.nms and not spec.baked:
        given["multi_label"] = False  # with no NMS, this is what keeps a box from appearing twice
    return Settings(**msgspec.structs.asdict(settings) | given) if given else settings


def class_ids(choice: ClassChoice, spec: "ModelSpec") -> tuple[int, ...]:
    """A whole number is an id, even where names are digits. Only a list can hold such a name, as text."""
    labels = list(map(_as_seen, spec.labels))
    if isinstance(choice, str):
        words = [choice] if _as_seen(choice) in labels else filter(None, map(str.strip, choice.split(",")))
        choice = tuple(int(word) if word.isdecimal() else word for word in words)
    chosen: set[int] = set()
    for entry in choice:
        if isinstance(entry, str) and (name := _as_seen(entry)) in labels:
            chosen.update(class_id for class_id, label in enumerate(labels) if label == name)
        elif str(entry).isdecimal() and int(entry) < len(labels):
            chosen.add(int(entry))
        else:
            raise InputError(f"classes: the model has no class {entry!r}. {_advice(str(entry), spec)}")
    tree = spec.head.tree  # a mapped node's score already takes in its descendants
    return tuple(sorted(tree.with_descendants(chosen) if tree and not tree.mapped else chosen))


def _as_seen(name: str) -> str:
    """Equal for names that look alike: macOS stores accents apart, and web pages have no-break spaces."""
    return unicodedata.normalize("NFC", name).replace("\xa0", " ")


def _advice(entry: str, spec: "ModelSpec") -> str:
    ids = f"Its ids run from 0 to {len(spec.labels) - 1}"
    if spec.names is None:
        return f"{ids}, and it has no names unless --names gives them."
    close = difflib.get_close_matches(entry, spec.names)
    return f"Did you mean {' or '.join(map(repr, close))}?" if close else f"{ids}; 'inspect' lists the names."
