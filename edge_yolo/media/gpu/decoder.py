"""Decoding a stream on the GPU, with the software decoder as its check and as the way back."""

from collections import deque
from contextlib import suppress
from dataclasses import replace
from typing import Any, Protocol

import av
from av.codec.hwaccel import HWAccel

from edge_yolo.backends.gpu.cuda.memory import Pitched
from edge_yolo.backends.gpu.cuda.transfers import copy_nv12, frame_pool
from edge_yolo.core.errors import SetupError
from edge_yolo.core.frame import Frame
from edge_yolo.core.limits import MAX_PIXELS
from edge_yolo.core.log import log
from edge_yolo.core.planes import LEGACY_STREAM
from edge_yolo.media.decoded import GpuPicture, as_frame, is_plain
from edge_yolo.media.gpu.check import confirms, warn_of_fall_back
from edge_yolo.system.machine import is_jetson

_MOST_UNPAIRED = 64  # pictures by which one decoder may lead the other
_MOST_BLANK = 100  # pictures that agree, after which a dark scene is taken as proof enough
_MOST_KEPT_BYTES = 2**29
# FFmpeg refuses to take the primary context for itself once pycuda has it, so it is handed the current one.
_IN_OUR_CONTEXT = {"primary_ctx": "0", "current_ctx": "1"}
_NVDEC_ADVICE = (
    "It needs libnvcuvid.so.1, which a container gets with NVIDIA_DRIVER_CAPABILITIES=compute,video,utility"
)


class HardwareDecoder(Protocol):
    name: str

    def decode(self, packet: Any) -> list[GpuPicture]:
        """The pictures that are ready, in display order. An empty packet, or None, ends the stream."""

    def close(self) -> None: ...


class GpuDecoder:
    """Stands in for `software`, and gives each picture once and in order, whichever decoder made it.

    At first both decode, and the software's pictures are given. Once a picture with detail agrees, the
    hardware goes on alone. If it fails later, the software starts again from the last key frame given, or
    for a live stream from the next one.
    """

    def __init__(self, stream: av.VideoStream, software: Any, name: str, recorded: bool) -> None:
        self.damaged = False  # whether a packet could not be decoded on the way back
        self._stream, self._software, self._name, self._recorded = stream, software, name, recorded
        self._hardware: HardwareDecoder | None = None
        self._untried, self._trusted, self._awaits_key = True, False, False
        self._kept: deque[list[Any]] = deque()  # packets, in groups that each start at a key frame
        self._kept_bytes = self._blank = self._unpaired = 0
        self._given: deque[av.VideoFrame] = deque()  # by the software, and not yet made by the hardware
        self._made: deque[GpuPicture] = deque()  # the other way round
        self._colours: dict[str, Any] = {}
        self._last_pts: int | None = None
        self._repeats = 0  # at most this many of the software's next pictures have been given already

    @property
    def hardware(self) -> str | None:
        """The decoder's name, while it works alone."""
        return self._hardware.name if self._hardware and self._trusted else None

    def decode(self, packet: Any) -> list[Any]:
        if self._untried or (self._hardware and self._recorded):
            self._keep(packet)
        pictures = self._by_hardware(packet) if self._trusted else self._by_software(packet)
        for picture in pictures:
            self._note_given(picture.pts)
        return pictures

    def close(self) -> None:
        hardware, self._hardware, self._trusted = self._hardware, None, False
        for held in (self._kept, self._given, self._made):
            held.clear()
        if hardware:
            with suppress(SetupError):
                hardware.close()

    def _keep(self, packet: Any) -> None:
        if packet and packet.is_keyframe:
            self._kept.append([])
        if self._kept:
            self._kept[-1].append(packet)
            self._kept_bytes += packet.size if packet else 0

    def _note_given(self, pts: int | None) -> None:
        """Once a key frame has been given, no later picture needs a packet before it."""
        self._last_pts, keys = pts, [group[0].pts for group in self._kept]
        for _ in range(keys.index(pts) if pts in keys else 0):
            self._kept_bytes -= sum(packet.size for packet in self._kept.popleft())

    def _kept_packets(self) -> list[Any]:
        return [packet for group in self._kept for packet in group]

    def _by_software(self, packet: Any) -> list[Any]:
        self._awaits_key &= not (packet and packet.is_keyframe)
        pictures = [] if self._awaits_key else self._without_repeats(self._software.decode(packet))
        try:
            if self._hardware:
                self._compare(pictures, self._hardware.decode(packet))
            elif self._untried and pictures:
                self._start(pictures, ended=not packet or not packet.size)
        except Exception as fault:  # whatever a driver or its libraries do, the software has lost nothing
            warn_of_fall_back(self._name, fault)
            self.close()
        return pictures + self._surplus()

    def _start(self, first: list[av.VideoFrame], ended: bool) -> None:
        self._untried, kind = False, _hardware_decoder()
        packets = self._kept_packets()
        if not self._recorded:
            self._kept.clear()
        takes_it = self._stream.codec_context.name in kind.CODECS and is_plain(first[0], self._stream)
        is_timed = not self._recorded or first[0].pts is not None  # the way back goes by timestamps
        if ended or not (packets and takes_it and is_timed):
            log.debug("%s: this kind of video is decoded on the CPU", self._name)
            self.close()
            return
        self._hardware = hardware = kind(self._stream)
        self._compare(first, [picture for packet in packets for picture in hardware.decode(packet)])

    def _compare(self, given: list[av.VideoFrame], made: list[GpuPicture]) -> None:
        self._given += given
        self._made += made
        while self._given and self._made:
            reference, picture = self._given[0], self._made[0]
            if reference.pts == picture.pts:
                if not self._trusted:
                    self._judge(as_frame(reference, self._stream, self._name, 0, 0), picture)
                self._given.popleft()
                self._made.popleft()
            elif self._trusted or self._unpaired > _MOST_UNPAIRED:
                raise SetupError("the hardware decoder gives other pictures than the software")
            else:  # at the start of an open GOP, one may show broken pictures that the other leaves out
                self._unpaired += 1
                (self._given if (reference.pts or 0) < (picture.pts or 0) else self._made).popleft()
        if len(self._given) > _MOST_UNPAIRED:
            raise SetupError("the hardware decoder gives no pictures")

    def _judge(self, reference: Frame, picture: GpuPicture) -> None:
        # Only the software decoder knows the colours that the container declares.
        self._colours = {"matrix": reference.matrix, "full_range": reference.full_range}
        self._blank += 1
        if confirms(reference, replace(picture.frame, **self._colours)) or self._blank > _MOST_BLANK:
            self._trusted = True
            log.info("%s is decoded by %s, and its frames stay on the GPU", self._name, self.hardware)

    def _surplus(self) -> list[GpuPicture]:
        """The hardware's pictures that follow the last one given."""
        count = len(self._made) if self._trusted else 0
        made = [self._made.popleft() for _ in range(count)]
        return [replace(picture, frame=replace(picture.frame, **self._colours)) for picture in made]

    def _by_hardware(self, packet: Any) -> list[Any]:
        assert self._hardware
        try:
            if self._kept_bytes > _MOST_KEPT_BYTES:
                raise SetupError("its key frames are too far apart")
            self._compare([], self._hardware.decode(packet))
            return self._surplus()
        except Exception as fault:
            if isinstance(fault, av.InvalidDataError) and not self._recorded:
                raise  # a network's damage, which the software would meet too
            warn_of_fall_back(self._name, fault)
        packets, pictures = self._kept_packets() or [packet], []
        self.close()
        self._software.flush_buffers()
        self._awaits_key, self._repeats = not self._recorded, len(packets) if self._recorded else 0
        for kept in packets:
            try:
                pictures += self._by_software(kept)
            except av.FFmpegError:
                self.damaged |= not self._repeats
        return pictures

    def _without_repeats(self, pictures: list[av.VideoFrame]) -> list[av.VideoFrame]:
        while self._repeats and pictures:
            self._repeats = 0 if pictures.pop(0).pts == self._last_pts else self._repeats - 1
        return pictures


