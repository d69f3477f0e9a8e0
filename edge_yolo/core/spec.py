"""Everything needed to run a network on frames. It travels in prepared ONNX files and engine manifests."""

import re
from collections.abc import Iterator
from math import isclose
from typing import Literal

import msgspec
from msgspec.structs import replace

from edge_yolo.core.errors import InputError, ModelError
from edge_yolo.core.head import BoxRule, HeadSpec, Level, ScoreRule
from edge_yolo.core.limits import MAX_CLASSES, MAX_NETWORK_PIXELS, MAX_SIDE, check_network_size
from edge_yolo.core.settings import Settings

SPEC_VERSION = 2
SPEC_METADATA_KEY = "edge_yolo.spec"
JSON_ERRORS = (msgspec.DecodeError, UnicodeError, RecursionError)

Size = tuple[int, int]  # height, width
Resize = Literal["letterbox", "stretch", "crop"]
Interpolation = Literal["opencv", "bilinear", "bicubic"]  # INTER_LINEAR, or Pillow's antialiased filters
Channels = Literal["rgb", "bgr", "gray"]


def parse_size(text: object) -> tuple[int, int]:
    """640, "384x640" or a pair, in the order written."""
    written = "x".join(map(str, text)) if isinstance(text, tuple | list) else str(text)
    match = re.fullmatch(r"\s*(\d{1,9})(?:\s*[xX,\u00d7]\s*(\d{1,9}))?\s*", written)
    sides = (int(match[1]), int(match[2] or match[1])) if match else (0, 0)
    if not 1 <= min(sides) <= max(sides) <= MAX_SIDE:
        raise InputError(f"{text!r} is not a size. Write 640 or 384x640, with sides from 1 to {MAX_SIDE}.")
    return sides


