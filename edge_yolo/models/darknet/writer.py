"""Writing an ONNX graph node by node, and Darknet's activations in its terms."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike

from edge_yolo.models.onnx.network import float_tensor

_OPSET, _IR_VERSION = 17, 8

Dimensions = tuple[int | str, ...]


class Writer:
    """Nodes and weights go straight into the model, since a copy of YOLOv1's takes 800 MB."""

    def __init__(self) -> None:
        self.proto = onnx.ModelProto(
            ir_version=_IR_VERSION,
            producer_name="edge-yolo",
            opset_import=[onnx.helper.make_opsetid("", _OPSET)],
        )
        self.proto.graph.name = "darknet"
        self.scope = ""  # begins the names of new tensors

    def node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        name = f"{self.scope}/{operator}_{len(self.proto.graph.node)}"
        self.proto.graph.node.append(onnx.helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    def floats(self, values: ArrayLike) -> str:
        return self._constant(np.asarray(values, "<f4"), onnx.TensorProto.FLOAT)

    def integers(self, values: ArrayLike) -> str:
        return self._constant(np.asarray(values, "<i8"), onnx.TensorProto.INT64)

    def reshape(self, tensor: str, *shape: int) -> str:
        """0 keeps a dimension, and -1 takes what is left."""
        return self.node("Reshape", tensor, self.integers(shape))

    def slice(self, tensor: str, axis: int, start: int, stop: int = 2**31 - 1, step: int = 1) -> str:
        return self.node("Slice", tensor, *(self.integers([value]) for value in (start, stop, axis, step)))

    def declare(self, name: str, shape: Dimensions, outputs: Mapping[str, Dimensions]) -> None:
        """The graph's one input, and its outputs."""
        self.proto.graph.input.append(float_tensor(name, shape))
        self.proto.graph.output.extend(float_tensor(*output) for output in outputs.items())

    def _constant(self, array: np.ndarray[Any, Any], data_type: int) -> str:
        tensors = self.proto.graph.initializer
        name = f"{self.scope}/constant_{len(tensors)}"
        tensors.add(name=name, data_type=data_type, dims=array.shape, raw_data=array.tobytes())
        return name


ACTIVATIONS: dict[str, Callable[[Writer, str], str]] = {
    "linear": lambda graph, x: x,
    "leaky": lambda graph, x: graph.node("LeakyRelu", x, alpha=0.1),
    "logistic": lambda graph, x: graph.node("Sigmoid", x),
    "mish": lambda graph, x: graph.node("Mul", x, graph.node("Tanh", graph.node("Softplus", x))),
    "ramp": lambda graph, x: graph.node(
        "Add", graph.node("Relu", x), graph.node("Mul", x, graph.floats(0.1))
    ),
    "relu": lambda graph, x: graph.node("Relu", x),
    "relu6": lambda graph, x: graph.node("Clip", x, graph.floats(0), graph.floats(6)),
    "swish": lambda graph, x: graph.node("Mul", x, graph.node("Sigmoid", x)),
    "tanh": lambda graph, x: graph.node("Tanh", x),
}
