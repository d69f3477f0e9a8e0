"""YOLOv5's model YAML: the layers that it describes, once the depth and width multiples are applied."""

import math
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any

import msgspec

from edge_yolo.core.errors import InputError, ModelError
from edge_yolo.core.files import PathLike
from edge_yolo.core.limits import MAX_LAYERS
from edge_yolo.core.spec import Size
from edge_yolo.core.yaml_files import read_yaml
from edge_yolo.models.layouts.families import Anchors, paired_anchors

# Modules whose first argument is a channel count that the width multiple scales, each with the position
# of its stride among the arguments, if it has one.
_WIDENED: dict[str, int | None] = {
    **dict.fromkeys(("Conv", "DWConv", "GhostConv", "GhostBottleneck", "MixConv2d", "CrossConv"), 2),
    **dict.fromkeys(("Focus", "nn.Conv2d", "nn.ConvTranspose2d", "DWConvTranspose2d"), 2),
    **dict.fromkeys(("Bottleneck", "BottleneckCSP", "C3", "C3TR", "C3SPP", "C3Ghost", "C3x", "SPP", "SPPF")),
}
_SHAPE_KEEPING = ("Concat", "nn.BatchNorm2d", "nn.ZeroPad2d")
_HEADS = ("Detect", "Segment")
_MAX_STRIDE = 1024

_Count = Annotated[int, msgspec.Meta(gt=0, lt=1_000_000)]
_Positive = Annotated[float, msgspec.Meta(gt=0, lt=1e6)]
_Row = tuple[int | list[int], _Count, str, list[Any]]


class _Document(msgspec.Struct):
    nc: _Count
    depth_multiple: _Positive
    width_multiple: _Positive
    anchors: _Count | Annotated[list[list[_Positive]], msgspec.Meta(min_length=1)]
    backbone: list[_Row]
    head: Annotated[list[_Row], msgspec.Meta(min_length=1)]
    channel_multiple: _Count = 8
    ch: _Count = 3

    @property
    def anchors_per_cell(self) -> int:
        return self.anchors if isinstance(self.anchors, int) else len(self.anchors[0]) // 2

    @property
    def head_channels(self) -> int:
        return self.anchors_per_cell * (self.nc + 5)


@dataclass(frozen=True)
class Layer:
    sources: tuple[int, ...]  # layer numbers from 0; -1 is the image
    repeats: int
    module: str
    arguments: tuple[Any, ...]  # as in the file, but for a leading channel count, which is scaled
    channels: int
    stride: int  # input pixels for each cell of this layer's output


