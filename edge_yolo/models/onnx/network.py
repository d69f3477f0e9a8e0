"""A read-only view of an ONNX graph: who makes what, and parts of it to run."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from edge_yolo.models.onnx.session import open_session, runtime_errors

Arrays = dict[str, NDArray[Any]]
Shape = tuple[int, ...]

CONVOLUTIONS = ("Conv", "ConvInteger", "ConvTranspose")
QDQ = ("QuantizeLinear", "DequantizeLinear")
_PRODUCTS = (*CONVOLUTIONS, "Einsum", "Gemm", "MatMul", "MatMulInteger", "QLinearConv", "QLinearMatMul")
_MOST_FIXED_WEIGHTS = 64  # decoding has small products of its own, such as the mean over DFL bins


def reads(node: onnx.NodeProto) -> Iterator[str]:
    """A node's inputs, and the names that its branches or loop body use."""
    yield from filter(None, node.input)
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from reads(inner)


def parts(message: Any) -> Iterator[Any]:
    """A protobuf message and all those within it, in subgraphs, functions and sparse tensors too."""
    yield message
    for field, value in () if isinstance(message, onnx.TensorProto) else message.ListFields():
        if field.message_type:
            for inner in [value] if hasattr(value, "ListFields") else value:
                yield from parts(inner)


def attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}


def float_tensor(name: str, shape: Sequence[int | str | None] | None = None) -> onnx.ValueInfoProto:
    return onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)


def declared_dims(value: onnx.ValueInfoProto) -> list[int | None]:
    return [dim.dim_value if dim.dim_value > 0 else None for dim in value.type.tensor_type.shape.dim]


