"""Whatever a graph does to its picture before the first layer: measured on probes, cut, and written again
into that layer's weights, where it costs nothing."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import cv2
import numpy as np
import onnx
from msgspec.structs import replace
from numpy.typing import NDArray
from onnx.helper import make_node

from edge_yolo.core.frame import Frame
from edge_yolo.core.limits import check_network_size
from edge_yolo.core.spec import InputSpec, Size
from edge_yolo.models.layouts.inputs import InputFacts, Range, proven_order, trained_ranges
from edge_yolo.models.model import INPUT_NAME
from edge_yolo.models.onnx.network import (
    CONVOLUTIONS,
    Arrays,
    Network,
    attributes,
    float_tensor,
    reads,
    rewired,
)
from edge_yolo.ops.letterbox import letterbox

_GREY_FROM_BGR = np.array([[0.114, 0.587, 0.299]])
_FREE_SIZES = (96, 160), (128, 192)  # not square, so that a letterbox shows
_QUANTISERS = ("QuantizeLinear", "DynamicQuantizeLinear")
_NORMALISERS = ("BatchNormalization", "Add", "Sub", "Mul", "Div", "Identity")


class _Cut(NamedTuple):
    """A tensor that is matrix x + shift for each pixel x of the input, after any resizing."""

    tensor: str
    channels_last: bool
    matrix: NDArray[Any]
    shift: NDArray[Any]
    resized_to: Size | None = None
    resize: dict[str, Any] = {}  # noqa: RUF012


def without_preprocessing(network: Network, uint8: bool, origin: object) -> tuple[Network, InputFacts]:
    """The same function of three channels, with no step before the first layer that can be done without."""
    batch, channels, height, width = network.input_dims
    check_network_size(origin, height or 1, width or 1, batch or 1)
    entries = _first_layers(network)
    cut, facts = _Cut(INPUT_NAME, False, np.eye(channels or 3), np.zeros(channels or 3)), InputFacts()
    if entries and any(node.input[0] != INPUT_NAME for node in entries):
        probes = _Probes(network, entries)
        cut, facts = next(probes.cuts(), cut), probes.gain_and_shift()
    swaps = cut.matrix.shape == (3, 3) and abs(cut.matrix[0, 2]) > abs(cut.matrix[0, 0])
    facts = facts._replace(
        uint8=uint8,
        gray=channels == 1,
        swaps=bool(swaps),
        order=proven_order(cut.matrix, cut.shift),
        resize=cut.resize,
        ranges=_weights_ranges(network),
    )
    if cut.tensor != INPUT_NAME or channels == 1:
        fed = "input:nhwc" if cut.channels_last else INPUT_NAME
        nodes = [rewired(node, {}) for node in network.nodes]
        for node in nodes:
            node.input[:] = [fed if name == cut.tensor else name for name in node.input]
        turn = make_node("Transpose", [INPUT_NAME], ["input:nhwc"], perm=[0, 2, 3, 1])
        taken = float_tensor(INPUT_NAME, [batch, 3, *(cut.resized_to or (height, width))])
        network = network.rebuilt([turn, *nodes], [taken])
    matrix = cut.matrix @ _GREY_FROM_BGR if channels == 1 else cut.matrix
    return _mixed(network, matrix, cut.shift, "input"), facts


def with_normalisation(network: Network, given: InputSpec, takes_grey: bool = False) -> Network:
    """Build in the mean, std and greying that the letterbox leaves out. `takes_grey`: it greys already."""
    mean, std = np.broadcast_to(given.mean or 0.0, 3), np.broadcast_to(given.std or 1.0, 3)
    greys = given.channels == "gray" and not takes_grey
    matrix = _GREY_FROM_BGR.repeat(3, axis=0) if greys else np.eye(3)
    return _mixed(network, matrix / std[:, None], -mean / std, "normalised")


def _mixed(network: Network, matrix: NDArray[Any], shift: NDArray[Any], name: str) -> Network:
    """The network that does to each pixel x of its input what this one does to matrix x + shift.

    A convolution pads with zeros after the shift, so only the matrix can go into its weights.
    """
    if matrix.shape == (3, 3) and np.allclose(matrix, np.eye(3), atol=1e-7) and not shift.any():
        return network
    nodes = [rewired(node, {}) for node in network.nodes]
    users = [node for node in nodes if INPUT_NAME in node.input and node.op_type != "Shape"]
    offset = np.linalg.lstsq(matrix, shift, rcond=None)[0]
    all_plain = all(_is_plain_convolution(network, node) for node in users)
    folds = all_plain and np.allclose(matrix @ offset, shift)
    constants: Arrays = {}
    steps: list[tuple[str, list[NDArray[Any]]]] = []
    if folds or np.array_equal(matrix != 0, np.eye(3)):
        steps += [("Add", [offset.reshape(1, 3, 1, 1)])] * bool(shift.any())
        steps += [] if folds else [("Mul", [matrix.diagonal().reshape(1, 3, 1, 1)])]
    else:
        steps.append(("Conv", [matrix[..., None, None], shift]))
    added, source = [], INPUT_NAME
    for kind, operands in steps:
        named = {f"{name}:{kind}{index}": values for index, values in enumerate(operands)}
        constants |= named
        added.append(make_node(kind, [source, *named], [source := f"{name}:{kind}"]))
    for index, node in enumerate(users):
        node.input[:] = [source if tensor == INPUT_NAME else tensor for tensor in node.input]
        if folds:
            weights = onnx.numpy_helper.to_array(network.initializers[node.input[1]])
            node.input[1] = f"{name}:weights{index}"
            constants[node.input[1]] = np.einsum("ocyx,ci->oiyx", weights, matrix)
    floats = {key: values.astype(np.float32) for key, values in constants.items()}
    return network.rebuilt([*added, *nodes], constants=floats)


def _is_plain_convolution(network: Network, node: onnx.NodeProto) -> bool:
    is_plain = node.op_type == "Conv" and attributes(node).get("group", 1) == 1
    return is_plain and node.input[1] in network.initializers


def _is_layer(network: Network, node: onnx.NodeProto) -> bool:
    """Some exporters mix or normalise the colours with a 1x1 convolution, which is no layer."""
    if node.op_type not in CONVOLUTIONS:
        return node.output[0] in network.learned
    weights = network.initializers.get(node.input[1])
    return not (weights and set(weights.dims[2:]) == {1} and weights.dims[0] <= 3)


def _first_layers(network: Network) -> list[onnx.NodeProto]:
    """Those that the picture reaches through no other. Rounding is the start of a quantised one."""
    layers = [
        node
        for node in network.nodes
        if node.input[:1]
        and node.input[0] in network.pixel_dependent
        and (node.op_type in _QUANTISERS or _is_layer(network, node))
    ]
    later = network.downstream((name for node in layers for name in node.output), through_shapes=False)
    return [node for node in layers if node.input[0] not in later]


class _Probes:
    """The part of a graph before its first layers, run on pictures of our choosing."""

    def __init__(self, network: Network, entries: list[onnx.NodeProto]) -> None:
        self._ends = [node.input[0] for node in entries]
        before = network.upstream(self._ends) & network.pixel_dependent
        nodes = [node for node in network.nodes if not before.isdisjoint(node.output)]
        self._gates = [
            name for node in nodes for name in node.output if self._all_passes_through(nodes, name)
        ]
        self._run = network.rebuilt(outputs=list(dict.fromkeys([*self._gates, self._ends[0]]))).runner()
        batch, channels, height, width = network.input_dims
        self._batch, self._channels = batch or 1, channels or 3
        self._sizes = [(height or rows, width or columns) for rows, columns in _FREE_SIZES]
        # A power of two keeps the gains exact.
        colours = np.vstack([np.zeros(self._channels), np.eye(self._channels) * 128])
        self._flat = [self._on(np.broadcast_to(colour, (*self._sizes[0], len(colour)))) for colour in colours]
        self._ones = self._on(np.ones((*self._sizes[0], self._channels)))

    def gain_and_shift(self) -> InputFacts:
        zeros, ones = (run[self._ends[0]].astype(np.float64) for run in (self._flat[0], self._ones))
        if not (picture := zeros != ones).any():  # the rest is padding
            return InputFacts()
        gain, shift = np.median(np.abs(ones - zeros)[picture]), np.abs(zeros[picture]).max()
        return InputFacts(gain=float(gain), shift=float(shift))

    def cuts(self) -> Iterator[_Cut]:
        """Every tensor that we can make ourselves, last first."""
        random = np.random.default_rng(0)
        noise = random.integers(0, 256, (*self._sizes[1], 3), np.uint8)
        smooth = cv2.resize(noise[:4, :5], self._sizes[1][::-1])
        runs = [self._on(picture[..., : self._channels]) for picture in (noise, smooth)]
        for name in reversed(self._gates):
            shape = runs[0][name].shape
            if len(shape) != 4 or runs[0][name].dtype != np.float32 or not {shape[1], shape[3]} & {1, 3}:
                continue
            last = shape[1] not in (1, 3)
            black, *primaries, on_noise, on_smooth = (
                run[name][0] if last else run[name][0].transpose(1, 2, 0) for run in (*self._flat, *runs)
            )
            inside = len(black) * 9 // 20, black.shape[1] * 9 // 20  # of any letterbox
            shift = black[inside].astype(np.float64)
            matrix = np.column_stack([(flat[inside] - shift) / 128 for flat in primaries])
            cut, step = _Cut(name, last, matrix, shift), np.abs(matrix).max()
            if on_noise.shape[:2] == noise.shape[:2] and black.shape[:2] == self._sizes[0]:
                if np.abs(on_noise - (noise[..., : self._channels] @ matrix.T + shift)).max() < 0.01 * step:
                    yield cut
            elif on_noise.shape == black.shape:
                yield from self._resizings(cut, smooth, on_smooth)

    def _resizings(self, cut: _Cut, picture: NDArray[Any], found: NDArray[Any]) -> Iterator[_Cut]:
        """Interpolations differ, so a smooth picture must agree to within a few levels on average."""
        size = found.shape[0], found.shape[1]
        pad = round(float(np.linalg.lstsq(cut.matrix, found[-1, -1] - cut.shift, rcond=None)[0].mean()), 1)
        boxed = {"resize": "letterbox", "pad": min(max(pad, 0.0), 255.0)}
        for fields in ({"resize": "stretch"}, {**boxed, "centred": True}, {**boxed, "centred": False}):
            given = replace(InputSpec(*size, channels="bgr", scale=1.0), **fields)
            tensor, _ = letterbox(Frame.from_array(picture), given, size)
            ours = tensor[0, : self._channels].transpose(1, 2, 0)
            if np.abs(ours @ cut.matrix.T + cut.shift - found).mean() < 4 * np.abs(cut.matrix).max():
                yield cut._replace(resized_to=size, resize=fields)

    def _on(self, picture: NDArray[Any]) -> Arrays:
        planes = picture.transpose(2, 0, 1).astype(np.float32)
        return self._run({INPUT_NAME: np.stack([planes] * self._batch)})

    def _all_passes_through(self, nodes: list[onnx.NodeProto], gate: str) -> bool:
        around = {INPUT_NAME}
        for node in nodes:
            if not around.isdisjoint(reads(node)):
                around.update(set(node.output) - {gate})
        return around.isdisjoint(self._ends)


def _weights_ranges(network: Network) -> tuple[Range, ...]:
    conv = next((node for node in network.of_type(*CONVOLUTIONS) if _is_layer(network, node)), None)
    if conv is None or conv.op_type != "Conv" or not network.pixel_dependent.isdisjoint(conv.input[1:]):
        return tuple(Range)
    parameters = [network.evaluated(name) for name in conv.input[1:] if name]
    filters, result = parameters[0], conv.output[0]
    if filters.ndim != 4 or filters.shape[2] > 7:  # a transformer's patches have no batch norm after them
        return tuple(Range)
    biases = parameters[1] if parameters[1:] else np.zeros(len(filters), np.float32)
    while len(users := network.consumers[result]) == 1 and users[0].op_type in _NORMALISERS:
        if len(network.pixel_dependent.intersection(users[0].input)) > 1:
            break
        result = users[0].output[0]
    if result != conv.output[0]:
        run = network.rebuilt(inputs=[float_tensor(conv.output[0])], outputs=[result]).runner()
        biases, above = (run({conv.output[0]: (biases + k).reshape(1, -1, 1, 1)})[result] for k in (0, 1))
        if biases.size != len(filters):
            return tuple(Range)
        filters = filters * (above - biases).reshape(-1, 1, 1, 1)
    return trained_ranges(filters, biases.ravel())
