"""What only TensorRT needs in a graph: sizes written out, and decode and NMS as the plugin's node."""

import numpy as np
from msgspec.structs import replace
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from edge_yolo.core.head import BoxRule, Field, HeadSpec, Level, ScoreRule
from edge_yolo.core.settings import Settings
from edge_yolo.core.spec import Size
from edge_yolo.models.model import Model
from edge_yolo.models.onnx.network import Network, attributes
from edge_yolo.ops.packed_head import (
    MAX_TENSORS,
    PLUGIN_NAME,
    PLUGIN_VERSION,
    pack_head,
    reach,
    tree_table,
    wanted_flags,
)

_DOMAIN = "edge_yolo"
_OUTPUTS = ("num_dets", "det_boxes", "det_scores", "det_classes")
_SHAPE_KEEPING = ("Cast", "DequantizeLinear", "Identity", "QuantizeLinear")


def fixed(model: Model, batch: int | None, size: Size | None) -> ModelProto:
    """A copy whose input has the given batch and size. None leaves a dimension as it is."""
    proto = model.copy_proto()
    dims = proto.graph.input[0].type.tensor_type.shape.dim
    for axis, extent in zip((0, 2, 3), (batch, *(size or (None, None))), strict=True):
        if extent is not None:
            dims[axis].dim_value = extent
    return proto


def with_kernel_shapes(model: Model) -> Model:
    """ONNX makes the attribute optional, but TensorRT 10.3 needs it where weights come through Q/DQ."""
    network = Network(model.copy_proto())
    for node in network.of_type("Conv"):
        weights = network.initializers.get(network.origin(node.input[1], *_SHAPE_KEEPING))
        if weights and "kernel_shape" not in attributes(node):
            node.attribute.append(helper.make_attribute("kernel_shape", list(weights.dims[2:])))
    return Model(network.proto, model.spec)


def with_plugin(model: Model, size: Size, settings: Settings) -> Model:
    """A model that runs only at `size`, only on TensorRT, and gives finished boxes at these settings."""
    spec = model.spec
    head = spec.head_at(size)
    proto = fixed(model, None, size)
    graph = proto.graph
    constants = {"edge_yolo/wanted": wanted_flags(head, settings), "edge_yolo/tree": tree_table(head)}
    graph.initializer.extend(numpy_helper.from_array(values, name) for name, values in constants.items())
    # An export that kept its own ending may already use the plugin's names.
    free = {name: f"edge_yolo/{name}" for name in _OUTPUTS}
    for node in graph.node:
        node.input[:] = [free.get(name, name) for name in node.input]
        node.output[:] = [free.get(name, name) for name in node.output]
    graph.node.append(_node([*(free.get(name, name) for name in head.tensors), *constants], head, settings))

    rows = settings.max_det
    kinds = (TensorProto.INT32, TensorProto.FLOAT, TensorProto.FLOAT, TensorProto.INT32)
    shapes = ([None, 1], [None, rows, 4], [None, rows], [None, rows])
    del graph.output[:]
    graph.output.extend(map(helper.make_tensor_value_info, _OUTPUTS, kinds, shapes))
    proto.opset_import.append(helper.make_opsetid(_DOMAIN, 1))
    # The input keeps its full size, by which a frame is scaled whatever the engine was fitted to.
    one_size = replace(spec.input, multiple=None)
    finished = _finished_head(head, rows)
    return Model(proto, replace(spec, input=one_size, head=finished, defaults=settings, baked=settings))


def _node(inputs: list[str], head: HeadSpec, settings: Settings) -> NodeProto:
    needed = np.zeros(MAX_TENSORS, np.int32)
    layout = pack_head(head).tobytes()
    needed[: len(head.tensors)] = list(reach(head).values())
    return helper.make_node(
        PLUGIN_NAME,
        inputs,
        _OUTPUTS,
        name="edge_yolo/select",
        domain=_DOMAIN,
        plugin_namespace="",
        plugin_version=PLUGIN_VERSION,
        conf=float(settings.conf),
        iou=float(settings.iou),
        hier=float(settings.hier),
        max_det=int(settings.max_det),
        multi_label=int(settings.multi_label),
        agnostic=int(settings.agnostic),
        layout=(layout + needed.tobytes()).hex(),
    )


def _finished_head(head: HeadSpec, rows: int) -> HeadSpec:
    """Unused rows score zero, so num_dets is not needed. A WordTree stays, for its labels."""
    _, boxes, scores, classes = _OUTPUTS
    fields = Field(boxes, 0, 0, 1, 4), Field(classes, 0, 0, 1, 1), Field(scores, 0, 0, 1, 1)
    level = Level(1, rows, (1.0, 1.0), ((1.0, 1.0),), *fields)
    return replace(
        head, levels=(level,), box_rule=BoxRule.CORNERS, score_rule=ScoreRule.LABELLED, nms=False, bins=1
    )
