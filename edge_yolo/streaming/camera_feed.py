"""A camera that is kept connected: a watchdog, back-off and reconnection."""

import atexit
import threading
import time
from collections.abc import Generator, Iterable
from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING
from weakref import WeakSet

from edge_yolo.core.addresses import expanded
from edge_yolo.core.errors import InputError, SetupError
from edge_yolo.core.files import free_name
from edge_yolo.core.frame import Frame
from edge_yolo.core.log import log
from edge_yolo.media.cameras.camera import (
    RTSP_REQUESTS,
    Camera,
    CameraLost,
    Capture,
    LoginRefused,
    SinglePicture,
    parse_camera,
)
from edge_yolo.media.cameras.intake import Intake
from edge_yolo.media.sampling import Sampler
from edge_yolo.media.sources import OnError, report_or_raise
from edge_yolo.streaming.feeds import Feed, State
from edge_yolo.system.machine import is_jetson

if TYPE_CHECKING:
    from edge_yolo.media.clips import Clips

# Short at its longest, so that a camera is seen again within five seconds of its return.
_BACK_OFF_S = (0.1, 0.25, 0.5, 1.0, 1.5)
# Hikvision locks an account for half an hour after seven refused logins.
_LOGIN_BACK_OFF_S = (120, 300, 900, 1800)
_WATCH_S = 0.2
_MOST_REASONS = 10  # logged in one outage

_feeds: "WeakSet[CameraFeed]" = WeakSet()


@atexit.register
def _wait_for_readers() -> None:
    """While FFmpeg waits for a camera it calls into Python, which crashes once the interpreter is gone."""
    for feed in (feeds := list(_feeds)):
        feed.stop()
    for feed in feeds:
        feed.join(time.monotonic() + (RTSP_REQUESTS + 1) * feed.camera.connect_s)


class CameraFeed(Feed):
    """Frames are numbered as they arrive, so a gap is a skip or a drop. Time counts from the feed's start."""

    is_camera = True

    def __init__(self, camera: Camera, on_error: OnError | None = None) -> None:
        """`on_error` matters only if the address turns out to be a recording, and that breaks off."""
        super().__init__(camera.name, Sampler(camera.fps))
        self.camera, self.size = camera, camera.size
        self._intake = Intake(self._sampler)
        self._capture, self._on_error = _capture_for(camera, self._intake), on_error
        self.period_s, self.path = 0.0, self._capture.path
        self._state_lock, self._reasons_told = threading.RLock(), set[str]()
        _feeds.add(self)
        self._threads.append(threading.Thread(target=self._watch, name="edge-yolo-watchdog", daemon=True))

    def clips(self, keep_s: float) -> "Clips":
        from edge_yolo.media.clips import PacketRing

        with self._state_lock:
            ring = self._intake.ring = self._intake.ring or PacketRing(keep_s, self._intake.clock)
            ring.keep_s = max(ring.keep_s, keep_s)
        return ring

    def _read(self) -> None:
        self._intake.started_s, failures, refusals = time.monotonic(), 0, 0
        while not self._stopping.is_set():
            before, tried_s = self.captured, time.monotonic()
            lost = self._try_connection()
            if self._stopping.is_set():
                return
            if self._capture.recorded:
                if lost:
                    error = InputError(f"{self.name}: cannot be read to its end: {lost}.")
                    report_or_raise(error, self._on_error)
                return
            steady = self.captured > before and time.monotonic() - tried_s > _BACK_OFF_S[-1]
            failures = 0 if steady else min(failures + 1, len(_BACK_OFF_S) - 1)
            refusals, wait_s = 0 if self.captured > before else refusals, _BACK_OFF_S[failures]
            # A server that is killed looks just like a stream that has ended.
            reason = str(lost or "the stream ended")
            if isinstance(lost, LoginRefused):
                wait_s, refusals = _LOGIN_BACK_OFF_S[min(refusals, len(_LOGIN_BACK_OFF_S) - 1)], refusals + 1
                reason += f". So that the camera does not lock, the next try is in {wait_s / 60:g} minutes"
            self._set_state("down", reason)
            self._stopping.wait(wait_s)

    def _try_connection(self) -> CameraLost | None:
        try:
            try:
                self._read_connection()
            except SinglePicture:
                from edge_yolo.media.cameras.snapshots import SnapshotCapture

                self._capture = SnapshotCapture(self.camera, self._intake)
                self._read_connection()
        except CameraLost as lost:
            return lost.with_traceback(None)  # which holds the connection's pipeline
        except Exception as error:  # whatever one camera's data does to a library, the others go on
            return CameraLost(self.camera.scrubbed(f"{type(error).__name__}: {error}"))
        return None

    def _read_connection(self) -> None:
        last_s = None
        with closing(self._capture.frames(self._stopping)) as frames:
            for frame in frames:
                live, self.path = not self._capture.recorded, self._capture.path
                if last_s is None:
                    self.reconnects += self.captured > 0
                elif live:
                    self.period_s = 0.9 * (self.period_s or 0) + 0.1 * (frame.time_s - last_s)
                last_s, self.period_s = frame.time_s, self.period_s if live else None
                if self.state != "up":
                    self._set_state(
                        "up", detail=f"{frame.size[1]}x{frame.size[0]} {frame.format}, by {self.path}"
                    )
                if overtaken := self._intake.overtaken:
                    self._intake.overtaken = 0
                    with self._changed:
                        self.captured, self.dropped = self.captured + overtaken, self.dropped + overtaken
                self._put(replace(frame, source=self.name), live)

    def _watch(self) -> None:
        """The libraries' own timeouts come two or three times later than they are set."""
        limit_s, intake = self.camera.timeout_s, self._intake
        while not self._stopping.wait(_WATCH_S):
            heard_s = intake.heard_s
            if heard_s and not self._capture.recorded and time.monotonic() - heard_s > limit_s:
                if self.state == "up":
                    self._set_state("down", f"no frame for {limit_s:g} s")
                intake.take_next()
                self._drop_waiting()

    def _set_state(self, state: State, reason: str = "", detail: str = "") -> None:
        with self._state_lock:
            changed, self.state, self.reason = state != self.state, state, reason
            if state == "up":
                self._reasons_told.clear()
                log.info("%s is up: %s", self.name, detail)
            elif reason not in self._reasons_told and len(self._reasons_told) < _MOST_REASONS:
                self._reasons_told.add(reason)
                log.warning("%s is down: %s. It is tried again until it answers.", self.name, reason)
            try:
                for listener in self.listeners if changed else ():
                    listener(self.name, state, reason)
            except Exception as error:  # the caller's own fault, and none of the camera's
                self.failure = self.failure or error
                self.stop()


