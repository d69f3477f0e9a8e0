"""A pipeline's keys, from YAML or Python. They hold secrets, so errors give the key and line alone."""

import difflib
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec
from msgspec.inspect import StructType, type_info

from edge_yolo.core.addresses import expanded
from edge_yolo.core.errors import EdgeYoloError, InputError
from edge_yolo.core.settings import SWITCH

if TYPE_CHECKING:
    import yaml

_Struct = TypeVar("_Struct", bound=msgspec.Struct)

# The keys for which yes, no, on and off mean true and false.
_SWITCHES = ("track", "motion", "detections", "homeassistant", "snapshot", "clip")
_WORDS = {
    "str": "text", "float": "a number", "int": "a whole number", "bool": "true or false",
    "array": "a list", "object": "lines of 'key: value'",
}  # fmt: skip


class Document:
    """A file's values stay text until the schema says otherwise, so a camera may be "no" or "010"."""

    def __init__(self, keys: dict[str, Any], path: Path | None = None, blames: bool = True) -> None:
        """Unless it `blames`, errors name no key, since the user wrote flags."""
        self.keys, self.path, self._blames = keys, path, blames
        self._lines: dict[str, int] = {}
        self._located: EdgeYoloError | None = None

    @classmethod
    def read(cls, path: Path) -> "Document":
        import yaml  # which `detect` has no need of

        from edge_yolo.core.yaml_files import not_yaml, yaml_root

        document = cls({}, path)
        try:
            document.keys = document._plain(yaml_root(path), "")
        except yaml.YAMLError as error:
            raise not_yaml(path, error) from None
        return document

    def convert(self, kind: type[_Struct]) -> _Struct:
        try:
            return msgspec.convert(_without_none(self.keys), kind, strict=False)
        except msgspec.ValidationError as error:
            problem, _, where = str(error).partition(" - at `$")
        key = where.strip(".`")
        if unknown := re.fullmatch(r"Object contains unknown field `(.*)`", problem, re.DOTALL):
            raise self._unknown(key, unknown[1], _fields_at(kind, key))
        problem = problem.replace("Object missing required field", "add the key").replace(" | null", "")
        problem = re.sub(
            r"`([\w |]+)`", lambda m: " or ".join(_WORDS.get(w, w) for w in m[1].split(" | ")), problem
        )
        if choices := getattr(_type_at(kind, key), "values", None):
            problem = f"expected one of {', '.join(choices)}"
        if re.search(r"\.(polygon|from|to|roi|ignore)\b.*\d\]$", key) and "number" in problem:
            problem += "; points are fractions of the frame's width and height, from 0 to 1"
        raise self.error(key, f"{problem[0].lower()}{problem[1:]}.")

    def error(self, key: str, problem: str, kind: type[EdgeYoloError] = InputError) -> EdgeYoloError:
        if self._blames:
            line, problem = self._line(key), problem.removeprefix(f"{key.rpartition('.')[2]}: ")
            place = f"{self.path or ''}{f', line {line}' if line else ''}"
            problem = ": ".join(filter(None, (place, key, problem)))
        self._located = kind(problem)
        return self._located

    @contextmanager
    def at(self, key: str) -> Iterator[None]:
        """Any expected failure within is blamed on this key, unless it has been on another."""
        try:
            yield
        except EdgeYoloError as error:
            raise error if error is self._located else self.error(key, str(error), type(error)) from None

    def _line(self, key: str) -> int | None:
        while key and key not in self._lines:
            key = re.sub(r"(^|\.|\[)[^.\[]*$", "", key)
        return self._lines.get(key)

    def _unknown(self, parent: str, name: str, known: list[str]) -> EdgeYoloError:
        key = f"{parent}.{name}".lstrip(".")
        close = difflib.get_close_matches(name, known, 1)
        advice = f"Did you mean {close[0]}?" if close else f"The keys here are {', '.join(known)}."
        return self.error(key, f"there is no such key. {advice}")

    def _plain(self, node: "yaml.Node", key: str) -> Any:
        import yaml

        from edge_yolo.core.yaml_files import QUOTE_ADVICE, STANDARD_TAG

        if not node.tag.startswith(STANDARD_TAG):
            raise self.error(key, f"YAML takes a leading ! for a tag. {QUOTE_ADVICE}")
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, key)
        if isinstance(node, yaml.SequenceNode):
            self._lines |= {f"{key}[{at}]": item.start_mark.line + 1 for at, item in enumerate(node.value)}
            return [self._plain(item, f"{key}[{at}]") for at, item in enumerate(node.value)]
        if not node.value and node.tag == f"{STANDARD_TAG}null":
            raise self.error(key, f"it has no value. Give one, or leave the key out. {QUOTE_ADVICE}")
        with self.at(key):
            text = expanded(node.value)
        name = re.sub(r"\[\d+\]$", "", key).rpartition(".")[2]
        if (
            name == "classes" and text.isdecimal() and node.tag == f"{STANDARD_TAG}int"
        ):  # in quotes, it is a name
            return int(text)
        flag = SWITCH.read(text) if name in _SWITCHES else None
        return text if flag is None else flag

    def _mapping(self, node: "yaml.MappingNode", parent: str) -> dict[str, Any]:
        import yaml

        from edge_yolo.core.yaml_files import QUOTE_ADVICE, STANDARD_TAG

        node = yaml.MappingNode(node.tag, list(node.value), flow_style=node.flow_style)
        yaml.constructor.SafeConstructor().flatten_mapping(node)  # resolves <<
        values = {}
        for name, value in node.value:
            key = f"{parent}.{name.value}".lstrip(".")
            self._lines[key] = name.start_mark.line + 1
            if node.flow_style and value.tag == f"{STANDARD_TAG}null":  # the b of {password: a,b}
                raise self.error(parent, f"a key here has no value. {QUOTE_ADVICE}")
            values[str(name.value)] = self._plain(value, key)
        return values


def plain_keys(value: Any, key: object = None) -> Any:
    """Python's values as a file gives them: no paths or arrays, and ${NAME} in URLs filled in."""
    if isinstance(value, Mapping):
        return {name: plain_keys(inner, name) for name, inner in value.items()}
    if isinstance(value, list | tuple | set | range):
        return [plain_keys(item) for item in value]
    if isinstance(value, str):
        return expanded(value) if key in ("source", "url") else value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.tolist() if hasattr(value, "tolist") else value


def _without_none(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_none(inner) for key, inner in value.items() if inner is not None}
    return list(map(_without_none, value)) if isinstance(value, list) else value


def _type_at(kind: type, key: str) -> Any:
    found: Any = type_info(kind)
    for step in re.findall(r"[^.\[\]]+", key):
        fields = {field.encode_name: field.type for field in getattr(found, "fields", ())}
        found = getattr(found, "item_type", None) if step.isdecimal() else fields.get(step)
        choices = getattr(found, "types", [found])  # the X of X | None, or of bool | X
        found = next((choice for choice in choices if isinstance(choice, StructType)), choices[0])
    return found


def _fields_at(kind: type, key: str) -> list[str]:
    found = _type_at(kind, key)
    return [field.encode_name for field in found.fields] if isinstance(found, StructType) else []
