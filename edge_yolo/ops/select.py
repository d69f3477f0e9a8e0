"""From candidates to the final detections of one frame."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from edge_yolo.core.detections import Detections, enclosing_boxes
from edge_yolo.core.head import HeadSpec
from edge_yolo.core.masks import Masks, Patch
from edge_yolo.core.settings import Settings
from edge_yolo.core.tracing import begin
from edge_yolo.ops.boxes import centre_size, decode_boxes
from edge_yolo.ops.extras import decode_extras
from edge_yolo.ops.fields import Floats, Indices, Outputs
from edge_yolo.ops.geometry import Placement
from edge_yolo.ops.masks import has_pixels, mask_logits, network_patches
from edge_yolo.ops.nms import suppress
from edge_yolo.ops.rotated import suppress_rotated
from edge_yolo.ops.scores import find_candidates

# Gives outputs that are computed only for the boxes that need them: by those box numbers, and whether the
# boxes are the kept ones or still candidates.
Late = Callable[[Indices, bool], Mapping[str, Floats]]


class Selection(NamedTuple):
    """Kept boxes in network pixels, best first. The CUDA kernels produce the same."""

    boxes_xyxy: Floats  # rotated boxes as they are before their turn
    scores: Floats
    class_ids: Indices
    overflowed: bool
    keypoints: Floats | None = None  # N x K x 2 or 3
    angles: Floats | None = None
    patches: list[Patch] | None = None

    def with_extras(self, head: HeadSpec, extras: Floats, logits: list[Floats]) -> "Selection":
        """`extras` are from `decode_extras`, and `logits` from `mask_logits`."""
        if head.prototypes:
            return self._replace(patches=network_patches(head.prototypes, self.boxes_xyxy, logits))
        if head.extra and head.extra.point_values:
            return self._replace(
                keypoints=extras.reshape(-1, head.extra.point_count, head.extra.point_values)
            )
        return self._replace(angles=extras[:, 0])

    def in_source(self, placement: Placement, names: tuple[str, ...], settings: Settings) -> Detections:
        found = Detections(
            placement.to_source(self.boxes_xyxy),
            self.scores.copy(),
            self.class_ids.astype(np.int32),
            names,
            self.overflowed,
            capped=len(self.scores) >= settings.max_det,
        )
        if self.keypoints is not None:
            return replace(found, keypoints=placement.points_to_source(self.keypoints))
        if self.angles is not None:
            xywhr = placement.rotated_to_source(centre_size(self.boxes_xyxy), self.angles)
            return replace(found, xyxy=placement.clipped(enclosing_boxes(xywhr)), xywhr=xywhr)
        if self.patches is not None:
            pairs = zip(self.patches, found.xyxy.tolist(), strict=True)
            patches: list[tuple[Patch, ...]] = [(placement.patch_to_source(*pair),) for pair in pairs]
            masks = Masks(patches, (placement.source_height, placement.source_width))
            # A box with nothing in it is no object, as in Ultralytics.
            return replace(found, masks=masks).take(np.flatnonzero(list(map(has_pixels, self.patches))))
        return found


def select(head: HeadSpec, outputs: Outputs, settings: Settings, late: Late | None = None) -> Selection:
    """Threshold, decode and suppress one frame's outputs. A box with a NaN or infinite value is dropped.

    Boxes and angles are read for the candidates only, and keypoints and masks for the kept boxes only.
    """
    begin("box_decode")
    boxes, class_ids, scores, overflowed = find_candidates(head, outputs, settings)
    distinct, position = np.unique(boxes, return_inverse=True)
    if late:
        outputs = {**outputs, **late(distinct, False)}
    angles = decode_extras(head, outputs, distinct)[:, 0] if head.task == "obb" else None
    corners = decode_boxes(head, outputs, distinct, angles)
    finite = np.isfinite(corners if angles is None else np.column_stack([corners, angles]))
    kept = np.arange(len(boxes)) if finite.all() else np.flatnonzero(finite[position].all(axis=1))
    if head.nms:
        begin("nms")
        groups = np.zeros(len(kept), np.intp) if settings.agnostic else class_ids[kept]
        rivals, limits = position[kept], (groups, settings.iou, settings.max_det)
        if angles is None:
            kept = kept[suppress(corners.take(rivals, axis=0), *limits)]
        else:
            kept = kept[suppress_rotated(centre_size(corners[rivals]), angles[rivals], *limits)]
    kept = kept[: settings.max_det]
    selection = Selection(corners[position[kept]], scores[kept], class_ids[kept], overflowed)
    if angles is not None:
        return selection._replace(angles=angles[position[kept]])
    if head.extra is None:
        return selection
    begin("extras")
    if late:
        outputs = {**outputs, **late(boxes[kept], True)}
    extras, maps = decode_extras(head, outputs, boxes[kept]), head.prototypes
    logits = mask_logits(maps, outputs, selection.boxes_xyxy, extras) if maps and len(kept) else []
    return selection.with_extras(head, extras, logits)
