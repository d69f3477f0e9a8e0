"""From a prepared model to an engine that has passed its check, by the first way of building that works."""

import itertools
import time
from contextlib import closing
from pathlib import Path

from msgspec.structs import replace

from edge_yolo.backends.gpu.cuda.compiler import compiled_kernels
from edge_yolo.backends.gpu.cuda.device import Device
from edge_yolo.backends.gpu.engine.bindings import has_weak_typing, load_tensorrt
from edge_yolo.backends.gpu.engine.builder import BuildOptions, build_plan
from edge_yolo.backends.gpu.engine.execution import Engine
from edge_yolo.backends.gpu.engine.manifest import CheckReport, Manifest, Target
from edge_yolo.backends.gpu.engine.plugin import load_plugin, plugin_library, ready_parser
from edge_yolo.backends.gpu.engine.shape_profile import Profile
from edge_yolo.backends.gpu.engine.store import save_engine, usable_engine
from edge_yolo.building.check.observe import backend_for_check
from edge_yolo.building.check.verdict import SelfCheck, WrongEngineError, stored_check
from edge_yolo.building.fallbacks import Step, fallbacks
from edge_yolo.building.precision.convert import converted, precision_of
from edge_yolo.building.recipe import Recipe
from edge_yolo.building.tensorrt_graph import fixed, with_plugin
from edge_yolo.core.errors import CheckError, InputError, ModelError
from edge_yolo.core.files import sha256, write_whole
from edge_yolo.core.log import log
from edge_yolo.core.options import overridden
from edge_yolo.models.model import Model
from edge_yolo.models.prepare import Prepared

_REFUSAL_ADVICE = "If memory ran out, close other programs or lower --batch; otherwise try --no-fit."
_MISCOMPILATION_ADVICE = "Try --no-fit or another TensorRT release, and report a bug."
_MISCOMPILED = "The same graph passes on ONNX Runtime, so TensorRT miscompiled it."


def make_engine(
    prepared: Prepared, recipe: Recipe, device: Device | None, path: Path, options: BuildOptions | None = None
) -> Manifest:
    """Nothing at `path` changes unless the check passes."""
    if (earlier := usable_engine(path)) and earlier.manifest:
        tell = log.info if earlier.manifest.precision == recipe.precision else log.warning
        tell("%s is an %s. This build will replace it; -o names another file", path, earlier.manifest)
    plan, manifest = checked_engine(prepared, recipe, device, path, options)
    save_engine(path, plan, manifest)
    return manifest


def make_onnx(prepared: Prepared, recipe: Recipe, path: Path) -> CheckReport:
    """The file that an engine would be built from. It is a model in its own right, for either backend."""
    profile = Profile.choose(prepared.spec.input, recipe.fit, recipe.batch)
    model, check = converted(prepared, recipe, profile)
    report = check.check_onnx(model, precision_of(model))
    write_whole(path, (model if recipe.fit is True else _pinned(model, profile)).to_bytes())
    return report


def checked_engine(
    prepared: Prepared,
    recipe: Recipe,
    device: Device | None,
    beside: Path | None = None,
    options: BuildOptions | None = None,
) -> tuple[bytes, Manifest]:
    """With no `device`, the ONNX is what is checked. Compiled code is also put next to the file `beside`."""
    reference = prepared.reference
    if recipe.post == "plugin" and prepared.spec.head.task != "detect":
        raise InputError(
            f"{reference}: --post plugin gives upright boxes only, and this is a {prepared.spec.head.task!r} "
            "model. Leave --post out."
        )
    profile = Profile.choose(prepared.spec.input, recipe.fit, recipe.batch)
    model, check = converted(prepared, recipe, profile)
    _compile_our_code(recipe.post, device, beside)  # a missing nvcc should show before the long wait
    ordinary = Step(None, model, options or BuildOptions())
    faults: list[ModelError | CheckError] = []
    tried = []
    for step in itertools.chain([ordinary], fallbacks(model, has_weak_typing(load_tensorrt()))):
        if step.name:
            log.warning("%s: %s Trying again with %s.", reference, faults[-1], step.name)
            tried.append(step.name)
        try:
            return _attempt(step, recipe, check, device, beside)
        except ModelError as error:
            faults.append(ModelError(str(error)))  # its traceback would hold TensorRT's builder
        except WrongEngineError as error:
            if step is ordinary:  # this raises if our own conversion is at fault, which no step mends
                check.check_onnx(model, precision_of(model))
            faults.append(CheckError(f"{error} {_MISCOMPILED}" if step is ordinary else str(error)))
    advice = _REFUSAL_ADVICE if isinstance(faults[0], ModelError) else _MISCOMPILATION_ADVICE
    raise type(faults[0])(
        f"{reference}: {faults[0]} No fall-back helped ({'; '.join(tried)}). {advice} "
        "--backend cpu runs the model as it is."
    )


def _compile_our_code(post: str, device: Device | None, beside: Path | None) -> None:
    capability = device.compute_capability if device else None
    if capability:
        compiled_kernels(capability, beside)
    if post == "plugin":
        plugin_library(capability, beside)  # this process may have loaded it from another place
        load_plugin(capability, beside)
        ready_parser()


def _attempt(
    step: Step, recipe: Recipe, check: SelfCheck, device: Device | None, beside: Path | None
) -> tuple[bytes, Manifest]:
    model, precision, target = step.model, precision_of(step.model), Target.here(device)
    profile, reference = check.profile, check.origin
    if device is None:
        report = check.check_onnx(model, precision)
    if recipe.post == "plugin":
        settings = overridden(model.spec.defaults, model.spec, recipe.thresholds)
        model = with_plugin(model, profile.largest, settings)
    log.info("building an %s engine for %s, with %s", precision.upper(), profile, target)
    started = time.monotonic()
    onnx = fixed(model, 1 if profile.batch == 1 else None, profile.only_size).SerializeToString()
    built = build_plan(onnx, profile, precision, device, step.options)
    log.info("built in %.0f s", time.monotonic() - started)
    if device is not None:
        backend = backend_for_check(lambda: Engine(built.plan, device), model.spec, beside)
        with closing(backend):
            report = check.check_engine(backend, precision)
    if step.name:
        log.warning("%s: the build worked with %s. The engine may be slower for it", reference, step.name)
    return built.plan, Manifest(
        plan_sha256=sha256(built.plan),
        source=Path(reference).name.encode(errors="replace").decode(),  # a name need not be UTF-8
        target=target,
        precision=precision,
        post=recipe.post,
        profile=profile,
        inputs=built.inputs,
        outputs=built.outputs,
        weakly_typed=step.options.weakly_typed,
        fallback=step.name,
        check=report,
        spec=model.spec,
        first_load_check=None if device else stored_check(step.model, profile),
    )


def _pinned(model: Model, profile: Profile) -> Model:
    """With no free dimension that was not asked for, so that trtexec needs no shapes."""
    spec, batchable = model.spec.resized(*profile.largest), profile.batch > 1
    return Model(
        fixed(model, None if batchable else 1, profile.largest),
        replace(spec, input=replace(spec.input, multiple=None, batchable=batchable)),
    )