@dataclass(frozen=True)
class Architecture:
    path: Path
    classes: int
    layers: tuple[Layer, ...]  # the last is the head
    strides: tuple[int, ...]  # finest first
    anchors_per_cell: int
    anchors: Anchors | None  # None: the file gives only their number, and training finds them

    def box_count(self, size: Size) -> int:
        multiple = max(layer.stride for layer in self.layers)
        height, width = size
        if min(size) < multiple or height % multiple or width % multiple:
            raise InputError(f"imgsz is {height}x{width}; {self.path} needs multiples of {multiple}.")
        return sum((height // stride) * (width // stride) for stride in self.strides) * self.anchors_per_cell

    def as_document(self, size: Size) -> dict[str, Any]:
        """What `describe` says, for JSON."""
        return {
            "family": "yolov5",
            "classes": self.classes,
            "imgsz": f"{size[0]}x{size[1]}",
            "strides": self.strides,
            "anchors": self.anchors and [[side for pair in level for side in pair] for level in self.anchors],
            "boxes": self.box_count(size),
            "layers": msgspec.to_builtins(self.layers),
        }

    def describe(self, size: Size) -> str:
        """Plain text: a table of the layers at this input size, then the levels and the box count."""
        height, width = size
        boxes = self.box_count(size)
        lines = [f"{'':>3}  {'from':<16}{'repeats':>7}  {'module':<16}{'output':<16}arguments"]
        for number, layer in enumerate(self.layers):
            sources = ", ".join("image" if source < 0 else str(source) for source in layer.sources)
            grid = "" if layer.module in _HEADS else f"x{height // layer.stride}x{width // layer.stride}"
            lines.append(
                f"{number:>3}  {sources:<16}{layer.repeats:>7}  {layer.module:<16}"
                f"{f'{layer.channels}{grid}':<16}{', '.join(map(str, layer.arguments))}"
            )
        lines.append("")
        for level, stride in enumerate(self.strides):
            anchors = f"{self.anchors_per_cell}, left for training to find"
            if self.anchors:
                anchors = ", ".join(f"{across:g}x{down:g}" for across, down in self.anchors[level])
            lines.append(f"stride {stride}: grid {height // stride}x{width // stride}, anchors {anchors}")
        lines.append(f"{boxes:,} boxes at {height}x{width}, {self.classes} classes")
        return "\n".join(lines)


def read_architecture(path: PathLike) -> Architecture:
    path = Path(path)
    try:
        document = msgspec.convert(read_yaml(path), _Document, strict=False)
    except msgspec.ValidationError as error:
        raise ModelError(
            f"{path}: not a YOLOv5 model YAML: {error}. It needs nc, depth_multiple, width_multiple, "
            "anchors, and backbone and head rows of [from, repeats, module, arguments]."
        ) from None
    layers: list[Layer] = []
    for row in document.backbone + document.head:
        try:
            layers.append(_layer(row, layers, document))
        except ValueError as error:
            raise ModelError(f"{path}, layer {len(layers)} {list(row)}: {error}.") from None
    if layers[-1].module not in _HEADS:
        raise ModelError(f"{path}: the last layer is {layers[-1].module}; it must be Detect or Segment.")
    strides = tuple(sorted(layers[source].stride for source in layers[-1].sources))
    anchors = _anchors(path, document, len(strides))
    return Architecture(path, document.nc, tuple(layers), strides, document.anchors_per_cell, anchors)


def _layer(row: _Row, earlier: list[Layer], document: _Document) -> Layer:
    given, repeats, module, arguments = row
    sources = _sources(given, earlier, document.head_channels)
    image = Layer((), 1, "image", (), document.ch, 1)
    inputs = [earlier[source] if source >= 0 else image for source in sources]
    repeats = max(round(repeats * document.depth_multiple), 1) if repeats > 1 else 1
    if max(repeats, len(earlier) + 1) > MAX_LAYERS:
        raise ValueError(f"it is past the limit of {MAX_LAYERS:,} layers")
    if module in _HEADS:
        if not earlier:
            raise ValueError("a head cannot be the first layer")
        return Layer(sources, 1, module, tuple(arguments), document.head_channels, inputs[0].stride)
    if len({layer.stride for layer in inputs}) > 1:
        raise ValueError(f"it joins layers of different strides, {[layer.stride for layer in inputs]}")

    channels = sum(layer.channels for layer in inputs)
    if module in _WIDENED:
        channels = _widened(arguments[0] if arguments else None, document)
        arguments = [channels, *arguments[1:]]
    step = _step(module, arguments)
    if module in ("Contract", "Expand"):
        channels = int(channels * step**2)
    stride = inputs[0].stride * step**repeats
    if stride > _MAX_STRIDE or stride.denominator != 1:
        raise ValueError(f"its stride must come to a whole number of pixels, from 1 to {_MAX_STRIDE}")
    return Layer(sources, repeats, module, tuple(arguments), channels, int(stride))


def _sources(given: int | list[int], earlier: list[Layer], head_channels: int) -> tuple[int, ...]:
    numbers = [given] if isinstance(given, int) else given
    if not numbers:  # the first release's Detect reads every layer that is as wide as a head
        numbers = [number for number, layer in enumerate(earlier) if layer.channels == head_channels]
    sources = tuple(number if number >= 0 else len(earlier) + number for number in numbers)
    if not sources or not all((0 if earlier else -1) <= source < len(earlier) for source in sources):
        raise ValueError("'from' must name earlier layers")
    return sources


def _widened(channels: Any, document: _Document) -> int:
    if str(channels).replace(" ", "") in (str(document.head_channels), "na*(nc+5)"):
        return document.head_channels
    if not isinstance(channels, int) or channels < 1:
        raise ValueError(f"its first argument is {channels!r}; it must be a channel count")
    multiple = document.channel_multiple
    return math.ceil(channels * document.width_multiple / multiple) * multiple


def _step(module: str, arguments: list[Any]) -> Fraction:
    """By how much the module shrinks its input's height and width."""

    def argument(position: int | None, default: Any) -> Fraction:
        value = default if position is None or position >= len(arguments) else arguments[position]
        if not (isinstance(value, int | float) and 0 < value <= _MAX_STRIDE):
            raise ValueError(f"its stride or scale is {value!r}; it must be a number above 0")
        return Fraction(value)

    if module in _WIDENED:
        step = argument(_WIDENED[module], 1) * (2 if module == "Focus" else 1)
        return 1 / step if "Transpose" in module else step
    if module == "nn.MaxPool2d":
        return argument(1, arguments[0] if arguments else None)
    if module == "nn.Upsample":
        return 1 / argument(1, 1)
    if module in ("Contract", "Expand"):
        return argument(0, 2) ** (1 if module == "Contract" else -1)
    if module in _SHAPE_KEEPING:
        return Fraction(1)
    raise ValueError(f"{module} is not one of YOLOv5's modules, so its shape is unknown")


def _anchors(path: Path, document: _Document, levels: int) -> Anchors | None:
    if isinstance(document.anchors, int):
        return None
    lengths = [len(row) for row in document.anchors]
    if not document.anchors_per_cell or lengths != [2 * document.anchors_per_cell] * levels:
        raise ModelError(
            f"{path}: the head has {levels} levels, and the rows of 'anchors' hold {lengths} numbers. "
            "Give one row for each level, all with the same number of width, height pairs."
        )
    anchors = paired_anchors(document.anchors)
    first, last = (sum(width * height for width, height in row) for row in (anchors[0], anchors[-1]))
    return anchors[::-1] if first > last else anchors  # YOLOv5 also turns a coarse-first list round
