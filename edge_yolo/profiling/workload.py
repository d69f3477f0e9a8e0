"""What is profiled: the sources, repeated for as long as needed, and the feeds that set their pace."""

import itertools
import threading
import time
from collections.abc import Generator, Iterable
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

from edge_yolo.core.errors import InputError
from edge_yolo.core.frame import Frame
from edge_yolo.core.spec import Size
from edge_yolo.media import scene
from edge_yolo.media.cameras.camera import is_live
from edge_yolo.media.sampling import Sampler
from edge_yolo.media.sources import OnError, Source, expand, frames, is_name, outline, report_or_raise
from edge_yolo.streaming.camera_feed import camera_feeds
from edge_yolo.streaming.feeds import Feed

_SCENE_SIZE, _SCENE_FRAMES = (1080, 1920), 4
_STILLS_PERIOD_S = 1 / 30


class Workload:
    """Cameras, files, and frames in memory. With none, the built-in scene at 1080p. Serves one profile."""

    def __init__(self, sources: Any = None, on_error: OnError | None = None) -> None:
        given = list(sources) if isinstance(sources, list | tuple) else [] if sources is None else [sources]
        named = [source for source in given if is_name(source)]
        self._on_error, self._reported = on_error, set[Source]()
        self.sampler = Sampler()  # its `on_gpu` has videos decoded as `detect` would
        self.cameras = camera_feeds(filter(is_live, named))
        self.files = expand([source for source in named if not is_live(source)], on_error)
        self._held = [
            source if isinstance(source, Frame) else Frame.from_array(source)
            for source in given
            if not is_name(source)
        ]
        self.names = [feed.name for feed in self.cameras] + [str(name) for name in named if not is_live(name)]
        self.names += ["frames in memory"] if self._held else []
        self._is_built_in = not given
        if not given:
            self._held = [frame for frame, _ in scene.scene_frames(count=_SCENE_FRAMES, size=_SCENE_SIZE)]
            self.names = ["the built-in scene"]
        if self.has_recordings or not self.cameras:
            with closing(self.recorded()) as read:
                next(read)  # before a build that may take minutes

    @property
    def has_recordings(self) -> bool:
        return bool(self.files or self._held)

    @property
    def sizes(self) -> list[Size | None]:
        """Of each source's frames, where that is known beforehand."""
        outlines = [found for found in map(outline, self.files) if found.frame_count != 0]
        recorded = [found.size for found in outlines] + [frame.size for frame in self._held]
        return recorded + [feed.camera.size for feed in self.cameras]

    def only_clip(self) -> Source:
        """To be played as cameras. With no source, the built-in one."""
        if self._is_built_in:
            return Source("demo://", "demo")
        if self.cameras or self._held or [file.kind for file in self.files] not in (["video"], ["demo"]):
            raise InputError(
                "cameras needs one video file to play. Record a minute of a camera, and name that."
            )
        return self.files[0]

    def recorded(self) -> Generator[Frame, None, None]:
        """Every recording in turn."""
        return self._repeated(self._held, self.files)

    def as_cameras(self) -> list[Generator[Frame, None, None]]:
        """Each video is a camera. So are all the images together, and all the frames in memory."""
        groups = [[file] for file in self.files if file.kind != "image"]
        groups.append([file for file in self.files if file.kind == "image"])
        cameras = [self._repeated([], files) for files in groups if any(map(self._gives_a_frame, files))]
        return cameras + ([self._repeated(self._held, [])] if self._held else [])

    def _gives_a_frame(self, file: Source) -> bool:
        with closing(frames([file], partial(self._report_once, file))) as read:
            return next(read, None) is not None

    def _repeated(self, held: list[Frame], files: list[Source]) -> Generator[Frame, None, None]:
        """Round and round. Files are read again each time, and their frames say how long that took."""
        while True:
            yield from held
            any_read, asked_s = False, time.monotonic()
            for file in files:
                with closing(frames([file], partial(self._report_once, file), None, self.sampler)) as read:
                    for frame in read:
                        yield replace(frame, decode_s=time.monotonic() - asked_s)
                        any_read, asked_s = True, time.monotonic()
            if not (any_read or held):
                raise InputError("No source gives a frame, so there is nothing to profile.")

    def _report_once(self, file: Source, error: InputError) -> None:
        if file not in self._reported:
            self._reported.add(file)
            report_or_raise(error, self._on_error)


class _Replay(Feed):
    """A recording that the scheduler treats as a camera, so that it queues no frame behind another."""

    def __init__(self, recorded: Generator[Frame, None, None]) -> None:
        super().__init__("recordings")
        self.state, self.period_s, self._recorded = "up", 0.0, recorded


class LockstepFeed(_Replay):
    """Reads a frame only when asked, so that none grows old in a queue or shares the cores with the next."""

    def __init__(self, recorded: Generator[Frame, None, None]) -> None:
        super().__init__(recorded)
        self._asked = threading.Semaphore(0)

    def ask(self) -> None:
        self._asked.release()

    def stop(self) -> None:
        super().stop()
        self.ask()

    def _read(self) -> None:
        with closing(self._recorded) as recorded:
            while self._asked.acquire() and not self._stopping.is_set():
                self._put(next(recorded), live=False)


class PacedFeed(_Replay):
    """Gives a frame at each tick, wanted or not. With no `fps`, the ticks are the recording's own."""

    def __init__(self, recorded: Generator[Frame, None, None], fps: float | None) -> None:
        super().__init__(recorded)
        self._fps = fps

    def _read(self) -> None:
        due_s = time.monotonic()
        with closing(self._recorded) as recorded:
            for frame, period_s in self._with_periods(recorded):
                self.period_s = period_s
                self._put(frame, live=True)
                # A camera does not wait for a slow decoder, so the ticks that passed meanwhile are lost.
                missed = max(int((time.monotonic() - due_s) / period_s) - 1, 0)
                with self._changed:
                    self.captured, self.dropped = self.captured + missed, self.dropped + missed
                due_s += (missed + 1) * period_s
                if self._stopping.wait(due_s - time.monotonic()):
                    return

    def _with_periods(self, recorded: Iterable[Frame]) -> Iterable[tuple[Frame, float]]:
        if self._fps:
            yield from zip(recorded, itertools.repeat(1 / self._fps))
        period_s, before_s = _STILLS_PERIOD_S, float("inf")
        for frame in recorded:
            period_s = frame.time_s - before_s if frame.time_s > before_s else period_s
            before_s = frame.time_s
            yield frame, period_s
