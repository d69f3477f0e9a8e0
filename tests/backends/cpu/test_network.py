"""The CPU's rearranged graphs, against the prepared network as it is."""

import numpy as np
import onnx
import pytest

from edge_yolo import Detector
from edge_yolo.backends.cpu.network import CpuNetwork
from edge_yolo.backends.cpu.rewrites import plan_for_cpu
from edge_yolo.models.layouts.hints import Hints
from edge_yolo.models.onnx.network import Network
from edge_yolo.models.prepare import prepare
from edge_yolo.ops.boxes import decode_boxes
from tests.export_forms import FRAME, assert_finds, reworked, v8_pairs
from tests.exports import save_export
from tests.real_data import real


@pytest.mark.parametrize("name", ["generated", "yolo11n", "yolo26n"])
def test_late_boxes_are_exact_at_corners_edges_and_in_crowds(name, tmp_path):
    path = save_export(tmp_path / "m.onnx") if name == "generated" else real(f"models/{name}.onnx")
    model = prepare(path, Hints()).model()
    plan, head = plan_for_cpu(model), model.spec.head.resized(160, 256)
    assert [branch.radius for branch in plan.for_candidates.branches] == [2, 2, 2]
    tensor = np.random.default_rng(0).random((1, 3, 160, 256), np.float32)
    expected = {name: values[0] for name, values in Network(model.proto).runner()({"images": tensor}).items()}

    network = CpuNetwork(plan, 1)
    outputs = network.dense(tensor)
    for level in head.levels:
        np.testing.assert_allclose(outputs[level.classes.tensor], expected[level.classes.tensor], atol=1e-3)
    # The finest grid is 20 x 32. The first list leaves the middle level with no candidate.
    for boxes in ([0, 1, 31, 32, 33, 300, 300, 608, 639, head.box_count - 1], range(head.box_count)):
        boxes = np.array(boxes)
        found = decode_boxes(head, outputs | network.late(head, outputs, boxes, False), boxes)
        np.testing.assert_allclose(found, decode_boxes(head, expected, boxes), atol=5e-3)


def test_splits_after_convolutions_are_gone():
    model = prepare(real("models/yolov8n.onnx"), Hints()).model()
    dense = onnx.load_model_from_string(plan_for_cpu(model).dense)
    splits = [sum(node.op_type == "Split" for node in proto.graph.node) for proto in (model.proto, dense)]
    assert splits == [8, 0]


def test_a_gain_and_bias_after_a_relu_become_one_layer(tmp_path):
    def stem(g, x):
        return g.op("Add", g.op("Mul", [1.5], g.op("Relu", g.conv(x, 3, 3, 3))), [-0.25])

    path = reworked(save_export(tmp_path / "plain.onnx"), tmp_path / "m.onnx", stem)
    assert b"BatchNormalization" in plan_for_cpu(prepare(path, Hints()).model()).dense
    with Detector(path, backend="cpu") as detector:
        assert_finds(detector, v8_pairs(path, FRAME[..., ::-1] / 255))
