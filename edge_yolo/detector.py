"""The front door: one object that finds boxes, on whichever backend the machine has."""

import os
import threading
from collections.abc import Callable, Generator, Iterable
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload
from weakref import WeakSet

import msgspec
from numpy.typing import NDArray
from typing_extensions import Self

from edge_yolo.backends.classifier import ClassifierBackend
from edge_yolo.backends.gpu.availability import gpu_is_expected, hint_at_unused_gpu, open_device
from edge_yolo.backends.gpu.engine.shape_profile import Profile
from edge_yolo.backends.protocol import Backend
from edge_yolo.backends.tiled import TiledBackend
from edge_yolo.building.recipe import Recipe
from edge_yolo.core.cache import cached
from edge_yolo.core.detections import Detections
from edge_yolo.core.errors import InputError, SetupError
from edge_yolo.core.files import PathLike, file_identity
from edge_yolo.core.frame import Frame
from edge_yolo.core.log import log
from edge_yolo.core.names import BUILT_IN_NAMES
from edge_yolo.core.options import Options, overridden, parse_thresholds
from edge_yolo.core.settings import Settings
from edge_yolo.core.spec import ModelSpec
from edge_yolo.media.images import read_image
from edge_yolo.models.layouts.hints import Hints, gather_hints
from edge_yolo.models.prepare import Prepared, prepare
from edge_yolo.models.references import names_an_engine
from edge_yolo.streaming.camera_options import CameraOptions
from edge_yolo.streaming.feeds import OnState, RecordedFeed
from edge_yolo.streaming.result import Result
from edge_yolo.streaming.scheduler import Lane, Scheduler
from edge_yolo.streaming.second_options import SecondOptions
from edge_yolo.streaming.sources import feeds_of
from edge_yolo.streaming.stream import Stream

if TYPE_CHECKING:
    from edge_yolo.models.model import Model

Picture = NDArray[Any] | Frame | os.PathLike[str] | str
Approval = Callable[[ModelSpec], object]  # raises if the model will not do

_TILES_AT_ONCE = 9  # a 1080p frame and its eight tiles of 640
_CAMERAS_AT_ONCE = 8


class Detector:
    """Safe to call from any thread. The keywords are the command line's flags; `Options` declares them.

    A pickle holds the keywords and the model's path, and opens its own backend where it is loaded.
    """

    def __init__(self, model: PathLike, **keywords: Any) -> None:
        self._open(model, Options.parse(keywords))

    @classmethod
    def open(
        cls, model: PathLike, options: Options, approve: Approval | None = None, role: str = "backend"
    ) -> Self:
        """`approve` sees the model before a build that may take minutes. `role` begins its log line."""
        detector = cls.__new__(cls)
        detector._open(model, options, approve, role)
        return detector

    def _open(
        self, model: PathLike, options: Options, approve: Approval | None = None, role: str = "backend"
    ) -> None:
        def check(spec: ModelSpec) -> None:
            overridden(spec.defaults, spec, options.thresholds)
            if options.tile and spec.head.classifier:
                raise InputError(
                    f"{model} is a classifier, so it has no boxes to find in tiles. Leave tile out."
                )
            if approve:
                approve(spec)

        self._model = _anchored(model)
        self.options = msgspec.structs.replace(
            options, names=_anchored(options.names), spec=_anchored(options.spec)
        )
        self._backend = open_backend(model, options, check)
        if self.spec.head.classifier:
            self._backend = ClassifierBackend(self._backend)
        if options.tile:
            self._backend = TiledBackend(self._backend, options.tile)
        self.settings = overridden(self.spec.defaults, self.spec, options.thresholds)
        self._camera_streams = WeakSet[Stream]()
        self._seconds: dict[tuple[str, str], Detector] = {}
        self._loading = threading.Lock()
        log.info("%s: %s", role, self.backend)

    @property
    def spec(self) -> ModelSpec:
        return self._backend.spec

    @property
    def backend(self) -> str:
        """What runs the network, in words."""
        return self._backend.description

    @property
    def runtime(self) -> Backend:
        """What runs the network, for a scheduler."""
        return self._backend

    @overload
    def __call__(self, pictures: Picture, **thresholds: Any) -> Detections: ...

    @overload
    def __call__(self, pictures: list[Any] | tuple[Any, ...], **thresholds: Any) -> list[Detections]: ...

    def __call__(self, pictures: Any, **thresholds: Any) -> Detections | list[Detections]:
        """A BGR uint8 array (on the host or the GPU), a Frame or an image's path. A list gives a list."""
        settings = self.settings_with(**thresholds)
        if not isinstance(pictures, list | tuple):
            return self._backend.detect([_as_frame(pictures)], settings)[0]
        if any(isinstance(picture, str | os.PathLike) for picture in pictures):
            # Streaming keeps a long list of files from being decoded all at once.
            lane = Lane(RecordedFeed(map(_as_frame, pictures)), settings)
            return [result.detections for _, result in Scheduler(self._backend, [lane]).results()]
        return self._backend.detect([_as_frame(picture) for picture in pictures], settings)

    def stream(
        self,
        sources: PathLike | int | Frame | Iterable[Any],
        on_error: Callable[[InputError], None] | None = None,
        *,
        on_state: OnState | None = None,
        **keywords: Any,
    ) -> Stream:
        """Results from cameras, images, folders, globs, videos, arrays or Frames, each source's in order.

        A camera gives its newest frame, is reconnected for ever, and gives nothing while it is down;
        `on_state(name, state, reason)` hears of that, on the camera's thread. The rest give every frame.
        `on_error` is told of each file that cannot be read, and the stream goes on; without it, it is raised.
        The keywords are thresholds, and a camera's keys from the pipeline file, such as `track` and `then`.
        Second models stay loaded for later streams, until this Detector is closed.
        """
        own = {key: keywords.pop(key) for key in CameraOptions.__struct_fields__ if key in keywords}
        settings, each = self.settings_with(**keywords), CameraOptions.parse(own)
        feeds, stopping = feeds_of(sources, on_error), threading.Event()
        lanes = [
            Lane(feed, settings, each.stages(self.spec, feed, feeds, self._second), fps=each.fps)
            for feed in feeds
        ]
        scheduler = Scheduler(self._backend, lanes, self.options.batch)
        stream = Stream(_results_of(scheduler, stopping), stopping)
        for feed in feeds:
            if feed.is_camera:
                self._camera_streams.add(stream)
                feed.listeners += [on_state] if on_state else []
        return stream

    def _second(self, second: SecondOptions) -> Backend:
        options = second.loading(self.options)
        with self._loading:
            if (key := (_anchored(second.model), repr(options))) not in self._seconds:
                self._seconds[key] = open_second(second.model, options)
            return self._seconds[key].runtime

    def settings_with(self, **thresholds: Any) -> Settings:
        if not (given := parse_thresholds(thresholds)):
            return self.settings
        return overridden(self.spec.defaults, self.spec, {**self.options.thresholds, **given})

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self).open, (self._model, self.options)

    def close(self) -> None:
        """End the streams that read cameras, and release the backend. Repeatable."""
        for stream in list(self._camera_streams):
            stream.close()
        for second in list(self._seconds.values()):
            second.close()
        self._backend.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def open_second(model: str, options: Options) -> Detector:
    from edge_yolo.streaming.second_models import warm_up

    with ExitStack() as on_failure:
        detector = on_failure.enter_context(Detector.open(model, options, role=f"then {Path(model).stem}"))
        warm_up(detector.runtime)
        on_failure.pop_all()
    return detector


