"""Two faults of ONNX Runtime in quantised graphs. Each is probed for, and the graph is rewritten to avoid it.

On x86 without VNNI, it adds unsigned-by-signed products in 16 bits, where they saturate. Its unsigned kernels
are exact, and adding 128 to both an integer and its zero point changes no value. `session.x64quantprecision`
does that too, but then refuses shared zero points and signed QLinearConv.

Release 1.23, the last for Python 3.10, truncates where an FP16 QuantizeLinear should round.
"""

from functools import cache
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto
from onnx.helper import make_node
from onnx.numpy_helper import from_array, to_array

from edge_yolo.models.onnx.onnx_runtime import load_onnxruntime

# Where each operator takes its weights, their zero point, and the zero point of what they multiply.
_PRODUCTS = {
    "MatMulInteger": (1, 3, 2),
    "QGemm": (3, 5, 2),
    "QLinearConv": (3, 5, 2),
    "QLinearMatMul": (3, 5, 2),
}
_SUM_PROBE = """<ir_version: 9, opset_import: ["": 19]>
probe (uint8[2, 2] x, int8[2, 2] w) => (int32[2, 2] y) { y = MatMulInteger(x, w) }"""
_ROUNDING_PROBE = """<ir_version: 9, opset_import: ["": 19]>
probe (float16[1] x, float16 scale) => (uint8[1] y) { y = QuantizeLinear(x, scale) }"""


def without_saturation(content: bytes) -> bytes:
    """The same model, with unsigned integers if this processor needs them."""
    if not _saturates():
        return content
    proto = onnx.load_model_from_string(content)
    make_unsigned(proto.graph)
    unsigned: bytes = proto.SerializeToString()
    return unsigned


def make_unsigned(graph: onnx.GraphProto) -> None:
    """Shift INT8 weights and Q/DQ pairs to UINT8. Operators that are signed on both sides are exact."""
    constants = {tensor.name: tensor for tensor in graph.initializer}
    constants |= {node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"}
    signed = {name for name, tensor in constants.items() if tensor.data_type == TensorProto.INT8}
    pairs = _signed_pairs(graph, signed)
    added: dict[str, onnx.TensorProto] = {}

    def shift(node: onnx.NodeProto, index: int, omitted_shape: tuple[int, ...] = ()) -> None:
        name = _input(node, index)
        values = to_array(constants[name]) if name else np.zeros(omitted_shape, np.int8)
        node.input.extend([""] * (index + 1 - len(node.input)))
        node.input[index] = twin = f"{name or node.output[0]}:unsigned"
        added[twin] = from_array((values.astype(np.int16) + 128).astype(np.uint8), twin)

    for node in graph.node:
        if pairs.intersection([*node.input, *node.output]):
            shift(node, 2)
        elif node.op_type == "DequantizeLinear":
            if node.input[0] in signed and all(name in constants for name in node.input if name):
                shift(node, 0)
                shift(node, 2, tuple(constants[node.input[1]].dims))
        elif node.op_type in _PRODUCTS:
            weights, zero, other_zero = (_input(node, index) for index in _PRODUCTS[node.op_type])
            if weights in signed and zero in {"", *signed} and other_zero not in {"", *signed}:
                for index in _PRODUCTS[node.op_type][:2]:
                    shift(node, index)
    graph.initializer.extend(added.values())
    del graph.value_info[:]


def _signed_pairs(graph: onnx.GraphProto, signed: set[str]) -> set[str]:
    """The INT8 tensors that pass from a Q to its DQs, and nowhere else."""
    made, seen = set(), {value.name for value in graph.output}
    for node in graph.node:
        is_signed = _input(node, 2) in signed
        if is_signed and node.op_type == "QuantizeLinear":
            made.add(node.output[0])
        elif not (is_signed and node.op_type == "DequantizeLinear"):
            seen.update(node.input)
    return made - seen


def _input(node: onnx.NodeProto, index: int) -> str:
    return str(node.input[index]) if index < len(node.input) else ""


@cache
def _saturates() -> bool:
    sums = _run(_SUM_PROBE, x=np.full((2, 2), 255, np.uint8), w=np.full((2, 2), 127, np.int8))
    return bool((sums != 2 * 255 * 127).any())


def with_half_rounding_fixed(content: bytes) -> bytes:
    """The same model, with its FP16 Q/DQ computed in FP32 if this ONNX Runtime needs that."""
    if not _truncates():
        return content
    proto = onnx.load_model_from_string(content)
    halves = {tensor.name for tensor in proto.graph.initializer if tensor.data_type == TensorProto.FLOAT16}
    nodes = []
    for node in proto.graph.node:
        is_half = node.op_type in ("QuantizeLinear", "DequantizeLinear") and node.input[1] in halves
        nodes += _in_fp32(node) if is_half else [node]
    graph = onnx.GraphProto(node=nodes)
    del proto.graph.node[:]
    proto.graph.MergeFrom(graph)
    widened: bytes = proto.SerializeToString()
    return widened


def _in_fp32(node: onnx.NodeProto) -> list[onnx.NodeProto]:
    result, quantises = node.output[0], node.op_type == "QuantizeLinear"
    casts = []
    for index in (0, 1) if quantises else (1,):
        casts.append(make_node("Cast", [node.input[index]], [f"{result}:wide{index}"], to=TensorProto.FLOAT))
        node.input[index] = casts[-1].output[0]
    if quantises:
        return [*casts, node]
    node.output[0] = f"{result}:wide_result"
    return [*casts, node, make_node("Cast", node.output, [result], to=TensorProto.FLOAT16)]


@cache
def _truncates() -> bool:
    return bool(_run(_ROUNDING_PROBE, x=np.full(1, 0.75, np.float16), scale=np.ones((), np.float16)) == 0)


def _run(probe: str, **inputs: Any) -> Any:
    content = onnx.parser.parse_model(probe).SerializeToString()
    session = load_onnxruntime().InferenceSession(content, providers=["CPUExecutionProvider"])
    return session.run(None, inputs)[0]
