"""OUT.engine.json: all that a plain TensorRT plan cannot say about itself."""

from pathlib import Path
from typing import Literal

import msgspec

from edge_yolo.backends.gpu.cuda.device import Device
from edge_yolo.backends.gpu.engine.bindings import tensorrt_version
from edge_yolo.backends.gpu.engine.shape_profile import Profile
from edge_yolo.core.errors import ModelError
from edge_yolo.core.files import read_text
from edge_yolo.core.limits import MAX_FILE_BYTES
from edge_yolo.core.spec import JSON_ERRORS, SPEC_VERSION, ModelSpec


def gpu_name(device: Device) -> str:
    return "{} (compute capability {}.{})".format(device.name, *device.compute_capability)


class Target(msgspec.Struct, frozen=True):
    tensorrt: str
    gpu: str | None  # None: TensorRT-RTX built it with no GPU, for any of Ampere or later that it supports
    multiprocessors: int | None = None  # every Orin module has one name; version 1 did not record this

    @classmethod
    def here(cls, device: Device | None) -> "Target":
        if device is None:
            return cls(tensorrt_version(), None)
        return cls(tensorrt_version(), gpu_name(device), device.multiprocessors)

    def runs_on(self, machine: "Target") -> bool:
        return (
            self.tensorrt == machine.tensorrt
            and self.gpu in (None, machine.gpu)
            and self.multiprocessors in (None, machine.multiprocessors)
        )

    def __str__(self) -> str:
        size = f" with {self.multiprocessors} SMs" if self.multiprocessors else ""
        return f"{self.tensorrt} on {self.gpu}{size}" if self.gpu else self.tensorrt


MANIFEST_VERSION = 2


class EngineTensor(msgspec.Struct, frozen=True):
    name: str
    dtype: str  # NumPy's name for it
    shape: tuple[int, ...]  # -1 where it varies within the profile

    def __str__(self) -> str:
        return f"{self.name} {self.dtype} {list(self.shape)}"


class Observation(msgspec.Struct, frozen=True):
    """What a model made of one picture. Arrays are little-endian float32."""

    boxes: bytes  # rows of x1, y1, x2, y2, score, class; best first
    floor: float  # boxes that score no more than this are not listed
    heads: dict[str, bytes]  # a fixed sample of each kind of raw value

    def __post_init__(self) -> None:
        if len(self.boxes) % 24 or any(len(values) % 4 for values in self.heads.values()):
            raise ValueError("an array is cut short")


class StoredCheck(msgspec.Struct, frozen=True):
    """Small pictures and the results to expect on them, to check an engine where it first runs."""

    jpegs: tuple[bytes, ...]
    expected: tuple[Observation, ...]
    noise: "CheckReport | None" = None  # for a DETR: how its results change with noise that no eye sees

    def __post_init__(self) -> None:
        if not 0 < len(self.jpegs) == len(self.expected):
            raise ValueError("each check image needs its result")


class CheckReport(msgspec.Struct, frozen=True, kw_only=True):
    """How a build's results compare with the original model's."""

    subject: Literal["engine", "onnx"]  # "onnx": the engine itself has not run
    images: int
    found: int  # the original's boxes above its default conf
    threshold: float  # boxes from this score up were compared
    matched: int
    lost: int
    new: int
    score_shift: float  # the mean size of the change in matched boxes' scores
    overlap: float  # their mean IoU
    head_error: float | None  # RMS error of raw values over their spread; None if there are none to read
    classifier: bool = False

    @property
    def things(self) -> str:
        return "classes" if self.classifier else "boxes"

    def __str__(self) -> str:
        heads = "" if self.head_error is None else f", raw head error {self.head_error:.2%}"
        overlap = "" if self.classifier else f", overlap {self.overlap:.3f}"
        images = "1 image" if self.images == 1 else f"{self.images} images"
        return (
            f"{self.matched} {self.things} matched, {self.lost} lost and {self.new} new on {images}; "
            f"score shift {self.score_shift:.4f}{overlap}{heads}"
        )


class Replaced(msgspec.Struct, frozen=True):
    plan_sha256: str
    manifest: "Manifest | None"


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    version: int = MANIFEST_VERSION
    plan_sha256: str
    source: str  # the model's file name
    target: Target
    precision: str
    post: str
    profile: Profile
    inputs: tuple[EngineTensor, ...] = ()  # version 1 lists no tensors
    outputs: tuple[EngineTensor, ...] = ()
    weakly_typed: bool
    fallback: str | None = None  # the step of building/fallbacks.py that gave this engine
    check: CheckReport
    spec: ModelSpec
    first_load_check: StoredCheck | None = None
    replaces: Replaced | None = None  # only while one engine takes another's place; see store.py

    def __str__(self) -> str:
        fallback = f", built with {self.fallback}" if self.fallback else ""
        return f"{self.precision.upper()} engine of {self.source} for {self.profile}{fallback}"

    def notes(self) -> list[str]:
        """For `inspect`."""
        sides = {"Input": self.inputs, "Output": self.outputs}
        tensors = [f"{side}: {tensor}." for side, listed in sides.items() for tensor in listed]
        return [f"An {self}.", f"It runs in {self.target}.", *tensors, f"Checked: {self.check}."]

    def to_json(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self), indent=1) + b"\n"

    @classmethod
    def read(cls, path: Path) -> "Manifest":
        text = read_text(path, MAX_FILE_BYTES)
        try:
            head = msgspec.json.decode(text, type=_Versions)
            if head.version > MANIFEST_VERSION or (head.spec and head.spec.version > SPEC_VERSION):
                raise ModelError(f"{path}: made by a newer edge-yolo. Upgrade, or build the engine again.")
            manifest = msgspec.json.decode(text, type=cls)
        except JSON_ERRORS as error:
            raise ModelError(
                f"{path}: this is not a whole edge-yolo manifest ({error}). Copy it again or rebuild the "
                "engine; if it belongs to another tool, move it away."
            ) from None
        manifest.spec.checked(path)
        if manifest.replaces and manifest.replaces.manifest:
            manifest.replaces.manifest.spec.checked(path)
        return manifest


class _Versions(msgspec.Struct):
    version: int
    spec: "_Versions | None" = None