def _hardware_decoder() -> Any:
    if is_jetson():
        from edge_yolo.media.gpu.jetson_decoder import JetsonDecoder

        return JetsonDecoder
    return Nvdec


class Nvdec:
    """Implements HardwareDecoder, for 8-bit 4:2:0 video."""

    name = "NVDEC"
    CODECS = ("h264", "hevc", "vp9")

    def __init__(self, stream: av.VideoStream) -> None:
        device = frame_pool().device
        options: dict[str, Any] = {"options": _IN_OUR_CONTEXT, "is_hw_owned": True}
        try:
            with device.current():
                accelerator = HWAccel("cuda", str(device.ordinal), **options)
                self._context: Any = av.CodecContext.create(stream.codec_context.name, "r", accelerator)
        except av.FFmpegError as error:  # with no usable driver, FFmpeg says "Operation not permitted"
            raise SetupError(f"FFmpeg cannot start NVDEC (error {error.errno}). {_NVDEC_ADVICE}") from None
        self._context.extradata, self._context.thread_count = stream.codec_context.extradata, 1
        self._context.options = {"max_pixels": str(MAX_PIXELS)}
        self._form: tuple[int, ...] | None = None

    def decode(self, packet: Any) -> list[GpuPicture]:
        return [self._copied(picture) for picture in self._context.decode(packet)]

    def close(self) -> None:
        self._context = None

    def _copied(self, picture: Any) -> GpuPicture:
        if picture.format.name != "cuda":  # FFmpeg goes over to software without a word
            raise SetupError(f"NVDEC does not take this video. {_NVDEC_ADVICE}")
        luma, chroma, *more = (Pitched(plane.buffer_ptr, plane.line_size) for plane in picture.planes)
        # More bits to a sample show only in the pitch.
        form = len(more), picture.width, picture.height, luma.pitch, picture.colorspace, picture.color_range
        if form != (self._form or form):
            raise SetupError("the video changed its size or format")
        self._form = form
        # FFmpeg has only queued its own copy from the decoder, on the default stream.
        planes = copy_nv12(luma, chroma, (picture.height, picture.width), writer=LEGACY_STREAM)
        return GpuPicture(Frame(planes, "nv12"), picture.pts, picture.is_corrupt)
