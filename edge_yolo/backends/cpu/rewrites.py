"""Exact rewrites of patterns that ONNX Runtime runs slowly on a CPU, checked on the model that gets them."""

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx.helper import make_node

from edge_yolo.backends.cpu.late_branches import with_late_branches
from edge_yolo.backends.cpu.network import CpuNetwork, CpuPlan
from edge_yolo.core.log import log
from edge_yolo.core.spec import ModelSpec
from edge_yolo.models.model import Model
from edge_yolo.models.onnx.network import Arrays, Network, attributes, rewired
from edge_yolo.models.onnx.session import RunError
from edge_yolo.models.onnx.splits import without_splits
from edge_yolo.ops.fields import Floats

_CHECK_CELLS = (6, 7)  # of the coarsest grid: enough that its late branches run on patches too
_MOST_ERROR = 0.01  # of a tensor's spread. Sums in another order differ by about a hundredth of this.
_LEAST_SPREAD = 0.05


def plan_for_cpu(model: Model) -> CpuPlan:
    """The model as it is, if the rearranged one does not give the same raw heads."""
    plain, plan = CpuPlan(model.proto.SerializeToString()), _rearranged(model)
    if plan != plain and (fault := _difference(plan, plain, model.spec)):
        log.warning(
            "rearranged for the CPU, this model gives other results (%s), so it runs as it is, more slowly. "
            "Please report a bug.",
            fault,
        )
        return plain
    return plan


def _rearranged(model: Model) -> CpuPlan:
    network = Network(model.proto)
    # A network that rounds between its layers magnifies the least change in a sum.
    rounded = {onnx.TensorProto.FLOAT16, onnx.TensorProto.INT8, onnx.TensorProto.UINT8}
    if rounded.isdisjoint(tensor.data_type for tensor in network.initializers.values()):
        network = without_splits(network).rewritten(_convolution_before_upsampling)
        network = network.rewritten(_gain_and_bias_as_batch_norm)
    return with_late_branches(network, model.spec.head)


