"""A detection head as data. One HeadSpec drives both the NumPy and the CUDA decoder."""

from collections.abc import Iterable, Mapping
from enum import Enum
from functools import cached_property
from typing import Literal

import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray


class WordTree(msgspec.Struct, frozen=True, dict=True, forbid_unknown_fields=True):
    """Parents come before their children, and siblings are adjacent. Roots have the parent -1.

    With `mapped`, label j is the node `mapped[j]`; without it, every node is a label.
    """

    parents: tuple[int, ...]
    mapped: tuple[int, ...] | None = None

    @cached_property
    def group_starts(self) -> NDArray[np.int32]:
        """The first node of each run of siblings, then the node count. Group 0 holds the roots."""
        changes = np.flatnonzero(np.diff(self.parents)) + 1
        return np.array([0, *changes, len(self.parents)], np.int32)

    @cached_property
    def group_of(self) -> NDArray[np.int32]:
        """For each node, the group that it belongs to."""
        sizes = np.diff(self.group_starts)
        return np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)

    @cached_property
    def child_group(self) -> NDArray[np.int32]:
        """For each node, the group of its children, or -1 for a leaf."""
        groups = np.full(len(self.parents), -1, np.int32)
        for group, start in enumerate(self.group_starts[1:-1], start=1):
            groups[self.parents[start]] = group
        return groups

    def with_descendants(self, nodes: Iterable[int]) -> set[int]:
        chosen = set(nodes)
        for node, parent in enumerate(self.parents):
            if parent in chosen:
                chosen.add(node)
        return chosen


Task = Literal["detect", "pose", "segment", "obb", "classify"]


class BoxRule(Enum):
    """How four values t become a box in network pixels. s() is the sigmoid, k is `centre_gain`."""

    ANCHOR_EXP = "anchor_exp"  # centre (cell + k s(t) - (k-1)/2) stride; size anchor e^t
    ANCHOR_SQUARE = "anchor_square"  # the same centre; size anchor (2 s(t))^2
    CELL_EXP = "cell_exp"  # centre (cell + t) stride; size anchor e^t
    CELL_SQUARE = "cell_square"  # the same centre; size anchor t^2
    CELL_LINEAR = "cell_linear"  # the same centre; size anchor t
    DISTANCES = "distances"  # left, top, right, bottom from the point cell + k/2, in strides; see `bins`
    CENTRE_SIZE = "centre_size"  # already decoded: cx, cy, w, h, in anchors, which are a pixel or the input
    CORNERS = "corners"  # the same: x1, y1, x2, y2

    @property
    def is_decoded(self) -> bool:
        return self in (BoxRule.CENTRE_SIZE, BoxRule.CORNERS)

    @property
    def is_anchored(self) -> bool:
        return self in (BoxRule.ANCHOR_EXP, BoxRule.ANCHOR_SQUARE)


class ScoreRule(Enum):
    """How class values c and objectness o become scores. A head with no objectness leaves that factor out."""

    SIGMOID = "sigmoid"  # s(o) s(c)
    SOFTMAX = "softmax"  # s(o) softmax(c)
    TREE = "tree"  # softmax among siblings in a WordTree; see ops/scores.py
    PRODUCT = "product"  # o c, as they are
    LABELLED = "labelled"  # `objectness` holds the finished score and `classes` one class id


class ExtraRule(Enum):
    """What a box's extra values t mean. A keypoint is x, y and perhaps a confidence, which is s(t)."""

    POINTS_DOUBLED = "points_doubled"  # (cell + 2 t) stride
    POINTS_CENTRED = "points_centred"  # (cell + t + 1/2) stride
    POINTS_SHIFTED = "points_shifted"  # (cell + 2 t - 1/2) stride
    POINTS_ANCHORED = "points_anchored"  # cell stride + t anchor
    POINTS_DECODED = "points_decoded"  # pixels and confidences, as they are
    ANGLE_SIGMOID = "angle_sigmoid"  # the box is turned by (s(t) - 1/4) pi, and its DISTANCES with it
    ANGLE_RADIANS = "angle_radians"  # the same, by t
    MASK_WEIGHTS = "mask_weights"  # the mask is where this mix of the prototypes is above 0, inside the box

    @property
    def task(self) -> Task:
        return "pose" if self.value.startswith("points") else "obb" if "angle" in self.value else "segment"


