"""RTSP, HTTP and V4L2 cameras through PyAV, decoded on the CPU or by NVDEC."""

import errno
import threading
import time
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

import av

from edge_yolo.core.frame import Frame
from edge_yolo.core.limits import MAX_PIXELS
from edge_yolo.media.bitstream import CODECS
from edge_yolo.media.cameras.camera import (
    FIRST_PICTURE_S,
    RTSP_REQUESTS,
    TLS_ADVICE,
    Camera,
    CameraLost,
    FellBehind,
    LoginRefused,
    SinglePicture,
    authorities_file,
)
from edge_yolo.media.cameras.intake import Intake
from edge_yolo.media.cameras.modes import usb_options
from edge_yolo.media.decoded import as_frame, open_input
from edge_yolo.media.sampling import Sampler
from edge_yolo.system.machine import is_jetson, usable_cores

# FFmpeg's own defaults study a stream for seconds before the first frame.
_QUICK_START = {"fpsprobesize": "0", "analyzeduration": "500000"}
_RTSP = {"allowed_media_types": "video", "probesize": "32", "buffer_size": str(4 * 2**20)}
_V4L2_OPTIONS = {"size": "video_size", "fps": "framerate", "format": "input_format"}
_PLAYLISTS = ("hls", "dash")
_ENDLESS_FORMATS = ("mpjpeg", *_PLAYLISTS)  # whatever length the server declares
_VERIFIES_BY_DEFAULT = av.library_versions["libavformat"][0] >= 63  # FFmpeg 9
_CAUGHT_UP_S = 0.01  # a reader that waits this long for a packet has none queued
_BUSY_SHARE, _BUSY_WINDOW_S, _MOST_THREADS = 0.6, 1.0, 4


def _options(camera: Camera) -> dict[str, str]:
    if camera.kind == "v4l2":
        # With no size asked for, FFmpeg keeps the device's current one.
        chosen = usb_options(camera) if camera.size else camera.options
        return {_V4L2_OPTIONS[key]: value.replace("yuyv", "yuyv422") for key, value in chosen.items()}
    # FFmpeg 8 verifies nothing unless asked, and PyAV's wheels look for authorities only in /etc/pki.
    options = _QUICK_START | ({"tls_verify": "1", "ca_file": authorities_file()} if camera.over_tls else {})
    if camera.over_rtsp:
        transport = {"rtsp_transport": camera.transport} if camera.transport else {"rtsp_flags": "prefer_tcp"}
        timeout = {"timeout": str(round(camera.connect_s * 1e6))}  # for each answer
        return options | _RTSP | transport | timeout
    if _VERIFIES_BY_DEFAULT:
        return options
    # Those two settings do not reach a playlist's segments, so whatever would go unverified is refused.
    if camera.over_tls:
        return options | {"format_whitelist": ",".join(av.formats_available - set(_PLAYLISTS))}
    return options | {"protocol_whitelist": "http,tcp,crypto,data,httpproxy"}


class _Decoder:
    """Frame threads each add a frame's delay, so they begin only once one core is nearly not enough."""

    def __init__(self, stream: av.VideoStream) -> None:
        self.context, self.threads = stream.codec_context, 1
        self._configure()
        self._since_s, self._busy_s, self._overloaded = time.monotonic(), 0.0, False

    def decode(self, packet: Any) -> list[av.VideoFrame]:
        began_s, pictures = time.monotonic(), []
        if self._overloaded and packet.is_keyframe and self.threads == 1:
            pictures, slow = self.context.decode(None), self.context
            self.context = av.CodecContext.create(slow.name, "r")  # type: ignore[assignment]
            self.context.extradata, self.context.thread_type = slow.extradata, "AUTO"
            self.context.thread_count = self.threads = min(usable_cores(), _MOST_THREADS)
            self._configure()
        pictures += self.context.decode(packet)
        now_s = time.monotonic()
        self._busy_s += now_s - began_s
        if now_s - self._since_s > _BUSY_WINDOW_S:
            busy = self._busy_s > _BUSY_SHARE * (now_s - self._since_s)
            self._overloaded |= busy and self.context.name in CODECS and usable_cores() > 1
            self._since_s, self._busy_s = now_s, 0.0
        return pictures

    def flush_buffers(self) -> None:
        self.context.flush_buffers()

    def _configure(self) -> None:
        self.context.options = {"max_pixels": str(MAX_PIXELS)}
        if self.context.name == "hevc":  # or it gives nothing of a stream with no key frames
            self.context.options |= {"flags": "+output_corrupt", "flags2": "+showall"}


