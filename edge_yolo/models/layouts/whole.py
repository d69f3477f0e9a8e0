"""Specs from the shapes of a network's outputs, for those whose values cannot be had or settle nothing.

Whatever shapes, metadata and the user's spec leave open is refused.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from edge_yolo.core.errors import ModelError
from edge_yolo.core.head import BoxRule, Extra, ExtraRule, Field, HeadSpec, Level, Prototypes, ScoreRule, Task
from edge_yolo.core.spec import ModelSpec, Size
from edge_yolo.models.layouts.families import FAMILIES, family_spec, has_objectness
from edge_yolo.models.layouts.finished import stated_classes
from edge_yolo.models.layouts.grids import Shapes, as_grid, pyramids, stride_of, v1_head
from edge_yolo.models.layouts.hints import Hints
from edge_yolo.models.layouts.metadata import Metadata, literal, stored_names, with_metadata
from edge_yolo.models.layouts.raw import Points, raw_anchored_head
from edge_yolo.models.layouts.tasks import stated_points, stated_task, with_extra

_DETRS = ("rt-detr", "d-fine", "deim")


def spec_from_outputs(
    input_shape: Sequence[int], output_shapes: Shapes, metadata: Metadata, hints: Hints, origin: object
) -> ModelSpec:
    """Shapes are batch first. Names and thresholds in `hints` are left to `apply_hints`."""
    task = stated_task(metadata, hints, origin)
    listed = ", ".join("x".join(map(str, shape)) for shape in output_shapes.values())
    found = None
    if len(input_shape) == 4 and input_shape[1] == 3:
        size = input_shape[2], input_shape[3]
        found = _read_outputs(size, output_shapes, metadata, hints, f"{origin} (outputs {listed})")
    if found is None:
        raise ModelError(
            f"{origin}: this is not a YOLO detector that edge-yolo knows: it takes "
            f"{'x'.join(map(str, input_shape))} and gives {listed}. Export a detection model. YOLOv1 "
            "alone needs a --spec file to be known, with 'family: yolov1'."
        )
    family, head, reading = found
    if task not in (None, head.task):
        raise ModelError(
            f"{origin}: this is a {task!r} model, but its outputs ({listed}) are of a form that "
            "is not read for that task. Use an ONNX export that has its decode tail."
        )
    return with_metadata(family_spec(family, size, head, (f"Outputs {listed}: {reading}.",)), metadata)


def _read_outputs(
    size: Size, shapes: Shapes, metadata: Metadata, hints: Hints, origin: str
) -> tuple[str, HeadSpec, str] | None:
    points = stated_points(metadata, hints, origin)
    extra = _extra_columns(size, shapes, points, stated_task(metadata, hints, origin))
    maps = extra and extra.prototypes
    shapes = {name: shape for name, shape in shapes.items() if not (maps and name == maps.tensor)}
    (tensor, shape), *others = shapes.items()
    classes = hints.class_count or len(stored_names(metadata) or ()) or None
    if hints.family == "yolov1" and not others:
        return "yolov1", v1_head(tensor, shape, size, hints, origin), f"YOLOv1's grid, {hints.layout}"

    grids = [grid for name, dims in shapes.items() if (grid := as_grid(name, dims, size))]
    if len(grids) == len(shapes) == len({grid.rows for grid in grids}) and grids[0].channels > 5:
        family, head = raw_anchored_head(grids, size, hints, points, {}, origin)
        return family, head, "raw heads, with the spec's anchors"
    if fields := _efficient_nms_fields(shapes):
        head = _finished(*fields, classes, origin)
        return hints.family or "yolov8", head, "EfficientNMS's count, boxes, scores and classes"
    if others or len(shape) != 3:
        return None

    is_detr = hints.family in _DETRS or metadata.get("head") == "RTDETRDecoder"
    if is_detr and not extra:
        head = _queries(tensor, shape, size, classes, origin)
        return "rt-detr", head, "queries as centre and size in fractions"
    arguments = literal(metadata, "args")
    selected = literal(metadata, "end2end") or (isinstance(arguments, dict) and arguments.get("nms"))
    width = 6 + (extra.channels if extra else 0)
    if shape[2] == width and (hints.layout == "rows" or (selected and hints.layout is None)):
        box, score, label, rest = (Field(tensor, column, 0, 1, width) for column in (0, 4, 5, 6))
        head = _finished(shape[1], box, score, label, classes, origin)
        head = with_extra(head, extra, [rest]) if extra else head
        if head.task == "obb":
            head = replace(head, box_rule=BoxRule.CENTRE_SIZE)
        return hints.family or "yolov8", head, "finished rows of box, score and class"
    return _read_table(tensor, shape, size, classes, extra, hints, origin)


def _extra_columns(size: Size, shapes: Shapes, points: Points | None, task: Task | None) -> Extra | None:
    """Prototypes speak for themselves. Keypoints and angles look like classes unless they are stated."""
    if points:
        return Extra(ExtraRule.POINTS_DECODED, points[0] * points[1], points[1])
    if task == "obb":
        return Extra(ExtraRule.ANGLE_RADIANS, 1)
    match sorted(shapes.items(), key=lambda output: len(output[1])):
        case [(_, (_, _, _)), (tensor, (_, channels, rows, columns))] if task != "detect":
            if stride := stride_of(rows, columns, size):
                maps = Prototypes(tensor, rows, columns, stride)
                return Extra(ExtraRule.MASK_WEIGHTS, channels, prototypes=maps)
    return None


def _efficient_nms_fields(shapes: Shapes) -> tuple[int, Field, Field, Field] | None:
    match [tuple(shape[1:]) for shape in shapes.values()]:
        case [(1,) | (), (count, 4), (scores,), (labels,)] if count == scores == labels:
            _, box, score, label = shapes
            return count, Field(box, 0, 0, 1, 4), Field(score, 0, 0, 1, 1), Field(label, 0, 0, 1, 1)
    return None


def _finished(
    count: int, box: Field, score: Field, label: Field, classes: int | None, origin: str
) -> HeadSpec:
    level = Level(1, count, (1.0, 1.0), ((1.0, 1.0),), box, label, score)
    return HeadSpec((level,), stated_classes(classes, origin), BoxRule.CORNERS, ScoreRule.LABELLED, nms=False)


def _queries(tensor: str, shape: Sequence[int], size: Size, classes: int | None, origin: str) -> HeadSpec:
    """As Ultralytics gives them: a box, then a score and a class or, formerly, every class's score."""
    _, count, width = shape
    box, fifth, sixth = (Field(tensor, column, 0, 1, width) for column in (0, 4, 5))
    if width == 6 and classes == 2:
        raise ModelError(f"{origin}: with two classes, six columns can mean two things. Use its ONNX file.")
    head = _finished(count, box, fifth, sixth, classes if width == 6 else width - 4, origin)
    level = replace(head.levels[0], anchors_px=((float(size[1]), float(size[0])),))
    if width != 6:
        level = replace(level, classes=fifth, objectness=None)
        head = replace(head, score_rule=ScoreRule.PRODUCT)
    return replace(head, levels=(level,), box_rule=BoxRule.CENTRE_SIZE, queries=True)