class InputSpec(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """How a frame becomes the network's NCHW input: (pixel or `pad`) * `scale`, in three channels.

    `mean`, `std` and grey are only on record here: the prepared graph applies them. Grey is fed as BGR.
    """

    height: int
    width: int
    resize: Resize = "letterbox"
    centred: bool = True  # False: the picture sits at the top left
    round_down: bool = False  # how the letterboxed picture's shorter side is rounded
    one_gain: bool = False  # YOLOX scales its labels as if that side had not been rounded
    pad: float = 114.0
    channels: Channels = "rgb"
    scale: float = 1 / 255
    multiple: int | None = None  # the network runs at any multiple of this; None: only at this size
    batchable: bool = False  # the network takes any number of frames at once
    mean: tuple[float, ...] | None = None  # of the scaled pixel, in the order of `channels`
    std: tuple[float, ...] | None = None
    crop_pct: float = 1.0  # the share of the frame's shorter side that a centre crop keeps
    interpolation: Interpolation = "opencv"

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
    notices: tuple[str, ...] = ()  # the evidence that is logged on every load: choices that may be wrong
    version: int = SPEC_VERSION

    @property
    def labels(self) -> tuple[str, ...]:
        return self.names or tuple(map(str, range(self.head.label_count)))

    def noting(self, *evidence: str, notice: bool = False) -> "ModelSpec":
        notices = (*self.notices, *evidence) if notice else self.notices
        return replace(self, evidence=(*self.evidence, *evidence), notices=notices)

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
        return msgspec.json.encode(replace(self, version=SPEC_VERSION)).decode()

    @classmethod
    def from_json(cls, text: str | bytes, origin: object) -> "ModelSpec":
        """`origin` names the file in errors."""
        try:
            version = msgspec.json.decode(text, type=Versioned).version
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


class Versioned(msgspec.Struct):
    version: int


_Checks = Iterator[tuple[str, object]]
_INT32 = 2**31  # the kernels' indices
_LARGEST = 1e9  # of an anchor, a gain or a scale


def first_fault(spec: "ModelSpec") -> str | None:
    """The key whose value cannot be right. Each check may rely on those before it."""
    return next((key for key, holds in _checks(spec) if not holds), None)


def _checks(spec: "ModelSpec") -> _Checks:
    given, head = spec.input, spec.head
    height, width = given.size
    yield "input.height", 1 <= height <= MAX_SIDE
    yield "input.width", 1 <= width <= MAX_SIDE and height * width <= MAX_NETWORK_PIXELS
    yield "input.pad", 0 <= given.pad <= 255
    yield "input.scale", 0 < given.scale < _LARGEST
    for key, values in (("mean", given.mean), ("std", given.std)):
        yield f"input.{key}", values is None or len(values) == (1 if given.channels == "gray" else 3)
    yield "input.crop_pct", 0.1 <= given.crop_pct <= 1
    yield "input.resize", given.resize != "crop" or (head.classifier and given.interpolation != "opencv")
    step = given.multiple
    yield "input.multiple", step is None or (step > 0 and height % step == width % step == 0)
    yield from ((f"head.{key}", holds) for key, holds in _head_checks(head))
    for number, level in enumerate(head.levels):
        for key, holds in _level_checks(level, head):
            yield f"head.levels[{number}].{key}", holds
        if step:
            across, down = level.stride_xy  # a network that upsamples by 3 has strides such as 4/3
            fills = (round(level.rows * down), round(level.columns * across)) == given.size
            whole = all(isclose(step / stride, round(step / stride)) for stride in level.stride_xy)
            planar = all((at.channel_step, at.cell_step) == (level.cells, 1) for at in level.fields.values())
            yield f"head.levels[{number}]", fills and whole and planar
    if maps := head.prototypes:
        fills = (maps.rows * maps.stride, maps.columns * maps.stride) == given.size
        yield "head.extra.prototypes", maps.stride > 0 and fills
    yield "names", spec.names is None or len(spec.names) == head.label_count
    for key, settings in (("defaults", spec.defaults), ("baked", spec.baked)):
        chosen = (settings.classes or ()) if settings else ()
        yield f"{key}.classes", all(0 <= class_id < head.label_count for class_id in chosen)


def _head_checks(head: HeadSpec) -> _Checks:
    yield "levels", head.levels
    yield "class_channels", 1 <= head.class_channels <= MAX_CLASSES
    yield "bins", head.bins == 1 or (1 < head.bins <= MAX_SIDE and head.box_rule is BoxRule.DISTANCES)
    yield "tree", (head.tree is not None) == (head.score_rule is ScoreRule.TREE)
    if tree := head.tree:
        yield "tree.parents", len(tree.parents) == head.class_channels
        yield "tree.parents", all(-1 <= parent < node for node, parent in enumerate(tree.parents))
        yield "tree.parents", len(tree.group_starts) - 1 == len(set(tree.parents))  # siblings are adjacent
        yield "tree.mapped", all(0 <= node < head.class_channels for node in tree.mapped or ())
    if extra := head.extra:
        yield "extra.point_values", extra.point_values in ((2, 3) if head.task == "pose" else (0,))
        yield (
            "extra.channels",
            0 < extra.channels < _INT32 and extra.channels % (extra.point_values or 1) == 0,
        )
        yield "extra.channels", head.task != "obb" or extra.channels == 1
        yield "extra.prototypes", (extra.prototypes is not None) == (head.task == "segment")


def _level_checks(level: Level, head: HeadSpec) -> _Checks:
    yield "rows", level.rows > 0
    yield "columns", level.columns > 0 and level.box_count < _INT32
    yield "stride_xy", all(1 / MAX_SIDE <= stride <= MAX_SIDE for stride in level.stride_xy)
    sides = [side for anchor in level.anchors_px for side in anchor]
    yield "anchors_px", sides and all(0 <= side < _LARGEST for side in sides)
    yield "centre_gain", 0 <= level.centre_gain < _LARGEST
    yield "objectness", level.objectness or head.score_rule not in (ScoreRule.TREE, ScoreRule.LABELLED)
    yield "extra", (level.extra is None) == (head.extra is None)
    for role, at in level.fields.items():
        yield role, all(0 <= n < _INT32 for n in (at.offset, at.anchor_step, at.channel_step, at.cell_step))
