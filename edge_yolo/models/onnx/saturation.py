"""On x86 without VNNI, ONNX Runtime adds unsigned-by-signed products in 16 bits, where they saturate.

Its unsigned kernels are exact, and adding 128 to both an integer and its zero point changes no value.
`session.x64quantprecision` does that too, but then refuses shared zero points and signed QLinearConv.
"""

from functools import cache

import numpy as np
import onnx
from onnx import TensorProto
from onnx.numpy_helper import from_array, to_array

from edge_yolo.models.onnx.onnx_runtime import load_onnxruntime

# Where each operator takes its weights, their zero point, and the zero point of what they multiply.
_PRODUCTS = {
    "MatMulInteger": (1, 3, 2),
    "QGemm": (3, 5, 2),
    "QLinearConv": (3, 5, 2),
    "QLinearMatMul": (3, 5, 2),
}
_PROBE = """<ir_version: 9, opset_import: ["": 19]>
probe (uint8[2, 2] x, int8[2, 2] w) => (int32[2, 2] y) { y = MatMulInteger(x, w) }"""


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
    probe = onnx.parser.parse_model(_PROBE).SerializeToString()
    session = load_onnxruntime().InferenceSession(probe, providers=["CPUExecutionProvider"])
    (sums,) = session.run(None, {"x": np.full((2, 2), 255, np.uint8), "w": np.full((2, 2), 127, np.int8)})
    return bool((sums != 2 * 255 * 127).any())
