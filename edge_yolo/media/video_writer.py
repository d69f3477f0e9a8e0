"""Pictures to an H.264 file."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import av
import numpy as np
from numpy.typing import NDArray

from edge_yolo.core.files import PathLike, unwritable
from edge_yolo.media.decoded import open_input
from edge_yolo.media.encoding.codec import Packet, add_track, mux
from edge_yolo.media.encoding.encoder import Encoder

# One fragment a second while it is written, so that a power cut or a full disk leaves a file that plays;
# an ordinary MP4 once it is closed.
_MUXER_OPTIONS = {"movflags": "hybrid_fragmented", "frag_duration": "1000000", "flush_packets": "1"}
_MARK = b"Written by edge-yolo"
# Version 0.1 left no mark. Its files are known by the settings that x264 notes in the first frame.
_EARLIER_MARKS = (b"Lavf", b" subme=1 ", b" bframes=0 ", b" keyint=60 ", b" crf=22.0 ")
_MARKS_WITHIN_BYTES = 8192


class VideoWriter:
    """An MP4 in which each picture appears at its own time, so an uneven frame rate is kept.

    The first picture sets the size. An odd side gains one pixel, as 4:2:0 needs.
    """

    def __init__(self, path: PathLike, hardware: bool = True) -> None:
        self.path = Path(path)
        self._encoder = Encoder(hardware)
        self._output: av.container.OutputContainer | None = None
        self._held: Packet | None = None  # until the next tells how long it lasts

    def __enter__(self) -> "VideoWriter":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def write(self, bgr: NDArray[np.uint8], time_s: float) -> None:
        with self._closing_on_failure():
            self._mux(self._encoder.encode(bgr, time_s))

    def close(self) -> None:
        """Repeatable."""
        with self._closing_on_failure():
            self._mux([*self._encoder.finish(), None])
            output, self._output = self._output, None
            if output:
                output.close()

    def _mux(self, packets: Iterable[Packet | None]) -> None:
        for packet in packets:
            earlier, self._held = self._held, packet
            if earlier:
                self._output = self._output or self._open()
                duration = packet.tick - earlier.tick if packet else self._encoder.interval
                mux(self._output.streams[0], earlier, duration)

    def _open(self) -> av.container.OutputContainer:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        container = av.open(f"file:{self.path}", "w", "mp4", container_options=_MUXER_OPTIONS)
        container.metadata["comment"] = _MARK.decode()
        add_track(container, self._encoder.size)
        return container

    @contextmanager
    def _closing_on_failure(self) -> Iterator[None]:
        try:
            yield
        except (OSError, av.FFmpegError) as error:
            output, self._output, self._held = self._output, None, None
            self._encoder.close()
            if output:
                with suppress(OSError, av.FFmpegError):
                    output.close()
            raise unwritable(self.path, error) from None


def written_by_us(path: Path) -> bool:
    """The mark is at the start while a file is written, and stays there, unused, once it is closed."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                start = file.read(_MARKS_WITHIN_BYTES)
            return _MARK in start or all(mark in start for mark in _EARLIER_MARKS)
    return False


def playable_s(path: Path) -> float:
    """How long a video lasts, or 0 if not even its first picture shows. OSError if it cannot be read."""
    with path.open("rb") as file, suppress(av.FFmpegError), open_input(file, format="mp4") as video:
        if video.streams.video and any(True for _ in video.decode(video=0)):
            return max((video.duration or 0) / av.time_base, 1e-3)
    return 0.0
