"""A cfg's layers as one network: checked without weights, then written as ONNX."""

import math
from collections.abc import Sequence
from pathlib import Path

import onnx

from edge_yolo.core.errors import ModelError
from edge_yolo.core.head import HeadSpec
from edge_yolo.core.limits import check_network_size
from edge_yolo.core.spec import Size
from edge_yolo.models.darknet.cfg import Section
from edge_yolo.models.darknet.heads import Detection, Head, Region, Yolo, head_spec, require_one_kind
from edge_yolo.models.darknet.layer import Layer
from edge_yolo.models.darknet.learned import Connected, Convolutional, Local
from edge_yolo.models.darknet.routing import Crop, Input, MaxPool, Reorg, Route, Shortcut, Upsample
from edge_yolo.models.darknet.weights import read_weights
from edge_yolo.models.darknet.writer import ACTIVATIONS, Dimensions, Writer
from edge_yolo.models.model import INPUT_NAME

_LAYERS: dict[str, type[Layer]] = {
    "connected": Connected,
    "convolutional": Convolutional,
    "crop": Crop,
    "detection": Detection,
    "dropout": Layer,
    "local": Local,
    "maxpool": MaxPool,
    "region": Region,
    "reorg": Reorg,
    "route": Route,
    "shortcut": Shortcut,
    "upsample": Upsample,
    "yolo": Yolo,
}


class Network:
    def __init__(self, sections: Sequence[Section]) -> None:
        self.layers: list[Layer] = [Input(sections[0], [])]
        check_network_size(sections[0].place("width"), *self.layers[0].shape[1:])
        for section in sections[1:]:
            self.layers.append(_checked_layer(section, self.layers))
        self.heads = [layer for layer in self.layers if isinstance(layer, Head)]
        if not self.heads:
            raise ModelError(
                f"{sections[-1].place()}: the cfg ends with no [detection], [region] or [yolo] layer, so "
                "it is not a detector, or it is cut short. Use a YOLO's whole cfg."
            )
        require_one_kind(self.heads)
        self.size: Size = self.layers[0].shape[1:]
        self.rigid_layer = next((layer for layer in self.layers if layer.rigid), None)
        coarsest = math.lcm(*(layer.stride.numerator for layer in self.layers))
        in_proportion = not (self.rigid_layer or self.size[0] % coarsest or self.size[1] % coarsest)
        self.multiple = coarsest if in_proportion else None

    def write(self, weights: Path) -> tuple[onnx.ModelProto, HeadSpec]:
        shares = read_weights(weights, [(layer.section, layer.parameter_count) for layer in self.layers])
        graph = Writer()
        linear: dict[Layer, str] = {}
        activated: dict[Layer, str] = {}
        read_activated = {
            source for layer in self.layers if not layer.takes_logits for source in layer.sources
        }
        for number, (layer, share) in enumerate(zip(self.layers, shares, strict=True), start=-1):
            graph.scope = f"{layer.section.kind}_{number}" if number >= 0 else "net"
            inputs = [(linear if layer.takes_logits else activated)[source] for source in layer.sources]
            linear[layer] = layer.write(graph, inputs, share)
            if layer in read_activated:
                activated[layer] = ACTIVATIONS[layer.activation](graph, linear[layer])

        outputs = {linear[head]: self._output_shape(head) for head in self.heads}
        spec = head_spec(self.heads, linear, self.size)
        sides = ("height", "width") if self.multiple else self.size
        graph.declare(INPUT_NAME, ("batch", 3, *sides), {name: outputs[name] for name in spec.tensors})
        return graph.proto, spec

    def _output_shape(self, head: Head) -> Dimensions:
        if isinstance(head, Detection):
            return "batch", math.prod(head.shape)
        if self.multiple:
            return "batch", head.shape.channels, f"height/{head.stride}", f"width/{head.stride}"
        return "batch", *head.shape


def _checked_layer(section: Section, earlier: list[Layer]) -> Layer:
    if section.kind not in _LAYERS:
        raise section.error(f"is not a layer that edge-yolo converts. It converts {', '.join(_LAYERS)}.")
    layer = _LAYERS[section.kind](section, earlier)
    section.refuse_unread_options()
    for source in layer.sources:
        if isinstance(source, Head):
            raise section.error(
                f"reads the output of the head at line {source.section.line}. After a head, a [route] must "
                "lead back to an earlier layer."
            )
    return layer
