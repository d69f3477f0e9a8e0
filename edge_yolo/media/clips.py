"""Clips cut to MP4 with no re-encoding, from a camera's own packets or from a video file."""

import io
import itertools
import threading
from collections import deque
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Protocol

import av

from edge_yolo.core.errors import InputError
from edge_yolo.core.files import replacing, unwritable
from edge_yolo.media.bitstream import CODECS, Bitstream
from edge_yolo.media.decoded import open_input
from edge_yolo.media.encoding.codec import TICKS_PER_SECOND, TIME_BASE, Packet, mux

MAX_RING_BYTES = 64 * 2**20  # a minute at 8 Mbit/s

_USUAL_INTERVAL_S = 0.04
_JUMP_S = 10.0  # between two packets' timestamps, beyond the time that passed between them
_REORDERED = 16  # the most frames that may come between a picture's packet and its display


class Clip(NamedTuple):
    """What was written. The times are those of its first and last frame, on the clock of `frame.time_s`."""

    start_s: float
    end_s: float
    frames: int


class Clips(Protocol):
    """Where a feed's clips come from. Any thread may use it, also after the feed has stopped."""

    @property
    def available(self) -> bool:
        """Whether the source gives H.264 or H.265 that can be cut. Known by its first frame."""

    def ready(self, end_s: float) -> bool:
        """Whether waiting would add nothing to a clip that ends then."""

    def cut(self, path: Path, start_s: float, end_s: float, at_s: float | None = None) -> Clip | None:
        """Write what there is of this span, from the key frame before it. None if there is nothing.

        A clip spans no break in the stream: it comes from the stretch nearest to `at_s`, or to its middle.
        The file appears whole or not at all. Raises InputError if it cannot be written.
        """


class _Packet(NamedTuple):
    data: bytes
    time_s: float  # on the frames' clock
    pts_s: float | None  # on the stream's own
    key: bool


class _Group(NamedTuple):
    """A key frame, and the packets up to the next."""

    stretch: int  # changes at each break
    codec: str
    packets: list[_Packet]


class PacketRing:
    """A camera's last `keep_s` seconds, in whole key-frame groups."""

    def __init__(self, keep_s: float, clock: Callable[[], float], max_bytes: int = MAX_RING_BYTES) -> None:
        self.keep_s, self.available = keep_s, False
        self._clock, self._max_bytes = clock, max_bytes
        self._groups: deque[_Group] = deque()
        self._bytes = self._stretch = 0
        self._origin: tuple[Bitstream, list[bytes]] | None = None
        self._lock = threading.Lock()

    def add(self, stream: Bitstream, data: bytes, pts_s: float | None, key: bool) -> None:
        """Each packet, in decoding order. Another `stream` is another connection."""
        packet = _Packet(stream.annex_b(data, key), self._clock(), pts_s, key)
        with self._lock:
            origin = stream, stream.sequence_sets
            if origin != self._origin or self._jumps(packet):
                self._origin, self._stretch = origin, self._stretch + 1
            if key:
                self._groups.append(_Group(self._stretch, stream.codec, []))
                self.available = True
            if self._groups and self._groups[-1].stretch == self._stretch:
                self._groups[-1].packets.append(packet)
                self._bytes += len(packet.data)
                self._trim(packet.time_s - self.keep_s)

    def ready(self, end_s: float) -> bool:
        return self._clock() >= end_s

    def cut(self, path: Path, start_s: float, end_s: float, at_s: float | None = None) -> Clip | None:
        middle_s = (start_s + end_s) / 2 if at_s is None else at_s
        with self._lock:
            stretches = [
                (codec, [packet for group in groups for packet in group.packets])
                for (_, codec), groups in itertools.groupby(self._groups, lambda group: group[:2])
            ]
        spans = [(codec, span) for codec, packets in stretches if (span := _span(packets, start_s, end_s))]
        if not spans:
            return None
        codec, span = min(spans, key=lambda it: max(it[1][0].time_s - middle_s, middle_s - it[1][-1].time_s))
        try:
            # The key frame alone tells the muxer the picture's size, whatever the camera declared.
            source = open_input(io.BytesIO(span[0].data), format=codec)
        except av.FFmpegError as error:
            raise InputError(f"{path}: the camera's key frame is damaged: {error.strerror}.") from None
        with source:
            return _write(path, source.streams.video[0], span)

    def _jumps(self, packet: _Packet) -> bool:
        last = self._groups[-1].packets[-1] if self._groups else packet
        if packet.pts_s is None or last.pts_s is None or last is packet:
            return False
        in_use = self._groups[-1].stretch == self._stretch
        return in_use and abs(packet.pts_s - last.pts_s - (packet.time_s - last.time_s)) > _JUMP_S

    def _trim(self, oldest_s: float) -> None:
        groups = self._groups
        while groups and (
            self._bytes > self._max_bytes or (len(groups) > 1 and groups[0].packets[-1].time_s < oldest_s)
        ):
            self._bytes -= sum(len(packet.data) for packet in groups.popleft().packets)
        self.available = bool(groups)


