"""A caller's thresholds and class choices, laid over a model's own."""

import difflib
import unicodedata

import msgspec

from edge_yolo.core.errors import InputError
from edge_yolo.core.options import Thresholds
from edge_yolo.core.settings import ClassChoice, Settings
from edge_yolo.core.spec import ModelSpec


def overridden(settings: Settings, spec: ModelSpec, thresholds: Thresholds) -> Settings:
    """Pass all of a caller's choices at once, so that their order cannot matter."""
    given = dict(thresholds)
    if "classes" in given:
        given["classes"] = class_ids(given["classes"], spec)
    if given.get("agnostic") and not spec.head.nms and not spec.baked:
        given["multi_label"] = False  # with no NMS, this is what keeps a box from appearing twice
    return Settings(**msgspec.structs.asdict(settings) | given) if given else settings


def class_ids(choice: ClassChoice, spec: ModelSpec) -> tuple[int, ...]:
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


def _advice(entry: str, spec: ModelSpec) -> str:
    ids = f"Its ids run from 0 to {len(spec.labels) - 1}"
    if spec.names is None:
        return f"{ids}, and it has no names unless --names gives them."
    close = difflib.get_close_matches(entry, spec.names)
    return f"Did you mean {' or '.join(map(repr, close))}?" if close else f"{ids}; 'inspect' lists the names."
