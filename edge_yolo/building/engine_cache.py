"""Engines that a Detector builds for itself: once for each model, options, TensorRT version and GPU."""

from dataclasses import replace

import msgspec

from edge_yolo.backends.gpu.backend import GpuBackend
from edge_yolo.backends.gpu.cuda.device import Device
from edge_yolo.backends.gpu.engine.execution import Engine
from edge_yolo.backends.gpu.engine.manifest import Manifest, Target
from edge_yolo.backends.gpu.engine.plugin import load_plugin
from edge_yolo.backends.gpu.engine.shape_profile import Profile
from edge_yolo.backends.gpu.engine.store import locked
from edge_yolo.building.recipe import Recipe
from edge_yolo.core.cache import Entry
from edge_yolo.core.errors import InputError, ModelError, SetupError
from edge_yolo.core.files import require_writable
from edge_yolo.core.log import log
from edge_yolo.core.options import overridden
from edge_yolo.models.prepare import Prepared


def open_cached(prepared: Prepared, recipe: Recipe, device: Device) -> GpuBackend:
    def opened(plan: bytes, manifest: Manifest) -> GpuBackend:
        if manifest.fallback:
            log.info("the cached engine is an %s", manifest)
        if manifest.spec.baked:
            load_plugin(device.compute_capability)
        spec = msgspec.structs.replace(manifest.spec, names=prepared.spec.names)
        return GpuBackend(Engine(plan, device), spec, bool(recipe.fit))

    def load(entry: Entry) -> GpuBackend | None:
        if content := entry.read():
            try:
                return opened(*msgspec.msgpack.decode(content, type=tuple[bytes, Manifest]))
            except ModelError as error:
                log.warning("the cached engine is unusable, so it is built again. %s", error)
                entry.discard()
        return None

    entry = _entry(prepared, recipe, device)
    backend = load(entry)
    # An engine for every shape gives a static one's boxes, and a second build would take minutes.
    if not backend and recipe.post == "kernel":
        backend = load(_entry(prepared, replace(recipe, fit=True), device))
    if backend:
        return backend
    try:
        require_writable(entry.path.parent)
    except InputError as error:
        raise SetupError(f"{error} EDGE_YOLO_CACHE names the folder for engines.") from None
    with locked(
        entry.path.with_suffix(".lock"), f"waiting for another process to build {prepared.reference}"
    ):
        if backend := load(entry):
            return backend
        from edge_yolo.building.engine import checked_engine

        log.info("%s has no engine for this GPU yet. Building it can take minutes, once", prepared.reference)
        built = checked_engine(prepared, recipe, device)
        if not entry.write(msgspec.msgpack.encode(built)):
            log.warning("%s has no room, so the next start will build the engine again", entry.path.parent)
        return opened(*built)


def _entry(prepared: Prepared, recipe: Recipe, device: Device) -> Entry:
    spec = prepared.spec
    key = (
        prepared.digest,
        (spec.input, spec.head, spec.defaults),  # not the names: new ones are no reason to build for minutes
        (recipe.precision, recipe.post, Profile.choose(spec.input, recipe.fit, recipe.batch)),
        overridden(spec.defaults, spec, recipe.thresholds) if recipe.post == "plugin" else None,
        Target.here(device),
    )
    return Entry("engines", [msgspec.json.encode(key)])
