"""The self-test's model: the demo's, with the blocks of recent YOLOs added to its coarsest head.

The blocks have random weights, and only add to that head's class logits. That is enough for the self-check to
notice if they are computed wrongly, while the model still finds the demo's objects.
"""

import dataclasses
from typing import Any

import numpy as np
import onnx
from onnx.helper import make_node

from edge_yolo.models.layouts.hints import Hints
from edge_yolo.models.model import Model
from edge_yolo.models.onnx.network import Arrays, Network, rewired
from edge_yolo.models.prepare import Prepared, prepare

_BOX_AND_OBJECTNESS = 5
_HEADS = 2
_GAIN = 6.0
_SHARPNESS = 2.0  # attention that is spread evenly would hide a wrong product


def self_test_model() -> Prepared:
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
        *added.nodes,
        make_node("Add", ["demo's head", change], head.output),
    ]
    model = Model(network.rebuilt(nodes, constants=added.constants).proto, demo.spec)
    return dataclasses.replace(demo, onnx=model.to_bytes(), digest=f"{demo.digest} for the self-test")


class _Layers:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: Arrays = {}
        self._random = np.random.RandomState(0)  # its stream is the same in every NumPy

    def split_block(self, x: str, channels: int) -> str:
        """Split, Add and Concat, as in YOLOv8 and all since."""
        half = channels // 2
        kept, worked = self.ops("Split", 2, self._silu(self.conv(x, channels, channels)), axis=1)
        summed = self.op("Add", worked, self._silu(self.conv(worked, half, half, kernel=3)))
        return self._silu(self.conv(self.op("Concat", kept, worked, summed, axis=1), 3 * half, channels))

    def attention(self, x: str, channels: int) -> str:
        """Over all cells, as in YOLOv10, YOLO11 and YOLO26."""
        rows = self._constant(np.array([0, _HEADS, 3 * channels // _HEADS, -1], np.int64))
        together = self.op("Reshape", self.conv(x, channels, 3 * channels, gain=_SHARPNESS), rows)
        queries, keys, values = self.ops("Split", 3, together, axis=2)
        products = self.op("MatMul", self.op("Transpose", queries, perm=[0, 1, 3, 2]), keys)
        scale = self._constant(np.array((channels / _HEADS) ** -0.5, np.float32))
        weights = self.op("Softmax", self.op("Mul", products, scale), axis=-1)
        mixed = self.op("MatMul", values, self.op("Transpose", weights, perm=[0, 1, 3, 2]))
        return self.op("Add", x, self.op("Reshape", mixed, self.op("Shape", x)))

    def conv(self, x: str, inputs: int, outputs: int, kernel: int = 1, gain: Any = 1.4) -> str:
        spread = gain / np.sqrt(inputs * kernel**2)
        weights = (self._random.normal(size=(outputs, inputs, kernel, kernel)) * spread).astype(np.float32)
        return self.op("Conv", x, self._constant(weights), pads=[kernel // 2] * 4)

    def op(self, kind: str, *inputs: str, **attributes: Any) -> str:
        return self.ops(kind, 1, *inputs, **attributes)[0]

    def ops(self, kind: str, count: int, *inputs: str, **attributes: Any) -> list[str]:
        outputs = [f"added/{len(self.nodes)}/{kind}/{index}" for index in range(count)]
        self.nodes.append(make_node(kind, inputs, outputs, **attributes))
        return outputs

    def _silu(self, x: str) -> str:
        return self.op("Mul", x, self.op("Sigmoid", x))

    def _constant(self, values: np.ndarray[Any, Any]) -> str:
        name = f"added/constant/{len(self.constants)}"
        self.constants[name] = values
        return name
