"""Small ONNX files with random weights, laid out as each trainer's exporter lays out its own.

The tails are written from the published formulas and use nothing of edge_yolo, so running a file whole
gives an independent answer. Tensors have numbers for names, and there is no metadata unless asked for.
"""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

ANCHORS = [
    [10, 13, 16, 30, 33, 23],
    [30, 61, 62, 45, 59, 119],
    [116, 90, 156, 198, 373, 326],
    [40, 9, 7, 50, 90, 80],
]
WIDTH = 8


class Graph:
    def __init__(self, opset, seed=0, constant_nodes=False):
        self.opset, self.constant_nodes = opset, constant_nodes
        self.nodes, self.weights, self.count = [], [], 0
        self.random = np.random.default_rng(seed)

    def name(self):
        self.count += 1
        return str(self.count)

    def constant(self, value):
        value = np.asarray(value)
        tensor = numpy_helper.from_array(
            value.astype(np.float32) if value.dtype.kind == "f" else value, self.name()
        )
        if self.constant_nodes:
            self.nodes.append(helper.make_node("Constant", [], [tensor.name], value=tensor))
        else:
            self.weights.append(tensor)
        return tensor.name

    def op(self, kind, *inputs, outputs=1, **attributes):
        names = [self.name() for _ in range(outputs)]
        inputs = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        self.nodes.append(helper.make_node(kind, inputs, names, **attributes))
        return names[0] if outputs == 1 else names

    def conv(self, x, inputs, outputs, kernel=1, stride=1, gain=1.7, bias=0.0):
        weights = self.random.normal(0, gain / np.sqrt(inputs * kernel**2), (outputs, inputs, kernel, kernel))
        weights -= weights.mean(axis=(1, 2, 3), keepdims=True)
        biases = self.random.normal(0, 0.1, outputs) + bias
        return self.op("Conv", x, weights, biases, strides=[stride] * 2, pads=[kernel // 2] * 4)

    def block(self, x, inputs=WIDTH, stride=1, gain=1.9):
        x = self.conv(x, inputs, WIDTH, 3, stride, gain)
        return self.op("Mul", x, self.op("Sigmoid", x))

    def cut(self, x, start, stop, axis):
        return self.op("Slice", x, [start], [stop], [axis])

    def turn(self, x, *order):
        return self.op("Transpose", x, perm=order)

    def join(self, parts, axis):
        return self.op("Concat", *parts, axis=axis)

    def best(self, x):
        """The maximum along the last axis, which is kept."""
        return self.op("ReduceMax", x, [-1]) if self.opset >= 18 else self.op("ReduceMax", x, axes=[-1])


def save_export(
    path,
    family="yolov8",
    *,
    ending="decoded",
    classes=3,
    size=(96, 128),
    strides=(8, 16, 32),
    batch=1,
    opset=17,
    attention=None,
    resize_by_size=False,
    constant_nodes=False,
    half=False,
    metadata=None,
    seed=0,
):
    """family: yolov2, yolov3, yolov4, yolov5, yolox, yolov8 or yolo26.

    ending: decoded, raw, nms, agnostic_nms, efficient_nms, top_k, or odd (a tail that no family has).
    attention: None, "whole" as in YOLO11, "area" as in YOLO12, or "positions", which ties it to its size.
    """
    g = Graph(opset, seed, constant_nodes)
    maps = trunk(g, size, strides, batch, attention, resize_by_size, 1 / 255 if family == "yolox" else 1)
    grids = [(size[0] // stride, size[1] // stride, stride) for stride in strides]
    heads = {"yolox": _yolox, "yolov8": _distances, "yolo26": _distances}.get(family, _anchored)
    outputs = heads(g, family, maps, grids, classes, batch, ending)
    if ending in ("nms", "agnostic_nms", "efficient_nms", "top_k"):
        outputs = selected(g, outputs[0], family, classes, ending)
    kind = TensorProto.FLOAT
    if half:
        kind = TensorProto.FLOAT16
        for tensor in g.weights:
            if tensor.data_type == TensorProto.FLOAT and list(tensor.dims) not in ([0], [4]):  # not Resize's
                tensor.CopyFrom(
                    numpy_helper.from_array(numpy_helper.to_array(tensor).astype("f2"), tensor.name)
                )
    return save_graph(path, g, helper.make_tensor_value_info("0", kind, [batch, 3, *size]), outputs, metadata)


def save_graph(path, g, picture, outputs, metadata=None):
    graph = helper.make_graph(
        g.nodes, "g", [picture], [onnx.ValueInfoProto(name=n) for n in outputs], g.weights
    )
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", g.opset)])
    helper.set_model_props(model, metadata or {})
    onnx.save(model, path)
    return path


def trunk(g, size, strides, batch, attention, resize_by_size, input_scale):
    x, stride, maps = g.block("0", 3, 2, gain=8 * input_scale), 2, {}
    while stride < strides[-1]:
        x, stride = g.block(x, stride=2), stride * 2
        rows, columns = size[0] // stride, size[1] // stride
        if attention == "area" and stride == strides[-1] // 2:
            x = _attend(g, x, batch, rows, columns, areas=4)
        elif attention == "whole" and stride == strides[-1]:
            x = _attend(g, x, batch, rows, columns, areas=1)
        elif attention == "positions" and stride == strides[-1]:
            x = g.op("Add", x, g.random.normal(0, 0.1, (1, WIDTH, rows, columns)))
        maps[stride] = x
    for stride in strides[-2::-1]:
        nothing = np.zeros(0)
        target = (nothing, [batch, WIDTH, size[0] // stride, size[1] // stride])
        larger = g.op("Resize", x, nothing, *(target if resize_by_size else [[1.0, 1.0, 2.0, 2.0]]))
        x = maps[stride] = g.block(g.join([larger, maps[stride]], 1), 2 * WIDTH)
    return [g.block(maps[stride]) for stride in strides]


def _attend(g, x, batch, rows, columns, areas):
    cells = rows * columns
    tokens = g.turn(g.op("Reshape", x, [batch, WIDTH, cells]), 0, 2, 1)
    tokens = g.op("Reshape", tokens, [batch * areas, cells // areas, WIDTH])
    weights = g.op("Softmax", g.op("MatMul", tokens, g.turn(tokens, 0, 2, 1)), axis=2)
    mixed = g.op("Reshape", g.op("MatMul", weights, tokens), [batch, rows, columns, WIDTH])
    return g.op("Add", x, g.turn(mixed, 0, 3, 1, 2))


def cells_xy(rows, columns):
    return np.stack(np.meshgrid(np.arange(columns), np.arange(rows)), -1).astype(float)


def _anchored(g, family, maps, grids, classes, batch, ending):
    values, parts = 5 + classes, []
    gains = {"yolov4": [1.2, 1.1, 1.05], "yolov5": [2.0] * 4}.get(family, [1.0] * 4)
    for x, (rows, columns, stride), anchors, gain in zip(maps, grids, ANCHORS, gains, strict=False):
        x = g.conv(x, WIDTH, 3 * values, bias=np.tile([0, 0, -0.5, -0.5, -1.0] + [0] * classes, 3))
        x = g.turn(g.op("Reshape", x, [batch, 3, values, rows, columns]), 0, 1, 3, 4, 2)
        if ending != "raw":
            squashed = g.op("Sigmoid", x)
            shift = g.op("Sub", g.op("Mul", g.cut(squashed, 0, 2, 4), gain), (gain - 1) / 2)
            centre = g.op("Mul", g.op("Add", shift, cells_xy(rows, columns)), float(stride))
            if family == "yolov5":
                extent = g.op(
                    "Pow", g.op("Mul", g.cut(squashed, 2, 4, 4), 2.0), 3.0 if ending == "odd" else 2.0
                )
            else:
                extent = g.op("Exp", g.cut(x, 2, 4, 4))
            extent = g.op("Mul", extent, np.reshape(anchors, (3, 1, 1, 2)).astype(float))
            scores = (
                g.op("Softmax", g.cut(x, 5, values, 4), axis=4)
                if family == "yolov2"
                else g.cut(squashed, 5, values, 4)
            )
            x = g.op(
                "Reshape", g.join([centre, extent, g.cut(squashed, 4, 5, 4), scores], 4), [batch, -1, values]
            )
        parts.append(x)
    return parts if ending == "raw" else [g.join(parts, 1)]


def _yolox(g, family, maps, grids, classes, batch, ending):
    parts = []
    for x in maps:
        objectness, scores = (g.op("Sigmoid", g.conv(x, WIDTH, width, bias=-0.5)) for width in (1, classes))
        level = g.join([g.conv(x, WIDTH, 4, gain=0.5, bias=0.5), objectness, scores], 1)
        parts.append(g.op("Reshape", level, [batch, 5 + classes, -1]))
    return [g.turn(g.join(parts, 2), 0, 2, 1)]


def _distances(g, family, maps, grids, classes, batch, ending):
    bins = 16 if family == "yolov8" else 1
    slope = np.tile(np.arange(16) * -0.6, 4) if bins > 1 else 1.5
    boxes = [g.conv(g.block(g.block(x)), WIDTH, 4 * bins, gain=0.5, bias=slope) for x in maps]
    scores = [g.conv(g.block(x), WIDTH, classes, bias=-2.0) for x in maps]
    if ending == "raw":
        return [*boxes, *scores]
    sides = g.join([g.op("Reshape", x, [batch, 4 * bins, -1]) for x in boxes], 2)
    if bins > 1:
        weights = g.op("Softmax", g.turn(g.op("Reshape", sides, [batch, 4, bins, -1]), 0, 1, 3, 2), axis=3)
        mean = g.op("Conv", g.turn(weights, 0, 3, 1, 2), np.arange(16.0).reshape(1, 16, 1, 1))
        sides = g.op("Reshape", mean, [batch, 4, -1])
    centres = np.vstack([cells_xy(rows, columns).reshape(-1, 2) for rows, columns, _ in grids]).T
    centres += 0.25 if ending == "odd" else 0.5
    low, high = g.op("Sub", centres, g.cut(sides, 0, 2, 1)), g.op("Add", centres, g.cut(sides, 2, 4, 1))
    box = g.join([g.op("Div", g.op("Add", low, high), 2.0), g.op("Sub", high, low)], 1)
    box = g.op("Mul", box, np.concatenate([np.full(r * c, float(stride)) for r, c, stride in grids]))
    logits = g.join([g.op("Reshape", x, [batch, classes, -1]) for x in scores], 2)
    return [g.join([box, g.op("Sigmoid", logits)], 1)]


def selected(g, table, family, classes, ending):
    """Only as far as the operator that selects; IoU 0.5, score 0.3, at most 50."""
    if family == "yolov5":
        scores = g.op("Mul", g.cut(table, 5, 5 + classes, 2), g.cut(table, 4, 5, 2))
    else:
        table = g.turn(table, 0, 2, 1)
        scores = g.cut(table, 4, 4 + classes, 2)
    boxes = g.cut(table, 0, 4, 2)
    if ending == "efficient_nms":
        fields = {"iou_threshold": 0.5, "score_threshold": 0.3, "max_output_boxes": 50, "box_coding": 1}
        return g.op("EfficientNMS_TRT", boxes, scores, outputs=4, **fields)
    best, label = g.best(scores), g.op("Cast", g.op("ArgMax", scores, axis=2), to=TensorProto.FLOAT)
    if ending == "top_k":
        kept = g.op("TopK", g.op("Reshape", best, [-1]), [50], outputs=2)[1]
    else:
        apart = (
            g.op("Add", boxes, g.op("Mul", label, [4096.0, 4096.0, 0.0, 0.0])) if ending == "nms" else boxes
        )
        triples = g.op(
            "NonMaxSuppression", apart, g.turn(best, 0, 2, 1), [50], [0.5], [0.3], center_point_box=1
        )
        kept = g.op("Gather", triples, 2, axis=1)
    return [g.op("Gather", part, kept, axis=1) for part in (boxes, best, label)]
