"""Events' snapshots and clips: their files' names, their retention, and the making of clips.

A clip is cut from the camera's own packets where it has any, and otherwise encoded from frames.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from edge_yolo.core.files import replacing
from edge_yolo.media.clips import Clips
from edge_yolo.media.images import small_jpeg
from edge_yolo.media.video_writer import VideoWriter
from edge_yolo.service.config import ClipConfig
from edge_yolo.service.events.database import Record
from edge_yolo.service.retention import Limits, Retention
from edge_yolo.service.sinks.sink import FRAME_BACKLOG, VIDEO_FINISH_S, Outlet
from edge_yolo.streaming.feeds import Feed
from edge_yolo.streaming.result import Result

_SUFFIXES = {"snapshots": "jpg", "clips": "mp4"}
_LATE_S = 5.0  # a vanished object's exit is told some seconds after it happened
_BEHIND_S = 10.0  # how far the writer may fall behind the packets
_OVERDUE_S = 2.0  # after which a silent camera's clip is cut as it is
_MAX_DUE = 16
_FRAME_S = 1 / 16  # the least between frames of a clip that has to be encoded
_POLL_S = 0.02


def file_name(kind: str, plain_name: str, event: Record) -> str:
    """From the store's folder. The id keeps names apart on a board that starts each day at the same time."""
    day, moment = time.strftime("%Y-%m-%d %Y%m%dT%H%M%SZ", time.gmtime(event["timestamp"])).split()
    return f"{kind}/{day}/{plain_name}-{moment}-{event['id'][:8]}.{_SUFFIXES[kind]}"


class EventFiles:
    """Safe on any thread."""

    def __init__(self, folder: Path, limits: Limits) -> None:
        self._folder, self._lock = folder, threading.Lock()
        self._retention = Retention(folder, "events", limits, on_delete=self._remove_if_empty)
        self._writing: list[Path] = []

    def write(self, name: str, write: Callable[[Path], object]) -> None:
        path = self._folder / name
        with self._lock:
            self._retention.begin(path)
            self._writing.append(path.parent)
        try:
            write(path)
        finally:
            with self._lock:
                self._writing.remove(path.parent)
                self._retention.finish(path)

    def tidy(self) -> None:
        with self._lock:
            self._retention.tidy()

    def close(self) -> None:
        with self._lock:
            self._retention.close()

    def _remove_if_empty(self, deleted: Path) -> None:
        if deleted.parent not in self._writing:
            with suppress(OSError):
                deleted.parent.rmdir()


@dataclass(eq=False)
class _Camera:
    feed: Feed
    packets: Clips | None
    frames: deque[tuple[float, bytes]] = field(default_factory=deque)  # JPEG, while there are no packets


@dataclass(eq=False)
class _Clip:
    name: str
    camera: _Camera
    connection: int
    at_s: float  # of its first event, on the camera's clock
    start_s: float
    end_s: float
    deadline_s: float  # on the monotonic clock
    frames: list[tuple[float, bytes]] = field(default_factory=list)


class ClipMaker:
    """One thread follows the cameras, so that it misses no frame while the other writes a clip."""

    def __init__(self, files: EventFiles, config: ClipConfig) -> None:
        self._files, self._before_s, self._after_s = files, config.before_s, config.after_s
        self._keep_s = config.before_s + 3 * config.after_s + _LATE_S
        self._cameras: dict[str, _Camera] = {}
        self._waiting: list[_Clip] = []  # for their last seconds
        self._due: deque[_Clip] = deque()
        self._lock = threading.Lock()
        self._follower: Outlet[tuple[_Camera, Result]] = Outlet(
            "event clips' frames", self._follow, FRAME_BACKLOG, grace_s=VIDEO_FINISH_S, thinning=True
        )
        self._writer: Outlet[None] = Outlet(
            "event clips", lambda _: None, 1, self._finish, VIDEO_FINISH_S, idle=self._write_due
        )
        self.outlets: list[Outlet[Any]] = [self._writer, self._follower]

    def watch(self, feeds: Sequence[Feed]) -> None:
        earlier = {camera.feed: camera for camera in self._cameras.values()}
        self._cameras = {
            feed.name: earlier.get(feed) or _Camera(feed, feed.clips(self._keep_s + _BEHIND_S))
            for feed in feeds
        }
        self._release(lambda clip: clip.camera.feed not in feeds)

    def clip_for(self, moment: Result, time_s: float, new_name: str) -> str:
        """Events within `after_s` of a clip's first share it, or a crowd would store each second often."""
        camera, start_s, end_s = self._cameras[moment.camera], time_s - self._before_s, time_s + self._after_s
        deadline_s = time.monotonic() + self._after_s + _OVERDUE_S if moment.live else float("inf")
        with self._lock:
            for clip in self._waiting:
                unbroken = (clip.camera, clip.connection) == (camera, moment.connection)
                if unbroken and abs(time_s - clip.at_s) <= self._after_s:
                    clip.start_s, clip.end_s = min(clip.start_s, start_s), max(clip.end_s, end_s)
                    clip.deadline_s = deadline_s
                    return clip.name
            self._waiting.append(
                _Clip(new_name, camera, moment.connection, time_s, start_s, end_s, deadline_s)
            )
        return new_name

    def add(self, result: Result) -> None:
        if camera := self._cameras.get(result.camera):
            while not result.live and len(self._due) > _MAX_DUE // 2 and not self._writer.stopping.is_set():
                self._writer.raise_failure()
                time.sleep(_POLL_S)
            self._follower.put((camera, result), lambda: not result.live)

    def _follow(self, item: tuple[_Camera, Result]) -> None:
        camera, frame = item[0], item[1].frame
        is_raw = not (camera.packets and camera.packets.available)
        if is_raw and (not camera.frames or frame.time_s - camera.frames[-1][0] >= _FRAME_S):
            jpeg = small_jpeg(frame.bgr())
            with self._lock:
                camera.frames.append((frame.time_s, jpeg))
        self._release(lambda clip: clip.camera is camera and clip.end_s <= frame.time_s)
        with self._lock:
            while camera.frames and camera.frames[0][0] < frame.time_s - self._keep_s:
                camera.frames.popleft()

    def _release(self, is_due: Callable[[_Clip], bool]) -> None:
        with self._lock:
            for clip in list(filter(is_due, self._waiting)):
                self._waiting.remove(clip)
                clip.frames = [at for at in clip.camera.frames if clip.start_s <= at[0] <= clip.end_s]
                self._due.append(clip)
            while len(self._due) > _MAX_DUE + len(self._cameras):
                self._due.popleft()
                self._writer.dropped += 1
                self._writer.health.fail("it cannot keep up, and skips its oldest clips")

    def _write_due(self) -> None:
        self._release(lambda clip: clip.deadline_s < time.monotonic())
        while self._due and not self._writer.failure:
            with self._lock:
                clip = self._due.popleft()
            self._writer.attempt(self._write, clip)

    def _finish(self) -> None:
        while self._follower.pending and not self._follower.failure:
            time.sleep(_POLL_S)
        self._release(lambda clip: True)
        self._write_due()

    def _write(self, clip: _Clip) -> None:
        def write(path: Path) -> None:
            packets = clip.camera.packets
            if packets and packets.cut(path, clip.start_s, clip.end_s, clip.at_s):
                return
            if not clip.frames:
                self._writer.dropped += 1
                return
            with replacing(path) as scratch, VideoWriter(scratch) as video:
                for time_s, jpeg in clip.frames:
                    picture = cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR)
                    video.write(np.asarray(picture, np.uint8), time_s - clip.frames[0][0])

        self._files.write(clip.name, write)
