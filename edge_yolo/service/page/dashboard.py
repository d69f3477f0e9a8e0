"""What the page and /status are told of the whole pipeline."""

import secrets
import socket
import time
from typing import Any

from edge_yolo.service.events.database import EventReader
from edge_yolo.service.health import Fault
from edge_yolo.service.page.panel import Panel
from edge_yolo.service.page.recent_events import RecentEvents
from edge_yolo.service.sinks.sink import Site
from edge_yolo.streaming.result import Result


class Dashboard:
    def __init__(self) -> None:
        self.panels: dict[str, Panel] = {}  # by name, in the file's order
        self._recent = RecentEvents()
        self._started_s = time.monotonic()

    @property
    def events(self) -> EventReader | RecentEvents:
        return self._site.events or self._recent

    def watch(self, site: Site) -> None:
        earlier, panels = {panel.feed: panel for panel in self.panels.values()}, {}
        for feed in site.feeds:
            panels[feed.name] = earlier.get(feed) or Panel(feed, site.cameras[feed.name])
            panels[feed.name].config = site.cameras[feed.name]
        self.panels, self._site, self._revision = panels, site, secrets.token_hex(4)

    def add(self, result: Result) -> None:
        self.panels[result.camera].add(result)
        if result.events and not self._site.events:
            self._recent.add(result)

    def health(self) -> dict[str, Any]:
        faults = self._site.faults()
        return {"ok": not faults, "faults": [at.name for at in faults], "details": list(map(_detail, faults))}

    def status(self) -> dict[str, Any]:
        site = self._site
        faults = {(fault.kind, fault.name): fault for fault in site.faults()}
        counts = any(camera.zones or camera.lines for camera in site.cameras.values())
        return {
            "device": socket.gethostname(),
            "model": site.model,
            "backend": site.backend,
            "uptime_s": round(time.monotonic() - self._started_s),
            "revision": self._revision,
            "ok": not faults,
            "faults": list(map(_detail, faults.values())),
            "cameras": [
                panel.status() | _verdict("healthy", faults.get(("camera", name)))
                for name, panel in self.panels.items()
            ],
            "sinks": [
                {"name": at.name, "dropped": at.dropped, **_verdict("working", faults.get(("sink", at.name)))}
                for at in site.outlets()
            ],
            "events": "stored" if site.events else "recent" if counts else None,
        }


def _detail(fault: Fault) -> dict[str, Any]:
    """A browser's clock may differ from the board's, so it is also told how long."""
    return {**fault._asdict(), "for_s": max(round(time.time() - fault.since), 0)}


def _verdict(word: str, fault: Fault | None) -> dict[str, Any]:
    return {word: fault is None, "cause": fault and fault.cause, "since": fault and fault.since}
