"""What a SOURCE means: images, folders, globs, video files and demo://."""

import dataclasses
import glob
import itertools
import math
import os
import re
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from pathlib import Path
from typing import Literal, NamedTuple

from edge_yolo.core.addresses import SCHEME, shown
from edge_yolo.core.errors import InputError
from edge_yolo.core.files import PathLike, unreadable
from edge_yolo.core.frame import Frame
from edge_yolo.core.log import log
from edge_yolo.core.spec import Size
from edge_yolo.media.images import IMAGE_SUFFIXES, image_size, read_pages
from edge_yolo.media.sampling import Sampler

VIDEO_SUFFIXES = frozenset({
    ".264", ".265", ".3gp", ".asf", ".avi", ".dav", ".divx", ".dv", ".f4v", ".m2t", ".m2v", ".mxf",
    ".qt", ".vob", ".y4m", ".flv", ".gif", ".h264", ".h265", ".hevc", ".m2ts", ".m4v",
    ".mjpeg", ".mjpg", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".ogv", ".ts", ".webm", ".wmv",
})  # fmt: skip
MEDIA_SUFFIXES = IMAGE_SUFFIXES | VIDEO_SUFFIXES
_NO_MEDIA_SUFFIXES = frozenset({
    ".cache", ".csv", ".db", ".engine", ".html", ".ini", ".json", ".jsonl", ".log", ".md", ".names", ".npy",
    ".onnx", ".pt", ".py", ".srt", ".txt", ".xml", ".yaml", ".yml", ".zip",
})  # fmt: skip

DEMO = "demo://"
DEMO_SECONDS = 5.0

OnError = Callable[[InputError], object]


@dataclasses.dataclass(frozen=True)
class Source:
    """One image or one clip."""

    name: str  # its frames' `source`; a path, except for the demo
    kind: Literal["image", "video", "demo"]


class SourceHeader(NamedTuple):
    """What a source's header says. None: unknown until it is read."""

    size: Size | None
    frame_count: int | None


Sources = PathLike | Iterable[PathLike | Source]


def frames(
    sources: Sources,
    on_error: OnError | None = None,
    duration_s: float | None = None,
    fps: float | Sampler | None = None,
) -> Generator[Frame, None, None]:
    """Every frame in order, read as it is asked for. `duration_s` ends each clip at that time of its own.

    `fps` keeps that many a second of each clip, with their own numbers; a Sampler also counts the rest.
    A bad source raises InputError, or goes to `on_error` while the rest are read.
    """
    sampler = fps if isinstance(fps, Sampler) else Sampler(fps)
    for source in expand(sources, on_error):
        try:
            yield from _read(source, duration_s, sampler)
        except InputError as error:
            report_or_raise(error, on_error)


def expand(sources: Sources, on_error: OnError | None = None) -> list[Source]:
    """Folders and globs as the files that they hold, sorted by name."""
    found = []
    for given in [sources] if isinstance(sources, str | os.PathLike | int) else sources:
        try:
            found += [given] if isinstance(given, Source) else _expand_one(given)
        except InputError as error:
            report_or_raise(error, on_error)
    return found


def outline(source: Source, duration_s: float | None = None, fps: float | None = None) -> SourceHeader:
    """Never fails: what is wrong with a source is reported when it is read."""
    if source.kind == "image":
        return SourceHeader(None, 1)
    if source.kind == "demo":
        from edge_yolo.media import scene

        return SourceHeader(scene.SIZE, round((duration_s or DEMO_SECONDS) * min(fps or math.inf, scene.FPS)))
    from edge_yolo.media.video_reader import VideoReader

    try:
        # Only a decoded frame tells whether the video is turned.
        with VideoReader(Path(source.name)) as reader, closing(reader.frames()) as read:
            return SourceHeader(next(read).size, reader.frame_count(duration_s, fps))
    except InputError:
        return SourceHeader(None, 0)


def is_name(source: object) -> bool:
    """A path, an address or a camera's number, as opposed to pixels."""
    return isinstance(source, str | os.PathLike | int)


