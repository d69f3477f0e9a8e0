"""How large a network's float tensors get on real pictures. Only one picture is in memory at a time."""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx.helper import make_node, tensor_dtype_to_np_dtype

from edge_yolo.models.model import INPUT_NAME
from edge_yolo.models.onnx.network import Network

# A bin is a float32's exponent and the first 5 bits of its mantissa, so no range need be known beforehand.
_DROPPED_BITS = 18
_BINS = 1 << (31 - _DROPPED_BITS)
_BIN_CENTRES = ((np.arange(_BINS, dtype=np.uint32) << _DROPPED_BITS) + (1 << _DROPPED_BITS - 1)).view(
    np.float32
)
_FLOAT_TYPES = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16)
_COUNTED_WHOLE = 1 << 16
_COUNTED_STEP = 7  # larger tensors are sampled, at a prime step so as to fall on every column


class Ranges(NamedTuple):
    pictures: int
    peaks: Mapping[str, float]  # the largest magnitude in each float tensor that follows the picture
    counts: Mapping[str, NDArray[np.int64]]

    def histogram(self, name: str) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
        """The magnitudes that occur in a counted tensor, to 2 %, and how often."""
        seen = np.flatnonzero(self.counts[name])
        return _BIN_CENTRES[seen].astype(np.float64), self.counts[name][seen]


def element_types(network: Network) -> dict[str, int]:
    """Each tensor's onnx.TensorProto type, as far as it can be inferred."""
    graph = onnx.shape_inference.infer_shapes(network.proto).graph
    values = (*graph.value_info, *graph.input, *graph.output)
    types = {value.name: int(value.type.tensor_type.elem_type) for value in values}
    return types | {name: int(tensor.data_type) for name, tensor in network.initializers.items()}


def measure(
    network: Network, pictures: Iterable[NDArray[np.float32]], counted: Collection[str] = ()
) -> Ranges:
    """`pictures` are network inputs. The FP32 tensors in `counted` also get a histogram."""
    types = element_types(network)
    floats = sorted(name for name in network.pixel_dependent if types.get(name) in _FLOAT_TYPES)
    probes = [probe for name in floats for probe in _peak_probe(name)]
    peak_names = [f"{name}:peak" for name in floats]
    run = network.rebuilt([*network.nodes, *probes], outputs=[*peak_names, *counted]).runner()
    input_type = tensor_dtype_to_np_dtype(types[INPUT_NAME])

    seen, peaks = 0, np.zeros(len(floats))
    counts = {name: np.zeros(_BINS, np.int64) for name in counted}
    for picture in pictures:
        values = run({INPUT_NAME: picture.astype(input_type, copy=False)})
        peaks = np.fmax(peaks, [values[name] for name in peak_names])
        for name, bins in counts.items():
            step = _COUNTED_STEP if values[name].size > _COUNTED_WHOLE else 1
            magnitudes = np.abs(values[name].ravel()[seen % step :: step])
            bins += np.bincount(magnitudes.view(np.uint32) >> _DROPPED_BITS, minlength=_BINS)
        seen += 1
    return Ranges(seen, dict(zip(floats, peaks.tolist(), strict=True)), counts)


def overflowing(network: Network, pictures: Iterable[NDArray[np.float32]]) -> list[str]:
    """The FP16 tensors that pass its limit. ONNX Runtime may compute them in FP32, which hides that."""
    types = element_types(network)
    halves = [name for name in network.producer if types.get(name) == onnx.TensorProto.FLOAT16]
    peaks = measure(network, pictures).peaks if halves else {}
    return [name for name in halves if peaks.get(name, 0) > float(np.finfo(np.float16).max)]


def _peak_probe(name: str) -> list[onnx.NodeProto]:
    """Widened first, so that a value past FP16's limit is read as it is."""
    return [
        make_node("Cast", [name], [f"{name}:wide"], to=onnx.TensorProto.FLOAT),
        make_node("Abs", [f"{name}:wide"], [f"{name}:magnitudes"]),
        make_node("ReduceMax", [f"{name}:magnitudes"], [f"{name}:peak"], keepdims=0),
    ]
