"""`edge_yolo.profile`."""

import itertools
import math
import statistics
import time
from collections.abc import Callable
from contextlib import closing
from numbers import Integral, Real
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import msgspec

from edge_yolo.core.errors import InputError
from edge_yolo.core.files import PathLike
from edge_yolo.core.options import Options
from edge_yolo.detector import Detector
from edge_yolo.media.sources import OnError
from edge_yolo.profiling.alternatives import Alternatives, count_tracks
from edge_yolo.profiling.clip import Clip
from edge_yolo.profiling.figures import (
    Budget,
    Comparison,
    Layer,
    Sizing,
    read_earlier,
)
from edge_yolo.profiling.measured import Measured, profile_of, sensing
from edge_yolo.profiling.passes import Passes
from edge_yolo.profiling.result import Profile
from edge_yolo.profiling.service import Service, Window
from edge_yolo.profiling.sizing import MOST_CAMERAS, PlayedCameras, most_that_hold
from edge_yolo.profiling.workload import Workload
from edge_yolo.service.config import given
from edge_yolo.service.document import Document
from edge_yolo.streaming.camera_options import CameraOptions

FRAMES = 200
SERVICE_S = 20.0
_LAYER_ROUNDS = 20
_POWER_S = 3.0  # the least that gives a steady reading
_PIPELINE_SUFFIXES = (".yaml", ".yml")
_FULL_BATCH = 8  # cameras; more than these get the same engine
_LIVE_SHARE = 0.8  # of the rate flat out, as a first guess at what cameras get

Progress = Callable[[int, int], object]


def profile(
    model: PathLike,
    sources: Any = None,
    *,
    frames: int | None = None,
    pace: float | str | None = None,
    cameras: int | str | None = None,
    fps: float | None = None,
    motion: bool = False,
    duration: float | None = None,
    budget_p99: float | None = None,
    compare: PathLike | None = None,
    on_error: OnError | None = None,
    on_progress: Progress | None = None,
    **keywords: Any,
) -> Profile:
    """Time `model` on cameras, files, arrays or Frames, or on a built-in scene. Or time a pipeline's file.

    `pace` is frames a second, or "source" for a recording's own; None is flat out, except with a camera.
    `cameras` plays one clip as that many, each with `fps` and `motion`; "auto" finds how many are carried.
    `duration` is how many seconds those, or a pipeline, are measured for.
    A missed budget, in milliseconds, raises nothing: see `figures.budget.met`.
    Other keywords are the Detector's.
    """
    if frames is not None and (not isinstance(frames, Integral) or frames < 1):
        raise InputError(f"frames is {frames!r}; it must be a whole number from 1 up.")
    if pace not in (None, "source"):
        _require_positive("pace", pace, "a number of frames a second above 0, or the word source")
    if cameras not in (None, "auto") and (
        isinstance(cameras, bool) or cameras not in range(1, MOST_CAMERAS + 1)
    ):
        raise InputError(
            f"cameras is {cameras!r}; it must be a whole number from 1 to {MOST_CAMERAS}, or auto."
        )
    if duration is not None:
        _require_positive("duration", duration, "a number of seconds above 0")
    if budget_p99 is not None:
        _require_positive("The p99 budget", budget_p99, "a number of milliseconds above 0")
    earlier = None if compare is None else read_earlier(compare)
    length = _Length(frames and int(frames), duration, on_progress)
    if names_a_pipeline(model):
        others = {"a source": sources, "pace": pace, "cameras": cameras, "fps": fps, "motion": motion or None}
        _refuse(others | keywords, "does not go with a pipeline file, which says what is to run")
        result = _of_pipeline(Path(model), length, on_error)
    else:
        workload = sources if isinstance(sources, Workload) else Workload(sources, on_error)
        if cameras is None:
            _refuse({"fps": fps, "motion": motion or None, "duration": duration}, "goes only with cameras")
            result = _of_detector(str(model), keywords, workload, length, pace)
        else:
            each = CameraOptions.parse({"track": True, "fps": fps, "motion": motion})
            asked = None if cameras == "auto" else int(cameras)
            result = _of_cameras(str(model), keywords, workload, length, pace, asked, each)
    figures = result.figures
    if budget_p99 is not None:
        figures.budget = Budget(float(budget_p99), figures.stages["total"].p99_ms <= float(budget_p99))
    figures.comparison = Comparison.of(earlier, figures) if earlier else None
    return result


def names_a_pipeline(model: PathLike) -> bool:
    return Path(model).suffix.lower() in _PIPELINE_SUFFIXES


class _Length(NamedTuple):
    frames: int | None
    seconds: float | None
    on_progress: Progress | None

    def of_service(self, service: Service, traced: bool) -> Window:
        seconds, began_s = self.seconds or (math.inf if self.frames else SERVICE_S), time.monotonic()

        def is_over(results: int, dropped: int) -> bool:
            share = max(results / (self.frames or math.inf), (time.monotonic() - began_s) / seconds)
            if self.on_progress:
                self.on_progress(results, round(results / share))
            return share >= 1

        return service.watch(is_over, traced)


