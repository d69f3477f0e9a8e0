"""The one rule for what an output may replace, and writing outputs under it.

An output may replace an empty file, or one of its own kind that edge-yolo wrote and nobody has changed
since. `force` allows any other, but never an input, or a file that is being written.
"""

import csv
import errno
import io
import os
import stat
import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import IO, Literal

from edge_yolo.core.errors import InputError
from edge_yolo.core.files import (
    PathLike,
    file_identity,
    is_displaced,
    lock_unless_held,
    unwritable,
    write_whole,
)

STDOUT = "-"

OutputKind = Literal["lines", "log", "report", "picture", "model", "labels", "table"]  # a log is appended to

_ATTRIBUTE = "user.edge-yolo"
_LEDGER = ".edge-yolo-outputs"  # holds a folder's marks where files have no attributes, as on a memory card
_FORMULA_STARTS = tuple("=+-@")
_LOG_START = b'{"source": '


def check_outputs(
    outputs: Iterable[tuple[PathLike | None, OutputKind]], inputs: Iterable[PathLike | None], force: bool
) -> None:
    """Call this before the work starts. Links and other spellings of one file count as that file."""
    named = [(Path(path), kind) for path, kind in outputs if path is not None and path != STDOUT]
    files: dict[object, tuple[Path, OutputKind]] = {}
    for path, kind in named:
        if path.is_dir():
            raise InputError(f"{path}: this is a folder. Name a file for the output.")
        if path.is_file() or not path.exists():  # many may share /dev/null
            identity = file_identity(path) or path.resolve()
            if identity in files:
                raise InputError(
                    f"Two outputs would be one file ({files[identity][0]}, {path}). Name them apart."
                )
            files[identity] = path, kind
    existing = {identity: entry for identity, entry in files.items() if not isinstance(identity, Path)}
    for source in inputs if existing else ():
        if source is not None and (in_use := existing.get(file_identity(source))):
            raise InputError(f"{in_use[0]}: this is one of the inputs. Choose another name for the output.")
    for path, kind in existing.values():
        _require_replaceable(path, kind, force)


def _require_replaceable(path: Path, kind: OutputKind, force: bool) -> None:
    start = b""
    with suppress(OSError), path.open("rb", buffering=0) as file:
        _lock(file, path, kind)
        start = file.read(len(_LOG_START))
    if force or not path.stat().st_size:
        return
    if kind == "log" and not (start and _LOG_START.startswith(start.rstrip(b"\0\n"))):
        raise InputError(
            f"{path}: it holds something other than edge-yolo's JSON lines. "
            "Choose another name, or pass --force to append to it."
        )
    if kind != "log" and _mark_on(path) not in (kind, _mark(path, kind)):
        raise InputError(
            f"{path}: it exists, and is not an earlier output of this kind as edge-yolo left it. "
            "Choose another name, or pass --force to replace it."
        )


def _lock(file: IO[bytes], path: Path, kind: OutputKind) -> None:
    if not lock_unless_held(file, shared=kind == "log"):
        raise InputError(f"{path}: another program is writing it. Wait, or choose another name.")


def mark_as_ours(path: Path, kind: OutputKind, finished: bool = True) -> None:
    """A file that is not `finished` stays ours as it grows. A mark that is lost costs only a --force."""
    with suppress(OSError):
        mark = _mark(path, kind) if finished else kind
        try:
            os.setxattr(path, _ATTRIBUTE, mark.encode())
        except OSError as error:
            if error.errno == errno.ENOTSUP:
                with (path := path.resolve()).with_name(_LEDGER).open("ab") as ledger:
                    ledger.write(b"%b/%b\0" % (os.fsencode(path.name), mark.encode()))


def _mark(path: Path, kind: OutputKind) -> str:
    status = path.stat()
    return f"{kind} {status.st_size} {status.st_mtime_ns}"


def _mark_on(path: Path) -> str | None:
    with suppress(OSError):
        return os.getxattr(path, _ATTRIBUTE).decode(errors="replace")
    with suppress(OSError):
        ledger = (path := path.resolve()).with_name(_LEDGER)
        return _read_ledger(ledger, ledger.stat().st_size).get(path.name)
    return None


@lru_cache(1)
def _read_ledger(ledger: Path, size: int) -> dict[str, str]:
    return dict(entry.partition("/")[::2] for entry in os.fsdecode(ledger.read_bytes()).split("\0"))


def write_output(path: Path, content: str | bytes, kind: OutputKind) -> None:
    """Whole or not at all. A device or a pipe, such as /dev/null, is written to and not replaced."""
    data = f"{content}\n".encode(errors="backslashreplace") if isinstance(content, str) else content
    if path.exists() and not path.is_file():
        try:
            path.write_bytes(data)
        except OSError as error:
            raise unwritable(path, error) from None
    else:
        write_whole(path.resolve(), data)
        mark_as_ours(path, kind)


class GrowingOutput:
    """A file that is written piece by piece, and locked meanwhile. Unless it is a log, it begins empty."""

    def __init__(self, path: Path, kind: OutputKind) -> None:
        self._path, self._kind = path, kind
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self.file = path.open("ab", buffering=0)
            self._regular = stat.S_ISREG(os.fstat(self.file.fileno()).st_mode)
            if self._regular:
                self._begin()
        except OSError as error:
            raise unwritable(path, error) from None

    def _begin(self) -> None:
        try:
            _lock(self.file, self._path, self._kind)
        except InputError:
            self.file.close()
            raise
        if self._kind != "log":
            self.file.truncate(0)
        elif size := self.file.tell():
            with self._path.open("rb") as written:
                if os.pread(written.fileno(), 1, size - 1) != b"\n":
                    self.file.write(b"\n")  # a power cut left half a line, which must not spoil the next
        mark_as_ours(self._path, self._kind, finished=False)

    @property
    def displaced(self) -> bool:
        return self._regular and is_displaced(self.file, self._path)

    def close(self) -> None:
        if not self.file.closed and self._regular and not self.displaced:
            mark_as_ours(self._path, self._kind)
        self.file.close()


class LineOutput:
    """Lines to a file or STDOUT, unbuffered: a reader sees each at once, and a failure is told at once."""

    def __init__(self, destination: str, kind: OutputKind = "lines") -> None:
        self._destination, self._kind = destination, kind
        self._output: GrowingOutput | None = None  # opened late, so a run that gives nothing replaces nothing

    def write(self, line: str) -> None:
        content, done = f"{line}\n".encode(errors="backslashreplace"), 0
        try:
            file = self._file()
            while done < len(content):
                done += file.write(content[done:]) or 0
        except OSError as error:
            if done:
                with suppress(OSError):  # a pipe cannot take back half a line
                    file.truncate(file.tell() - done)
            raise unwritable("stdout" if self._destination == STDOUT else self._destination, error) from None

    def close(self) -> None:
        output, self._output = self._output, None
        if output:
            output.close()

    def _file(self) -> IO[bytes]:
        if self._destination == STDOUT:
            sys.stdout.flush()
            return getattr(sys.stdout.buffer, "raw", sys.stdout.buffer)
        if self._output and self._kind == "log" and self._output.displaced:
            self.close()
        self._output = self._output or GrowingOutput(Path(self._destination), self._kind)
        return self._output.file


def csv_line(values: Iterable[object]) -> str:
    """With no line end. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    line = io.StringIO()
    csv.writer(line).writerow(
        f"'{value}" if isinstance(value, str) and value.lstrip().startswith(_FORMULA_STARTS) else value
        for value in values
    )
    return line.getvalue().removesuffix("\r\n")
