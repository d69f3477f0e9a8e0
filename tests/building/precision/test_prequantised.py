from collections import Counter

import numpy as np
import onnx
import pytest
from onnx.helper import make_node

from edge_yolo.building.precision.prequantised import (
    dequantised,
    is_quantised,
    suits_tensorrt,
    with_float_biases,
)
from edge_yolo.core.errors import ModelError
from edge_yolo.models.model import Model
from edge_yolo.models.onnx.loading import normalised
from edge_yolo.models.onnx.network import Network, float_tensor
from tests.building.precision.precisions import (
    QUANTISERS,
    error,
    model_in,
    nodes_of,
    quantise_with_onnxruntime,
)
from tests.exports import WIDTH, Graph, save_export, save_graph


def as_model(path, like):
    """The file as it is, but for its input's name."""
    return Model(normalised(onnx.load(path), path)[0].proto, like.spec)


@pytest.mark.parametrize("how", QUANTISERS)
def test_recovered_floats_are_the_network_that_was_quantised(tmp_path, how):
    path = save_export(tmp_path / "m.onnx", "yolov8", ending="raw", attention="whole")
    original = as_model(path, model_in(save_export(tmp_path / "like.onnx")))
    rounded = as_model(quantise_with_onnxruntime(path, how), original)
    floats = dequantised(rounded)
    assert is_quantised(rounded) and not is_quantised(floats)
    assert suits_tensorrt(rounded) == (how == "symmetric")
    assert error(floats, original) < error(rounded, original)
    got, wanted = Network(floats.proto), Network(original.proto)
    for layer in nodes_of(floats, "Conv"):
        was = onnx.load(path).graph.node[int(layer.name.removeprefix("node").removesuffix("_quant"))]
        weights, biases = map(wanted.constant, was.input[1:])
        half_step = np.abs(weights).max() / 254
        np.testing.assert_allclose(got.constant(layer.input[1]), weights, atol=half_step * 1.01)
        np.testing.assert_allclose(got.constant(layer.input[2]), biases, atol=half_step)
    kinds = (Counter(node.op_type for node in model.proto.graph.node) for model in (floats, original))
    assert next(kinds) == next(kinds)


@pytest.mark.parametrize("how", ["unsigned", "operators"])
def test_a_relu_that_the_quantiser_dropped_comes_back(tmp_path, how):
    g = Graph(17)
    head = g.conv(g.op("Relu", g.conv("0", 3, WIDTH, 3)), WIDTH, 4)
    path = save_graph(tmp_path / "m.onnx", g, float_tensor("0", [1, 3, 96, 128]), [head])
    original = as_model(path, model_in(save_export(tmp_path / "like.onnx")))
    rounded = as_model(quantise_with_onnxruntime(path, how), original)
    assert not nodes_of(rounded, "Relu")
    assert error(dequantised(rounded), original) < 0.02


def test_float_biases_change_nothing_else(tmp_path):
    rounded = model_in(quantise_with_onnxruntime(save_export(tmp_path / "m.onnx"), "symmetric"))
    kept = with_float_biases(rounded)
    assert nodes_of(kept, "QuantizeLinear") == nodes_of(rounded, "QuantizeLinear")
    assert all(layer.input[2] in Network(kept.proto).initializers for layer in nodes_of(kept, "Conv"))
    assert error(kept, rounded) < 1e-4


def test_an_unknown_integer_operator_is_named_with_the_way_out(tmp_path):
    model = model_in(save_export(tmp_path / "m.onnx"))
    model.proto.graph.node.append(make_node("QLinearWhere", ["images"], ["x"], domain="com.microsoft"))
    with pytest.raises(ModelError, match=r"uses QLinearWhere.*float export.*--backend cpu"):
        dequantised(model)
