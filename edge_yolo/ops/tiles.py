"""Where a frame's overlapping tiles lie, and one frame's detections from theirs, with each object once.

Each view has had its own NMS, so only detections from different views can be one object. They are compared
where both views can see, so a piece that a seam cuts off matches its whole object and not a neighbour.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge_yolo.core.detections import Detections, enclosing_boxes, rotated_corners
from edge_yolo.core.masks import Bounds, Masks
from edge_yolo.core.settings import Settings
from edge_yolo.core.spec import Size
from edge_yolo.ops.fields import Floats, Indices
from edge_yolo.ops.nms import paired_iou
from edge_yolo.ops.rotated import gaussians, probabilistic_iou

OVERLAP = 0.2  # the least that neighbours share, of a tile's side
_SAME_IOU = 0.5
_PART = 0.8  # a cut piece with this share of its box inside a larger object's is a part of that object
_SEAM = 0.01  # a box this near a tile's inner edge, as a share of its side, may go on beyond it


def views_of(size: Size, tile: int) -> list[Bounds]:
    """The whole frame, then its tiles row by row, if it is larger than one."""
    height, width = size
    tiles = [(x, y, far, low) for y, low in _spans(height, tile) for x, far in _spans(width, tile)]
    return [(0, 0, width, height), *tiles] if len(tiles) > 1 else tiles


def _spans(length: int, tile: int) -> list[tuple[int, int]]:
    """Evenly spread. Each starts on an even pixel, where a subsampled chroma sample starts too."""
    steps = max(math.ceil((length - tile) / (tile * (1 - OVERLAP))), 0)
    starts = (2 * math.ceil(step * (length - tile) / (2 * steps)) if step else 0 for step in range(steps + 1))
    return [(start, min(start + tile, length)) for start in starts]


Flags = NDArray[np.bool_]


def merged(views: Sequence[Bounds], found: Sequence[Detections], settings: Settings) -> Detections:
    """`views[0]` is the whole frame. Each of `found` is in its own view's pixels."""
    every = _in_frame(views, found)
    source = np.repeat(np.arange(len(views)), [len(part) for part in found])
    bounds = np.array(views, np.float32)
    margins = _SEAM * (bounds[:, 2:] - bounds[:, :2]).max(axis=1, keepdims=True)
    inner = np.where(bounds == bounds[0], bounds, bounds + margins * np.array((1, 1, -1, -1), np.float32))
    whole = _within(every.xyxy, inner[source])

    groups = _groups(_matches(every, source, bounds, whole, settings.agnostic), source.tolist())
    saw = np.zeros((len(groups), len(views)), bool)
    for index, group in enumerate(groups):
        group.sort(key=lambda row: (not whole[row], -every.confidence[row], row))
        saw[index, source[group]] = True
        if len(group) > 1 and not whole[group[0]]:
            _join(every, group)
    rows = np.array([group[0] for group in groups], np.intp)
    missed = _within(every.xyxy[rows, None], inner[1:]) & ~saw[:, 1:]
    rows = rows[
        _believed(every.take(rows), whole[rows], saw.sum(axis=1) > 1, missed.sum(axis=1) > 0, settings)
    ]
    rows = rows[np.argsort(-every.confidence[rows], kind="stable")]
    result = every.take(rows[: settings.max_det])
    return replace(
        result,
        xyxy=np.minimum(np.maximum(result.xyxy, 0), np.tile(bounds[0, 2:], 2)),
        overflowed=any(part.overflowed for part in found),
        capped=len(rows) >= settings.max_det or any(part.capped for part in found),
    )


def _believed(
    objects: Detections, whole: Flags, confirmed: Flags, missed: Flags, settings: Settings
) -> Flags:
    """Every further view is a further chance of a false alarm, so the views must bear each other out.

    An object is `missed` if a tile had all of its box in view and did not report it.
    """
    sure = objects.confidence > settings.conf * (2 - settings.conf)
    believed = np.where(whole, sure | ~missed, (sure | confirmed) & ~missed)
    boxes, pieces = objects.xyxy, np.flatnonzero(believed & ~whole)
    areas = np.prod(boxes[:, 2:] - boxes[:, :2], axis=1)
    for piece in pieces[np.argsort(areas[pieces])].tolist():
        hosts = believed & (areas > areas[piece])
        if not settings.agnostic:
            hosts &= objects.class_id == objects.class_id[piece]
        inside = boxes[hosts].reshape(-1, 2, 2).clip(boxes[piece, :2], boxes[piece, 2:])
        believed[piece] = not (np.prod(inside[:, 1] - inside[:, 0], axis=1) > _PART * areas[piece]).any()
    return believed


