"""What exporters write beside a network. It is parsed as data, and trusted only where it fits."""

import ast
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from edge_yolo.core.errors import InputError
from edge_yolo.core.names import names_in_order
from edge_yolo.core.spec import ModelSpec, Size, parse_size

Metadata = Mapping[str, Any]


def literal(metadata: Metadata, key: str) -> Any:
    """A value written as a Python literal, or None."""
    value = metadata.get(key)
    try:
        return ast.literal_eval(value) if isinstance(value, str) else value
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return None


def stored_names(metadata: Metadata) -> tuple[str, ...] | None:
    try:
        return names_in_order(literal(metadata, "names"), "metadata")
    except InputError:
        return None


def stored_size(metadata: Metadata) -> Size | None:
    try:
        return parse_size(literal(metadata, "imgsz"))
    except InputError:
        return None


def with_metadata(spec: ModelSpec, metadata: Metadata) -> ModelSpec:
    """Add the licence field, and the names if there is one for each class."""
    names, count, licence = stored_names(metadata), spec.head.label_count, metadata.get("license")
    spec = replace(spec, names=None, licence=str(licence) if licence else None)
    if not names:
        return spec
    if len(names) != count:
        return spec.noting(f"The metadata's {len(names)} names do not fit {count} classes; ignored.")
    return replace(spec, names=names).noting("The class names come from the file's metadata.")
