"""Writing a store. Events wait in memory until `save` commits them, in one transaction with their totals."""

import itertools
import json
import sqlite3
import threading
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, closing, suppress
from datetime import datetime, timedelta
from datetime import time as TimeOfDay
from pathlib import Path
from typing import Any

import msgspec
from filelock import FileLock, Timeout

from edge_yolo.core.errors import InputError
from edge_yolo.core.files import file_identity, require_writable, unwritable
from edge_yolo.service.events.database import FILE_NAME, Record, connect, explained, place_of
from edge_yolo.service.retention import Clocks, Limits, clocks_after
from edge_yolo.streaming.counting import line_totals

Crossing = tuple[str, str, str, str]  # camera, line, label and direction
_ON_TIME_S = 60.0


def last_reset(at: TimeOfDay, now: float) -> float:
    """The last Unix time, up to `now`, at which the local clock showed `at`."""
    today = datetime.combine(datetime.fromtimestamp(now), at)
    return (today if today.timestamp() <= now else today - timedelta(days=1)).timestamp()


class Totals:
    """Line totals that run from a daily reset."""

    def __init__(self, counts: Mapping[Crossing, int], since: float, reset: TimeOfDay | None) -> None:
        self.counts, self.since = Counter(counts), since
        self._reset, self._seen = reset, float("-inf")
        self._lines: dict[tuple[str, str], dict[str, Any]] = {}

    def add(self, crossing: Crossing) -> None:
        self.counts[crossing] += 1
        self._lines.pop(crossing[:2], None)

    def reset_if_due(self, now: float) -> bool:
        """A board that starts in 1970 keeps its totals, and a clock once set years ahead stops no reset."""
        if self._reset is None:
            return False
        seen, self._seen, due = self._seen, now, last_reset(self._reset, now)
        if due > self.since or (now - _ON_TIME_S < seen < due and due != self.since):
            self.counts, self.since, self._lines = Counter(), due, {}
            return True
        return False

    def of_line(self, camera: str, line: str) -> Mapping[str, Any]:
        """As in Result.lines."""
        if (camera, line) not in self._lines:
            crossings = {at[2:]: count for at, count in self.counts.items() if at[:2] == (camera, line)}
            self._lines[camera, line] = line_totals(crossings)
        return self._lines[camera, line]


MAX_UNSAVED = 100_000  # while the disk is full
_BATCH = 500
_NOTE_TIME_S = 600.0


