"""From what a run measured to its Profile, with the set-up and the sensors."""

import hashlib
import statistics
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from typing import Any, NamedTuple

import cv2

from edge_yolo.backends.protocol import Backend
from edge_yolo.core.errors import SetupError
from edge_yolo.core.files import PathLike
from edge_yolo.core.log import log
from edge_yolo.core.options import Options
from edge_yolo.models.references import model_path, names_an_engine, source_files
from edge_yolo.profiling.figures import (
    VERSION,
    Figures,
    Hardware,
    Setup,
    stage_times,
)
from edge_yolo.profiling.passes import FrameTiming, Rate
from edge_yolo.profiling.result import Profile
from edge_yolo.profiling.sensors import JetsonSensors, Samples, Sensors, processor_name, sampling
from edge_yolo.profiling.summary import advice
from edge_yolo.system.machine import is_jetson


class Measured(NamedTuple):
    untraced: list[FrameTiming]
    traced: list[FrameTiming]
    latency: Rate
    throughput: Rate
    sensors: Sensors | None
    samples: Samples


def profile_of(model: str, backend: Backend, options: Options, measured: Measured, **more: Any) -> Profile:
    untraced, traced, latency, rate, sensors, samples = measured
    stages, (height, width) = stage_times(untraced, traced), statistics.mode(at.size for at in untraced)
    figures = Figures(
        version=VERSION,
        model=model,
        backend=backend.description,
        frame_size=f"{width}x{height}",
        stages=stages,
        throughput_fps=round(rate.fps, 3),
        setup=_setup(model, backend, options),
        frames=len(untraced),
        detections_per_frame=round(statistics.fmean(at.detections for at in untraced), 2),
        captured=latency.captured,
        dropped=latency.dropped,
        peak_memory_mb=samples.peak_memory_mb and round(samples.peak_memory_mb, 1),
        hardware=Hardware.of(sensors, samples.readings, latency, rate) if sensors else None,
        bottleneck=max(stages.keys() - {"total"}, key=lambda stage: stages[stage].p50_ms),
        **more,
    )
    figures.advice = advice(figures, options, backend.on_gpu)
    return Profile(figures, untraced, traced, samples.readings)


def _setup(model: PathLike, backend: Backend, options: Options) -> Setup:
    network_input, digest = backend.spec.input, hashlib.sha256()
    for path in source_files(model_path(model)):
        with path.open("rb") as file:
            while block := file.read(2**20):
                digest.update(block)
    builds, fit = backend.on_gpu and not names_an_engine(model), options.fit
    return Setup(
        model_sha256=digest.hexdigest()[:16],
        imgsz="{}x{}".format(*network_input.size),
        resize=network_input.resize,
        fit=f"{fit[1]}x{fit[0]}" if builds and not isinstance(fit, bool) else bool(fit),
        precision=options.precision or ("fp16" if builds else None),
        post="plugin" if backend.spec.baked else "kernel",
        batch=backend.batch,
        tile=options.tile,
        processor=processor_name(),
        cores=cv2.getNumberOfCPUs(),
    )


@contextmanager
def sensing(on_gpu: bool) -> Iterator[tuple[Sensors | None, Samples]]:
    sensors = _open_sensors(on_gpu)
    with closing(sensors) if sensors else nullcontext(), sampling(sensors) as samples:
        yield sensors, samples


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
