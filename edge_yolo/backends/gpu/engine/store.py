"""An engine and its manifest on disk, as a pair that no crash or rival build can split.

Two files cannot be renamed at once. So the new manifest first lands with a record of the engine that it
replaces, then the plan lands, then that record goes. At every instant the manifest describes the plan.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import msgspec
from msgspec.structs import replace

from edge_yolo.backends.gpu.engine.manifest import Manifest, Replaced
from edge_yolo.core.errors import InputError, ModelError
from edge_yolo.core.files import read_bytes, replacing, require_writable, sha256, write_whole
from edge_yolo.core.log import log
from edge_yolo.core.spec import JSON_ERRORS

# TensorRT stores the network's name in the plan, so one of ours is known even without its manifest.
NETWORK_NAME = "edge-yolo prepared network"

_PRODUCTS = {b"ftrt": "TensorRT", b"vtrt": "TensorRT-RTX", b"ptrt": "TensorRT"}
_VERSION = slice(24, 28)


class Stored(NamedTuple):
    content: bytes
    manifest: Manifest | None  # None: another tool's engine


def manifest_path(engine: Path) -> Path:
    return engine.with_name(engine.name + ".json")


@contextmanager
def locked(lock_path: Path, waiting: str) -> Iterator[None]:
    """Keep other threads and processes out. The system frees the lock if its holder is killed."""
    lock = filelock.FileLock(lock_path)
    require_writable(lock_path.parent)
    with ExitStack() as stack:
        try:
            try:
                stack.enter_context(lock.acquire(blocking=False))
            except filelock.Timeout:
                log.info("%s", waiting)
                stack.enter_context(lock.acquire())
        except OSError as error:
            raise InputError(f"{lock_path}: cannot be locked: {error.strerror or error}.") from None
        yield


def save_engine(path: Path, plan: bytes, manifest: Manifest) -> None:
    with locked(path.with_name(f".{path.name}.lock"), f"waiting for another build to write {path}"):
        earlier = usable_engine(path)
        replaced = Replaced(sha256(earlier.content), earlier.manifest) if earlier else None
        interim = replace(manifest, replaces=replaced)
        # Everything is written before anything is renamed, so a full disk changes nothing.
        with replacing(manifest_path(path)) as final:
            final.write_bytes(manifest.to_json())
            with replacing(path) as scratch:
                scratch.write_bytes(plan)
                write_whole(manifest_path(path), interim.to_json())


def read_engine(path: Path) -> Stored:
    """It takes no lock, since deployed engines are often read-only."""
    digest = None
    while True:
        content = read_bytes(path)
        if not manifest_path(path).exists():
            return Stored(content, None)
        manifest = Manifest.read(manifest_path(path))
        earlier_digest, digest = digest, sha256(content)
        if digest == manifest.plan_sha256:
            return Stored(content, replace(manifest, replaces=None))
        if manifest.replaces and digest == manifest.replaces.plan_sha256:
            return Stored(content, manifest.replaces.manifest)
        if digest == earlier_digest:  # otherwise a build may have finished between the two reads
            raise ModelError(
                f"{path}: this is not the engine that {manifest_path(path).name} describes: it was cut "
                "short, changed or replaced. Copy both files again or rebuild; if another tool made the "
                "engine, delete the manifest."
            )


def usable_engine(path: Path) -> Stored | None:
    try:
        return read_engine(path)
    except InputError:
        return None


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
