"""From a trainer's ONNX export to a prepared Model: recognise the head, cut the tail, free the shape."""

from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path

import numpy as np
import onnx
from msgspec.structs import replace
from onnx.helper import make_node

from edge_yolo.core.errors import InputError, ModelError
from edge_yolo.core.head import HeadSpec, Task
from edge_yolo.core.limits import check_network_size
from edge_yolo.core.spec import SPEC_METADATA_KEY, ModelSpec, Size, damaged_spec
from edge_yolo.models.layouts.families import family_spec
from edge_yolo.models.layouts.grids import Grid, raw_branched_head, raw_head
from edge_yolo.models.layouts.hints import Hints
from edge_yolo.models.layouts.metadata import Metadata, stored_size, with_metadata
from edge_yolo.models.layouts.tasks import stated_task
from edge_yolo.models.layouts.whole import TAIL_KEPT, spec_from_outputs
from edge_yolo.models.model import INPUT_NAME, Model
from edge_yolo.models.onnx.builtin_nms import BuiltInSelection, split_selection
from edge_yolo.models.onnx.fit import Freed, freed
from edge_yolo.models.onnx.heads import feature_maps, find_heads, joined_heads, split_prototypes
from edge_yolo.models.onnx.loading import normalised
from edge_yolo.models.onnx.network import Network, Shape, float_tensor, rewired
from edge_yolo.models.onnx.recognise import family_of, recognise
from edge_yolo.models.onnx.session import RunError
from edge_yolo.models.onnx.tables import classes_are_assumed, is_decoded_table, require_plausible_table
from edge_yolo.models.onnx.tail import Tail
from edge_yolo.ops.packed_head import reach

_USUAL_SIZE = 640, 640
_EXTRAS = {"detect": "", "pose": " and keypoints", "segment": " and mask weights", "obb": " and angles"}


def prepare_export(proto: onnx.ModelProto, hints: Hints, path: Path) -> Model:
    """A prepared file comes back as it is. Names, sizes and thresholds in `hints` are not yet applied."""
    metadata = {entry.key: entry.value for entry in proto.metadata_props}
    if SPEC_METADATA_KEY in metadata:
        return stored_model(proto, metadata[SPEC_METADATA_KEY], path)
    stated_task(metadata, hints, path)
    network, notes = normalised(proto, path)
    declared = tuple(dim.dim_value for dim in network.proto.graph.input[0].type.tensor_type.shape.dim)
    exported = stored_size(metadata)
    try:
        # A cut network is resized afterwards, and one that stays whole keeps the size that it gets here.
        shape = _input_shape(declared, exported or hints.imgsz, path)
        if (model := _cut(network, shape, metadata, hints, path)) is None:
            shape = _input_shape(declared, hints.imgsz or exported, path)
            model = _whole(network, shape, metadata, hints, path)
    except RunError as error:
        raise ModelError(
            f"{path}: at {shape[2]}x{shape[3]}, {error} Check --imgsz, or export it again."
        ) from None
    if not all(declared[2:]):
        notes.append(
            f"The input is dynamic; it is run at {shape[2]}x{shape[3]} unless --imgsz says otherwise."
        )
    return Model(model.proto, replace(model.spec, evidence=(*notes, *model.spec.evidence)))


def _input_shape(declared: Shape, size: Size | None, path: Path) -> Shape:
    """`size` fills the sides that the file leaves free, which it declares as 0."""
    batch, _, height, width = (
        fixed or free for fixed, free in zip(declared, (1, 3, *(size or _USUAL_SIZE)), strict=True)
    )
    check_network_size(path, height, width, batch)
    return batch, 3, height, width


def _cut(network: Network, input_shape: Shape, metadata: Metadata, hints: Hints, path: Path) -> Model | None:
    """None if the head cannot be found, or its tail does something that our decoder does not."""
    size = input_shape[2], input_shape[3]
    selection = split_selection(network)
    dense = selection.dense
    if hints.family == "yolov1" or not dense.outputs:
        return None
    shapes = dense.traced_shapes(input_shape)
    masks, levels = split_prototypes(dense, shapes, find_heads(dense, shapes, size))
    if not levels or _bypassing_heads(dense, [*chain(*levels), *filter(None, [masks])]):
        return None
    read = _read_head(dense, shapes, levels, masks, stated_task(metadata, hints, path), hints, path)
    if read is None:
        return None
    head, proof = replace(read[0], nms=selection.nms), read[1]

    names = {tensor: f"head{index}" for index, tensor in enumerate(head.tensors)}
    trunk = dense.rebuilt([rewired(node, names) for node in dense.nodes], outputs=list(names.values()))
    shapes |= {new: shapes[old] for old, new in names.items()}
    multiple = max(feature_maps(trunk, shapes, size).values())
    free = freed(trunk, shapes, multiple)

    family = family_of(head, trunk, metadata, hints)
    if family == "yolov7" and head.class_channels == 1 and head.levels[0].objectness and not head.extra:
        head = head.scored_by_objectness()  # YOLOv7 does not train a lone class, and its own NMS ignores it
    evidence = (_structure(levels), proof, *_selection_note(selection), _freedom_note(free, multiple))
    spec = family_spec(family, size, head.renamed(names), evidence)
    spec = replace(
        spec,
        input=replace(spec.input, multiple=multiple if free.resizable else None, batchable=free.batchable),
        defaults=replace(spec.defaults, **selection.settings),
    )
    return _packaged(free.network, shapes, with_metadata(spec, metadata))


