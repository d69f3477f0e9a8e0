"""From a trainer's ONNX export to a prepared Model: its input is read, and then its outputs."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx
from msgspec.structs import replace
from onnx.helper import make_node

from edge_yolo.core.errors import ModelError
from edge_yolo.core.limits import check_network_size
from edge_yolo.core.spec import ModelSpec, Size
from edge_yolo.models.layouts.hints import Hints
from edge_yolo.models.layouts.metadata import stored_size
from edge_yolo.models.layouts.tasks import stated_task
from edge_yolo.models.model import INPUT_NAME, Model
from edge_yolo.models.onnx.builtin_nms import split_selection
from edge_yolo.models.onnx.classifier import CLASSIFIER_SIZE, is_classifier, read_classifier
from edge_yolo.models.onnx.cut import cut, heads_of
from edge_yolo.models.onnx.loading import normalised
from edge_yolo.models.onnx.network import Network, Shape, float_tensor, rewired
from edge_yolo.models.onnx.preprocessing import with_normalisation, without_preprocessing
from edge_yolo.models.onnx.session import RunError
from edge_yolo.models.onnx.source import PlainExport, Reading
from edge_yolo.models.onnx.uncut import uncut

_USUAL_SIZE = 640, 640


def prepare_export(proto: onnx.ModelProto, hints: Hints, path: Path) -> Model:
    """Names, sizes and thresholds in `hints` are not yet applied."""
    metadata = {entry.key: entry.value for entry in proto.metadata_props}
    if not (classifies := is_classifier(proto, metadata, hints)):
        stated_task(metadata, hints, path)
    network, uint8, notes = normalised(proto, path)
    _, _, height, width = network.input_dims
    try:
        network, facts = without_preprocessing(network, uint8, path)
    except RunError as error:
        raise ModelError(f"{path}: before its first layer, {error} Export it again.") from None
    file_size = (height, width) if facts.resize and height and width else None
    source = PlainExport(path, hints, metadata, network, split_selection(network), facts, file_size)

    exported = stored_size(metadata)
    # A cut network is resized afterwards, and one that stays whole keeps the size that it gets here.
    size = (hints.imgsz or exported or CLASSIFIER_SIZE) if classifies else exported or hints.imgsz
    shape = _input_shape(network, size, path)
    try:
        heads = None if classifies else heads_of(source, shape)
        if classifies:
            reading: Reading | None = read_classifier(source, shape)
        else:
            reading = cut(source, heads) if heads else None
        if reading is None:
            shape = _input_shape(network, hints.imgsz or exported, path)
            reading = uncut(source, shape, heads.levels if heads else [])
    except RunError as error:
        advice = "Export it again" if all(network.input_dims[2:]) else "Check --imgsz, or export it again"
        raise ModelError(f"{path}: at {shape[2]}x{shape[3]}, {error} {advice}.") from None
    if not all(network.input_dims[2:]):
        notes.append(
            f"The input is dynamic; it is run at {shape[2]}x{shape[3]} unless --imgsz says otherwise."
        )
    spec = replace(reading.spec, evidence=(*notes, *reading.spec.evidence))
    return _packaged(with_normalisation(reading.network, spec.input, facts.gray), reading.shapes, spec)


def _input_shape(network: Network, size: Size | None, path: Path) -> Shape:
    """`size` fills the sides that the file leaves free."""
    batch, _, height, width = (
        fixed or free for fixed, free in zip(network.input_dims, (1, 3, *(size or _USUAL_SIZE)), strict=True)
    )
    check_network_size(path, height, width, batch)
    return batch, 3, height, width


def _packaged(network: Network, shapes: Mapping[str, Shape], spec: ModelSpec) -> Model:
    batch = "batch" if spec.input.batchable else 1
    sides: tuple[int | str, ...] = ("height", "width") if spec.input.multiple else spec.input.size
    outputs = [
        float_tensor(
            name, [batch, shapes[name][1], None, None] if spec.input.multiple else [batch, *shapes[name][1:]]
        )
        for name in network.outputs
    ]
    nodes, exported_batch = network.nodes, shapes[INPUT_NAME][0]
    if exported_batch > 1 and not spec.input.batchable:
        # The batch is baked in beyond our rewrites, so one frame fills it and the first result is taken.
        names = {name: f"{name}:batch" for name in (INPUT_NAME, *network.outputs)}
        nodes = [
            make_node("Concat", [INPUT_NAME] * exported_batch, [names[INPUT_NAME]], axis=0),
            *(rewired(node, names) for node in nodes),
            *(make_node("Gather", [names[name], "first:frame"], [name]) for name in network.outputs),
        ]
    inputs = [float_tensor(INPUT_NAME, [batch, 3, *sides])]
    return Model(network.rebuilt(nodes, inputs, outputs, {"first:frame": np.zeros(1, np.int64)}).proto, spec)
