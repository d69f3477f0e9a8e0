"""One camera as the page knows it: its newest result, its figures and what is marked on its picture."""

import secrets
import statistics
import time
from collections import deque
from typing import Any, NamedTuple

import msgspec

from edge_yolo.service.config import CameraConfig
from edge_yolo.streaming.feeds import Feed
from edge_yolo.streaming.result import Result

_WINDOW_S = 5.0
_LAYOUT_KEYS = ("anchor", "zones", "lines", "roi", "ignore")


class Newest(NamedTuple):
    result: Result
    number: int
    taken_s: float  # when its frame arrived, on the monotonic clock


class _Sample(NamedTuple):
    at_s: float
    age_ms: float
    # So far:
    inferred: int
    settled: int  # frames that were inferred, held, dropped or skipped


class Panel:
    """`add` runs between detections and keeps only references; the figures are worked out when asked for."""

    def __init__(self, feed: Feed, config: CameraConfig) -> None:
        self.feed, self.config = feed, config
        self.id = secrets.token_hex(4)  # after a restart or a reload, the same name may be another camera
        self.newest: Newest | None = None
        self._processed = self._inferred = 0
        self._recent: deque[_Sample] = deque(maxlen=600)
        self._made_s = time.monotonic()

    def add(self, result: Result) -> None:
        now_s = time.monotonic()
        self._processed += 1
        self._inferred += not result.held
        self.newest = Newest(result, self._processed, now_s - result.age_ms / 1000)
        settled = self._processed + self.feed.dropped + self.feed.skipped
        self._recent.append(_Sample(now_s, result.age_ms, self._inferred, settled))

    def layout(self) -> dict[str, Any]:
        """As the pipeline file has it. The camera's other keys hold secrets."""
        keys = msgspec.to_builtins(self.config)
        return {key: keys[key] for key in _LAYOUT_KEYS}

    def status(self) -> dict[str, Any]:
        feed, newest, now_s = self.feed, self.newest, time.monotonic()
        result, up = newest.result if newest else None, feed.state == "up"
        samples = list(self._recent.copy()) if up else []
        window = [sample for sample in samples if now_s - sample.at_s < _WINDOW_S]
        span_s = window[-1].at_s - window[0].at_s if window else 0
        ages_ms = sorted(sample.age_ms for sample in window)
        labels = result.detections.labels if result and up else []
        return {
            "name": feed.name,
            "id": self.id,
            "state": feed.state,
            "reason": feed.reason,
            "path": feed.path,
            "size": result and "{1}x{0}".format(*result.frame.size),
            "fps": round((len(window) - 1) / span_s, 1) if span_s else 0.0,
            "latency_ms": round(statistics.median(ages_ms), 1) if ages_ms else None,
            "latency_p95_ms": round(ages_ms[int(0.95 * len(ages_ms))], 1) if ages_ms else None,
            "silent_s": round(now_s - (self._recent[-1].at_s if self._recent else self._made_s), 1),
            "period_s": round(max(feed.period_s or 0, 1 / feed.fps if feed.fps else 0), 3),
            "seen": feed.seen,
            "skipped": feed.skipped,
            "dropped": feed.dropped,
            "processed": self._processed,
            "inferred": self._inferred,
            "inferred_share": _inferred_share(window if len(window) > 1 else samples[-2:]),
            "reconnects": feed.reconnects,
            "objects": sorted((label, labels.count(label)) for label in set(labels)),
            "zones": result.zones if result and up else {},
            "lines": result.lines if result else {},
        }


def _inferred_share(samples: list[_Sample]) -> float | None:
    if len(samples) < 2:
        return None
    first, last = samples[0], samples[-1]
    return round((last.inferred - first.inferred) / (last.settled - first.settled), 3)
