"""The front door: one object that finds boxes, on whichever backend the machine has."""

import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

import msgspec
from numpy.typing import NDArray
from typing_extensions import Self, Unpack

from edge_yolo.backends.cpu.plan import CpuPlan
from edge_yolo.backends.gpu.availability import gpu_is_expected, hint_at_unused_gpu, open_device
from edge_yolo.backends.gpu.engine.shape_profile import Profile
from edge_yolo.backends.protocol import Backend
from edge_yolo.backends.tiled import TiledBackend, require_tile
from edge_yolo.building.recipe import Recipe, require_choice
from edge_yolo.core.cache import remembered
from edge_yolo.core.detections import Detections, Result
from edge_yolo.core.errors import InputError, SetupError
from edge_yolo.core.files import PathLike, file_identity
from edge_yolo.core.frame import Frame
from edge_yolo.core.log import log
from edge_yolo.core.names import BUILT_IN_NAMES
from edge_yolo.core.overrides import Overrides, overridden, require_known
from edge_yolo.core.settings import Settings
from edge_yolo.core.spec import ModelSpec, Size, parse_size
from edge_yolo.media.cameras.camera import is_live
from edge_yolo.media.images import read_image
from edge_yolo.models.layouts.hints import Hints, gather_hints
from edge_yolo.models.prepare import Prepared, prepare
from edge_yolo.models.references import names_an_engine
from edge_yolo.streaming.feeds import Feed, OnState, RecordedFeed
from edge_yolo.streaming.scheduler import Lane, Scheduler
from edge_yolo.streaming.tracking import Tracker

if TYPE_CHECKING:
    from edge_yolo.models.model import Model

Picture = NDArray[Any] | Frame | os.PathLike[str] | str


class Detector:
    """Safe to call from any thread. The keywords mirror the command line's flags.

    `fit` may name the camera's frame size, as "1920x1080", to get one static TensorRT engine for it.
    A pickle holds the keywords and the model's path, and opens its own backend where it is loaded.
    """

    def __init__(
        self,
        model: PathLike,
        *,
        backend: str = "auto",
        precision: str | None = None,
        post: str = "kernel",
        batch: int | None = None,
        tile: int | None = None,
        fit: bool | str | tuple[int, int] = True,
        imgsz: int | str | Size | None = None,
        resize: str | None = None,
        names: PathLike | Sequence[str] | None = None,
        spec: PathLike | None = None,
        **overrides: Unpack[Overrides],
    ) -> None:
        require_known(overrides)  # before a build that may take minutes
        self._reopen = partial(
            type(self), _anchored(model), backend=backend, precision=precision, post=post, batch=batch,
            tile=tile, fit=fit, imgsz=imgsz, resize=resize, names=_anchored(names), spec=_anchored(spec),
            **overrides,
        )  # fmt: skip
        self._backend = open_backend(
            model,
            gather_hints(spec, names, imgsz, resize),
            backend=backend,
            precision=precision,
            post=post,
            batch=batch,
            tile=tile,
            fit=fit if isinstance(fit, bool) else parse_size(fit)[::-1],
            thresholds=overrides,
        )
        if tile:
            self._backend = TiledBackend(self._backend, tile)
        try:
            self.settings = overridden(self.spec.defaults, self.spec, overrides)
        except BaseException:
            self.close()
            raise
        log.info("backend: %s", self.backend)

    @property
    def spec(self) -> ModelSpec:
        return self._backend.spec

    @property
    def backend(self) -> str:
        """What runs the network, in words."""
        return self._backend.description

    @property
    def runtime(self) -> Backend:
        """What runs the network, for the profiler."""
        return self._backend

    @overload
    def __call__(self, pictures: Picture, **overrides: Unpack[Overrides]) -> Detections: ...

    @overload
    def __call__(
        self, pictures: list[Any] | tuple[Any, ...], **overrides: Unpack[Overrides]
    ) -> list[Detections]: ...

    def __call__(self, pictures: Any, **overrides: Unpack[Overrides]) -> Detections | list[Detections]:
        """A BGR uint8 array (on the host or the GPU), a Frame or an image's path. A list gives a list."""
        settings = self.settings_with(**overrides)
        if not isinstance(pictures, list | tuple):
            return self._backend.detect([_as_frame(pictures)], settings)[0]
        if any(isinstance(picture, str | os.PathLike) for picture in pictures):
            # Streaming keeps a long list of files from being decoded all at once.
            lane = Lane(RecordedFeed(map(_as_frame, pictures)), settings)
            return [result.detections for _, result in self.scheduler([lane]).results()]
        return self._backend.detect([_as_frame(picture) for picture in pictures], settings)

    def stream(
        self,
        sources: PathLike | int | Iterable[Any],
        on_error: Callable[[InputError], None] | None = None,
        *,
        track: bool = False,
        on_state: OnState | None = None,
        **overrides: Unpack[Overrides],
    ) -> Generator[Result, None, None]:
        """Results from cameras, images, folders, globs, videos, arrays or Frames, each source's in order.

        A camera gives its newest frame, is reconnected for ever, and gives nothing while it is down;
        `on_state(name, state, reason)` hears of that, on the camera's thread. The rest give every frame.
        `on_error` is told of each file that cannot be read, and the stream goes on; without it, it is raised.
        """
        settings = self.settings_with(**overrides)
        feeds = _feeds_of(sources, self._backend, on_error, on_state)
        return _results_of(
            self.scheduler([Lane(feed, settings, Tracker() if track else None) for feed in feeds])
        )

    def settings_with(self, **overrides: Unpack[Overrides]) -> Settings:
        return overridden(self.settings, self.spec, overrides)

    def scheduler(self, lanes: Sequence[Lane]) -> Scheduler:
        """What `stream`, `detect` and `run` are built on: feeds with thresholds of their own, one backend."""
        return Scheduler(self._backend, lanes)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reopen, (), {"settings": self.settings}

    def close(self) -> None:
        """Release the backend. Repeatable."""
        self._backend.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _as_frame(picture: Picture) -> Frame:
    if isinstance(picture, str | os.PathLike):
        return Frame((read_image(Path(picture)),), source=str(picture))
    return picture if isinstance(picture, Frame) else Frame.from_array(picture)


