"""From a prepared model to checked files on disk."""

import time
from contextlib import closing
from pathlib import Path

from msgspec.structs import replace

from edge_yolo.backends.gpu.cuda.compiler import compiled_kernels
from edge_yolo.backends.gpu.cuda.device import Device
from edge_yolo.backends.gpu.engine.builder import Built, build_plan
from edge_yolo.backends.gpu.engine.execution import Engine
from edge_yolo.backends.gpu.engine.manifest import CheckReport, Manifest, Target
from edge_yolo.backends.gpu.engine.plugin import load_plugin, plugin_library, ready_parser
from edge_yolo.backends.gpu.engine.shape_profile import Profile
from edge_yolo.backends.gpu.engine.store import save_engine
from edge_yolo.building.check.backend import backend_for_check
from edge_yolo.building.input_shapes import fixed
from edge_yolo.building.plugin_graph import with_plugin
from edge_yolo.building.precision.convert import converted, precision_of
from edge_yolo.building.recipe import Recipe
from edge_yolo.core.errors import InputError, ModelError
from edge_yolo.core.files import PathLike, sha256, write_whole
from edge_yolo.core.log import log
from edge_yolo.core.overrides import overridden
from edge_yolo.models.model import Model
from edge_yolo.models.prepare import Prepared


def make_engine(
    prepared: Prepared, reference: PathLike, recipe: Recipe, device: Device | None, path: Path
) -> Manifest:
    """Nothing at `path` changes unless the check passes. With no `device`, the ONNX is what is checked."""
    if recipe.post == "plugin" and prepared.spec.head.extra:
        raise InputError(
            f"{reference}: --post plugin gives upright boxes only, and this is a {prepared.spec.head.task!r} "
            "model. Leave --post out."
        )
    profile = Profile.choose(prepared.spec.input, recipe.fit, recipe.batch)
    model, check = converted(prepared, reference, recipe, profile)
    precision = precision_of(model)
    if device is None:
        report = check.check_onnx(model, precision)
    else:
        compiled_kernels(device.compute_capability, path)  # a missing nvcc should show before the long wait
    if recipe.post == "plugin":
        model = _with_plugin(model, recipe, profile, device, path)
    built = _build(model, reference, profile, device)
    if device is not None:
        with closing(backend_for_check(lambda: Engine(built.plan, device), model.spec, path)) as backend:
            report = check.check_engine(backend, precision, recipe.post)
    manifest = Manifest(
        plan_sha256=sha256(built.plan),
        source=Path(reference).name.encode(errors="replace").decode(),  # a file's name need not be UTF-8
        target=Target.here(device),
        precision=precision,
        post=recipe.post,
        profile=profile,
        weakly_typed=built.weakly_typed,
        check=report,
        spec=model.spec,
        first_load_check=None if device else check.stored(),
    )
    save_engine(path, built.plan, manifest)
    return manifest


def make_onnx(prepared: Prepared, reference: PathLike, recipe: Recipe, path: Path) -> CheckReport:
    """The file that an engine would be built from. It is a model in its own right, for either backend."""
    profile = Profile.choose(prepared.spec.input, recipe.fit, recipe.batch)
    model, check = converted(prepared, reference, recipe, profile)
    report = check.check_onnx(model, precision_of(model))
    write_whole(path, (model if recipe.fit is True else _pinned(model, profile)).to_bytes())
    return report


def _with_plugin(model: Model, recipe: Recipe, profile: Profile, device: Device | None, path: Path) -> Model:
    settings = overridden(model.spec.defaults, model.spec, recipe.thresholds)
    capability = device.compute_capability if device else None
    plugin_library(capability, path)  # this process may have loaded it already, from beside another engine
    load_plugin(capability, path)
    ready_parser()
    return with_plugin(model, profile.largest, settings)


def _pinned(model: Model, profile: Profile) -> Model:
    """With no free dimension that was not asked for, so that trtexec needs no shapes."""
    spec, batchable = model.spec.resized(*profile.largest), profile.batch > 1
    return Model(
        fixed(model, None if batchable else 1, profile.largest),
        replace(spec, input=replace(spec.input, multiple=None, batchable=batchable)),
    )


def _build(model: Model, reference: PathLike, profile: Profile, device: Device | None) -> Built:
    precision, started = precision_of(model), time.monotonic()
    log.info("building an %s engine for %s, with %s", precision.upper(), profile, Target.here(device))
    proto = fixed(model, 1 if profile.batch == 1 else None, profile.only_size)
    try:
        built = build_plan(proto.SerializeToString(), profile, precision, device)
    except ModelError as error:
        raise ModelError(
            f"{reference}: {error} If memory ran out, close other programs or lower --batch; otherwise try "
            "--no-fit or --precision fp32. --backend cpu runs the model as it is."
        ) from None
    log.info("built in %.0f s", time.monotonic() - started)
    return built
