"""Writing out the sizes that a prepared model leaves open."""

import onnx

from edge_yolo.core.spec import Size
from edge_yolo.models.model import Model
from edge_yolo.models.onnx.network import Network, attributes

_SHAPE_KEEPING = ("Cast", "DequantizeLinear", "Identity", "QuantizeLinear")


def fixed(model: Model, batch: int | None, size: Size | None) -> onnx.ModelProto:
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
    for node in network.nodes:
        if node.op_type == "Conv" and "kernel_shape" not in attributes(node):
            weights = node.input[1]
            while weights in network.producer and network.producer[weights].op_type in _SHAPE_KEEPING:
                weights = network.producer[weights].input[0]
            if stored := network.initializers.get(weights):
                node.attribute.append(onnx.helper.make_attribute("kernel_shape", list(stored.dims[2:])))
    return Model(network.proto, model.spec)
