"""Cameras through GStreamer, in this process, so that no password is ever on a command line."""

import re
import threading
import time
from collections.abc import Callable, Generator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from edge_yolo.core.addresses import Address
from edge_yolo.core.errors import InputError, SetupError
from edge_yolo.core.frame import ColourMatrix, Frame, PixelFormat
from edge_yolo.media.aspect import with_square_pixels
from edge_yolo.media.cameras.camera import FIRST_PICTURE_S, TLS_ADVICE, Camera, CameraLost, authorities_file
from edge_yolo.media.cameras.gst_pipelines import (
    CONVERTER,
    DECODER,
    SINK,
    SOURCE,
    advice_for,
    autoplugged,
    launch_line,
)

_POLL_NS = 50_000_000
_FORMATS: dict[str, PixelFormat] = {"NV12": "nv12", "I420": "i420", "BGRx": "bgrx"}
_MATRICES: dict[str, ColourMatrix] = {"bt709": "bt709", "smpte240m": "bt709", "bt2020": "bt2020"}
_FILE_SOURCES = {"filesrc", "multifilesrc", "videotestsrc"}
_TRY, _SKIP = 0, 2  # GstAutoplugSelectResult


@cache
def gstreamer() -> tuple[Any, Any, Any]:
    """The modules Gst, GstVideo and GLib, ready for use."""
    try:
        import gi

        gi.require_versions({"Gst": "1.0", "GstVideo": "1.0"})
        from gi.repository import GLib, Gst, GstVideo
    except (ImportError, ValueError) as error:
        raise SetupError(
            f"GStreamer's Python bindings are missing ({error}). Run: sudo apt install python3-gi "
            "gir1.2-gst-plugins-base-1.0, and use a virtual environment made with --system-site-packages."
        ) from None
    Gst.init([])
    return Gst, GstVideo, GLib


def _roles(element: Any) -> list[str]:
    return (factory.get_metadata("klass") if (factory := element.get_factory()) else "").split("/")


def _is_decoder(element: Any) -> bool:
    return "Decoder" in _roles(element) and "Bin" not in _roles(element)


def _is_source(element: Any) -> bool:
    return bool({"Source", "Capture"} & set(_roles(element)))  # nvarguscamerasrc is a Video/Capture


def _names_in(container: Any, wanted: Callable[[Any], bool]) -> list[str]:
    elements: list[Any] = []
    container.iterate_recurse().foreach(elements.append)
    return [element.get_factory().get_name() for element in elements if wanted(element)]


def _choose_decoder(decodebin: Any, pad: Any, caps: Any, factory: Any) -> int:
    """nvv4l2decoder outranks jpegdec, but needs a flag for JPEG on Orin and cannot decode it on Thor."""
    is_jpeg = caps.get_structure(0).get_name() == "image/jpeg"
    return _SKIP if is_jpeg and factory.get_name().startswith("nv") else _TRY


def _lead_jpeg_past_nvvidconv(decodebin: Any, pad: Any) -> None:
    """It takes any YUV in system memory for limited range."""
    if pad.is_linked() and "jpegdec" in _names_in(decodebin, _is_decoder):
        inlet = decodebin.get_parent().get_by_name(CONVERTER).get_static_pad("sink")
        pad.unlink(pad.get_peer())
        inlet.get_peer().unlink(inlet)
        pad.link(inlet)


