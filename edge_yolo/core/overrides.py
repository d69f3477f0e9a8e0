"""A caller's thresholds and class choices, laid over a model's own."""

import difflib
import unicodedata
from collections.abc import Iterable
from numbers import Integral
from typing import Any, TypedDict

import msgspec

from edge_yolo.core.errors import InputError
from edge_yolo.core.settings import Settings
from edge_yolo.core.spec import ModelSpec

ClassChoice = str | int | Iterable[str | int]


class Overrides(TypedDict, total=False):
    """Keywords of a Detector and of each call. None leaves a value as it is."""

    conf: float | None
    iou: float | None
    max_det: int | None
    classes: ClassChoice | None
    multi_label: bool | None
    agnostic: bool | None
    hier: float | None


def require_known(overrides: Overrides) -> None:
    if unknown := [key for key in overrides if key not in Settings.__struct_fields__]:
        raise TypeError(f"unexpected keyword argument {unknown[0]!r}")


def overridden(settings: Settings, spec: ModelSpec, overrides: Overrides) -> Settings:
    require_known(overrides)
    given: dict[str, Any] = {key: value for key, value in overrides.items() if value is not None}
    if (classes := overrides.get("classes")) is not None:
        given["classes"] = _class_ids(classes, spec)
    if given.get("agnostic") and not spec.head.nms and not spec.baked:
        given["multi_label"] = False  # with no NMS, this is what keeps a box from appearing twice
    return Settings(**msgspec.structs.asdict(settings) | given) if given else settings


def _class_ids(choice: ClassChoice, spec: ModelSpec) -> tuple[int, ...]:
    labels = list(map(_as_seen, spec.labels))
    if isinstance(choice, str) and _as_seen(choice) not in labels:
        choice = [entry.strip() for entry in choice.split(",") if entry.strip()]
    chosen: set[int] = set()
    for entry in choice if isinstance(choice, Iterable) and not isinstance(choice, str) else [choice]:
        if isinstance(entry, str) and (name := _as_seen(entry)) in labels:
            chosen.update(class_id for class_id, label in enumerate(labels) if label == name)
        elif (isinstance(entry, Integral) or str(entry).isdecimal()) and 0 <= int(entry) < len(labels):
            chosen.add(int(entry))
        else:
            raise InputError(f"classes: the model has no class {entry!r}. {_advice(str(entry), spec)}")
    tree = spec.head.tree  # a mapped node's score already takes in its descendants
    return tuple(sorted(tree.with_descendants(chosen) if tree and not tree.mapped else chosen))


def _as_seen(name: str) -> str:
    """Equal for names that look alike: macOS stores accents apart, and web pages have no-break spaces."""
    return unicodedata.normalize("NFC", name).replace("\xa0", " ")


def _advice(entry: str, spec: ModelSpec) -> str:
    ids = f"Its ids run from 0 to {len(spec.labels) - 1}"
    if spec.names is None:
        return f"{ids}, and it has no names unless --names gives them."
    close = difflib.get_close_matches(entry, spec.names)
    return f"Did you mean {' or '.join(map(repr, close))}?" if close else f"{ids}; 'inspect' lists the names."
