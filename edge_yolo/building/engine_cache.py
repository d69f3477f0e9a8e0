"""Engines that a Detector builds for itself: once for each model, options, TensorRT version and GPU."""

from contextlib import suppress
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import msgspec

from edge_yolo.backends.gpu.backend import GpuBackend
from edge_yolo.backends.gpu.cuda.device import Device
from edge_yolo.backends.gpu.engine.manifest import Target
from edge_yolo.backends.gpu.engine.shape_profile import Profile
from edge_yolo.backends.gpu.engine.store import locked
from edge_yolo.building.engine_files import EngineFile
from edge_yolo.building.recipe import Recipe
from edge_yolo.core.errors import InputError, SetupError
from edge_yolo.core.files import PathLike, cache_folder, require_writable, sha256
from edge_yolo.core.log import log
from edge_yolo.core.overrides import overridden
from edge_yolo.models.layouts.hints import Hints
from edge_yolo.models.prepare import Prepared


def open_cached(prepared: Prepared, reference: PathLike, recipe: Recipe, device: Device) -> GpuBackend:
    path = _cached_path(prepared, recipe, device)

    def load() -> GpuBackend:
        stored = EngineFile.read(path)
        assert stored.manifest
        spec = msgspec.structs.replace(stored.manifest.spec, names=prepared.spec.names)
        manifest = msgspec.structs.replace(stored.manifest, spec=spec)
        return replace(stored, manifest=manifest).open(Hints(), bool(recipe.fit), device)

    with suppress(InputError):
        return load()
    try:
        require_writable(path.parent)
    except InputError as error:
        raise SetupError(f"{error} EDGE_YOLO_CACHE names the folder for engines.") from None
    with locked(path.with_suffix(".building"), f"waiting for another process to build {reference}"):
        try:
            return load()
        except InputError as error:
            if path.exists():
                log.warning("the cached engine is unusable, so it is built again. %s", error)
        from edge_yolo.building.engine import make_engine

        log.info("%s has no engine for this GPU yet. Building it can take minutes, once", reference)
        make_engine(prepared, reference, recipe, device, path)
        return load()


def _cached_path(prepared: Prepared, recipe: Recipe, device: Device) -> Path:
    spec = prepared.spec
    key = (
        prepared.digest,
        (spec.input, spec.head, spec.defaults),  # not the names: new ones are no reason to build for minutes
        (recipe.precision, recipe.post, Profile.choose(spec.input, recipe.fit, recipe.batch)),
        overridden(spec.defaults, spec, recipe.thresholds) if recipe.post == "plugin" else None,
        Target.here(device),
        version("edge-yolo"),
    )
    return cache_folder("engines") / f"{sha256(msgspec.json.encode(key))[:32]}.engine"
