"""Networks that end in raw heads. No tail proves their rules, so those come from the spec, or from a shape
that only one family has."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby, product

from edge_yolo.core.errors import ModelError
from edge_yolo.core.head import BoxRule, Extra, ExtraRule, HeadSpec
from edge_yolo.core.spec import Size
from edge_yolo.models.layouts.families import ANCHOR_PRESETS, FAMILIES, Anchors
from edge_yolo.models.layouts.grids import Grid, anchored_head, branched_heads, measured_from
from edge_yolo.models.layouts.hints import Hints
from edge_yolo.models.layouts.tasks import with_extra

# For each head, whether the file gives each of its channels through a sigmoid.
Activated = Mapping[str, Sequence[bool]]
Points = tuple[int, int]  # how many, and the values of each

_USUAL_BINS = (1, 8, 16, 17)
_FEWEST_BINS = 5  # with less, the channels are those of several anchors


def raw_anchored_head(
    grids: Sequence[Grid],
    size: Size,
    hints: Hints,
    points: Points | None,
    activated: Activated,
    origin: object,
) -> tuple[str, HeadSpec]:
    """The family and head of a network that ends in one anchor-based grid for each level."""
    name = hints.family or ("yolov5" if points else None)
    if hints.anchors is None:
        raise ModelError(
            f"{origin}: its outputs are raw heads, which carry no anchors. Pass --spec with the model's "
            "YOLOv5 YAML (nc and anchors), or a file with the lines 'family:' and 'anchors:'. The standard "
            f"anchors go by name, as in 'anchors: yolov5': {', '.join(ANCHOR_PRESETS)}. A model with "
            "keypoints also needs their number, as in 'kpt_shape: [5, 2]'."
        )
    if name is None:
        raise ModelError(
            f"{origin}: raw heads do not say how anchors become boxes. Add 'family:' to the spec: "
            "yolov2, yolov3, yolov4, yolov4-tiny, yolov5 or yolov7."
        )
    family = FAMILIES[name]
    if not family.box_rule.is_anchored:
        raise ModelError(f"{origin}: its raw heads use anchors, and {name} does not. Correct 'family:'.")
    grids = sorted(grids, key=lambda grid: -grid.rows)
    counts = [len(level) for level in hints.anchors]
    values, extra = grids[0].channels // counts[0], points[0] * points[1] if points else 0
    fits = values > 5 + extra and [grid.channels for grid in grids] == [count * values for count in counts]
    if not fits or any(grid.anchor_planes not in (1, n) for grid, n in zip(grids, counts, strict=True)):
        raise ModelError(
            f"{origin}: its levels have {[grid.channels for grid in grids]} channels, which is not anchors x "
            f"({5 + extra} + classes) for the spec's {counts} anchors a level. Use this model's own spec."
        )
    if family.box_rule is BoxRule.ANCHOR_EXP and any(flags[2] for flags in activated.values()):
        raise ModelError(
            f"{origin}: it squashes its boxes' sizes, as yolov5 and yolov7 do and {name} does not. "
            "Correct 'family:'."
        )
    if hints.class_count in (None, values - 5 - extra):  # if not, that is the plainer thing to be told
        _require_pixels_finest_first(hints.anchors, grids[-1].stride_xy(size)[0], origin)
    if points is None:
        return name, anchored_head(grids, size, hints.anchors, family)
    # A face's landmarks, with two values each, lead the classes. YOLOv7's keypoints, with three, follow them.
    leads = points[1] == 2
    classes = range(5 + extra, values) if leads else range(5, values - extra)
    rule = ExtraRule.POINTS_ANCHORED if leads else ExtraRule.POINTS_SHIFTED
    fields = [grid.field(5 if leads else classes.stop, values) for grid in grids]
    head = anchored_head(grids, size, hints.anchors, family, classes)
    return name, with_extra(head, Extra(rule, extra, points[1]), fields)


def _require_pixels_finest_first(anchors: Anchors, coarsest_stride: float, origin: object) -> None:
    sides = [sum(map(sum, level)) / (2 * len(level)) for level in anchors]
    if sides[0] > 1.5 * sides[-1]:
        raise ModelError(f"{origin}: the spec's largest anchors come first. List the finest level's first.")
    if max(sides) < coarsest_stride / 4:
        raise ModelError(f"{origin}: the spec's anchors are far smaller than a cell. Give them in pixels.")


def split_by_activation(level: Sequence[Grid], activated: Activated) -> list[Grid]:
    """One convolution may give both scores and boxes. Only the scores then go through a sigmoid."""
    runs = [len(list(run)) for _, run in groupby(activated.get(level[0].tensor, ()))]
    if len(level) > 1 or len(runs) != 2:
        return list(level)
    return [level[0]._replace(channels=runs[0]), level[0]._replace(channels=runs[1], first=runs[0])]


def raw_branched_head(
    levels: Sequence[Sequence[Grid]],
    size: Size,
    hints: Hints,
    points: Points | None,
    activated: Activated,
    joined: bool,
    origin: object,
) -> tuple[str, HeadSpec] | None:
    """For anchor-free branches; None if these are no such thing. `joined`: they come in a single output."""
    heads = [head for head in _readings(levels, size, points) if _suits(head, activated)]
    if not heads:
        widths = [grid.channels for grid in levels[0] if len(levels[0]) == 3 and points is None]
        shapes = [(width // values, values) for width in widths for values in (2, 3) if width % values == 0]
        if any(_suits(head, activated) for shape in shapes for head in _readings(levels, size, shape)):
            raise ModelError(
                f"{origin}: its outputs are raw heads with a third branch. If that holds keypoints, give "
                "their number in a --spec file, as in 'kpt_shape: [17, 3]'. If not, export it with its tail."
            )
        return None
    # A count that fits no reading is reported later, beside the count that the file has.
    heads = [head for head in heads if head.class_channels == hints.class_count] or heads
    heads = [head for head in heads if head.bins in _USUAL_BINS] or heads
    counts = sorted({head.class_channels for head in heads})
    if len(heads) > 1:
        counted = " or ".join(f"'classes: {count}'" for count in counts)
        fix = f"Pass --spec with {counted}" if len(counts) == len(heads) else "Export it with its decode tail"
        raise ModelError(
            f"{origin}: its outputs are raw heads, and either branch could be the classes. {fix}."
        )
    (head,) = heads
    name = hints.family or _only_family(head, activated, joined)
    if name is None or FAMILIES[name].box_rule is not head.box_rule:
        choices = "yolox" if head.levels[0].objectness else "yolov6 or yolo26" if head.bins == 1 else None
        raise ModelError(
            f"{origin}: its outputs are raw anchor-free heads, which do not say how to decode them. Pass "
            f"--spec with 'family:' ({choices or 'yolov8, yolo-nas, pp-yoloe, damo-yolo or nanodet'}), or "
            "export it with its decode tail."
        )
    return name, measured_from(head, FAMILIES[name].centre_gains[0])


def _readings(levels: Sequence[Sequence[Grid]], size: Size, points: Points | None) -> Iterator[HeadSpec]:
    if points is None:
        yield from branched_heads(levels, size)
        return
    width = points[0] * points[1]
    for chosen in product(*([grid for grid in level if grid.channels == width] for level in levels)):
        others = [[grid for grid in level if grid not in chosen] for level in levels]
        for head in branched_heads(others, size):
            rule = ExtraRule.POINTS_DOUBLED if head.bins > 1 else ExtraRule.POINTS_CENTRED
            yield with_extra(head, Extra(rule, width, points[1]), [grid.field() for grid in chosen])


def _suits(head: HeadSpec, activated: Activated) -> bool:
    """Boxes never go through a sigmoid, and if anything does, the classes do."""
    any_is = any(map(any, activated.values()))
    return not 1 < head.bins < _FEWEST_BINS and all(
        activated[field.tensor][field.offset // level.cells] == expected
        for level in head.levels
        for field, expected in ((level.box, False), (level.classes, any_is))
    )


def _only_family(head: HeadSpec, activated: Activated, joined: bool) -> str | None:
    if objectness := head.levels[0].objectness:  # as logits, it could be a rotated box's angle
        return "yolox" if all(activated[objectness.tensor]) else None
    if head.bins == 8:
        return "nanodet" if len(head.levels) < 4 else "nanodet-plus" if joined else "picodet"
    return "yolov8" if head.bins == 16 else None
