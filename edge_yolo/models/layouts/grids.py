"""HeadSpecs for raw heads, from the shapes of their tensors."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import permutations, product
from typing import NamedTuple

from msgspec.structs import replace

from edge_yolo.core.errors import ModelError
from edge_yolo.core.head import BoxRule, Field, HeadSpec, Level, ScoreRule
from edge_yolo.core.spec import Size
from edge_yolo.models.layouts.families import Anchors, Family
from edge_yolo.models.layouts.hints import Hints

Shapes = Mapping[str, Sequence[int]]  # by tensor name, batch first

_PYRAMIDS = [(8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (16, 32), (8, 16), (4, 8, 16), (4, 8, 16, 32, 64)]


class Grid(NamedTuple):
    """A tensor with `channels` values for each cell."""

    tensor: str
    channels: int
    rows: int
    columns: int
    channels_last: bool = False
    anchor_planes: int = 1  # above 1, a channels-last tensor is anchors x rows x columns x values
    first: int = 0  # where its channels start, if it is only a part of the tensor

    def field(self, first_channel: int = 0, anchor_channels: int = 0) -> Field:
        cells, first_channel = self.rows * self.columns, self.first + first_channel
        if not self.channels_last:
            return Field.planar(self.tensor, cells, first_channel, anchor_channels)
        if self.anchor_planes > 1:
            return Field(self.tensor, first_channel, cells * anchor_channels, 1, anchor_channels)
        return Field(self.tensor, first_channel, anchor_channels, 1, self.channels)

    def stride_xy(self, size: Size) -> tuple[float, float]:
        if stride := stride_of(self.rows, self.columns, size):
            return float(stride), float(stride)
        return size[1] / self.columns, size[0] / self.rows


def stride_of(rows: int, columns: int, size: Size) -> int | None:
    """The power of two that turns the input into this grid, if there is one.

    The last halving may round up, as when 416 pixels become 7 cells of 64.
    """
    for stride in (1 << power for power in range(9)):
        spare = {rows * stride - size[0], columns * stride - size[1]}
        if spare <= ({0, stride // 2} if stride == 64 and min(rows, columns) > 1 else {0}):
            return stride
    return None


def pyramids(size: Size) -> dict[int, tuple[int, ...]]:
    """The usual sets of strides, by how many cells they have in all."""
    return {sum((size[0] // s) * (size[1] // s) for s in strides): strides for strides in _PYRAMIDS[::-1]}


def as_grid(tensor: str, shape: Sequence[int], size: Size) -> Grid | None:
    """Read a shape as N C H W, N H W C, N A H W K or N H W A K."""
    match tuple(shape[1:]):
        case (channels, rows, columns) if stride_of(rows, columns, size):
            return Grid(tensor, channels, rows, columns)
        case (rows, columns, channels) if stride_of(rows, columns, size):
            return Grid(tensor, channels, rows, columns, True)
        case (anchors, rows, columns, values) if stride_of(rows, columns, size):
            return Grid(tensor, anchors * values, rows, columns, True, anchors)
        case (rows, columns, anchors, values) if stride_of(rows, columns, size):
            return Grid(tensor, anchors * values, rows, columns, True)
    return None


def anchored_head(
    grids: Sequence[Grid], size: Size, anchors: Anchors, family: Family, classes: range | None = None
) -> HeadSpec:
    """One tensor a level. Each anchor has a box, an objectness, and classes: those channels, or the rest."""
    values = grids[0].channels // len(anchors[0])
    classes = classes or range(5, values)
    gains = family.centre_gains + family.centre_gains[-1:] * len(grids)
    levels = tuple(
        Level(
            grid.rows,
            grid.columns,
            grid.stride_xy(size),
            level_anchors,
            box=grid.field(0, values),
            objectness=grid.field(4, values),
            classes=grid.field(classes.start, values),
            centre_gain=gain,
        )
        for grid, level_anchors, gain in zip(grids, anchors, gains, strict=False)
    )
    return HeadSpec(levels, len(classes), family.box_rule, family.score_rule)


def branched_heads(levels: Sequence[Sequence[Grid]], size: Size) -> Iterator[HeadSpec]:
    """Every head that these branches could form. Those of equal width are tried in each role."""
    if len(levels[0]) not in (2, 3):
        return
    for widths in dict.fromkeys(permutations(grid.channels for grid in levels[0])):
        box, _, *rest = widths
        if (box, rest) == (4, [1]) or (box % 4 == 0 and not rest):
            options = [
                [roles for roles in permutations(level) if tuple(grid.channels for grid in roles) == widths]
                for level in levels
            ]
            for branches in product(*options):
                yield _branched_head(branches, size)


def _branched_head(branches: Sequence[Sequence[Grid]], size: Size) -> HeadSpec:
    """No anchors; each level has a tensor of boxes, one of classes and, in YOLOX, one of objectness."""
    levels = tuple(
        Level(
            box.rows,
            box.columns,
            box.stride_xy(size),
            (box.stride_xy(size),),
            box.field(),
            classes.field(),
            objectness[0].field() if objectness else None,
        )
        for box, classes, *objectness in branches
    )
    box, classes, *objectness = branches[0]
    rule = BoxRule.CELL_EXP if objectness else BoxRule.DISTANCES
    return HeadSpec(levels, classes.channels, rule, ScoreRule.SIGMOID, bins=box.channels // 4)


def measured_from(head: HeadSpec, centre_gain: float) -> HeadSpec:
    """The head with its distances taken from each cell's centre (1) or its corner (0)."""
    return replace(head, levels=tuple(replace(level, centre_gain=centre_gain) for level in head.levels))


def v1_head(tensor: str, shape: Sequence[int], size: Size, hints: Hints, origin: object) -> HeadSpec:
    """YOLOv1's one output, which says nothing of its own arrangement."""
    classes, per_cell, total = hints.class_count, hints.boxes_per_cell, math.prod(shape[1:])
    if not classes or not per_cell or hints.layout not in ("blocks", "interleaved"):
        raise ModelError(
            f"{origin}: a YOLOv1 spec needs 'classes:', 'boxes_per_cell:' and 'layout:', which is blocks "
            "(Darknet's: all classes, all confidences, all boxes) or interleaved (S x S x (5 B + C))."
        )
    values = 5 * per_cell + classes
    side = round((total / values) ** 0.5)
    cells = side * side
    if cells * values != total:
        raise ModelError(
            f"{origin}: its output has {total} values, which is not S x S x (5 x {per_cell} + {classes}). "
            "Correct 'classes:' or 'boxes_per_cell:' in the spec."
        )
    if hints.layout == "blocks":
        scores = Field(tensor, 0, 0, 1, classes)
        objectness = Field(tensor, cells * classes, 1, 1, per_cell)
        box = Field(tensor, cells * (classes + per_cell), 4, 1, 4 * per_cell)
    else:
        grid = Grid(tensor, values, side, side, channels_last=tuple(shape[1:]) != (values, side, side))
        box, objectness, scores = grid.field(0, 5), grid.field(4, 5), grid.field(5 * per_cell)
    whole_image = ((float(size[1]), float(size[0])),) * per_cell
    level = Level(side, side, (size[1] / side, size[0] / side), whole_image, box, scores, objectness)
    rule = BoxRule.CELL_LINEAR if hints.sqrt is False else BoxRule.CELL_SQUARE
    return HeadSpec((level,), classes, rule, ScoreRule.PRODUCT)
