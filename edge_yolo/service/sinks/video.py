"""Annotated H.264 of each camera, in files of a bounded length that are named for when they begin."""

import os
import re
import threading
import time
from collections.abc import Container, Iterable
from contextlib import suppress
from pathlib import Path

from edge_yolo.core.errors import InputError
from edge_yolo.core.files import file_identity, free_name, require_writable, unwritable
from edge_yolo.media.video_writer import VideoWriter, playable_s, written_by_us
from edge_yolo.service.config import SEGMENT_S, Encoding
from edge_yolo.service.retention import Limits, Retention
from edge_yolo.service.sinks.footage import Footage, drawn
from edge_yolo.service.sinks.sink import FRAME_BACKLOG, VIDEO_FINISH_S, Outlet, Sink, Site
from edge_yolo.streaming.result import Result

RETRY_S = 2.0

_WHOLE = 0.95  # of a segment: files are cut at frames, so few have just its length
_DELETING = "deleting"  # a key of Health


class VideoSink(Sink):
    def __init__(
        self,
        folder: Path,
        segment_s: float = SEGMENT_S,
        keep: int | None = None,
        inputs: Iterable[Path] = (),
        persistent: bool = False,
        skipping: str | None = None,
        encoding: Encoding | None = None,
    ) -> None:
        """`keep` is how many whole files each camera leaves. None keeps all. `inputs` are never deleted."""
        self._folder, self._persistent, self._skipping = folder, persistent, skipping
        self._segment_s, self._keep, self._encoding = segment_s, keep, encoding or Encoding()
        self._spared = set(map(file_identity, inputs))
        self._by_camera: dict[str, _Recorder] = {}

    def open(self, stopping: threading.Event) -> None:
        require_writable(self._folder)
        super().open(stopping)

    def watch(self, site: Site) -> None:
        self._spared |= {
            file_identity(file.name) for feed in site.feeds for file in getattr(feed, "files", ())
        }
        for camera in self._by_camera.keys() - site.cameras.keys():
            self._by_camera[camera].outlet.end(hurry=True)
            self._by_camera.pop(camera).outlet.join()
        for camera in (name for name in site.cameras if name not in (*self._by_camera, self._skipping)):
            stem, footage = site.plain_names[camera], Footage(f"the video of {camera}", self._encoding)
            recorder = _Recorder(footage, self._folder, stem, self._segment_s, self._keep, self._spared)
            recorder.outlet.persistent = self._persistent
            recorder.outlet.start(self._stopping)
            self._by_camera[camera] = recorder
        self.outlets = [recorder.outlet for recorder in self._by_camera.values()]

    def add(self, result: Result) -> None:
        if recorder := self._by_camera.get(result.camera):
            recorder.footage.offer(result, recorder.outlet, patient=not result.live)


class _Recorder:
    def __init__(
        self,
        footage: Footage,
        folder: Path,
        stem: str,
        segment_s: float,
        keep: int | None,
        spared: Container[object],
    ) -> None:
        self.footage = footage
        self.outlet = Outlet(
            footage.name, self.write, FRAME_BACKLOG, self.close, VIDEO_FINISH_S, thinning=True
        )
        self._folder, self._stem, self._segment_s, self._keep = folder, stem, segment_s, keep
        self._retention = Retention(
            folder,
            f"{stem}.video",
            Limits(files=keep),
            spared=spared,
            share_of=lambda path: self._share(playable_s(path)),
            unlisted=self._unlisted,
        )
        self._writer: VideoWriter | None = None
        self._start_s = self._covered_s = self._retry_s = 0.0
        self._last: tuple[float, int, tuple[int, int]] = (0, 0, (0, 0))  # time, connection and size
        self._cause = ""

    def write(self, result: Result) -> None:
        if time.monotonic() < self._retry_s:
            raise InputError(self._cause)
        try:
            self._write(result)
        except InputError as error:
            self._cause, self._retry_s = str(error), time.monotonic() + RETRY_S
            with suppress(InputError):
                self._finish(sound=False)
            raise

    def close(self) -> None:
        try:
            self._finish()
        finally:
            self._retention.close()

    def _write(self, result: Result) -> None:
        frame, (last_s, connection, last_size) = result.frame, self._last
        size = self.footage.size_for(frame)
        self._last = frame.time_s, result.connection, size
        if self._writer:
            if frame.time_s > last_s and result.connection == connection:  # an outage is no footage
                self._covered_s += frame.time_s - last_s
            replaced = frame.time_s < last_s  # by another camera, whose time starts again
            gone = not self._writer.path.exists()
            if replaced or gone or size != last_size or frame.time_s - self._start_s >= self._segment_s:
                self._finish()
        if self._writer:
            self._retention.require_room()
        else:
            self._tidy()
            self._retention.begin(path := self._free_path(result.timestamp))
            self._writer = VideoWriter(path, hardware=self.footage.encoding.encoder == "auto")
            self._start_s, self._covered_s = frame.time_s, 0.0
            _create(path)
        self._writer.write(drawn(result, size), frame.time_s - self._start_s)

    def _finish(self, sound: bool = True) -> None:
        """Unless all went well, the file is read to see how much of it plays."""
        writer, self._writer = self._writer, None
        if writer:
            share = None
            try:
                writer.close()
                share = self._share(max(self._covered_s, 1e-3)) if sound else None
            finally:
                self._retention.finish(writer.path, share)
                self._tidy()

    def _tidy(self) -> None:
        """An old file that will not go is a fault, but no reason to stop recording."""
        try:
            self._retention.tidy()
            self.outlet.health.recover(_DELETING, at_once=True)
        except InputError as error:
            self.outlet.health.fail(str(error), _DELETING)

    def _share(self, seconds: float) -> float:
        return 1.0 if seconds >= _WHOLE * self._segment_s else seconds / self._segment_s

    def _free_path(self, timestamp: float | None) -> Path:
        """A board with no battery starts each day at the same time, so a name may be taken."""
        stem = f"{self._stem}-{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime(timestamp))}"
        stem = free_name(stem, "_{}", lambda name: os.path.lexists(self._folder / f"{name}.mp4"))
        return self._folder / f"{stem}.mp4"

    def _unlisted(self, listed: Container[str]) -> list[Path]:
        """Recordings that no journal lists have only their names to give their order."""
        ours = re.compile(rf"{re.escape(self._stem)}-(\d{{8}}T\d{{6}})Z(?:_(\d+))?\.mp4")
        found = [
            (at[1], int(at[2] or 1), path)
            for path in (self._folder.iterdir() if self._keep else ())
            if (at := ours.fullmatch(path.name)) and path.name not in listed and written_by_us(path)
        ]
        return [path for *_, path in sorted(found)]


def _create(path: Path) -> None:
    try:
        path.touch(exist_ok=False)
    except OSError as error:
        raise unwritable(path, error) from None
