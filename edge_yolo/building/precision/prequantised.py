"""Files that arrive quantised. TensorRT takes only symmetric INT8 Q/DQ; the rest get their floats back."""

from functools import partial
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto
from onnx.helper import make_node

from edge_yolo.core.errors import ModelError
from edge_yolo.models.model import Model
from edge_yolo.models.onnx.network import QDQ, Arrays, Network, attributes, rewired

WAY_OUT = "Build from the float export with --precision int8 --calib IMAGES, or use --backend cpu."
# For each integer operator, where its operands are; a scale and a zero point follow each.
_OPERANDS = {
    **dict.fromkeys(("QLinearAdd", "QLinearConv", "QLinearMatMul", "QLinearMul", "QGemm"), slice(0, 4, 3)),
    **dict.fromkeys(("QLinearAveragePool", "QLinearGlobalAveragePool", "QLinearLeakyRelu"), slice(1)),
    **dict.fromkeys(("QLinearSigmoid", "QLinearSoftmax"), slice(1)),
    "QLinearConcat": slice(2, None, 3),
}
_BIAS_AT = {"QLinearConv": 8, "QGemm": 6}
_RESULT_AT = {"QLinearConv": 6, "QLinearAdd": 6, "QLinearMatMul": 6, "QGemm": 7}
_SIGNED_OPS = ("Add", "BatchNormalization", "Conv", "ConvTranspose", "Gemm", "MatMul")


def is_quantised(model: Model) -> bool:
    return any(map(_is_integer_op, model.proto.graph.node))


def suits_tensorrt(model: Model) -> bool:
    """Whether a quantised model's own Q/DQ can stay, once its biases are floats."""
    network = Network(with_float_biases(model).proto)
    nodes = [node for node in network.nodes if _is_integer_op(node)]
    rounds_activations = any(node.input[0] in network.pixel_dependent for node in nodes)
    return rounds_activations and all(_is_symmetric_qdq(network, node) for node in nodes)


def with_float_biases(model: Model) -> Model:
    network = Network(model.proto)
    biases = {
        node.output[0]: _real(network, attributes(node).get("axis", 1), *node.input)
        for node in network.of_type("DequantizeLinear")
        if node.input[0] in network.initializers
        and network.initializers[node.input[0]].data_type == TensorProto.INT32
    }
    return Model(network.rebuilt(constants=biases).proto, model.spec)


def dequantised(model: Model) -> Model:
    """The float network behind Q/DQ, QOperator or dynamic quantisation. Its weights keep their rounding."""
    network = _constants_folded(_without_copies(Network(model.proto).rewritten(_in_float)))
    for op_type in ("Mul", "Add"):  # what dynamic quantisation leaves after each convolution
        network = network.rewritten(partial(_folded_into_convolution, op_type))
    return Model(network.proto, model.spec)


def _is_integer_op(node: onnx.NodeProto) -> bool:
    return any(part in node.op_type for part in ("Quantize", "Dequantize", "QLinear", "QGemm", "Integer"))


def _is_symmetric_qdq(network: Network, node: onnx.NodeProto) -> bool:
    if node.op_type not in QDQ or node.domain not in ("", "ai.onnx") or len(node.input) < 3:
        return False
    zero = network.constant(node.input[2])
    users = network.consumers[node.output[0]]
    paired = node.op_type == QDQ[1] or all(user.op_type == QDQ[1] for user in users)
    return paired and zero is not None and zero.dtype == np.int8 and not zero.any()


def _stored(network: Network, name: str) -> NDArray[Any]:
    if (values := network.constant(name)) is None:
        raise _refusal(f"the quantisation parameter {name} is computed while it runs")
    return values


def _refusal(cause: str) -> ModelError:
    return ModelError(
        f"TensorRT cannot take this file's quantisation, nor can it be undone: {cause}. {WAY_OUT}"
    )


def _real(network: Network, axis: int, name: str, scale: str, zero: str = "") -> NDArray[np.float32]:
    """A stored integer tensor's values."""
    values = _stored(network, name).astype(np.float64)
    along = [-1 if index == axis % values.ndim else 1 for index in range(values.ndim)]
    for parameter, apply in ((zero, np.subtract), (scale, np.multiply)):
        if parameter:
            numbers = _stored(network, parameter)
            if numbers.ndim > 1:
                raise _refusal(f"{name} is quantised in blocks")
            values = apply(values, numbers.reshape(along).astype(np.float64))
    return np.asarray(values, np.float32)


