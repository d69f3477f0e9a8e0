"""A real Pipeline, watched while it runs, with its outputs kept away from those of a running service."""

import re
import secrets
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, cast

from edge_yolo.backends.protocol import Backend
from edge_yolo.core.errors import InputError
from edge_yolo.media.sources import OnError
from edge_yolo.profiling import loopback
from edge_yolo.profiling.cpu_time import DETECTOR, CpuMeter
from edge_yolo.profiling.figures import CameraLoad, ServiceLoad, SinkLoad
from edge_yolo.profiling.passes import FrameTiming, Rate, RecordingBackend, frame_timing
from edge_yolo.service.config import given, read_config
from edge_yolo.service.document import Document
from edge_yolo.service.pipeline import Pipeline
from edge_yolo.service.sinks.sink import Sink, Site
from edge_yolo.streaming.feeds import Feed
from edge_yolo.streaming.result import Result
from edge_yolo.streaming.scheduler import Lane
from edge_yolo.streaming.stage import Stage

_SETTLE_S = 1.0
_READ_S = 1.0
_WARM_UP = 8  # results


class Window(NamedTuple):
    """What happened over some seconds."""

    timings: list[FrameTiming]
    rate: Rate
    load: ServiceLoad


class _TimedStage:
    """Stands before a stage. It inherits nothing, since the scheduler tells stages apart by their class."""

    def __init__(self, inner: Stage, meter: CpuMeter) -> None:
        words = re.sub(r"\B([A-Z])", r" \1", type(inner).__name__).lower()
        self._inner, self._charging = inner, partial(meter.charging, words)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def inherit(self, earlier: object) -> None:
        pass

    def before(self, *arguments: Any) -> Any:
        with self._charging():
            return self._inner.before(*arguments)

    def after(self, *arguments: Any) -> Any:
        with self._charging():
            return self._inner.after(*arguments)


class _Onlooker(Sink):
    site: Site | None = None

    def watch(self, site: Site) -> None:
        self.site = site

    def add(self, result: Result) -> None:
        pass


