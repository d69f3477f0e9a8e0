"""Reading an ONNX file, and bringing any export to one form: FP32, NCHW, constants as initializers."""

import graphlib
import os
import shlex
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from msgspec.structs import replace
from onnx import TensorProto, numpy_helper
from onnx.helper import make_node

from edge_yolo.core.errors import InputError, ModelError
from edge_yolo.core.files import read_bytes
from edge_yolo.core.limits import MAX_FILE_BYTES
from edge_yolo.core.spec import SPEC_VERSION, ModelSpec, damaged_spec
from edge_yolo.models.model import INPUT_NAME, Model
from edge_yolo.models.onnx.network import Arrays, Network, declared_dims, float_tensor, parts, reads, rewired
from edge_yolo.models.onnx.session import RunError
from edge_yolo.ops.packed_head import reach

_OLDEST_OPSET = 11
_IR_VERSIONS = 7, 10  # what every supported ONNX Runtime and TensorRT reads


def read_onnx(path: Path) -> tuple[onnx.ModelProto, bool]:
    """The model, and whether it was all in that file."""
    content = read_bytes(path)
    try:
        proto = onnx.load_model_from_string(content)
    except DecodeError:
        proto = onnx.ModelProto()
    if not (proto.graph.node and proto.graph.output and proto.opset_import):
        raise ModelError(f"{path}: {_why_not_onnx(content, path)}")
    # protobuf hands over text that is not UTF-8 as bytes.
    names = (getattr(part, key, "") for part in parts(proto) for key in ("name", "dim_param"))
    if any(isinstance(name, bytes) for name in names):
        raise ModelError(
            f"{path}: a name in it is not text, so the file is damaged. Copy or export it again."
        )
    return proto, not load_external_data(proto, path)


def require_numbers(proto: onnx.ModelProto, origin: object) -> None:
    """A network with NaN in it runs, and finds nothing."""
    floats = (TensorProto.FLOAT, TensorProto.FLOAT16)
    for tensor in proto.graph.initializer:
        if tensor.data_type in floats and np.isnan(numpy_helper.to_array(tensor)).any():
            raise ModelError(
                f"{origin}: the weights {tensor.name!r} include NaN. Training diverged or the file is "
                "damaged; export an earlier checkpoint."
            )


def _why_not_onnx(content: bytes, path: Path) -> str:
    if content.startswith((b"PK", b"\x80\x02")):
        return f"this is a PyTorch checkpoint or another archive, not ONNX. {_how_to_export(content, path)}"
    if content.startswith(b"version https://git-lfs"):
        return "this is a Git LFS pointer, not the ONNX file itself. Fetch that with 'git lfs pull'."
    if content.startswith(b"\x08"):
        return f"this ONNX file is cut short or damaged ({len(content):,} bytes). Copy or export it again."
    return "this is not an ONNX file. Pass an .onnx export, a TensorRT .engine or a Darknet .cfg."


def _how_to_export(checkpoint: bytes, path: Path) -> str:
    """A checkpoint names the modules that it was pickled from. It is searched as bytes, and never loaded."""
    weights = shlex.quote(str(path))
    ultralytics = f"yolo export model={weights} format=onnx"
    if b"ultralytics.nn." in checkpoint:
        return f"Export it, and pass the .onnx file that this writes: {ultralytics}"
    if b"models.yolo\n" in checkpoint:
        flags = "--grid" if b"SPPCSPC" in checkpoint or b"IDetect" in checkpoint else "--include onnx"
        return f"Export it from its trainer's folder: python export.py --weights {weights} {flags}"
    return f"Export it with its trainer. If that is Ultralytics: {ultralytics}"


