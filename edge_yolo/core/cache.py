"""Results of graph passes, kept on disk so that a warm start neither repeats them nor imports onnx."""

import contextlib
import os
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import TypeVar

import msgspec

from edge_yolo.core.errors import InputError
from edge_yolo.core.files import cache_folder, sha256, write_whole

_Result = TypeVar("_Result")
_ENTRIES_KEPT = 16  # of each kind; a board's disk is small
_MAKERS = ("core", "ops", "models", "building", "backends/cpu")


def remembered(
    kind: str, inputs: Iterable[bytes], result_type: type[_Result], make: Callable[[], tuple[_Result, bool]]
) -> _Result:
    """`make` gives the result, and whether it follows from `inputs` alone and so may be kept."""
    entry = cache_folder(kind) / sha256("".join([_code_digest(), *map(sha256, inputs)]).encode())
    # A cache that is damaged, read-only or full costs only time.
    with contextlib.suppress(OSError):
        os.utime(entry)
    with contextlib.suppress(OSError, msgspec.DecodeError):
        return msgspec.msgpack.decode(entry.read_bytes(), type=result_type)
    result, keep = make()
    if keep:
        with contextlib.suppress(OSError, InputError):
            write_whole(entry, msgspec.msgpack.encode(result))
            for stale in sorted(entry.parent.iterdir(), key=os.path.getmtime)[:-_ENTRIES_KEPT]:
                stale.unlink()
    return result


@cache
def _code_digest() -> str:
    """Installs from git share a version number, so entries are keyed on the code that makes them."""
    package = Path(__file__).parents[1]
    files = (file for layer in _MAKERS for file in sorted((package / layer).rglob("*.py")))
    return sha256(b"".join(file.read_bytes() for file in files))
