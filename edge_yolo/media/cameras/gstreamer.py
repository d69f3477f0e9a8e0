"""Cameras through GStreamer, in this process, so that no password is ever on a command line."""

import re
import threading
import time
from collections.abc import Generator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from edge_yolo.core.addresses import Address
from edge_yolo.core.colour import ColourMatrix
from edge_yolo.core.errors import InputError, SetupError
from edge_yolo.core.frame import Frame, PixelFormat, plane_shapes, with_square_pixels
from edge_yolo.media.cameras.camera import (
    FIRST_PICTURE_S,
    TLS_ADVICE,
    Camera,
    CameraLost,
    FellBehind,
    LoginRefused,
    SinglePicture,
    authorities_file,
)
from edge_yolo.media.cameras.gst_pipelines import (
    BACKLOG,
    CONVERTER,
    DECODER,
    SINK,
    SOURCE,
    advice_for,
    autoplugged,
    c_library,
    gstreamer,
    launch_line,
    next_error,
    parse_pipeline,
)
from edge_yolo.media.cameras.gst_probes import Probes, is_decoder, names_in
from edge_yolo.media.cameras.intake import Admitted, Intake
from edge_yolo.media.cameras.modes import csi_options, usb_options
from edge_yolo.media.gpu.check import warn_of_fall_back
from edge_yolo.media.gpu.nvmm import NvmmFrames, is_nvmm
from edge_yolo.media.sampling import Sampler

_POLL_NS = 100_000_000
_FORMATS: dict[str, PixelFormat] = {"NV12": "nv12", "I420": "i420", "BGRx": "bgrx"}
_MATRICES: dict[str, ColourMatrix] = {"bt709": "bt709", "smpte240m": "bt709", "bt2020": "bt2020"}
_TRY, _SKIP = 0, 2  # GstAutoplugSelectResult
_ARGUS_ADVICE = (
    "Argus gave no frame. Check that the sensor is set up with jetson-io and that no other program has it. "
    "If nvargus-daemon has restarted, edge-yolo must be restarted too"
)


def _choose_decoder(decodebin: Any, pad: Any, caps: Any, factory: Any) -> int:
    """nvv4l2decoder outranks jpegdec, but needs a flag for JPEG on Orin and cannot decode it on Thor."""
    is_jpeg = caps.get_structure(0).get_name() == "image/jpeg"
    return _SKIP if is_jpeg and factory.get_name().startswith("nv") else _TRY


def _lead_jpeg_past_nvvidconv(decodebin: Any, pad: Any) -> None:
    """It takes any YUV in system memory for limited range."""
    if pad.is_linked() and "jpegdec" in names_in(decodebin, is_decoder):
        inlet = decodebin.get_parent().get_by_name(CONVERTER).get_static_pad("sink")
        pad.unlink(pad.get_peer())
        inlet.get_peer().unlink(inlet)
        pad.link(inlet)


class _NotNegotiated(CameraLost):
    """Two elements have no format in common."""


class _Handshake:
    """What rtspsrc is told, and tells, while it connects."""

    def __init__(self, source: Any, address: Address) -> None:
        self.described = self.set_up = False
        self._address, self._last_request = address, None
        source.connect("before-send", self._limit_logins)
        source.connect("select-stream", self._wants)
        source.connect("pad-added", lambda *_: setattr(self, "set_up", True))

    def _wants(self, source: Any, number: int, caps: Any) -> bool:
        self.described = True
        return bool(caps.get_structure(0).get_string("media") == "video")

    def _limit_logins(self, source: Any, message: Any) -> bool:
        """rtspsrc would repeat a refused login eight times. With none to give, it stops at one."""
        request = message.parse_request()[1]
        repeated, self._last_request = request == self._last_request and not self.described, request
        if self._address.username:
            source.set_property("user-id", None if repeated else self._address.username)
            source.set_property("user-pw", None if repeated else self._address.password)
        return True