def normalised(proto: onnx.ModelProto, origin: object) -> tuple[Network, bool, list[str]]:
    """The same function of one float32 NCHW input, INPUT_NAME; whether the file's is uint8; and notes.

    Edits `proto`.
    """
    notes = []
    if _widen_halves(proto.graph):
        notes.append("The file is FP16. It is widened to FP32, and each backend picks its own precision.")
    if Network(proto).opset < _OLDEST_OPSET:
        try:
            proto = onnx.version_converter.convert_version(proto, _OLDEST_OPSET)
        except (RuntimeError, onnx.version_converter.ConvertError) as error:
            raise ModelError(f"{origin}: its opset is too old ({error}). Export it at 11 or later.") from None
    proto.ir_version = min(max(proto.ir_version, _IR_VERSIONS[0]), _IR_VERSIONS[1])
    network = Network(proto)

    picture, sizes = _inputs(network, origin)
    uint8, dims = picture.type.tensor_type.elem_type == TensorProto.UINT8, declared_dims(picture)
    constants: Arrays = {"input:frame": np.array(0, np.int64)}
    # With a size of 1 x 1 and a scale of 1, boxes come in fractions or in the network's own pixels.
    for value in sizes:
        kind = onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
        constants[value.name] = np.ones([dim or 1 for dim in declared_dims(value)], kind)
        notes.append(f"The input {value.name!r} is taken for a size or a scale, and is fixed at 1.")

    steps: list[tuple[str, list[str], dict[str, Any]]] = [("Cast", [], {"to": TensorProto.UINT8})] * uint8
    unbatched, dims = len(dims) == 3, [1, *dims][-4:]
    if dims[1] not in (1, 3) and dims[3] in (1, 3):
        steps.append(("Transpose", [], {"perm": [0, 2, 3, 1]}))
        dims = [dims[0], dims[3], dims[1], dims[2]]
    steps += [("Gather", ["input:frame"], {})] * unbatched
    nodes, fed = [], INPUT_NAME
    for kind_of_node, operands, settings in steps:
        nodes.append(make_node(kind_of_node, [fed, *operands], [fed := f"file:{kind_of_node}"], **settings))

    # Prefixes keep the exporter's names apart from the ones that our passes add.
    names = {name: f"_{name}" for name in network.producer if name == INPUT_NAME or name.startswith("head")}
    names[picture.name] = fed
    nodes += [rewired(node, names) for node in _in_running_order(network, origin)]
    constants |= {names.get(name, name): value for name, value in network.constant_nodes().items()}
    taken = float_tensor(INPUT_NAME, [dims[0], dims[1] or 3, *dims[2:]])
    outputs = [names.get(name, name) for name in network.outputs]
    network = network.rebuilt(nodes, [taken], outputs, constants)
    if not network.inputs:
        raise ModelError(
            f"{origin}: its outputs do not depend on its input, so it is damaged. Export it again."
        )
    return network, uint8, notes


def _inputs(network: Network, origin: object) -> tuple[onnx.ValueInfoProto, list[onnx.ValueInfoProto]]:
    """The picture, and any pairs of numbers beside it, such as the size that a DETR scales its boxes to."""
    inputs = [value for value in network.proto.graph.input if value.name not in network.initializers]
    sizes = [value for value in inputs if declared_dims(value)[-1:] == [2] and len(declared_dims(value)) < 3]
    match [value for value in inputs if value not in sizes]:
        case [picture] if picture.type.tensor_type.elem_type in (TensorProto.FLOAT, TensorProto.UINT8):
            dims = declared_dims(picture)
            if len(dims) in (3, 4) and (dims[-3] in (1, 3, None) or dims[-1] in (1, 3)):
                return picture, sizes
    taken = ", ".join(onnx.helper.printable_value_info(value) for value in inputs) or "nothing"
    raise ModelError(
        f"{origin}: this is not a YOLO detector that edge-yolo knows: it takes {taken}, not one float or "
        "uint8 picture of 1 or 3 channels. Export a detection model with its trainer's defaults."
    )


