"""`doctor --self-test`: builds, checks and times a small model on this machine's own hardware."""

import dataclasses
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from onnx.helper import make_node
from onnx.numpy_helper import to_array

from edge_yolo.backends.gpu.availability import gpu_is_expected, open_device
from edge_yolo.backends.gpu.backend import GpuBackend
from edge_yolo.backends.gpu.engine.builder import BuildOptions
from edge_yolo.backends.gpu.engine.plugin import find_headers
from edge_yolo.building.build import median_ms
from edge_yolo.building.check.compare import compare, faults_in
from edge_yolo.building.check.images import built_in_scenes
from edge_yolo.building.check.observe import observation
from edge_yolo.building.engine import make_engine, make_onnx
from edge_yolo.building.recipe import Recipe
from edge_yolo.core.errors import CheckError, EdgeYoloError, SetupError, one_line
from edge_yolo.core.frame import Frame
from edge_yolo.detector import Detector
from edge_yolo.doctor.installation import Finding
from edge_yolo.media.scene import scene_frames
from edge_yolo.models.darknet.writer import ACTIVATIONS, Writer
from edge_yolo.models.layouts.hints import Hints
from edge_yolo.models.model import Model
from edge_yolo.models.onnx.network import Network, rewired
from edge_yolo.models.prepare import Prepared, prepare
from edge_yolo.ops.nms import pairwise_iou
from edge_yolo.system import machine

_SCENES = 4
_LAPS = 3  # by the last, every slot in flight has been used again, and its CUDA graph replayed
_LEAST_RECALL = 0.8
_TIMED_SIZE = (1080, 1920)
_TIMED_SECONDS = 2.0


class _Case(NamedTuple):
    recipe: Recipe
    timed: bool  # the others are built the quickest way


_CASES = (
    _Case(Recipe("fp32", fit=False, batch=2), timed=False),
    _Case(Recipe("fp16"), timed=True),
    _Case(Recipe("int8"), timed=True),
    _Case(Recipe("fp16", "plugin"), timed=False),
)


def expected_duration() -> str:
    if not gpu_is_expected():
        return "The self-test runs three precisions on the CPU, and may take a minute."
    return (
        f"The self-test builds up to four engines, and may take {15 if machine.is_jetson() else 5} minutes."
    )


def self_test() -> Iterator[Finding]:
    """With no GPU, each precision runs on the CPU instead, and the finding's name says so."""
    on_gpu, prepared, timings = gpu_is_expected(), self_test_model(), []
    for case in _CASES:
        precision, post = case.recipe.precision, case.recipe.post
        name = f"{precision} {post if on_gpu else 'on the CPU'}"
        if post == "plugin":
            if not on_gpu:
                continue
            try:
                find_headers()
            except SetupError as error:  # pip's TensorRT has none, and the default needs none
                yield Finding("plugin", "absent", str(error))
                continue
        try:
            outcome, speed = _run(prepared, case, on_gpu)
        except EdgeYoloError as error:
            yield Finding(name, "problem", one_line(error))
        else:
            yield Finding(name, "ok", outcome)
            timings += [Finding(f"{precision} speed", "ok", speed)] if speed else []
    yield from timings


def _run(prepared: Prepared, case: _Case, on_gpu: bool) -> tuple[str, str | None]:
    with tempfile.TemporaryDirectory() as folder:
        started, fallback = time.monotonic(), None
        if on_gpu:
            path = Path(folder, "demo.engine")
            options = BuildOptions(optimisation_level=None if case.timed else 0)
            with closing(open_device()) as device:
                manifest = make_engine(prepared, case.recipe, device, path, options)
            report, fallback = manifest.check, manifest.fallback
        else:
            path = Path(folder, "demo.onnx")
            report = make_onnx(prepared, case.recipe, path)
        built = f"built in {time.monotonic() - started:.0f} s"
        built += f", only with {fallback}" if fallback else ""
        with Detector(path, backend="tensorrt" if on_gpu else "cpu") as detector:
            outcome = f"{built}; {_find_known_objects(detector)}; {report}"
            return outcome, _speed(detector) if case.timed else None


def _find_known_objects(detector: Detector) -> str:
    """One frame at a time, and then with frames in flight, which must change nothing."""
    frames, truths = zip(*built_in_scenes(_SCENES), strict=True)
    alone = [detector(frame) for frame in frames]
    found = 0
    for truth, seen in zip(truths, alone, strict=True):
        matches = (pairwise_iou(truth.xyxy, seen.xyxy) > 0.5) & (truth.class_id[:, None] == seen.class_id)
        found += int(matches.any(axis=1).sum())
    total, conf = sum(map(len, truths)), detector.settings.conf
    outcome = f"found {found} of {total} known objects"
    if found < total * _LEAST_RECALL:
        raise CheckError(outcome)
    for result, expected in zip(detector.stream(list(frames) * _LAPS), alone * _LAPS, strict=True):
        before, now = ([observation(boxes, {}, conf)] for boxes in (expected, result.detections))
        if faults := faults_in(compare(before, now, conf, "engine"), "fp32"):
            raise CheckError(f"with several frames in flight, {'; '.join(faults)}")
    without_graphs = isinstance(detector.runtime, GpuBackend) and not detector.runtime.uses_graphs
    return f"{outcome}, also with frames in flight{', but with no CUDA graphs' if without_graphs else ''}"