def _in_frame(views: Sequence[Bounds], found: Sequence[Detections]) -> Detections:
    """All of them in the frame's pixels, as new arrays."""
    first = found[0]
    shifts = np.repeat(np.array(views, np.float32)[:, :2], [len(part) for part in found], axis=0)
    arrays: dict[str, Any] = {
        name: np.concatenate([getattr(part, name) for part in found])
        for name, value in vars(first).items()
        if isinstance(value, np.ndarray)
    }
    every = replace(first, **arrays)
    every.xyxy[:] += np.tile(shifts, 2)
    if every.keypoints is not None:
        every.keypoints[..., :2] += shifts[:, None]
    if every.xywhr is not None:
        every.xywhr[:, :2] += shifts
    if first.masks is None:
        return every
    patches = [
        tuple(patch.moved(*view[:2]) for patch in mask)
        for view, part in zip(views, found, strict=True)
        for mask in (part.masks.patches if part.masks else ())
    ]
    return replace(every, masks=Masks(patches, first.masks.size))


def _within(boxes: Floats, bounds: Floats) -> Flags:
    inside = (boxes[..., :2] >= bounds[..., :2]) & (boxes[..., 2:] <= bounds[..., 2:])
    return inside[..., 0] & inside[..., 1]


def _touching(first: Floats, second: Floats) -> Flags:
    """len(first) x len(second)."""
    (ax1, ay1, ax2, ay2), (bx1, by1, bx2, by2) = first.T[:, :, None], second.T
    touching: Flags = (ax1 < bx2) & (bx1 < ax2) & (ay1 < by2) & (by1 < ay2)
    return touching


def _matches(every: Detections, source: Indices, bounds: Floats, whole: Flags, agnostic: bool) -> Indices:
    """N x 2: rows that look like one object, the likeliest first."""
    boxes, pairs = every.xyxy, [np.empty((0, 2), np.intp)]
    for view, seen in enumerate(_touching(bounds, boxes)):
        own, later = np.flatnonzero(source == view), np.flatnonzero(seen & (source > view))
        near = _touching(boxes[own], boxes[later])
        if not agnostic:
            near &= every.class_id[own, None] == every.class_id[later]
        rows, columns = np.nonzero(near)
        pairs.append(np.column_stack([own[rows], later[columns]]))
    both = np.concatenate(pairs)
    seen_by = bounds[source[both]]
    low, high = np.tile(seen_by[..., :2].max(axis=1), 2), np.tile(seen_by[..., 2:].min(axis=1), 2)
    likeness = paired_iou(*(boxes[rows].clip(low, high).T for rows in both.T))
    if every.xywhr is not None:  # slanted neighbours have much the same enclosing box
        shapes = gaussians(every.xywhr[:, :4], every.xywhr[:, 4])
        turned = probabilistic_iou(shapes[:, both[:, 0]], shapes[:, both[:, 1]])
        likeness = np.where(whole[both].all(axis=1), turned, likeness)
    order = np.argsort(-likeness, kind="stable")
    matches: Indices = both[order[likeness[order] > _SAME_IOU]]
    return matches


def _groups(matches: Indices, source: list[int]) -> list[list[int]]:
    """The rows of each object. It has at most one from each view."""
    group_of = [{view: row} for row, view in enumerate(source)]
    for first, second in matches.tolist():
        group, other = group_of[first], group_of[second]
        if group.keys().isdisjoint(other):
            group.update(other)
            for row in other.values():
                group_of[row] = group
    return [list(group.values()) for group in {id(group): group for group in group_of}.values()]


def _join(every: Detections, pieces: list[int]) -> None:
    """No view saw this object whole, so its first piece grows, in place, to cover the others."""
    row, boxes = pieces[0], every.xyxy[pieces]
    every.xyxy[row] = *boxes[:, :2].min(axis=0), *boxes[:, 2:].max(axis=0)
    if every.keypoints is not None:
        points = every.keypoints[pieces]
        every.keypoints[row] = points[points[..., 2].argmax(axis=0), np.arange(points.shape[1])]
    if every.xywhr is not None:
        cos, sin = np.cos(every.xywhr[row, 4]), np.sin(every.xywhr[row, 4])
        axes = np.array([[cos, sin], [-sin, cos]])
        along = rotated_corners(every.xywhr[pieces]).reshape(-1, 2) @ axes.T
        low, high = along.min(axis=0), along.max(axis=0)
        every.xywhr[row, :4] = *((low + high) / 2 @ axes), *(high - low)
        every.xyxy[row] = enclosing_boxes(every.xywhr[[row]])[0]
    if every.masks is not None:
        every.masks.patches[row] = tuple(patch for piece in pieces for patch in every.masks.patches[piece])
