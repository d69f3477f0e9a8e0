"""An engine and its manifest on disk, as a pair that no crash or rival build can split.

Two files cannot be renamed at once. So the new manifest first lands with a record of the engine that it
replaces, then the plan lands, then that record goes. At every instant the manifest describes the plan.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import filelock
from msgspec.structs import replace

from edge_yolo.backends.gpu.engine.manifest import Manifest, Replaced
from edge_yolo.core.errors import InputError, ModelError
from edge_yolo.core.files import read_bytes, replacing, require_writable, sha256, write_whole
from edge_yolo.core.log import log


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
