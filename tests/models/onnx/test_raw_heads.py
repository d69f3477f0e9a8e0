"""Exports that end in raw heads, against the decoded export of the same weights."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from edge_yolo import Detector, InputError
from edge_yolo.models.layouts.hints import Hints
from edge_yolo.models.prepare import prepare
from tests.export_forms import FRAME, SIZE, assert_finds, pairs_above, planes, reworked, run_file, v8_pairs
from tests.exports import ANCHORS, WIDTH, Graph, cells_xy, save_export, save_graph, trunk
from tests.matching import assert_same_shapes
from tests.task_exports import save_task_export

RGB = FRAME[..., ::-1] / 255
V5 = f"family: yolov5\nanchors: {ANCHORS[:3]}\n"


def opened(path, spec):
    path.with_suffix(".yaml").write_text(f"version: 1\n{spec}")
    return Detector(path, backend="cpu", spec=path.with_suffix(".yaml"), fit=False)


def rockchips(g, *heads):
    scores = [g.op("Sigmoid", head) for head in heads[3:]]
    sums = [g.op("Clip", g.op("ReduceSum", level, [1]), 0.0, 1.0) for level in scores]
    return [output for level in zip(heads[:3], scores, sums, strict=True) for output in level]


def joined(g, *heads):
    return [g.join(level, 1) for level in zip(heads[:3], heads[3:], strict=True)]


@pytest.mark.parametrize(("after", "classes"), [(None, 80), (joined, 3), (rockchips, 3), (rockchips, 64)])
def test_yolov8s_heads_need_no_spec(tmp_path, after, classes):
    raw = save_export(tmp_path / "raw.onnx", ending="raw", classes=classes)
    with Detector(reworked(raw, tmp_path / "m.onnx", after=after), backend="cpu") as detector:
        assert_finds(detector, v8_pairs(save_export(tmp_path / "whole.onnx", classes=classes), RGB))


def test_branches_that_could_each_be_the_classes(tmp_path):
    path = save_export(tmp_path / "m.onnx", ending="raw", classes=32)
    with pytest.raises(InputError, match="'classes: 32' or 'classes: 64'"):
        prepare(path, Hints())
    assert prepare(path, Hints(classes=32)).spec.head.bins == 16
    with pytest.raises(InputError, match=r"could be the classes\. Export it"):
        prepare(save_export(path, ending="raw", classes=64), Hints(classes=64))


def save_one_convolution_a_level(path, strides, bins, in_one):
    """As NanoDet and PicoDet have it: activated scores, then each side's bins."""
    g, levels = Graph(13), []
    maps = trunk(g, SIZE, strides[:3], 1, None, False, 1)
    for x in maps + [g.block(maps[-1], stride=2) for _ in strides[3:]]:
        x = g.turn(g.op("Reshape", g.conv(x, WIDTH, 3 + 4 * bins, bias=-1.5), [1, 3 + 4 * bins, -1]), 0, 2, 1)
        levels.append([g.op("Sigmoid", g.cut(x, 0, 3, 2)), g.cut(x, 3, 999, 2)])
    outputs = (
        [g.join([g.join(level, 2) for level in levels], 1)]
        if in_one
        else [x for pair in levels for x in pair]
    )
    return save_graph(path, g, helper.make_tensor_value_info("0", TensorProto.FLOAT, [1, 3, *SIZE]), outputs)


