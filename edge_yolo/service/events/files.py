"""A store's snapshots and clips as files: their names, and their retention."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from edge_yolo.service.events.reader import Record
from edge_yolo.service.retention import Limits, Retention

_SUFFIXES = {"snapshots": "jpg", "clips": "mp4"}


def file_name(kind: str, plain_name: str, event: Record) -> str:
    """From the store's folder. The id keeps names apart on a board that starts each day at the same time."""
    day, moment = time.strftime("%Y-%m-%d %Y%m%dT%H%M%SZ", time.gmtime(event["timestamp"])).split()
    return f"{kind}/{day}/{plain_name}-{moment}-{event['id'][:8]}.{_SUFFIXES[kind]}"


class EventFiles:
    """Safe on any thread."""

    def __init__(self, folder: Path, limits: Limits) -> None:
        self._folder, self._lock = folder, threading.Lock()
        self._retention = Retention(folder, "events", limits, on_delete=self._remove_if_empty)
        self._writing: list[Path] = []

    def write(self, name: str, write: Callable[[Path], object]) -> None:
        path = self._folder / name
        with self._lock:
            self._retention.begin(path)
            self._writing.append(path.parent)
        try:
            write(path)
        finally:
            with self._lock:
                self._writing.remove(path.parent)
                self._retention.finish(path)

    def tidy(self) -> None:
        with self._lock:
            self._retention.tidy()

    def close(self) -> None:
        with self._lock:
            self._retention.close()

    def _remove_if_empty(self, deleted: Path) -> None:
        if deleted.parent not in self._writing:
            with suppress(OSError):
                deleted.parent.rmdir()
