"""The store's SQLite file: its tables and version, and reading it, whether or not a pipeline is writing."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, Literal, NamedTuple

from edge_yolo.core.errors import InputError

FILE_NAME = "events.sqlite"
VERSION = 1
_APPLICATION_ID = int.from_bytes(b"EYev", "big")
Record = dict[str, Any]  # an event, as Result.dated_events gives it
MEDIA = ("snapshot", "clip")
_PAGE = 1000

_SCHEMA = f"""
BEGIN;
CREATE TABLE events (
    number INTEGER PRIMARY KEY AUTOINCREMENT,  -- in the order of storing
    id TEXT NOT NULL UNIQUE,
    timestamp REAL NOT NULL,                   -- Unix time
    camera TEXT NOT NULL,
    type TEXT NOT NULL,
    place TEXT NOT NULL,                       -- the zone or line
    direction TEXT,
    label TEXT NOT NULL,
    unsent INTEGER NOT NULL,                   -- 1 until the MQTT broker has it
    stored_s REAL NOT NULL,                    -- by retention's clock, which setting the date does not move
    record TEXT NOT NULL                       -- the whole event, as JSON
);
CREATE INDEX events_by_time ON events (timestamp);
CREATE INDEX events_by_camera ON events (camera, timestamp);
CREATE INDEX events_by_label ON events (label, timestamp);
CREATE INDEX events_unsent ON events (number) WHERE unsent;
CREATE TABLE totals (
    camera TEXT NOT NULL,
    line TEXT NOT NULL,
    label TEXT NOT NULL,
    direction TEXT NOT NULL,
    count INTEGER NOT NULL,
    PRIMARY KEY (camera, line, label, direction)
);
CREATE TABLE facts (name TEXT PRIMARY KEY, value NOT NULL);
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {VERSION};
COMMIT;
"""


@contextmanager
def explained(folder: Path, verb: str) -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        damaged = type(error) is sqlite3.DatabaseError
        advice = " Move it away to begin a new store." * damaged
        raise InputError(f"{folder / FILE_NAME}: cannot be {verb}: {error}.{advice}") from None


def connect(folder: Path, writing: bool = False) -> sqlite3.Connection:
    """Only a writer makes the file."""
    path = folder / FILE_NAME
    if not writing and not path.is_file():
        raise InputError(f"{folder}: there is no {FILE_NAME} here. Name the folder of an events sink.")
    # A reader asks to write as well, to finish what a power cut interrupted. SQLite settles for reading.
    address = f"{path.absolute().as_uri()}?mode={'rwc' if writing else 'rw'}"
    database = sqlite3.connect(address, uri=True, check_same_thread=False)
    try:
        if writing and not database.execute("SELECT 1 FROM sqlite_master").fetchone():
            database.executescript(_SCHEMA)
        application, version = database.execute(
            "SELECT * FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if application != _APPLICATION_ID:
            raise InputError(f"{path}: this is not an event store of edge-yolo. Choose another folder.")
        if version != VERSION:
            raise InputError(f"{path}: this edge-yolo cannot read a store of version {version}. Upgrade it.")
    except BaseException:
        database.close()
        raise
    return database


def place_of(event: Record) -> str:
    """Its line or its zone."""
    place: str = event["line"] if "line" in event else event["zone"]
    return place


class Filter(NamedTuple):
    camera: str | None = None
    label: str | None = None
    since: float | None = None  # Unix time, inclusive
    until: float | None = None  # exclusive

    def sql(self) -> tuple[str, list[Any]]:
        tests = ("camera = ?", "label = ?", "timestamp >= ?", "timestamp < ?")
        given = {test: value for test, value in zip(tests, self, strict=True) if value is not None}
        return " AND ".join(given) or "1", list(given.values())


EVERYTHING = Filter()


class HourCount(NamedTuple):
    hour: int  # the Unix time at which it begins
    camera: str
    type: str
    place: str  # the zone or line
    direction: str | None
    events: int


class EventReader:
    """For any thread. Holds nothing open between calls, so a slow reader never holds up the writer."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def newest(self, which: Filter = EVERYTHING, limit: int = 50, before: str | None = None) -> list[Record]:
        """Newest first. For the next page, pass the last event's id as `before`."""
        where, values = which.sql()
        if before is not None:
            where += " AND (timestamp, number) < (SELECT timestamp, number FROM events WHERE id = ?)"
            values.append(before)
        query = f"SELECT record FROM events WHERE {where} ORDER BY timestamp DESC, number DESC LIMIT ?"
        return [self._record(text) for (text,) in self._rows(query, *values, max(limit, 0))]

    def oldest(self, which: Filter = EVERYTHING) -> Iterator[Record]:
        """Every event, oldest first."""
        (where, values), last = which.sql(), [float("-inf"), 0]
        query = f"""SELECT timestamp, number, record FROM events
                    WHERE (timestamp, number) > (?, ?) AND {where} ORDER BY timestamp, number LIMIT {_PAGE}"""
        while rows := self._rows(query, *last, *values):
            yield from (self._record(text) for *_, text in rows)
            last = list(rows[-1][:2])

    def counts_by_hour(self, which: Filter = EVERYTHING, utc_offset_s: int = 0) -> list[HourCount]:
        """Oldest first, without the empty hours. The offset matters where it is not whole hours."""
        where, values = which.sql()
        query = f"""SELECT CAST((timestamp + ?) / 3600 AS INTEGER) * 3600 - ?, camera, type, place, direction,
                    count(*) FROM events WHERE {where} GROUP BY 1, 2, 3, 4, 5 ORDER BY 1, 2, 3, 4, 5"""
        return [HourCount(*row) for row in self._rows(query, utc_offset_s, utc_offset_s, *values)]

    def cameras(self) -> list[str]:
        return [name for (name,) in self._rows("SELECT DISTINCT camera FROM events ORDER BY 1")]

    def labels(self) -> list[str]:
        return [name for (name,) in self._rows("SELECT DISTINCT label FROM events ORDER BY 1")]

    def media(self, event_id: str, kind: Literal["snapshot", "clip"]) -> Path | None:
        """The event's file, if it is there. The id may be anyone's text."""
        for (text,) in self._rows("SELECT record FROM events WHERE id = ?", event_id):
            return self._file(json.loads(text).get(kind))
        return None

    def _record(self, text: str) -> Record:
        """A file may be still to come, or lost to a power cut, or deleted for its age."""
        record: Record = json.loads(text)
        return record | {kind: None for kind in MEDIA if kind in record and not self._file(record[kind])}

    def _file(self, name: str | None) -> Path | None:
        path = (self.folder / (name or "")).resolve()
        return path if path.is_relative_to(self.folder.resolve()) and path.is_file() else None

    def _rows(self, query: str, *values: object) -> list[Any]:
        with explained(self.folder, "read"), closing(connect(self.folder)) as database:
            return database.execute(query, values).fetchall()
