"""Where no events sink stores them, the page remembers events itself. It answers as an EventReader does."""

import threading
import time
from collections import Counter, deque
from itertools import dropwhile

from edge_yolo.service.events.database import Filter, HourCount, Record, place_of
from edge_yolo.streaming.result import Result

MOST_EVENTS = 1000
_STEP_S = 900  # every time zone's hours begin on a quarter
_MOST_STEPS = 7 * 24 * 4

_Kind = tuple[str, str, str, str, str | None]  # label, camera, type, place and direction


class RecentEvents:
    """Safe on any thread. Counts outlast the events themselves, so a busy day's chart is still whole."""

    def __init__(self) -> None:
        self._events: deque[Record] = deque(maxlen=MOST_EVENTS)
        self._counts: dict[int, Counter[_Kind]] = {}  # by the time at which each step begins
        self._lock = threading.Lock()

    def add(self, result: Result) -> None:
        with self._lock:
            for event in result.dated_events():
                at = event["timestamp"] = event["timestamp"] or round(time.time(), 3)
                self._events.append(event)
                kind = event["label"], event["source"], event["type"], place_of(event), event.get("direction")
                self._counts.setdefault(int(at // _STEP_S * _STEP_S), Counter())[kind] += 1
            if len(self._counts) > _MOST_STEPS:
                del self._counts[next(iter(self._counts))]

    def newest(self, which: Filter, limit: int, before: str | None = None) -> list[Record]:
        with self._lock:
            events = sorted(self._events, key=lambda event: event["timestamp"])[::-1]
        if before is not None:
            events = list(dropwhile(lambda event: event["id"] != before, events))[1:]
        return [at for at in events if _passes(which, at["source"], at["label"], at["timestamp"])][:limit]

    def counts_by_hour(self, which: Filter, utc_offset_s: int = 0) -> list[HourCount]:
        hours = Counter[tuple[int, str, str, str, str | None]]()
        for start, (label, camera, kind, place, direction), count in self._rows():
            if _passes(which, camera, label, start):
                hours[start - (start + utc_offset_s) % 3600, camera, kind, place, direction] += count
        return [HourCount(*key, count) for key, count in hours.items()]

    def cameras(self) -> list[str]:
        return sorted({kind[1] for _, kind, _ in self._rows()})

    def labels(self) -> list[str]:
        return sorted({kind[0] for _, kind, _ in self._rows()})

    def media(self, event_id: str, kind: str) -> None:
        """Only a store has snapshots and clips."""

    def _rows(self) -> list[tuple[int, _Kind, int]]:
        with self._lock:
            return [(start, *row) for start, counts in self._counts.items() for row in counts.items()]


def _passes(which: Filter, camera: str, label: str, timestamp: float) -> bool:
    return (
        which.camera in (None, camera)
        and which.label in (None, label)
        and (which.since is None or timestamp >= which.since)
        and (which.until is None or timestamp < which.until)
    )
