"""What the bytes of an engine file say before TensorRT has seen them."""

from pathlib import Path
from typing import Any

import msgspec

from edge_yolo.core.errors import ModelError
from edge_yolo.core.spec import JSON_ERRORS

# TensorRT stores the network's name in the plan, so one of ours is known even without its manifest.
NETWORK_NAME = "edge-yolo prepared network"

_PRODUCTS = {b"ftrt": "TensorRT", b"vtrt": "TensorRT-RTX", b"ptrt": "TensorRT"}
_VERSION = slice(24, 28)


def split_metadata(content: bytes, path: Path) -> tuple[bytes, dict[str, str]]:
    """The plain plan, and the metadata that Ultralytics puts before it, as it would stand in an ONNX file."""
    if content[:4] in _PRODUCTS:
        return content, {}
    end = 4 + int.from_bytes(content[:4], "little")
    if content[end : end + 4] not in _PRODUCTS:
        raise ModelError(
            f"{path}: this is not a TensorRT engine{'' if content else ': it is empty'}. "
            "Make one with: edge-yolo build MODEL.onnx"
        )
    try:
        metadata = msgspec.json.decode(content[4:end], type=dict[str, Any])
    except JSON_ERRORS as error:
        raise ModelError(
            f"{path}: the metadata before the engine is damaged ({error}). Copy it again."
        ) from None
    if isinstance(names := metadata.get("names"), dict) and all(key.isdecimal() for key in names):
        metadata["names"] = {int(key): name for key, name in names.items()}  # JSON made the ids text
    return content[end:], {key: str(value) for key, value in metadata.items()}


def built_by(plan: bytes) -> str:
    """The version in a plan's header. Its place is undocumented, so this only explains a refusal."""
    if plan[:4] == b"ptrt":
        return "TensorRT 8.5 or earlier"
    return f"{_PRODUCTS.get(plan[:4], 'TensorRT')} {'.'.join(map(str, plan[_VERSION]))}"
