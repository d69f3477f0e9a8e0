"""What the page and Prometheus are told: each camera's state, figures and newest result."""

import socket
import statistics
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from prometheus_client import CollectorRegistry, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from edge_yolo.service.sinks.sink import Site
from edge_yolo.streaming.feeds import Feed
from edge_yolo.streaming.result import Result

_WINDOW_S = 5.0
_STUCK_S = 30.0
_AGE_BUCKETS_S = (0.005, 0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5, 5)


@dataclass
class Panel:
    feed: Feed
    newest: Result | None = None
    processed: int = 0
    heard_s: float = field(default_factory=time.monotonic)  # of the last result
    recent: deque[tuple[float, float]] = field(default_factory=lambda: deque(maxlen=600))  # when, and age_ms

    @property
    def healthy(self) -> bool:
        stuck = self.feed.state == "up" and time.monotonic() - self.heard_s > _STUCK_S
        return self.feed.state in ("up", "ended") and not stuck

    def status(self) -> dict[str, Any]:
        feed, result, now_s = self.feed, self.newest, time.monotonic()
        window = [
            entry for entry in self.recent.copy() if now_s - entry[0] < _WINDOW_S and feed.state == "up"
        ]
        ages_ms = sorted(age_ms for _, age_ms in window)
        labels = result.detections.labels if result and feed.state == "up" else []
        return {
            "name": feed.name,
            "state": feed.state,
            "reason": feed.reason,
            "path": feed.path,
            "size": result and "{1}x{0}".format(*result.frame.size),
            "fps": round((len(window) - 1) / (window[-1][0] - window[0][0]), 1) if len(window) > 1 else 0.0,
            "latency_ms": round(statistics.median(ages_ms), 1) if ages_ms else None,
            "latency_p95_ms": round(ages_ms[int(0.95 * len(ages_ms))], 1) if ages_ms else None,
            "processed": self.processed,
            "dropped": feed.dropped,
            "reconnects": feed.reconnects,
            "objects": sorted((label, labels.count(label)) for label in set(labels)),
            "zones": result.zones if result and feed.state == "up" else {},
            "lines": result.lines if result else {},
        }


class Dashboard(Collector):
    """`add` runs between detections and keeps only references; the figures are worked out when asked for."""

    def __init__(self) -> None:
        self.panels: list[Panel] = []
        self._started_s = time.monotonic()
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)
        self._ages = Histogram(
            "edge_yolo_latency_seconds",
            "From a frame's arrival to its result.",
            ["camera"],
            registry=self._registry,
            buckets=_AGE_BUCKETS_S,
        )

    def watch(self, site: Site) -> None:
        earlier = {panel.feed: panel for panel in self.panels}
        self.panels = [earlier.get(feed) or Panel(feed) for feed in site.feeds]
        self._by_name = {panel.feed.name: panel for panel in self.panels}
        self._outlets = site.outlets
        self._about = {"device": socket.gethostname(), "model": site.model, "backend": site.backend}

    def add(self, result: Result) -> None:
        panel = self._by_name[result.camera]
        panel.newest, panel.heard_s = result, time.monotonic()
        panel.processed += 1
        panel.recent.append((panel.heard_s, result.age_ms))
        self._ages.labels(result.camera).observe(result.age_ms / 1000)

    def faults(self) -> list[str]:
        """The cameras that give no results, and the sinks that cannot write."""
        cameras = [panel.feed.name for panel in self.panels if not panel.healthy]
        return cameras + [outlet.name for outlet in self._outlets() if not outlet.working]

    def status(self) -> dict[str, Any]:
        return {
            **self._about,
            "uptime_s": round(time.monotonic() - self._started_s),
            "cameras": [panel.status() for panel in self.panels],
            "sinks": [
                {"name": at.name, "working": at.working, "dropped": at.dropped} for at in self._outlets()
            ],
        }

    def metrics(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        up = GaugeMetricFamily("edge_yolo_camera_up", "1 while frames arrive.", labels=["camera"])
        frames = _counter("frames", "Frames that were detected on.", "camera")
        dropped = _counter("dropped_frames", "Frames that a newer one replaced.", "camera")
        reconnects = _counter("reconnects", "Times that a camera came back.", "camera")
        inside = GaugeMetricFamily("edge_yolo_zone_objects", "Objects in a zone.", labels=["camera", "zone"])
        crossings = _counter("line_crossings", "Objects that crossed a line.", "camera", "line", "direction")
        skipped = _counter("sink_dropped", "Results that a sink could not take.", "sink")
        for status in (panel.status() for panel in self.panels):
            name = status["name"]
            up.add_metric([name], status["state"] == "up")
            frames.add_metric([name], status["processed"])
            dropped.add_metric([name], status["dropped"])
            reconnects.add_metric([name], status["reconnects"])
            for zone, count in status["zones"].items():
                inside.add_metric([name, zone], count)
            for line, totals in status["lines"].items():
                for direction, count in totals.items():
                    crossings.add_metric([name, line, direction], count)
        for outlet in self._outlets():
            skipped.add_metric([outlet.name], outlet.dropped)
        yield from (up, frames, dropped, reconnects, inside, crossings, skipped)


def _counter(name: str, meaning: str, *labels: str) -> CounterMetricFamily:
    return CounterMetricFamily(f"edge_yolo_{name}", meaning, labels=labels)
