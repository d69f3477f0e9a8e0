"""What every Darknet layer has. Making one checks its section; no weights are needed until `write`."""

from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from edge_yolo.models.darknet.cfg import Section
from edge_yolo.models.darknet.weights import Parameters
from edge_yolo.models.darknet.writer import ACTIVATIONS, Writer


class LayerShape(NamedTuple):
    channels: int
    height: int
    width: int

    def __str__(self) -> str:
        return "x".join(map(str, self))


class Layer:
    """By itself it passes its input on, which is what [dropout] does outside training."""

    parameter_count = 0
    activation = "linear"
    rigid = ""  # why this layer ties the network to the cfg's size, if it does
    takes_logits = False  # it reads its source from before the activation

    def __init__(self, section: Section, earlier: Sequence["Layer"]) -> None:
        """`earlier` begins with the input, so Darknet's layer n is earlier[n + 1]."""
        self.section = section
        self.sources: list[Layer] = list(earlier[-1:])
        self.shape: LayerShape = earlier[-1].shape if earlier else LayerShape(0, 0, 0)  # of the output
        self.stride: Fraction = earlier[-1].stride if earlier else Fraction(1)  # in input pixels
        self.configure(earlier)
        if min(self.shape) < 1:
            raise section.error(f"gives an empty output, {self.shape}. Check its size, stride and padding.")

    def configure(self, earlier: Sequence["Layer"]) -> None:
        """Read the options. `shape` and `stride` begin as the previous layer's."""

    def write(self, graph: Writer, inputs: list[str], parameters: Parameters) -> str:
        """Add the nodes up to the activation. Every tensor between layers is NCHW."""
        return inputs[0]

    def read_activation(self, default: str) -> None:
        self.activation = self.section.text("activation", default)
        if self.activation not in ACTIVATIONS:
            raise self.section.error(
                f"has the activation {self.activation!r}. edge-yolo converts {', '.join(ACTIVATIONS)}.",
                "activation",
            )

    def read_references(self, key: str, earlier: Sequence["Layer"]) -> list["Layer"]:
        layers = earlier[1:]
        numbers = self.section.whole_numbers(key)
        for number in numbers:
            if not -len(layers) <= number < len(layers):
                raise self.section.error(
                    f"is layer {len(layers)}, counting from 0, so {key}={number} is not an earlier layer.",
                    key,
                )
        return [layers[number] for number in numbers]

    def slide(self, channels: int, window: int, step: int, total_padding: int) -> None:
        """Take the shape that a sliding window gives."""
        height, width = ((side + total_padding - window) // step + 1 for side in self.shape[1:])
        self.shape, self.stride = LayerShape(channels, height, width), self.stride * step
        if not -step <= total_padding - window < 0:
            self.rigid = "has padding that puts its grid out of proportion to the input"
