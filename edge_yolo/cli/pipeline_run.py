"""The work behind `run`: each key of a pipeline file becomes a feed, a threshold or a sink."""

from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from edge_yolo.cli.options import fitted_to_sources
from edge_yolo.cli.output import Failures, LineOutput, counted, print_result, refuse_media_name
from edge_yolo.cli.session import Session
from edge_yolo.core.addresses import SCHEME
from edge_yolo.core.errors import InputError
from edge_yolo.core.log import log
from edge_yolo.core.names import BUILT_IN_NAMES
from edge_yolo.core.outputs import STDOUT, refuse_overwriting
from edge_yolo.core.spec import Size
from edge_yolo.detector import Detector
from edge_yolo.media.cameras.camera import is_live, parse_camera
from edge_yolo.media.sources import DEMO, expand, frames, outline
from edge_yolo.models.references import model_inputs
from edge_yolo.service.config import CameraSection, Thresholds, read_pipeline
from edge_yolo.service.page.access import Access
from edge_yolo.service.sinks.mqtt import Broker, MqttSink
from edge_yolo.service.sinks.sink import LineSink
from edge_yolo.service.sinks.video import VideoSink
from edge_yolo.streaming.camera_feed import CameraFeed
from edge_yolo.streaming.feeds import Feed, RecordedFeed
from edge_yolo.streaming.scheduler import Lane
from edge_yolo.streaming.tracking import Tracker
from edge_yolo.streaming.zones import Surveyor

_TLS_FILES = ("ca", "cert", "key")  # the keys of sinks.mqtt that name files


class PipelineRun:
    def __init__(self, path: Path, duration_s: float | None) -> None:
        self._pipeline, self._file = read_pipeline(path)
        self._duration_s, self._failures = duration_s, Failures()
        self._model = self._file_or_word(self._pipeline.model, "demo")
        self._keywords: dict[str, Any] = self._pipeline.detector.given()
        for key, words in (("names", BUILT_IN_NAMES), ("spec", ())):
            if isinstance(self._keywords.get(key), str):
                self._keywords[key] = self._file_or_word(self._keywords[key], *words)
        if self._keywords.get("fit") in ("true", "false"):
            self._keywords["fit"] = self._keywords["fit"] == "true"
        self._inputs = [path, *model_inputs(self._model, *map(self._keywords.get, ("names", "spec")))]

    def run(self, check: bool) -> None:
        cameras = self._pipeline.cameras
        feeds, sizes = zip(
            *(self._feed(number, camera) for number, camera in enumerate(cameras)), strict=True
        )
        trackers = [self._tracker(camera) for camera in cameras]
        with ExitStack() as stack:
            session = Session(stack, persistent=self._json() != STDOUT and any(f.is_camera for f in feeds))
            self._open_sinks(session, check)
            session.surveyors = {
                c.name: Surveyor(c.zones, c.lines, c.anchor) for c in cameras if c.zones or c.lines
            }
            detector = stack.enter_context(self._open_detector(list(sizes)))
            lanes = []
            for number, (camera, feed, tracker) in enumerate(zip(cameras, feeds, trackers, strict=True)):
                with self._file.at(f"cameras[{number}]{'.classes' if camera.classes else ''}"):
                    lanes.append(Lane(feed, detector.settings_with(**camera.given(Thresholds)), tracker))
            if check:
                for camera, lane in zip(cameras, lanes, strict=True):
                    print_result(_describe(camera, lane))
                return
            log.info("%s", session.run(detector.scheduler(lanes), self._duration_s))
        self._failures.exit_if_any()

    def _file_or_word(self, name: str, *words: str) -> str:
        return name if name in words or SCHEME.match(name) else self._file.beside(name)

    def _json(self) -> str | None:
        sinks = self._pipeline.sinks
        if sinks.json == STDOUT or not sinks.given():
            return STDOUT
        return sinks.json and self._file.beside(sinks.json)

    def _feed(self, number: int, section: CameraSection) -> tuple[Feed, Size | None]:
        with self._file.at(f"cameras[{number}].source"):
            if is_live(section.source):
                camera = parse_camera(section.source, section.username, section.password)
                camera = replace(camera, name=section.name, timeout_s=section.timeout_s)
                return CameraFeed(camera, self._failures), camera.size
            if "@" in section.source and not Path(self._file.beside(section.source)).exists():
                raise InputError("this is neither a file nor a URL. A URL begins with rtsp:// or http://.")
            source, *more = expand(self._file_or_word(section.source, DEMO))
            if more or source.kind == "image":
                raise InputError("this must be a camera or one video. For images, use edge-yolo detect.")
        self._inputs.append(Path(source.name))
        named = (
            replace(frame, source=section.name)
            for frame in frames([source], self._failures, self._duration_s)
        )
        return RecordedFeed(named, section.name), outline(source).size

    def _tracker(self, camera: CameraSection) -> Tracker | None:
        asked = self._pipeline.track if camera.track is None else camera.track
        return Tracker() if asked or camera.zones or camera.lines else None

    def _open_detector(self, sizes: list[Size | None]) -> Detector:
        keywords = fitted_to_sources(self._keywords, sizes)
        # Chosen afterwards, so that a wrong name is reported at its own line. A plugin has them built in.
        classes = keywords.pop("classes", None) if keywords.get("post") != "plugin" else None
        with self._file.at("model"):
            detector = Detector(self._model, **keywords)
        with ExitStack() as on_failure, self._file.at("detector.classes"):
            on_failure.enter_context(detector)
            detector.settings = detector.settings_with(classes=classes)
            on_failure.pop_all()
        return detector

    def _open_sinks(self, session: Session, check: bool) -> None:
        """A check takes no port and makes no folder, so it can run beside the service."""
        sinks, file = self._pipeline.sinks, self._file
        if json := self._json():
            with file.at("sinks.json"):
                tls_files = [getattr(sinks.mqtt, key, None) for key in _TLS_FILES]
                refuse_overwriting([json], [*self._inputs, *map(file.beside, filter(None, tls_files))])
                refuse_media_name("json:", json, "FILE.jsonl")
            lines = session.stack.enter_context(closing(LineOutput(json, append=True)))
            session.add(LineSink("JSON", lines.write))
        if (video := sinks.video) and not check:
            with file.at("sinks.video.folder"):
                names = [camera.name for camera in self._pipeline.cameras]
                folder = Path(file.beside(video.folder))
                session.add(VideoSink(folder, names, video.segment_s, video.keep, self._inputs))
        if sinks.mqtt:
            given = sinks.mqtt.given()
            with file.at("sinks.mqtt"):
                files = {key: file.beside(given[key]) for key in _TLS_FILES if key in given}
                session.add(MqttSink(Broker.parse(**given | files)))
        if serve := sinks.serve:
            with file.at("sinks.serve.address"):
                access = Access.parse(serve.address, serve.token, serve.hosts)
                if not check:
                    session.serve(access, self._model)


def _describe(camera: CameraSection, lane: Lane) -> str:
    settings = lane.settings
    parts = [lane.feed.path, f"conf {settings.conf:g}", f"iou {settings.iou:g}"]
    parts += [] if settings.classes is None else [f"classes {' '.join(map(str, settings.classes))}"]
    parts += ["tracked"] if lane.tracker else []
    parts += [
        counted(len(found), noun) for noun, found in (("zone", camera.zones), ("line", camera.lines)) if found
    ]
    return f"{camera.name}: {', '.join(parts)}"
