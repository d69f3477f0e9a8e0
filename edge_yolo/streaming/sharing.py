"""Cameras with different thresholds in one batch: run with the loosest, then narrow each camera's result."""

from collections.abc import Sequence
from dataclasses import replace

import msgspec
import numpy as np

from edge_yolo.core.detections import Detections
from edge_yolo.core.settings import Settings


def shared_settings(own: Sequence[Settings]) -> list[Settings]:
    """For each, what it runs with. Those that come out equal can share a batch."""
    groups: dict[Settings, list[Settings]] = {}
    for settings in own:
        groups.setdefault(_fixed_part(settings), []).append(settings)
    return [_loosest(groups[_fixed_part(settings)]) for settings in own]


def narrowed(found: Detections, shared: Settings, own: Settings) -> Detections | None:
    """Exactly what `own` would have given, or None if boxes that it wants may have been crowded out.

    NMS goes best first and class by class, so a worse box, or one of another class, never removed one.
    """
    if shared == own:
        return found
    if found.overflowed or (found.capped and shared.classes != own.classes):
        return None
    wanted = found.confidence > np.float32(own.conf)
    if own.classes is not None:
        wanted &= np.isin(found.class_id, own.classes)
    kept = np.flatnonzero(wanted)[: own.max_det]
    return replace(found.take(kept), capped=len(kept) >= own.max_det)


def _fixed_part(settings: Settings) -> Settings:
    # Under agnostic NMS an unwanted class would remove wanted boxes.
    return msgspec.structs.replace(
        settings, conf=0, max_det=1, classes=settings.classes if settings.agnostic else None
    )


def _loosest(group: list[Settings]) -> Settings:
    every_class = any(settings.classes is None for settings in group)
    classes = {class_id for settings in group for class_id in settings.classes or ()}
    return msgspec.structs.replace(
        group[0],
        conf=min(settings.conf for settings in group),
        max_det=max(settings.max_det for settings in group),
        classes=None if every_class else tuple(sorted(classes)),
    )