class Network:
    """The nodes must be in running order, as ONNX requires."""

    def __init__(self, proto: onnx.ModelProto) -> None:
        self.proto = proto
        self.nodes = list(proto.graph.node)
        self.inputs = [value.name for value in proto.graph.input]
        self.outputs = [value.name for value in proto.graph.output]
        self.initializers = {tensor.name: tensor for tensor in proto.graph.initializer}
        self.producer = {name: node for node in self.nodes for name in node.output if name}
        self.consumers: dict[str, list[onnx.NodeProto]] = defaultdict(list)
        for node in self.nodes:
            for name in dict.fromkeys(reads(node)):
                self.consumers[name].append(node)

    @property
    def opset(self) -> int:
        return next((int(o.version) for o in self.proto.opset_import if o.domain in ("", "ai.onnx")), 0)

    @property
    def input_dims(self) -> list[int | None]:
        """Of the first input. None is a free one."""
        return declared_dims(self.proto.graph.input[0])

    def of_type(self, *op_types: str) -> list[onnx.NodeProto]:
        return [node for node in self.nodes if node.op_type in op_types]

    def results_of(self, *op_types: str) -> list[str]:
        """The first output of each such node."""
        return [node.output[0] for node in self.of_type(*op_types)]

    def made_by(self, name: str, *op_types: str) -> onnx.NodeProto | None:
        """The node that makes a tensor, if it is of one of these types."""
        node = self.producer.get(name)
        return node if node and node.op_type in op_types else None

    def origin(self, name: str, *op_types: str) -> str:
        """The tensor from which this one comes, through the first inputs of any nodes of these types."""
        while node := self.made_by(name, *op_types):
            name = node.input[0]
        return name

    def constant(self, name: str) -> NDArray[Any] | None:
        """An initializer, also behind the Identity with which PyTorch shares equal ones."""
        name = self.origin(name, "Identity")
        return onnx.numpy_helper.to_array(self.initializers[name]) if name in self.initializers else None

    def evaluated(self, name: str) -> NDArray[Any]:
        """A tensor that does not depend on the input."""
        value = self.constant(name)
        return self.rebuilt(outputs=[name]).runner()({})[name] if value is None else value

    def constant_nodes(self) -> Arrays:
        """The tensors of Constant nodes, for `rebuilt` to turn into initializers."""
        return {
            node.output[0]: onnx.numpy_helper.to_array(node.attribute[0].t)
            for node in self.nodes
            if node.op_type == "Constant" and node.attribute[0].name == "value"
        }

    def downstream(self, sources: Iterable[str], through_shapes: bool = True) -> set[str]:
        """The sources and every tensor computed from them."""
        reached = set(sources)
        for node in self.nodes:
            passes_on = through_shapes or node.op_type not in ("Shape", "Size")
            if passes_on and not reached.isdisjoint(reads(node)):
                reached.update(filter(None, node.output))
        return reached

    def upstream(self, sinks: Iterable[str], stops: Iterable[str] = ()) -> set[str]:
        """The sinks and every tensor that they need, going no further back than `stops`."""
        needed, stopped = set(sinks), set(stops)
        for node in reversed(self.nodes):
            if any(name in needed and name not in stopped for name in node.output):
                needed.update(reads(node))
        return needed

    @cached_property
    def pixel_dependent(self) -> set[str]:
        """Tensors whose values, not only whose shapes, follow the input."""
        return self.downstream(self.inputs, through_shapes=False)

    @cached_property
    def learned(self) -> set[str]:
        """The results of layers that have trained weights."""
        large = (name for name, t in self.initializers.items() if math.prod(t.dims) > _MOST_FIXED_WEIGHTS)
        weights = self.downstream(large, through_shapes=False) - self.pixel_dependent
        weighted = (node for node in self.of_type(*_PRODUCTS) if not weights.isdisjoint(node.input))
        return {node.output[0] for node in weighted} & self.pixel_dependent

    def rebuilt(
        self,
        nodes: Iterable[onnx.NodeProto] | None = None,
        inputs: Sequence[onnx.ValueInfoProto] | None = None,
        outputs: Sequence[onnx.ValueInfoProto | str] | None = None,
        constants: Mapping[str, NDArray[Any]] | None = None,
    ) -> "Network":
        """A copy with some parts swapped, and whatever its outputs do not need swept away.

        An input or constant that has the name of a computed tensor takes that tensor's place.
        """
        graph, constants = self.proto.graph, constants or {}
        new_inputs = list(graph.input if inputs is None else inputs)
        new_outputs = [
            onnx.ValueInfoProto(name=output) if isinstance(output, str) else output
            for output in (graph.output if outputs is None else outputs)
        ]
        given = {value.name for value in new_inputs} | set(constants)
        needed, kept = {value.name for value in new_outputs}, []
        for node in reversed(self.nodes if nodes is None else list(nodes)):
            if any(name in needed and name not in given for name in node.output):
                needed.update(reads(node))
                kept.append(node)
        stored = needed - given
        tensors = [tensor for name, tensor in self.initializers.items() if name in stored]
        tensors += [onnx.numpy_helper.from_array(a, name) for name, a in constants.items() if name in needed]
        used_inputs = [value for value in new_inputs if value.name in needed]
        domains = {"", "ai.onnx", *(node.domain for node in kept)}
        proto = onnx.helper.make_model(
            onnx.helper.make_graph(kept[::-1], "network", used_inputs, new_outputs),
            ir_version=self.proto.ir_version,
            opset_imports=[opset for opset in self.proto.opset_import if opset.domain in domains],
            producer_name="edge-yolo",
        )
        for tensor in tensors:  # `extend` and `make_model` would each copy the weights again
            proto.graph.initializer.add().CopyFrom(tensor)
        return Network(proto)

    def rewritten(
        self, rewrite: Callable[["Network", onnx.NodeProto, Arrays], list[onnx.NodeProto]]
    ) -> "Network":
        """`rewrite` gives the nodes that replace one, or none to keep it, and adds their constants."""
        constants: Arrays = {}
        nodes = [new for node in self.nodes for new in rewrite(self, node, constants) or [node]]
        return self if nodes == self.nodes else self.rebuilt(nodes, constants=constants)

    def runner(self) -> Callable[[Mapping[str, NDArray[Any]]], Arrays]:
        """Runs the graph as written, with no optimiser between us and it. Spare feeds are ignored."""
        session = open_session(self.proto.SerializeToString(), optimise=False)

        def run(feeds: Mapping[str, NDArray[Any]]) -> Arrays:
            with runtime_errors():
                values = session.run(self.outputs, {name: feeds[name] for name in self.inputs})
            return dict(zip(self.outputs, values, strict=True))

        return run

    def traced_shapes(self, input_shape: Shape) -> dict[str, Shape]:
        """Every tensor's shape in a real run. Shape inference gives up on many dynamic exports."""
        lists = ("SplitToSequence", "SequenceConstruct", "SequenceEmpty", "SequenceInsert", "SequenceErase")
        names = [*self.inputs, *(name for name, node in self.producer.items() if node.op_type not in lists)]
        probes = [onnx.helper.make_node("Shape", [name], [f"{name}:shape"]) for name in names]
        tracer = self.rebuilt([*self.nodes, *probes], outputs=[probe.output[0] for probe in probes])
        found = tracer.runner()({self.inputs[0]: np.zeros(input_shape, np.float32)})
        shapes = {name: tuple(shape.tolist()) for name, shape in zip(names, found.values(), strict=True)}
        return shapes | {name: tuple(tensor.dims) for name, tensor in self.initializers.items()}


def rewired(node: onnx.NodeProto, names: Mapping[str, str]) -> onnx.NodeProto:
    """A copy of the node with its inputs and outputs renamed."""
    copy = onnx.NodeProto()
    copy.CopyFrom(node)
    copy.input[:] = [names.get(name, name) for name in node.input]
    copy.output[:] = [names.get(name, name) for name in node.output]
    for attribute in copy.attribute:
        for inner in attribute.g.node:
            inner.CopyFrom(rewired(inner, names))
    return copy
