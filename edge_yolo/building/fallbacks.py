"""The ways to build one model, in the order in which they are tried when TensorRT refuses or miscompiles it.

Each step stands alone, and those that cost least speed come first. None uses the timing cache, which would
lead TensorRT back to the kernels that failed.
"""

from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np
import onnx
from onnx import TensorProto
from onnx.helper import make_node

from edge_yolo.backends.gpu.engine.builder import BuildOptions
from edge_yolo.building.precision.convert import precision_of
from edge_yolo.building.precision.half import is_halved
from edge_yolo.building.precision.ranges import element_types
from edge_yolo.models.model import Model
from edge_yolo.models.onnx.network import Network, attributes, reads, rewired


class Step(NamedTuple):
    name: str | None  # it reads well after "built with"; None for the ordinary build
    model: Model
    options: BuildOptions


def fallbacks(model: Model, has_weak_typing: bool) -> Iterator[Step]:
    """Only the steps that change something for this model."""
    network, precision = Network(model.proto), precision_of(model)
    afresh = BuildOptions(timing_cache=False)
    weak = afresh._replace(weakly_typed=True)
    types = element_types(network)
    halves = {name for name, kind in types.items() if kind == TensorProto.FLOAT16}
    # Weak typing would put in FP16 the very layers that were kept out of it, for their range.
    may_be_weak = has_weak_typing and all(types.get(n) != TensorProto.FLOAT for n in network.pixel_dependent)
    in_fp32 = _widened(model, network.producer, halves) if is_halved(model) else model

    if precision == "int8" and may_be_weak:  # on Orin, some fused layers take no FP16 scale
        yield Step("FP32 scales and weak typing", in_fp32, weak)
    if skips := _quantised_skips(network):
        nodes = [rewired(node, skips) if node.op_type == "Add" else node for node in network.nodes]
        yield Step("skip inputs in float", Model(network.rebuilt(nodes).proto, model.spec), afresh)
    yield Step("optimisation level 2", model, afresh._replace(optimisation_level=2))
    if precision == "fp16" and may_be_weak:
        yield Step("weak typing", model, weak)
    if attention := _attention(network) & halves:
        yield Step("attention in FP32", _widened(model, attention, halves), afresh)
    if in_fp32 is not model:
        yield Step("FP32 in place of FP16", in_fp32, afresh)
    yield Step("optimisation level 0 and no FP16", in_fp32, afresh._replace(optimisation_level=0))


def _quantised_skips(network: Network) -> dict[str, str]:
    """For each input of an Add that comes through Q and DQ, the tensor before them."""
    skips = {}
    for name in (name for node in network.of_type("Add") for name in node.input):
        dequantise = network.made_by(name, "DequantizeLinear")
        if quantise := dequantise and network.made_by(dequantise.input[0], "QuantizeLinear"):
            skips[name] = quantise.input[0]
    return skips


def _attention(network: Network) -> set[str]:
    """The results of the matrix products, and of all that lies between two with no convolution on the way."""
    products, convolved = network.results_of("MatMul"), set(network.results_of("Conv"))
    return (network.upstream(products, stops=convolved) - convolved) & network.downstream(products)


def _widened(model: Model, results: Collection[str], halves: set[str]) -> Model:
    """The layers that give `results`, in FP32. The ends keep their type, and weights their rounding."""
    network = Network(model.proto)
    wide = {name: f"{name}:widened" for name in halves}
    constants = {
        wide[name]: onnx.numpy_helper.to_array(tensor).astype(np.float32)
        for name, tensor in network.initializers.items()
        if name in halves
    }
    nodes, made = [], set(network.initializers)
    for node in network.nodes:
        if not any(name in results for name in node.output):
            nodes.append(node)
            continue
        for name in sorted(halves.intersection(reads(node)) - made):
            nodes.append(make_node("Cast", [name], [wide[name]], to=TensorProto.FLOAT))
        made.update(reads(node), node.output)
        copy = rewired(node, wide)
        if node.op_type == "Cast" and attributes(node)["to"] == TensorProto.FLOAT16:
            copy = make_node("Cast", copy.input, copy.output, to=TensorProto.FLOAT)
        nodes.append(copy)
        nodes += [
            make_node("Cast", [wide[name]], [name], to=TensorProto.FLOAT16)
            for name in node.output
            if name in halves
        ]
    return Model(network.rebuilt(nodes, constants=constants).proto, model.spec)
