"""Engine files: ours, with their manifests, and those of trtexec and Ultralytics. No onnx is imported."""

from contextlib import ExitStack, closing
from dataclasses import dataclass
from operator import gt
from pathlib import Path

from msgspec.structs import replace

from edge_yolo.backends.gpu.availability import open_device
from edge_yolo.backends.gpu.backend import GpuBackend
from edge_yolo.backends.gpu.cuda.device import Device
from edge_yolo.backends.gpu.engine.execution import Engine
from edge_yolo.backends.gpu.engine.manifest import Manifest, Target
from edge_yolo.backends.gpu.engine.plugin import load_plugin
from edge_yolo.backends.gpu.engine.store import (
    NETWORK_NAME,
    built_by,
    manifest_path,
    read_engine,
    split_metadata,
)
from edge_yolo.building.check.observe import backend_for_check
from edge_yolo.building.check.verdict import check_first_load, first_load_is_due
from edge_yolo.core.errors import InputError, ModelError, SetupError
from edge_yolo.core.log import log
from edge_yolo.core.spec import ModelSpec
from edge_yolo.models.layouts.hints import Hints, apply_hints
from edge_yolo.models.layouts.metadata import stored_size
from edge_yolo.models.layouts.trial import classes_are_assumed, probe_pictures, try_head
from edge_yolo.models.layouts.whole import spec_from_outputs

_REBUILD = "Build it again on this machine: edge-yolo build MODEL.onnx"


@dataclass(frozen=True)
class EngineFile:
    path: Path
    plan: bytes
    manifest: Manifest | None
    metadata: dict[str, str]

    @classmethod
    def read(cls, path: Path) -> "EngineFile":
        """Needs neither TensorRT nor a GPU."""
        if path.is_symlink() and path.exists() and not manifest_path(path).exists():
            path = path.resolve()  # its manifest and kernels lie beside the file itself
        content, manifest = read_engine(path)
        if manifest:
            return cls(path, content, manifest, {})
        plan, metadata = split_metadata(content, path)
        if NETWORK_NAME.encode() in plan:
            raise ModelError(
                f"{path}: edge-yolo built this engine, and cannot read its outputs without "
                f"{manifest_path(path).name}. Copy that file beside it, or build it again."
            )
        return cls(path, plan, None, metadata)

    def require_options(self, precision: str | None, post: str) -> None:
        """An option that the engine cannot honour is refused, not ignored."""
        built = self.manifest
        if precision is not None and not (built and built.precision == precision):
            raise InputError(
                f"{self.path}: its precision was fixed when it was built. Leave --precision out."
            )
        if post == "plugin" and not (built and built.post == post):
            raise InputError(f"{self.path}: it was built without the plugin. Leave --post out, or rebuild.")

    def stored_spec(self, hints: Hints) -> ModelSpec:
        assert self.manifest
        spec, profile = self.manifest.spec, self.manifest.profile
        if hints.imgsz in (spec.input.size, profile.only_size):
            hints = replace(hints, imgsz=None)
        if hints.imgsz and (profile.only_size or any(map(gt, hints.imgsz, profile.largest))):
            raise InputError(f"{self.path}: it was built for {profile}. Leave --imgsz out, or build with it.")
        return apply_hints(spec, hints, self.path)

    def open_device(self) -> Device:
        try:
            return open_device()
        except SetupError as error:
            raise SetupError(
                f"{self.path}: {error}\nOn a CPU, run the ONNX file that it was built from."
            ) from None

    def open(self, hints: Hints, fit: bool, device: Device) -> GpuBackend:
        if self.manifest is None:
            return self._open_foreign(hints, fit, device)
        spec, here = self.stored_spec(hints), Target.here(device)
        if spec.baked and self.manifest.target.runs_on(here):
            load_plugin(device.compute_capability, self.path)
        if self.manifest.fallback:
            log.info("%s is an %s", self.path, self.manifest)
        if first_load_is_due(self.manifest, here):  # as it was built, whatever the hints change
            backend = backend_for_check(lambda: self._load(device), self.manifest.spec, self.path)
            with closing(backend):
                check_first_load(backend, self.manifest, here, self.path)
        return GpuBackend(self._load(device), spec, fit, self.path)

    def _open_foreign(self, hints: Hints, fit: bool, device: Device) -> GpuBackend:
        with ExitStack() as on_failure:
            engine = on_failure.enter_context(closing(self._load(device)))
            spec = _spec_from_shapes(engine, self.metadata, hints, self.path)
            backend = on_failure.enter_context(closing(GpuBackend(engine, spec, fit)))
            pictures = probe_pictures(spec.input.size)
            runs = (backend.run_network(picture[None] * (255 * spec.input.scale)) for picture in pictures)
            probes = [{name: values[0] for name, values in run.items()} for run in runs]
            try_head(spec, probes, self.path, assumed=classes_are_assumed(spec, self.metadata, hints))
            on_failure.pop_all()
        return backend

    def _load(self, device: Device) -> Engine:
        here = Target.here(device)
        if self.manifest and not self.manifest.target.runs_on(here):
            raise ModelError(
                f"{self.path}: it was built for {self.manifest.target}, and this is {here}. {_REBUILD}"
            )
        try:
            return Engine(self.plan, device)
        except ModelError as error:
            raise ModelError(
                f"{self.path} (built by {built_by(self.plan)}; this is {here}): {error}"
            ) from None


def _spec_from_shapes(engine: Engine, metadata: dict[str, str], hints: Hints, path: Path) -> ModelSpec:
    """A dynamic engine runs at one size: --imgsz, else its metadata's, else its profile's optimum."""
    low, size = engine.input.min, engine.input.opt[2:]
    if low[2:] != engine.input.max[2:]:
        size = hints.imgsz or stored_size(metadata) or size
    shape = (*low[:2], *size)
    try:
        with engine.device.current():
            outputs = engine.new_context().set_shape(shape)
    except ModelError as error:
        raise ModelError(f"{path}: {error}") from None
    if len(outputs) < len(engine.outputs):
        raise ModelError(f"{path}: the size of its output depends on what it finds. {_REBUILD}")
    spec = spec_from_outputs(shape, outputs, metadata, hints, path)
    if spec.input.mean:
        raise ModelError(f"{path}: {spec.family} needs a mean and std, which this engine lacks. {_REBUILD}")
    return apply_hints(spec, hints, path)
