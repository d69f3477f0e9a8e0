"""Finding FP16 overflow with no GPU."""

from collections.abc import Sequence

import numpy as np
from onnx import TensorProto
from onnx.helper import make_node, tensor_dtype_to_np_dtype

from edge_yolo.core.frame import Frame
from edge_yolo.engine.profile import Profile
from edge_yolo.graph.model import INPUT_NAME, Model
from edge_yolo.graph.network import Network
from edge_yolo.graph.precision.ranges import element_types
from edge_yolo.ops.letterbox import letterbox

_LARGEST = float(np.finfo(np.float16).max)


def overflow_faults(model: Model, profile: Profile, frames: Sequence[Frame]) -> list[str]:
    """ONNX Runtime computes FP16 layers in FP32, which hides an overflow, so their ranges are read."""
    network = Network(model.proto)
    types = element_types(network)
    halves = [
        name for node in network.nodes for name in node.output if types.get(name) == TensorProto.FLOAT16
    ]
    if not halves:
        return []
    probes = [
        probe
        for name in halves
        for probe in (
            make_node("Cast", [name], [f"{name}:wide"], to=TensorProto.FLOAT),
            make_node("Abs", [f"{name}:wide"], [f"{name}:size"]),
            make_node("ReduceMax", [f"{name}:size"], [f"{name}:peak"], keepdims=0),
        )
    ]
    run = network.rebuilt([*network.nodes, *probes], outputs=[f"{name}:peak" for name in halves]).runner()
    picture = model.spec.input
    dtype = tensor_dtype_to_np_dtype(types[INPUT_NAME])
    for frame in frames:
        tensor, _ = letterbox(frame, picture, profile.size_for(picture, frame.size))
        peaks = run({INPUT_NAME: tensor.astype(dtype)})
        for name in halves:
            if name in network.pixel_dependent and not float(peaks[f"{name}:peak"]) <= _LARGEST:
                return [f"the tensor {name!r} overflows FP16"]
    return []