def _speed(detector: Detector) -> str:
    frame, _ = next(scene_frames(count=1, size=_TIMED_SIZE))
    (latency_ms,) = median_ms([detector.runtime], frame, _TIMED_SECONDS)
    started = time.perf_counter()

    def frames() -> Iterator[Frame]:
        yield frame
        while time.perf_counter() - started < _TIMED_SECONDS:
            yield frame

    rate = sum(1 for _ in detector.stream(frames())) / (time.perf_counter() - started)
    return f"1080p frame to boxes in {latency_ms:.2f} ms; {rate:.0f} frames/s in flight; {detector.backend}"


_BOX_AND_OBJECTNESS = 5
_HEADS = 2
_GAIN = 6.0
_SHARPNESS = 2.0  # attention that is spread evenly would hide a wrong product


def self_test_model() -> Prepared:
    """The demo's, with the blocks of recent YOLOs added to its coarsest head.

    The blocks have random weights, and only add to that head's class logits. That is enough for the
    self-check to notice if they are computed wrongly, while the model still finds the demo's objects.
    """
    demo = prepare("demo", Hints())
    network = Network(demo.model().proto)
    level = demo.spec.head.levels[-1]
    head = network.producer[level.classes.tensor]
    features = head.input[0]
    outputs, channels = network.initializers[head.input[1]].dims[:2]
    is_class = np.arange(outputs) % (outputs // len(level.anchors_px)) >= _BOX_AND_OBJECTNESS
    added = _Layers()
    block = added.attention(added.split_block(features, channels), channels)
    change = added.conv(block, channels, outputs, gain=_GAIN * is_class.reshape(-1, 1, 1, 1))
    nodes = [
        *(rewired(node, {head.output[0]: "demo's head"}) for node in network.nodes),
        *added.proto.graph.node,
        make_node("Add", ["demo's head", change], head.output),
    ]
    constants = {tensor.name: to_array(tensor) for tensor in added.proto.graph.initializer}
    model = Model(network.rebuilt(nodes, constants=constants).proto, demo.spec)
    return dataclasses.replace(demo, onnx=model.to_bytes(), digest=f"{demo.digest} for the self-test")


class _Layers(Writer):
    def __init__(self) -> None:
        super().__init__()
        self.scope = "added"
        self._random = np.random.RandomState(0)  # its stream is the same in every NumPy

    def split_block(self, x: str, channels: int) -> str:
        """Split, Add and Concat, as in YOLOv8 and all since."""
        half = channels // 2
        kept, worked = self._split(self._silu(self.conv(x, channels, channels)), 2, axis=1)
        summed = self.node("Add", worked, self._silu(self.conv(worked, half, half, kernel=3)))
        return self._silu(self.conv(self.node("Concat", kept, worked, summed, axis=1), 3 * half, channels))

    def attention(self, x: str, channels: int) -> str:
        """Over all cells, as in YOLOv10, YOLO11 and YOLO26."""
        projected = self.conv(x, channels, 3 * channels, gain=_SHARPNESS)
        together = self.reshape(projected, 0, _HEADS, 3 * channels // _HEADS, -1)
        queries, keys, values = self._split(together, 3, axis=2)
        products = self.node("MatMul", self.node("Transpose", queries, perm=[0, 1, 3, 2]), keys)
        scale = self.floats((channels / _HEADS) ** -0.5)
        weights = self.node("Softmax", self.node("Mul", products, scale), axis=-1)
        mixed = self.node("MatMul", values, self.node("Transpose", weights, perm=[0, 1, 3, 2]))
        return self.node("Add", x, self.node("Reshape", mixed, self.node("Shape", x)))

    def conv(self, x: str, inputs: int, outputs: int, kernel: int = 1, gain: Any = 1.4) -> str:
        spread = gain / np.sqrt(inputs * kernel**2)
        weights = self._random.normal(size=(outputs, inputs, kernel, kernel)) * spread
        return self.node("Conv", x, self.floats(weights), pads=[kernel // 2] * 4)

    def _split(self, x: str, count: int, axis: int) -> list[str]:
        parts = [f"{x}/{index}" for index in range(count)]
        self.proto.graph.node.append(make_node("Split", [x], parts, axis=axis))
        return parts

    def _silu(self, x: str) -> str:
        return ACTIVATIONS["swish"](self, x)