def _of_detector(
    model: str, keywords: dict[str, Any], workload: Workload, length: _Length, pace: float | str | None
) -> Profile:
    if workload.cameras and not workload.has_recordings and pace not in (None, "source"):
        raise InputError("--pace sets a recording's rate, and a camera has its own. Leave it out.")
    pace = pace or ("source" if workload.cameras else None)
    cameras = len(workload.cameras) + len(workload.as_cameras()) if pace else 0
    options = msgspec.structs.replace(Options.parse(keywords), cameras=max(cameras, 1))
    with Detector.open(model, options) as detector:
        backend, count = detector.runtime, length.frames or FRAMES
        done, report = itertools.count(1), length.on_progress
        expected, workload.sampler.on_gpu = count * (1 + backend.on_gpu + (pace is None)), backend.on_gpu
        fps = None if pace is None or isinstance(pace, str) else float(pace)
        passes = Passes(backend, detector.settings, workload, lambda: report and report(next(done), expected))
        with sensing(backend.on_gpu) as (sensors, samples):
            with passes.arriving(pace is not None, fps) as results:
                # Events change a GPU's graph, so there the total is timed without them.
                untraced, latency = passes.latency(results, count, traced=not backend.on_gpu)
                traced = passes.latency(results, count, traced=True)[0] if backend.on_gpu else untraced
            rate = latency if pace else passes.throughput(count, _POWER_S if sensors else 0)
        assert passes.last_frame
        layers = backend.time_layers(passes.last_frame, detector.settings, min(count, _LAYER_ROUNDS))
        return profile_of(
            model, backend, options, Measured(untraced, traced, latency, rate, sensors, samples),
            sources=workload.names,
            pace=f"{fps:g} frames a second" if fps else "the source's own" if pace else "flat out",
            settings=detector.settings,
            camera_count=cameras,
            layers=[Layer(name, round(statistics.median(times_ms), 4)) for name, times_ms in layers.items()],
        )  # fmt: skip


def _of_pipeline(path: Path, length: _Length, on_error: OnError | None) -> Profile:
    with closing(Service(Document.read(path), on_error)) as service:
        names = [lane.feed.name for lane in service.pipeline.lanes]
        return _of_service(service, length, sources=names, pace="as under run")[0]


def _of_service(service: Service, length: _Length, **conditions: Any) -> tuple[Profile, Window]:
    """Its set-up and settings are those of its first camera."""
    lanes, config = service.pipeline.lanes, service.config
    backend = lanes[0].backend
    assert backend
    with sensing(backend.on_gpu) as (sensors, samples):
        start = service.settle()
        window = length.of_service(service, traced=not backend.on_gpu)
        window = window if window.timings else start  # its recordings are that short
        if not window.timings:
            raise InputError("No source gives a frame, so there is nothing to profile.")
        traced = window.timings
        if backend.on_gpu:
            more = service.watch(lambda results, _: results >= min(len(window.timings), FRAMES))
            traced = more.timings or start.timings
    measured = Measured(window.timings, traced, window.rate, window.rate, sensors, samples)
    conditions |= {"settings": lanes[0].settings, "camera_count": len(lanes), "service": window.load}
    model, options = config.cameras[0].model or config.model, Options.parse(given(config.detector))
    return profile_of(model, backend, options, measured, layers=[], **conditions), window


def _of_cameras(
    model: str, keywords: dict[str, Any], workload: Workload, length: _Length, pace: float | str | None,
    asked: int | None, each: CameraOptions,
) -> Profile:  # fmt: skip
    source = workload.only_clip()
    options = msgspec.structs.replace(Options.parse(keywords), cameras=asked or _FULL_BATCH)
    clip = Clip.read(source)
    fps = float(pace) if isinstance(pace, Real) else round(clip.own_fps, 2)
    with TemporaryDirectory(prefix="edge-yolo-") as scratch, Detector.open(model, options) as detector:
        alternatives = Alternatives(model, detector, clip.save(Path(scratch, "clip.ts"), fps), fps, each)
        base, limit = alternatives.base, asked or MOST_CAMERAS
        capacity = _LIVE_SHARE * base.frames / base.wall_s / fps
        with closing(PlayedCameras(model, keywords, clip, fps, each, options.cameras)) as played:

            def measure(count: int) -> tuple[Profile, bool]:
                played.play(count)
                result, window = _of_service(
                    played.service, length, sources=[source.name], pace=f"{fps:g} frames a second"
                )
                return result, played.judge(window)

            if asked:
                result, held = measure(asked)
                carried = asked if held else most_that_hold(played.holds, int(capacity), asked - 1)
            else:
                found = most_that_hold(played.holds, int(capacity), limit)
                result, held = measure(carried := max(found, 1))
                if found and not held:  # it held at a faster pace, so this may have been one stall
                    result, held = measure(carried)
                while not held and carried > 1:
                    carried -= max(carried // 10, 1)
                    result, held = measure(carried)
                carried *= held
        capacity = max(capacity, carried) if carried == limit else min(max(capacity, carried), carried + 0.9)
        result.figures.cameras = carried
        result.figures.sizing = Sizing(
            at_least=carried == limit,
            estimated_cameras=int(capacity),
            fps=each.fps,
            motion=each.motion,
            recoded=clip.recoded,
            trials=played.trials,
            frames=base.frames,
            inferred_share=round(base.inferred / base.frames, 3),
            tracks=count_tracks(base.tracks),
            alternatives=list(alternatives.compare(capacity)),
        )
    return result


def _require_positive(name: str, value: object, what: str) -> None:
    if not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise InputError(f"{name} is {value!r}; it must be {what}.")


def _refuse(keywords: dict[str, Any], why: str) -> None:
    for name, value in keywords.items():
        if value is not None:
            raise InputError(f"{name} {why}. Leave it out.")
