"""A Darknet .cfg as sections. Every option remembers its line, and none may go unaccounted for."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from edge_yolo.core.errors import ModelError
from edge_yolo.core.files import read_text
from edge_yolo.core.limits import MAX_LAYERS
from edge_yolo.core.spec import Resize

_ALIASES = {"network": "net", "conv": "convolutional", "conn": "connected", "max": "maxpool"}

# Options of AlexeyAB's fork that leave a trained network's boxes alone.
_ALEXEYAB_TRAINING_OPTIONS = frozenset({
    "assisted_excitation", "beta_nms", "burnin_update", "cls_normalizer", "counters_per_class",
    "delta_normalizer", "dont_update", "dropblock", "dropblock_size", "dropblock_size_abs",
    "dropblock_size_rel", "focal_loss", "grad_centr", "iou_loss", "iou_normalizer", "iou_thresh",
    "iou_thresh_kind", "label_smooth_eps", "max_delta", "nms_kind", "obj_normalizer", "objectness_smooth",
    "resize", "show_details", "stream", "train_only_bn", "uc_normalizer", "wait_stream",
})  # fmt: skip
_TRAINING_OPTIONS = _ALEXEYAB_TRAINING_OPTIONS | {
    "absolute", "angle", "bias_match", "class_scale", "clip", "coord_scale", "dot", "exposure", "flip",
    "forced", "ignore_thresh", "jitter", "learning_rate", "log", "map", "mask_scale", "max", "noobject_scale",
    "object_scale", "onlyforward", "probability", "random", "rescore", "saturation", "shift", "smooth",
    "sqrt", "stopbackward", "thresh", "truth_thresh",
}  # fmt: skip
# Options that we do not implement, each with the value at which it does nothing.
_NEUTRAL_VALUES = {
    **dict.fromkeys(("antialiasing", "background", "bin_output", "binary", "cbn", "classfix"), "0"),
    **dict.fromkeys(("coordconv", "dontload", "dontloadscales", "extra", "flatten", "flipped"), "0"),
    **dict.fromkeys(("maxpool_depth", "numload", "reverse", "xnor"), "0"),
    **dict.fromkeys(("alpha", "beta", "dilation", "scale"), "1"),
    **dict.fromkeys(("weights_normalization", "weights_type"), "none"),
    "coords": "4",
}


@dataclass
class Section:
    path: Path
    line: int
    kind: str
    options: dict[str, str] = field(default_factory=dict)
    _lines: dict[str, int] = field(default_factory=dict)
    _read: set[str] = field(default_factory=set)

    def add(self, key: str, value: str, line: int) -> None:
        """Of two equal keys the first wins, as in Darknet."""
        self.options.setdefault(key, value)
        self._lines.setdefault(key, line)

    def place(self, key: str = "") -> str:
        return f"{self.path}, line {self._lines.get(key, self.line)}"

    def error(self, cause: str, key: str = "") -> ModelError:
        """At the line of `key`, or else of the section's heading."""
        return ModelError(f"{self.place(key)}: [{self.kind}] {cause}")

    def text(self, key: str, default: str | None = None) -> str:
        """An option with no default is required."""
        self._read.add(key)
        value = self.options.get(key, default)
        if value is None:
            raise self.error(f"needs a line '{key}=', and has none. Add it.")
        return value

    def numbers(self, key: str, default: float | None = None) -> list[float]:
        """A list with commas. Darknet stops reading a number at a comment, so one may follow."""
        written = self.text(key, None if default is None else str(default))
        bare = "".join(written.replace(";", "#").partition("#")[0].split())
        try:
            values = [float(item) for item in bare.rstrip(",").split(",")]
        except ValueError:
            values = [math.nan]
        if not all(map(math.isfinite, values)):
            raise self.error(f"has {key}={written!r}, where it needs numbers. Correct the line.", key)
        return values

    def number(self, key: str, default: float | None = None) -> float:
        first, *others = self.numbers(key, default)
        if others:
            raise self.error(f"has {key}={self.options[key]!r}, where it needs one number, such as 1.5.", key)
        return first

    def whole_numbers(self, key: str) -> list[int]:
        values = self.numbers(key)
        if not all(value.is_integer() for value in values):
            raise self.error(f"has {key}={self.options[key]!r}, where it needs whole numbers.", key)
        return list(map(int, values))

    def count(self, key: str, default: int | None = None, least: int = 1) -> int:
        value = self.number(key, default)
        if not value.is_integer() or not least <= value < 2**31:
            raise self.error(f"has {key}={value:g}, where it needs a whole number from {least} up.", key)
        return int(value)

    def flag(self, key: str) -> bool:
        return self.number(key, 0) != 0

    def refuse_unread_options(self) -> None:
        for key, value in self.options.items():
            if key in self._read or key in _TRAINING_OPTIONS:
                continue
            neutral = _NEUTRAL_VALUES.get(key)
            if neutral is None:
                raise self.error(
                    f"has the option {key!r}, which edge-yolo does not know and which may change the "
                    "arithmetic. Check its spelling; if it matters only in training, delete the line.",
                    key,
                )
            if value != neutral and not (neutral.isdigit() and self.number(key) == int(neutral)):
                raise self.error(
                    f"has {key}={value}, which changes the arithmetic. edge-yolo converts only models "
                    f"trained with {key}={neutral}.",
                    key,
                )


