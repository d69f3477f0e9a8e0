"""Adding keypoints, masks or an angle to a head: what a count of channels can mean, and what a file says."""

from collections.abc import Iterator, Sequence
from typing import get_args

from msgspec.structs import replace

from edge_yolo.core.errors import ModelError
from edge_yolo.core.head import Extra, ExtraRule, Field, HeadSpec, Prototypes, Task
from edge_yolo.models.layouts.hints import Hints
from edge_yolo.models.layouts.metadata import Metadata, literal


def with_extra(head: HeadSpec, extra: Extra, fields: Sequence[Field]) -> HeadSpec:
    levels = (replace(level, extra=field) for level, field in zip(head.levels, fields, strict=True))
    return replace(head, levels=tuple(levels), extra=extra)


def possible_extras(channels: int, prototypes: Prototypes | None) -> Iterator[Extra]:
    """Every reading of this many raw channels."""
    for rule in ExtraRule:
        if prototypes or rule is ExtraRule.MASK_WEIGHTS:
            if prototypes and rule is ExtraRule.MASK_WEIGHTS:
                yield Extra(rule, channels, prototypes=prototypes)
        elif rule.task == "obb":
            if channels == 1:
                yield Extra(rule, channels)
        elif rule is not ExtraRule.POINTS_DECODED:
            yield from (Extra(rule, channels, values) for values in (3, 2) if channels % values == 0)


def stated_task(metadata: Metadata, hints: Hints, origin: object) -> Task | None:
    task: Task | None = hints.task or metadata.get("task")
    if task is not None and task not in get_args(Task):
        raise ModelError(
            f"{origin}: this is a {task!r} model, and edge-yolo runs {', '.join(get_args(Task))}. Export one."
        )
    if task == "classify":  # only an ONNX export is read as one, and that never comes here
        raise ModelError(
            f"{origin}: this is a 'classify' model. Pass its ONNX file, or build an engine from that."
        )
    return task


def stated_points(metadata: Metadata, hints: Hints, origin: object) -> tuple[int, int] | None:
    """How many keypoints, and the values of each. None unless this is said to be a pose model."""
    task = stated_task(metadata, hints, origin)
    if not (task == "pose" or (task is None and hints.kpt_shape)):
        return None
    match hints.kpt_shape or literal(metadata, "kpt_shape"):
        case (int(count), 2 | 3 as values) if count > 0:
            return count, values
    raise ModelError(
        f"{origin}: this is a 'pose' model, and nothing says how many keypoints it has. "
        "Pass --spec with a line such as 'kpt_shape: [17, 3]'."
    )
