"""The self-check: a build against the original model, before it is saved or where it first meets a GPU."""

import math
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import cv2
import numpy as np

from edge_yolo.backends.gpu.engine.manifest import CheckReport, Manifest, Observation, StoredCheck, Target
from edge_yolo.backends.gpu.engine.shape_profile import Profile
from edge_yolo.building.check.compare import compare, faults_in, floor_for
from edge_yolo.building.check.sight import boxes_of, sight_engine, sight_onnx
from edge_yolo.core.errors import CheckError, InputError, ModelError
from edge_yolo.core.files import cache_folder, write_whole
from edge_yolo.core.frame import Frame
from edge_yolo.core.log import log
from edge_yolo.core.spec import ModelSpec

if TYPE_CHECKING:
    from edge_yolo.backends.gpu.backend import GpuBackend
    from edge_yolo.models.model import Model

_STORED_IMAGES = 4
_ADVICE = {
    "int8": "Calibrate on more images like those that it will see, or use --precision fp16.",
    "fp16": "Pass real images to --check, so that layers which overflow are found, or use --precision fp32.",
    "fp32": "Run edge-yolo doctor --self-test, and report a bug with what it prints.",
}


class SelfCheck:
    """The original model's results on some pictures, to which any number of builds can be held."""

    def __init__(
        self, onnx: bytes, spec: ModelSpec, profile: Profile, frames: Sequence[Frame], origin: object
    ) -> None:
        self._onnx, self._spec, self._profile = onnx, spec, profile
        self._frames, self._origin = frames, origin
        self._conf = spec.defaults.conf
        self._expected = sight_onnx(onnx, spec, profile, frames, floor=0.0)
        self._floor = floor_for(self._expected, self._conf)

    def compare_onnx(self, model: "Model", most_images: int | None = None) -> CheckReport:
        """The figures, with no verdict."""
        step = math.ceil(len(self._frames) / most_images) if most_images else 1
        seen = sight_onnx(model.to_bytes(), model.spec, self._profile, self._frames[::step], self._floor)
        return compare(self._expected[::step], seen, self._conf, "onnx")

    def check_onnx(self, model: "Model", precision: str) -> CheckReport:
        from edge_yolo.building.check.overflow import overflow_faults

        overflows = overflow_faults(model, self._profile, self._frames)
        return _verdict(self.compare_onnx(model), precision, self._origin, overflows)

    def check_engine(self, backend: "GpuBackend", precision: str, post: str) -> CheckReport:
        seen = sight_engine(backend, self._profile, self._frames, self._floor, raw_heads=post == "kernel")
        return _verdict(compare(self._expected, seen, self._conf, "engine"), precision, self._origin)

    def stored(self) -> StoredCheck:
        """The pictures with most to see, as small JPEGs, and the original's results on those very JPEGs."""
        richest = np.argsort([-boxes_of(sighting)[:, 4].sum() for sighting in self._expected], kind="stable")
        jpegs = tuple(
            cv2.imencode(".jpg", self._frames[index].planes[0], [cv2.IMWRITE_JPEG_QUALITY, 80])[1].tobytes()
            for index in richest[:_STORED_IMAGES]
        )
        return StoredCheck(
            jpegs, tuple(sight_onnx(self._onnx, self._spec, self._profile, _decoded(jpegs), 0.0))
        )


def first_load_is_due(manifest: Manifest, machine: Target) -> bool:
    return manifest.first_load_check is not None and not _receipt(manifest, machine).exists()


def check_first_load(backend: "GpuBackend", manifest: Manifest, machine: Target, path: Path) -> None:
    """For an engine built with no GPU. A pass is noted in the cache, since `path` may be read-only."""
    assert manifest.first_load_check
    expected: Sequence[Observation] = manifest.first_load_check.expected
    conf, frames = manifest.spec.defaults.conf, _decoded(manifest.first_load_check.jpegs)
    log.info("%s has not run on this GPU before, so it is checked now", path)
    seen = sight_engine(
        backend, manifest.profile, frames, floor_for(expected, conf), manifest.post == "kernel"
    )
    report = _verdict(compare(expected, seen, conf, "engine"), manifest.precision, path)
    with suppress(InputError):  # with no cache, the check merely runs again next time
        write_whole(_receipt(manifest, machine), f"{report}\n".encode())


def _receipt(manifest: Manifest, machine: Target) -> Path:
    return cache_folder("checked") / f"{manifest.plan_sha256[:32]}-{machine.digest}"


def _decoded(jpegs: Sequence[bytes]) -> list[Frame]:
    pictures = [cv2.imdecode(np.frombuffer(jpeg or b" ", np.uint8), cv2.IMREAD_COLOR) for jpeg in jpegs]
    if any(picture is None for picture in pictures):
        raise ModelError(
            "A check image in the engine's manifest is damaged. Copy both files again, or rebuild."
        )
    return list(map(Frame.from_array, pictures))


def _verdict(report: CheckReport, precision: str, origin: object, known: Sequence[str] = ()) -> CheckReport:
    subject = f"{precision.upper()} {'engine' if report.subject == 'engine' else 'ONNX'}"
    if faults := [*known, *faults_in(report, precision)]:
        raise CheckError(
            f"{origin}: the {subject} fails its check against the original model: {'; '.join(faults)}. "
            f"({report}.) {_ADVICE[precision]}"
        )
    log.info("the %s passes its check: %s", subject, report)
    if not report.found:
        log.info("the model finds nothing in these images, so its top candidates and raw heads were compared")
    return report
