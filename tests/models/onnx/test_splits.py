"""Splits after convolutions, against the graph as it was."""

import numpy as np
import onnx
import pytest

import edge_yolo
from edge_yolo import Detector
from edge_yolo.backends.cpu import late_branches, rewrites
from edge_yolo.models.layouts.hints import Hints
from edge_yolo.models.onnx.network import Network, float_tensor
from edge_yolo.models.onnx.splits import without_splits
from edge_yolo.models.prepare import prepare
from tests.backends.backends import picture
from tests.exports import Graph, save_export, save_graph
from tests.real_data import real

CHANNELS = 7  # as many as the picture has rows and columns, so that a wrong axis is no error of shape


def per_channel(g, *shape):
    return g.random.uniform(0.5, 1.5, (CHANNELS, *shape))


def plain(g):
    return g.conv("0", 3, CHANNELS, 3)


def silu(g):
    return g.op("Mul", x := plain(g), g.op("Sigmoid", x))


def quantised(g, weights):
    scales, zeros = per_channel(g) / 50, np.zeros(CHANNELS, np.int8)
    values = g.random.integers(-99, 99, (CHANNELS, 3, 1, 1)).astype(np.int8)
    if weights == "float":
        values = g.op("QuantizeLinear", values / 50, scales, zeros, axis=0)
    x = g.op("Conv", "0", g.op("DequantizeLinear", values, scales, zeros, axis=0))
    return g.op("DequantizeLinear", g.op("QuantizeLinear", x, 0.05, np.int8(0)), 0.05, np.int8(0))


REMOVED = {
    "no activation": plain,
    "SiLU": silu,
    "Mish": lambda g: g.op("Mul", x := plain(g), g.op("Tanh", g.op("Softplus", x))),
    "ReLU6": lambda g: g.op("Clip", plain(g), "", 6.0),
    "PReLU": lambda g: g.op("PRelu", plain(g), per_channel(g, 1, 1)),
    "a gain for each column": lambda g: g.op("Mul", per_channel(g), plain(g)),
    "batch norm": lambda g: g.op("BatchNormalization", plain(g), *(per_channel(g) for _ in range(4))),
    "INT8 weights": lambda g: quantised(g, "int8"),
    "weights behind Q/DQ": lambda g: quantised(g, "float"),
}
KEPT = {
    "groups": lambda g: g.op("Conv", plain(g), per_channel(g, 1, 1, 1), group=CHANNELS),
    "a sum of two": lambda g: g.op("Add", plain(g), plain(g)),
    "a softmax": lambda g: g.op("Softmax", plain(g), axis=1),
}


def network_of(tmp_path, layers, sizes, also_whole=False):
    g = Graph(18)
    x = layers(g)
    if sizes:
        parts = g.op("Split", x, sizes, axis=1, outputs=len(sizes))
    else:
        parts = g.op("Split", x, axis=1, num_outputs=2, outputs=2)
    outputs = [g.op("Neg", name) for name in (*parts, *[x] * also_whole)]
    return Network(onnx.load(save_graph(tmp_path / "m.onnx", g, float_tensor("0", [1, 3, 7, 7]), outputs)))


def channel_splits(proto):
    splits = [node for node in proto.graph.node if node.op_type == "Split"]
    return [node for node in splits if onnx.helper.get_node_attr_value(node, "axis") == 1]


@pytest.mark.parametrize("sizes", [None, [1, 4, 2]], ids=["halves", "unequal"])
@pytest.mark.parametrize("layers", REMOVED)
def test_each_part_is_what_the_split_gave(tmp_path, layers, sizes):
    before = network_of(tmp_path, REMOVED[layers], sizes)
    after = without_splits(before)
    assert not channel_splits(after.proto)
    feed = {"0": np.random.default_rng(0).random((1, 3, 7, 7), np.float32)}
    for found, expected in zip(after.runner()(feed).values(), before.runner()(feed).values(), strict=True):
        assert found.shape == expected.shape
        np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("layers", [*KEPT, "read whole too"])
def test_a_split_of_anything_else_stays(tmp_path, layers):
    network = network_of(tmp_path, KEPT.get(layers, silu), None, also_whole=layers not in KEPT)
    assert without_splits(network) is network


def test_tensorrt_gets_no_split_after_a_convolution(tmp_path):
    path = real("models/yolo11n.onnx")
    written = edge_yolo.build(path, tmp_path, onnx_only=True, imgsz=160)
    assert [len(channel_splits(onnx.load(file))) for file in (path, written)] == [9, 0]


def reversed_filters(network):
    name = next(node.input[1] for node in network.nodes if node.op_type == "Conv")
    return network.rebuilt(constants={name: network.constant(name)[::-1]})


@pytest.mark.parametrize("fault", ["a rewrite", "a late branch at the border"])
def test_a_cpu_plan_that_is_wrong_for_this_model_is_neither_run_nor_cached(
    tmp_path, empty_cache, monkeypatch, caplog, fault
):
    path, frame = save_export(tmp_path / "m.onnx"), picture()
    model = prepare(path, Hints()).model()
    assert rewrites.plan_for_cpu(model).for_candidates
    assert "runs as it is" not in caplog.text
    with monkeypatch.context() as patch:
        if fault == "a rewrite":
            patch.setattr(rewrites, "without_splits", reversed_filters)
        else:
            make_node = late_branches.make_node
            patch.setattr(
                late_branches, "make_node", lambda op, *a, **k: make_node(op.replace("Mul", "Max"), *a, **k)
            )
        results = [Detector(path, backend="cpu")(frame)]
    assert "runs as it is" in caplog.text
    results.append(Detector(path, backend="cpu")(frame))
    monkeypatch.setenv("EDGE_YOLO_CACHE", str(tmp_path / "another cache"))
    expected = Detector(path, backend="cpu")(frame)
    assert len(expected)
    for found in results:
        np.testing.assert_allclose(found.xyxy, expected.xyxy, atol=0.01)
