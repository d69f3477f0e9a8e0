"""Outputs that hold decoded boxes, read by their values: which columns are boxes, scores and classes, and
whether the boxes are corners or centres, in pixels or in fractions. This module does not import onnx."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edge_yolo.core.errors import ModelError
from edge_yolo.core.head import BoxRule, Field, HeadSpec, Level, ScoreRule
from edge_yolo.core.spec import Size
from edge_yolo.models.layouts.families import has_objectness
from edge_yolo.models.layouts.grids import pyramids
from edge_yolo.ops.fields import Floats, Outputs

# What a row stands for: a cell of a grid, a DETR's query, or a box that NMS or a top-k has kept.
Rows = Literal["cells", "queries", "kept"]

_FEWEST_ROWS = 8


class _Columns(NamedTuple):
    """Adjacent columns of one output."""

    field: Field
    values: Floats  # probes x rows x columns

    @property
    def width(self) -> int:
        return int(self.values.shape[2])

    @property
    def are_fractions(self) -> bool:
        return bool(0 <= self.values.min() <= self.values.max() <= 1)

    @property
    def are_whole(self) -> bool:
        return bool((self.values % 1 == 0).all())

    def part(self, start: int, stop: int | None = None) -> "_Columns":
        at = self.field
        field = Field(at.tensor, at.offset + start * at.channel_step, 0, at.channel_step, at.cell_step)
        return _Columns(field, self.values[..., start:stop])


class _Boxes(NamedTuple):
    table: _Columns
    start: int
    rule: BoxRule
    unit: tuple[float, float]


class _Scores(NamedTuple):
    rule: ScoreRule
    classes: _Columns
    objectness: _Columns | None = None


class Known(NamedTuple):
    """What is known beside the values."""

    size: Size
    rows: Rows
    family: str | None = None
    classes: int | None = None  # from the user, or from names in the file, which may be stale


def finished_head(probes: Sequence[Outputs], known: Known, origin: object) -> HeadSpec | None:
    """`probes` are one frame's outputs for each of `probe_pictures`. None unless all are explained."""
    for count, tables in _tables(probes, known.size):
        if not (found := [boxes for table in tables if (boxes := _boxes_in(table, known))]):
            continue
        table, start, rule, unit = found[0]
        beside = [part for part in (table.part(0, start), table.part(start + 4)) if part.width]
        # NMS is often handed a second copy of the boxes, as corners or with y first.
        apart = [t for t in tables if t is not table and not (t.width == 4 and _could_be_boxes(t, known))]
        if scores := _read_scores(beside, apart, count, known, origin):
            objectness = scores.objectness.field if scores.objectness else None
            fields = table.part(start).field, scores.classes.field, objectness
            level = Level(1, count, (1.0, 1.0), (unit,), *fields)
            classes = scores.classes.width
            if scores.rule is ScoreRule.LABELLED:
                classes = stated_classes(known.classes, origin)
            nms, queries = known.rows == "cells", known.rows == "queries"
            return HeadSpec((level,), classes, rule, scores.rule, nms, queries=queries)
    return None


def holds_boxes(probes: Sequence[Outputs], known: Known) -> bool:
    tables = (table for _, tables in _tables(probes, known.size, every=False) for table in tables)
    return any(_boxes_in(table, known) for table in tables)


def stated_classes(classes: int | None, origin: object) -> int:
    if classes is None:
        raise ModelError(
            f"{origin}: nothing says how many classes it has. Pass --names, or 'classes:' in --spec."
        )
    return classes


def covers_the_input(centres: NDArray[Any], size: Size) -> bool:
    """Whether N x 2 points are spread as evenly as a grid's cells. Undecoded values bunch up."""
    quartiles = np.quantile(centres / size[::-1], (0.25, 0.75), axis=0)
    return bool((np.abs(quartiles.T - (0.25, 0.75)) < 0.17).all())


def reading_of(head: HeadSpec) -> str:
    level = head.levels[0]
    boxes = "corners" if head.box_rule is BoxRule.CORNERS else "centre and size"
    unit = "pixels" if level.anchors_px[0] == (1, 1) else "fractions"
    scores = {
        ScoreRule.LABELLED: "a score and a class",
        ScoreRule.SIGMOID: "class logits",
        ScoreRule.PRODUCT: f"{'objectness and ' * bool(level.objectness)}class scores",
    }[head.score_rule]
    return f"{level.columns:,} {'queries' if head.queries else 'boxes'} as {boxes} in {unit}, with {scores}"


def _tables(
    probes: Sequence[Outputs], size: Size, every: bool = True
) -> Iterator[tuple[int, list[_Columns]]]:
    """Each number of rows that `every` output can have, likeliest first, and the distinct tables."""
    shapes = {name: [side for side in values.shape if side != 1] for name, values in probes[0].items()}
    if any(outputs[name].shape != probes[0][name].shape for outputs in probes for name in shapes):
        return
    counts = [shape[axis] for axis in (0, -1) for shape in shapes.values() if 0 < len(shape) < 3]
    usual = {boxes * cells for cells in pyramids(size) for boxes in (1, 3)}
    for count in sorted(dict.fromkeys(counts), key=lambda count: count not in usual):
        tables: list[_Columns] = []
        for name, shape in shapes.items():
            if count >= _FEWEST_ROWS and len(shape) < 3 and count in shape and 0 not in shape:
                values = np.stack([outputs[name] for outputs in probes]).astype(np.float32)
                if shape[0] == count:
                    values = values.reshape(len(probes), count, -1)
                    field = Field(name, 0, 0, 1, values.shape[2])
                else:
                    values = values.reshape(len(probes), -1, count).swapaxes(1, 2)
                    field = Field(name, 0, 0, count, 1)
                if not any(np.array_equal(values, table.values) for table in tables):
                    tables.append(_Columns(field, values))
        # What is left may be a count of boxes, or a table over again in another shape.
        sizes = {0, 1, *(table.values[0].size for table in tables)}
        if tables and not (every and any(values.size not in sizes for values in probes[0].values())):
            yield count, sorted(tables, key=lambda table: table.width != 4)


