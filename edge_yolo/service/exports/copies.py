"""Annotated copies of the sources, under names that clash with no input and with no other copy."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING

from edge_yolo.core.files import PathLike, file_identity, require_writable
from edge_yolo.core.outputs import GrowingOutput, check_outputs, mark_as_ours
from edge_yolo.media.images import write_image
from edge_yolo.media.sources import Source
from edge_yolo.service.exports.export import Export, stem_of
from edge_yolo.streaming.result import Result

if TYPE_CHECKING:
    from edge_yolo.media.video_writer import VideoWriter

_KEPT_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff")


class AnnotatedCopies(Export):
    def __init__(
        self, folder: Path, sources: Sequence[Source], others: Iterable[PathLike], force: bool
    ) -> None:
        """`others` are more files to keep clear of, such as the model."""
        require_writable(folder)
        self._paths = _plan(folder, sources, others)
        self._open, self._force = ExitStack(), force
        self._clips = {source.name for source in sources if source.kind != "image"}
        self._video: VideoWriter | None = None
        super().__init__("saving", ((path, "picture") for path in self._paths.values()))

    def add(self, result: Result) -> None:
        if result.frame.source in self._paths:  # cameras have recordings of their own
            super().add(result)

    def write(self, result: Result) -> None:
        frame, path = result.frame, self._paths[result.frame.source]
        if frame.index == 0:
            self.finish()
        if frame.source not in self._clips:
            if frame.index:  # a TIFF's later page, which no header told of
                path = path.with_stem(f"{path.stem}-page{frame.index + 1}")
                check_outputs([(path, "picture")], self._paths, self._force)
            write_image(path, result.draw())
            mark_as_ours(path, "picture")
            return
        from edge_yolo.media.video_writer import VideoWriter
        from edge_yolo.service.sinks.footage import drawn

        if self._video is None:
            self._open.enter_context(closing(GrowingOutput(path, "picture")))
            self._video = self._open.enter_context(VideoWriter(path))
        self._video.write(drawn(result, frame.size), frame.time_s)

    def finish(self) -> None:
        """Finish the clip in hand. Repeatable."""
        self._video = None
        self._open.close()


def _plan(folder: Path, sources: Sequence[Source], others: Iterable[PathLike]) -> dict[str, Path]:
    """The first source to want a name gets it, and later ones get name-2, name-3 and so on."""
    protected = set(map(file_identity, [*(source.name for source in sources), *others])) - {None}
    taken: set[str] = set()  # without case, as memory cards and Windows compare names
    wanted = {source.name: _natural_path(folder, source) for source in sources}
    spoken_for = {path.name.casefold() for path in wanted.values()}
    numbers: dict[str, Iterator[int]] = {}
    paths = {}
    for name, natural in wanted.items():
        path, counter = natural, numbers.setdefault(natural.name.casefold(), itertools.count(2))
        while (
            path.name.casefold() in taken
            or (path != natural and path.name.casefold() in spoken_for)
            or file_identity(path) in protected
        ):
            path = natural.with_stem(f"{natural.stem}-{next(counter)}")
        taken.add(path.name.casefold())
        paths[name] = path
    return paths


def _natural_path(folder: Path, source: Source) -> Path:
    if source.kind == "demo":
        return folder / "demo.mp4"
    path = Path(source.name)
    image_suffix = path.suffix if path.suffix.lower() in _KEPT_SUFFIXES else ".jpg"
    suffix = ".mp4" if source.kind == "video" else image_suffix
    stem = stem_of(source)
    # Among the originals, clip.avi's copy must not replace a clip.mp4 that is no input of this run either.
    among_originals = file_identity(folder) in map(file_identity, (path.parent, path.resolve().parent))
    return folder / (f"{stem}.detected{suffix}" if among_originals else f"{stem}{suffix}")
