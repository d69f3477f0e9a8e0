"""Annotated H.264 of each camera, in files of a bounded length that are named for when they begin."""

import itertools
import re
import threading
import time
from collections.abc import Container, Iterable
from functools import partial
from pathlib import Path

from edge_yolo.core.errors import InputError
from edge_yolo.core.files import file_identity, require_writable
from edge_yolo.core.spec import Size
from edge_yolo.media.video_writer import VideoWriter
from edge_yolo.service.config import SEGMENT_S
from edge_yolo.service.sinks.sink import FRAME_BACKLOG, VIDEO_FINISH_S, Outlet, Sink, Site
from edge_yolo.streaming.result import Result


class VideoSink(Sink):
    def __init__(
        self,
        folder: Path,
        segment_s: float = SEGMENT_S,
        keep: int | None = None,
        inputs: Iterable[Path] = (),
        persistent: bool = False,
        skipping: str | None = None,
    ) -> None:
        """`keep` is how many files each camera leaves. None keeps all. `inputs` are never deleted."""
        self._folder, self._persistent, self._skipping = folder, persistent, skipping
        self._recorder = partial(
            _Recorder, folder, segment_s=segment_s, keep=keep, spared=set(map(file_identity, inputs))
        )
        self._by_camera: dict[str, Outlet[Result]] = {}

    def open(self, stopping: threading.Event) -> None:
        require_writable(self._folder)
        super().open(stopping)

    def watch(self, site: Site) -> None:
        for camera in self._by_camera.keys() - site.cameras.keys():
            self._by_camera[camera].end(hurry=True)
            self._by_camera.pop(camera).join()
        for camera in (name for name in site.cameras if name not in (*self._by_camera, self._skipping)):
            recorder, name = self._recorder(site.plain_names[camera]), f"the video of {camera}"
            outlet = Outlet(
                name, recorder.write, FRAME_BACKLOG, recorder.close, VIDEO_FINISH_S, self._persistent
            )
            outlet.start(self._stopping)
            self._by_camera[camera] = outlet
        self.outlets = list(self._by_camera.values())

    def add(self, result: Result) -> None:
        if outlet := self._by_camera.get(result.camera):
            outlet.put(result, lambda: not result.live)


class _Recorder:
    def __init__(
        self, folder: Path, stem: str, segment_s: float, keep: int | None, spared: Container[object]
    ) -> None:
        self._spared = spared
        self._folder, self._stem, self._segment_s, self._keep = folder, stem, segment_s, keep
        self._writer: VideoWriter | None = None
        self._start_s = 0.0
        self._size: Size | None = None

    def write(self, result: Result) -> None:
        frame = result.frame
        if frame.size != self._size or frame.time_s - self._start_s >= self._segment_s:
            self.close()
        if self._writer is None:
            self._delete_oldest()
            self._writer = VideoWriter(self._free_path(result.timestamp))
            self._start_s, self._size = frame.time_s, frame.size
        try:
            self._writer.write(result.draw(), frame.time_s - self._start_s)
        except InputError:
            path, self._writer = self._writer.path, None
            if path.is_file() and not path.stat().st_size:
                path.unlink()
            raise

    def close(self) -> None:
        writer, self._writer = self._writer, None
        if writer:
            writer.close()

    def _free_path(self, timestamp: float | None) -> Path:
        """A board with no battery starts each day at the same time, so a name may be taken."""
        stem = f"{self._stem}-{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime(timestamp))}"
        names = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
        return next(path for name in names if not (path := self._folder / f"{name}.mp4").exists())

    def _delete_oldest(self) -> None:
        if self._keep is None:
            return
        ours = re.compile(rf"{re.escape(self._stem)}-(\d{{8}}T\d{{6}})Z(?:_(\d+))?\.mp4")
        try:
            found = [
                (at[1], int(at[2] or 1), path)
                for path in self._folder.iterdir()
                if (at := ours.fullmatch(path.name)) and file_identity(path) not in self._spared
            ]
            for *_, path in sorted(found, reverse=True)[self._keep - 1 :]:
                path.unlink()
        except OSError as error:
            raise InputError(f"{self._folder}: old videos cannot be deleted: {error.strerror}.") from None
