"""[detection], [region] and [yolo]. Their inputs are the network's outputs; their options, a HeadSpec."""

import math
from collections.abc import Mapping, Sequence

from edge_yolo.core.head import BoxRule, HeadSpec, ScoreRule
from edge_yolo.core.spec import Size
from edge_yolo.models.darknet.layer import Layer
from edge_yolo.models.darknet.weights import Parameters
from edge_yolo.models.darknet.writer import Writer
from edge_yolo.models.layouts.families import Family
from edge_yolo.models.layouts.grids import Grid, anchored_head, v1_head
from edge_yolo.models.layouts.hints import Hints


class Head(Layer):
    classes: int
    family: str

    def require_width(self, found: int, needed: int, formula: str) -> None:
        if found != needed:
            source = self.sources[0].section
            key = "output" if source.kind == "connected" else "filters"
            raise source.error(
                f"gives {found} values, but the [{self.section.kind}] at line {self.section.line} needs "
                f"{formula} = {needed}. Make {key} and classes agree, as they did in training.",
                key,
            )


class Detection(Head):
    """YOLOv1: all class values, then all confidences, then all boxes."""

    family = "yolov1"
    rigid = "has a fixed grid"

    def configure(self, earlier: Sequence[Layer]) -> None:
        section = self.section
        self.classes, self.boxes = section.count("classes", 1), section.count("num", 1)
        self.side = section.count("side", 7)
        self.sqrt, self.softmax = section.flag("sqrt"), section.flag("softmax")
        formula = f"{self.side} x {self.side} cells x (5 x {self.boxes} boxes + {self.classes} classes)"
        self.require_width(math.prod(self.shape), self.side**2 * (5 * self.boxes + self.classes), formula)

    def write(self, graph: Writer, inputs: list[str], parameters: Parameters) -> str:
        flat = graph.node("Flatten", inputs[0])
        if not self.softmax:
            return flat
        split = self.side**2 * self.classes
        classes = graph.node(
            "Softmax", graph.reshape(graph.slice(flat, 1, 0, split), 0, -1, self.classes), axis=2
        )
        return graph.node("Concat", graph.node("Flatten", classes), graph.slice(flat, 1, split), axis=1)


class AnchoredHead(Head):
    anchors_px: tuple[tuple[float, float], ...]
    box_rule = BoxRule.ANCHOR_EXP
    score_rule = ScoreRule.SIGMOID
    centre_gain = 1.0

    def read_anchors(self) -> list[tuple[float, float]]:
        section = self.section
        self.classes, count = section.count("classes", 20), section.count("num", 1)
        sides = section.numbers("anchors")
        if len(sides) < 2 * count or min(sides) <= 0:
            raise section.error(
                f"has num={count}, so it needs {2 * count} anchor numbers above 0; it lists {len(sides)}.",
                "anchors",
            )
        return list(zip(sides[: 2 * count : 2], sides[1 : 2 * count : 2], strict=True))

    def use_anchors(self, anchors_px: Sequence[tuple[float, float]]) -> None:
        self.anchors_px = tuple(anchors_px)
        formula = f"{len(anchors_px)} anchors x (5 + {self.classes} classes)"
        self.require_width(self.shape.channels, len(anchors_px) * (5 + self.classes), formula)


class Region(AnchoredHead):
    """YOLOv2 and YOLO9000. Anchors are in cells."""

    family = "yolov2"

    def configure(self, earlier: Sequence[Layer]) -> None:
        image = earlier[0].shape
        across, down = image.width / self.shape.width, image.height / self.shape.height
        self.use_anchors([(width * across, height * down) for width, height in self.read_anchors()])
        if self.section.flag("softmax"):
            self.score_rule = ScoreRule.SOFTMAX
        if self.section.text("tree", ""):
            self.family, self.score_rule = "yolo9000", ScoreRule.TREE


class Yolo(AnchoredHead):
    """YOLOv3 and later. Anchors are in pixels, and `mask` picks this level's."""

    family = "yolov3"

    def configure(self, earlier: Sequence[Layer]) -> None:
        section, anchors = self.section, self.read_anchors()
        mask = section.whole_numbers("mask") if "mask" in section.options else range(len(anchors))
        if not all(0 <= number < len(anchors) for number in mask):
            raise section.error(
                f"has num={len(anchors)}, so its mask must be from 0 to {len(anchors) - 1}.", "mask"
            )
        self.use_anchors([anchors[number] for number in mask])
        self.centre_gain = section.number("scale_x_y", 1)
        if section.flag("new_coords"):
            self.box_rule, self.takes_logits = BoxRule.ANCHOR_SQUARE, True
            if self.sources[0].activation != "logistic":
                raise section.error(
                    "has new_coords=1, which needs activation=logistic in the convolution before it. "
                    "Set that if your Darknet applied the logistic in the head.",
                    "new_coords",
                )
        if self.takes_logits or self.centre_gain != 1:
            self.family = "yolov4"


def require_one_kind(heads: Sequence[Head]) -> None:
    """One decoder reads every level, and only [yolo] comes in several."""
    first, *others = heads
    for head in others:
        alike = (head.classes, head.takes_logits) == (first.classes, first.takes_logits)
        if not (alike and isinstance(first, Yolo) and isinstance(head, Yolo)):
            raise head.section.error(
                f"does not go with the head at line {first.section.line}. Several heads must all be [yolo], "
                "with the same classes and new_coords."
            )


def finest_first(heads: Sequence[Head]) -> list[AnchoredHead]:
    return sorted((head for head in heads if isinstance(head, AnchoredHead)), key=lambda head: head.stride)


def head_spec(heads: Sequence[Head], tensors: Mapping[Layer, str], size: Size) -> HeadSpec:
    first = heads[0]
    if isinstance(first, Detection):
        layout = Hints(classes=first.classes, boxes_per_cell=first.boxes, layout="blocks", sqrt=first.sqrt)
        return v1_head(tensors[first], (1, *first.shape), size, layout, first.section.place())
    levels = finest_first(heads)
    rules = Family(levels[0].box_rule, levels[0].score_rule, tuple(level.centre_gain for level in levels))
    grids = [Grid(tensors[level], *level.shape) for level in levels]
    return anchored_head(grids, size, tuple(level.anchors_px for level in levels), rules)
