"""Everything needed to run a network on frames. It travels in prepared ONNX files and engine manifests."""

import re
from typing import Literal

import msgspec
from msgspec.structs import replace

from edge_yolo.core.errors import InputError, ModelError
from edge_yolo.core.head import HeadSpec
from edge_yolo.core.limits import MAX_SIDE, check_network_size
from edge_yolo.core.settings import Settings
from edge_yolo.core.spec_check import first_fault

SPEC_VERSION = 1
SPEC_METADATA_KEY = "edge_yolo.spec"
JSON_ERRORS = (msgspec.DecodeError, UnicodeError, RecursionError)

Size = tuple[int, int]  # height, width
Resize = Literal["letterbox", "stretch"]


def parse_size(text: object) -> tuple[int, int]:
    """640, "384x640" or a pair, in the order written."""
    written = "x".join(map(str, text)) if isinstance(text, tuple | list) else str(text)
    match = re.fullmatch(r"\s*(\d{1,9})(?:\s*[xX,\u00d7]\s*(\d{1,9}))?\s*", written)
    sides = (int(match[1]), int(match[2] or match[1])) if match else (0, 0)
    if not 1 <= min(sides) <= max(sides) <= MAX_SIDE:
        raise InputError(f"{text!r} is not a size. Write 640 or 384x640, with sides from 1 to {MAX_SIDE}.")
    return sides


class InputSpec(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """How a frame becomes the network's NCHW input: (pixel or `pad`) * `scale`."""

    height: int
    width: int
    resize: Resize = "letterbox"
    centred: bool = True  # False: the picture sits at the top left
    round_down: bool = False  # how the letterboxed picture's shorter side is rounded
    one_gain: bool = False  # YOLOX scales its labels as if that side had not been rounded
    pad: float = 114.0
    channels: Literal["rgb", "bgr"] = "rgb"
    scale: float = 1 / 255
    multiple: int | None = None  # the network runs at any multiple of this; None: only at this size
    batchable: bool = False  # the network takes any number of frames at once

    @property
    def size(self) -> Size:
        return self.height, self.width


class ModelSpec(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    family: str  # for people; no arithmetic depends on it
    input: InputSpec
    head: HeadSpec  # at the input's full size
    names: tuple[str, ...] | None = None
    defaults: Settings = Settings()
    baked: Settings | None = None  # the thresholds inside an engine that holds the plugin
    licence: str | None = None
    evidence: tuple[str, ...] = ()  # how each of the above is known
    version: int = SPEC_VERSION

    @property
    def labels(self) -> tuple[str, ...]:
        return self.names or tuple(map(str, range(self.head.label_count)))

    def head_at(self, size: Size) -> HeadSpec:
        """The head for an input of this size. One that cannot be resized is the same at every size."""
        return self.head.resized(*size) if self.input.multiple else self.head

    def resized(self, height: int, width: int) -> "ModelSpec":
        """The same model with another full input size."""
        if (height, width) == self.input.size:
            return self
        multiple = self.input.multiple
        if multiple is None:
            raise InputError(
                f"This {self.family} model runs only at {self.input.height}x{self.input.width}, because that "
                f"size is built into its layers, so it cannot run at {height}x{width}. Leave --imgsz out."
            )
        if min(height, width) < multiple or height % multiple or width % multiple:
            raise InputError(f"imgsz is {height}x{width}; both sides must be multiples of {multiple}.")
        check_network_size("imgsz", height, width)
        return replace(
            self, input=replace(self.input, height=height, width=width), head=self.head.resized(height, width)
        )

    def to_json(self) -> str:
        return msgspec.json.encode(self).decode()

    @classmethod
    def from_json(cls, text: str | bytes, origin: object) -> "ModelSpec":
        """`origin` names the file in errors."""
        try:
            version = msgspec.json.decode(text, type=_Versioned).version
            if version > SPEC_VERSION:
                raise ModelError(f"{origin}: made by a newer edge-yolo (spec version {version}). Upgrade.")
            return msgspec.json.decode(text, type=cls).checked(origin)
        except JSON_ERRORS as error:
            raise damaged_spec(origin, error) from None

    def checked(self, origin: object) -> "ModelSpec":
        """For a spec that was read from a file."""
        if key := first_fault(self):
            raise damaged_spec(origin, f"the value of {key} cannot be right")
        return self


def damaged_spec(origin: object, cause: object) -> ModelError:
    return ModelError(f"{origin}: its stored spec is damaged ({cause}). Copy or build it again.")


class _Versioned(msgspec.Struct):
    version: int