def _read_table(
    tensor: str,
    shape: Sequence[int],
    size: Size,
    classes: int | None,
    extra: Extra | None,
    hints: Hints,
    origin: str,
) -> tuple[str, HeadSpec, str] | None:
    """One row for every box of every level. The number of rows tells one box a cell from three."""
    strides = pyramids(size)
    known = {*strides, *(3 * count for count in strides)}
    boxes_last = shape[2] in known if shape[1] in known or shape[2] in known else shape[2] > shape[1]
    count, width = (shape[2], shape[1]) if boxes_last else (shape[1], shape[2])
    values = width - (extra.channels if extra else 0)
    if count not in known and hints.layout != "decoded":
        if shape[2] == 6:
            raise ModelError(
                f"{origin}: six columns can mean several things. If they are x1, y1, x2, y2, score, class, "
                "pass --spec with the line 'layout: rows'. Or use the ONNX file that it was built from."
            )
        return None
    if values < 5:
        return None

    family = hints.family
    if family is None:
        three_a_cell = count in known and count not in strides
        family = "yolov5" if three_a_cell else _anchor_free_family(values, classes, boxes_last, origin)
    box_rule, first_class = FAMILIES[family].box_rule, 4 + has_objectness(family)
    if values <= first_class or classes not in (None, values - first_class):
        raise ModelError(
            f"{origin}: as {family} it has {values - first_class} classes, not {classes or 'one or more'}. "
            "Check the names, and 'family:' in the spec."
        )

    channel_step, cell_step = (count, 1) if boxes_last else (1, width)

    def level(first_box: int, rows: int, columns: int, stride: float) -> Level:
        def field(channel: int) -> Field:
            return Field(tensor, first_box * cell_step + channel * channel_step, 0, channel_step, cell_step)

        unit = (stride, stride)
        objectness, rest = field(4) if first_class == 5 else None, field(values) if extra else None
        return Level(rows, columns, unit, (unit,), field(0), field(first_class), objectness, extra=rest)

    levels, reading = [level(0, 1, count, 1.0)], "decoded boxes as centre and size"
    if box_rule is BoxRule.CELL_EXP and hints.layout != "decoded" and count in strides:
        levels, reading = [], "undecoded YOLOX boxes"
        for stride in strides[count]:
            first_box = sum(earlier.cells for earlier in levels)
            levels.append(level(first_box, size[0] // stride, size[1] // stride, float(stride)))
    else:
        box_rule = BoxRule.CENTRE_SIZE
    head = HeadSpec(tuple(levels), values - first_class, box_rule, ScoreRule.PRODUCT, extra=extra)
    return family, head, f"{reading}, then {'objectness and ' * (first_class == 5)}class scores"


def _anchor_free_family(values: int, classes: int | None, boxes_last: bool, origin: str) -> str:
    """Only YOLOv8 can be told from a shape: it has no objectness, and it alone puts the boxes last."""
    if values - 4 == classes if classes else boxes_last:
        return "yolov8"
    raise ModelError(
        f"{origin}: YOLOX, YOLOv6 and YOLOv8 can all give this shape, and it "
        f"{f'does not fit YOLOv8 with {classes} classes' if classes else 'names no classes'}. "
        "Pass --spec with a line such as 'family: yolox'."
    )
