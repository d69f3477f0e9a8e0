"""ONNX Runtime 1.23, the last for Python 3.10, truncates where an FP16 QuantizeLinear should round."""

from functools import cache

import numpy as np
import onnx
from onnx import TensorProto
from onnx.helper import make_node

from edge_yolo.models.onnx.onnx_runtime import load_onnxruntime

_PROBE = """<ir_version: 9, opset_import: ["": 19]>
probe (float16[1] x, float16 scale) => (uint8[1] y) { y = QuantizeLinear(x, scale) }"""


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
    probe = onnx.parser.parse_model(_PROBE).SerializeToString()
    session = load_onnxruntime().InferenceSession(probe, providers=["CPUExecutionProvider"])
    return bool(
        session.run(None, {"x": np.full(1, 0.75, np.float16), "scale": np.ones((), np.float16)})[0] == 0
    )