def _difference(plan: CpuPlan, plain: CpuPlan, spec: ModelSpec) -> str | None:
    """On noise. A late branch is tried at a corner, an edge and the middle of its grid."""
    original, multiple = CpuNetwork(plain, 1), spec.input.multiple
    size = original.only_size or (
        (_CHECK_CELLS[0] * multiple, _CHECK_CELLS[1] * multiple) if multiple else spec.input.size
    )
    head = spec.head_at(size)
    picture = np.random.default_rng(0).random((1, 3, *size), np.float32) * np.float32(255 * spec.input.scale)
    expected = original.dense(picture)
    places: dict[str, list[int]] = {}
    boxes, first = [], 0
    for level in head.levels:
        cells = [0, level.cells - 2, (level.cells + level.columns) // 2] if level.cells > 4 else [0]
        places |= {field.tensor: cells for field in level.fields.values()}
        boxes += [first + cell for cell in cells]
        first += level.box_count
    try:
        network = CpuNetwork(plan, 1)
        dense = network.dense(picture)
        late: dict[str, Floats] = {}
        for kept in (False, True):
            late |= network.late(head, dense, np.array(boxes), kept)
    except RunError as error:
        return str(error)
    for name in head.tensors:
        right, found = expected[name], late[name] if name in late else dense[name]
        spread = max(float(right.std(dtype=np.float64)), _LEAST_SPREAD)
        if name in late:
            right, found = (values.reshape(len(values), -1)[:, places[name]] for values in (right, found))
        if not _error(found, right, head.rows_move) <= _MOST_ERROR * spread:
            return f"its output {name!r} differs"
    return None


def _error(found: Floats, right: Floats, any_order: bool) -> float:
    """Finished rows and queries change places at the least rounding, so they are compared in bulk."""
    if found.shape != right.shape:
        return np.inf
    if any_order:
        return float(np.abs(np.sort(found, axis=None) - np.sort(right, axis=None)).mean())
    return float(np.abs(found - right).max())


def _convolution_before_upsampling(
    network: Network, conv: onnx.NodeProto, constants: Arrays
) -> list[onnx.NodeProto]:
    """A 1x1 Conv of Concat(Resize(a), b) becomes Resize(Conv(a)) + Conv(b), so `a` costs a quarter."""
    parameters = _float_parameters(network, conv)
    concat = network.made_by(conv.input[0], "Concat") if parameters else None
    if concat is None or len(concat.input) != 2 or attributes(concat)["axis"] != 1:
        return []
    resize, given = network.made_by(concat.input[0], "Resize"), attributes(conv)
    if resize is None or attributes(resize).get("mode", b"nearest") != b"nearest":
        return []
    scales = network.constant(resize.input[2]) if len(resize.input) == 3 else None
    small_channels = _channels(network, resize.input[0])
    pointwise = (
        parameters[0].shape[2:] == (1, 1)
        and not any(given.get("pads", ()))
        and set(given.get("strides", [1])) == {1}
    )
    if not (pointwise and small_channels and scales is not None and scales.tolist() == [1, 1, 2, 2]):
        return []
    result = conv.output[0]
    small, large = f"{result}:small", f"{result}:large"
    constants[small], constants[large] = np.split(parameters[0], [small_channels], axis=1)
    upsample = rewired(resize, {resize.input[0]: f"{result}:a", resize.output[0]: f"{result}:upsampled"})
    upsample.name = ""  # ONNX Runtime refuses two nodes of one name
    return [
        make_node("Conv", [resize.input[0], small], [f"{result}:a"]),
        upsample,
        make_node("Conv", [concat.input[1], large, *conv.input[2:]], [f"{result}:b"]),
        make_node("Add", [f"{result}:b", f"{result}:upsampled"], [result]),
    ]


def _gain_and_bias_as_batch_norm(
    network: Network, add: onnx.NodeProto, constants: Arrays
) -> list[onnx.NodeProto]:
    """HGNet scales and shifts after each ReLU. As a Mul and an Add, that changes the memory layout twice."""
    source, numbers, node = "", [], add
    for kind in ("Add", "Mul"):
        fixed = [values for name in node.input if (values := network.constant(name)) is not None]
        if node.op_type != kind or len(fixed) != 1 or fixed[0].size != 1:
            return []
        numbers.append(fixed[0].item())
        source = next(name for name in node.input if network.constant(name) is None)
        if (node := network.producer.get(source, add)) is add:
            return []
    conv = network.made_by(node.input[0], "Conv") if node.op_type == "Relu" else None
    weights = network.initializers.get(conv.input[1]) if conv else None
    if weights is None or len(weights.dims) != 4:
        return []
    parts = zip(("gain", "bias", "mean", "variance"), (*numbers[::-1], 0, 1), strict=True)
    named = {f"{add.output[0]}:{part}": np.full(weights.dims[0], value, np.float32) for part, value in parts}
    constants |= named
    return [make_node("BatchNormalization", [source, *named], add.output, epsilon=0.0)]


def _float_parameters(network: Network, node: onnx.NodeProto) -> list[NDArray[np.float32]]:
    """The weights and bias of an ungrouped FP32 convolution; nothing for any other node."""
    if node.op_type != "Conv" or attributes(node).get("group", 1) != 1:
        return []
    found = [network.constant(name) for name in node.input[1:]]
    parameters = [values for values in found if values is not None and values.dtype == np.float32]
    return parameters if len(parameters) == len(found) else []


def _channels(network: Network, name: str) -> int | None:
    """Of a convolution's result, seen through its activation or a residual sum."""
    conv = network.made_by(network.origin(name, "Add", "LeakyRelu", "Mul", "Relu"), "Conv")
    weights = network.initializers.get(conv.input[1]) if conv else None
    return None if weights is None else int(weights.dims[0])
