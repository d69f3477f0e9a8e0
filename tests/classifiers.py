"""Small classifiers, and what their trainers' own code would make of a picture."""

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper
from PIL import Image

from tests.exports import WIDTH, Graph

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
TIMM = {"mean": MEAN, "std": STD, "crop_pct": 0.875, "interpolation": "bicubic"}
ULTRALYTICS = {"author": "Ultralytics", "task": "classify", "channels": 3}
COLOURS = ("red", "green", "blue")


def _save(path, g, scores, classes, side, metadata):
    graph = helper.make_graph(
        g.nodes,
        "classifier",
        [helper.make_tensor_value_info("0", TensorProto.FLOAT, [1, 3, side, side])],
        [helper.make_tensor_value_info(scores, TensorProto.FLOAT, [1, classes])],
        g.weights,
    )
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    helper.set_model_props(model, {key: str(value) for key, value in (metadata or {}).items()})
    onnx.save(model, path)
    return path


def save_classifier(path, ending=None, metadata=None, classes=12):
    """Random weights, 64 pixels a side, and a batch of one baked into its Reshape."""
    g = Graph(17)
    features = g.block(g.block(g.block("0", 3, 2), stride=2), stride=2)
    row = g.op("Reshape", g.op("GlobalMaxPool", features), [1, WIDTH])
    scores = g.op("Gemm", row, g.random.normal(0, 0.6, (WIDTH, classes)), g.random.normal(0, 0.1, classes))
    if ending == "spelt out":
        powers = g.op("Exp", scores)
        scores = g.op("Div", powers, g.op("ReduceSum", powers, [1]))
    elif ending:
        scores = g.op(ending, scores)
    return _save(path, g, scores, classes, 64, metadata)


def save_colour_classifier(path):
    """It names the strongest colour."""
    g = Graph(17)
    logits = g.op("Conv", g.op("GlobalAveragePool", "0"), 6 * np.eye(3).reshape(3, 3, 1, 1))
    scores = g.op("Softmax", g.op("Flatten", logits))
    return _save(path, g, scores, 3, 16, ULTRALYTICS | {"names": dict(enumerate(COLOURS))})


def centre_crop(bgr, side, crop_pct=1.0, interpolation="bilinear"):
    """RGB, as torchvision's Resize and CenterCrop give it."""
    image, short = Image.fromarray(bgr[..., ::-1].copy()), int(side / crop_pct)
    width, height = (int(short * length / min(image.size)) for length in image.size)
    kernel = Image.Resampling[interpolation.upper()]
    # Columns first. Left to itself, Pillow picks the order by its version and the picture's shape.
    whole = np.asarray(image.resize((width, image.height), kernel).resize((width, height), kernel))
    top, left = round((height - side) / 2), round((width - side) / 2)
    return whole[top : top + side, left : left + side]


def own_outputs(path, bgr, mean=0.0, std=1.0, **sampling):
    pixels = (centre_crop(bgr, 64, **sampling) / 255 - mean) / std
    session = onnxruntime.InferenceSession(path)
    return session.run(None, {"0": pixels.transpose(2, 0, 1)[None].astype(np.float32)})[0][0]
