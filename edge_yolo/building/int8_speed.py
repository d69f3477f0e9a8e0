"""Saying when an INT8 engine is no faster than FP16, as small models on large GPUs often are."""

import statistics
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from edge_yolo.backends.gpu.cuda.device import Device
from edge_yolo.backends.protocol import Backend
from edge_yolo.building.check.images import built_in_frames
from edge_yolo.building.engine_cache import open_cached
from edge_yolo.building.engine_files import EngineFile
from edge_yolo.building.recipe import Recipe
from edge_yolo.core.errors import EdgeYoloError
from edge_yolo.core.files import PathLike
from edge_yolo.core.log import log
from edge_yolo.models.layouts.hints import Hints
from edge_yolo.models.prepare import Prepared

_ROUNDS = 200
_MOST_SECONDS = 3.0
_LEAST_GAIN = 1.05


def note_int8_speed(
    prepared: Prepared, reference: PathLike, recipe: Recipe, device: Device, path: Path
) -> None:
    """The FP16 engine goes into the cache, where a Detector with the same options will find it."""
    log.info("%s is saved. Comparing its speed with FP16; Ctrl-C skips this", path)
    half = replace(recipe, precision="fp16", calib=None, check=recipe.check_source)
    try:
        with (
            closing(open_cached(prepared, reference, half, device)) as fp16,
            closing(EngineFile.read(path).open(Hints(), bool(recipe.fit), device)) as int8,
        ):
            int8_ms, fp16_ms = _median_ms([int8, fp16])
    except (EdgeYoloError, KeyboardInterrupt) as error:
        log.warning("INT8 was not compared with FP16. %s", error)
        return
    times = f"{int8_ms:.2f} ms against {fp16_ms:.2f} ms, frame to boxes"
    if fp16_ms < int8_ms * _LEAST_GAIN:
        log.warning("INT8 is no faster than FP16 on this GPU (%s). Use FP16, which is more exact.", times)
    else:
        log.info("INT8 is %.2f times as fast as FP16 (%s)", fp16_ms / int8_ms, times)


def _median_ms(backends: list[Backend]) -> list[float]:
    """The backends take turns, so that rising clocks and heat favour neither."""
    frame = next(built_in_frames())
    times: list[list[float]] = [[] for _ in backends]
    deadline = time.perf_counter() + _MOST_SECONDS
    for done in range(_ROUNDS):
        if done >= 5 and time.perf_counter() > deadline:
            break
        for backend, taken in zip(backends, times, strict=True):
            started = time.perf_counter()
            backend.detect([frame] * backend.batch, backend.spec.defaults)
            taken.append((time.perf_counter() - started) * 1000)
    return [statistics.median(taken) for taken in times]
