"""From the Detector's keywords to a running backend."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from edge_yolo.building.gpu import gpu_is_expected, hint_at_unused_gpu, open_device
from edge_yolo.building.prepare import Prepared, prepare
from edge_yolo.building.recipe import Recipe, require_choice
from edge_yolo.building.remembered import remembered
from edge_yolo.core.errors import InputError, SetupError
from edge_yolo.core.files import PathLike
from edge_yolo.core.hints import Hints
from edge_yolo.core.overrides import Overrides
from edge_yolo.core.spec import Size
from edge_yolo.engine.plan import names_an_engine
from edge_yolo.engine.profile import Profile
from edge_yolo.graph.cpu.plan import CpuPlan
from edge_yolo.runtime.backend import Backend
from edge_yolo.runtime.tiled import require_tile

if TYPE_CHECKING:
    from edge_yolo.graph.model import Model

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
    from edge_yolo.runtime.cpu import CpuBackend

    def planned(model: "Model") -> CpuPlan:
        from edge_yolo.graph.cpu.rewrites import plan_for_cpu

        return plan_for_cpu(model)

    if recipe is None:
        key = [prepared.digest.encode(), msgspec.json.encode(prepared.spec.head)]
        plan = remembered("cpu", key, CpuPlan, lambda: (planned(prepared.model()), True))
        return CpuBackend(plan, prepared.spec, fit)
    from edge_yolo.building.conversion import converted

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