def _bypassing_heads(dense: Network, grids: Sequence[Grid]) -> set[str]:
    """Tensors that carry the picture into the tail other than through a head."""
    heads = {grid.tensor for grid in grids}
    tail = dense.downstream(heads, through_shapes=False)
    read = (name for node in dense.nodes if node.output[0] in tail - heads for name in node.input)
    return ({*read, *dense.outputs} & dense.pixel_dependent) - tail


def _read_head(
    dense: Network,
    shapes: Mapping[str, Shape],
    levels: Sequence[Sequence[Grid]],
    masks: Grid | None,
    task: Task | None,
    hints: Hints,
    path: Path,
) -> tuple[HeadSpec, str] | None:
    size = shapes[INPUT_NAME][2], shapes[INPUT_NAME][3]
    if masks:
        dense = dense.rebuilt(outputs=[name for name in dense.outputs if name != masks.tensor])
    tail = Tail(dense, [*chain(*levels)], shapes, size)
    head = recognise(tail, levels, size, masks)
    if head is None and (joined := joined_heads(dense, shapes, levels)):
        head = recognise(Tail(dense, [*chain(*joined)], shapes, size), joined, size, masks)
    if head:
        same = f"{head.box_count:,} boxes{_EXTRAS[head.task]}"
        return (
            head,
            f"On random heads, the file's own tail and our decoder give the same {same}. The tail is cut.",
        )
    if not tail.is_rearrangement():
        return None
    if masks or task not in (None, "detect"):
        raise ModelError(
            f"{path}: this is a {task or 'segment'!r} model whose outputs are raw heads, and those are "
            "read for boxes only. Export it with its decode tail."
        )
    proof = "The outputs are the raw heads, so their rules come from the spec, unproven."
    if all(len(level) == 1 and level[0].channels > 5 for level in levels):
        return raw_head([level[0] for level in levels], size, hints, path)[1], proof
    head = raw_branched_head(levels, size, hints, path)
    return (head, proof) if head else None


def _whole(network: Network, input_shape: Shape, metadata: Metadata, hints: Hints, path: Path) -> Model:
    picture = np.random.default_rng(0).random(input_shape, np.float32)
    outputs = network.runner()({INPUT_NAME: picture})
    shapes = {INPUT_NAME: input_shape} | {name: np.shape(values) for name, values in outputs.items()}
    spec = spec_from_outputs(input_shape, {name: shapes[name] for name in outputs}, metadata, hints, path)
    if is_decoded_table(spec.head):
        first = {name: values[0] for name, values in outputs.items()}
        require_plausible_table(spec, first, path, assumed=classes_are_assumed(spec, metadata, hints))
    if spec.family != "yolov1":
        spec = spec.noting(TAIL_KEPT, notice=True)
    return _packaged(network.rebuilt(outputs=spec.head.tensors), shapes, spec)


def _packaged(network: Network, shapes: Mapping[str, Shape], spec: ModelSpec) -> Model:
    batch = "batch" if spec.input.batchable else 1
    sides: tuple[int | str, ...] = ("height", "width") if spec.input.multiple else spec.input.size
    outputs = [
        float_tensor(
            name, [batch, shapes[name][1], None, None] if spec.input.multiple else [batch, *shapes[name][1:]]
        )
        for name in network.outputs
    ]
    nodes, exported_batch = network.nodes, shapes[INPUT_NAME][0]
    if exported_batch > 1 and not spec.input.batchable:
        # The batch is baked in beyond our rewrites, so one frame fills it and the first result is taken.
        names = {name: f"{name}:batch" for name in (INPUT_NAME, *network.outputs)}
        nodes = [
            make_node("Concat", [INPUT_NAME] * exported_batch, [names[INPUT_NAME]], axis=0),
            *(rewired(node, names) for node in nodes),
            *(make_node("Gather", [names[name], "first:frame"], [name]) for name in network.outputs),
        ]
    inputs = [float_tensor(INPUT_NAME, [batch, 3, *sides])]
    return Model(network.rebuilt(nodes, inputs, outputs, {"first:frame": np.zeros(1, np.int64)}).proto, spec)


def _structure(levels: Sequence[Sequence[Grid]]) -> str:
    grids = ", ".join(f"{level[0].rows}x{level[0].columns}" for level in levels)
    channels = " + ".join(str(grid.channels) for grid in levels[0])
    return f"The last convolutions give {channels} channels on grids of {grids}."


def _selection_note(selection: BuiltInSelection) -> list[str]:
    settings = ", ".join(f"{key} {value}" for key, value in selection.settings.items() if value is not False)
    kept = f", and leaves these defaults: {settings}" if settings else ""
    return [f"The built-in {selection.kind} is cut{kept}."] if selection.kind else []


def _freedom_note(free: Freed, multiple: int) -> str:
    size = f"other multiples of {multiple}" if free.resizable else "the exported size only"
    batches = "in batches too" if free.batchable else "one frame at a time"
    return f"Trial runs of the cut network work at {size}, {batches}."


def stored_model(proto: onnx.ModelProto, spec_json: str, path: Path) -> Model:
    spec = ModelSpec.from_json(spec_json, path)
    try:
        _trial_run(Network(proto), spec)
    except InputError as error:
        raise damaged_spec(path, f"it does not suit the graph: {str(error).rstrip('.')}") from None
    return Model(proto, spec)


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
