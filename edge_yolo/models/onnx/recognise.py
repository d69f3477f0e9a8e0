"""Which HeadSpec an export's tail computes. Shapes suggest the candidates, and running the tail decides."""

import re
from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np
from msgspec.structs import replace

from edge_yolo.core.head import BoxRule, ExtraRule, HeadSpec, Prototypes, ScoreRule
from edge_yolo.core.spec import Size
from edge_yolo.models.layouts.families import FAMILIES, Anchors, Family
from edge_yolo.models.layouts.grids import Grid, anchored_head, branched_heads, measured_from
from edge_yolo.models.layouts.hints import Hints
from edge_yolo.models.layouts.metadata import Metadata
from edge_yolo.models.layouts.tasks import possible_extras, with_extra
from edge_yolo.models.onnx.network import Network, attributes
from edge_yolo.models.onnx.tail import Tail
from edge_yolo.ops.fields import Floats

_MAX_ANCHORS = 16
_SIGMOID_OF_ONE = 1 / (1 + np.exp(-1))


def recognise(
    tail: Tail, levels: Sequence[Sequence[Grid]], size: Size, masks: Grid | None
) -> HeadSpec | None:
    """The head that provably gives all that the tail does, finest level first. `masks` are its prototypes."""
    maps = masks and Prototypes(masks.tensor, masks.rows, masks.columns, size[0] // masks.rows)
    for ordered in (levels, levels[::-1]):
        if all(len(level) == 1 for level in ordered):
            candidates = _anchored(tail, [level[0] for level in ordered], size, maps)
        else:
            candidates = _branched(ordered, size, maps)
        if masks:
            candidates = (head for head in candidates if head.channels["extra"] == masks.channels)
        if head := next(filter(tail.agrees_with, candidates), None):
            return replace(head, levels=tuple(sorted(head.levels, key=lambda level: level.stride_xy)))
    return None


def _branched(levels: Sequence[Sequence[Grid]], size: Size, maps: Prototypes | None) -> Iterator[HeadSpec]:
    """Plain heads first; then each branch in turn is taken for the extra one."""
    yield from branched_heads(levels, size)
    for head in branched_heads(levels, size):
        if head.box_rule is BoxRule.DISTANCES:
            yield (from_corners := measured_from(head, 0.0))
            if head.class_channels > 1:  # DAMO-YOLO's last class channel is never read
                yield replace(from_corners, class_channels=head.class_channels - 1)
    for width in dict.fromkeys(grid.channels for grid in levels[0]):
        for chosen in product(*([grid for grid in level if grid.channels == width] for level in levels)):
            others = [[grid for grid in level if grid not in chosen] for level in levels]
            for head, extra in product(branched_heads(others, size), possible_extras(width, maps)):
                yield with_extra(head, extra, [grid.field() for grid in chosen])


def _anchored(tail: Tail, grids: Sequence[Grid], size: Size, maps: Prototypes | None) -> Iterator[HeadSpec]:
    """Anchors are measured, not looked up: under every rule, a head of zeros decodes to its anchors."""
    channels, cells = grids[0].channels, [grid.rows * grid.columns for grid in grids]
    if any(grid.channels != channels for grid in grids):
        return
    for count in range(1, _MAX_ANCHORS + 1):
        total = count * sum(cells)
        if channels % count or channels // count < 6 or not tail.has_table(total):
            continue
        first_cells = np.cumsum([0, *np.repeat(cells, count)])[:-1].reshape(len(grids), count)
        for at_zero, at_one in zip(*(tail.boxes_when_all_are(logit, total) for logit in (0, 1)), strict=True):
            sizes = (at_zero[:, 2:] - at_zero[:, :2])[first_cells].astype(float).round(3)
            anchors = tuple(tuple((width, height) for width, height in level) for level in sizes.tolist())
            shifts = (_centre_x(at_one) - _centre_x(at_zero))[first_cells[:, 0]]
            gains = tuple(
                round(float(shift / grid.stride_xy(size)[0] / (_SIGMOID_OF_ONE - 0.5)), 2)
                for shift, grid in zip(shifts, grids, strict=True)
            )
            squared = anchored_head(grids, size, anchors, FAMILIES["yolov5"])
            yield squared
            if squared.class_channels == 1:
                yield squared.scored_by_objectness()
            for scores in (ScoreRule.SIGMOID, ScoreRule.SOFTMAX):
                yield anchored_head(grids, size, anchors, Family(BoxRule.ANCHOR_EXP, scores, gains))
            yield from _anchored_with_extras(grids, size, anchors, maps)


def _anchored_with_extras(
    grids: Sequence[Grid], size: Size, anchors: Anchors, maps: Prototypes | None
) -> Iterator[HeadSpec]:
    """Any of an anchor's channels may be extra. They follow its classes or, in face models, lead them."""
    values = grids[0].channels // len(anchors[0])
    for width in range(2, values - 5):
        for first, classes in ((values - width, range(5, values - width)), (5, range(5 + width, values))):
            head = anchored_head(grids, size, anchors, FAMILIES["yolov5"], classes)
            for extra in possible_extras(width, maps):
                yield with_extra(head, extra, [grid.field(first, values) for grid in grids])


def _centre_x(boxes_xyxy: Floats) -> Floats:
    return (boxes_xyxy[:, 0] + boxes_xyxy[:, 2]) / np.float32(2)


def claimed_family(head: HeadSpec, metadata: Metadata, hints: Hints) -> str | None:
    """The spec's or the metadata's word is taken only for a family that has this very head."""
    described = re.search(r"yolov?\d+", str(metadata.get("description", "")).lower())
    for claim in (hints.family, described and described[0]):
        if claim and claim in FAMILIES and FAMILIES[claim].box_rule is head.box_rule:
            return claim
    return None


def family_of(head: HeadSpec, trunk: Network, metadata: Metadata, hints: Hints) -> str:
    """Unless one is claimed, a guess from the layers. It decides only what is assumed of the input."""
    if claim := claimed_family(head, metadata, hints):
        return claim
    if head.box_rule is BoxRule.CELL_EXP:
        return "yolox"
    if head.box_rule is BoxRule.ANCHOR_EXP:
        if head.score_rule is ScoreRule.SOFTMAX:
            return "yolov2"
        return "yolov3" if head.levels[0].centre_gain == 1 else "yolov4"
    if head.extra and head.extra.rule is ExtraRule.POINTS_ANCHORED:
        return "yolov5"  # its face models pool as YOLOv7 does
    pools = [attributes(node) for node in trunk.of_type("MaxPool")]
    if head.box_rule is BoxRule.ANCHOR_SQUARE:
        return "yolov7" if any(pool.get("strides") == [2, 2] for pool in pools) else "yolov5"
    from_corners = head.levels[0].centre_gain == 0
    if head.bins == 8 and len(head.levels) > 3:
        return "nanodet-plus" if from_corners else "picodet"
    if from_corners and head.bins in (1, 8, 17):
        return "rtmdet" if head.bins == 1 else "damo-yolo"
    if head.bins == 17:
        if trunk.of_type("GlobalAveragePool", "ReduceMean"):
            return "pp-yoloe"
        return "yolo-nas" if any(pool.get("kernel_shape") == [13, 13] for pool in pools) else "yolov6"
    attends = trunk.of_type("Softmax")
    if head.bins == 1:
        return "yolo26" if attends or not head.nms else "yolov6"
    if not head.nms:
        return "yolov10"
    if not attends:
        return "yolov8"
    return "yolo11" if pools else "yolo12"
