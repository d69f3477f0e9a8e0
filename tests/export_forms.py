"""Exports as deployers rework them, with other inputs and outputs, and a small DETR in its makers' forms."""

import cv2
import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from tests.exports import WIDTH, Graph, cells_xy, save_graph, trunk
from tests.matching import rows_of, unmatched

SIZE = 96, 128
FRAME = cv2.resize(np.random.default_rng(0).integers(0, 256, (24, 32, 3), np.uint8), SIZE[::-1])
MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
TO_CORNERS = np.array([[1, 0, 1, 0], [0, 1, 0, 1], [-0.5, 0, 0.5, 0], [0, -0.5, 0, 0.5]])
QUERIES = 40


def reworked(path, target, before=None, after=None, takes=None, dtype=TensorProto.FLOAT, metadata=None):
    """`before(g, picture)` makes the old input, and `after(g, *outputs)` the new outputs."""
    old, g = onnx.load(path), Graph(17)
    g.count, picture = 10**6, old.graph.input[0]
    if before:
        picture = helper.make_tensor_value_info("picture", dtype, takes or [1, 3, *SIZE])
        g.nodes.append(helper.make_node("Identity", [before(g, "picture")], ["0"]))
    g.nodes += old.graph.node
    g.weights += old.graph.initializer
    outputs = [output.name for output in old.graph.output]
    return save_graph(target, g, picture, after(g, *outputs) if after else outputs, metadata)


def with_first_layer(path, target, change):
    """`change(filters, biases)` gives new ones."""
    model = onnx.load(path)
    stored = model.graph.initializer[:2]
    for tensor, values in zip(stored, change(*map(numpy_helper.to_array, stored)), strict=True):
        tensor.CopyFrom(numpy_helper.from_array(values.astype(np.float32), tensor.name))
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_value = stored[0].dims[1]
    onnx.save(model, target)
    return target


def planes(pixels):
    return np.atleast_3d(pixels).transpose(2, 0, 1)[None].astype(np.float32)


def run_file(path, *inputs):
    session = onnxruntime.InferenceSession(path)
    return session.run(None, dict(zip((value.name for value in session.get_inputs()), inputs, strict=True)))


def pairs_above(corners, scores, conf=0.2):
    box, class_id = np.nonzero(scores > conf)
    return np.column_stack([corners[box].clip(0, SIZE[::-1] * 2), scores[box, class_id], class_id])


def v8_pairs(path, pixels):
    """Every (box, class) above 0.2 that a decoded YOLOv8 export gives for these H x W x C values."""
    table = run_file(path, planes(pixels))[0][0].T
    return pairs_above(table[:, :4] @ TO_CORNERS, table[:, 4:])


def assert_finds(detector, expected, frame=FRAME, px=0.02, score=1e-4):
    found = detector(frame, conf=0.2, iou=1.0, max_det=30000, multi_label=True)
    assert len(expected) >= 3
    assert unmatched(rows_of(found), expected, px, score) == ([], [])


def save_detr(path, ending, classes=5, metadata=None):
    """ending: table (boxes and scores), rows (box, score, class), logits, softmax (with a last class that
    means nothing), or sized (labels, corners and scores, for the size in a second input)."""
    g, dims = Graph(17), 32
    maps = trunk(g, SIZE, (8, 16), 1, None, False, 1)
    tokens = g.join([g.op("Reshape", g.conv(x, WIDTH, dims), [1, dims, -1]) for x in maps], 2)
    tokens = g.turn(tokens, 0, 2, 1)

    def dense(x, outputs, gain=1.0):
        return g.op("MatMul", x, g.random.normal(0, gain / np.sqrt(dims), (dims, outputs)))

    centred = g.op("Sub", x := dense(tokens, dims), g.op("ReduceMean", x, axes=[-1]))
    variance = g.op("Add", g.op("ReduceMean", g.op("Pow", centred, 2.0), axes=[-1]), 1e-5)
    memory = dense(g.op("Div", centred, g.op("Sqrt", variance)), dims)
    ranks = g.op("Reshape", g.best(dense(memory, classes)), [-1])
    chosen = g.op("TopK", ranks, [QUERIES], outputs=2)[1]
    grids = [(SIZE[0] // stride, SIZE[1] // stride) for stride in (8, 16)]
    centres = np.vstack([(cells_xy(*grid).reshape(-1, 2) + 0.5) / grid[::-1] for grid in grids])
    priors = np.hstack([centres, np.full_like(centres, 0.15)])[None]
    queries = g.op("Relu", dense(g.op("Gather", memory, chosen, axis=1), dims, 2))
    boxes = g.op("Add", g.op("Gather", np.log(priors / (1 - priors)), chosen, axis=1), dense(queries, 4, 0.2))
    boxes = g.op("Sigmoid", boxes)
    logits = g.op(
        "Add", dense(queries, classes), [-2.0] * (classes - 1) + [9.0 if ending == "softmax" else -2.0]
    )
    scores = g.op("Sigmoid", logits)

    best, pair = g.op("TopK", g.op("Flatten", scores), [QUERIES], outputs=2)
    labels, rows = g.op("Mod", pair, classes), g.op("Reshape", g.op("Div", pair, classes), [-1])
    sizes = g.op("Cast", g.op("Tile", "size", [1, 2]), to=TensorProto.FLOAT)
    columns = [g.op("Unsqueeze", x, [2]) for x in (best, g.op("Cast", labels, to=TensorProto.FLOAT))]
    outputs = {
        "table": [g.join([boxes, scores], 2)],
        "rows": [g.join([g.op("Gather", boxes, rows, axis=1), *columns], 2)],
        "sized": [
            labels,
            g.op("Gather", g.op("Mul", g.op("MatMul", boxes, TO_CORNERS), sizes), rows, axis=1),
            best,
        ],
    }.get(ending, [boxes, logits])
    needed = set(outputs)
    for node in reversed(g.nodes):
        needed.update(node.input if needed.intersection(node.output) else ())
    g.nodes = [node for node in g.nodes if needed.intersection(node.output)]
    save_graph(
        path, g, helper.make_tensor_value_info("0", TensorProto.FLOAT, [1, 3, *SIZE]), outputs, metadata
    )
    if ending == "sized":
        model = onnx.load(path)
        model.graph.input.append(helper.make_tensor_value_info("size", TensorProto.INT64, ["N", 2]))
        onnx.save(model, path)
    return path


def detr_pairs(folder, frame=FRAME):
    """From the form that leaves everything to its reader, which shares its weights with the others."""
    table = run_file(save_detr(folder / "table.onnx", "table"), planes(frame[..., ::-1] / 255))[0][0]
    return pairs_above(table[:, :4] @ TO_CORNERS * (SIZE[::-1] * 2), table[:, 4:])
