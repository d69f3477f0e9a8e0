"""Finding FP16 overflow with no GPU."""

from collections.abc import Sequence

import numpy as np
from onnx import TensorProto

from edge_yolo.backends.gpu.engine.shape_profile import Profile
from edge_yolo.building.precision.ranges import element_types, measure
from edge_yolo.core.frame import Frame
from edge_yolo.models.model import Model
from edge_yolo.models.onnx.network import Network
from edge_yolo.ops.letterbox import letterbox

_LARGEST = float(np.finfo(np.float16).max)


def overflow_faults(model: Model, profile: Profile, frames: Sequence[Frame]) -> list[str]:
    """ONNX Runtime computes FP16 layers in FP32, which hides an overflow, so their ranges are read."""
    network = Network(model.proto)
    types = element_types(network)
    halves = [name for name in network.producer if types.get(name) == TensorProto.FLOAT16]
    if not halves:
        return []
    spec = model.spec.input
    pictures = (letterbox(frame, spec, profile.size_for(spec, frame.size))[0] for frame in frames)
    peaks = measure(network, pictures).peaks
    return [f"the tensor {name!r} overflows FP16" for name in halves if peaks.get(name, 0) > _LARGEST][:1]