def camera_feeds(
    sources: Iterable[object], on_error: OnError | None = None, fps: float | None = None
) -> list[CameraFeed]:
    """Sources that would share a name, such as one URL with two logins, are numbered."""
    feeds: dict[str, CameraFeed] = {}
    for camera in (parse_camera(expanded(str(source))) for source in sources):
        name = free_name(camera.name, " ({})", feeds.get)
        feeds[name] = CameraFeed(replace(camera, name=name, fps=fps), on_error)
    return list(feeds.values())


def _capture_for(camera: Camera, intake: Intake) -> Capture:
    if camera.kind == "demo":
        return DemoCapture(camera, intake)
    needs_gstreamer = camera.kind in ("csi", "gst")
    if needs_gstreamer or is_jetson():
        from edge_yolo.media.cameras.gstreamer import GstCapture

        try:
            return GstCapture(camera, intake)
        except SetupError as error:
            if needs_gstreamer:
                raise
            log.warning("%s Until then, %s is decoded on the CPU.", error, camera.name)
    from edge_yolo.media.cameras.pyav import AvCapture

    return AvCapture(camera, intake)


class DemoCapture:
    """`demo://live`: the built-in scene at a camera's pace, without end."""

    path = "the built-in scene"
    recorded = False

    def __init__(self, camera: Camera, intake: Intake) -> None:
        self._camera, self._intake = camera, intake

    def frames(self, stopping: threading.Event) -> Generator[Frame, None, None]:
        from edge_yolo.media import scene

        options, due_s = self._camera.options, time.monotonic()
        for frame, _ in scene.scene_frames(int(options.get("seed", 0)), size=self._camera.size or scene.SIZE):
            if stopping.wait(due_s - time.monotonic()):
                return
            if admitted := self._intake.picture(None, recorded=False):
                yield replace(frame, index=admitted.number, time_s=admitted.time_s)
            due_s = max(due_s + 1 / int(options.get("fps", scene.FPS)), time.monotonic())
