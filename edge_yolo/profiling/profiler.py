"""`edge_yolo.profile`."""

import hashlib
import itertools
import math
import statistics
from collections.abc import Callable
from contextlib import ExitStack
from numbers import Integral, Real
from typing import Any

import cv2
import msgspec

from edge_yolo.core.errors import InputError, SetupError
from edge_yolo.core.files import PathLike
from edge_yolo.core.log import log
from edge_yolo.core.options import Options
from edge_yolo.detector import Detector
from edge_yolo.media.sources import OnError
from edge_yolo.models.references import model_path, names_an_engine, source_files
from edge_yolo.profiling.figures import (
    VERSION,
    Budget,
    Comparison,
    Figures,
    Hardware,
    Layer,
    Setup,
    read_earlier,
    stage_times,
)
from edge_yolo.profiling.passes import Passes
from edge_yolo.profiling.result import Profile
from edge_yolo.profiling.sensors import JetsonSensors, Sensors, processor_name, sampling
from edge_yolo.profiling.summary import advice
from edge_yolo.profiling.workload import Workload
from edge_yolo.system.machine import is_jetson

FRAMES = 200
_LAYER_ROUNDS = 20
_POWER_S = 3.0  # the least that gives a steady reading


def profile(
    model: PathLike,
    sources: Any = None,
    *,
    frames: int = FRAMES,
    pace: float | str | None = None,
    budget_p99: float | None = None,
    compare: PathLike | None = None,
    on_error: OnError | None = None,
    on_progress: Callable[[int, int], object] | None = None,
    **keywords: Any,
) -> Profile:
    """Time `model` on cameras, files, arrays or Frames, or on a built-in scene.

    `pace` is frames a second, or "source" for a recording's own; None is flat out, except with a camera.
    A missed budget, in milliseconds, raises nothing: see `figures.budget.met`.
    Other keywords are the Detector's.
    """
    if not isinstance(frames, Integral) or frames < 1:
        raise InputError(f"frames is {frames!r}; it must be a whole number from 1 up.")
    if pace not in (None, "source"):
        _require_positive("pace", pace, "a number of frames a second above 0, or the word source")
    if budget_p99 is not None:
        _require_positive("The p99 budget", budget_p99, "a number of milliseconds above 0")
    earlier = None if compare is None else read_earlier(compare)
    workload = sources if isinstance(sources, Workload) else Workload(sources, on_error)
    if workload.cameras and not workload.has_recordings and pace not in (None, "source"):
        raise InputError("--pace sets a recording's rate, and a camera has its own. Leave it out.")
    pace = pace or ("source" if workload.cameras else None)
    cameras = len(workload.cameras) + len(workload.as_cameras()) if pace else 0
    options = msgspec.structs.replace(Options.parse(keywords), cameras=max(cameras, 1))
    with Detector.open(model, options) as detector:
        result = _measure(str(model), detector, cameras, workload, int(frames), pace, on_progress)
        figures = result.figures
        figures.advice = advice(figures, options, detector.runtime.on_gpu)
    if budget_p99 is not None:
        figures.budget = Budget(float(budget_p99), figures.stages["total"].p99_ms <= float(budget_p99))
    figures.comparison = earlier and Comparison.of(earlier, figures)
    return result


def _measure(
    model: str,
    detector: Detector,
    cameras: int,
    workload: Workload,
    count: int,
    pace: float | str | None,
    on_progress: Callable[[int, int], object] | None,
) -> Profile:
    backend, done = detector.runtime, itertools.count(1)
    expected = count * (1 + backend.on_gpu + (pace is None))
    fps = None if pace is None or isinstance(pace, str) else float(pace)
    passes = Passes(
        backend, detector.settings, workload, lambda: on_progress and on_progress(next(done), expected)
    )
    with ExitStack() as resources:
        sensors = _open_sensors(backend.on_gpu)
        if sensors:
            resources.callback(sensors.close)
        samples = resources.enter_context(sampling(sensors))
        with passes.arriving(pace is not None, fps) as results:
            # Events change a GPU's graph, so there the total is timed without them.
            untraced, latency = passes.latency(results, count, traced=not backend.on_gpu)
            traced = passes.latency(results, count, traced=True)[0] if backend.on_gpu else untraced
        rate = latency if pace else passes.throughput(count, _POWER_S if sensors else 0)
    assert passes.last_frame
    layers = backend.time_layers(passes.last_frame, detector.settings, min(count, _LAYER_ROUNDS))
    stages, (height, width) = stage_times(untraced, traced), statistics.mode(at.size for at in untraced)
    figures = Figures(
        version=VERSION,
        model=model,
        backend=detector.backend,
        sources=workload.names,
        frame_size=f"{width}x{height}",
        pace=f"{fps:g} frames a second" if fps else "the source's own" if pace else "flat out",
        stages=stages,
        throughput_fps=round(rate.fps, 3),
        settings=detector.settings,
        cameras=cameras,
        setup=_setup(model, detector),
        frames=count,
        detections_per_frame=round(statistics.fmean(at.detections for at in untraced), 2),
        captured=latency.captured,
        dropped=latency.dropped,
        peak_memory_mb=samples.peak_memory_mb and round(samples.peak_memory_mb, 1),
        hardware=Hardware.of(sensors, samples.readings, latency, rate) if sensors else None,
        layers=[Layer(name, round(statistics.median(times_ms), 4)) for name, times_ms in layers.items()],
        bottleneck=max(stages.keys() - {"total"}, key=lambda stage: stages[stage].p50_ms),
    )
    return Profile(figures, untraced, traced, samples.readings)


def _setup(model: PathLike, detector: Detector) -> Setup:
    backend, network_input, digest = detector.runtime, detector.spec.input, hashlib.sha256()
    for path in source_files(model_path(model)):
        with path.open("rb") as file:
            while block := file.read(2**20):
                digest.update(block)
    builds, fit = backend.on_gpu and not names_an_engine(model), detector.options.fit
    return Setup(
        model_sha256=digest.hexdigest()[:16],
        imgsz="{}x{}".format(*network_input.size),
        resize=network_input.resize,
        fit=f"{fit[1]}x{fit[0]}" if builds and not isinstance(fit, bool) else bool(fit),
        precision=detector.options.precision or ("fp16" if builds else None),
        post="plugin" if detector.spec.baked else "kernel",
        batch=backend.batch,
        tile=detector.options.tile,
        processor=processor_name(),
        cores=cv2.getNumberOfCPUs(),
    )


def _open_sensors(on_gpu: bool) -> Sensors | None:
    if is_jetson():
        return JetsonSensors()
    if not on_gpu:
        return None
    try:
        from edge_yolo.profiling.nvml import NvmlSensors

        return NvmlSensors()
    except ImportError:
        log.warning("Power and clocks are not measured. They need `pip install nvidia-ml-py`.")
    except SetupError as error:
        log.warning("Power and clocks are not measured. %s.", error)
    return None


def _require_positive(name: str, value: object, what: str) -> None:
    if not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise InputError(f"{name} is {value!r}; it must be {what}.")
