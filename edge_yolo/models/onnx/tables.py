"""A network that runs whole and gives a table of decoded boxes: do its values bear out what its shape said?

Keypoints and angles have the shape of more classes. This module does not import onnx.
"""

from pathlib import Path

import numpy as np

from edge_yolo.core.errors import ModelError
from edge_yolo.core.head import BoxRule, HeadSpec
from edge_yolo.core.spec import ModelSpec
from edge_yolo.models.layouts.hints import Hints
from edge_yolo.models.layouts.metadata import Metadata
from edge_yolo.ops.fields import Outputs, view

_FOUND = 0.25  # the usual threshold, whatever the user's is


def is_decoded_table(head: HeadSpec) -> bool:
    return head.box_rule is BoxRule.CENTRE_SIZE and head.nms


def classes_are_assumed(spec: ModelSpec, metadata: Metadata, hints: Hints) -> bool:
    """Whether only the table's width says that all the columns after the box are scores."""
    return not (spec.head.extra or spec.names or hints.class_count or hints.task or metadata.get("task"))


def require_plausible_table(spec: ModelSpec, outputs: Outputs, path: Path, *, assumed: bool) -> None:
    """`outputs` are one frame's, for noise. Scores lie between 0 and 1, and box centres cover the input."""
    head, level = spec.head, spec.head.levels[0]
    scores = view(outputs, level, level.classes, head.class_channels)
    right_edge = float(np.median(view(outputs, level, level.box, 1))) * 2
    in_range = 0 <= scores.min() <= scores.max() <= 1 and 0.5 < right_edge / spec.input.width < 1.5
    # An angle may stay between 0 and 1, but no class is found in most cells of a picture of noise.
    like_an_angle = assumed and not level.objectness and np.median(scores[:, -1]) > _FOUND
    if like_an_angle or not in_range:
        raise ModelError(
            f"{path}: its output is shaped like {spec.family}'s, but does not hold boxes in pixels followed "
            "by scores. If keypoints or an angle follow, give 'task:' and 'kpt_shape:' in a --spec file."
        )
