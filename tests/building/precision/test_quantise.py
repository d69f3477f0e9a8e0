import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from edge_yolo.building.precision.half import with_half_scales
from edge_yolo.building.precision.quantise import input_limits
from edge_yolo.building.precision.ranges import element_types, measure
from edge_yolo.models.model import Model
from edge_yolo.models.onnx.network import Network, float_tensor
from edge_yolo.models.onnx.session import open_session
from tests.building.precision.precisions import (
    amplify,
    error,
    heads,
    in_int8,
    model_in,
    nodes_of,
    pictures,
    quantise_with_onnxruntime,
)
from tests.exports import WIDTH, Graph, save_export, save_graph


def relu():
    graph = helper.make_graph(
        [helper.make_node("Relu", ["images"], ["y"])], "g", [float_tensor("images")], [float_tensor("y")]
    )
    return Network(helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]))


def per_pixel(model):
    return heads(model, pictures(model, size=(32, 32))[0]).size / 32**2


def onnxruntime_error(model, folder):
    """What ONNX Runtime's own symmetric per-channel quantiser loses on the same model."""
    onnx.save(with_half_scales(model).proto, folder / "float.onnx")
    return error(
        Model(onnx.load(quantise_with_onnxruntime(folder / "float.onnx", "symmetric")), model.spec), model
    )


@pytest.mark.parametrize("optimise", [False, True])
def test_fp16_qdq_round_to_nearest_on_every_onnx_runtime(optimise):
    proto = onnx.parser.parse_model(
        """<ir_version: 9, opset_import: ["": 19]> g (float16[N] x) => (float16[N] y) <int8 zero = {0}> {
            q = QuantizeLinear(x, scale, zero)
            y = DequantizeLinear(q, scale, zero)
        }"""
    )
    proto.graph.initializer.append(onnx.numpy_helper.from_array(np.array(2, np.float16), "scale"))
    session = open_session(proto.SerializeToString(), optimise=optimise)
    assert session.run(None, {"x": np.float16([1.5, -1.5, 3, 5, 999])})[0].tolist() == [2, -2, 4, 4, 254]


def test_peaks_are_magnitudes_over_all_pictures():
    ranges = measure(relu(), [np.float32([[1, -7]]), np.float32([[3, 0]])])
    assert (ranges.pictures, ranges.peaks) == (2, {"images": 7, "y": 3})


def test_the_clipping_limit_is_as_good_as_a_search_over_the_values_themselves():
    values = np.random.default_rng(0).laplace(size=(1, 300_000)).astype(np.float32)
    values[0, 1] = 25

    def cost(limit):
        return np.mean((np.clip(np.rint(values / limit * 127), -127, 127) * limit / 127 - values) ** 2)

    limit = input_limits(relu(), measure(relu(), [values] * 7, ["images"]))["images"]
    assert cost(limit) < 1.03 * min(map(cost, np.linspace(4, 25, 60))) < 0.9 * cost(25)


def test_memory_does_not_grow_with_the_number_of_pictures():
    def most_bytes(count):
        tracemalloc.start()
        measure(
            relu(), (np.full((3, 128, 128), index, np.float32) for index in range(count)), ["images", "y"]
        )
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert most_bytes(300) < 1.1 * most_bytes(5)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("yolov5", {"opset": 11}),
        ("yolov3", {"opset": 12}),
        ("yolov8", {"attention": "area"}),
        ("yolo26", {"opset": 20}),
    ],
)
def test_qdq_are_symmetric_fp16_and_only_before_convolutions(tmp_path, family, options):
    model = model_in(save_export(tmp_path / "m.onnx", family, **options))
    small = in_int8(model)
    network = Network(small.proto)
    for layer in nodes_of(small, "Conv"):
        if layer.output[0] in network.outputs:
            assert network.constant(layer.input[1]).dtype == np.float16
            continue
        picture, weights = (network.producer[name] for name in layer.input[:2])
        integers, scales, zeros = map(network.constant, weights.input)
        assert network.producer[picture.input[0]].op_type == "QuantizeLinear"
        assert network.constant(picture.input[2]) == np.int8(0) and not zeros.any()
        assert (integers.dtype, scales.dtype, scales.shape) == (np.int8, np.float16, (len(integers),))
        assert (np.abs(integers).max(axis=(1, 2, 3)) == 127).all()
        assert "QuantizeLinear" not in [user.op_type for user in network.consumers[layer.output[0]]]
    assert not nodes_of(small, "Cast")
    assert heads(small, pictures(model, size=(64, 160), batch=2)[0]).size == 2 * 64 * 160 * per_pixel(model)
    # Shared scales cost a little, and two roundings of one network differ by chance.
    assert error(small, model) < 1.2 * onnxruntime_error(model, tmp_path)


