"""Moving box and extra branches out of the dense pass. They are much of the work, and few cells need them."""

from collections.abc import Sequence

import numpy as np
import onnx
from onnx.helper import make_node

from edge_yolo.backends.cpu.network import CpuPlan, LateBranch, LateStage
from edge_yolo.core.head import HeadSpec
from edge_yolo.models.onnx.network import Arrays, Network, attributes, float_tensor, rewired

_ACTIVATIONS = ("Clip", "HardSigmoid", "HardSwish", "LeakyRelu", "Relu", "Sigmoid")
_COMPUTED_INPUTS = {"Mul": 2, **dict.fromkeys(_ACTIVATIONS, 1)}  # Mul finishes a SiLU


def with_late_branches(network: Network, head: HeadSpec) -> CpuPlan:
    scored = [field.tensor for level in head.levels for field in (level.classes, level.objectness) if field]
    needed_anyway = network.upstream(scored)
    before_nms, after_nms = (("box", "extra"), ()) if head.task == "obb" else (("box",), ("extra",))
    stages = [_stage(network, head, roles, needed_anyway) for roles in (before_nms, after_nms)]
    branches = [branch for stage in stages if stage for branch in stage.branches]
    if not branches:
        return CpuPlan(network.proto.SerializeToString())
    late = [branch.tensor for branch in branches]
    sources = dict.fromkeys(branch.source for branch in branches)
    turns = [make_node("Transpose", [name], [f"{name}:cells"], perm=[0, 2, 3, 1]) for name in sources]
    early = [name for name in head.tensors if name not in late] + [turn.output[0] for turn in turns]
    dense = network.rebuilt([*network.nodes, *turns], outputs=early)
    return CpuPlan(dense.proto.SerializeToString(), *stages)


def _stage(
    network: Network, head: HeadSpec, roles: Sequence[str], needed_anyway: set[str]
) -> LateStage | None:
    branches, nodes = [], []
    constants: Arrays = {}
    for index, level in enumerate(head.levels):
        for tensor in (field.tensor for role, field in level.fields.items() if role in roles):
            # Layers that another head shares stay in the dense pass.
            shared = needed_anyway | network.upstream(name for name in head.tensors if name != tensor)
            if tensor not in shared and (chain := _chain(network, tensor, shared)):
                branch = LateBranch(index, tensor, chain[0].input[0], sum(map(_border, chain)))
                branches.append(branch)
                nodes += _on_patches(chain, branch, constants)
    if not branches:
        return None
    late = [branch.tensor for branch in branches]
    inputs = [float_tensor(f"{name}:{part}", [None] * 4) for name in late for part in ("patches", "inside")]
    graph = network.rebuilt(nodes, inputs, late, constants).proto
    return LateStage(graph.SerializeToString(), tuple(branches))


def _chain(network: Network, tensor: str, needed_anyway: set[str]) -> list[onnx.NodeProto] | None:
    """The nodes that only this tensor needs, if they are float convolutions and activations in a line."""
    own = network.upstream([tensor], stops=needed_anyway) - needed_anyway
    chain = [node for node in network.nodes if node.output[0] in own]
    line: list[str] = []  # the tensors since the latest convolution, which all have one size
    for node in chain:
        computed = [name for name in node.input if name and name not in network.initializers]
        if node.op_type == "Conv":
            if not _keeps_size(network, node) or computed != [line[-1] if line else node.input[0]]:
                return None
            line = []
        elif len(computed) != _COMPUTED_INPUTS.get(node.op_type) or not set(computed) <= set(line):
            return None
        line.append(node.output[0])
    return chain if any(map(_border, chain)) else None  # a lone 1x1 costs less than cutting patches


def _keeps_size(network: Network, conv: onnx.NodeProto) -> bool:
    weights, given = network.initializers.get(conv.input[1]), attributes(conv)
    return (
        weights is not None
        and weights.data_type == onnx.TensorProto.FLOAT
        and list(weights.dims[2:]) == [2 * _border(conv) + 1] * 2
        and len(set(given.get("pads", [0]))) == 1
        and set(given.get("strides", [1])) | set(given.get("dilations", [1])) == {1}
    )


def _border(node: onnx.NodeProto) -> int:
    return int(attributes(node).get("pads", [0])[0])


def _on_patches(chain: list[onnx.NodeProto], branch: LateBranch, constants: Arrays) -> list[onnx.NodeProto]:
    """With padding gone, a mask puts back the zeros that each convolution saw beyond the grid."""
    planar, lost = f"{branch.tensor}:planar", 0
    nodes = [make_node("Transpose", [f"{branch.tensor}:patches"], [planar], perm=[0, 3, 1, 2])]
    for original in chain:
        node = rewired(original, {branch.source: planar})
        border = _border(node)
        if border and node.input[0] != planar:
            mask, masked = f"{branch.tensor}:inside", f"{node.output[0]}:masked"
            if lost:
                bounds = {f"late:{lost}": [lost] * 2, f"late:{-lost}": [-lost] * 2, "late:axes": [2, 3]}
                constants |= {name: np.array(values, np.int64) for name, values in bounds.items()}
                nodes.append(make_node("Slice", [mask, *bounds], [mask := f"{node.output[0]}:inside"]))
            nodes.append(make_node("Mul", [node.input[0], mask], [masked]))
            node.input[0] = masked
        if border:
            next(attribute for attribute in node.attribute if attribute.name == "pads").ints[:] = [0] * 4
            lost += border
        nodes.append(node)
    return nodes
