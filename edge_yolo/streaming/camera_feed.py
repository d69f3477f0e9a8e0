"""A camera that is kept connected: a watchdog, back-off and reconnection."""

import atexit
import itertools
import threading
import time
from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace
from weakref import WeakSet

from edge_yolo.core.addresses import expanded
from edge_yolo.core.errors import InputError, SetupError
from edge_yolo.core.log import log
from edge_yolo.media.cameras.camera import Camera, CameraLost, Capture, parse_camera
from edge_yolo.media.sources import OnError, report_or_raise
from edge_yolo.streaming.feeds import Feed, OnState, State
from edge_yolo.system.machine import is_jetson

# Short at its longest, so that a camera is seen again within five seconds of its return.
_BACK_OFF_S = (0.1, 0.25, 0.5, 1.0, 1.5)
_WATCH_S = 0.2

_feeds: "WeakSet[CameraFeed]" = WeakSet()


@atexit.register
def _wait_for_readers() -> None:
    """While FFmpeg waits for a camera it calls into Python, which crashes once the interpreter is gone."""
    for feed in (feeds := list(_feeds)):
        feed.stop()
    for feed in feeds:
        feed.join(time.monotonic() + 3 * feed.camera.timeout_s)


class CameraFeed(Feed):
    """Frames are numbered as they arrive, so a gap shows a drop. Their time counts from the feed's start."""

    is_camera = True

    def __init__(self, camera: Camera, on_error: OnError | None = None) -> None:
        """`on_error` matters only if the address turns out to be a recording, and that breaks off."""
        super().__init__(camera.name)
        self.camera, self.listeners = camera, list[OnState]()
        self._capture, self._on_error = _capture_for(camera), on_error
        self.period_s, self.path = 0.0, self._capture.path
        self._telling = threading.Lock()
        _feeds.add(self)
        self._heard_s: float | None = None
        self._threads.append(threading.Thread(target=self._watch, name="edge-yolo-watchdog", daemon=True))

    def _read(self) -> None:
        started_s, failures = time.monotonic(), 0
        while not self._stopping.is_set():
            before, tried_s = self.captured, time.monotonic()
            try:
                self._read_connection(started_s)
                reason = None
            except CameraLost as lost:
                reason = str(lost)
            except Exception as error:  # whatever one camera's data does to a library, the others go on
                reason = self.camera.scrubbed(f"{type(error).__name__}: {error}")
            if self._stopping.is_set():
                return
            if self._capture.recorded:
                if reason:
                    report_or_raise(
                        InputError(f"{self.name}: cannot be read to its end: {reason}."), self._on_error
                    )
                return
            # A server that is killed looks just like a stream that has ended.
            self._tell("down", reason or "the stream ended")
            steady = self.captured > before and time.monotonic() - tried_s > _BACK_OFF_S[-1]
            failures = 0 if steady else min(failures + 1, len(_BACK_OFF_S) - 1)
            self._stopping.wait(_BACK_OFF_S[failures])

    def _read_connection(self, started_s: float) -> None:
        first_time_s = None
        with closing(self._capture.frames(self._stopping)) as frames:
            for frame in frames:
                now_s, live = time.monotonic(), not self._capture.recorded
                if first_time_s is None:
                    first_time_s, self.path = frame.time_s, self._capture.path
                    self.reconnects += self.captured > 0
                elif live and self._heard_s:
                    self.period_s = 0.9 * (self.period_s or 0) + 0.1 * (now_s - self._heard_s)
                self._heard_s, self.period_s = now_s, self.period_s if live else None
                if self.state != "up":
                    self._tell("up", detail=f"{frame.size[1]}x{frame.size[0]} {frame.format}, by {self.path}")
                time_s = now_s - started_s if live else frame.time_s - first_time_s
                self._put(replace(frame, source=self.name, index=self.captured, time_s=time_s), live)

    def _watch(self) -> None:
        """The libraries' own timeouts come two or three times later than they are set."""
        limit_s = self.camera.timeout_s
        while not self._stopping.wait(_WATCH_S):
            if self._heard_s and not self._capture.recorded and time.monotonic() - self._heard_s > limit_s:
                if self.state == "up":
                    self._tell("down", f"no frame for {limit_s:g} s")
                self._drop_waiting()

    def _tell(self, state: State, reason: str = "", detail: str = "") -> None:
        with self._telling:
            changed, self.state, self.reason = state != self.state, state, reason
            if not changed:
                return
            if state == "up":
                log.info("%s is up: %s", self.name, detail)
            else:
                log.warning("%s is down: %s. It is tried again until it answers.", self.name, reason)
            for listener in self.listeners:
                listener(self.name, state, reason)


def camera_feeds(sources: Iterable[object], on_error: OnError | None = None) -> list[CameraFeed]:
    """Sources that would share a name, such as one URL with two logins, are numbered."""
    feeds: dict[str, CameraFeed] = {}
    for camera in (parse_camera(expanded(str(source))) for source in sources):
        numbered = (f"{camera.name} ({number})" for number in itertools.count(2))
        name = next(name for name in itertools.chain([camera.name], numbered) if name not in feeds)
        feeds[name] = CameraFeed(replace(camera, name=name), on_error)
    return list(feeds.values())


def _capture_for(camera: Camera) -> Capture:
    if camera.kind == "demo":
        from edge_yolo.media.cameras.demo import DemoCapture

        return DemoCapture(camera)
    needs_gstreamer = camera.kind in ("csi", "gst")
    if needs_gstreamer or is_jetson():
        from edge_yolo.media.cameras.gstreamer import GstCapture

        try:
            return GstCapture(camera)
        except SetupError as error:
            if needs_gstreamer:
                raise
            log.warning("%s Until then, %s is decoded on the CPU.", error, camera.name)
    from edge_yolo.media.cameras.pyav import AvCapture

    return AvCapture(camera)
