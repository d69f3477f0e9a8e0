"""The disk cache, with one rule for every kind of entry.

An entry is one file, named for its inputs and for the code that makes it. It ends in a checksum, so a damaged
one is made again. Each kind is bounded, and loses its least recently used entries first. A cache that is
damaged, read-only or full costs only time.
"""

import os
import re
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TypeVar

import msgspec

from edge_yolo.core.errors import InputError, SetupError
from edge_yolo.core.files import cache_folder, sha256, write_whole
from edge_yolo.core.log import log

_Result = TypeVar("_Result")

# Of each kind, so that entries which take a second to make never push out those which take minutes.
MOST_FILES = 32
MOST_BYTES = 2**30

_PACKAGE = Path(__file__).parents[1]
_MAKERS = ("core", "ops", "models", "building", "backends/cpu", "backends/gpu/engine")
_ENTRY_NAME = re.compile(r"[0-9a-f]{32,}(\.\w+)*")  # EDGE_YOLO_CACHE may name a folder that holds other files
_CHECKSUM_BYTES = 4


class Entry:
    def __init__(self, kind: str, inputs: Iterable[bytes], maker: str | None = None) -> None:
        """`maker` is the version of what makes the entry, where that is not this package's Python."""
        key = "".join([maker or code_digest(), *map(sha256, inputs)])
        self.path = cache_folder(kind) / sha256(key.encode())

    def read(self) -> memoryview | None:
        """None if it is missing or damaged."""
        with suppress(OSError):
            os.utime(self.path)
        return read_verified(self.path)

    def discard(self) -> None:
        with suppress(OSError):
            self.path.unlink()

    def write(self, content: bytes) -> bool:
        """Whether it could be kept."""
        try:
            write_with_checksum(self.path, content)
        except InputError as error:
            log.debug("not cached: %s", error)
            return False
        with suppress(OSError):  # another process is evicting too
            self._evict_others()
        return True

    def _evict_others(self) -> None:
        files = [file for file in self.path.parent.iterdir() if _ENTRY_NAME.fullmatch(file.name)]
        # This entry comes first whatever the clock says, and stays whatever its size.
        files.sort(key=lambda file: (file == self.path, file.stat().st_mtime), reverse=True)
        total = 0
        for count, file in enumerate(files, 1):
            total += file.stat().st_size
            if file != self.path and (count > MOST_FILES or total > MOST_BYTES):
                file.unlink()


def cached(
    kind: str, inputs: Iterable[bytes], result_type: type[_Result], make: Callable[[], tuple[_Result, bool]]
) -> _Result:
    """`make` gives the result, and whether it follows from `inputs` alone and so may be kept."""
    entry = Entry(kind, inputs)
    if content := entry.read():
        return msgspec.msgpack.decode(content, type=result_type)
    result, keep = make()
    if keep:
        entry.write(msgspec.msgpack.encode(result))
    return result


def write_with_checksum(path: Path, content: bytes) -> None:
    """The checksum goes last, where the loader of a shared library ignores it."""
    write_whole(path, content + _checksum(content))


def read_verified(path: Path) -> memoryview | None:
    try:
        stored = memoryview(path.read_bytes())
    except OSError:
        return None
    content = stored[:-_CHECKSUM_BYTES]
    if stored[-_CHECKSUM_BYTES:] == _checksum(content):
        return content
    log.warning("%s is damaged, so it is made again", path)
    return None


def _checksum(content: bytes | memoryview) -> bytes:
    """A CRC is quick enough for every start. It starts from 1, or a file of four zeros would pass."""
    return zlib.crc32(content, 1).to_bytes(_CHECKSUM_BYTES, "little")


@cache
def code_digest() -> str:
    """Installs from git share a version number, so entries are keyed on the code itself."""
    sources = []
    for folder in _MAKERS:
        files = sorted((_PACKAGE / folder).rglob("*.py"))
        if not files:
            raise SetupError(f"{_PACKAGE / folder} holds no Python source. Install edge-yolo again.")
        sources += [file.read_bytes() for file in files]
    return sha256(b"".join(sources))
