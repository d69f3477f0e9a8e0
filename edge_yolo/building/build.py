"""`edge_yolo.build`: a model to a checked TensorRT engine, or to the ONNX file that one is built from."""

import statistics
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from edge_yolo.backends.gpu.availability import device_for_building
from edge_yolo.backends.gpu.cuda.device import Device
from edge_yolo.backends.gpu.engine.manifest import CheckReport, Manifest
from edge_yolo.backends.gpu.engine.plugin import how_to_load, plugin_library
from edge_yolo.backends.gpu.engine.store import manifest_path, usable_engine
from edge_yolo.backends.protocol import Backend
from edge_yolo.building.check.images import built_in_frames
from edge_yolo.building.engine import make_engine, make_onnx
from edge_yolo.building.engine_cache import open_cached
from edge_yolo.building.engine_files import EngineFile
from edge_yolo.building.recipe import Recipe
from edge_yolo.core.errors import EdgeYoloError, InputError
from edge_yolo.core.files import PathLike, require_writable
from edge_yolo.core.frame import Frame
from edge_yolo.core.log import log
from edge_yolo.core.options import Options
from edge_yolo.core.outputs import check_outputs, mark_as_ours
from edge_yolo.models.layouts.hints import Hints, gather_hints
from edge_yolo.models.prepare import Prepared, prepare
from edge_yolo.models.references import ENGINE_SUFFIXES, model_inputs, names_an_engine

_ROUNDS = 200
_MOST_SECONDS = 3.0
_LEAST_GAIN = 1.05


def build(
    model: PathLike,
    output: PathLike | None = None,
    *,
    calib: PathLike | None = None,
    check: PathLike | None = None,
    onnx_only: bool = False,
    force: bool = False,
    **keywords: Any,
) -> Path:
    """Write OUT.engine and OUT.engine.json, or with `onnx_only` one ONNX file, and return the path.

    The keywords mirror `edge-yolo build`. `fit` is True for frames of every shape, a frame size such as
    "1920x1080", or False for the exported size. A build that fails its check against the original model
    raises CheckError, and leaves any earlier file in place. `force` replaces a file of another tool's.
    """
    if names_an_engine(model):
        raise InputError(
            f"{model}: this is an engine already. Build from the ONNX file that it was made from."
        )
    if unknown := keywords.keys() & {"backend", "tile"}:
        raise TypeError(f"unexpected keyword argument {unknown.pop()!r}")
    options = Options.parse(keywords)
    recipe = Recipe.of(options, calib, check)
    if recipe.post != "plugin" and (given := list(recipe.thresholds)):
        raise InputError(f"Only --post plugin builds {given[0]} into an engine. Pass it to detect instead.")
    if onnx_only and recipe.post == "plugin":
        raise InputError("--post plugin is part of an engine, so it cannot go with --onnx-only. Drop one.")
    path = _output_path(model, output, f".{recipe.precision}.onnx" if onnx_only else ".engine")
    outputs = [path] if onnx_only else [path, manifest_path(path)]
    inputs = [*model_inputs(model, options.names, options.spec), calib, check]
    check_outputs([(file, "model") for file in outputs], inputs, force or _holds_our_engine(path))
    _require_suffix(path, (".onnx",) if onnx_only else ENGINE_SUFFIXES)
    prepared = prepare(model, gather_hints(options))
    require_writable(path.parent)  # before a build that may take minutes
    report = (make_onnx if onnx_only else _write_engine)(prepared, recipe, path)
    for file in outputs:
        mark_as_ours(file, "model")
    if not report.found or (recipe.check_source is None and model != "demo"):
        log.warning("real images, with objects that the model knows, would check more: pass them to --check")
    return path


def _holds_our_engine(path: Path) -> bool:
    """A manifest vouches for its engine wherever the two were copied, and for itself if it is alone."""
    if path.exists():
        return bool(path.is_file() and (earlier := usable_engine(path)) and earlier.manifest)
    try:
        return bool(Manifest.read(manifest_path(path)))
    except InputError:
        return False


def _write_engine(prepared: Prepared, recipe: Recipe, path: Path) -> CheckReport:
    device = device_for_building()
    manifest = make_engine(prepared, recipe, device, path)
    if recipe.post == "plugin":
        log.info("%s", how_to_load(path, plugin_library(device.compute_capability if device else None, path)))
    if manifest.first_load_check:
        log.info("there is no GPU here, so the engine will be checked when it is first loaded")
    elif device and recipe.precision == "int8":
        note_int8_speed(prepared, recipe, device, path)
    return manifest.check


def _output_path(model: PathLike, output: PathLike | None, ending: str) -> Path:
    """By default beside the model, or here if the model is not a file of the user's."""
    given = Path(model)
    if output is None:
        output = given.parent if given.is_file() else Path()
    elif not Path(output).is_dir() and not str(output).endswith("/"):
        return Path(output)
    return Path(output) / f"{given.stem}{ending}"


def _require_suffix(path: Path, suffixes: tuple[str, ...]) -> None:
    if path.suffix.lower() not in suffixes:
        hint = " To write ONNX, add --onnx-only." if path.suffix.lower() == ".onnx" else ""
        raise InputError(f"{path}: the output's name must end in {' or '.join(suffixes)}.{hint}")


def note_int8_speed(prepared: Prepared, recipe: Recipe, device: Device, path: Path) -> None:
    """The FP16 engine goes into the cache, where a Detector with the same options will find it."""
    log.info("%s is saved. Comparing its speed with FP16; Ctrl-C skips this", path)
    half = replace(recipe, precision="fp16", calib=None, check=recipe.check_source)
    try:
        with (
            closing(open_cached(prepared, half, device)) as fp16,
            closing(EngineFile.read(path).open(Hints(), bool(recipe.fit), device)) as int8,
        ):
            int8_ms, fp16_ms = median_ms([int8, fp16], next(built_in_frames()), _MOST_SECONDS)
    except (EdgeYoloError, KeyboardInterrupt) as error:
        log.warning("INT8 was not compared with FP16. %s", error)
        return
    times = f"{int8_ms:.2f} ms against {fp16_ms:.2f} ms, frame to boxes"
    if fp16_ms < int8_ms * _LEAST_GAIN:
        log.warning("INT8 is no faster than FP16 on this GPU (%s). Use FP16, which is more exact.", times)
    else:
        log.info("INT8 is %.2f times as fast as FP16 (%s)", fp16_ms / int8_ms, times)


def median_ms(backends: list[Backend], frame: Frame, most_seconds: float) -> list[float]:
    """The backends take turns, so that rising clocks and heat favour neither."""
    times: list[list[float]] = [[] for _ in backends]
    deadline = time.perf_counter() + most_seconds
    for done in range(_ROUNDS):
        if done >= 5 and time.perf_counter() > deadline:
            break
        for backend, taken in zip(backends, times, strict=True):
            started = time.perf_counter()
            backend.detect([frame] * backend.batch, backend.spec.defaults)
            taken.append((time.perf_counter() - started) * 1000)
    return [statistics.median(taken) for taken in times]
