"""Rewriting the Reshape and Resize nodes in which a static export has baked its batch, height and width.

Shapes are followed through the graph for an imagined input with 7 times the batch, 3 times the height and
5 times the width. The primes in a dimension's growth then tell which of the three it is made of.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx.helper import make_node

from edge_yolo.models.model import INPUT_NAME
from edge_yolo.models.onnx.network import Network, Shape, reads, rewired

_BATCH, _HEIGHT, _WIDTH = 7, 3, 5
_AXIS_OF = {_BATCH: 0, _HEIGHT: 2, _WIDTH: 3}


class UnknownPatternError(Exception):
    """The graph ties itself to its size in a way that we have no rewrite for."""


def with_free_shapes(network: Network, shapes: Mapping[str, Shape], multiple: int) -> Network:
    """`shapes` are those of a real run. The result still has to be proven by running it."""
    return _Rewriter(_frozen(network, shapes[INPUT_NAME]), shapes, multiple).rewritten()


def _frozen(network: Network, input_shape: Shape) -> Network:
    """Replace what is left of the exporter's own shape arithmetic by its values."""
    derived = network.downstream(network.inputs) - network.pixel_dependent
    users = (node for node in network.nodes if node.output[0] in network.pixel_dependent)
    weights = ("Conv", "ConvInteger", "MatMul", "Gemm")  # their constants may sit behind a DequantizeLinear
    names = {
        name: None
        for node in users
        for name in reads(node)
        if name in derived
        or (name in network.producer and name not in network.pixel_dependent and node.op_type not in weights)
    }
    if not names:
        return network
    run = network.rebuilt(outputs=list(names)).runner()
    return network.rebuilt(constants=run({INPUT_NAME: np.zeros(input_shape, np.float32)}))


