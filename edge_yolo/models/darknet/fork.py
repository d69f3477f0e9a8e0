"""Where the two Darknets differ outside the network: resizing and NMS. A cfg does not name its fork."""

from collections.abc import Sequence

from edge_yolo.core.spec import Resize
from edge_yolo.models.darknet.cfg import ALEXEYAB_TRAINING_OPTIONS, Section

_ALEXEYAB_OPTIONS = ALEXEYAB_TRAINING_OPTIONS | {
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
