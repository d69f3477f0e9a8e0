"""Reading users' files with clear errors, and writing ours whole or not at all."""

import fcntl
import itertools
import os
import stat
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import IO

from edge_yolo.core.errors import InputError
from edge_yolo.core.limits import MAX_FILE_BYTES, MAX_TEXT_BYTES

PathLike = str | os.PathLike[str]


def read_bytes(path: PathLike, limit: int = MAX_FILE_BYTES) -> bytes:
    """A file past the limit is refused unread. A pipe, which has no size, is read no further than that."""
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123 - making a Path costs more than a small read
            status = os.fstat(file.fileno())
            if stat.S_ISCHR(status.st_mode):
                raise InputError(f"{path}: this is a device. Name a file.")
            if status.st_size <= limit:
                content = file.read(status.st_size)
                if stat.S_ISREG(status.st_mode) and len(content) == status.st_size:
                    return content
                rest = bytearray(content)
                while len(rest) <= limit and (piece := file.read(2**16)):
                    rest += piece
                if len(rest) <= limit:
                    return bytes(rest)
    except OSError as error:
        raise unreadable(path, error) from None
    raise InputError(f"{path}: it is past the limit of {limit:,} bytes for such a file. Is it the right one?")


def unreadable(path: PathLike, error: OSError) -> InputError:
    return InputError(f"{path}: cannot be read: {error.strerror}. Check the path.")


def read_text(path: PathLike, limit: int = MAX_TEXT_BYTES) -> str:
    """UTF-8 text, without its byte-order mark."""
    try:
        return read_bytes(path, limit).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path beside `path`, which takes its place only if the block succeeds."""
    scratch = path.with_name(f".{os.urandom(6).hex()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _clear_leftovers(path.parent.absolute())
        with _locking(path.parent, fcntl.LOCK_SH):
            try:
                yield scratch
                with scratch.open("rb") as written:
                    os.fsync(written.fileno())  # boards lose power, which leaves a renamed file empty
                scratch.replace(path)
            finally:
                scratch.unlink(missing_ok=True)
    except OSError as error:
        raise unwritable(path, error) from None


@lru_cache(64)
def _clear_leftovers(folder: Path) -> None:
    """Whoever has a scratch file shares the folder's lock. With no such writer, all were left by a kill."""
    with suppress(OSError):
        if found := list(folder.glob(f".{'[0-9a-f]' * 12}.partial")):
            with _locking(folder, fcntl.LOCK_EX) as alone:
                for path in found if alone else ():
                    path.unlink()


@contextmanager
def _locking(folder: Path, mode: int) -> Iterator[bool]:
    with ExitStack() as stack:
        held = False
        with suppress(OSError):
            stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
            held = True
        yield held


def lock_unless_held(file: IO[bytes], shared: bool = False) -> bool:
    """False if another has the lock. The system frees it when its holder ends, however that happens."""
    try:
        fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        pass  # some network drives have no locks
    return True


def unwritable(path: PathLike, error: Exception) -> InputError:
    """For an OSError, or one of PyAV's errors, which are like it."""
    return InputError(f"{path}: cannot be written: {getattr(error, 'strerror', None) or error}.")


def write_whole(path: Path, content: bytes) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(content)


def require_writable(folder: Path) -> None:
    """The folder is made if it is missing."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"{folder}: cannot be written: {error.strerror}. Choose another folder.") from None


def file_identity(path: PathLike) -> tuple[int, int] | None:
    """Equal for every link to, and spelling of, one file. None if there is no such file."""
    try:
        status = Path(path).stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino


def is_displaced(file: IO[bytes], path: Path) -> bool:
    """Whether an open file has been deleted or renamed, as by logrotate."""
    status = os.fstat(file.fileno())
    return file_identity(path) != (status.st_dev, status.st_ino)


def free_name(name: str, suffix: str, is_taken: Callable[[str], object]) -> str:
    """`name`, or else with a suffix such as "-{}" that holds the lowest free number from 2."""
    numbered = (name + suffix.format(number) for number in itertools.count(2))
    return next(itertools.filterfalse(is_taken, itertools.chain([name], numbered)))


def sha256(content: bytes) -> str:
    import hashlib  # as with platformdirs below, --help must not wait for it

    return hashlib.sha256(content).hexdigest()


def cache_folder(kind: str) -> Path:
    """Where rebuildable files of one kind live. EDGE_YOLO_CACHE moves them all."""
    import platformdirs

    return Path(os.environ.get("EDGE_YOLO_CACHE") or platformdirs.user_cache_dir("edge-yolo")) / kind
