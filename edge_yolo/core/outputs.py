"""Outputs: the guard on what they may replace, and writing them in whole lines."""

import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import IO

from edge_yolo.core.errors import InputError
from edge_yolo.core.files import PathLike, file_identity, unwritable

STDOUT = "-"


def refuse_overwriting(outputs: Iterable[PathLike | None], inputs: Iterable[PathLike | None]) -> None:
    """Call this before the work starts. Links and other spellings of one file count as that file."""
    named = [Path(output) for output in outputs if output is not None and output != STDOUT]
    for path in named:
        if path.is_dir():
            raise InputError(f"{path}: this is a folder. Name a file for the output.")
    files = [path for path in named if path.is_file() or not path.exists()]  # many may share /dev/null
    if len({file_identity(path) or path.resolve() for path in files}) < len(files):
        raise InputError(f"Two outputs would be one file ({', '.join(map(str, named))}). Name them apart.")
    existing = {file_identity(path): path for path in files if path.exists()}
    for source in inputs if existing else ():
        if source is not None and (path_in_use := existing.get(file_identity(source))):
            raise InputError(f"{path_in_use}: this is one of the inputs. Choose another name for the output.")


def refuse_media_name(flag: str, output: PathLike | None, instead: str) -> None:
    """As in `--json *.jpg`, where the shell makes the first photo the output."""
    import mimetypes

    if output and (mimetypes.guess_type(output)[0] or "").startswith(("image/", "video/")):
        raise InputError(f"{flag} {output}: that names a picture or a video. Write {flag} {instead}.")


class LineOutput:
    """Lines to a file or STDOUT, unbuffered: a reader sees each at once, and a failure is told at once."""

    def __init__(self, destination: str, append: bool = False) -> None:
        self._destination, self._append = destination, append
        self._file: IO[bytes] | None = None  # opened late, so a run that gives nothing replaces nothing

    def write(self, line: str) -> None:
        content, done = f"{line}\n".encode(errors="backslashreplace"), 0
        try:
            self._file = self._file or self._open()
            while done < len(content):
                done += self._file.write(content[done:]) or 0
        except OSError as error:
            if self._file and done:
                with suppress(OSError):  # a pipe cannot take back half a line
                    self._file.truncate(self._file.tell() - done)
            name = "stdout" if self._destination == STDOUT else self._destination
            raise unwritable(name, error) from None

    def close(self) -> None:
        if self._file and self._destination != STDOUT:
            self._file.close()

    def _open(self) -> IO[bytes]:
        if self._destination == STDOUT:
            sys.stdout.flush()
            return getattr(sys.stdout.buffer, "raw", sys.stdout.buffer)
        Path(self._destination).parent.mkdir(parents=True, exist_ok=True)
        file = Path(self._destination).open("a+b" if self._append else "wb", buffering=0)  # noqa: SIM115
        if file.seekable() and file.tell() and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n":
            file.write(b"\n")  # a power cut left half a line, which must not spoil the next
        return file