def _in_float(network: Network, node: onnx.NodeProto, constants: Arrays) -> list[onnx.NodeProto]:
    """Nodes after which each integer tensor holds the value that it stood for. Adds to `constants`."""
    if not _is_integer_op(node):
        return []
    kind, inputs, result = node.op_type, [*node.input, "", "", ""], node.output[0]

    def operand(axis: int, name: str, scale: str, zero: str) -> str:
        if name not in network.initializers:
            return name
        constants[f"{result}:{name}"] = _real(network, axis, name, scale, zero)
        return f"{result}:{name}"

    if kind == "DequantizeLinear":
        return [make_node("Identity", [operand(attributes(node).get("axis", 1), *inputs[:3])], [result])]
    if kind == "QuantizeLinear":
        maker = network.producer.get(inputs[0])
        return [_clipped(network, maker.op_type if maker else "", inputs[0], result, inputs[1:3], constants)]
    if kind == "DynamicQuantizeLinear":
        constants[node.output[1]] = np.ones((), np.float32)
        return [make_node("Identity", inputs[:1], [result])]

    options = {key: value for key, value in attributes(node).items() if key not in ("channels_last", "opset")}
    axis = 0 if "Conv" in kind or options.get("transB") else -1
    plain = kind.removeprefix("QLinear").removeprefix("Q").removesuffix("Integer")
    if kind in ("ConvInteger", "MatMulInteger"):
        operands = [operand(axis, inputs[index], "", inputs[index + 2]) for index in (0, 1)]
        return [make_node(plain, operands, [result], node.name, **options)]
    if kind not in _OPERANDS or attributes(node).get("channels_last"):
        raise _refusal(f"it uses {kind}")
    operands = [operand(axis, *inputs[at : at + 3]) for at in range(len(node.input))[_OPERANDS[kind]]]
    if kind in _BIAS_AT and (bias := inputs[_BIAS_AT[kind]]):
        constants[f"{result}:bias"] = _real(network, 0, bias, inputs[4]) * _stored(network, inputs[1])
        operands.append(f"{result}:bias")
    parameters = inputs[_RESULT_AT[kind] :][:2] if kind in _RESULT_AT else []
    return [
        make_node(plain, operands, [f"{result}:float"], node.name, **options),
        _clipped(network, plain, f"{result}:float", result, parameters, constants),
    ]


def _clipped(
    network: Network, maker: str, source: str, result: str, parameters: list[str], constants: Arrays
) -> onnx.NodeProto:
    """Quantisers drop a ReLU or ReLU6 and let an integer range that starts at 0 do its work. Put it back."""
    if maker in _SIGNED_OPS and parameters[0]:
        scale = _stored(network, parameters[0])
        zero = _stored(network, parameters[1]) if parameters[1] else np.zeros((), np.uint8)
        if zero.size == 1 and zero.dtype.kind in "iu" and zero.item() == np.iinfo(zero.dtype).min:
            top = scale.item() * (np.iinfo(zero.dtype).max - zero.item())
            least, most = f"{result}:least", f"{result}:most"
            constants[least], constants[most] = np.zeros((), np.float32), np.array(top, np.float32)
            return make_node("Clip", [source, least, most], [result])
    return make_node("Identity", [source], [result])


def _without_copies(network: Network) -> Network:
    """In a float network, an Identity or a Cast to float after a product does nothing."""
    names: dict[str, str] = {}
    for node in network.nodes:
        is_idle_cast = node.op_type == "Cast" and network.made_by(node.input[0], "Conv", "MatMul")
        if node.op_type == "Identity" or (is_idle_cast and attributes(node)["to"] == TensorProto.FLOAT):
            names[node.output[0]] = names.get(node.input[0], node.input[0])
    kept = [node for node in network.nodes if node.output[0] not in names]
    ends = {names[name]: name for name in network.outputs if name in names}
    names = {copy: ends.get(source, source) for copy, source in names.items()} | ends
    return network.rebuilt(rewired(node, names) for node in kept)


def _constants_folded(network: Network) -> Network:
    fixed = sorted(network.producer.keys() - network.downstream(network.inputs))
    return network.rebuilt(constants=network.rebuilt(outputs=fixed).runner()({})) if fixed else network


def _folded_into_convolution(
    op_type: str, network: Network, node: onnx.NodeProto, constants: Arrays
) -> list[onnx.NodeProto]:
    """Merge a per-channel Mul or Add into the convolution before it, if that has no bias yet."""
    layer = network.made_by(node.input[0], "Conv") if node.op_type == op_type else None
    if layer is None or len(layer.input) != 2:
        return []
    weights, numbers = network.constant(layer.input[1]), network.constant(node.input[1])
    if weights is None or numbers is None or not _is_per_channel(numbers, len(weights)):
        return []
    numbers, name = np.resize(numbers, len(weights)), f"{node.output[0]}:folded"
    constants[name] = weights * numbers[:, None, None, None] if op_type == "Mul" else numbers
    inputs = [layer.input[0], name] if op_type == "Mul" else [*layer.input, name]
    return [make_node("Conv", inputs, node.output, layer.name, **attributes(layer))]


def _is_per_channel(numbers: NDArray[Any], channels: int) -> bool:
    return numbers.size == 1 or (numbers.size == channels and numbers.shape[-3:] == (channels, 1, 1))