class EventJournal:
    """One thread calls `record`, one `save` and `tidy`, and one the methods that serve MQTT."""

    def __init__(self, folder: Path, reset: TimeOfDay | None, limits: Limits) -> None:
        self.folder, self._limits = folder, limits
        self.forwarding = False  # whether new events are owed to an MQTT broker
        self.dropped = 0
        self._lock = threading.Lock()
        self._unsaved: dict[int, Record] = {}  # by number
        self._sent: list[int] = []  # since the last save
        self._totals_changed, self._failing = True, False
        self._open()
        with ExitStack() as on_failure, explained(folder, "read"):
            on_failure.callback(self.close)
            self._load(reset)
            on_failure.pop_all()

    @property
    def unsaved(self) -> int:
        return len(self._unsaved)

    def record(
        self, camera: str, events: Iterable[Record], lines: Iterable[str], now: float
    ) -> dict[str, Any]:
        """Never waits for the disk. Gives the totals of these lines, with these events counted."""
        with self._lock:
            self._totals_changed |= self._totals.reset_if_due(now)
            for event in events:
                if event["type"] == "cross":
                    self._totals.add((camera, event["line"], event["label"], event["direction"]))
                    self._totals_changed = True
                if len(self._unsaved) >= MAX_UNSAVED:
                    self.dropped += 1
                    continue
                number = next(self._numbers)
                self._unsaved[number] = event
                if self.forwarding:
                    self._unsent[number] = None
            return {line: self._totals.of_line(camera, line) for line in lines}

    def save(self) -> bool:
        """Whether there was anything to save. After an InputError, all of it still waits."""
        self._failing, was_failing = True, self._failing
        if file_identity(self.folder / FILE_NAME) != self._identity:  # SQLite would write on, to no file
            self.close()
            self._open()
            self._totals_changed = True
        self._failing = was_failing
        with self._lock:
            events = [(number, event, number in self._unsent) for number, event in self._unsaved.items()]
            sent, totals_changed, self._totals_changed = list(self._sent), self._totals_changed, False
            totals = (dict(self._totals.counts), self._totals.since) if totals_changed else None
        if not (events or sent or totals):
            return False
        try:
            with explained(self.folder, "written"):
                self._commit(events, sent, totals)
        except InputError:
            with self._lock:
                self._failing, self._totals_changed = True, self._totals_changed or totals_changed
            raise
        with self._lock:
            self._failing = False
            del self._sent[: len(sent)]
            for number, *_ in events:
                del self._unsaved[number]
        return True

    def tidy(self) -> None:
        """Delete a few of the oldest events, if they are past the limits. The totals stay as they are."""
        limits, now_s, run = self._limits, self._clock_s(), self._database.execute
        with explained(self.folder, "written"):
            (size_bytes,) = run(
                "SELECT (page_count - freelist_count) * page_size"
                " FROM pragma_page_count, pragma_freelist_count, pragma_page_size"
            ).fetchone()
            oldest_s = now_s - limits.days * 86400 if limits.days else float("-inf")
            too_large = limits.size_bytes and size_bytes > limits.size_bytes
            # An event that the broker is owed outlives its days.
            query = f"SELECT number, stored_s, unsent FROM events ORDER BY 1 LIMIT {_BATCH}"
            past = [
                number
                for number, stored_s, unsent in run(query)
                if too_large or (stored_s < oldest_s and not (unsent and self.forwarding))
            ]
            if past or (limits.days and now_s - self._noted_s > _NOTE_TIME_S):
                self._commit(deleted=past)
        with self._lock:
            for number in past:
                self.dropped += self.forwarding and number in self._unsent
                self._unsent.pop(number, None)

    def close(self) -> None:
        with suppress(sqlite3.Error):  # one plain file, which a user who may not write here can read
            self._database.execute("PRAGMA busy_timeout = 100")
            if file_identity(self.folder / FILE_NAME) == self._identity:
                self._database.execute("PRAGMA journal_mode = DELETE")
        self._database.close()
        self._writer_lock.release()

    @property
    def newest_unsent(self) -> int:
        with self._lock:
            return next(reversed(self._unsent), 0)

    def unsent(self, after: int) -> list[tuple[int, Record]]:
        """The next events that the broker is owed. They come from the disk, unless that is failing."""
        with self._lock:
            numbers = list(itertools.islice((number for number in self._unsent if number > after), _BATCH))
            saved = [number for number in numbers if number not in self._unsaved]
            if not saved:
                return [(number, self._unsaved[number]) for number in numbers if self._failing]
        query = f"SELECT number, record FROM events WHERE number IN ({', '.join(map(str, saved))}) ORDER BY 1"
        try:
            with closing(connect(self.folder)) as database:
                found = {number: json.loads(text) for number, text in database.execute(query)}
        except (sqlite3.Error, InputError):  # `save` meets the same fault, and reports it
            return []
        for number in set(saved) - found.keys():
            self.mark_sent(number)
        return list(found.items())

    def mark_sent(self, number: int) -> None:
        with self._lock:
            self._unsent.pop(number, None)
            self._sent.append(number)

    def _open(self) -> None:
        require_writable(self.folder)
        self._writer_lock = FileLock(self.folder / ".lock", timeout=0, thread_local=False)
        with ExitStack() as on_failure, explained(self.folder, "opened"):
            try:
                on_failure.enter_context(self._writer_lock)
            except Timeout:
                raise InputError(
                    f"{self.folder}: another pipeline is storing events here. Give each a folder of its own."
                ) from None
            except OSError as error:
                raise unwritable(self.folder, error) from None
            self._database = connect(self.folder, writing=True)
            self._identity = file_identity(self.folder / FILE_NAME)
            on_failure.pop_all()

    def _load(self, reset: TimeOfDay | None) -> None:
        run, now = self._database.execute, time.time()
        (last,) = run("SELECT max(seq) FROM sqlite_sequence").fetchone()
        self._numbers = itertools.count((last or 0) + 1)
        self._unsent = {
            number: None for (number,) in run("SELECT number FROM events WHERE unsent ORDER BY 1")
        }
        facts = dict(run("SELECT name, value FROM facts"))
        self._clocks: Clocks | None = msgspec.json.decode(facts.get("clocks", "null"), type=Clocks | None)
        since, self._noted_s = facts.get("totals_since", now), float("-inf")
        self._totals = totals = Totals({row[:4]: row[4] for row in run("SELECT * FROM totals")}, since, reset)
        if totals.reset_if_due(now):  # there are such events if `reset` is new
            crossings = (
                "SELECT camera, place, label, direction FROM events WHERE type = 'cross' AND timestamp >= ?"
            )
            totals.counts.update(run(crossings, [totals.since]))

    def _clock_s(self) -> float:
        self._clocks = clocks = clocks_after(self._clocks, self._limits.days)
        return clocks.own_s

    def _commit(
        self,
        events: Iterable[tuple[int, Record, bool]] = (),
        sent: Iterable[int] = (),
        totals: tuple[Mapping[Any, int], float] | None = None,
        deleted: Iterable[int] = (),
    ) -> None:
        database, now_s = self._database, self._clock_s()
        database.execute("PRAGMA journal_mode = WAL")  # here, so that a store on a full disk still opens
        database.execute("PRAGMA synchronous = FULL")
        database.execute("PRAGMA wal_autocheckpoint = 100")  # pages
        with database:
            database.executemany(
                "INSERT OR IGNORE INTO events VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
                (_row(*at, now_s) for at in events),
            )
            database.executemany(
                "UPDATE events SET unsent = 0 WHERE number = ?", ([number] for number in sent)
            )
            database.executemany("DELETE FROM events WHERE number = ?", ([number] for number in deleted))
            database.execute(
                "REPLACE INTO facts VALUES ('clocks', ?)", [msgspec.json.encode(self._clocks).decode()]
            )
            if totals:
                database.execute("DELETE FROM totals")
                rows = ((*crossing, count) for crossing, count in totals[0].items())
                database.executemany("INSERT INTO totals VALUES (?, ?, ?, ?, ?)", rows)
                database.execute("REPLACE INTO facts VALUES ('totals_since', ?)", [totals[1]])
        self._noted_s = now_s


def _row(number: int, event: Record, unsent: bool, stored_s: float) -> tuple[object, ...]:
    place = place_of(event)
    columns = event["id"], event["timestamp"], event["source"], event["type"], place, event.get("direction")
    return number, *columns, event["label"], unsent, stored_s, json.dumps(event)
