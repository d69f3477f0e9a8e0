"""Opening a prepared ONNX file, which is tried once against the spec that it carries."""

from pathlib import Path

import numpy as np
import onnx
from msgspec.structs import replace

from edge_yolo.core.errors import InputError
from edge_yolo.core.spec import SPEC_VERSION, ModelSpec, damaged_spec
from edge_yolo.models.model import INPUT_NAME, Model
from edge_yolo.models.onnx.network import Network
from edge_yolo.models.onnx.session import RunError
from edge_yolo.ops.packed_head import reach


def stored_model(proto: onnx.ModelProto, spec_json: str, path: Path) -> Model:
    spec = ModelSpec.from_json(spec_json, path)
    try:
        _trial_run(Network(proto), spec)
    except InputError as error:
        raise damaged_spec(path, f"it does not suit the graph: {str(error).rstrip('.')}") from None
    return Model(proto, replace(spec, version=SPEC_VERSION))


def _trial_run(network: Network, spec: ModelSpec) -> None:
    if network.inputs != [INPUT_NAME]:
        raise RunError(f"the inputs are {network.inputs}")
    declared = network.proto.graph.input[0].type.tensor_type
    height, width = (dim.dim_value for dim in declared.shape.dim[2:])
    if height and width:  # it was written for one frame size
        if height > spec.input.height or width > spec.input.width:
            raise RunError(f"the input is {height}x{width}")
        spec = spec.resized(height, width)
    picture = np.zeros((1, 3, *spec.input.size), onnx.helper.tensor_dtype_to_np_dtype(declared.elem_type))
    outputs = network.runner()({INPUT_NAME: picture})
    for name, needed in reach(spec.head).items():
        if name not in outputs or np.size(outputs[name]) < needed:
            raise RunError(f"there is no output {name!r} of {needed:,} values")
    for level in spec.head.levels if spec.input.multiple else ():
        for field in level.fields.values():
            if outputs[field.tensor].shape[2:] != (level.rows, level.columns):
                raise RunError(f"{field.tensor!r} is no grid of {level.rows}x{level.columns}")
