"""Networks that give one score for each class of the whole picture."""

import math

import msgspec
import numpy as np
import onnx
from msgspec.structs import replace
from onnx.helper import make_node

from edge_yolo.core.errors import ModelError
from edge_yolo.core.head import BoxRule, Field, HeadSpec, Level, ScoreRule
from edge_yolo.core.limits import MAX_CLASSES
from edge_yolo.core.settings import Settings
from edge_yolo.core.spec import InputSpec, ModelSpec
from edge_yolo.models.layouts.hints import Hints
from edge_yolo.models.layouts.metadata import Metadata, literal, with_metadata
from edge_yolo.models.onnx.fit import freed
from edge_yolo.models.onnx.network import Network, Shape, declared_dims
from edge_yolo.models.onnx.source import PlainExport, Reading

CLASSIFIER_SIZE = 224, 224

_SCORES = "head0"
_BEST_FIVE = Settings(conf=0, max_det=5, multi_label=True)
_ACTIVATIONS = {"Softmax": ScoreRule.SOFTMAX, "LogSoftmax": ScoreRule.SOFTMAX, "Sigmoid": ScoreRule.SIGMOID}
# YOLOv1 also gives one row of numbers, and has none of these.
_TELLING_OPS = {"AveragePool", "GlobalAveragePool", "GlobalMaxPool", "ReduceMean", *_ACTIVATIONS}
_STORED_KEYS = ("scale", "mean", "std", "resize", "crop_pct", "interpolation")
_ULTRALYTICS = Hints(scale=1 / 255, resize="crop", crop_pct=1.0, interpolation="bilinear")


def is_classifier(proto: onnx.ModelProto, metadata: Metadata, hints: Hints) -> bool:
    if task := hints.task or metadata.get("task"):
        return task == "classify"
    if len(proto.graph.output) != 1 or hints.family:
        return False
    dims = declared_dims(proto.graph.output[0])
    is_row = len(dims) == 2 or (len(dims) == 4 and dims[2:] == [1, 1])
    # Rows of finished boxes have two dimensions too.
    ops = {node.op_type for node in proto.graph.node}
    return is_row and bool(ops & _TELLING_OPS) and ops.isdisjoint(("NonMaxSuppression", "TopK", "NonZero"))


def read_classifier(source: PlainExport, input_shape: Shape) -> Reading:
    """Its head is one box of no size with many labels, which the detectors' decoders and checks all serve."""
    network, count, rule, proof = _scores(source, input_shape)
    nodes = [*network.nodes, make_node("Reshape", [network.outputs[0], "classifier:shape"], [_SCORES])]
    target = np.array([-1, count, 1, 1], np.int64)
    network = network.rebuilt(nodes, outputs=[_SCORES], constants={"classifier:shape": target})
    shapes = network.traced_shapes(input_shape)
    free = freed(network, shapes, math.gcd(*input_shape[2:], 32))
    level = Level(1, 1, (1.0, 1.0), ((0.0, 0.0),), Field(_SCORES, 0, 0, 0, 1), Field.planar(_SCORES, 1))
    spec = ModelSpec(
        "generic",
        InputSpec(input_shape[2], input_shape[3], batchable=free.batchable),
        HeadSpec((level,), count, BoxRule.CORNERS, rule, nms=False, classifier=True),
        defaults=_BEST_FIVE,
        evidence=(proof,),
    )
    return Reading(free.network, shapes, _with_input(with_metadata(spec, source.metadata), source))


def _scores(source: PlainExport, input_shape: Shape) -> tuple[Network, int, ScoreRule, str]:
    """The network up to its logits if it has any, the class count, the rule, and how that is known."""
    network = source.network
    probes = source.probed(network, input_shape)
    shapes = [values.shape for values in probes[0].values()]
    if len(shapes) > 1 or not 1 <= math.prod(shapes[0]) == max(shapes[0], default=1) <= MAX_CLASSES:
        listed = ", ".join("x".join(map(str, shape)) for shape in shapes)
        raise ModelError(
            f"{source.path}: a classifier gives one row of scores for a picture, and this gives {listed}. "
            "Export it with that output alone, or correct the spec's 'task:'."
        )
    count = math.prod(shapes[0])
    scores = network.origin(network.outputs[0], "Cast", "Flatten", "Identity", "Reshape", "Squeeze")
    if last := network.made_by(scores, *_ACTIVATIONS):
        proof = f"The graph ends in a {last.op_type} of {count} classes, which is cut and done in FP32."
        return network.rebuilt(outputs=[last.input[0]]), count, _ACTIVATIONS[last.op_type], proof
    rows = np.array([outputs[network.outputs[0]].ravel() for outputs in probes], np.float64)
    if rows.min() >= 0 and np.allclose(rows.sum(axis=1), 1, atol=0.02):
        return network, count, ScoreRule.PRODUCT, f"On probe pictures, the {count} outputs are probabilities."
    rule = ScoreRule.SOFTMAX if count > 1 else ScoreRule.SIGMOID
    return network, count, rule, f"The {count} outputs are taken for logits, and get a {rule.value}."


def _with_input(spec: ModelSpec, source: PlainExport) -> ModelSpec:
    """A wrong mean gives confident wrong classes, so it is never guessed. A guessed crop is announced."""
    hints, facts = _stated(source), source.facts
    if not (hints.scale or hints.mean or hints.std or facts.scale):
        raise ModelError(
            f"{source.path}: this is a classifier, and its file does not say how it takes its pixels. Write "
            f"that in {source.path.stem}.spec.yaml beside it, and pass that file to --spec; --then finds it "
            "there. A timm model's config.json will do. For torchvision's ImageNet models, the lines are:\n"
            "  task: classify\n  mean: [0.485, 0.456, 0.406]\n  std: [0.229, 0.224, 0.225]\n"
            "  crop_pct: 0.875\n  interpolation: bilinear\n"
            "For pixels from 0 to 1, write 'scale: 0.00392157' in place of mean and std."
        )
    if not facts.resize:
        resize = hints.resize or "crop"
        guesses = [
            *["the largest centre crop"] * (not (hints.resize or hints.crop_pct)),
            *["bilinear resizing"] * (not hints.interpolation),
        ]
        if guesses:
            spec = spec.noting(
                f"Input: {' and '.join(guesses)} assumed, as neither {source.path.name} nor a spec says. "
                "'resize:', 'crop_pct:' and 'interpolation:' in a spec set them.",
                notice=True,
            )
        sampling = {"crop_pct": hints.crop_pct or 1.0, "interpolation": hints.interpolation or "bilinear"}
        spec = replace(spec, input=replace(spec.input, resize=resize, **sampling))
        hints = replace(hints, resize=resize)
    return source._replace(hints=hints).with_input(spec)


def _stated(source: PlainExport) -> Hints:
    """The spec's word, then the metadata's. Ultralytics is known by its 'task', and has one way."""
    metadata, hints = source.metadata, source.hints
    stored = {key: literal(metadata, key) or metadata[key] for key in _STORED_KEYS if key in metadata}
    try:
        from_file = msgspec.convert(stored, Hints, strict=False)
    except msgspec.ValidationError as error:
        raise ModelError(f"{source.path}: in its metadata, {str(error).replace('$.', '')}.") from None
    for known in (from_file, *[_ULTRALYTICS] * (metadata.get("task") == "classify")):
        settled = ["scale"] if hints.mean or hints.std or source.facts.scale else []
        missing = (key for key in _STORED_KEYS if getattr(hints, key) is None and key not in settled)
        hints = replace(hints, **{key: getattr(known, key) for key in missing})
    return hints