class Prototypes(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """An NCHW tensor that covers the input, with a channel for each of a box's mask weights."""

    tensor: str
    rows: int
    columns: int
    stride: int


class Extra(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The channels that each box has beyond its place and scores. Each level's `extra` says where."""

    rule: ExtraRule
    channels: int
    point_values: int = 0  # for keypoints, 2 or 3
    prototypes: Prototypes | None = None

    @property
    def point_count(self) -> int:
        return self.channels // self.point_values if self.point_values else 0


class Field(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Where a run of channels lies in one frame's share of an output tensor, in elements.

    A value's position is offset + anchor * anchor_step + channel * channel_step + cell * cell_step,
    with cell = row * columns + column.
    """

    tensor: str
    offset: int
    anchor_step: int
    channel_step: int
    cell_step: int

    @classmethod
    def planar(cls, tensor: str, cells: int, first_channel: int = 0, anchor_channels: int = 0) -> "Field":
        """Channels of an NCHW tensor, in which each anchor has `anchor_channels` of its own."""
        return cls(tensor, first_channel * cells, anchor_channels * cells, cells, 1)

    def with_cells(self, cells: int) -> "Field":
        """The same channels of an NCHW tensor with another number of cells."""
        old = self.channel_step
        return Field.planar(self.tensor, cells, self.offset // old, self.anchor_step // old)


class Level(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """One grid. Already decoded boxes form a single row, with stride 1.

    `anchors_px` has one (width, height) for each box of a cell. Rules that use no anchor still list one.
    """

    rows: int
    columns: int
    stride_xy: tuple[float, float]
    anchors_px: tuple[tuple[float, float], ...]
    box: Field
    classes: Field
    objectness: Field | None = None
    centre_gain: float = 1.0  # Darknet's scale_x_y, which YOLOv4 varies by level; 2 in YOLOv5; 0 in RTMDet
    extra: Field | None = None

    @property
    def cells(self) -> int:
        return self.rows * self.columns

    @property
    def box_count(self) -> int:
        return self.cells * len(self.anchors_px)

    @property
    def fields(self) -> dict[str, Field]:
        """Those that this level has, by attribute name."""
        roles = ("box", "objectness", "classes", "extra")
        return {role: field for role in roles if (field := getattr(self, role))}

    def resized(self, height: int, width: int) -> "Level":
        rows, columns = round(height / self.stride_xy[1]), round(width / self.stride_xy[0])
        if (rows, columns) == (self.rows, self.columns) or self.stride_xy == (1, 1):
            return self
        fields = {role: field.with_cells(rows * columns) for role, field in self.fields.items()}
        return replace(self, rows=rows, columns=columns, **fields)


class HeadSpec(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Boxes are numbered level by level, then anchor by anchor, then cell by cell."""

    levels: tuple[Level, ...]
    class_channels: int
    box_rule: BoxRule
    score_rule: ScoreRule
    nms: bool = True  # False: the best max_det candidates are the result
    bins: int = 1  # above 1, each distance is the mean of a softmax over this many adjacent channels
    tree: WordTree | None = None
    extra: Extra | None = None
    queries: bool = False  # a DETR's boxes, which the network itself picks from its grids
    classifier: bool = False  # its one box has no size, and stands for the whole picture

    @property
    def task(self) -> Task:
        return self.extra.rule.task if self.extra else "classify" if self.classifier else "detect"

    @property
    def rows_move(self) -> bool:
        """Whether the least rounding can reorder the outputs' rows, as it does queries and finished boxes."""
        return self.queries or self.score_rule is ScoreRule.LABELLED

    @property
    def prototypes(self) -> Prototypes | None:
        return self.extra.prototypes if self.extra else None

    @property
    def channels(self) -> dict[str, int]:
        """How many each of a level's `fields` has."""
        return {
            "box": 4 * self.bins,
            "objectness": 1,
            "classes": 1 if self.score_rule is ScoreRule.LABELLED else self.class_channels,
            "extra": self.extra.channels if self.extra else 0,
        }

    @property
    def box_count(self) -> int:
        return sum(level.box_count for level in self.levels)

    @property
    def label_count(self) -> int:
        return len(self.tree.mapped) if self.tree and self.tree.mapped else self.class_channels

    @property
    def tensors(self) -> tuple[str, ...]:
        """The outputs that the head reads, each once."""
        names = [field.tensor for level in self.levels for field in level.fields.values()]
        return tuple(dict.fromkeys([*names, self.prototypes.tensor] if self.prototypes else names))

    def resized(self, height: int, width: int) -> "HeadSpec":
        """The head at a size that the model runs at. Only models with planar fields have more than one."""
        head = replace(self, levels=tuple(level.resized(height, width) for level in self.levels))
        if maps := self.prototypes:
            return head._with_prototypes(
                replace(maps, rows=height // maps.stride, columns=width // maps.stride)
            )
        return head

    def renamed(self, names: Mapping[str, str]) -> "HeadSpec":
        """The same head, reading tensors that have new names."""

        def moved(level: Level) -> Level:
            fields = level.fields.items()
            return replace(level, **{role: replace(at, tensor=names[at.tensor]) for role, at in fields})

        head = replace(self, levels=tuple(map(moved, self.levels)))
        if maps := self.prototypes:
            return head._with_prototypes(replace(maps, tensor=names[maps.tensor]))
        return head

    def _with_prototypes(self, prototypes: Prototypes) -> "HeadSpec":
        return replace(self, extra=self.extra and replace(self.extra, prototypes=prototypes))

    def scored_by_objectness(self) -> "HeadSpec":
        """For one class: objectness is the whole score."""
        levels = (replace(level, classes=level.objectness, objectness=None) for level in self.levels)
        return replace(self, levels=tuple(levels))
