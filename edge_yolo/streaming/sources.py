"""The one way from what a user names as a source to the feeds that read it."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from edge_yolo.core.errors import InputError
from edge_yolo.core.frame import Frame
from edge_yolo.media.cameras.camera import is_live
from edge_yolo.media.sampling import Sampler, Timeline
from edge_yolo.media.sources import OnError, Source, SourceHeader, frames, is_name, outline
from edge_yolo.streaming.feeds import Feed, RecordedFeed

if TYPE_CHECKING:
    from edge_yolo.media.clips import Clips

FILES = "files"  # the name of the feed that reads all recorded sources, one after another


class FileFeed(RecordedFeed):
    """Images and videos. With a `name`, it stands for a camera, and its frames bear that name."""

    def __init__(
        self,
        files: Sequence[Source],
        on_error: OnError | None,
        duration_s: float | None,
        name: str | None = None,
    ) -> None:
        self.files, self._duration_s = files, duration_s
        self._clips: Clips | None = None
        read = frames(files, on_error, duration_s, sampler := Sampler())
        named = (replace(frame, source=name) for frame in read) if name else read
        super().__init__(named, name or FILES, sampler)

    def clips(self, keep_s: float) -> "Clips | None":
        from edge_yolo.media.clips import FileClips

        if [file.kind for file in self.files] == ["video"] and not self._clips:
            self._clips = FileClips(Path(self.files[0].name))
        return self._clips

    @cached_property
    def outlines(self) -> list[SourceHeader]:
        return [outline(file, self._duration_s, self.fps) for file in self.files]


def feeds_of(sources: Any, on_error: OnError | None = None, duration_s: float | None = None) -> list[Feed]:
    """A feed for each camera, and one for all the rest: paths, globs, arrays and Frames."""
    listed = [sources] if is_name(sources) or _is_picture(sources) else sources
    if not isinstance(listed, list | tuple | set):
        # A camera loop often reuses its array, and would overwrite frames that are still in flight.
        return [_mixed_feed(listed, on_error, Frame.copy)]
    feeds: list[Feed] = []
    if cameras := list(filter(is_live, listed)):
        from edge_yolo.streaming.camera_feed import camera_feeds

        feeds += camera_feeds(cameras, on_error)
    rest = [source for source in listed if not is_live(source)]
    if rest and all(isinstance(source, Source) for source in rest):
        feeds.append(FileFeed(rest, on_error, duration_s))
    elif rest or not feeds:
        feeds.append(_mixed_feed(rest, on_error, lambda frame: frame))
    return feeds


def frame_sizes(feed: Feed) -> list[tuple[int, int] | None]:
    """Of each of its sources. None where that is not known until frames come."""
    if isinstance(feed, FileFeed):
        return [found.size for found in feed.outlines if found.frame_count != 0]
    return [feed.size]


def _is_picture(source: Any) -> bool:
    """An array of four dimensions is several pictures."""
    is_array = hasattr(source, "__array_interface__") or hasattr(source, "__cuda_array_interface__")
    return isinstance(source, Frame) or (is_array and getattr(source, "ndim", 3) < 4)


def _mixed_feed(sources: Iterable[Any], on_error: OnError | None, keep: Callable[[Frame], Frame]) -> Feed:
    def read() -> Iterator[Frame]:
        timeline = Timeline(sampler)
        for index, source in enumerate(sources):
            if isinstance(source, str | os.PathLike):
                yield from frames([source], on_error, None, sampler)
            elif not isinstance(source, Frame):
                if sampler.fps:
                    raise InputError("fps needs each picture's time. Pass Frames with a time_s, not arrays.")
                yield keep(replace(Frame.from_array(source), index=index))
            elif timeline.take(source.time_s) is not None:
                yield keep(source)

    sampler = Sampler()
    return RecordedFeed(read(), FILES, sampler)
