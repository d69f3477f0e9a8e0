"""A head and its thresholds as the structs of plugins/head.cuh, for the kernels and the TensorRT plugin."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge_yolo.core.errors import ModelError
from edge_yolo.core.head import BoxRule, ExtraRule, Field, HeadSpec, Level, ScoreRule
from edge_yolo.core.planes import strided_extent
from edge_yolo.core.settings import Settings
from edge_yolo.ops.scores import logit_gate

PLUGIN_NAME = "EdgeYoloSelect"
PLUGIN_VERSION = "1"

MAX_GRIDS = 32
MAX_TENSORS = 16
TILE = 32
# 2 MB of keys for each frame. The NMS kernel recovers the best of any more than this, slowly.
KEY_CAPACITY = 1 << 18


def scalars(kind: str, names: str) -> list[tuple[str, str]]:
    return [(name, kind) for name in names.split()]


FIELD = np.dtype(scalars("i4", "tensor offset channel_step cell_step"))
GRID = np.dtype(
    [
        *((name, FIELD) for name in ("box", "classes", "objectness")),
        *scalars("i4", "first_box first_tile cells columns"),
        *scalars("2f4", "stride_xy anchor_px"),
        ("centre_gain", "f4"),
    ]
)
HEAD = np.dtype(
    [
        *scalars("i4", "grid_count box_count tile_count class_channels label_count label_bits"),
        *scalars("i4", "box_rule score_rule nms bins is_mapped key_capacity"),
        ("grids", GRID, (MAX_GRIDS,)),
    ]
)
EXTRA = np.dtype(
    [
        *scalars("i4", "rule channels point_values rotated_nms prototypes rows columns stride"),
        ("fields", FIELD, (MAX_GRIDS,)),
    ]
)
THRESHOLDS = np.dtype(
    [*scalars("f4", "conf logit_gate iou hier"), *scalars("i4", "max_det multi_label agnostic")]
)


def pack_head(head: HeadSpec) -> NDArray[Any]:
    """One HEAD record. Tensors are numbered as in `head.tensors`."""
    grids = list(_grids(head))
    label_bits = (head.label_count - 1).bit_length()
    if len(grids) > MAX_GRIDS or len(head.tensors) > MAX_TENSORS or head.box_count << label_bits > 1 << 32:
        raise ModelError(
            f"This head has {len(grids)} anchors over its levels, {len(head.tensors)} tensors and "
            f"{head.box_count} x {head.label_count} scores. The GPU kernels take at most {MAX_GRIDS}, "
            f"{MAX_TENSORS} and 2^32. Use --backend cpu."
        )
    packed = np.zeros((), HEAD)
    packed["grids"][: len(grids)] = grids
    for name, value in {
        "grid_count": len(grids),
        "box_count": head.box_count,
        "tile_count": sum(_tiles(level) * len(level.anchors_px) for level in head.levels),
        "class_channels": head.class_channels,
        "label_count": head.label_count,
        "label_bits": label_bits,
        "box_rule": list(BoxRule).index(head.box_rule),
        "score_rule": list(ScoreRule).index(head.score_rule),
        "nms": head.nms and head.task != "obb",
        "bins": head.bins,
        "is_mapped": bool(head.tree and head.tree.mapped),
        "key_capacity": min(head.box_count * head.label_count, KEY_CAPACITY),
    }.items():
        packed[name] = value
    return packed


def pack_extra(head: HeadSpec) -> NDArray[Any]:
    """One EXTRA record, for a head that `pack_head` accepts."""
    packed, extra, maps = np.zeros((), EXTRA), head.extra, head.prototypes
    if extra:
        fields = [
            _field(head, level.extra, at) for level in head.levels for at in range(len(level.anchors_px))
        ]
        grid = (head.tensors.index(maps.tensor), maps.rows, maps.columns, maps.stride) if maps else (0,) * 4
        rule, rotated_nms = list(ExtraRule).index(extra.rule), head.nms and head.task == "obb"
        fields += [(0,) * 4] * (MAX_GRIDS - len(fields))
        packed[()] = rule, extra.channels, extra.point_values, rotated_nms, *grid, fields
    return packed


def tree_table(head: HeadSpec) -> NDArray[np.int32]:
    """The arrays that Tree in plugins/scores.cuh reads. Never empty, as buffers cannot be."""
    tree = head.tree
    if tree is None:
        return np.zeros(1, np.int32)
    arrays = (tree.parents, tree.group_of, tree.child_group, tree.mapped or (), tree.group_starts)
    return np.concatenate([np.asarray(array, np.int32) for array in arrays])


def wanted_flags(head: HeadSpec, settings: Settings) -> NDArray[np.int32]:
    """1 for each label that the class filter lets through."""
    if settings.classes is None:
        return np.ones(head.label_count, np.int32)
    return np.isin(np.arange(head.label_count), settings.classes).astype(np.int32)


def pack_thresholds(settings: Settings) -> NDArray[Any]:
    """One THRESHOLDS record."""
    limits = settings.conf, logit_gate(settings.conf), settings.iou, settings.hier
    return np.array((*limits, settings.max_det, settings.multi_label, settings.agnostic), THRESHOLDS)


def reach(head: HeadSpec) -> dict[str, int]:
    """How many elements a frame's share of each tensor must have. Kernels check no bounds themselves."""
    needed = dict.fromkeys(head.tensors, 0)
    if maps := head.prototypes:
        needed[maps.tensor] = head.channels["extra"] * maps.rows * maps.columns
    for level in head.levels:
        for role, field in level.fields.items():
            sides = len(level.anchors_px), head.channels[role], level.cells
            steps = field.anchor_step, field.channel_step, field.cell_step
            extent = strided_extent(field.offset, sides, steps)
            if extent.start < 0:
                raise ModelError(f"The model's spec reads before the start of {field.tensor!r}. Correct it.")
            needed[field.tensor] = max(needed[field.tensor], extent.stop)
    return needed


def _tiles(level: Level) -> int:
    return -(-level.cells // TILE)


def _field(head: HeadSpec, field: Field | None, anchor: int) -> tuple[int, int, int, int]:
    if field is None:
        return -1, 0, 0, 0
    offset = field.offset + anchor * field.anchor_step
    return head.tensors.index(field.tensor), offset, field.channel_step, field.cell_step


def _grids(head: HeadSpec) -> Iterator[tuple[Any, ...]]:
    first_box = first_tile = 0
    for level in head.levels:
        for anchor, anchor_px in enumerate(level.anchors_px):
            fields = [_field(head, field, anchor) for field in (level.box, level.classes, level.objectness)]
            scales = level.stride_xy, anchor_px, level.centre_gain
            yield *fields, first_box, first_tile, level.cells, level.columns, *scales
            first_box += level.cells
            first_tile += _tiles(level)
