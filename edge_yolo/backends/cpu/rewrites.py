"""Exact rewrites of two patterns that every recent YOLO has, and that ONNX Runtime runs slowly on a CPU."""

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx.helper import make_node

from edge_yolo.backends.cpu.late_branches import with_late_branches
from edge_yolo.backends.cpu.plan import CpuPlan
from edge_yolo.models.model import Model
from edge_yolo.models.onnx.network import Arrays, Network, attributes, rewired


def plan_for_cpu(model: Model) -> CpuPlan:
    network = Network(model.proto)
    for rewrite in (_split_as_convolutions, _convolution_before_upsampling):
        constants: Arrays = {}
        nodes = [new for node in network.nodes for new in rewrite(network, node, constants) or [node]]
        network = network.rebuilt(nodes, constants=constants)
    return with_late_branches(network, model.spec.head)


def _split_as_convolutions(
    network: Network, split: onnx.NodeProto, constants: Arrays
) -> list[onnx.NodeProto]:
    """Conv, SiLU, Split becomes a Conv and SiLU for each part. A Split changes the memory layout twice."""
    if split.op_type != "Split" or attributes(split).get("axis") != 1:
        return []
    product = network.producer.get(split.input[0])
    if product is None or product.op_type != "Mul" or len(network.consumers[split.input[0]]) != 1:
        return []
    conv, sigmoid = (network.producer.get(name) for name in product.input)
    if conv is None or sigmoid is None or sigmoid.op_type != "Sigmoid" or sigmoid.input[0] != conv.output[0]:
        return []
    if not (parameters := _float_parameters(network, conv)):
        return []
    sizes = network.constant(split.input[1]) if split.input[1:] else attributes(split).get("split", ())
    if sizes is None or len(set(sizes)) > 1 or len(parameters[0]) % len(split.output):
        return []
    nodes = []
    for index, part in enumerate(split.output):
        names = {name: f"{part}:{name}" for name in (*conv.input[1:], conv.output[0], sigmoid.output[0])}
        for name, values in zip(conv.input[1:], parameters, strict=True):
            constants[names[name]] = np.split(values, len(split.output))[index]
        nodes += [
            _unnamed(rewired(node, names | {product.output[0]: part})) for node in (conv, sigmoid, product)
        ]
    return nodes


def _convolution_before_upsampling(
    network: Network, conv: onnx.NodeProto, constants: Arrays
) -> list[onnx.NodeProto]:
    """A 1x1 Conv of Concat(Resize(a), b) becomes Resize(Conv(a)) + Conv(b), so `a` costs a quarter."""
    parameters = _float_parameters(network, conv)
    concat = network.producer.get(conv.input[0]) if parameters else None
    if (
        concat is None
        or concat.op_type != "Concat"
        or len(concat.input) != 2
        or attributes(concat)["axis"] != 1
    ):
        return []
    resize, given = network.producer.get(concat.input[0]), attributes(conv)
    if (
        resize is None
        or resize.op_type != "Resize"
        or attributes(resize).get("mode", b"nearest") != b"nearest"
    ):
        return []
    scales = network.constant(resize.input[2]) if len(resize.input) == 3 else None
    small_channels = _channels(network, resize.input[0])
    pointwise = (
        parameters[0].shape[2:] == (1, 1)
        and not any(given.get("pads", ()))
        and set(given.get("strides", [1])) == {1}
    )
    if not (pointwise and small_channels and scales is not None and scales.tolist() == [1, 1, 2, 2]):
        return []
    result = conv.output[0]
    constants[f"{result}:small"], constants[f"{result}:large"] = np.split(
        parameters[0], [small_channels], axis=1
    )
    return [
        make_node("Conv", [resize.input[0], f"{result}:small"], [f"{result}:a"]),
        _unnamed(rewired(resize, {resize.input[0]: f"{result}:a", resize.output[0]: f"{result}:upsampled"})),
        make_node("Conv", [concat.input[1], f"{result}:large", *conv.input[2:]], [f"{result}:b"]),
        make_node("Add", [f"{result}:b", f"{result}:upsampled"], [result]),
    ]


def _float_parameters(network: Network, node: onnx.NodeProto) -> list[NDArray[np.float32]]:
    """The weights and bias of an ungrouped FP32 convolution; nothing for any other node."""
    if node.op_type != "Conv" or attributes(node).get("group", 1) != 1:
        return []
    found = [network.constant(name) for name in node.input[1:]]
    parameters = [values for values in found if values is not None and values.dtype == np.float32]
    return parameters if len(parameters) == len(found) else []


def _channels(network: Network, name: str) -> int | None:
    """Of a convolution's result, seen through its activation or a residual sum."""
    node = network.producer.get(name)
    while node is not None and node.op_type in ("Add", "LeakyRelu", "Mul", "Relu"):
        node = network.producer.get(node.input[0])
    weights = network.initializers.get(node.input[1]) if node is not None and node.op_type == "Conv" else None
    return None if weights is None else int(weights.dims[0])


def _unnamed(node: onnx.NodeProto) -> onnx.NodeProto:
    node.name = ""  # ONNX Runtime refuses two nodes of one name
    return node
