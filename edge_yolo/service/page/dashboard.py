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

from edge_yolo.service.health import Fault
from edge_yolo.service.sinks.sink import Site
from edge_yolo.streaming.feeds import Feed
from edge_yolo.streaming.result import Result

_WINDOW_S = 5.0
_AGE_BUCKETS_S = (0.005, 0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5, 5)


@dataclass
class Panel:
    feed: Feed
    newest: Result | None = None
    processed: int = 0
    recent: deque[tuple[float, float]] = field(default_factory=lambda: deque(maxlen=600))  # when, and age_ms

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
        self._by_name: dict[str, Panel] = {}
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
        for name in self._by_name.keys() - site.cameras.keys():
            self._ages.remove(name)
        self._by_name = {panel.feed.name: panel for panel in self.panels}
        for name in self._by_name:
            self._ages.labels(name)
        self._outlets, self._faults = site.outlets, site.faults
        self._about = {"device": socket.gethostname(), "model": site.model, "backend": site.backend}

    def add(self, result: Result) -> None:
        panel = self._by_name[result.camera]
        panel.newest = result
        panel.processed += 1
        panel.recent.append((time.monotonic(), result.age_ms))
        self._ages.labels(result.camera).observe(result.age_ms / 1000)

    def health(self) -> dict[str, Any]:
        faults = self._faults()
        return {"ok": not faults, "faults": [at.name for at in faults], "details": list(map(_detail, faults))}

    def status(self) -> dict[str, Any]:
        faults = {(fault.kind, fault.name): fault for fault in self._faults()}
        return {
            **self._about,
            "uptime_s": round(time.monotonic() - self._started_s),
            "ok": not faults,
            "faults": list(map(_detail, faults.values())),
            "cameras": [
                panel.status() | _verdict("healthy", faults.get(("camera", panel.feed.name)))
                for panel in self.panels
            ],
            "sinks": [
                {"name": at.name, "dropped": at.dropped, **_verdict("working", faults.get(("sink", at.name)))}
                for at in self._outlets()
            ],
        }

    def metrics(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        up = GaugeMetricFamily("edge_yolo_camera_up", "1 while it is healthy.", labels=["camera"])
        frames = _counter("frames", "Frames that were detected on.", "camera")
        dropped = _counter("dropped_frames", "Frames that a newer one replaced.", "camera")
        reconnects = _counter("reconnects", "Times that a camera came back.", "camera")
        inside = GaugeMetricFamily("edge_yolo_zone_objects", "Objects in a zone.", labels=["camera", "zone"])
        crossings = _counter("line_crossings", "Objects that crossed a line.", "camera", "line", "direction")
        skipped = _counter("sink_dropped", "Results that a sink could not take.", "sink")
        working = GaugeMetricFamily("edge_yolo_sink_up", "1 while it is healthy.", labels=["sink"])
        lasted = GaugeMetricFamily(
            "edge_yolo_fault_seconds", "How long a fault has lasted.", labels=["kind", "name"]
        )
        whole = self.status()
        for status in whole["cameras"]:
            name = status["name"]
            up.add_metric([name], status["healthy"])
            frames.add_metric([name], status["processed"])
            dropped.add_metric([name], status["dropped"])
            reconnects.add_metric([name], status["reconnects"])
            for zone, count in status["zones"].items():
                inside.add_metric([name, zone], count)
            for line, totals in status["lines"].items():
                for direction in ("in", "out"):
                    crossings.add_metric([name, line, direction], totals[direction])
        for sink in whole["sinks"]:
            skipped.add_metric([sink["name"]], sink["dropped"])
            working.add_metric([sink["name"]], sink["working"])
        for fault in whole["faults"]:
            lasted.add_metric([fault["kind"], fault["name"]], fault["for_s"])
        yield GaugeMetricFamily("edge_yolo_healthy", "1 while every camera and sink is.", whole["ok"])
        yield from (up, frames, dropped, reconnects, inside, crossings, skipped, working, lasted)


def _detail(fault: Fault) -> dict[str, Any]:
    """A browser's clock may differ from the board's, so it is also told how long."""
    return {**fault._asdict(), "for_s": max(round(time.time() - fault.since), 0)}


def _verdict(word: str, fault: Fault | None) -> dict[str, Any]:
    return {word: fault is None, "cause": fault and fault.cause, "since": fault and fault.since}


def _counter(name: str, meaning: str, *labels: str) -> CounterMetricFamily:
    return CounterMetricFamily(f"edge_yolo_{name}", meaning, labels=labels)