@pytest.mark.parametrize("family", ["yolov5", "yolov8"])
def test_a_kept_tail_with_its_pixels_and_scores_stays_fp32(tmp_path, family):
    model = model_in(save_export(tmp_path / "m.onnx", family, ending="odd"))
    small = in_int8(model)
    network = Network(small.proto)
    tail = network.downstream(node.output[0] for node in nodes_of(small, "Reshape"))
    types = element_types(network)
    assert nodes_of(small, "QuantizeLinear") and set(network.outputs) <= tail
    assert {types[name] for name in tail} == {TensorProto.FLOAT}


@pytest.fixture
def residual(tmp_path):
    """A bottleneck whose input is also concatenated with its output, as in YOLOv8."""
    g = Graph(17)
    x = g.block(g.block(g.block("0", 3, 2, gain=8), stride=2), stride=2)
    joined = g.join([x, g.op("Add", x, g.block(g.block(x), gain=6))], 1)
    head = g.conv(g.block(joined, 2 * WIDTH), WIDTH, 3 * 8)
    spec = tmp_path / "spec.yaml"
    spec.write_text("family: yolov3\nanchors: [[10, 13, 16, 30, 33, 23]]\n")
    return model_in(save_graph(tmp_path / "m.onnx", g, float_tensor("0", [1, 3, 64, 64]), [head]), spec=spec)


def test_a_skip_is_quantised_and_shares_its_scale_with_the_concatenation(residual):
    small = in_int8(residual)
    network = Network(small.proto)
    skip, branch = (network.producer[name] for name in nodes_of(small, "Add")[0].input)
    assert (skip.op_type, branch.op_type) == ("DequantizeLinear", "Mul")
    (after,) = network.consumers[nodes_of(small, "Concat")[0].output[0]]
    assert network.constant(after.input[1]) == network.constant(skip.input[1])
    assert len({network.constant(node.input[1]).item() for node in nodes_of(small, "QuantizeLinear")}) == 5


def test_a_layer_that_would_overflow_is_fp32_together_with_its_qdq(tmp_path):
    model = model_in(amplify(save_export(tmp_path / "m.onnx"), 2, 1e4))
    small = in_int8(model)
    network = Network(small.proto)
    layer = next(node for node in network.nodes if node.name == "attenuator")
    assert [network.producer[name].op_type for name in layer.input[:2]] == ["DequantizeLinear"] * 2
    assert element_types(network)[layer.input[0]] == TensorProto.FLOAT
    assert error(small, model) < 0.08


def test_dead_channels_and_layers_give_no_zero_scale(tmp_path):
    model = model_in(amplify(save_export(tmp_path / "m.onnx"), 2, 1))
    for tensor in model.proto.graph.initializer:
        if tensor.name == "gain" or len(tensor.dims) == 4:
            values = onnx.numpy_helper.to_array(tensor).copy()
            values[0] = 0
            tensor.CopyFrom(onnx.numpy_helper.from_array(values, tensor.name))
    small = in_int8(model)
    network = Network(small.proto)
    assert min(network.constant(node.input[1]).min() for node in nodes_of(small, "DequantizeLinear")) > 0
    assert error(small, model) < 0.08