class GstCapture:
    def __init__(self, camera: Camera, intake: Intake | None = None) -> None:
        self.path, self.recorded = "GStreamer", False
        self._camera, self._intake = camera, intake or Intake(Sampler(camera.fps))
        self._gst, self._video, self._glib = gstreamer()
        for element in autoplugged(camera):
            if not self._gst.ElementFactory.find(element):
                raise self._missing(element)
        self._assemble(camera, on_gpu=False)
        self._nvmm_works = camera.kind != "gst"  # a user's own pipeline ends in system memory

    def frames(self, stopping: threading.Event) -> Generator[Frame, None, None]:
        """If pictures come and none gets through as NVMM, system memory is tried at once."""
        fault: Exception | None = None
        if self._intake.sampler.on_gpu and self._nvmm_works:
            heard_s, self._delivered = self._intake.heard_s, False
            try:
                yield from self._connect(stopping, on_gpu=True)
                return
            except (CameraLost, InputError, SetupError) as error:
                is_refusal = isinstance(error, _NotNegotiated | InputError | SetupError)
                if self._delivered or isinstance(error, SinglePicture):
                    raise
                if not is_refusal and self._intake.heard_s == heard_s:
                    raise
                fault = error.with_traceback(None)
        with closing(self._connect(stopping, on_gpu=False)) as frames:
            for frame in frames:
                if fault and self._nvmm_works:
                    self._nvmm_works = False
                    warn_of_fall_back(self._camera.name, fault)
                yield frame

    def _connect(self, stopping: threading.Event, on_gpu: bool) -> Generator[Frame, None, None]:
        camera = self._camera
        if camera.kind in ("csi", "v4l2"):
            camera = replace(camera, options=(csi_options if camera.kind == "csi" else usb_options)(camera))
        pipeline, handshake = self._assemble(camera, on_gpu), None
        if camera.address and camera.over_rtsp:
            handshake = _Handshake(pipeline.get_by_name(SOURCE), camera.address)
        try:
            yield from self._play(pipeline, stopping)
            return
        except CameraLost as lost:
            # Given both transports, rtspsrc would try UDP first.
            tcp_refused = handshake and handshake.described and not handshake.set_up
            if not tcp_refused or camera.transport or camera.over_tls or isinstance(lost, LoginRefused):
                raise
        assert camera.address
        pipeline = self._assemble(replace(camera, transport="udp"), on_gpu)
        _Handshake(pipeline.get_by_name(SOURCE), camera.address)
        yield from self._play(pipeline, stopping)

    def _play(self, pipeline: Any, stopping: threading.Event) -> Generator[Frame, None, None]:
        gst, camera, intake = self._gst, self._camera, self._intake
        sink, backlog = pipeline.get_by_name(SINK), pipeline.get_by_name(BACKLOG)
        probes, nvmm = Probes(gst, pipeline, camera, intake), NvmmFrames(gst, camera.name, self._host_frame)
        # A snapshot is known only by the end of the stream, so it waits for that or for a second picture.
        held: Frame | None = None
        try:
            probes.live = pipeline.set_state(gst.State.PAUSED) == gst.StateChangeReturn.NO_PREROLL
            pipeline.set_state(gst.State.PLAYING)
            first, limit_s = True, FIRST_PICTURE_S + camera.timeout_s
            asked_s, seen = time.monotonic(), intake.sampler.seen
            while not stopping.is_set():
                sample = sink.emit("try-pull-sample", _POLL_NS)
                self._raise_errors(pipeline, connecting=first)
                if probes.lost:
                    raise probes.lost
                if backlog and backlog.get_property("current-level-time") > camera.timeout_s * 1e9:
                    raise FellBehind(camera.timeout_s)
                if time.monotonic() - max(asked_s, intake.heard_s or 0) >= limit_s:
                    raise CameraLost(f"no frame for {limit_s:g} s")
                if sample and first:
                    self.recorded = probes.recorded
                    sink.set_property("drop", not self.recorded)
                    limit_s = limit_s if self.recorded else camera.timeout_s
                if sample and not self.recorded:
                    sample = sink.emit("try-pull-sample", 0) or sample
                if held and intake.sampler.seen > seen + 1:
                    frame, held = held, None
                    yield frame
                if sample and (admitted := probes.admitted(sample.get_buffer().pts)):
                    frame, sample = self._as_frame(sample, admitted, nvmm), None
                    self.path = probes.path + (", on the GPU" if frame.on_device else "")
                    self._delivered = True
                    if first and probes.bare_pictures and intake.sampler.seen == seen + 1:
                        held = frame
                    else:
                        yield frame
                    first, asked_s = False, time.monotonic()
                elif not sample and sink.get_property("eos"):
                    self._raise_errors(pipeline, connecting=first)
                    if held:
                        intake.sampler.seen -= 1
                        raise SinglePicture
                    if first and camera.kind == "csi":  # it ends, with no error, whatever went wrong
                        raise CameraLost(_ARGUS_ADVICE)
                    return
        finally:
            self._nvmm_works &= not nvmm.faulted
            nvmm.close()
            pipeline.set_state(gst.State.NULL)
            probes.close()

    def _assemble(self, camera: Camera, on_gpu: bool) -> Any:
        gst = self._gst
        try:
            pipeline = parse_pipeline(launch_line(camera, on_gpu))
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
        connect_s = self._camera.connect_s
        source.set_property("location", address.url(credentials=False))
        if address.username:
            source.set_property("user-id", address.username)
            source.set_property("user-pw", address.password)
        if self._camera.over_rtsp:
            source.set_property("tcp-timeout", round(connect_s * 1e6))
        else:
            source.set_property("timeout", min(max(round(connect_s), 1), 3600))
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

    def _raise_errors(self, pipeline: Any, connecting: bool) -> None:
        gst, camera = self._gst, self._camera
        if not (message := next_error(pipeline)):
            return
        error, details = message.parse_error()[0], message.parse_error_details()
        if error.matches(gst.ResourceError.quark(), gst.ResourceError.NOT_AUTHORIZED):
            raise LoginRefused
        text, kind = camera.scrubbed(error.message).rstrip("."), CameraLost
        if details and details.get_int("flow-return") == (True, gst.FlowReturn.NOT_NEGOTIATED):
            text = "it cannot give the size, rate or format that the rest of the pipeline asks for"
            kind = _NotNegotiated
        elif connecting and camera.over_tls:  # GStreamer's words do not tell that TLS failed
            text += f"; {TLS_ADVICE}"
        elif camera.kind == "csi":
            text += f". {_ARGUS_ADVICE}"
        raise kind(f"{message.src.get_name().rstrip('0123456789')}: {text}")

    def _as_frame(self, sample: Any, admitted: Admitted, nvmm: NvmmFrames) -> Frame:
        frame = nvmm.frame(sample) if is_nvmm(sample) else self._host_frame(sample)
        frame = replace(frame, source=self._camera.name, index=admitted.number, time_s=admitted.time_s)
        info = self._video.VideoInfo.new_from_caps(sample.get_caps())
        return with_square_pixels(frame, info.par_n / info.par_d)

    def _host_frame(self, sample: Any) -> Frame:
        buffer, info = sample.get_buffer(), self._video.VideoInfo.new_from_caps(sample.get_caps())
        layout = self._video.buffer_get_video_meta(buffer) or info
        pixel_format = _FORMATS[info.finfo.name]
        shapes = plane_shapes(pixel_format, info.height, info.width)
        # A copy: a camera has few buffers, and stalls if a slow consumer keeps them.
        content = np.empty(buffer.get_size(), np.uint8)
        c_library().gst_buffer_extract(hash(buffer), 0, content.ctypes.data, content.size)
        planes: tuple[Any, ...] = tuple(
            np.ndarray(shape, np.uint8, content, offset, (stride, *shape[2:], 1))
            for shape, offset, stride in zip(shapes, layout.offset, layout.stride, strict=False)
        )
        matrix = _MATRICES.get(info.colorimetry.matrix.value_nick, "bt601")
        full_range = info.colorimetry.range.value_nick == "0-255"
        return Frame(planes, pixel_format, matrix, full_range)
