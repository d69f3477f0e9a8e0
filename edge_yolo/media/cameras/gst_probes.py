"""The probes that put a running GStreamer pipeline's packets and pictures before the intake."""

from collections import deque
from collections.abc import Callable
from typing import Any

from edge_yolo.media.cameras.camera import Camera, CameraLost
from edge_yolo.media.cameras.gst_pipelines import CONVERTER, SOURCE
from edge_yolo.media.cameras.intake import Admitted, Intake

_CODECS = {"video/x-h264": "h264", "video/x-h265": "hevc", "image/jpeg": "mjpeg"}
_FILE_SOURCES = {"filesrc", "multifilesrc", "videotestsrc"}


def _roles(element: Any) -> list[str]:
    return (factory.get_metadata("klass") if (factory := element.get_factory()) else "").split("/")


def is_decoder(element: Any) -> bool:
    roles = _roles(element)
    return "Decoder" in roles and not {"Bin", "Audio"} & set(roles)


def _is_source(element: Any) -> bool:
    return bool({"Source", "Capture"} & set(_roles(element)))  # nvarguscamerasrc is a Video/Capture


def names_in(container: Any, wanted: Callable[[Any], bool]) -> list[str]:
    elements: list[Any] = []
    container.iterate_recurse().foreach(elements.append)
    return [element.get_factory().get_name() for element in elements if wanted(element)]


class Probes:
    """For one connection. A picture that is not used is dropped before anything converts it."""

    def __init__(self, gst: Any, pipeline: Any, camera: Camera, intake: Intake) -> None:
        self.live = False  # the pipeline's word, which it gives before a live source's first buffer
        self.path, self.recorded = "", False  # known by the first picture
        self.bare_pictures = False  # whether HTTP gives pictures in no container, and so perhaps only one
        self.lost: CameraLost | None = None
        self._gst, self._pipeline, self._camera, self._intake = gst, pipeline, camera, intake
        self._admitted: deque[tuple[int, Admitted]] = deque()
        self._decoders, self._multipart = 0, False
        self._size: tuple[int, int] | None = None
        intake.connected()
        pipeline.iterate_recurse().foreach(self._attach)
        self._handler = pipeline.connect("deep-element-added", lambda _, __, element: self._attach(element))
        if camera.kind == "gst":  # any of its own elements may need every frame
            self._watch(pipeline.get_by_name(CONVERTER), "sink", self._picture)
        elif not self._decoders and not camera.address:
            self._watch(pipeline.get_by_name(SOURCE), "src", self._picture)

    def close(self) -> None:
        """The pipeline holds these probes, so it would never be freed while they held it."""
        self._pipeline.disconnect(self._handler)
        self._pipeline = None

    def admitted(self, pts: int) -> Admitted | None:
        """What the intake said of the picture that has now reached the sink."""
        stamps = [stamp for stamp, _ in self._admitted.copy()]
        if not stamps:
            return None
        for _ in range(stamps.index(pts) if pts in stamps else 0):
            self._admitted.popleft()
            self._intake.overtaken += 1
        return self._admitted.popleft()[1]

    def _watch(self, element: Any, pad: str, passes: Callable[[Any, Any], bool]) -> None:
        answers = self._gst.PadProbeReturn.DROP, self._gst.PadProbeReturn.OK
        element.get_static_pad(pad).add_probe(
            self._gst.PadProbeType.BUFFER, lambda pad, info: answers[passes(pad, info.get_buffer())]
        )

    def _attach(self, element: Any) -> None:
        if (factory := element.get_factory()) and factory.get_name() == "multipartdemux":
            self._multipart = True
            element.set_property("single-stream", True)  # or decodebin waits for megabytes of other streams
        self._intake.paced |= "Adaptive" in _roles(element)
        if not is_decoder(element) or not element.get_static_pad("sink"):
            return
        self._decoders += 1
        if self._camera.kind != "gst":
            self._watch(element, "src", self._picture)
        known: list[Any] = []
        self._watch(element, "sink", lambda pad, buffer: self._packet(pad, buffer, known))

    def _packet(self, pad: Any, buffer: Any, known: list[Any]) -> bool:
        """`known` is this decoder's own: empty, or the caps under which its stream began."""
        intake, key = self._intake, not buffer.has_flags(self._gst.BufferFlags.DELTA_UNIT)
        if self._camera.kind == "gst" and self._decoders > 1:  # a mosaic, which has no one stream to keep
            if key and not known:
                known.append(None)
                intake.connected()
            return bool(known)
        if key or not known:
            caps = pad.get_current_caps().get_structure(0)
            record = caps.get_value("codec_data") if caps.has_field("codec_data") else None
            form = _CODECS.get(caps.get_name(), ""), record and record.extract_dup(0, record.get_size())
            if known != [form]:
                known[:] = [form]
                intake.encoded_as(*form)
        data = buffer.extract_dup(0, buffer.get_size()) if intake.reads_packets() else None
        return intake.packet(data, self._seconds(buffer), key, self.recorded)

    def _picture(self, pad: Any, buffer: Any) -> bool:
        if not self.path:
            self._study()
        admitted = self._intake.picture(self._seconds(buffer), self.recorded)
        if admitted and self._camera.address and not self.recorded:
            caps = pad.get_current_caps().get_structure(0)
            size = caps.get_value("width"), caps.get_value("height")
            if size != (self._size or size):  # nvvidconv may give blank pictures from here on
                self.lost = CameraLost(f"the picture changed to {size[0]}x{size[1]}")
            self._size = size
        if not admitted or self.lost:
            return False
        self._admitted.append((buffer.pts, admitted))
        return True

    def _seconds(self, buffer: Any) -> float | None:
        return None if buffer.pts == self._gst.CLOCK_TIME_NONE else float(buffer.pts / 1e9)

    def _study(self) -> None:
        """Only a running pipeline tells which decoder was chosen, and whether it has an end."""
        pipeline = self._pipeline
        sources, decoders = set(names_in(pipeline, _is_source)), names_in(pipeline, is_decoder)
        has_length = pipeline.query_duration(self._gst.Format.TIME)[1] > 0
        self.recorded = not self.live and (has_length or sources <= _FILE_SOURCES)
        stills = self._camera.over_http and names_in(
            pipeline, lambda it: {"Decoder", "Image"} <= set(_roles(it))
        )
        self.bare_pictures = bool(stills) and not self._multipart and not self.recorded
        self.path = f"GStreamer, {' and '.join(sorted(sources) + decoders)}"