def _in_running_order(network: Network, origin: object) -> list[onnx.NodeProto]:
    """Converters and quantisers often leave nodes out of order, which ONNX Runtime forgives."""
    maker = {name: index for index, node in enumerate(network.nodes) for name in node.output}
    needs = {
        i: [maker[name] for name in reads(node) if name in maker] for i, node in enumerate(network.nodes)
    }
    if all(need < index for index, earlier in needs.items() for need in earlier):
        return network.nodes
    try:
        return [network.nodes[index] for index in graphlib.TopologicalSorter(needs).static_order()]
    except graphlib.CycleError:
        raise ModelError(
            f"{origin}: its graph has a cycle, so the file is damaged. Export it again."
        ) from None


def _widen_halves(graph: onnx.GraphProto) -> bool:
    """Turn every FP16 tensor into FP32, in place. Says whether there were any."""
    found = False
    tensors = list(graph.initializer)
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("t"):
                tensors.append(attribute.t)
            elif attribute.HasField("g"):
                found |= _widen_halves(attribute.g)
            elif node.op_type == "Cast" and attribute.name == "to" and attribute.i == TensorProto.FLOAT16:
                attribute.i = TensorProto.FLOAT
    for tensor in tensors:
        if tensor.data_type == TensorProto.FLOAT16:
            values = numpy_helper.to_array(tensor).astype(np.float32)
            tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
            found = True
    for value in (*graph.input, *graph.output, *graph.value_info):
        if value.type.tensor_type.elem_type == TensorProto.FLOAT16:
            value.type.tensor_type.elem_type = TensorProto.FLOAT
    return found


def load_external_data(proto: onnx.ModelProto, path: Path) -> bool:
    """Bring every tensor's values into `proto`. Says whether any were outside it.

    Which paths onnx's own loader follows depends on its version, and it reads any number of bytes.
    """
    outside = _kept_outside(proto)
    try:
        pieces = [_piece(tensor, path) for tensor in outside]
        total = proto.ByteSize() + sum(length for _, _, length in pieces)
        if total > MAX_FILE_BYTES:
            raise ModelError(
                f"{path}: with its external weights it has {total:,} bytes, and the limit is "
                f"{MAX_FILE_BYTES:,}. Export a smaller model."
            )
        for tensor, (source, offset, length) in zip(outside, pieces, strict=True):
            with source.open("rb") as file:
                file.seek(offset)
                tensor.raw_data = file.read(length)
            tensor.ClearField("data_location")
            tensor.ClearField("external_data")
    except OSError as error:
        raise ModelError(
            f"{path}: its weights are in another file, {error.filename}, which cannot be read: "
            f"{error.strerror}. Keep the two together."
        ) from None
    return bool(outside)


def external_files(content: bytes, path: Path) -> list[Path]:
    """The files that the ONNX file at `path` names, unread. Damage is left for the loader to report."""
    try:
        proto = onnx.load_model_from_string(content)
    except DecodeError:
        return []
    locations = {_entries(tensor).get("location") for tensor in _kept_outside(proto)}
    return [path.parent / name for name in locations if isinstance(name, str) and "\0" not in name]


def _kept_outside(proto: onnx.ModelProto) -> list[TensorProto]:
    tensors = (part for part in parts(proto) if isinstance(part, TensorProto))
    return [tensor for tensor in tensors if tensor.data_location == TensorProto.EXTERNAL]


def _entries(tensor: TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


def _piece(tensor: TensorProto, path: Path) -> tuple[Path, int, int]:
    """The file, offset and length."""
    entries = _entries(tensor)
    location, folder = entries.get("location", ""), path.parent.resolve()
    source = Path(os.path.realpath(folder / location))
    if not source.is_relative_to(folder):
        raise ModelError(
            f"{path}: it names weights in {location!r}, which is or links to a place outside its folder. "
            "Export it again, with the weights beside it."
        )
    size, offset = source.stat().st_size, int(entries.get("offset", 0))
    length = int(entries.get("length", size - offset))
    if not (source.is_file() and 0 <= offset <= offset + length <= size):
        raise ModelError(
            f"{path}: its weights file {location!r} is cut short or another model's. Copy it again."
        )
    return source, offset, length


def stored_model(proto: onnx.ModelProto, spec_json: str, path: Path) -> Model:
    """A prepared ONNX file, which is tried once against the spec that it carries."""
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
