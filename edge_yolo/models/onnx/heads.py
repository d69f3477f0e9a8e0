"""Finding the raw heads: the last convolutions that still have the shape of the picture."""

import math
from collections.abc import Mapping, Sequence

import onnx

from edge_yolo.core.spec import Size
from edge_yolo.models.layouts.grids import Grid, stride_of
from edge_yolo.models.onnx.network import CONVOLUTIONS, QDQ, Network, Shape

# What quantisers and unfused exports leave between a convolution and its real result.
_FINISHING_OPS = ("Add", "BatchNormalization", "Cast", "Identity", "Mul", *QDQ)


def feature_maps(network: Network, shapes: Mapping[str, Shape], size: Size) -> dict[str, int]:
    """The output of each convolution that is a grid over the picture, with its stride."""
    return {
        name: stride
        for name in network.results_of(*CONVOLUTIONS)
        if len(shapes[name]) == 4 and (stride := stride_of(shapes[name][2], shapes[name][3], size))
    }


def find_heads(network: Network, shapes: Mapping[str, Shape], size: Size) -> list[list[Grid]]:
    """The raw heads by level, finest first."""
    maps = feature_maps(network, shapes, size)
    feeding_others = network.upstream(network.producer[name].input[0] for name in maps)
    levels: dict[int, list[Grid]] = {}
    for name, stride in maps.items():
        if name not in feeding_others:
            _, channels, rows, columns = shapes[name]
            grid = Grid(_finished(network, shapes, name, stride), channels, rows, columns)
            levels.setdefault(stride, []).append(grid)
    return [levels[stride] for stride in sorted(levels)]


def split_prototypes(
    network: Network, shapes: Mapping[str, Shape], levels: list[list[Grid]]
) -> tuple[Grid | None, list[list[Grid]]]:
    """Mask prototypes are the finest grid, and the only one to reach an output in its own shape."""
    maps = [name for name in network.outputs if len(shapes[name]) == 4]
    if len(levels) > 1 and len(levels[0]) == len(maps) == 1:
        finest = levels[0][0]
        if shapes[maps[0]] == shapes[finest.tensor] and maps[0] in network.downstream([finest.tensor]):
            return finest._replace(tensor=maps[0]), levels[1:]
    return None, levels


def joined_heads(
    network: Network, shapes: Mapping[str, Shape], levels: Sequence[Sequence[Grid]]
) -> list[list[Grid]] | None:
    """Each level as one tensor, where its branches are concatenated before anchors are told apart."""
    joined = []
    for first, *others in levels:
        whole = first._replace(channels=first.channels + sum(grid.channels for grid in others))
        after = network.downstream([first.tensor], through_shapes=False)
        concats = network.results_of("Concat")
        found = [name for name in concats if name in after and shapes[name][1:] == whole[1:4]]
        if not (others and found):
            return None
        joined.append([whole._replace(tensor=found[0])])
    return joined


def _finished(network: Network, shapes: Mapping[str, Shape], name: str, stride: int) -> str:
    def per_channel(node: onnx.NodeProto) -> bool:
        others = [shapes[other] for other in node.input if other and other != name]
        return all(len(shape) < 2 or math.prod(shape[-2:]) == 1 for shape in others)

    def into_pixels(node: onnx.NodeProto) -> bool:
        factors = [network.constant(other) for other in node.input if node.op_type == "Mul"]
        return any(factor is not None and (factor == stride).all() for factor in factors)

    while name not in network.outputs:
        users = [node for node in network.consumers[name] if node.op_type != "Shape"]
        if len(users) != 1 or users[0].op_type not in _FINISHING_OPS or not per_channel(users[0]):
            break
        if into_pixels(users[0]):  # the first step of decoding
            break
        name = users[0].output[0]
    return name
