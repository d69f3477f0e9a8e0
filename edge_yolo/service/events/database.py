"""The store's SQLite file: its tables, its version, and its errors as ours."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from edge_yolo.core.errors import InputError

FILE_NAME = "events.sqlite"
VERSION = 1
_APPLICATION_ID = int.from_bytes(b"EYev", "big")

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
