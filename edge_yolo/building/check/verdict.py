"""The self-check: a build against the original model, before it is saved or where it first meets a GPU."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import cv2
import numpy as np

from edge_yolo.backends.gpu.backend import GpuBackend
from edge_yolo.backends.gpu.engine.manifest import CheckReport, Manifest, Observation, StoredCheck, Target
from edge_yolo.backends.gpu.engine.shape_profile import Profile
from edge_yolo.building.check.compare import compare, faults_in, floor_for
from edge_yolo.building.check.images import check_frames
from edge_yolo.building.check.observe import KERNELS_ADVICE, observe_engine, observe_onnx
from edge_yolo.core.cache import Entry
from edge_yolo.core.errors import CheckError, ModelError
from edge_yolo.core.frame import Frame
from edge_yolo.core.log import log
from edge_yolo.core.spec import ModelSpec
from edge_yolo.ops.letterbox import letterbox

if TYPE_CHECKING:
    from edge_yolo.models.model import Model

_CONVERSION_ADVICE = {
    "int8": "Calibrate on more images like those that it will see, or use --precision fp16.",
    "fp16": "Pass real images to --check, so that layers which overflow are found, or use --precision fp32.",
    "fp32": "Run edge-yolo doctor --self-test, and report a bug with what it prints.",
}


class WrongEngineError(CheckError):
    """An engine's own outputs are wrong. The caller adds the cause, and what to do."""


@dataclass(frozen=True)
class SelfCheck:
    """The original model's results on some pictures, to which any number of builds can be held."""

    profile: Profile
    frames: Sequence[Frame]
    conf: float
    expected: Sequence[Observation]
    noise: CheckReport | None
    origin: str

    @classmethod
    def of(
        cls, onnx: bytes, spec: ModelSpec, profile: Profile, frames: Sequence[Frame], origin: str
    ) -> "SelfCheck":
        conf, expected, noise = spec.defaults.conf, observe_onnx(onnx, spec, profile, frames, floor=0.0), None
        if spec.head.queries:
            seen = observe_onnx(onnx, spec, profile, _noisy(frames), floor_for(expected, conf))
            noise = compare(expected, seen, conf, "onnx")
        return cls(profile, frames, conf, expected, noise, origin)

    @property
    def floor(self) -> float:
        return floor_for(self.expected, self.conf)

    def compare_onnx(self, model: "Model", most_images: int | None = None) -> CheckReport:
        """The figures, with no verdict."""
        step = math.ceil(len(self.frames) / most_images) if most_images else 1
        seen = observe_onnx(model.to_bytes(), model.spec, self.profile, self.frames[::step], self.floor)
        return compare(self.expected[::step], seen, self.conf, "onnx")

    def check_onnx(self, model: "Model", precision: str) -> CheckReport:
        from edge_yolo.building.precision.ranges import overflowing
        from edge_yolo.models.onnx.network import Network

        spec, report = model.spec.input, self.compare_onnx(model)
        pictures = (letterbox(f, spec, self.profile.size_for(spec, f.size))[0] for f in self.frames)
        overflows = [
            f"the tensor {name!r} overflows FP16" for name in overflowing(Network(model.proto), pictures)
        ]
        if faults := [*overflows[:1], *faults_in(report, precision, self.noise)]:
            failure = _failure(report, precision, faults)
            raise CheckError(f"{self.origin}: {failure} {_CONVERSION_ADVICE[precision]}")
        return _passed(report, precision)

    def check_engine(self, backend: GpuBackend, precision: str) -> CheckReport:
        def faults_between(first: Sequence[Observation], second: Sequence[Observation]) -> list[str]:
            return faults_in(compare(first, second, self.conf, "engine"), precision, self.noise)

        whole, alone = observe_engine(backend, self.profile, self.frames, self.floor)
        report = compare(self.expected, whole, self.conf, "engine")
        if not (faults := faults_in(report, precision, self.noise)):
            return _passed(report, precision)
        if alone and not faults_between(self.expected, alone) and faults_between(alone, whole):
            raise CheckError(
                f"The engine is right, but the GPU's letterbox, decode or NMS is not: {'; '.join(faults)}. "
                f"{KERNELS_ADVICE}"
            )
        raise WrongEngineError(_failure(report, precision, faults))


def stored_check(model: "Model", profile: Profile) -> StoredCheck:
    """For an engine built with no GPU. A manifest travels, so the pictures are built-in ones, never a user's.

    The results are those of the graph that TensorRT gets. That has passed on the user's pictures, and an
    INT8 one need not match the original on pictures that it was not calibrated for.
    """
    jpegs = tuple(
        cv2.imencode(".jpg", frame.planes[0], [cv2.IMWRITE_JPEG_QUALITY, 80])[1].tobytes()
        for frame in check_frames(None, model.spec.input)
    )
    check = SelfCheck.of(model.to_bytes(), model.spec, profile, _decoded(jpegs), "the stored check")
    return StoredCheck(jpegs, tuple(check.expected), check.noise)


def _noisy(frames: Sequence[Frame]) -> list[Frame]:
    """With pixels moved by one level, which shows how far a DETR differs from itself.

    Near ties decide which queries it picks, and in some the place in that ranking changes a query's result.
    """
    random, pictures = np.random.default_rng(0), (frame.bgr() for frame in frames)
    return [Frame((pixels ^ random.integers(0, 2, pixels.shape, np.uint8),)) for pixels in pictures]


def first_load_is_due(manifest: Manifest, machine: Target) -> bool:
    return manifest.first_load_check is not None and _receipt(manifest, machine).read() is None


def check_first_load(backend: GpuBackend, manifest: Manifest, machine: Target, path: Path) -> None:
    """A pass is noted in the cache, since `path` may be read-only."""
    stored, conf = manifest.first_load_check, manifest.spec.defaults.conf
    assert stored
    log.info("%s has not run on this GPU before, so it is checked now", path)
    check = SelfCheck(
        manifest.profile, _decoded(stored.jpegs), conf, stored.expected, stored.noise, str(path)
    )
    try:
        report = check.check_engine(backend, manifest.precision)
    except WrongEngineError as error:
        raise CheckError(
            f"{path}: {error} Its graph passed on ONNX Runtime, so TensorRT miscompiled it. Run edge-yolo "
            "build on this machine, where it can try other ways to build it."
        ) from None
    _receipt(manifest, machine).write(str(report).encode())


def _receipt(manifest: Manifest, machine: Target) -> Entry:
    return Entry("checked", [manifest.plan_sha256.encode(), str(machine).encode()])


def _decoded(jpegs: Sequence[bytes]) -> list[Frame]:
    pictures = [cv2.imdecode(np.frombuffer(jpeg or b" ", np.uint8), cv2.IMREAD_COLOR) for jpeg in jpegs]
    if any(picture is None for picture in pictures):
        raise ModelError(
            "A check image in the engine's manifest is damaged. Copy both files again, or rebuild."
        )
    return list(map(Frame.from_array, pictures))


def _subject(report: CheckReport, precision: str) -> str:
    return f"the {precision.upper()} {'engine' if report.subject == 'engine' else 'ONNX'}"


def _failure(report: CheckReport, precision: str, faults: Sequence[str]) -> str:
    subject = _subject(report, precision)
    return f"{subject} fails its check against the original model: {'; '.join(faults)}. ({report}.)"


def _passed(report: CheckReport, precision: str) -> CheckReport:
    log.info("%s passes its check: %s", _subject(report, precision), report)
    if not report.found:
        log.info("the model finds nothing in these images, so its top candidates and raw heads were compared")
    return report
