"""Cutting a network back to its raw heads, where our own decoder can take over from them."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from edge_yolo.core.errors import ModelError
from edge_yolo.core.head import HeadSpec
from edge_yolo.core.spec import Size
from edge_yolo.models.layouts.families import family_spec
from edge_yolo.models.layouts.grids import Grid
from edge_yolo.models.layouts.metadata import with_metadata
from edge_yolo.models.layouts.raw import raw_anchored_head, raw_branched_head, split_by_activation
from edge_yolo.models.layouts.tasks import stated_points, stated_task
from edge_yolo.models.layouts.trial import try_head
from edge_yolo.models.model import INPUT_NAME
from edge_yolo.models.onnx.fit import Freed, freed
from edge_yolo.models.onnx.heads import feature_maps, find_heads, joined_heads, split_prototypes
from edge_yolo.models.onnx.network import Network, Shape, rewired
from edge_yolo.models.onnx.recognise import claimed_family, family_of, recognise
from edge_yolo.models.onnx.source import PlainExport, Reading
from edge_yolo.models.onnx.tail import Tail
from edge_yolo.ops.fields import sigmoid, view

_EXTRAS = {"detect": "", "pose": " and keypoints", "segment": " and mask weights", "obb": " and angles"}


class Heads(NamedTuple):
    """The last convolutions, if all that the picture gives passes through them."""

    levels: list[list[Grid]]
    masks: Grid | None
    shapes: dict[str, Shape]


class _Read(NamedTuple):
    head: HeadSpec
    proof: str
    raw_family: str | None = None  # only if no tail proves the head
    leaves_scoring: bool = True  # the file gives objectness and classes, and not their product


def heads_of(source: PlainExport, input_shape: Shape) -> Heads | None:
    dense = source.selection.dense
    if source.selection.has_queries or not dense.outputs:
        return None
    shapes = dense.traced_shapes(input_shape)
    levels = find_heads(dense, shapes, (input_shape[2], input_shape[3]))
    masks, levels = split_prototypes(dense, shapes, levels)
    heads = {grid.tensor for grid in (*chain(*levels), *filter(None, [masks]))}
    tail = dense.downstream(heads, through_shapes=False)
    read = (name for node in dense.nodes if node.output[0] in tail - heads for name in node.input)
    bypassing = ({*read, *dense.outputs} & dense.pixel_dependent) - tail
    layers_follow = (tail - heads) & dense.learned
    return Heads(levels, masks, shapes) if levels and not (bypassing or layers_follow) else None


def cut(source: PlainExport, heads: Heads) -> Reading | None:
    """None if the tail does something that our decoder does not."""
    selection, input_shape = source.selection, heads.shapes[INPUT_NAME]
    size, dense = (input_shape[2], input_shape[3]), selection.dense
    if source.hints.family == "yolov1" or (read := _read_head(source, heads, size)) is None:
        return None
    names = {tensor: f"head{index}" for index, tensor in enumerate(read.head.tensors)}
    head = replace(read.head, nms=selection.nms).renamed(names)
    trunk = dense.rebuilt([rewired(node, names) for node in dense.nodes], outputs=list(names.values()))
    shapes = heads.shapes | {new: heads.shapes[old] for old, new in names.items()}
    multiple = max(feature_maps(trunk, shapes, size).values())
    free = freed(trunk, shapes, multiple)

    family = read.raw_family or family_of(head, trunk, source.metadata, source.hints)
    if family == "yolov7" and head.class_channels == 1 and head.levels[0].objectness and not head.extra:
        family, head = _lone_class(source, trunk, input_shape, head, read)
    spec = selection.as_defaults_of(family_spec(family, size, head, (_structure(heads.levels), read.proof)))
    spec = replace(
        spec.noting(_freedom_note(free, multiple)),
        input=replace(spec.input, multiple=multiple if free.resizable else None, batchable=free.batchable),
    )
    spec = source.with_input(with_metadata(spec, source.metadata))
    if read.raw_family and not (source.hints.task == "detect" and source.hints.classes):
        try_head(spec, source.probed(trunk, input_shape, spec), source.path, assumed=False)
    return Reading(free.network, shapes, spec)


def _read_head(source: PlainExport, heads: Heads, size: Size) -> _Read | None:
    (levels, masks, shapes), dense = heads, source.selection.dense
    if masks:
        dense = dense.rebuilt(outputs=[name for name in dense.outputs if name != masks.tensor])
    joined = joined_heads(dense, shapes, levels)
    tails = []
    for grids in filter(None, (levels, joined)):
        tails.append(tail := Tail(dense, [*chain(*grids)], shapes, size, source.file_size))
        if head := recognise(tail, grids, size, masks):
            same = f"{head.box_count:,} boxes{_EXTRAS[head.task]}"
            proof = f"On random heads, the file's own tail and our decoder give the same {same}."
            return _Read(head, f"{proof} The tail is cut.", None, tail.leaves_scoring(head))

    hints, path = source.hints, source.path
    if joined and hints.anchors and _is_linear_up_to(dense, levels, joined):
        levels = joined
    if (activated := tails[levels is joined].activated_channels()) is None:
        return None
    task = "segment" if masks else stated_task(source.metadata, hints, path)
    if task in ("segment", "obb"):
        raise ModelError(
            f"{path}: this is a {task!r} model whose outputs are raw heads, and those are read for boxes and "
            "keypoints only. Export it with its decode tail."
        )
    points = stated_points(source.metadata, hints, path)
    branches = levels if hints.anchors else [split_by_activation(level, activated) for level in levels]
    found = raw_branched_head(branches, size, hints, points, activated, len(dense.outputs) == 1, path)
    coarse = levels[-1][0].stride_xy(size)[0] >= 8  # a finer map alone is a segmentation
    if found is None and coarse and all(len(level) == 1 and level[0].channels > 5 for level in levels):
        found = raw_anchored_head([level[0] for level in levels], size, hints, points, activated, path)
    if found is None:
        return None
    return _Read(found[1], f"The outputs are the raw heads, so {found[0]}'s rules are unproven.", found[0])


def _is_linear_up_to(dense: Network, levels: list[list[Grid]], joined: list[list[Grid]]) -> bool:
    """Whether branches are still logits where they are joined."""
    after = dense.downstream(grid.tensor for grid in chain(*levels))
    between = after & dense.upstream(grid.tensor for grid in chain(*joined))
    return between.isdisjoint(dense.results_of("Exp", "Sigmoid", "Softmax", "Tanh"))


def _lone_class(
    source: PlainExport, trunk: Network, input_shape: Shape, head: HeadSpec, read: _Read
) -> tuple[str, HeadSpec]:
    """YOLOv7's own NMS ignores a lone class's score, and YOLOv5's does not. Pooling proves neither."""
    if not read.leaves_scoring:
        return "yolov7", head
    if read.raw_family or claimed_family(head, source.metadata, source.hints):
        return "yolov7", head.scored_by_objectness()
    as_v5 = family_spec("yolov5", (input_shape[2], input_shape[3]), head, ())
    probes = source.probed(trunk, input_shape, as_v5)
    logits = [view(outputs, level, level.classes, 1).ravel() for outputs in probes for level in head.levels]
    if sigmoid(np.quantile(np.concatenate(logits), 0.05)) > 0.95:  # so the two ways agree
        return "yolov5", head
    raise ModelError(
        f"{source.path}: it has one class, which YOLOv5 scores and YOLOv7 ignores, and it could be either. "
        "Pass --spec with the line 'family: yolov5' or 'family: yolov7'."
    )


def _structure(levels: Sequence[Sequence[Grid]]) -> str:
    grids = ", ".join(f"{level[0].rows}x{level[0].columns}" for level in levels)
    channels = " + ".join(str(grid.channels) for grid in levels[0])
    return f"The last convolutions give {channels} channels on grids of {grids}."


def _freedom_note(free: Freed, multiple: int) -> str:
    size = f"other multiples of {multiple}" if free.resizable else "the exported size only"
    batches = "in batches too" if free.batchable else "one frame at a time"
    return f"Trial runs of the cut network work at {size}, {batches}."
