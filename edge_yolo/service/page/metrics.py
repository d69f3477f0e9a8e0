"""The dashboard's figures, for Prometheus."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from prometheus_client import CollectorRegistry, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from edge_yolo.streaming.result import Result

_AGE_BUCKETS_S = (0.005, 0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5, 5)
_OF_CAMERAS = (  # with their keys in /status
    (GaugeMetricFamily, "camera_up", "healthy", "1 while it is healthy."),
    (CounterMetricFamily, "seen_frames", "seen", "Frames that the camera gave."),
    (CounterMetricFamily, "skipped_frames", "skipped", "Frames that were left out for fps."),
    (CounterMetricFamily, "dropped_frames", "dropped", "Frames that a newer one replaced."),
    (CounterMetricFamily, "frames", "processed", "Frames that gave a result."),
    (CounterMetricFamily, "inferred_frames", "inferred", "Frames that the network ran on."),
    (GaugeMetricFamily, "inferred_ratio", "inferred_share", "The share of recent frames that it ran on."),
    (CounterMetricFamily, "reconnects", "reconnects", "Times that a camera came back."),
)


class Metrics(Collector):
    def __init__(self, status: Callable[[], dict[str, Any]]) -> None:
        self._status, self._cameras = status, set[str]()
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

    def watch(self, cameras: Iterable[str]) -> None:
        earlier, self._cameras = self._cameras, set(cameras)
        for name in earlier - self._cameras:
            self._ages.remove(name)
        for name in self._cameras:
            self._ages.labels(name)

    def add(self, result: Result) -> None:
        self._ages.labels(result.camera).observe(result.age_ms / 1000)

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        status = self._status()
        cameras, sinks = status["cameras"], status["sinks"]
        gauge, counter = GaugeMetricFamily, CounterMetricFamily
        yield _family(gauge, "healthy", "1 while every camera and sink is.", "", [(status["ok"],)])
        for kind, name, key, meaning in _OF_CAMERAS:
            yield _family(kind, name, meaning, "camera", [(at["name"], at[key]) for at in cameras])
        inside = [(at["name"], *zone) for at in cameras for zone in at["zones"].items()]
        yield _family(gauge, "zone_objects", "Objects in a zone.", "camera zone", inside)
        crossed = [
            (at["name"], line, direction, totals[direction])
            for at in cameras
            for line, totals in at["lines"].items()
            for direction in ("in", "out")
        ]
        yield _family(
            counter, "line_crossings", "Objects that crossed a line.", "camera line direction", crossed
        )
        dropped = [(at["name"], at["dropped"]) for at in sinks]
        yield _family(counter, "sink_dropped", "Results that a sink could not take.", "sink", dropped)
        working = [(at["name"], at["working"]) for at in sinks]
        yield _family(gauge, "sink_up", "1 while it is healthy.", "sink", working)
        lasted = [(at["kind"], at["name"], at["for_s"]) for at in status["faults"]]
        yield _family(gauge, "fault_seconds", "How long a fault has lasted.", "kind name", lasted)


def _family(
    kind: type[GaugeMetricFamily | CounterMetricFamily],
    name: str,
    meaning: str,
    labels: str,
    rows: Iterable[tuple[Any, ...]],
) -> Metric:
    """Each row holds the labels' values, and then the figure or None."""
    family = kind(f"edge_yolo_{name}", meaning, labels=labels.split())
    for *values, figure in rows:
        if figure is not None:
            family.add_metric(values, figure)
    return family