def files_in(paths: Iterable[Path], suffixes: frozenset[str]) -> list[Path]:
    """Sorted, and without hidden files such as the ._photo.jpg that macOS leaves on a drive."""
    return sorted(
        path
        for path in paths
        if path.suffix.lower() in suffixes and path.name[0] != "." and not path.is_dir()
    )


def report_or_raise(error: InputError, on_error: OnError | None) -> None:
    if on_error is None:
        raise error
    on_error(error)


def _read(source: Source, duration_s: float | None, sampler: Sampler) -> Generator[Frame, None, None]:
    # The margin keeps a frame at exactly the limit out, however its time was rounded.
    end_s = (duration_s or (DEMO_SECONDS if source.kind == "demo" else math.inf)) - 1e-9
    if source.kind == "image":
        for page, pixels in enumerate(read_pages(source.name)):
            sampler.count(used=True)
            yield Frame((pixels,), source=source.name, index=page)
    elif source.kind == "demo":
        from edge_yolo.media.scene import scene_frames

        yield from sampler.thin(
            itertools.takewhile(lambda f: f.time_s < end_s, (f for f, _ in scene_frames()))
        )
    else:
        from edge_yolo.media.video_reader import VideoReader

        with VideoReader(Path(source.name)) as reader:
            yield from reader.frames(sampler, end_s)


def _expand_one(given: PathLike | int) -> list[Source]:
    if not is_name(given):
        raise InputError(f"A source arrived as {type(given).__name__}. Pass a path, a glob or {DEMO}.")
    text = str(given) if isinstance(given, int) else os.fspath(given)
    if text == DEMO:
        return [Source(DEMO, "demo")]
    if not text:
        raise InputError("A source is an empty word. Name an image, a folder or a video.")
    path = Path(text)
    try:
        # A path that exists is never a pattern, whatever brackets it holds.
        if os.path.isfile(text):  # noqa: PTH113 - Path's own test raises on a name that is too long
            return [_source_of(path)]
        if os.path.isdir(text):  # noqa: PTH112
            return _media(
                path.iterdir(), f"{path}: no images or videos here. For subfolders, pass '{path}/**'."
            )
        _refuse_live(text)
        if not re.search(r"[*?[]", text):
            path.stat()
            raise InputError(f"{text}: this is a pipe or a device. Save its contents to a file first.")
    except OSError as error:
        raise unreadable(shown(text), error) from None
    return _media(
        _matches(path.expanduser()), f"{shown(text)}: no image or video has this name or matches it."
    )


def _refuse_live(text: str) -> None:
    # A URL may hold a password, so only its scheme is repeated.
    scheme = SCHEME.match(text)
    if scheme or re.fullmatch(r"\d+|/dev/video\d+", text):
        raise InputError(
            f"{f'{scheme[0]}...' if scheme else text}: cameras are read only by detect, run, and "
            f"Detector.stream given a list. Here, pass an image, a folder, a glob, a video file or {DEMO}."
        )


def _matches(pattern: Path) -> Iterable[Path]:
    """Leading folders that exist are taken literally, as in 'shots [1]/*.jpg'."""
    root = next(folder for folder in pattern.parents if folder.is_dir())
    matched = glob.iglob(str(pattern.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
    return (root / match for match in matched)


def _media(paths: Iterable[Path], if_none: str) -> list[Source]:
    listed = list(paths)
    found = files_in(listed, MEDIA_SUFFIXES)
    if not found:
        raise InputError(if_none)
    unknown = frozenset(path.suffix.lower() for path in listed) - MEDIA_SUFFIXES - _NO_MEDIA_SUFFIXES
    if left_out := files_in(listed, unknown):
        more = f" and {len(left_out) - 1} more" if len(left_out) > 1 else ""
        log.warning(
            "%s%s: left out, for a suffix of no known image or video. Name a file to have it read.",
            left_out[0],
            more,
        )
    return [_source_of(path) for path in found]


def _source_of(path: Path) -> Source:
    suffix = path.suffix.lower()
    if suffix in MEDIA_SUFFIXES:
        return Source(str(path), "image" if suffix in IMAGE_SUFFIXES else "video")
    try:
        image_size(path)
    except InputError:
        return Source(str(path), "video")
    return Source(str(path), "image")
