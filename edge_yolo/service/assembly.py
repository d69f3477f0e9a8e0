"""The feeds, models and lanes that a pipeline's keys stand for."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import msgspec
import numpy as np

from edge_yolo.backends.protocol import Backend
from edge_yolo.core.errors import InputError
from edge_yolo.core.frame import Frame
from edge_yolo.core.options import HINTS, THRESHOLDS, Options, overridden, parse_thresholds
from edge_yolo.core.spec import ModelSpec
from edge_yolo.detector import Detector, open_second
from edge_yolo.media.cameras.camera import is_live, parse_camera
from edge_yolo.media.sources import OnError, expand
from edge_yolo.models.references import model_inputs, names_an_engine
from edge_yolo.service.config import TLS_FILES, CameraConfig, Config, given
from edge_yolo.service.document import Document
from edge_yolo.streaming.feeds import Feed
from edge_yolo.streaming.scheduler import Lane
from edge_yolo.streaming.second_options import SecondOptions
from edge_yolo.streaming.sources import FileFeed, frame_sizes

# A change to one of these reconnects the camera.
_CONNECTION_KEYS = ("name", "source", "username", "password", "timeout_s", "transport")
_BLANK = Frame((np.zeros((72, 128, 3), np.uint8),))


class Assembly:
    """One state of a pipeline. Its successor takes over each feed and model that has not changed."""

    def __init__(
        self,
        config: Config,
        document: Document,
        earlier: "Assembly | None",
        rereads: bool,
        on_error: OnError,
        duration_s: float | None,
        feeds: Sequence[Feed],
    ) -> None:
        """Makes the feeds, but for `feeds`, which serve the cameras of their names. `load` does the rest."""
        self.config, self._document, self._on_error, self._duration_s = config, document, on_error, duration_s
        self.options = Options.parse(given(config.detector))
        self.lanes: list[Lane] = []
        self._detectors: dict[Hashable, Detector] = {}
        self._inherited: dict[Hashable, Detector] = dict(earlier._detectors) if earlier else {}
        self._stamps: dict[str, Hashable] = {}  # of each model's files
        self._known = earlier._stamps if earlier and not rereads else {}
        self._feeds: dict[Hashable, Feed] = {}
        ready: dict[Hashable, Feed] = earlier._feeds if earlier else {feed.name: feed for feed in feeds}
        for number, camera in enumerate(config.cameras):
            key = tuple(getattr(camera, name) for name in _CONNECTION_KEYS)
            with document.at(f"cameras[{number}].source"):
                self._feeds[key] = ready.get(key) or ready.get(camera.name) or self._feed(camera)
            if not earlier:
                self._feeds[key].fps = camera.fps
        self._files = {
            model: model_inputs(model, self.options.names, self.options.spec) for model in self._models()
        }

    @property
    def has_cameras(self) -> bool:
        return any(feed.is_camera for feed in self._feeds.values())

    @property
    def description(self) -> str:
        return "; ".join(dict.fromkeys(detector.backend for detector in self._detectors.values()))

    def inputs(self) -> list[Path]:
        """The files that are read, for outputs to keep clear of."""
        paths = [
            file.name for feed in self._feeds.values() if isinstance(feed, FileFeed) for file in feed.files
        ]
        paths += given(mqtt, TLS_FILES).values() if (mqtt := self.config.sinks.mqtt) else []
        paths += [str(file) for camera in self.config.cameras for then in camera.then for file in then.files]
        return [*map(Path, paths), *(file for files in self._files.values() for file in files)]

    def load(self) -> None:
        lanes: dict[int, Lane] = {}
        for model, numbers in self._models().items():
            detector = self._detector(model, numbers)
            for number in numbers:
                lanes[number] = lane = self._lane(number, detector.spec)._replace(backend=detector.runtime)
                if detector.spec.baked:  # which would refuse these thresholds only at the first frame
                    with self._document.at(f"cameras[{number}]"):
                        detector.runtime.detect([_BLANK], lane.settings)
        self.lanes = [lanes[number] for number in sorted(lanes)]
        self._inherited.clear()

    def close(self, keeping: "Assembly | None" = None) -> None:
        for detector in self._detectors.values():
            if not keeping or detector not in keeping._detectors.values():
                detector.close()

    def _feed(self, camera: CameraConfig) -> Feed:
        if is_live(camera.source):
            from edge_yolo.streaming.camera_feed import CameraFeed

            parsed = parse_camera(camera.source, camera.username, camera.password)
            return CameraFeed(
                replace(parsed, name=camera.name, timeout_s=camera.timeout_s, transport=camera.transport),
                self._on_error,
            )
        if "@" in str(camera.source) and not Path(str(camera.source)).exists():
            raise InputError("this is neither a file nor a URL. A URL begins with rtsp:// or http://.")
        file, *more = expand(str(camera.source))
        if more or file.kind == "image":
            raise InputError("this must be a camera or one video. For images, use edge-yolo detect.")
        return FileFeed([file], self._on_error, self._duration_s, camera.name)

    def _models(self) -> dict[str, list[int]]:
        """With the numbers of each one's cameras."""
        models: dict[str, list[int]] = {} if self.config.cameras else {self.config.model: []}
        for number, camera in enumerate(self.config.cameras):
            models.setdefault(camera.model or self.config.model, []).append(number)
        return models

    def _detector(self, model: str, numbers: Sequence[int]) -> Detector:
        options, is_main = self.options, model == self.config.model
        if not is_main:  # what describes the main model's file, or how it is built, may not suit this one
            dropped = (*HINTS, "batch", "precision") if names_an_engine(model) else HINTS
            options = msgspec.structs.replace(options, **dict.fromkeys(dropped))
        if options.post != "plugin":  # so that a new threshold loads nothing
            options = msgspec.structs.replace(options, thresholds={})
        feeds = [list(self._feeds.values())[number] for number in numbers]
        cameras = max(sum(feed.is_camera for feed in feeds), 1)
        sizes = [
            size and self.config.cameras[number].region.view_size(size)
            for number, feed in zip(numbers, feeds, strict=True)
            for size in frame_sizes(feed)
        ]
        # An engine for every shape will always do, and one fitted to the frames only while they stay.
        fitted = options.for_frames(sizes)
        for key in (self._key(model, choice, self._files[model]) for choice in (options, fitted)):
            if key in self._inherited:
                return self._detectors.setdefault(key, self._inherited[key])
        options = msgspec.structs.replace(fitted, cameras=cameras)
        with self._document.at("model" if is_main else f"cameras[{numbers[0]}].model"):
            detector = Detector.open(model, options, lambda spec: [self._lane(at, spec) for at in numbers])
            self._detectors[key] = detector
            if self._inherited:  # a model that loads but cannot run must not take over
                detector(_BLANK)
        return detector

    def _second(self, number: int, second: SecondOptions) -> Backend:
        with self._document.at(f"cameras[{number}].then[{self.config.cameras[number].then.index(second)}]"):
            options = second.loading(self.options)
            if (key := self._key(second.model, options, second.files)) not in self._detectors:
                self._detectors[key] = self._inherited.get(key) or open_second(second.model, options)
        return self._detectors[key].runtime

    def _lane(self, number: int, spec: ModelSpec) -> Lane:
        camera, key = self.config.cameras[number], f"cameras[{number}]"
        own = parse_thresholds(given(camera, THRESHOLDS))
        with self._document.at(f"{key if 'classes' in own else 'detector'}.classes"):
            settings = overridden(spec.defaults, spec, {**self.options.thresholds, **own})
        if camera.track is None:
            camera = msgspec.structs.replace(camera, track=self.config.track)
        feeds = list(self._feeds.values())
        with self._document.at(key):
            stages = camera.stages(spec, feeds[number], feeds, partial(self._second, number))
        return Lane(feeds[number], settings, stages, fps=camera.fps)

    def _key(self, model: str, options: Options, files: Sequence[Path]) -> Hashable:
        """Equal for as long as a loaded model will do. Only a reload or `set_model` heeds a changed file."""
        stamps = tuple((at.st_ino, at.st_size, at.st_mtime_ns) for at in map(Path.stat, files))
        return model, repr(options), self._stamps.setdefault(model, self._known.get(model, stamps))
