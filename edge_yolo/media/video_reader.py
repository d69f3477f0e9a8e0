"""Frames from a video file, with a message for any part of it that is missing or damaged."""

import math
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import av

from edge_yolo.core.errors import InputError
from edge_yolo.core.files import unreadable
from edge_yolo.core.frame import Frame
from edge_yolo.core.limits import MAX_PIXELS, check_pixel_count
from edge_yolo.media.bitstream import CODECS, Bitstream
from edge_yolo.media.decoded import as_frame, open_input
from edge_yolo.media.sampling import Sampler, Timeline

if TYPE_CHECKING:
    from edge_yolo.media.gpu.decoder import GpuDecoder

# FFmpeg will draw a text file as a video of a terminal.
_TEXT_FORMATS = ("tty", "bin", "xbin", "adf", "idf")
_USUAL_RATE = 25
_UNCOUNTED = 2**30  # the frame count in an AVI that was written to a pipe
_TS_SYNC, _TS_PACKET_BYTES = 0x47, (188, 204)  # M2TS's extra bytes come before the sync byte


class VideoReader:
    """Reads the file's main video stream, once."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self._container = open_input(path)
        except OSError as error:
            raise unreadable(path, error) from None
        except av.FFmpegError:
            raise InputError(f"{path}: {_why_unopened(path)}") from None
        try:
            self._stream = self._main_stream()
        except InputError:
            self._container.close()
            raise
        self._interval_s = 1 / float(self._stream.guessed_rate or self._stream.average_rate or _USUAL_RATE)
        self._kind = self._container.format.name.split(",")[0]
        self._declared_frames = self._stream.frames if self._stream.frames < _UNCOUNTED else 0
        self._reached_s = 0.0
        self._packets = 0
        self._damaged = False
        self._gpu: GpuDecoder | None = None
        self._start_s: float | None = None  # the first picture's timestamp
        self._stamps_hold = self._kind != "avi"  # whether a packet's timestamp tells its frame's time
        context = self._stream.codec_context
        self._bitstream = Bitstream(context.name, context.extradata) if context.name in CODECS else None

    def __enter__(self) -> "VideoReader":
        return self

    def __exit__(self, *exception: object) -> None:
        if self._gpu:
            self._gpu.close()
        self._container.close()

    def frame_count(self, duration_s: float | None = None, fps: float | None = None) -> int | None:
        """How many frames the header promises, if it says. Good for a progress bar, and no more."""
        count = self._declared_frames or round(
            (self._container.duration or 0) / av.time_base / self._interval_s
        )
        count = min(count, round(duration_s / self._interval_s)) if duration_s else count
        return (min(count, math.ceil(count * self._interval_s * fps - 1e-6)) if fps else count) or None

    def frames(self, sampler: Sampler | None = None, end_s: float = math.inf) -> Generator[Frame, None, None]:
        """Those before `end_s` that the sampler uses. Times count from the first frame.

        A damaged file gives what it can, and then raises InputError.
        """
        timeline = Timeline(sampler := sampler or Sampler())
        if sampler.on_gpu and self._stamps_hold:
            from edge_yolo.media.gpu.decoder import GpuDecoder

            self._gpu = GpuDecoder(self._stream, self._stream.codec_context, str(self._path), recorded=True)
        for picture in self._pictures(sampler, timeline):
            if self._start_s is None:
                self._start_s = picture.time
            time_s = None if picture.time is None or self._start_s is None else picture.time - self._start_s
            # Raw streams have no timestamps, and joined recordings have ones that run backwards.
            if time_s is None or time_s <= timeline.time_s:
                timeline.pass_undecoded()
                time_s, self._stamps_hold = max(timeline.time_s + self._interval_s, 0), False
            self._stamps_hold &= not picture.interlaced_frame  # each field may have a packet of its own
            if time_s >= end_s:
                return
            if (index := timeline.take(time_s)) is not None:
                yield as_frame(picture, self._stream, str(self._path), index, time_s)
        timeline.pass_undecoded()
        count, time_s = timeline.count, timeline.time_s
        if not count:
            raise InputError(f"{self._path}: no frame of it can be decoded: it is cut short or damaged.")
        if self._damaged or (self._gpu and self._gpu.damaged) or self._is_cut_short():
            raise InputError(
                f"{self._path}: the video is cut short or damaged; {count} frames could be read, up to "
                f"{time_s:.2f} s. Copy it again, or rewrite what is left: ffmpeg -i IN OUT.mp4"
            )

    def _main_stream(self) -> av.VideoStream:
        stream = self._container.streams.best("video")
        if not isinstance(stream, av.VideoStream) or self._container.format.name in _TEXT_FORMATS:
            raise InputError(f"{self._path}: there is no video or picture in this file.")
        if stream.codec_context is None:
            raise InputError(f"{self._path}: FFmpeg has no decoder for this video. Convert it to H.264.")
        check_pixel_count(self._path, stream.codec_context.height, stream.codec_context.width)
        stream.codec_context.options = {"max_pixels": str(MAX_PIXELS)}
        stream.codec_context.thread_type = "AUTO"
        return stream

    def _pictures(self, sampler: Sampler, timeline: Timeline) -> Iterator[av.VideoFrame]:
        started = False  # a recording may begin between key frames, which is no damage
        for packet in self._video_packets():
            if sampler.fps and packet and not self._is_needed(packet, timeline):
                continue
            try:
                pictures = (self._gpu or self._stream.codec_context).decode(packet)
            except av.FFmpegError:
                self._damaged |= started
                continue
            for picture in pictures:
                self._damaged |= picture.is_corrupt
                started = True
                picture.time_base = self._stream.time_base or picture.time_base
                if self._kind == "avi":  # it stores no display times, and FFmpeg's guess shuffles B-frames
                    picture.pts = picture.dts
                yield picture

    def _is_needed(self, packet: Any, timeline: Timeline) -> bool:
        if not self._stamps_hold or self._start_s is None or packet.pts is None or packet.is_discard:
            return True
        if self._bitstream:
            disposable = self._bitstream.is_disposable(packet)
        else:
            disposable = self._stream.codec_context.name == "mjpeg"
        return timeline.needs(float(packet.pts * packet.time_base) - self._start_s, disposable)

    def _video_packets(self) -> Iterator[Any]:
        """Ends with None, which drains the decoder."""
        try:
            for packet in self._container.demux():
                stamp = packet.dts if packet.pts is None else packet.pts
                if stamp is not None and packet.time_base and packet.stream.type != "data":
                    end_s = float((stamp + (packet.duration or 0)) * packet.time_base)
                    self._reached_s = max(self._reached_s, end_s)
                if packet.size and packet.stream.index == self._stream.index:
                    self._packets += 1
                    self._damaged |= packet.is_corrupt
                    if not packet.is_corrupt:
                        yield packet
        except av.FFmpegError:
            self._damaged = True
        yield None

    def _is_cut_short(self) -> bool:
        """FFmpeg takes a file that stops between two packets for a whole one, so ask the header."""
        if self._kind == "mpegts":  # it has no header to ask
            return not _ends_with_a_whole_ts_packet(self._path)
        if self._kind not in ("mov", "matroska", "avi") or self._packets == self._declared_frames:
            return False
        # An AVI's duration is estimated from its size, while its frame count is the recorder's own.
        counted_s = float(self._declared_frames * (self._stream.time_base or 0))
        declared_s = counted_s if self._kind == "avi" else (self._container.duration or 0) / av.time_base
        return self._reached_s < declared_s - 2 * self._interval_s - 0.1


def _ends_with_a_whole_ts_packet(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - max(_TS_PACKET_BYTES), 0))
        tail = file.read()
    return any(len(tail) >= size and tail[-size] == _TS_SYNC for size in _TS_PACKET_BYTES)


def _why_unopened(path: Path) -> str:
    with path.open("rb") as file:
        start = file.read(16)
    if not start:
        return "the file is empty. Copy it again."
    if start[4:8] == b"ftyp":
        return (
            "this video's index (its moov atom) is missing or damaged: the recording or the copy was never "
            "finished. Copy it again, or repair it with a tool such as untrunc."
        )
    return f"not a video or an image, or its header is damaged; it starts with {start!r}."
