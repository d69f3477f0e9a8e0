"""The one rule for how long recordings stay, and for the room that they leave on a disk.

Each series of files has a journal, which lists them in the order of their recording. Only listed files are
ever deleted, oldest first, and only those that are whole count against a limit.
"""

import os
import shutil
import stat
import time
from collections.abc import Callable, Container, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import IO, NamedTuple

import msgspec

from edge_yolo.core.errors import InputError
from edge_yolo.core.files import file_identity, is_displaced, lock_unless_held, unwritable, write_whole

VERSION = 1

_RESERVE_SHARE, _MAX_RESERVE_BYTES = 0.05, 500_000_000
_RESUME = 1.5  # times the reserve, so that a disk on the edge does not fill with scraps
_STUB_BYTES = 4_000_000  # a larger file that does not play may be worth repairing, so it waits its turn
_OFF_SHARE = 0.1
_RECOUNT_S, _NOTE_TIME_S = 60.0, 600.0


class Limits(NamedTuple):
    files: int | None = None  # whole ones: a file that is cut short counts as its share of one
    days: float | None = None
    size_bytes: float | None = None


class _Entry(msgspec.Struct, tag="file"):
    name: str  # from the folder
    at_s: float  # by the series' own clock
    size_bytes: int | None = None  # None until it is finished
    share: float = 0.0


class _Header(msgspec.Struct, tag="journal"):
    version: int


class Clocks(msgspec.Struct, tag="time"):
    boot: str
    uptime_s: float
    wall_s: float
    own_s: float = 0.0  # the series' own clock, which setting the date does not move


def read_clocks() -> Clocks:
    return Clocks(_boot_id(), time.clock_gettime(time.CLOCK_BOOTTIME), time.time())


def clocks_after(last: Clocks | None, days: float | None) -> Clocks:
    """Uptime is sure. Time switched off is known only by the date, so at most a part of `days` counts."""
    now = read_clocks()
    if last and last.boot == now.boot:
        now.own_s = last.own_s + max(now.uptime_s - last.uptime_s, 0)
    elif last:
        off_s = max(now.wall_s - last.wall_s - now.uptime_s, 0)
        now.own_s = last.own_s + now.uptime_s + min(off_s, (days or 0) * 86400 * _OFF_SHARE)
    return now


@cache
def _boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


