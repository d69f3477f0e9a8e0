"""Weights that an ONNX file keeps in other files, which must lie in its own folder."""

import os
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx import TensorProto

from edge_yolo.core.errors import ModelError
from edge_yolo.core.limits import MAX_FILE_BYTES
from edge_yolo.models.onnx.network import parts


def load_external_data(proto: onnx.ModelProto, path: Path) -> bool:
    """Bring every tensor's values into `proto`. Says whether any were outside it.

    Which paths onnx's own loader follows depends on its version, and it reads any number of bytes.
    """
    outside = _kept_outside(proto)
    try:
        pieces = [_piece(tensor, path) for tensor in outside]
        total = proto.ByteSize() + sum(length for _, _, length in pieces)
        if total > MAX_FILE_BYTES:
            raise ModelError(
                f"{path}: with its external weights it has {total:,} bytes, and the limit is "
                f"{MAX_FILE_BYTES:,}. Export a smaller model."
            )
        for tensor, (source, offset, length) in zip(outside, pieces, strict=True):
            with source.open("rb") as file:
                file.seek(offset)
                tensor.raw_data = file.read(length)
            tensor.ClearField("data_location")
            tensor.ClearField("external_data")
    except OSError as error:
        raise ModelError(
            f"{path}: its weights are in another file, {error.filename}, which cannot be read: "
            f"{error.strerror}. Keep the two together."
        ) from None
    return bool(outside)


def external_files(content: bytes, path: Path) -> list[Path]:
    """The files that the ONNX file at `path` names, unread. Damage is left for the loader to report."""
    try:
        proto = onnx.load_model_from_string(content)
    except DecodeError:
        return []
    locations = {_entries(tensor).get("location") for tensor in _kept_outside(proto)}
    return [path.parent / name for name in locations if isinstance(name, str) and "\0" not in name]


def _kept_outside(proto: onnx.ModelProto) -> list[TensorProto]:
    tensors = (part for part in parts(proto) if isinstance(part, TensorProto))
    return [tensor for tensor in tensors if tensor.data_location == TensorProto.EXTERNAL]


def _entries(tensor: TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


def _piece(tensor: TensorProto, path: Path) -> tuple[Path, int, int]:
    """The file, offset and length."""
    entries = _entries(tensor)
    location, folder = entries.get("location", ""), path.parent.resolve()
    source = Path(os.path.realpath(folder / location))
    if not source.is_relative_to(folder):
        raise ModelError(
            f"{path}: it names weights in {location!r}, which is or links to a place outside its folder. "
            "Export it again, with the weights beside it."
        )
    size, offset = source.stat().st_size, int(entries.get("offset", 0))
    length = int(entries.get("length", size - offset))
    if not (source.is_file() and 0 <= offset <= offset + length <= size):
        raise ModelError(
            f"{path}: its weights file {location!r} is cut short or another model's. Copy it again."
        )
    return source, offset, length
