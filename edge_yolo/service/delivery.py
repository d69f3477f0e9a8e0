"""From the scheduler to the sinks, and the order in which everything stops."""

import threading
from collections.abc import Generator, Mapping, Sequence
from contextlib import ExitStack, closing

from edge_yolo.core.log import log
from edge_yolo.service.sinks.sink import Sink
from edge_yolo.streaming.result import Report
from edge_yolo.streaming.scheduler import Scheduler
from edge_yolo.streaming.zones import Surveyor


def delivered(
    scheduler: Scheduler,
    sinks: Sequence[Sink],
    surveyors: Mapping[str, Surveyor],
    stopping: threading.Event,
    duration_s: float | None,
    persistent: bool,
) -> Generator[Report, None, None]:
    """Each report, once the sinks have it. However this ends, it leaves whole lines and videos that play."""
    outlets = [outlet for sink in sinks for outlet in sink.outlets]
    try:
        for sink in sinks:
            sink.open(scheduler.feeds, outlets, scheduler.description)
        for outlet in outlets:
            outlet.start(stopping, persistent)
        with closing(scheduler.results(duration_s, stopping)) as results:
            for feed, result in results:
                surveyor = surveyors.get(feed.name)
                report = Report(feed.name, result, surveyor, surveyor(result) if surveyor else None)
                for sink in sinks:
                    sink.add(report)
                yield report
        if not stopping.is_set() and any(feed.period_s is None for feed in scheduler.feeds):
            with ExitStack() as each:  # one sink's failure must not cut another's output short
                for sink in sinks:
                    each.callback(sink.drain)
    finally:
        stopping.set()
        for outlet in outlets:
            outlet.end()
        for outlet in outlets:
            outlet.join()
    for outlet in outlets:
        if outlet.failure:
            raise outlet.failure
        if outlet.dropped:
            log.warning("%s missed %d results.", outlet.name, outlet.dropped)
