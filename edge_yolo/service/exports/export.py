"""What the exports share: their sink, and the names of the files that they make of each frame."""

import itertools
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from edge_yolo.core.files import PathLike, unwritable
from edge_yolo.core.outputs import OutputKind
from edge_yolo.media.sources import Source
from edge_yolo.service.sinks.sink import FRAME_BACKLOG, VIDEO_FINISH_S, Outlet, Sink, plain_names
from edge_yolo.streaming.result import Result

_MAX_STEM_BYTES = 220  # leaves room for our additions in a file name's 255


class Export(Sink):
    """Results come to `write` in the order in which the sources are read, on a thread of the export's own."""

    def __init__(
        self, name: str, replaces: Iterable[tuple[PathLike, OutputKind]], backlog: int = FRAME_BACKLOG
    ) -> None:
        """`replaces` are the files that it may write or delete, for the caller to check."""
        self.replaces = list(replaces)
        self.outlets = [Outlet(name, self.write, backlog, self.finish, VIDEO_FINISH_S)]

    def add(self, result: Result) -> None:
        self.outlets[0].put(result, lambda: not result.live)

    def write(self, result: Result) -> None:
        raise NotImplementedError

    def finish(self) -> None:
        """Called after the last result, however the run ends."""


class FrameNames:
    """An image keeps its stem. A frame of a video or camera gets its number too, as in drive_000120."""

    def __init__(self, files: Sequence[Source], cameras: Iterable[str]) -> None:
        self.stills = {file.name for file in files if file.kind == "image"}
        wanted = {file.name: stem_of(file) for file in sorted(files, key=lambda file: file.kind != "image")}
        self._stems: dict[str, str] = {}
        taken: set[str] = set()  # without case, as memory cards and Windows compare names
        numbers: dict[str, Iterator[int]] = {}
        for source, natural in (wanted | plain_names(cameras)).items():
            stem = natural
            while (key := self._key(stem, source in self.stills)) in taken:
                stem = f"{natural}-{next(numbers.setdefault(natural, itertools.count(2)))}"
            taken |= {key, re.sub(r"_\d{6,}$", "/", key)}
            self._stems[source] = stem

    def is_photo(self, result: Result) -> bool:
        """Whether its source's file holds just this picture. A TIFF's later pages count as frames."""
        return result.frame.source in self.stills and not result.frame.index

    def stem(self, source: str) -> str:
        return self._stems[source]

    def of(self, result: Result) -> str:
        frame = result.frame
        return self.stem(frame.source) + ("" if self.is_photo(result) else f"_{frame.index:06}")

    def earlier(self, paths: Iterable[Path], ending: str = "") -> list[Path]:
        """Those that an earlier run made of these sources. `ending` is a pattern that follows the name."""
        stills = {stem for source, stem in self._stems.items() if source in self.stills}
        clips = {
            stem for source, stem in self._stems.items() if source not in self.stills or _has_pages(source)
        }
        named = (
            (path, re.fullmatch(rf"((.*?)(_\d{{6,}})?){ending}", path.stem, re.DOTALL)) for path in paths
        )
        return [path for path, at in named if at and (at[1] in stills or (at[3] and at[2] in clips))]

    @staticmethod
    def _key(stem: str, is_still: bool) -> str:
        return stem.casefold() + ("" if is_still else "/")


def _has_pages(image: str) -> bool:
    return image.lower().endswith((".tif", ".tiff"))


def stem_of(source: Source) -> str:
    stem = "demo" if source.kind == "demo" else Path(source.name).stem
    while len(os.fsencode(stem)) > _MAX_STEM_BYTES:
        stem = stem[:-1]
    return stem


def delete(paths: list[Path]) -> None:
    """An earlier run's files, which would be mixed with this one's. The list is emptied."""
    while paths:
        path = paths.pop()
        try:
            path.unlink(missing_ok=True)
        except OSError as error:
            raise unwritable(path, error) from None
