"""Networks that keep their decoding: DETRs, and heads whose tail is none that we can reproduce."""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace
from onnx import TensorProto
from onnx.helper import make_node

from edge_yolo.core.errors import ModelError
from edge_yolo.core.head import HeadSpec, ScoreRule
from edge_yolo.core.spec import ModelSpec
from edge_yolo.models.layouts.families import family_spec
from edge_yolo.models.layouts.finished import Known, Rows, finished_head, holds_boxes, reading_of
from edge_yolo.models.layouts.grids import Grid
from edge_yolo.models.layouts.metadata import stored_names, with_metadata
from edge_yolo.models.layouts.tasks import stated_points, stated_task
from edge_yolo.models.layouts.trial import classes_are_assumed, try_head
from edge_yolo.models.layouts.whole import spec_from_outputs
from edge_yolo.models.model import INPUT_NAME
from edge_yolo.models.onnx.builtin_nms import BuiltInSelection, split_selection
from edge_yolo.models.onnx.network import Arrays, Network, Shape, attributes
from edge_yolo.models.onnx.source import PlainExport, Reading

TAIL_KEPT = "The decode tail is not one that we can reproduce, so it is kept, and the input cannot be fitted."


def uncut(source: PlainExport, input_shape: Shape, levels: Sequence[Sequence[Grid]]) -> Reading:
    """`levels` are any heads that were found. Their tail is unknown, so the outputs are not raw heads."""
    hints, metadata, path = source.hints, source.metadata, source.path
    classes = hints.class_count or len(stored_names(metadata) or ()) or None
    known = Known((input_shape[2], input_shape[3]), "cells", hints.family, classes)
    task, points = stated_task(metadata, hints, path), stated_points(metadata, hints, path)
    selection, network = source.selection, source.network
    own_probes = None
    if task in (None, "detect") and not points and hints.family != "yolov1":
        # With the selection gone, every box and class is there, and the thresholds are the user's to set.
        earliest = split_selection(network, at_best_class=True)
        rows: Rows = "queries" if selection.has_queries else "cells"
        attempts = [(earliest, rows)]
        if earliest.dense.outputs != selection.dense.outputs:
            attempts.append((selection, rows))
        if selection.kind and selection.is_runnable:
            attempts.append((BuiltInSelection(network, nms=False), "kept"))
        for attempt, rows in attempts:
            dense = _with_unflattened(attempt.dense)
            probes = source.probed(dense, input_shape)
            own_probes = probes if dense is network else None
            if head := finished_head(probes, known._replace(rows=rows), path):
                spec = _finished_spec(source, attempt, head, known)
                return _reading(source, dense, input_shape, probes, spec)
        if levels and not (selection.kind or holds_boxes(probes, known)):
            listed = ", ".join("x".join(map(str, values.shape)) for values in probes[0].values())
            raise ModelError(
                f"{path}: this is not a YOLO detector that edge-yolo knows. Its outputs ({listed}) are "
                "neither finished boxes nor raw heads: it has arithmetic of its own, which no spec can "
                "describe. Export it with its decoding in the graph, so that it gives boxes and scores."
            )

    probes = own_probes or source.probed(network, input_shape)
    shapes = {name: (1, *values.shape) for name, values in probes[0].items()}
    spec = spec_from_outputs((1, *input_shape[1:]), shapes, metadata, hints, path)
    if spec.family == "yolov1":  # Darknet's blocks come from a dense layer, and some ports end in one grid
        fits = hints.layout != "blocks" and [level[0].rows for level in levels] == [spec.head.levels[0].rows]
    else:
        fits = spec.head.box_rule.is_decoded
    if levels and not fits:
        raise ModelError(f"{path}: its outputs are not the raw heads of {spec.family}, so the spec is wrong.")
    if spec.family != "yolov1" and not spec.head.queries:
        spec = spec.noting(TAIL_KEPT, notice=True)
    return _reading(source, network, input_shape, probes, spec)


def _with_unflattened(dense: Network) -> Network:
    """A top-k ranks all scores as one list. The table that was flattened says which box each is of."""
    outputs = list(dense.outputs)
    for name in dense.outputs:
        while node := dense.made_by(name, "Flatten", "Reshape"):
            if any(user.op_type != "Shape" and user != node for user in dense.consumers[node.input[0]]):
                break
            name = node.input[0]
        outputs.append(name)
    distinct = list(dict.fromkeys(outputs))
    return dense if set(distinct) == set(dense.outputs) else dense.rebuilt(outputs=distinct)


def _finished_spec(
    source: PlainExport, selection: BuiltInSelection, head: HeadSpec, known: Known
) -> ModelSpec:
    head = replace(head, nms=head.nms and selection.nms)
    if source.file_size and head.levels[0].anchors_px[0] == (1, 1):
        raise ModelError(
            f"{source.path}: it resizes its own input, and its boxes could be in the pixels of either size. "
            "Export it without the resizing."
        )
    evidence = (f"On probe pictures, the outputs hold {reading_of(head)}.",)
    spec = family_spec(source.hints.family or _family_of(source.network, head), known.size, head, evidence)
    if head.queries:  # those that leave their logits to the caller rank every pair of box and class
        multi_label = head.score_rule is ScoreRule.SIGMOID
        spec = replace(spec, defaults=replace(spec.defaults, multi_label=multi_label))
    else:
        spec = spec.noting(TAIL_KEPT, notice=True)
    return with_metadata(selection.as_defaults_of(spec), source.metadata)


def _family_of(network: Network, head: HeadSpec) -> str:
    """It decides only what is assumed of the input. A ViT or a plain ResNet comes with a mean and std."""
    if not head.queries:
        return "yolov5" if head.levels[0].objectness and head.box_count % 3 == 0 else "generic"
    layers = [attributes(node) for node in network.of_type("Conv")]
    if any(layer.get("strides", [1])[0] >= 8 for layer in layers):
        return "rf-detr"
    return "detr" if layers and layers[0].get("kernel_shape") == [7, 7] else "rt-detr"


def _reading(
    source: PlainExport, network: Network, input_shape: Shape, probes: list[Arrays], spec: ModelSpec
) -> Reading:
    """Each output becomes a float tensor with a batch axis."""
    try_head(spec, probes, source.path, assumed=classes_are_assumed(spec, source.metadata, source.hints))
    nodes, constants, shapes = list(network.nodes), {}, {INPUT_NAME: input_shape}
    names = {tensor: f"head{index}" for index, tensor in enumerate(spec.head.tensors)}
    for tensor, name in names.items():
        shapes[name] = (input_shape[0], *probes[0][tensor].shape)
        constants[f"{name}:target"] = np.array(shapes[name], np.int64)
        nodes += [
            make_node("Cast", [tensor], [f"{name}:float"], to=TensorProto.FLOAT),
            make_node("Reshape", [f"{name}:float", f"{name}:target"], [name]),
        ]
    spec = source.with_input(replace(spec, head=spec.head.renamed(names)))
    return Reading(network.rebuilt(nodes, outputs=list(names.values()), constants=constants), shapes, spec)
