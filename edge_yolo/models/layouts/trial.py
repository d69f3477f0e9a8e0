"""Trying a head that nothing has proven: do the network's values bear it out? No onnx is imported."""

from collections.abc import Iterator, Sequence

import cv2
import numpy as np

from edge_yolo.core.errors import ModelError
from edge_yolo.core.head import BoxRule, HeadSpec, ScoreRule
from edge_yolo.core.spec import ModelSpec, Size
from edge_yolo.models.layouts.finished import covers_the_input
from edge_yolo.models.layouts.hints import Hints
from edge_yolo.models.layouts.metadata import Metadata
from edge_yolo.ops.boxes import decode_boxes
from edge_yolo.ops.fields import Floats, Outputs, gather, sigmoid

_TRIED_BOXES = 4000
_FROM_THE_EXPORT = "If this is an engine, use the ONNX file that it was built from."


def probe_pictures(size: Size) -> list[Floats]:
    """A blank picture and one of soft blobs, each 3 x height x width, from 0 to 1."""
    blobs = cv2.resize(np.random.default_rng(0).random((12, 12, 3), np.float32), size[::-1])
    return [np.full((3, *size), 0.45, np.float32), np.ascontiguousarray(blobs.transpose(2, 0, 1), np.float32)]


def classes_are_assumed(spec: ModelSpec, metadata: Metadata, hints: Hints) -> bool:
    """Whether only the outputs' width says that all the values after the box are scores."""
    return not (spec.head.extra or spec.names or hints.class_count or hints.task or metadata.get("task"))


def try_head(spec: ModelSpec, probes: Sequence[Outputs], origin: object, *, assumed: bool) -> None:
    """`probes` are one frame's outputs for pictures of nothing, the plainest first."""
    if fault := next(_faults(spec, probes, assumed), None):
        raise ModelError(f"{origin}: {fault}")


@np.errstate(all="ignore")
def _faults(spec: ModelSpec, probes: Sequence[Outputs], assumed: bool) -> Iterator[str]:
    head, size = spec.head, spec.input.size
    tried = np.random.default_rng(0).permutation(head.box_count)[:_TRIED_BOXES]
    boxes = np.vstack([decode_boxes(head, outputs, tried) for outputs in probes])
    sides = (boxes[:, 2:] - boxes[:, :2])[boxes.any(axis=1)]  # less any rows of padding
    classes, objectness = (_values(head, probes, role) for role in ("classes", "objectness"))
    as_read = f"read as {spec.family}'s, its outputs"
    if len(sides) and (sides < 0).any(axis=1).mean() > 0.5:
        yield f"{as_read} give boxes that are inside out, so the spec is wrong. {_FROM_THE_EXPORT}"

    if head.score_rule is ScoreRule.PRODUCT and head.box_rule.is_decoded:
        everywhere = np.median(classes * objectness if objectness.size else classes, axis=0) > 0.9
        if everywhere.any() and classes.max() <= 1:
            yield (
                f"this is not a YOLO detector that edge-yolo knows: its class {everywhere.argmax()} is "
                "found in nearly every box of an empty picture, as a class for the background would be."
            )
    if head.score_rule is ScoreRule.LABELLED:
        if (classes % 1).any() or objectness.max() > 1:
            yield f"{as_read} do not hold a score and then a class after each box. {_FROM_THE_EXPORT}"
        if classes.max() >= head.class_channels:
            yield f"it gives class {classes.max():.0f} of only {head.class_channels}. Check the names."
    elif head.box_rule in (BoxRule.CELL_SQUARE, BoxRule.CELL_LINEAR):
        # YOLOv1 is trained to give 0 to 1 throughout, with no sigmoid to hold it there.
        every = objectness, classes, _values(head, probes, "box")
        if any((np.abs(values - 0.5) > 1).mean() > 0.2 for values in every):
            yield f"{as_read} do not lie between 0 and 1, so the spec is wrong."
    elif head.score_rule is ScoreRule.PRODUCT:
        centres = (boxes[: len(tried), :2] + boxes[: len(tried), 2:]) / 2
        in_place = head.queries or (covers_the_input(centres, size) and np.median(sides) < 4 * max(size))
        # An angle may stay between 0 and 1, but no class is found in most cells of a picture of nothing.
        usual = np.median(classes, axis=0)
        like_an_angle = len(usual) > 1 and usual[-1] > min(0.25, max(0.02, 20 * usual[:-1].max()))
        if not (in_place and 0 <= classes.min() <= classes.max() <= 1) or (
            like_an_angle and assumed and head.nms and not objectness.size
        ):
            yield (
                f"its output is shaped like {spec.family}'s, but does not hold boxes in pixels followed by "
                "scores. If keypoints or an angle follow, give 'task:' and 'kpt_shape:' in a --spec file."
            )
    elif objectness.size:
        if 0 <= min(objectness.min(), classes.min()) <= max(objectness.max(), classes.max()) <= 1:
            yield f"{as_read} should be logits, but they all lie between 0 and 1. {_FROM_THE_EXPORT}"
        # Whatever an object is, it is about one class. Keypoints taken for classes are each half sure.
        sure = np.median(sigmoid(classes).sum(axis=1))
        quiet = np.median(sigmoid(objectness)) < 0.05
        if head.score_rule is ScoreRule.SIGMOID and quiet and sure > max(2.5, 0.3 * head.class_channels):
            yield (
                f"{as_read} find {sure:.0f} of {head.class_channels} classes in every box, so those are not "
                "all classes. If some are keypoints, give their number, as in 'kpt_shape: [5, 2]'."
            )


def _values(head: HeadSpec, probes: Sequence[Outputs], role: str) -> Floats:
    """Boxes x channels, for some boxes of each level."""
    parts = [
        gather(outputs, level, field, head.channels[role], np.arange(0, level.box_count, step))
        for level in head.levels
        if (field := level.fields.get(role))
        for step in [level.box_count // _TRIED_BOXES + 1]
        for outputs in probes
    ]
    return np.vstack(parts) if parts else np.empty((0, 1), np.float32)