class FileClips:
    """A video file's own packets, read again for each clip."""

    def __init__(self, path: Path) -> None:
        self._path = path

    @property
    def available(self) -> bool:
        return self._origin_s is not None

    def ready(self, end_s: float) -> bool:
        return True

    def cut(self, path: Path, start_s: float, end_s: float, at_s: float | None = None) -> Clip | None:
        if self._origin_s is None:
            return None
        # A seek in MPEG-TS may land after the key frame, so go further back until it does not.
        for back_s in (0, 2, 8, 32, 128, max(start_s, 0)):
            try:
                with open_input(self._path) as container:
                    stream = container.streams.best("video")
                    assert isinstance(stream, av.VideoStream)
                    span = _span(self._packets(stream, start_s - back_s, end_s), start_s, end_s)
                    if back_s >= start_s or (span and span[0].time_s <= start_s):
                        return _write(path, stream, span) if span else None
            except (av.FFmpegError, OSError) as error:
                raise InputError(f"{self._path}: no clip can be cut from it: {error.strerror}.") from None
        return None

    @cached_property
    def _origin_s(self) -> float | None:
        """The timestamp of the first picture, from which frames' times count."""
        try:
            with open_input(self._path) as container:
                stream = container.streams.best("video")
                if not isinstance(stream, av.VideoStream) or not stream.codec_context:
                    return None
                # AVI stores no display times, and a raw stream no times at all.
                if stream.codec_context.name not in CODECS or container.format.name in ("avi", *CODECS):
                    return None
                packets = itertools.dropwhile(lambda packet: not packet.is_keyframe, container.demux(stream))
                return next((picture.time for packet in packets for picture in stream.decode(packet)), None)
        except (av.FFmpegError, OSError):
            return None

    def _packets(self, stream: av.VideoStream, from_s: float, end_s: float) -> list[_Packet]:
        container, origin_s, tick_s = stream.container, self._origin_s or 0, float(stream.time_base or 0)
        assert isinstance(container, av.container.InputContainer)
        if from_s > 0:
            container.seek(int((origin_s + from_s) / tick_s), stream=stream)
        packets: list[_Packet] = []
        beyond = 0
        for packet in container.demux(stream):
            if packet.is_corrupt or beyond > _REORDERED:
                break
            if packet.size and packet.pts is not None and (packets or packet.is_keyframe):
                pts_s = packet.pts * tick_s
                packets.append(_Packet(bytes(packet), pts_s - origin_s, pts_s, packet.is_keyframe))
                beyond += pts_s - origin_s > end_s
        return packets


def _span(packets: Sequence[_Packet], start_s: float, end_s: float) -> list[_Packet]:
    """Of packets that begin with a key frame, those that show this span with no frame missing."""
    inside = [at for at, packet in enumerate(packets) if packet.time_s <= end_s]
    if not inside or max(packet.time_s for packet in packets) < start_s:
        return []
    first = max((at for at in inside if packets[at].key and packets[at].time_s <= start_s), default=0)
    stamps_s = _timestamps(packets[first:])
    # B-frames come after the frame that they lead up to. Those before the key frame need the group before.
    stop = inside[-1] + 1 - first
    last_s = max(stamps_s[:stop])
    return [
        packet._replace(pts_s=pts_s)
        for packet, pts_s in zip(packets[first : first + stop + _REORDERED], stamps_s, strict=False)
        if stamps_s[0] <= pts_s <= last_s
    ]


def _timestamps(packets: Sequence[_Packet]) -> list[float]:
    known_s = sorted(packet.pts_s for packet in packets[1:] if packet.pts_s is not None)
    if len(known_s) < len(packets) - 1 or (len(known_s) > 1 and known_s[0] == known_s[-1]):
        return [packet.time_s for packet in packets]
    first_s = packets[0].pts_s
    if first_s is None:  # as with the first packet from RTSP
        first_s = 2 * known_s[0] - known_s[1] if len(known_s) > 1 else sum(known_s) - _USUAL_INTERVAL_S
    return [first_s if packet.pts_s is None else packet.pts_s for packet in packets]


def _write(path: Path, template: av.VideoStream, span: list[_Packet]) -> Clip:
    # Decoding times are made from the display times, as cameras leave some of theirs out.
    order = sorted(range(len(span)), key=lambda at: span[at].pts_s or 0)
    ticks, shown = list[int](), {}
    for at in order:
        tick = round(((span[at].pts_s or 0) - (span[0].pts_s or 0)) * TICKS_PER_SECOND)
        ticks.append(max(tick, ticks[-1] + 1) if ticks else 0)
        shown[at] = ticks[-1]
    delay = max(tick - shown[at] for at, tick in enumerate(ticks))
    interval = ticks[-1] // (len(ticks) - 1) if len(ticks) > 1 else TICKS_PER_SECOND // 25
    with replacing(path) as scratch:
        try:
            with av.open(f"file:{scratch}", "w", "mp4", container_options={"movflags": "faststart"}) as clip:
                stream = clip.add_stream_from_template(template, opaque=True)
                stream.time_base = TIME_BASE
                if template.codec_context.name == "hevc":
                    stream.codec_context.codec_tag = "hvc1"  # Apple's players take no other
                for at, source in enumerate(span):
                    mux(stream, Packet(source.data, shown[at], source.key), interval, ticks[at] - delay)
        except av.FFmpegError as error:
            raise unwritable(path, error) from None
    return Clip(span[0].time_s, max(packet.time_s for packet in span), len(span))