@pytest.mark.parametrize(
    ("family", "strides", "bins", "in_one", "origin"),
    [
        ("nanodet", (8, 16, 32), 8, False, 0.5),
        ("picodet", (8, 16, 32, 64), 8, False, 0.5),  # 96 pixels make two cells of 64
        ("nanodet-plus", (8, 16, 32, 64), 8, True, 0.0),
        ("yolov8", (8, 16, 32), 11, True, 0.5),
    ],
)
def test_other_numbers_of_bins(tmp_path, family, strides, bins, in_one, origin):
    path = save_one_convolution_a_level(tmp_path / "m.onnx", strides, bins, in_one)
    outputs = [values[0] for values in run_file(path, planes(RGB))]
    table = outputs[0] if in_one else np.hstack([np.vstack(outputs[::2]), np.vstack(outputs[1::2])])
    weights = np.exp(table[:, 3:].reshape(-1, 4, bins))
    sides = weights @ np.arange(bins) / weights.sum(axis=2)
    grids = [cells_xy(-(-SIZE[0] // stride), SIZE[1] // stride).reshape(-1, 2) for stride in strides]
    points, units = np.vstack(grids) + origin, np.repeat(strides, list(map(len, grids)))[:, None]
    corners = np.hstack([points - sides[:, :2], points + sides[:, 2:]]) * units
    stated = "" if bins == 8 else f"family: {family}\n"
    with opened(path, f"{stated}channels: rgb\nscale: {1 / 255}") as detector:
        assert_finds(detector, pairs_above(corners, table[:, :3]))
    assert detector.spec.family == family


def without_tail(path, target):
    """The same file, ending where each level's channels are still one grid."""
    model = onnx.load(path)
    turned = {node.input[0] for node in model.graph.node if node.op_type == "Transpose"}
    heads = [
        node.input[0] for node in model.graph.node if node.op_type == "Reshape" and node.output[0] in turned
    ]
    return reworked(path, target, after=lambda g, _: heads)


@pytest.mark.parametrize(("kind", "shape"), [("face5", [5, 2]), ("pose7", [5, 3]), ("pose8", [5, 3])])
def test_keypoints(tmp_path, kind, shape):
    whole, raw = save_task_export(tmp_path / "whole.onnx", kind), tmp_path / "m.onnx"
    if kind == "pose8":
        save_task_export(raw, kind, ending="raw")
        with pytest.raises(InputError, match="kpt_shape"):
            prepare(raw, Hints())
    else:
        without_tail(whole, raw)
    spec = f"kpt_shape: {shape}\n{V5 if kind != 'pose8' else ''}"
    with opened(raw, spec) as detector, Detector(whole, backend="cpu") as proven:
        assert_same_shapes(detector(FRAME), proven(FRAME))


def save_anchored(path, biases, squashed=False):
    g = Graph(13)
    maps = trunk(g, SIZE, (8, 16, 32), 1, None, False, 1)
    heads = [g.conv(x, WIDTH, 3 * len(biases), gain=0.5, bias=np.tile(biases, 3)) for x in maps]
    heads = [g.op("Sigmoid", head) for head in heads] if squashed else heads
    return save_graph(path, g, helper.make_tensor_value_info("0", TensorProto.FLOAT, [1, 3, *SIZE]), heads)


@pytest.mark.parametrize("stated", ["", "classes: 11", "task: detect"])
def test_landmarks_are_not_taken_for_classes(tmp_path, stated):
    path = save_anchored(tmp_path / "m.onnx", [0, 0, 0, 0, -6, *[0] * 10, 4])
    with pytest.raises(InputError, match=r"6 of 11 classes in every box.*kpt_shape"):
        opened(path, V5 + stated)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (f"family: yolov5\nanchors: {ANCHORS[2::-1]}", "largest anchors come first"),
        (
            f"family: yolov5\nanchors: {(np.array(ANCHORS[:3]) / [[8], [16], [32]]).tolist()}",
            "Give them in pixels",
        ),
        ("anchors: yolov3", "squashes its boxes' sizes"),
    ],
)
def test_a_spec_that_cannot_be_this_heads_is_refused(tmp_path, spec, message):
    with pytest.raises(InputError, match=message):
        opened(save_anchored(tmp_path / "m.onnx", [0] * 8, squashed=True), spec)


def with_pooling(path, class_bias):
    """A decoded one-class YOLOv5 export that pools as YOLOv7 does."""
    model = onnx.load(save_export(path, "yolov5", classes=1))
    nodes = list(model.graph.node)
    strided = next(node for node in nodes[1:] if node.op_type == "Conv")
    pool = helper.make_node("MaxPool", strided.input[:1], ["pooled"], kernel_shape=[2, 2], strides=[2, 2])
    strided.input[0] = "pooled"
    next(attribute for attribute in strided.attribute if attribute.name == "strides").ints[:] = [1, 1]
    model.graph.node.append(pool)
    for tensor in model.graph.initializer:
        if list(tensor.dims) == [18]:
            biases = onnx.numpy_helper.to_array(tensor) + np.tile([0, 0, 0, 0, 0, class_bias], 3).astype("f4")
            tensor.CopyFrom(onnx.numpy_helper.from_array(biases, tensor.name))
    onnx.save(model, path)
    return path


@pytest.mark.parametrize(("class_bias", "spec"), [(9, ""), (0, "family: yolov5"), (0, "family: yolov7")])
def test_pooling_does_not_decide_how_a_lone_class_is_scored(tmp_path, class_bias, spec):
    path = with_pooling(tmp_path / "m.onnx", class_bias)
    if spec:
        with pytest.raises(InputError, match="'family: yolov5' or 'family: yolov7'"):
            prepare(path, Hints())
    table = run_file(path, planes(RGB))[0][0]
    corners = np.hstack([table[:, :2] - table[:, 2:4] / 2, table[:, :2] + table[:, 2:4] / 2])
    with opened(path, spec) as detector:
        assert_finds(
            detector, pairs_above(corners, table[:, 4:5] * (1 if "7" in spec else table[:, 5:])), score=1e-5
        )