class _Rewriter:
    def __init__(self, network: Network, shapes: Mapping[str, Shape], multiple: int) -> None:
        self._network, self._shapes = network, shapes
        batch, _, height, width = shapes[INPUT_NAME]
        self._units = {_BATCH: batch, _HEIGHT: height // multiple, _WIDTH: width // multiple}
        self._grown: dict[str, Shape] = {INPUT_NAME: (batch * _BATCH, 3, height * _HEIGHT, width * _WIDTH)}
        self._types = {INPUT_NAME: int(onnx.TensorProto.FLOAT)}
        self._constants: dict[str, NDArray[Any]] = {}
        self._nodes = [make_node("Shape", [INPUT_NAME], ["fit:shape"])]
        for prime, axis in _AXIS_OF.items():
            extent, divisor = f"fit:extent{prime}", self._number(1 if prime == _BATCH else multiple)
            self._nodes.append(make_node("Gather", ["fit:shape", self._number(axis)], [extent]))
            self._nodes.append(make_node("Div", [extent, divisor], [f"fit:unit{prime}"]))

    def rewritten(self) -> Network:
        for name, tensor in self._network.initializers.items():
            self._grown[name], self._types[name] = tuple(tensor.dims), tensor.data_type
        for original in self._network.nodes:
            node = rewired(original, {})
            follows_picture = bool(node.input) and node.input[0] in self._network.pixel_dependent
            if follows_picture and node.op_type == "Reshape":
                self._free_reshape(node)
            elif follows_picture and node.op_type == "Resize":
                self._free_resize(node)
            else:
                if follows_picture and node.op_type == "Slice":
                    self._free_slice(node)
                self._infer(node)
            self._nodes.append(node)
        return self._network.rebuilt(self._nodes, constants=self._constants)

    def _number(self, value: int) -> str:
        self._constants[f"fit:{value}"] = np.array([value], np.int64)
        return f"fit:{value}"

    def _growth(self, name: str) -> list[int]:
        pairs = list(zip(self._grown[name], self._shapes[name], strict=True))
        if any(grown % size for grown, size in pairs):
            raise UnknownPatternError(name)
        return [grown // size for grown, size in pairs]

    def _record(self, node: onnx.NodeProto, growth: list[int]) -> None:
        result = node.output[0]
        self._grown[result] = tuple(size * by for size, by in zip(self._shapes[result], growth, strict=True))
        self._types[result] = self._types[node.input[0]]

    def _free_reshape(self, node: onnx.NodeProto) -> None:
        source, result = node.input[0], node.output[0]
        target = self._shapes[result]
        growth = _spread(self._shapes[source], self._growth(source), target, self._units)
        self._record(node, growth)
        extents = []
        for axis, (size, by) in enumerate(zip(target, growth, strict=True)):
            primes = list(_primes_in(by))
            extent = self._number(size // math.prod(self._units[prime] for prime in primes))
            for step, prime in enumerate(primes):
                factors, extent = [extent, f"fit:unit{prime}"], f"{result}:{axis}.{step}"
                self._nodes.append(make_node("Mul", factors, [extent]))
            extents.append(extent)
        self._nodes.append(make_node("Concat", extents, [f"{result}:target"], axis=0))
        node.input[1] = f"{result}:target"

    def _free_resize(self, node: onnx.NodeProto) -> None:
        source, result = node.input[0], node.output[0]
        self._record(node, self._growth(source))
        if len(node.input) == 4 and node.input[3]:
            scales = np.divide(self._shapes[result], self._shapes[source]).astype(np.float32)
            if (np.log2(scales) % 1).any() or any(attribute.name == "axes" for attribute in node.attribute):
                raise UnknownPatternError(result)
            self._constants[f"{result}:scales"] = scales
            node.input[2:] = [f"{result}:scales"]

    def _free_slice(self, node: onnx.NodeProto) -> None:
        """An end at or past a growing axis's size means "to the end"."""
        ends = self._network.constant(node.input[2])
        axes = self._network.constant(node.input[3]) if len(node.input) > 3 else None
        if ends is not None:
            along = np.arange(len(ends)) if axes is None else axes
            sizes = np.take(self._shapes[node.input[0]], along)
            growth = np.take(self._growth(node.input[0]), along)
            node.input[2] = f"{node.output[0]}:ends"
            opened = np.where((ends >= sizes) & (growth > 1), np.iinfo(ends.dtype).max, ends)
            self._constants[node.input[2]] = opened.astype(ends.dtype)

    def _infer(self, node: onnx.NodeProto) -> None:
        known, added = self._network.initializers, {}
        for name in node.input:
            if name in self._constants:
                added[name] = onnx.numpy_helper.from_array(self._constants[name], name)
                self._grown[name], self._types[name] = tuple(added[name].dims), added[name].data_type
        small = {n: known[n] for n in node.input if n in known and math.prod(known[n].dims) <= 64}
        types = {
            n: onnx.helper.make_tensor_type_proto(self._types[n], self._grown[n]) for n in node.input if n
        }
        try:
            schema = onnx.defs.get_schema(node.op_type, self._network.opset, node.domain)
            results = onnx.shape_inference.infer_node_outputs(
                schema, node, types, small | added, opset_imports=list(self._network.proto.opset_import)
            )
        except (
            onnx.defs.SchemaError,
            onnx.shape_inference.InferenceError,
            onnx.checker.ValidationError,
        ) as error:
            raise UnknownPatternError(node.op_type) from error
        for name in filter(None, node.output):
            if name not in results:
                raise UnknownPatternError(node.op_type)
            dims = tuple(dim.dim_value for dim in results[name].tensor_type.shape.dim)
            if len(dims) != len(self._shapes.get(name, ())) or not all(dims):
                raise UnknownPatternError(node.op_type)
            self._grown[name], self._types[name] = dims, results[name].tensor_type.elem_type


def _primes_in(growth: int) -> Iterator[int]:
    for prime in _AXIS_OF:
        while growth % prime == 0:
            growth //= prime
            yield prime
    if growth != 1:
        raise UnknownPatternError("a dimension that is no product of batch, height and width")


def _spread(source: Shape, growth: list[int], target: Shape, units: Mapping[int, int]) -> list[int]:
    """How much each target dimension of a Reshape grows, given how much each source dimension does."""
    spread = [1] * len(target)
    growth, total = list(growth), math.prod(growth)
    if growth and target and growth[0] % _BATCH == 0 and target[0] % units[_BATCH] == 0:
        spread[0], growth[0] = _BATCH, growth[0] // _BATCH  # the batch stays outermost
    for sources, targets in _matching_runs(source, target):
        primes = sorted(_primes_in(math.prod(growth[axis] for axis in sources)))
        if len(targets) == 1 or not primes:
            spread[targets[0]] *= math.prod(primes)
            continue
        rows, columns = units[_HEIGHT], units[_WIDTH]
        unflattened = [  # cells back to rows and columns
            axis
            for axis in targets[:-1]
            if primes == [_HEIGHT, _WIDTH]
            and target[axis] % rows == 0
            and target[axis] * columns == target[axis + 1] * rows
        ]
        whole = [axis for axis in targets if target[axis] % math.prod(units[prime] for prime in primes) == 0]
        if len(unflattened) == 1:
            spread[unflattened[0]] *= _HEIGHT
            spread[unflattened[0] + 1] *= _WIDTH
        elif len(whole) == 1 and not unflattened:  # such as area attention, which splits cells into 4 runs
            spread[whole[0]] *= math.prod(primes)
        else:
            raise UnknownPatternError("an ambiguous Reshape")
    if math.prod(spread) != total:
        raise UnknownPatternError("a Reshape that hides a growing dimension")
    return spread


def _matching_runs(source: Shape, target: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """The shortest runs of source and target axes that hold the same elements, less axes of size 1."""
    sources = [axis for axis, size in enumerate(source) if size > 1]
    targets = [axis for axis, size in enumerate(target) if size > 1]
    while sources:
        left, right = [sources.pop(0)], [targets.pop(0)]
        while (gap := math.prod(source[a] for a in left) - math.prod(target[a] for a in right)) != 0:
            if gap < 0:
                left.append(sources.pop(0))
            else:
                right.append(targets.pop(0))
        yield left, right