def _boxes_in(table: _Columns, known: Known) -> _Boxes | None:
    """They come first, last, or after a batch number."""
    starts = (0, table.width - 4, 1) if table.width < 8 else (0,)
    for start in dict.fromkeys(start for start in starts if 0 <= start <= table.width - 4):
        if reading := _read_boxes(table.values[..., start : start + 4], known):
            return _Boxes(table, start, *reading)
    return None


def _could_be_boxes(table: _Columns, known: Known) -> bool:
    return any(_read_boxes(table.values[..., order], known) for order in ([0, 1, 2, 3], [1, 0, 3, 2]))


def _read_boxes(values: Floats, known: Known) -> tuple[BoxRule, tuple[float, float]] | None:
    # On the blank picture, a grid's boxes differ in place alone.
    rows = values[0] if known.rows == "cells" else values[(values > 0).any(axis=2)]
    if len(rows) < _FEWEST_ROWS or not np.isfinite(rows).all() or not np.ptp(rows[:, :2], axis=0).all():
        return None
    first, second = rows[:, :2], rows[:, 2:]
    in_order = (second >= first).all(axis=1).mean()
    if known.rows == "cells":  # a far corner moves with the near one, and a size does not
        spread, together = np.cov(first[:, 0], second[:, 0])[0]
        are_corners, are_sizes = together > 0.6 * spread, abs(together) < 0.4 * spread
    else:
        are_corners, are_sizes = in_order > 0.9, in_order < 0.6
    if not (are_corners or (are_sizes and (second >= 0).all(axis=1).mean() > 0.5)):
        return None
    height, width = known.size
    unit = (float(width), float(height)) if np.quantile(np.abs(rows), 0.9) < 4 else (1.0, 1.0)
    centres = ((first + second) / 2 if are_corners else first) * np.array(unit, np.float32)
    if known.rows == "cells":
        half_a_cell = 0.5 * min(known.size) / len(rows) ** 0.5
        x_steps, y_steps = (np.abs(np.diff(centres, axis=0)) > half_a_cell).sum(axis=0)
        likely = covers_the_input(centres, known.size) and x_steps >= y_steps  # cells run along rows
    else:
        places = centres / (width, height)
        # Four columns of scores are fractions too, but nearly all of them are small.
        likely = (np.abs(places - 0.5) < 0.6).mean() > 0.9 and np.quantile(places, 0.75, axis=0).max() > 0.3
    return (BoxRule.CORNERS if are_corners else BoxRule.CENTRE_SIZE, unit) if likely else None


def _read_scores(
    beside: list[_Columns], apart: list[_Columns], count: int, known: Known, origin: object
) -> _Scores | None:
    """From the columns `beside` the boxes, and the tables `apart` from them."""
    rest = sorted([*beside, *apart], key=lambda columns: columns.width)
    if labelled := _labelled([*beside, *apart], known):
        return labelled
    if not all(columns.are_fractions for columns in rest):
        logits = rest[0].values
        # A first DETR's last class is "nothing", which wins its softmax nearly everywhere.
        are_logits = np.median(logits) < 0 and (logits[..., -1] > 0).mean() < 0.5
        return _Scores(ScoreRule.SIGMOID, rest[0]) if are_logits and len(rest) == 1 and not beside else None
    match rest:
        case [lone, classes] if lone.width == 1:
            is_best = np.array_equal(lone.values, classes.values.max(axis=2, keepdims=True))
            return _Scores(ScoreRule.PRODUCT, classes, None if is_best else lone)
        case [joint] if beside and joint.width > 1 and _has_objectness(joint, count, known, origin):
            return _Scores(ScoreRule.PRODUCT, joint.part(1), joint.part(0, 1))
        case [classes]:
            return _Scores(ScoreRule.PRODUCT, classes)
    return None


def _labelled(rest: list[_Columns], known: Known) -> _Scores | None:
    """One score, one class id and perhaps, ahead of that, a batch number."""
    is_planar = any(columns.field.cell_step == 1 < columns.width for columns in rest)
    if is_planar or sum(columns.width for columns in rest) not in (2, 3):
        return None
    singles = [columns.part(at, at + 1) for columns in rest for at in range(columns.width)]
    whole = [column for column in singles if column.are_whole]
    scores = [column for column in singles if not column.are_whole]
    if len(scores) != 1 or scores[0].values.max() > 1 or any(batch.values.max() > 0 for batch in whole[:-1]):
        return None
    if known.rows == "cells" and (whole[-1].values == 1).all():  # the constant objectness of YOLOv6
        return None
    return _Scores(ScoreRule.LABELLED, whole[-1], scores[0])


def _has_objectness(joint: _Columns, count: int, known: Known, origin: object) -> bool:
    cells = pyramids(known.size)
    if known.rows != "cells":
        return False
    if (joint.values[..., 0] == 1).all():
        return True
    if known.classes in (joint.width, joint.width - 1):
        return known.classes != joint.width
    if known.family:
        return has_objectness(known.family)
    if count not in cells and count % 3 == 0 and count // 3 in cells:
        return True
    if joint.field.cell_step == 1:  # only YOLOv8 and its heirs put the boxes along the last axis
        return False
    raise ModelError(
        f"{origin}: each box has {joint.width} scores, and the first may be an objectness. Pass --names, or "
        f"--spec with 'classes: {joint.width - 1}' if it is, or 'classes: {joint.width}' if it is not."
    )
