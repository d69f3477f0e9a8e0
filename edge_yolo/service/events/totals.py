"""Line totals that run from a daily reset."""

from collections import Counter
from collections.abc import Mapping
from datetime import datetime, time, timedelta
from typing import Any

from edge_yolo.streaming.counting import line_totals

Crossing = tuple[str, str, str, str]  # camera, line, label and direction
_ON_TIME_S = 60.0


def last_reset(at: time, now: float) -> float:
    """The last Unix time, up to `now`, at which the local clock showed `at`."""
    today = datetime.combine(datetime.fromtimestamp(now), at)
    return (today if today.timestamp() <= now else today - timedelta(days=1)).timestamp()


class Totals:
    def __init__(self, counts: Mapping[Crossing, int], since: float, reset: time | None) -> None:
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