class Retention:
    """For one thread at a time. It touches no file until it is used. Every failure is an InputError."""

    def __init__(
        self,
        folder: Path,
        series: str,
        limits: Limits,
        *,
        spared: Container[object] = (),
        share_of: Callable[[Path], float] = lambda path: 1.0,
        unlisted: Callable[[Container[str]], Iterable[Path]] = lambda listed: (),
        on_delete: Callable[[Path], object] = lambda path: None,
    ) -> None:
        """`spared` holds the `file_identity` of each input.

        `share_of` says how much of a whole file plays, for one that was never finished. `unlisted` gives,
        oldest first, the series' files that are not among those names, such as an earlier release's.
        """
        self._folder, self._limits, self._spared = folder, limits, spared
        self._share_of, self._unlisted, self._on_delete = share_of, unlisted, on_delete
        self._path = folder / f".{series}.recordings"
        self._journal: IO[bytes] | None = None
        self._entries: dict[str, _Entry] = {}
        self._clocks: Clocks | None = None
        self._lines, self._behind = 0, False  # of the journal, and whether it lacks any
        self._files = self._bytes = 0.0
        self._counted_s = self._noted_s = -float("inf")
        self._short_of_room = False

    def require_room(self) -> None:
        """Cheap enough for every frame. The reserve is for logs, databases and the ends of open videos."""
        try:
            disk = shutil.disk_usage(self._folder)
        except OSError:
            return  # the write will say why
        reserve = min(disk.total * _RESERVE_SHARE, _MAX_RESERVE_BYTES)
        self._short_of_room = disk.free < reserve * (_RESUME if self._short_of_room else 1)
        if self._short_of_room:
            raise InputError(
                f"{self._folder}: the disk is nearly full, so nothing is recorded until "
                f"{reserve * _RESUME / 1e6:.3g} MB are free. Make room, or keep fewer recordings."
            )

    def begin(self, path: Path) -> None:
        """Call before a new file in or below the folder is made, so that a kill leaves none unlisted."""
        self.require_room()
        self._open()
        entry = _Entry(str(path.relative_to(self._folder)), self._now_s())
        self._forget(entry.name)
        self._note(entry)
        self._entries[entry.name] = entry

    def finish(self, path: Path, share: float | None = None) -> None:
        """Call after each `begin`, however the writing ended. With no `share`, `share_of` is asked."""
        if (entry := self._entries.get(str(path.relative_to(self._folder)))) and self._settle(entry, share):
            entry.at_s = self._now_s()
            with suppress(InputError):  # it is listed already, and the next start would measure it
                self._note(entry)

    def tidy(self) -> None:
        """Delete what is past the limits. It needs no room. A file that will not go holds up no other."""
        self._open()
        now_s = self._now_s()
        if self._past_limits(now_s) and (self._limits.files or now_s - self._counted_s > _RECOUNT_S):
            self._recount()  # what someone has taken away must not push out what is left
        failure = None
        for entry in self._past_limits(now_s):
            path = self._folder / entry.name
            try:
                if file_identity(path) in self._spared:
                    continue
                if self._size_of(entry) == entry.size_bytes:
                    path.unlink()
                self._forget(entry.name)
                self._on_delete(path)
            except OSError as error:
                failure = InputError(f"{path}: it is past its time, but cannot be deleted: {error.strerror}.")
        if self._limits.days and now_s - self._noted_s > _NOTE_TIME_S:
            with suppress(InputError):
                self._note()
        if failure:
            raise failure

    def close(self) -> None:
        journal, self._journal = self._journal, None
        if journal:
            journal.close()

    def _past_limits(self, now_s: float) -> list[_Entry]:
        limits, files, size_bytes = self._limits, self._files, self._bytes
        past = []
        for entry in self._entries.values():
            if entry.size_bytes is None:
                continue
            files -= entry.share
            if not (
                (limits.files and files >= limits.files - 1e-6)
                or (limits.days and now_s - entry.at_s > limits.days * 86400)
                or (limits.size_bytes and size_bytes > max(limits.size_bytes, entry.size_bytes))
            ):
                break
            size_bytes -= entry.size_bytes
            past.append(entry)
        return past

    def _now_s(self) -> float:
        self._clocks = clocks_after(self._clocks, self._limits.days)
        return self._clocks.own_s

    def _size_of(self, entry: _Entry) -> int | None:
        try:
            status = (self._folder / entry.name).lstat()
        except (FileNotFoundError, NotADirectoryError):
            return None
        return status.st_size if stat.S_ISREG(status.st_mode) else None

    def _settle(self, entry: _Entry, share: float | None = None) -> bool:
        """Measure a file whose writing has ended. False if there is nothing of it to keep."""
        path = self._folder / entry.name
        with suppress(OSError):  # what cannot be read now stays unfinished, and is measured at the next start
            size_bytes = self._size_of(entry)
            share = (self._share_of(path) if share is None else share) if size_bytes else 0
            if size_bytes and (share or size_bytes > _STUB_BYTES):
                entry.size_bytes, entry.share = size_bytes, share
                self._files, self._bytes = self._files + share, self._bytes + size_bytes
                return True
            if size_bytes is not None and file_identity(path) not in self._spared:
                path.unlink()
            self._forget(entry.name)
        return False

    def _forget(self, name: str) -> None:
        if entry := self._entries.pop(name, None):
            self._files, self._bytes = self._files - entry.share, self._bytes - (entry.size_bytes or 0)

    def _recount(self) -> None:
        """A file that someone has changed is theirs from then on."""
        for entry in list(self._entries.values()):
            with suppress(OSError):
                if entry.size_bytes is not None and self._size_of(entry) != entry.size_bytes:
                    self._forget(entry.name)
        self._files = sum(entry.share for entry in self._entries.values())
        self._bytes = sum(entry.size_bytes or 0 for entry in self._entries.values())
        self._counted_s = self._now_s()

    def _open(self) -> None:
        if self._journal:
            return
        try:
            self._lock()
            self._read()
            earlier = [str(path.relative_to(self._folder)) for path in self._unlisted(self._entries)]
        except (OSError, InputError) as error:
            self.close()
            raise unwritable(self._path, error) if isinstance(error, OSError) else error from None
        now_s = self._now_s()
        self._entries = {name: _Entry(name, now_s) for name in earlier} | self._entries
        for entry in [entry for entry in self._entries.values() if entry.size_bytes is None]:
            self._settle(entry)
        self._recount()
        self._behind = True

    def _lock(self) -> None:
        self.close()
        self._folder.mkdir(parents=True, exist_ok=True)
        self._journal = self._path.open("ab", buffering=0)
        if not lock_unless_held(self._journal):
            self.close()
            raise InputError(
                f"{self._folder}: another program is recording here under this name. Use another folder."
            )

    def _read(self) -> None:
        self._entries = {}
        decoder = msgspec.json.Decoder(_Header | _Entry | Clocks)
        for line in self._path.read_bytes().splitlines():
            with suppress(msgspec.DecodeError, UnicodeDecodeError):  # as a power cut leaves it
                record = decoder.decode(line)
                if isinstance(record, Clocks):
                    self._clocks = record
                elif isinstance(record, _Header):
                    if record.version != VERSION:
                        raise InputError(f"{self._path}: a newer edge-yolo wrote it. Upgrade edge-yolo.")
                elif "\0" not in record.name and not {"/", ".."} & set(Path(record.name).parts):
                    if record.size_bytes is None:  # a name that is used again goes to the end
                        self._entries.pop(record.name, None)
                    self._entries[record.name] = record

    def _note(self, *entries: _Entry) -> None:
        """Append them with the time. The journal is made anew if it lacks lines, or is mostly outdated."""
        self._noted_s = self._now_s()
        records: list[object] = [*entries, self._clocks]
        encode = msgspec.json.Encoder().encode_lines
        assert self._journal
        try:
            displaced = is_displaced(self._journal, self._path)
            if self._behind or displaced or self._lines > 8 * len(self._entries) + 100:
                records = [_Header(VERSION), *self._entries.values(), *records]
                write_whole(self._path, encode(records))
                self._lock()
                self._lines = 0
            else:
                self._behind = True
                if self._journal.write(content := encode(records)) != len(content):
                    raise InputError(f"{self._path}: cannot be written: the disk is full.")
                os.fsync(self._journal.fileno())
        except OSError as error:
            raise unwritable(self._path, error) from None
        self._lines, self._behind = self._lines + len(records), False