class AvCapture:
    def __init__(self, camera: Camera, intake: Intake | None = None) -> None:
        self.path, self.recorded = "PyAV", False
        self._camera, self._intake = camera, intake or Intake(Sampler(camera.fps))

    def frames(self, stopping: threading.Event) -> Generator[Frame, None, None]:
        began_s, opened = time.monotonic(), False
        try:
            with self._open() as container, ExitStack() as decoders:
                opened = True
                yield from self._decode(container, decoders, stopping)
            return
        except (av.FFmpegError, OSError) as error:
            lost = self._explain(error, None if opened else time.monotonic() - began_s)
        raise lost  # out here, so that it has no context with the password in it

    def _explain(self, error: Any, opening_s: float | None) -> CameraLost:
        """PyAV's own text repeats the URL, and it calls a timeout "invalid data" or "exit requested"."""
        camera, opening = self._camera, opening_s is not None
        if isinstance(error, av.HTTPUnauthorizedError):
            return LoginRefused()
        if (opening_s or 0) >= camera.connect_s or isinstance(error, av.ExitError):
            return CameraLost(f"no answer in {camera.connect_s if opening else camera.timeout_s:g} s")
        if opening and camera.over_tls and error.errno == errno.EIO:
            return CameraLost(f"TLS failed; {TLS_ADVICE}")
        refused = error.errno == errno.EINVAL or (
            isinstance(error, av.InvalidDataError) and not camera.over_tls
        )
        if opening and camera.over_http and refused and not _VERIFIES_BY_DEFAULT:
            return CameraLost(
                f"{error.strerror}. If it is HLS with HTTPS, PyAV before 19 cannot verify its segments: use "
                "RTSP. If it redirects to HTTPS, name that address"
            )
        return CameraLost(str(error.strerror))

    def _open(self) -> av.container.InputContainer:
        camera, address = self._camera, self._camera.address
        return open_input(
            address.url(credentials=True) if address else camera.target,
            format=None if address else "v4l2",
            container_options=_options(camera),
            timeout=(camera.connect_s * (RTSP_REQUESTS if camera.over_rtsp else 1), camera.timeout_s),
        )

    def _decode(
        self, container: av.container.InputContainer, decoders: ExitStack, stopping: threading.Event
    ) -> Generator[Frame, None, None]:
        camera, intake, kind = self._camera, self._intake, container.format.name
        stream = next(iter(container.streams.video), None)
        if stream is None or stream.codec_context is None:
            raise CameraLost("the stream has no video that FFmpeg can decode")
        self.recorded = camera.over_http and (container.size or 0) > 0 and kind not in _ENDLESS_FORMATS
        self.recorded |= kind in _PLAYLISTS and bool(container.duration)  # one that lists its end
        packets: Iterator[Any] = container.demux(stream)
        if camera.over_http and (kind == "image2" or kind.endswith("_pipe")):
            packets = _unless_single(packets)
        decoder, gpu, pictured_s = _Decoder(stream), None, time.monotonic()
        if intake.sampler.on_gpu and not is_jetson():  # where PyAV is only the way round a broken GStreamer
            from edge_yolo.media.gpu.decoder import GpuDecoder

            gpu = decoders.enter_context(closing(GpuDecoder(stream, decoder, camera.name, self.recorded)))
        intake.connected()
        intake.paced = kind in _PLAYLISTS
        intake.encoded_as(stream.codec_context.name, stream.codec_context.extradata)
        tick_s = float(stream.time_base or 0)
        for packet in packets if self.recorded else self._timely(packets):
            if stopping.is_set():
                return
            received_s = time.monotonic()
            pts_s = None if packet.pts is None else packet.pts * tick_s
            try:
                wanted = not packet.size or intake.packet(packet, pts_s, packet.is_keyframe, self.recorded)
                pictures = (gpu or decoder).decode(packet) if wanted else []
            except av.InvalidDataError:
                if self.recorded:
                    raise
                pictures = []  # one damaged packet is no reason to reconnect
            for picture in pictures:
                if admitted := intake.picture((picture.pts or 0) * tick_s, self.recorded):
                    frame = as_frame(picture, stream, camera.name, *admitted)
                    where = f"by {gpu.hardware}, on the GPU" if gpu and gpu.hardware else "on the CPU"
                    self.path = f"PyAV, {stream.codec_context.name} decoded {where}"
                    yield replace(frame, decode_s=time.monotonic() - received_s)
                pictured_s = received_s = time.monotonic()
            if time.monotonic() - max(pictured_s, intake.heard_s or 0) > FIRST_PICTURE_S + camera.timeout_s:
                raise CameraLost("data arrives, but no picture can be decoded from it")

    def _timely(self, packets: Iterator[Any]) -> Iterator[Any]:
        """Fail rather than pass on old data, whether the camera stalled or the decoder cannot keep up."""
        limit_s, least_delay_s = self._camera.timeout_s, float("inf")
        asked_s = time.monotonic()
        for packet in packets:
            now_s = time.monotonic()
            if now_s - asked_s >= limit_s:  # on a timeout FFmpeg first hands over what it had buffered
                raise CameraLost(f"no frame for {limit_s:g} s")
            if self._camera.over_rtsp and packet.dts is not None:
                delay_s = now_s - float(packet.dts * packet.time_base)
                least_delay_s = delay_s if now_s - asked_s > _CAUGHT_UP_S else min(least_delay_s, delay_s)
                if delay_s - least_delay_s > limit_s:
                    raise FellBehind(limit_s)
            yield packet
            asked_s = time.monotonic()


def _unless_single(packets: Iterator[Any]) -> Iterator[Any]:
    """Pictures that follow each other bare are a stream too, so only the second tells."""
    first, second = next(packets, None), next(packets, None)
    if second is None or not second.size:
        raise SinglePicture
    yield from (first, second)
    yield from packets
