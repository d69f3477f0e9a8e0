"""A convolution whose result is split by channel becomes one convolution for each part.

The result is the same. ONNX Runtime no longer changes the memory layout twice around the Split, and TensorRT
does not meet Split, Add, Concat, which some of its releases miscompile.
"""

import math

import numpy as np
import onnx

from edge_yolo.models.onnx.network import QDQ, Arrays, Network, attributes, rewired

# Where the channels lie, counted from the last axis as broadcasting does.
_IN_FEATURES, _IN_WEIGHTS, _IN_VECTORS = -3, -4, -1
_CHANNELWISE_OPS = {
    "Add", "Sub", "Mul", "Div", "Cast", "Identity", "BatchNormalization", *QDQ,
    "Clip", "Elu", "HardSigmoid", "HardSwish", "LeakyRelu", "Mish", "PRelu", "Relu", "Sigmoid", "Softplus",
    "Tanh",
}  # fmt: skip


def without_splits(network: Network) -> Network:
    """The same object if it has no such Split."""
    return network.rewritten(_as_convolutions)


def _as_convolutions(network: Network, split: onnx.NodeProto, constants: Arrays) -> list[onnx.NodeProto]:
    if split.op_type != "Split" or attributes(split).get("axis") not in (1, _IN_FEATURES):
        return []
    channels = _channels_of_lone_convolution(network, split)
    if channels is None:
        return []
    sizes = network.constant(split.input[1]) if any(split.input[1:]) else attributes(split).get("split", [])
    if sizes is None:
        return []
    if not len(sizes):
        sizes = [math.ceil(channels / len(split.output))] * len(split.output)
    nodes: list[onnx.NodeProto] = []
    for result, stop, size in zip(split.output, np.cumsum(sizes), sizes, strict=True):
        part = _Part(network, result, range(stop - size, min(stop, channels)), constants)
        last = part.of(split.input[0], _IN_FEATURES)
        nodes += [rewired(node, {last: result}) for node in part.nodes]
    return nodes


def _channels_of_lone_convolution(network: Network, split: onnx.NodeProto) -> int | None:
    """None unless one plain convolution, through layers that keep channels apart, feeds this Split alone."""
    convolutions = network.of_type("Conv")
    reached = network.upstream(split.input[:1], stops=(node.output[0] for node in convolutions))
    found = [node for node in convolutions if node.output[0] in reached]
    if len(found) != 1 or attributes(found[0]).get("group", 1) != 1:
        return None
    parameters = network.upstream(filter(None, found[0].input[1:]))
    for name in (reached | parameters) - network.initializers.keys() - {found[0].output[0]}:
        node = network.producer.get(name)
        if node is None or node.op_type not in _CHANNELWISE_OPS or attributes(node).get("block_size"):
            return None
    own = reached | set(split.output)
    for name in reached & network.pixel_dependent:
        if name in network.outputs or any(user.output[0] not in own for user in network.consumers[name]):
            return None
    weights = found[0].input[1]
    while weights in network.producer:
        weights = network.producer[weights].input[0]
    shape = network.initializers[weights].dims
    return int(shape[0]) if len(shape) == 4 else None


class _Part:
    """Copies of the layers before a Split that compute only some of the channels."""

    def __init__(self, network: Network, name: str, channels: range, constants: Arrays) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self._network, self._name, self._channels, self._constants = network, name, channels, constants

    def of(self, tensor: str, axis: int) -> str:
        """The name of this part of a tensor whose channels lie along `axis`."""
        name = f"{self._name}:{tensor}"
        if (values := self._network.constant(tensor)) is not None:
            if values.ndim < -axis or values.shape[axis] == 1:  # one value serves every channel
                return tensor
            self._constants[name] = values.take(self._channels, axis)
        elif all(node.output[0] != name for node in self.nodes):
            original = self._network.producer[tensor]
            node = rewired(original, {tensor: name})
            node.name = original.name and f"{original.name}:{self._channels.start}"
            for index, inner in enumerate(_input_axes(original, axis)):
                if inner and node.input[index]:
                    node.input[index] = self.of(node.input[index], inner)
            self.nodes.append(node)
        return name


def _input_axes(node: onnx.NodeProto, axis: int) -> list[int | None]:
    """Where each input has the channels that the output has along `axis`. None: it is needed whole."""
    count = len(node.input)
    if node.op_type == "Conv":
        return [None, _IN_WEIGHTS, _IN_VECTORS][:count]
    if node.op_type == "BatchNormalization":
        return [axis, *[_IN_VECTORS] * (count - 1)]
    if node.op_type in QDQ:
        rank = 1 if axis == _IN_VECTORS else 4
        by_channel = (attributes(node).get("axis", 1) - axis) % rank == 0
        return [axis, *[_IN_VECTORS if by_channel else None] * (count - 1)]
    return [axis] * count
