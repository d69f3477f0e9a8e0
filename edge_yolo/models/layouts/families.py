"""Each generation as a preset: its rules, its input and its own defaults."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

from edge_yolo.core.head import BoxRule, HeadSpec, ScoreRule
from edge_yolo.core.settings import Settings
from edge_yolo.core.spec import InputSpec, ModelSpec, Size

Anchors = tuple[tuple[tuple[float, float], ...], ...]  # by level, finest first; (width, height) in pixels


def paired_anchors(levels: Iterable[Sequence[float]]) -> Anchors:
    """From width, height, width, height... for each level, as YOLOv5 writes them."""
    return tuple(tuple(zip(sides[::2], sides[1::2], strict=True)) for sides in levels)


class Family(NamedTuple):
    box_rule: BoxRule
    score_rule: ScoreRule = ScoreRule.SIGMOID
    centre_gains: tuple[float, ...] = (1.0,)  # finest level first; the last serves any further levels
    input: dict[str, Any] = {}  # noqa: RUF012
    defaults: Settings = Settings()
    # How far the input's range is taken on trust. RT-DETR freezes a first layer that was trained on another.
    input_range: Literal["always", "usual", "unknown"] = "usual"
    best_class_only: bool = False  # as its makers' own detection is, whatever NMS its exporter adds


_DARKNET_INPUT = {"pad": 127.5, "round_down": True}
_DARKNET = Family(BoxRule.ANCHOR_EXP, input=_DARKNET_INPUT, defaults=Settings(iou=0.45, multi_label=True))
_STRETCHED = {**_DARKNET_INPUT, "resize": "stretch"}

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # RGB, of pixels from 0 to 1
_IMAGENET = {"mean": IMAGENET_MEAN, "std": IMAGENET_STD}
_IMAGENET_BGR = {"channels": "bgr", "mean": IMAGENET_MEAN[::-1], "std": IMAGENET_STD[::-1]}
_STRETCH = {"resize": "stretch"}

FAMILIES = {
    "yolov1": Family(
        BoxRule.CELL_SQUARE, ScoreRule.PRODUCT, input=_STRETCHED, defaults=Settings(iou=0.4, multi_label=True)
    ),
    "yolov2": _DARKNET._replace(score_rule=ScoreRule.SOFTMAX),
    "yolov3": _DARKNET,
    "yolov4": _DARKNET._replace(centre_gains=(1.2, 1.1, 1.05), input=_STRETCHED),
    "yolov4-tiny": _DARKNET._replace(centre_gains=(1.05,), input=_STRETCHED),
    "yolo9000": _DARKNET._replace(score_rule=ScoreRule.SOFTMAX),
    **dict.fromkeys(("yolov5", "yolov7"), Family(BoxRule.ANCHOR_SQUARE, centre_gains=(2.0,))),
    "yolox": Family(
        BoxRule.CELL_EXP,
        input={"centred": False, "round_down": True, "one_gain": True, "channels": "bgr", "scale": 1.0},
    ),
    **dict.fromkeys(("yolov8", "yolov9", "yolov10", "yolo11", "yolo12", "yolo26"), Family(BoxRule.DISTANCES)),
    "yolov6": Family(BoxRule.DISTANCES, best_class_only=True),
    "yolo-nas": Family(BoxRule.DISTANCES),
    "pp-yoloe": Family(BoxRule.DISTANCES, input=_STRETCH, input_range="unknown"),
    "picodet": Family(BoxRule.DISTANCES, input={**_IMAGENET, **_STRETCH}),
    "nanodet": Family(BoxRule.DISTANCES, input={**_IMAGENET_BGR, "pad": 0.0}),
    "nanodet-plus": Family(
        BoxRule.DISTANCES,
        centre_gains=(0.0,),
        input={**_IMAGENET_BGR, **_STRETCH},
        defaults=Settings(iou=0.6, multi_label=True),
    ),
    "damo-yolo": Family(BoxRule.DISTANCES, centre_gains=(0.0,), input={"scale": 1.0, **_STRETCH}),
    "rtmdet": Family(BoxRule.DISTANCES, centre_gains=(0.0,), input={**_IMAGENET_BGR, "centred": False}),
    **dict.fromkeys(
        ("rt-detr", "d-fine", "deim"), Family(BoxRule.CENTRE_SIZE, input=_STRETCH, input_range="always")
    ),
    **dict.fromkeys(
        ("rf-detr", "detr"),
        Family(BoxRule.CENTRE_SIZE, input={**_IMAGENET, **_STRETCH}, input_range="always"),
    ),
    # Finished boxes, of no family that we know.
    "generic": Family(BoxRule.CENTRE_SIZE, input_range="unknown"),
}


def has_objectness(family: str) -> bool:
    """In a table of decoded boxes. YOLOv6 has a column for it, which is always 1."""
    return family == "yolov6" or FAMILIES[family].box_rule not in (BoxRule.DISTANCES, BoxRule.CENTRE_SIZE)


def _in_cells(*sides: float) -> list[list[float]]:
    return [[side * 32 for side in sides]]


_COCO_ANCHORS = [[10, 13, 16, 30, 33, 23], [30, 61, 62, 45, 59, 119], [116, 90, 156, 198, 373, 326]]
_V4_ANCHORS = [[12, 16, 19, 36, 40, 28], [36, 75, 76, 55, 72, 146], [142, 110, 192, 243, 459, 401]]

# Name: the family that it implies, and width, height, width, height... for each level.
ANCHOR_PRESETS: dict[str, tuple[str, Sequence[Sequence[float]]]] = {
    "yolov2": (
        "yolov2",
        _in_cells(0.57273, 0.677385, 1.87446, 2.06253, 3.33843, 5.47434, 7.88282, 3.52778, 9.77052, 9.16828),
    ),
    "yolov2-voc": (
        "yolov2",
        _in_cells(1.3221, 1.73145, 3.19275, 4.00944, 5.05587, 8.09892, 9.47112, 4.84053, 11.2364, 10.0071),
    ),
    "yolov2-tiny-voc": ("yolov2", _in_cells(1.08, 1.19, 3.42, 4.41, 6.63, 11.38, 9.42, 5.11, 16.62, 10.52)),
    "yolov3": ("yolov3", _COCO_ANCHORS),
    "yolov3-tiny": ("yolov3", [[10, 14, 23, 27, 37, 58], [81, 82, 135, 169, 344, 319]]),
    "yolov4": ("yolov4", _V4_ANCHORS),
    "yolov4-tiny": ("yolov4-tiny", [[23, 27, 37, 58, 81, 82], [81, 82, 135, 169, 344, 319]]),
    "yolov5": ("yolov5", _COCO_ANCHORS),
    "yolov7": ("yolov7", _V4_ANCHORS),
    "yolov7-tiny": ("yolov7", _COCO_ANCHORS),
}


def family_spec(name: str, size: Size, head: HeadSpec, evidence: tuple[str, ...]) -> ModelSpec:
    """A spec with the family's own input and defaults."""
    family = FAMILIES[name]
    return ModelSpec(
        name, InputSpec(*size, **family.input), head, defaults=family.defaults, evidence=evidence
    )
