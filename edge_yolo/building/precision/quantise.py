"""Symmetric INT8 Q/DQ, placed where TensorRT fuses it.

A convolution's input (per tensor) and weights (per channel) are quantised, and its output is not, so the
convolution, its activation and the next layer's Q become one kernel. The skip input of a residual Add is
quantised too, or that kernel would have to write floats. Tensors that differ only by a concatenation, split,
pool or upsampling share a scale, so that Q can move back through those layers without a second rounding.
"""

from collections.abc import Collection, Mapping

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx.helper import make_node

from edge_yolo.building.precision.ranges import Ranges
from edge_yolo.models.model import Model
from edge_yolo.models.onnx.heads import feature_maps
from edge_yolo.models.onnx.network import Arrays, Network, Shape, rewired

_LEVELS = 127
_COMMUTING_OPS = ("Concat", "Identity", "MaxPool", "Resize", "Slice", "Split")
_ACTIVATION_OPS = (
    "BatchNormalization", "Clip", "HardSigmoid", "HardSwish", "LeakyRelu", "Mish", "Mul", "Relu", "Sigmoid",
    "Softplus", "Tanh",
)  # fmt: skip


def quantisable(model: Model, shapes: Mapping[str, Shape]) -> list[onnx.NodeProto]:
    """Every convolution over the picture but each head's last, whose logits need their full range."""
    network = Network(model.proto)
    layers = [network.producer[name] for name in feature_maps(network, shapes, model.spec.input.size)]
    feeding_others = network.upstream(layer.input[0] for layer in layers)
    return [
        layer
        for layer in layers
        if layer.op_type == "Conv"
        and layer.output[0] in feeding_others
        and layer.input[1] in network.initializers
    ]


def _clipping_limit(ranges: Ranges, name: str) -> float:
    """The magnitude at which clipping the rare large values and rounding all the others cost least."""
    magnitudes, counts = ranges.histogram(name)
    limits = ranges.peaks[name] * np.geomspace(1, 1 / 16, 65)[:, None]
    rounding = np.minimum(magnitudes**2, (limits / _LEVELS) ** 2 / 12)
    errors = np.maximum(rounding, np.maximum(magnitudes - limits, 0) ** 2)
    return float(limits[np.argmin(errors @ counts), 0])


def input_limits(network: Network, ranges: Ranges) -> dict[str, float]:
    """Where each counted tensor is clipped: at the highest limit among those that hold the same values."""
    limits = {name: _clipping_limit(ranges, name) for name in ranges.counts}
    groups: dict[str, set[str]] = {}
    for node in network.of_type(*_COMMUTING_OPS):
        names = network.pixel_dependent.intersection([*node.input, *node.output])
        group = names.union(*(groups.get(name, ()) for name in names))
        groups.update(dict.fromkeys(group, group))
    return {name: max(limits.get(other, 0) for other in groups.get(name, (name,))) for name in limits}


def quantised(model: Model, layers: Collection[onnx.NodeProto], limits: Mapping[str, float]) -> Model:
    """Q/DQ for `layers`, in FP32. `limits` holds the magnitude at which each one's input is clipped."""
    network = Network(model.proto)
    chosen = {layer.output[0] for layer in layers}
    inputs = {layer.input[0] for layer in layers}
    nodes: list[onnx.NodeProto] = []
    constants: Arrays = {}

    def rounded(name: str) -> str:
        scale, zero, integers = f"{name}:scale", f"{name}:zero", f"{name}:int8"
        if scale not in constants:
            constants[scale], constants[zero] = _scale(limits[name]), np.zeros((), np.int8)
            nodes.append(make_node("QuantizeLinear", [name, scale, zero], [integers]))
            nodes.append(make_node("DequantizeLinear", [integers, scale, zero], [f"{name}:rounded"]))
        return f"{name}:rounded"

    for node in network.nodes:
        names = {}
        if node.output[0] in chosen:
            weights = f"{node.output[0]}:weights"
            floats = onnx.numpy_helper.to_array(network.initializers[node.input[1]])
            stored = _integer_weights(weights, floats)
            constants.update(stored)
            nodes.append(make_node("DequantizeLinear", list(stored), [weights], axis=0))
            names = {node.input[0]: rounded(node.input[0]), node.input[1]: weights}
        elif node.op_type == "Add":
            for skip, branch in (node.input, node.input[::-1]):
                if skip in inputs and network.origin(branch, *_ACTIVATION_OPS) in chosen:
                    names = {skip: rounded(skip)}
        nodes.append(rewired(node, names))
    return Model(network.rebuilt(nodes, constants=constants).proto, model.spec)


def _scale(limits: float | NDArray[np.float32]) -> NDArray[np.float32]:
    """Rounded up to FP16's digits, so that halving the graph changes no scale, and never zero."""
    exact = np.asarray(limits, np.float32) / _LEVELS
    step = np.exp2(np.maximum(np.frexp(exact)[1] - 11, -24))
    return np.asarray(np.maximum(np.ceil(exact / step), 1) * step, np.float32)


def _integer_weights(name: str, weights: NDArray[np.float32]) -> Arrays:
    rows = weights.reshape(len(weights), -1)
    scales = _scale(np.abs(rows).max(axis=1))
    return {
        f"{name}:int8": np.rint(rows / scales[:, None]).astype(np.int8).reshape(weights.shape),
        f"{name}:scale": scales,
        f"{name}:zero": np.zeros(len(scales), np.int8),
    }