def _as_frame(picture: Picture) -> Frame:
    if isinstance(picture, str | os.PathLike):
        return Frame((read_image(Path(picture)),), source=str(picture))
    return picture if isinstance(picture, Frame) else Frame.from_array(picture)


def _anchored(name: Any) -> Any:
    """A file's full path, since another process has another working folder. Anything else as it is."""
    is_path = isinstance(name, str | os.PathLike) and name not in ("demo", *BUILT_IN_NAMES)
    return str(Path(name).absolute()) if is_path and file_identity(name) else name


def _results_of(scheduler: Scheduler, stopping: threading.Event) -> Generator[Result, None, None]:
    with closing(scheduler.results(stopping=stopping)) as results:
        yield from (result for _, result in results)


def open_backend(reference: PathLike, options: Options, check: Approval) -> Backend:
    hints = gather_hints(options)
    if names_an_engine(reference):
        return _from_engine_file(Path(reference), hints, options, check)
    prepared = prepare(reference, hints)
    check(prepared.spec)
    if options.backend == "tensorrt" or (options.backend == "auto" and gpu_is_expected()):
        return _on_gpu(prepared, options)
    if options.post == "plugin":
        raise InputError("--post plugin needs TensorRT and a GPU, and this runs on the CPU. Leave it out.")
    if options.backend == "auto":
        hint_at_unused_gpu()
    return _on_cpu(prepared, Recipe.of(options) if options.precision else None, bool(options.fit))


def _on_cpu(prepared: Prepared, recipe: Recipe | None, fit: bool) -> Backend:
    from edge_yolo.backends.cpu.backend import CpuBackend
    from edge_yolo.backends.cpu.network import CpuPlan

    def planned(model: "Model") -> CpuPlan:
        from edge_yolo.backends.cpu.rewrites import plan_for_cpu

        return plan_for_cpu(model)

    if recipe is None:
        key = [prepared.digest.encode(), msgspec.json.encode(prepared.spec.head)]
        plan = cached("cpu", key, CpuPlan, lambda: (planned(prepared.model()), True))
        return CpuBackend(plan, prepared.spec, fit)
    from edge_yolo.building.precision.convert import converted, precision_of

    model, self_check = converted(prepared, recipe, Profile.choose(prepared.spec.input, fit, 1))
    self_check.check_onnx(model, precision_of(model))
    return CpuBackend(planned(model), model.spec, fit)


def _on_gpu(prepared: Prepared, options: Options) -> Backend:
    from edge_yolo.building.engine_cache import open_cached

    recipe = Recipe.of(options)
    if options.batch is None and prepared.spec.input.batchable:
        batch = _TILES_AT_ONCE if options.tile else min(options.cameras, _CAMERAS_AT_ONCE)
        recipe = replace(recipe, batch=batch)
    if options.tile:  # tiles fill the whole input, and at that size the whole frame joins their batch
        recipe = replace(recipe, fit=False)
    try:
        device = open_device()
    except SetupError as error:
        raise SetupError(f"{error}\nTo run on the CPU instead, pass --backend cpu.") from None
    return open_cached(prepared, recipe, device)


def _from_engine_file(path: Path, hints: Hints, options: Options, check: Approval) -> Backend:
    from edge_yolo.building.engine_files import EngineFile

    engine = EngineFile.read(path)
    if options.backend == "cpu":
        raise InputError(f"{path}: an engine runs only on TensorRT. For the CPU, pass the ONNX file.")
    engine.require_options(options.precision, options.post)
    backend = engine.open(hints, bool(Recipe.of(options).fit), engine.open_device())
    with ExitStack() as on_failure:
        on_failure.callback(backend.close)
        if (options.batch or 1) > backend.batch:
            raise InputError(
                f"{path}: it was built for batches of up to {backend.batch}, not {options.batch}. "
                "Leave batch out, or build it again with --batch."
            )
        check(backend.spec)
        on_failure.pop_all()
    return backend