def read_cfg(path: Path) -> list[Section]:
    """[net], then one section for each layer."""
    sections: list[Section] = []
    for number, line in enumerate(map(str.strip, read_text(path).splitlines()), start=1):
        if not line or line[0] in "#;":
            continue
        key, equals, value = line.partition("=")
        if line.startswith("[") and "]" in line:
            kind = line[1 : line.index("]")].strip()
            sections.append(Section(path, number, _ALIASES.get(kind, kind)))
            if len(sections) > MAX_LAYERS + 1:
                raise sections[-1].error(f"is past the limit of {MAX_LAYERS:,} layers. Is the cfg repeated?")
        elif equals and sections:
            sections[-1].add(key.strip(), value.strip(), number)
        else:
            raise ModelError(
                f"{path}, line {number}: expected {'key=value or a [section]' if sections else '[net]'}, and "
                f"found {line[:40]!r}. Check that this is a Darknet .cfg, and begin comments with #."
            )
    if len(sections) < 2 or sections[0].kind != "net":
        raise ModelError(f"{path}: a Darknet .cfg has a [net] section and then its layers; this does not.")
    return sections


# The two Darknets also differ outside the network, in resizing and NMS. A cfg does not name its fork.
_ALEXEYAB_OPTIONS = _ALEXEYAB_TRAINING_OPTIONS | {
    "blur", "cutmix", "ema_alpha", "gaussian_noise", "group_id", "letter_box", "mixup", "mosaic",
    "new_coords", "scale_x_y", "sgdr_cycle",
}  # fmt: skip
_ALEXEYAB_VERSION = 0, 2, 5  # in the header of the weights that it saves; pjreddie's ends in 0
_ALEXEYAB_ACTIVATIONS = ("mish", "swish", "relu6")


def resize_rule(
    sections: Sequence[Section], asked: Resize | None, weights_version: tuple[int, ...] = ()
) -> tuple[Resize, str]:
    """How frames are resized, and a sentence that says why."""
    if asked:
        return asked, f"Resize: {asked}, as asked."
    rule, reason = _default_resize(sections, weights_version)
    return rule, f"Resize: {rule}, because {reason}. --resize overrides this."


def _default_resize(sections: Sequence[Section], weights_version: tuple[int, ...]) -> tuple[Resize, str]:
    if sections[-1].kind == "detection":
        return "stretch", "Darknet always stretches for YOLOv1"
    if sections[0].flag("letter_box"):
        return "letterbox", "the cfg sets letter_box"
    for section in sections:
        for key, value in section.options.items():
            if key in _ALEXEYAB_OPTIONS or (key == "activation" and value in _ALEXEYAB_ACTIVATIONS):
                return "stretch", f"{key}={value} belongs to AlexeyAB's Darknet, which stretches by default"
    if weights_version == _ALEXEYAB_VERSION:
        return "stretch", "the weights were saved by AlexeyAB's Darknet, which stretches by default"
    return "letterbox", "the cfg has no option of AlexeyAB's Darknet, and pjreddie's letterboxes"


def nms_notes(sections: Sequence[Section]) -> list[str]:
    kinds = {section.options.get("nms_kind", "default") for section in sections} - {"default"}
    return [
        f"NMS: the cfg asks for nms_kind={kind}. edge-yolo uses plain IoU, which may keep fewer overlapping "
        "boxes; a higher --iou keeps more."
        for kind in sorted(kinds)
    ]
