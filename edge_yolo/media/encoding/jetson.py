"""Jetson's H.264 encoder, through GStreamer."""

import threading
import time
from collections import deque
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge_yolo.core.errors import SetupError
from edge_yolo.media.cameras.gst_pipelines import gstreamer, next_error, parse_pipeline
from edge_yolo.media.encoding.codec import KEY_FRAMES, EncoderFault, Format, Packet, Picture

ELEMENT = "nvv4l2h264enc"
PATIENCE_S = 5.0

# It is told a steady rate, so each frame gets the same bits however slowly or unevenly frames come.
_RATE, _BITS_PER_PIXEL = 30, 0.12
_MOST_HELD = 12  # frames: more than its pools take
_POLL_NS = 20_000_000
_PIPELINE = (
    "appsrc name=in format=time max-bytes=0 caps=video/x-raw,format=I420,width={width},height={height},"
    "framerate={rate}/1,colorimetry=bt601 ! nvvidconv ! video/x-raw(memory:NVMM),format=NV12 ! "
    "{element} name=encoder ! h264parse config-interval=-1 ! "
    "video/x-h264,stream-format=byte-stream,alignment=au ! appsink name=out sync=false async=false"
)


class JetsonCodec:
    def __init__(self, form: Format) -> None:
        try:
            self._gst, _, glib = gstreamer()
        except SetupError as error:
            raise EncoderFault(str(error)) from None
        gst, (height, width) = self._gst, form.size
        line = _PIPELINE.format(width=width, height=height, rate=_RATE, element=ELEMENT)
        try:
            self._pipeline = parse_pipeline(line)
        except glib.Error as error:
            raise EncoderFault(error.message) from None
        self._in, self._encoder, self._out = map(self._pipeline.get_by_name, ("in", "encoder", "out"))
        self._ticks: deque[int] = deque()
        self._count = 0
        key_frames = min(max(round(form.rate), 1), KEY_FRAMES) if form.live else KEY_FRAMES
        settings = {
            "bitrate": max(round(height * width * _RATE * _BITS_PER_PIXEL), 200_000),
            "control-rate": 0,  # variable
            "profile": 4,  # high
            "iframeinterval": key_frames,
            "idrinterval": key_frames,
            "num-B-Frames": 0,
            "poc-type": 2,  # so that players wait for no reordering
            "insert-sps-pps": True,
            "insert-vui": True,
        }
        for name, value in settings.items():
            if self._encoder.find_property(name):  # Orin's and Thor's differ
                self._encoder.set_property(name, value)
        self._forces_keys = self._has_signal("force-IDR")
        self._started = self._pipeline.set_state(gst.State.PLAYING) != gst.StateChangeReturn.FAILURE

    def encode(self, picture: Picture | None) -> list[Packet]:
        self._raise_errors()
        if picture:
            if picture.key and self._count and self._forces_keys:
                self._encoder.emit("force-IDR")
            buffer = self._gst.Buffer.new_wrapped(_with_padded_rows(picture.i420))
            buffer.pts, buffer.duration = self._count * self._gst.SECOND // _RATE, self._gst.SECOND // _RATE
            self._count += 1
            self._ticks.append(picture.tick)
            self._in.emit("push-buffer", buffer)
        else:
            self._in.emit("end-of-stream")
        packets, deadline_s = [], time.monotonic() + PATIENCE_S
        while self._ticks:
            waiting = len(self._ticks) > (_MOST_HELD if picture else 0)
            if sample := self._out.emit("try-pull-sample", _POLL_NS if waiting else 0):
                packets.append(self._packet(sample.get_buffer()))
            elif not waiting:
                break
            else:
                self._raise_errors()
                if time.monotonic() > deadline_s or self._out.get_property("eos"):
                    raise EncoderFault("it took frames and did not give them back")
        return packets

    def close(self) -> None:
        """An encoder that hangs may hang in stopping too."""
        stop = threading.Thread(target=self._pipeline.set_state, args=(self._gst.State.NULL,), daemon=True)
        stop.start()
        stop.join(PATIENCE_S)

    def _has_signal(self, name: str) -> bool:
        from gi.repository import GObject

        return bool(GObject.signal_lookup(name, self._encoder.__gtype__))

    def _packet(self, buffer: Any) -> Packet:
        key = not buffer.has_flags(self._gst.BufferFlags.DELTA_UNIT)
        return Packet(buffer.extract_dup(0, buffer.get_size()), self._ticks.popleft(), key)

    def _raise_errors(self) -> None:
        if message := next_error(self._pipeline):
            raise EncoderFault(message.parse_error()[0].message)
        if not self._started:
            raise EncoderFault("it does not start")


def _with_padded_rows(i420: NDArray[np.uint8]) -> bytes:
    """GStreamer's rows are a multiple of four bytes long."""
    height, width = len(i420) * 2 // 3, i420.shape[1]
    if width % 8 == 0:
        return i420.tobytes()
    planes = i420[:height], i420[height:].reshape(height, width // 2)
    return b"".join(np.pad(plane, ((0, 0), (0, -plane.shape[1] % 4))).tobytes() for plane in planes)