def _anchored(name: Any) -> Any:
    """A file's full path, since another process has another working folder. Anything else as it is."""
    is_path = isinstance(name, str | os.PathLike) and name not in ("demo", *BUILT_IN_NAMES)
    return Path(name).absolute() if is_path and file_identity(name) else name


def _results_of(scheduler: Scheduler) -> Generator[Result, None, None]:
    with closing(scheduler.results()) as results:
        yield from (result for _, result in results)


def _feeds_of(
    sources: Any, backend: Backend, on_error: Callable[[InputError], None] | None, on_state: OnState | None
) -> list[Feed]:
    listed = [sources] if isinstance(sources, str | os.PathLike | int) else sources
    if not isinstance(listed, list | tuple | set):
        # A camera loop often reuses its array, and would overwrite frames that are still in flight.
        return [RecordedFeed(_frames_of(listed, on_error, backend.copy_of))]
    if not any(map(is_live, listed)):
        return [RecordedFeed(_frames_of(listed, on_error))]
    from edge_yolo.streaming.camera_feed import camera_feeds

    cameras = camera_feeds(filter(is_live, listed), on_error)
    for camera in cameras:
        camera.listeners += [on_state] if on_state else []
    return [
        *cameras,
        RecordedFeed(_frames_of([source for source in listed if not is_live(source)], on_error)),
    ]


def _frames_of(
    sources: Iterable[Any],
    on_error: Callable[[InputError], None] | None,
    keep: Callable[[Frame], Frame] = lambda frame: frame,
) -> Iterator[Frame]:
    from edge_yolo.media.sources import frames

    for index, source in enumerate(sources):
        if isinstance(source, str | os.PathLike):
            yield from frames([source], on_error)
        else:
            yield keep(
                source if isinstance(source, Frame) else replace(Frame.from_array(source), index=index)
            )


BACKENDS = ("auto", "tensorrt", "cpu")
_TILES_AT_ONCE = 9  # a 1080p frame and its eight tiles of 640


def open_backend(
    reference: PathLike,
    hints: Hints,
    *,
    backend: str = "auto",
    precision: str | None = None,
    post: str = "kernel",
    batch: int | None = None,
    tile: int | None = None,
    fit: bool | Size = True,
    thresholds: Overrides | None = None,
) -> Backend:
    """`fit` may be the frames' height and width. With no `precision`, TensorRT gets FP16."""
    require_choice("backend", backend, BACKENDS)
    if tile is not None:
        require_tile(tile)
    recipe = Recipe(
        "fp16" if precision is None else precision,
        post,
        1 if batch is None else batch,
        fit,
        thresholds=thresholds or {},
    )
    if names_an_engine(reference):
        return _from_engine_file(Path(reference), hints, backend, precision, recipe)
    prepared = prepare(reference, hints)
    if backend == "tensorrt" or (backend == "auto" and gpu_is_expected()):
        if tile:  # tiles fill the whole input, and at that size the whole frame joins their batch
            batch = batch or (_TILES_AT_ONCE if prepared.spec.input.batchable else 1)
            recipe = replace(recipe, fit=False, batch=batch)
        return _on_gpu(prepared, reference, recipe)
    if post == "plugin":
        raise InputError("--post plugin needs TensorRT and a GPU, and this runs on the CPU. Leave it out.")
    if backend == "auto":
        hint_at_unused_gpu()
    return _on_cpu(prepared, reference, recipe if precision else None, bool(fit))


def _on_cpu(prepared: Prepared, reference: PathLike, recipe: Recipe | None, fit: bool) -> Backend:
    from edge_yolo.backends.cpu.backend import CpuBackend

    def planned(model: "Model") -> CpuPlan:
        from edge_yolo.backends.cpu.rewrites import plan_for_cpu

        return plan_for_cpu(model)

    if recipe is None:
        key = [prepared.digest.encode(), msgspec.json.encode(prepared.spec.head)]
        plan = remembered("cpu", key, CpuPlan, lambda: (planned(prepared.model()), True))
        return CpuBackend(plan, prepared.spec, fit)
    from edge_yolo.building.precision.convert import converted

    model, _ = converted(prepared, reference, recipe, Profile.choose(prepared.spec.input, fit, 1))
    return CpuBackend(planned(model), model.spec, fit)


def _on_gpu(prepared: Prepared, reference: PathLike, recipe: Recipe) -> Backend:
    from edge_yolo.building.engine_cache import open_cached

    try:
        device = open_device()
    except SetupError as error:
        raise SetupError(f"{error}\nTo run on the CPU instead, pass --backend cpu.") from None
    return open_cached(prepared, reference, recipe, device)


def _from_engine_file(
    path: Path, hints: Hints, backend: str, precision: str | None, recipe: Recipe
) -> Backend:
    from edge_yolo.building.engine_files import EngineFile

    engine = EngineFile.read(path)
    if backend == "cpu":
        raise InputError(f"{path}: an engine runs only on TensorRT. For the CPU, pass the ONNX file.")
    engine.require_options(precision, recipe.post)
    return engine.open(hints, bool(recipe.fit), engine.open_device())
