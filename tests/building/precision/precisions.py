"""What the tests of FP16 and INT8 share."""

import numpy as np
import onnx
from onnx.helper import make_node, tensor_dtype_to_np_dtype
from onnx.numpy_helper import from_array, to_array

from edge_yolo.building.precision.half import halved, with_half_scales
from edge_yolo.building.precision.quantise import input_limits, quantisable, quantised
from edge_yolo.building.precision.ranges import measure
from edge_yolo.core.options import Options
from edge_yolo.models.layouts.hints import gather_hints
from edge_yolo.models.onnx.network import Network
from edge_yolo.models.prepare import prepare

CALIBRATED = 4


def model_in(path, **hints):
    return prepare(path, gather_hints(Options.parse(hints))).model()


def pictures(model, count=2, size=None, batch=1):
    random, picture = np.random.default_rng(0), model.spec.input
    shape = (batch, 3, *(size or picture.size))
    return [random.random(shape, np.float32) * np.float32(255 * picture.scale) for _ in range(count)]


def shapes_of(model):
    return Network(model.proto).traced_shapes((1, 3, *model.spec.input.size))


def in_fp16(model):
    return halved(model, measure(Network(model.proto), pictures(model)).peaks, shapes_of(model))


def in_int8(model):
    model = with_half_scales(model)
    network, shapes = Network(model.proto), shapes_of(model)
    layers = quantisable(model, shapes)
    ranges = measure(network, pictures(model, CALIBRATED), {layer.input[0] for layer in layers})
    return halved(quantised(model, layers, input_limits(network, ranges)), ranges.peaks, shapes).model


def heads(model, picture):
    dtype = tensor_dtype_to_np_dtype(model.proto.graph.input[0].type.tensor_type.elem_type)
    outputs = Network(model.proto).runner()({"images": picture.astype(dtype)})
    return np.concatenate([values.ravel() for values in outputs.values()]).astype(np.float32)


def error(model, original, picture=None):
    """Root mean square, as a share of the original's spread. By default, on a picture not seen before."""
    picture = pictures(original, CALIBRATED + 1)[-1] if picture is None else picture
    expected = heads(original, picture)
    return np.sqrt(np.mean((heads(model, picture) - expected) ** 2)) / expected.std()


def nodes_of(model, op_type):
    return [node for node in model.proto.graph.node if node.op_type == op_type]


def amplify(path, index, gain):
    """Scale the input of one convolution up and its weights down, which in exact arithmetic is no change."""
    proto = onnx.load(path)
    layer = [node for node in proto.graph.node if node.op_type == "Conv"][index]
    weights = next(tensor for tensor in proto.graph.initializer if tensor.name == layer.input[1])
    gain = np.asarray(gain, np.float32).reshape(-1, 1, 1)
    weights.CopyFrom(from_array(to_array(weights) / gain, weights.name))
    proto.graph.initializer.append(from_array(gain, "gain"))
    amplifier = make_node("Mul", [layer.input[0], "gain"], ["amplified"], "amplifier")
    layer.input[0], layer.name = "amplified", "attenuator"
    proto.graph.node.insert(list(proto.graph.node).index(layer), amplifier)
    onnx.save(proto, path)
    return path


class Calibration:
    def __init__(self, name, shape):
        random = np.random.default_rng(0)
        self.feeds = ({name: random.random(shape, np.float32)} for _ in range(CALIBRATED))

    def get_next(self):
        return next(self.feeds, None)


QUANTISERS = ("dynamic", "unsigned", "operators", "per_channel_operators", "symmetric")


def quantise_with_onnxruntime(path, how, shape=(1, 3, 96, 128)):
    """As users do it. Careful ones leave out the tail, whose one scale for pixels and scores ruins it."""
    from onnxruntime.quantization import QuantFormat, QuantType, quantize_dynamic, quantize_static

    output, proto = path.with_name(f"{how}.onnx"), onnx.load(path)
    for index, node in enumerate(proto.graph.node):
        node.name = f"node{index}"
    network = Network(proto)
    trunk = network.upstream(n.output[0] for n in network.nodes if n.op_type == "Conv" and len(n.input) == 3)
    nodes = [node.name for node in network.nodes if node.output[0] in trunk]
    if how == "dynamic":
        quantize_dynamic(proto, output, weight_type=QuantType.QUInt8, nodes_to_quantize=nodes)
        return output
    quantize_static(
        proto,
        output,
        Calibration(network.inputs[0], shape),
        quant_format=QuantFormat.QOperator if "operators" in how else QuantFormat.QDQ,
        per_channel=how in ("symmetric", "per_channel_operators"),
        activation_type=QuantType.QInt8 if how == "symmetric" else QuantType.QUInt8,
        nodes_to_quantize=nodes,
        extra_options={"ActivationSymmetric": how == "symmetric"},
    )
    return output
