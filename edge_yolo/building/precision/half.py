"""FP16 written into the graph. A layer stays FP32 unless FP16 holds all that it reads and writes."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import onnx
from onnx import TensorProto
from onnx.helper import make_node

from edge_yolo.building.precision.ranges import element_types
from edge_yolo.core.errors import ModelError
from edge_yolo.core.spec import ModelSpec
from edge_yolo.models.model import INPUT_NAME, Model
from edge_yolo.models.onnx.heads import feature_maps
from edge_yolo.models.onnx.network import QDQ, Arrays, Network, Shape, reads, rewired

# Other pictures reach higher than the measured ones, and a partial sum can exceed its total.
_HEADROOM = 4
_LARGEST = float(np.finfo(np.float16).max) / _HEADROOM
_SMALLEST = float(np.finfo(np.float16).smallest_normal)
_HALF_SCALES_OPSET = 19  # before it, Q/DQ take and give FP32 only

# Sums over many values, powers and whatever is unknown are left out, and so stay FP32.
_HALF_OPS = {
    "Conv", "ConvTranspose", "Gemm", "MatMul", "BatchNormalization",
    "Add", "Sub", "Mul", "Div", "Max", "Min",
    "Clip", "Elu", "HardSigmoid", "HardSwish", "LeakyRelu", "Mish", "PRelu", "Relu", "Sigmoid", "Softmax",
    "Erf", "Gelu", "Softplus", "Tanh",
    "AveragePool", "GlobalAveragePool", "MaxPool", "Resize",
    "Concat", "DepthToSpace", "Expand", "Flatten", "Gather", "Identity", "Pad", "Reshape", "Slice",
    "SpaceToDepth", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze",
}  # fmt: skip


class Halved(NamedTuple):
    model: Model
    out_of_range: list[str]  # the layers that stay FP32 because FP16 could not hold their values


def layer_name(node: onnx.NodeProto) -> str:
    return str(node.name or node.output[0])


def is_halved(model: Model) -> bool:
    return any(tensor.data_type == TensorProto.FLOAT16 for tensor in model.proto.graph.initializer)


def with_half_scales(model: Model) -> Model:
    """The same model at an opset in which Q/DQ may be FP16."""
    if Network(model.proto).opset >= _HALF_SCALES_OPSET:
        return model
    try:
        proto = onnx.version_converter.convert_version(model.proto, _HALF_SCALES_OPSET)
    except (RuntimeError, onnx.version_converter.ConvertError) as error:
        raise ModelError(
            f"INT8 needs opset {_HALF_SCALES_OPSET}, to which this model cannot be converted ({error}). "
            f"Export it at opset {_HALF_SCALES_OPSET} or later, or use --precision fp16."
        ) from None
    proto.ir_version = max(proto.ir_version, 9)
    network = Network(proto)
    constants = network.constant_nodes()
    # The converter's shape inference writes its own names for the outputs' free dimensions.
    return Model(network.rebuilt(outputs=model.proto.graph.output, constants=constants).proto, model.spec)


def halved(model: Model, peaks: Mapping[str, float], shapes: Mapping[str, Shape]) -> Halved:
    """The input and outputs take the type of the layers next to them. Q/DQ need `with_half_scales` first."""
    network = Network(model.proto)
    floats = {name for name, kind in element_types(network).items() if kind == TensorProto.FLOAT}
    unfit = {name for name, peak in peaks.items() if not peak <= _LARGEST} | _unfit_constants(network, floats)
    trunk = _trunk(network, shapes, model.spec) - _layer_norms(network)
    wanted, out_of_range = set(), []
    for node in network.nodes:
        if not (node.op_type in QDQ or (node.op_type in _HALF_OPS and trunk.intersection(node.output))):
            continue
        if unfit.isdisjoint(_data_tensors(node, floats)):
            wanted.add(node.output[0])
        elif node.op_type not in QDQ:
            out_of_range.append(layer_name(node))
    proto = _converted(network, floats, _with_their_qdq(network, wanted))
    return Halved(Model(proto, model.spec), out_of_range)


def _trunk(network: Network, shapes: Mapping[str, Shape], spec: ModelSpec) -> set[str]:
    """The tensors up to the raw heads. What follows them is decoding, in pixels, which FP16 would round."""
    dense = network.learned.intersection(network.results_of("Gemm", "MatMul"))
    if spec.head.queries:
        # Rounded scores would tie and pick other queries, and the decoder refines boxes and samples at them.
        rankings = network.of_type("TopK")
        dense -= network.upstream((node.input[0] for node in rankings), stops=network.learned)
        dense -= network.downstream((node.output[1] for node in rankings), through_shapes=False)
    ends = [*feature_maps(network, shapes, spec.input.size), *dense]
    return network.upstream(ends) & network.pixel_dependent


def _layer_norms(network: Network) -> set[str]:
    """Before opset 17 they are spelt out. Their means and roots are FP32, and so are the steps between."""
    steps = {"Sub": "ReduceMean", "Add": "ReduceMean", "Div": "Sqrt"}
    return {
        node.output[0]
        for node in network.of_type(*steps)
        if any(network.made_by(name, steps[node.op_type]) for name in node.input)
    }


def _data_tensors(node: onnx.NodeProto, floats: set[str]) -> list[str]:
    """The inputs and outputs that have the layer's own type. A Resize's scales are FP32 whatever that is."""
    inputs = node.input[:1] if node.op_type == "Resize" else node.input
    return [name for name in (*inputs, *node.output) if name in floats]


def _unfit_constants(network: Network, floats: set[str]) -> set[str]:
    """Too large, or so small throughout that they would lose most of their digits."""
    scales = {node.input[1] for node in network.of_type(*QDQ)}
    unfit = set()
    for name in floats & network.initializers.keys():
        values = np.abs(onnx.numpy_helper.to_array(network.initializers[name]))
        peak = values.max(initial=0)
        if name in scales:  # each one matters, and stands for values up to 128 times itself
            fits = peak * 128 <= _LARGEST and np.allclose(
                values.astype(np.float16), values, rtol=0.01, atol=0
            )
        else:
            fits = peak == 0 or _SMALLEST <= peak <= _LARGEST
        if not fits:
            unfit.add(name)
    return unfit


def _with_their_qdq(network: Network, wanted: set[str]) -> set[str]:
    """A Cast between a Q, its DQ and their layer would stop their fusion, so they share a type."""
    links = [
        (node.output[0], user.output[0])
        for node in network.of_type(*QDQ)
        for user in network.consumers[node.output[0]]
        if user.op_type != "Shape"
    ]
    while mixed := {name for link in links if len(wanted.intersection(link)) == 1 for name in link}:
        wanted = wanted - mixed
    return wanted


def _half(name: str) -> str:
    return f"{name}:fp16"


def _converted(network: Network, floats: set[str], wanted: set[str]) -> onnx.ModelProto:
    """Every float tensor gets a twin of the other type; the sweep removes the twins that nothing reads."""
    half_input = all(
        node.output[0] in wanted or node.op_type == "Shape" for node in network.consumers[INPUT_NAME]
    )
    born_half = {INPUT_NAME} if half_input else set()
    nodes = [_twin(INPUT_NAME, half_input)]
    for node in network.nodes:
        copy = rewired(node, {})
        if node.output[0] in wanted:
            born_half.update(floats.intersection(node.output))
            copy = rewired(node, {name: _half(name) for name in _data_tensors(node, floats)})
        elif node.op_type == "Shape" and node.input[0] in born_half:
            copy.input[0] = _half(node.input[0])
        nodes += [copy, *(_twin(name, name in born_half) for name in node.output if name in floats)]

    read = {name for node in nodes for name in reads(node)}
    constants: Arrays = {
        _half(name): onnx.numpy_helper.to_array(tensor).astype(np.float16)
        for name, tensor in network.initializers.items()
        if _half(name) in read
    }
    # The model's ends keep their names, so there the FP32 twin is the one to be renamed.
    ends = born_half & {INPUT_NAME, *network.outputs}
    names = {_half(name): name for name in ends} | {name: f"{name}:fp32" for name in ends}
    proto = network.rebuilt([rewired(node, names) for node in nodes], constants=constants).proto
    for value in (*proto.graph.input, *proto.graph.output):
        if value.name in ends:
            value.type.tensor_type.elem_type = TensorProto.FLOAT16
    return proto


def _twin(name: str, from_half: bool) -> onnx.NodeProto:
    if from_half:
        return make_node("Cast", [_half(name)], [name], to=TensorProto.FLOAT)
    return make_node("Cast", [name], [_half(name)], to=TensorProto.FLOAT16)