class Service:
    """With `offered_fps`, the cameras are known to send that many frames, and any that never come count."""

    def __init__(self, document: Document, on_error: OnError | None = None) -> None:
        self.config, self.offered_fps = read_config(document), cast(float | None, None)
        self._meter, self._onlooker, self._lost = CpuMeter(), _Onlooker(), list[str]()
        self._backends: dict[Backend | None, RecordingBackend] = {}
        self._by_camera: dict[str, RecordingBackend] = {}
        with ExitStack() as resources:
            self.scratch = Path(resources.enter_context(tempfile.TemporaryDirectory(prefix="edge-yolo-")))
            sinks = given(self.config.sinks)
            document.keys["sinks"] = {
                key: resources.enter_context(_diverted(key, document.keys["sinks"][key], self.scratch))
                for key in sinks
            }
            how = {"default_json": str(self.scratch / "results.jsonl"), "sinks": [self._onlooker]}
            self.pipeline = resources.enter_context(
                Pipeline.open(document, on_error=on_error, instrument=self._instrumented, **how)
            )
            self._meter.note_detector_threads()
            self._resources = resources.pop_all()

    def close(self) -> None:
        self._resources.close()

    def settle(self) -> Window:
        """Until every camera gives frames, and whatever starting them held up has passed."""
        feeds, began_s = self._feeds(), time.monotonic()

        def is_settled(results: int, dropped: int) -> bool:
            nonlocal began_s
            if not all(feed.captured or feed.state == "ended" for feed in feeds):
                began_s = time.monotonic()
                return False
            is_live = any(feed.is_camera for feed in feeds)
            return results >= _WARM_UP and time.monotonic() - began_s >= _SETTLE_S * is_live

        return self.watch(is_settled)

    def watch(self, is_over: Callable[[int, int], bool], traced: bool = True) -> Window:
        """Until `is_over(results, dropped)`, or the pipeline's recordings end."""
        for backend in self._backends.values():
            backend.traced = traced
        feeds, timings, inferred = self._feeds(), [], Counter[str]()
        before = [_Counts.of(feed) for feed in feeds]
        cpu_s, missed = self._meter.read(), self._missed()
        start_s = read_s = time.monotonic()

        def counts() -> list[_Counts]:
            due = self.offered_fps and self.offered_fps * (time.monotonic() - start_s)
            return [_Counts.of(feed).since(at, due) for feed, at in zip(feeds, before, strict=True)]

        dropped, counted_s = 0, start_s
        for result in self.pipeline:
            spans = [] if result.held else self._by_camera[result.camera].last_spans
            timings.append(frame_timing(result, spans))
            inferred[result.camera] += not result.held
            if (now_s := time.monotonic()) > read_s + _READ_S:
                read_s, _ = now_s, self._meter.read()
            if now_s > counted_s + _READ_S / 10:
                counted_s, dropped = now_s, sum(at.dropped for at in counts())
            if is_over(len(timings), dropped):
                break
        if self._lost:
            raise InputError(f"{self._lost[0]}. A profile needs every camera up from start to end.")
        each, end_s, spent_s = counts(), time.monotonic(), self._meter.read()
        seconds, dropped = end_s - start_s, sum(at.dropped for at in each)
        cores = {part: round((at_s - cpu_s.get(part, 0)) / seconds, 4) for part, at_s in spent_s.items()}
        load = ServiceLoad(
            seconds=round(seconds, 2),
            cpu_cores={
                part: cores[part] for part in sorted(cores, key=lambda at: -cores[at]) if cores[part] > 0
            },
            cameras=[
                CameraLoad(feed.name, feed.path, *at, inferred[feed.name])
                for feed, at in zip(feeds, each, strict=True)
            ],
            sinks=self._sinks(missed),
        )
        return Window(timings, Rate(len(timings), start_s, end_s, len(timings) + dropped, dropped), load)

    def _feeds(self) -> list[Feed]:
        return [lane.feed for lane in self.pipeline.lanes]

    def _missed(self) -> dict[str, int]:
        site = self._onlooker.site
        return {outlet.name: outlet.dropped for outlet in site.outlets()} if site else {}

    def _sinks(self, missed: dict[str, int]) -> list[SinkLoad]:
        causes = {fault.name: fault.cause for fault in self.pipeline.faults if fault.kind == "sink"}
        return [
            SinkLoad(name, count - missed.get(name, 0), causes.get(name))
            for name, count in self._missed().items()
        ]

    def _instrumented(self, lane: Lane) -> Lane:
        if lane.backend not in self._backends:
            assert lane.backend
            self._backends[lane.backend] = RecordingBackend(
                lane.backend, partial(self._meter.charging, DETECTOR)
            )
        if self._on_state not in lane.feed.listeners:
            lane.feed.listeners.append(self._on_state)
        backend = self._by_camera[lane.feed.name] = self._backends[lane.backend]
        stages = [_TimedStage(stage, self._meter) for stage in lane.stages]
        return lane._replace(backend=cast(Backend, backend), stages=cast(Sequence[Stage], stages))

    def _on_state(self, name: str, state: str, reason: str) -> None:
        """A played camera that gave frames goes down only from overload, which is counted as drops."""
        silent = any(feed.name == name and not feed.captured for feed in self._feeds())
        if state == "down" and (silent or not self.offered_fps):
            self._lost.append(f"{name}: {reason}")
            self.pipeline.stop()


class _Counts(NamedTuple):
    seen: int
    skipped: int
    dropped: int

    @classmethod
    def of(cls, feed: Feed) -> "_Counts":
        return cls(feed.seen, feed.skipped, feed.dropped)

    def since(self, earlier: "_Counts", due: float | None) -> "_Counts":
        """Frames that were due and never left the decoder are dropped too, but for two on their way."""
        seen, skipped, dropped = (now - then for now, then in zip(self, earlier, strict=True))
        behind = max(int(due or 0) - 2 - seen, 0)
        return _Counts(seen + behind, skipped, dropped + behind)


@contextmanager
def _diverted(key: str, keys: Any, scratch: Path) -> Iterator[Any]:
    """A sink's keys, changed so that it does the same work and reaches nothing of the real service's."""

    def keeping(*names: str) -> dict[str, Any]:
        return {name: keys[name] for name in names if name in keys}

    if key == "json":
        yield str(scratch / "results.jsonl")
    elif key in ("video", "events"):
        yield keys | {"folder": str(scratch / key)}
    elif key == "serve":
        yield {"address": "127.0.0.1:0", "token": secrets.token_hex(16)}
    elif key == "stream":
        with closing(loopback.RtspServer()) as server:
            yield keeping("height", "fps", "encoder") | {"url": f"rtsp://{server.host}/{{camera}}"}
    elif key == "mqtt":
        with closing(loopback.Broker()) as broker:
            yield keeping("detections", "homeassistant") | {
                "url": f"mqtt://{broker.host}",
                "device": "profile",
            }
    else:
        raise InputError(
            f"sinks.{key} cannot be profiled without reaching its real destination. Leave it out."
        )
