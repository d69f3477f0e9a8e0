"""RTSP, HTTP and V4L2 cameras through PyAV, decoded on the CPU."""

import errno
import threading
import time
from collections.abc import Generator, Iterator
from dataclasses import replace
from typing import Any

import av

from edge_yolo.core.frame import Frame
from edge_yolo.core.limits import MAX_PIXELS
from edge_yolo.media.cameras.camera import FIRST_PICTURE_S, TLS_ADVICE, Camera, CameraLost, authorities_file
from edge_yolo.media.decoded import ANY_METADATA, as_frame

# FFmpeg's own defaults study a stream for seconds before the first frame.
_QUICK_START = {"fpsprobesize": "0", "analyzeduration": "500000"}
_RTSP = {"rtsp_transport": "tcp", "allowed_media_types": "video", "probesize": "32"}
_V4L2_OPTIONS = {"size": "video_size", "fps": "framerate", "format": "input_format"}
_ENDLESS_FORMATS = ("mpjpeg", "hls", "dash")  # whatever length the server declares
_CAUGHT_UP_S = 0.01  # a reader that waits this long for a packet has none queued


def _options(camera: Camera) -> dict[str, str]:
    if camera.kind == "v4l2":
        return {_V4L2_OPTIONS[key]: value.replace("yuyv", "yuyv422") for key, value in camera.options.items()}
    options = _QUICK_START | (_RTSP if camera.over_rtsp else {})
    if camera.over_tls:
        # FFmpeg 8 verifies nothing unless asked, and PyAV's wheels look for authorities only in /etc/pki.
        options |= {"tls_verify": "1", "ca_file": authorities_file()}
    return options


class AvCapture:
    def __init__(self, camera: Camera) -> None:
        self.path, self.recorded = "PyAV", False
        self._camera = camera

    def frames(self, stopping: threading.Event) -> Generator[Frame, None, None]:
        began_s, opened = time.monotonic(), False
        try:
            with self._open() as container:
                opened = True
                yield from self._decode(container, stopping)
            return
        except (av.FFmpegError, OSError) as error:
            # PyAV's own text repeats the URL, and it calls a timeout "invalid data" or "exit requested".
            slow_to_open = not opened and time.monotonic() - began_s >= self._camera.timeout_s
            if slow_to_open or isinstance(error, av.ExitError):
                reason = f"no answer in {self._camera.timeout_s:g} s"
            elif not opened and self._camera.over_tls and error.errno == errno.EIO:
                reason = f"TLS failed; {TLS_ADVICE}"
            else:
                reason = str(error.strerror)
        raise CameraLost(reason)  # out here, so that it has no context with the password in it

    def _open(self) -> av.container.InputContainer:
        camera, address = self._camera, self._camera.address
        container: av.container.InputContainer = av.open(
            address.url(credentials=True) if address else camera.target,
            "r",
            format=None if address else "v4l2",
            container_options=_options(camera),
            timeout=camera.timeout_s,
            **ANY_METADATA,
        )
        return container

    def _decode(
        self, container: av.container.InputContainer, stopping: threading.Event
    ) -> Generator[Frame, None, None]:
        stream = next(iter(container.streams.video), None)
        if stream is None or stream.codec_context is None:
            raise CameraLost("the stream has no video that FFmpeg can decode")
        stream.codec_context.options = {"max_pixels": str(MAX_PIXELS)}
        self.path = f"PyAV, {stream.codec_context.name} decoded on the CPU"
        over_http = self._camera.kind == "network" and not self._camera.over_rtsp
        self.recorded = (
            over_http and (container.size or 0) > 0 and container.format.name not in _ENDLESS_FORMATS
        )
        packets, pictured_s = container.demux(stream), time.monotonic()
        started = False  # before a key frame, some decoders make up grey pictures
        for packet in packets if self.recorded else self._timely(packets):
            if stopping.is_set():
                return
            received_s = time.monotonic()
            try:
                started |= packet.is_keyframe
                pictures = packet.decode() if started else []
            except av.InvalidDataError:
                if self.recorded:
                    raise
                pictures = []  # one damaged packet is no reason to reconnect
            for picture in pictures:
                frame = as_frame(picture, stream, self._camera.name, 0, picture.time or 0.0)
                yield replace(frame, decode_s=time.monotonic() - received_s)
                pictured_s = received_s = time.monotonic()
            if time.monotonic() - pictured_s > FIRST_PICTURE_S + self._camera.timeout_s:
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
                    raise CameraLost(f"decoding fell {limit_s:g} s behind; use a smaller or slower stream")
            yield packet
            asked_s = time.monotonic()