class GstCapture:
    def __init__(self, camera: Camera) -> None:
        self.path, self.recorded = "GStreamer", False
        self._camera = camera
        self._gst, self._video, self._glib = gstreamer()
        for element in autoplugged(camera):
            if not self._gst.ElementFactory.find(element):
                raise self._missing(element)
        self._assemble()

    def frames(self, stopping: threading.Event) -> Generator[Frame, None, None]:
        gst, pipeline = self._gst, self._assemble()
        sink, bus = pipeline.get_by_name(SINK), pipeline.get_bus()
        pipeline.iterate_recurse().foreach(self._start_at_key_frame)
        pipeline.connect("deep-element-added", lambda _, __, element: self._start_at_key_frame(element))
        try:
            live = pipeline.set_state(gst.State.PAUSED) == gst.StateChangeReturn.NO_PREROLL
            pipeline.set_state(gst.State.PLAYING)
            first, limit_s = True, FIRST_PICTURE_S + self._camera.timeout_s
            asked_s = time.monotonic()
            while not stopping.is_set():
                sample = sink.emit("try-pull-sample", _POLL_NS)
                self._raise_errors(bus, connecting=first)
                if time.monotonic() - asked_s >= limit_s:
                    raise CameraLost(f"no frame for {limit_s:g} s")
                if sample:
                    if first:
                        self._study(pipeline, live)
                    yield self._as_frame(sample)
                    first, asked_s = False, time.monotonic()
                    limit_s = limit_s if self.recorded else self._camera.timeout_s
                elif sink.get_property("eos"):
                    self._raise_errors(bus, connecting=first)
                    return
        finally:
            pipeline.set_state(gst.State.NULL)

    def _assemble(self) -> Any:
        camera, gst = self._camera, self._gst
        try:
            pipeline = gst.parse_launch_full(launch_line(camera), None, gst.ParseFlags.FATAL_ERRORS)
        except self._glib.Error as error:
            pipeline, no_element = None, error.code == gst.ParseError.NO_SUCH_ELEMENT
            message = camera.scrubbed(error.message)
        if pipeline is None:
            if no_element and (element := re.search(r"[\"\u201c\u201e\u00ab]\s*([\w-]+)", message)):
                raise self._missing(element[1])
            raise InputError(f"{camera.name}: GStreamer cannot use this pipeline: {message}.")
        if camera.address:
            self._point_at(camera.address, pipeline.get_by_name(SOURCE))
            decodebin = pipeline.get_by_name(DECODER)
            decodebin.connect("autoplug-select", _choose_decoder)
            decodebin.connect("pad-added", _lead_jpeg_past_nvvidconv)
        return pipeline

    def _point_at(self, address: Address, source: Any) -> None:
        timeout_s = self._camera.timeout_s
        source.set_property("location", address.url(credentials=False))
        if address.username:
            source.set_property("user-id", address.username)
            source.set_property("user-pw", address.password)
        if self._camera.over_rtsp:
            source.set_property("tcp-timeout", round(timeout_s * 1e6))
        else:
            source.set_property("timeout", min(max(round(timeout_s), 1), 3600))
        if self._camera.over_tls:
            source.set_property("tls-database", self._authorities())

    def _authorities(self) -> Any:
        from gi.repository import Gio

        path = Path(authorities_file()).absolute()
        try:
            return Gio.TlsFileDatabase.new(str(path))
        except self._glib.Error as error:
            raise SetupError(f"{path}: GStreamer cannot load these certificates: {error.message}.") from None

    def _missing(self, element: str) -> SetupError:
        return SetupError(f"{self._camera.name}: GStreamer has no element {element!r}. {advice_for(element)}")

    def _raise_errors(self, bus: Any, connecting: bool) -> None:
        # This also discards every other message, which would pile up for as long as the camera runs.
        if message := bus.pop_filtered(self._gst.MessageType.ERROR):
            text = self._camera.scrubbed(message.parse_error()[0].message).rstrip(".")
            if connecting and self._camera.over_tls:  # GStreamer's words do not tell that TLS failed
                text += f"; {TLS_ADVICE}"
            raise CameraLost(f"{message.src.get_name().rstrip('0123456789')}: {text}")

    def _start_at_key_frame(self, element: Any) -> None:
        """A decoder that joins a stream midway makes up grey pictures until the next key frame."""
        gst = self._gst

        def probe(pad: Any, info: Any) -> Any:
            depends = info.get_buffer().has_flags(gst.BufferFlags.DELTA_UNIT)
            return gst.PadProbeReturn.DROP if depends else gst.PadProbeReturn.REMOVE

        if _is_decoder(element) and (pad := element.get_static_pad("sink")):
            pad.add_probe(gst.PadProbeType.BUFFER, probe)

    def _study(self, pipeline: Any, live: bool) -> None:
        """Only a running pipeline tells which decoder was chosen, and whether it has an end."""
        sources, decoders = set(_names_in(pipeline, _is_source)), _names_in(pipeline, _is_decoder)
        self.path = f"GStreamer, {' and '.join(sorted(sources) + decoders)}"
        has_length = pipeline.query_duration(self._gst.Format.TIME)[1] > 0
        self.recorded = not live and (has_length or sources <= _FILE_SOURCES)

    def _as_frame(self, sample: Any) -> Frame:
        buffer, info = sample.get_buffer(), self._video.VideoInfo.new_from_caps(sample.get_caps())
        layout = self._video.buffer_get_video_meta(buffer) or info
        pixel_format, (height, width) = _FORMATS[info.finfo.name], (info.height, info.width)
        chroma = ((height + 1) // 2, (width + 1) // 2)
        shapes: dict[PixelFormat, list[tuple[int, ...]]] = {
            "bgrx": [(height, width, 4)],
            "nv12": [(height, width), (*chroma, 2)],
            "i420": [(height, width), chroma, chroma],
        }
        # A copy: a camera has few buffers, and stalls if a slow consumer keeps them.
        content = buffer.extract_dup(0, buffer.get_size())
        planes: tuple[Any, ...] = tuple(
            np.ndarray(shape, np.uint8, content, offset, (stride, *shape[2:], 1))
            for shape, offset, stride in zip(shapes[pixel_format], layout.offset, layout.stride, strict=False)
        )
        matrix = _MATRICES.get(info.colorimetry.matrix.value_nick, "bt601")
        time_s = 0.0 if buffer.pts == self._gst.CLOCK_TIME_NONE else buffer.pts / 1e9
        full_range = info.colorimetry.range.value_nick == "0-255"
        frame = Frame(planes, pixel_format, matrix, full_range, self._camera.name, time_s=time_s)
        return with_square_pixels(frame, info.par_n / info.par_d)
