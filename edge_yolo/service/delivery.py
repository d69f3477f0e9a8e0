"""A pipeline's sinks: which there are, changing them while it runs, and the order in which they stop."""

import threading
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from edge_yolo.core.errors import require_extra
from edge_yolo.core.log import log
from edge_yolo.core.outputs import STDOUT
from edge_yolo.service.config import TLS_FILES, SinksConfig, given
from edge_yolo.service.document import Document
from edge_yolo.service.health import CameraHealth, Fault
from edge_yolo.service.sinks.sink import JsonSink, Outlet, Sink, Site
from edge_yolo.streaming.result import Result

# Where a sink's fault is shown in the file.
_MAIN_KEYS = {
    "video": "video.folder",
    "events": "events.folder",
    "stream": "stream.url",
    "serve": "serve.address",
}


def make_sink(key: str, config: Any, inputs: Sequence[Path], service: bool) -> Sink:
    """Checks its keys, and takes no port or file. A `service` outlives a file that cannot be written."""
    if key == "json":
        return JsonSink(config, append=True)
    if key == "video":
        from edge_yolo.service.sinks.video import VideoSink

        return VideoSink(Path(config.folder), config.segment_s, config.keep, inputs, service, encoding=config)
    if key == "stream":
        from edge_yolo.service.sinks.stream import StreamSink

        return StreamSink(config.url, config.username, config.password, config)
    if key == "events":
        from edge_yolo.service.events.sink import EventSink

        return EventSink(config)
    if key == "mqtt":
        from edge_yolo.service.sinks.mqtt_broker import Broker

        broker = Broker.parse(**given(config, ("url", "username", "password", "device", *TLS_FILES)))
        require_extra("mqtt", "MQTT", "paho.mqtt.client")
        from edge_yolo.service.sinks.mqtt import MqttSink

        return MqttSink(broker, config.detections, config.homeassistant)
    from edge_yolo.service.page.access import Access

    access = Access.parse(str(config.address), config.token, config.hosts)
    require_extra("serve", "The live page", "aiohttp", "prometheus_client")
    from edge_yolo.service.page.server import PageSink

    return PageSink(access)


class Delivery:
    """Safe on any thread. However a run ends, it leaves whole lines and videos that play."""

    def __init__(self, stopping: threading.Event, extra: Iterable[Sink] = (), opens: bool = True) -> None:
        """`extra` are sinks that have no key. Unless it `opens` them, sinks are only checked."""
        self._stopping, self._opens = stopping, opens
        self._sinks: dict[object, Sink] = {}
        self._configs: dict[str, tuple[Any, Sequence[Path], bool]] = {}
        self._site: Site | None = None
        self._lock = threading.RLock()
        self._extra = list(extra)
        self._cameras = CameraHealth()
        self._last_faults: list[Fault] | None = None

    def faults(self) -> list[Fault]:
        """Once it is closed, those that it ended with."""
        if self._last_faults is not None:
            return list(self._last_faults)
        return self._cameras.faults() + _faults_of(self.outlets())

    def outlets(self) -> list[Outlet[Any]]:
        return [outlet for sink in list(self._sinks.values()) for outlet in sink.outlets]

    def change(self, config: SinksConfig, document: Document, inputs: Sequence[Path], service: bool) -> None:
        """All or nothing. A sink whose keys are as before goes on untouched."""
        wanted = {key: (value, inputs, service) for key, value in given(config).items()}
        kept = {
            key for key in wanted.keys() & self._configs.keys() if wanted[key][0] == self._configs[key][0]
        }
        made = {}
        for key in sorted(wanted.keys() - kept):
            with document.at(f"sinks.{_MAIN_KEYS.get(key, key)}"):
                made[key] = make_sink(key, *wanted[key])
        with self._lock, ExitStack() as after, ExitStack() as undo:
            if made or self._configs.keys() - kept:
                after.callback(self._tell_sinks)
            while self._extra:
                self._open(object(), self._extra.pop(0))
            for key in self._configs.keys() - kept:  # first, since its successor may want its port or file
                self._close([key])
                undo.callback(lambda key: self._open(key, make_sink(key, *self._configs[key])), key)
            for key, sink in made.items():
                with document.at(f"sinks.{_MAIN_KEYS.get(key, key)}"):
                    self._open(key, sink)
                undo.callback(self._close, [key])
            undo.pop_all()
            self._configs = wanted

    def watch(self, site: Site) -> None:
        with self._lock:
            self._cameras.watch(site.feeds, site.cameras)
            self._site = site._replace(faults=self.faults)
            self._tell_sinks()

    def add(self, result: Result) -> Result:
        """Gives the result as the sinks got it."""
        with self._lock:
            self._cameras.heard(result.camera)
            for sink in self._sinks.values():
                result = sink.amend(result)
            for sink in self._sinks.values():
                sink.add(result)
        return result

    def drain(self) -> None:
        """Wait until all is written, once recordings have been read to their end."""
        with self._lock, ExitStack() as each:  # one sink's failure must not cut another's output short
            for outlet in self.outlets():
                outlet.end()
            for sink in self._sinks.values():
                each.callback(sink.drain)

    def close(self) -> None:
        """Repeatable. Raises what kept a sink from writing, unless that was raised before."""
        with self._lock:
            outlets = self._close(list(self._sinks))
            if self._last_faults is None:
                self._last_faults = self._cameras.faults() + _faults_of(outlets)
        for outlet in outlets:
            outlet.raise_failure()

    def _tell_sinks(self) -> None:
        if (site := self._site) is None:
            return
        for sink in self._sinks.values():
            site = sink.offer(site)
        for sink in self._sinks.values():
            sink.watch(site)
        # With cameras, each sink fails alone. A run that only prints ends with its reader.
        for key, (config, _, service) in self._configs.items():
            only_prints = config == STDOUT and len(self._configs) == 1
            for outlet in self._sinks[key].outlets if key in self._sinks else ():
                outlet.persistent = service and not only_prints

    def _open(self, key: object, sink: Sink) -> None:
        if self._opens:
            sink.open(self._stopping)
            self._sinks[key] = sink

    def _close(self, keys: Sequence[object]) -> list[Outlet[Any]]:
        sinks = [self._sinks.pop(key) for key in keys if key in self._sinks]
        outlets = [outlet for sink in sinks for outlet in sink.outlets]
        with ExitStack() as each:
            for sink in sinks:
                each.callback(sink.close)
            for outlet in outlets:
                outlet.end(hurry=True)
            for outlet in outlets:
                outlet.join()
        for outlet in outlets:
            if outlet.dropped and not outlet.failure:
                log.warning("%s missed %d results.", outlet.name, outlet.dropped)
        return outlets


def _faults_of(outlets: Iterable[Outlet[Any]]) -> list[Fault]:
    return [fault for outlet in outlets if (fault := outlet.fault)]
