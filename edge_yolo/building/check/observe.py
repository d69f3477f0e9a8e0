"""Running a model or an engine on pictures, and keeping just enough of each result to compare it."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from edge_yolo.backends.gpu.backend import GpuBackend
from edge_yolo.backends.gpu.engine.execution import Engine
from edge_yolo.backends.gpu.engine.manifest import Observation
from edge_yolo.backends.gpu.engine.plugin import loading_with
from edge_yolo.backends.gpu.engine.shape_profile import Profile
from edge_yolo.core.detections import Detections
from edge_yolo.core.errors import CheckError
from edge_yolo.core.frame import Frame
from edge_yolo.core.head import HeadSpec
from edge_yolo.core.masks import Masks
from edge_yolo.core.settings import Settings
from edge_yolo.core.spec import ModelSpec
from edge_yolo.ops.fields import Floats, Outputs, view
from edge_yolo.ops.letterbox import letterbox
from edge_yolo.ops.nms import pairwise_iou
from edge_yolo.ops.select import select

KERNELS_ADVICE = "Use --backend cpu, and report a bug with what edge-yolo doctor prints."

_LISTED = 300
_SAMPLED = 2048

_Network = Callable[[Floats], Outputs]


def backend_for_check(load: Callable[[], Engine], spec: ModelSpec, beside: Path | None) -> GpuBackend:
    """A plugin engine gets the check's thresholds: its own could hide every box, and with them any fault."""
    if spec.baked is None:
        backend = GpuBackend(load(), spec, True, beside)
    else:
        settings = check_settings(0.0, spec)
        with loading_with(settings):
            backend = GpuBackend(load(), replace(spec, baked=settings), True, beside)
    backend.warns_of_lost_resolution = False  # the check's pictures have every shape, and are not the user's
    return backend


def observe_onnx(
    onnx: bytes, spec: ModelSpec, profile: Profile, frames: Sequence[Frame], floor: float
) -> list[Observation]:
    """On ONNX Runtime, at the sizes at which an engine with this profile would run."""
    from edge_yolo.models.onnx.session import open_session, run_on_picture

    session = open_session(onnx)

    def network(tensor: Floats) -> Outputs:
        return run_on_picture(session, spec.head.tensors, tensor)

    return [observation(*_decoded_on_cpu(network, spec, profile, frame, floor), floor) for frame in frames]


def observe_engine(
    backend: GpuBackend, profile: Profile, frames: Sequence[Frame], floor: float
) -> tuple[list[Observation], list[Observation]]:
    """By the whole path that users' frames take, and by the engine alone between the CPU's steps.

    A plugin engine has no raw heads to read, so its second list is empty. Each frame comes last in a full
    batch of black ones, which neither a wrong batch stride nor a leak between frames survives.
    """

    def network(tensor: Floats) -> Outputs:
        batch = np.zeros((profile.batch, *tensor.shape[1:]), tensor.dtype)
        batch[-1:] = tensor
        return {name: values[-1] for name, values in backend.run_network(batch).items()}

    spec, whole, alone = backend.spec, [], []
    for frame in frames:
        black = Frame((np.zeros((*frame.size, 3), np.uint8),))
        found = backend.detect([*[black] * (profile.batch - 1), frame], check_settings(floor, spec))[-1]
        heads: dict[str, bytes] = {}
        if spec.baked is None:
            expected, heads = _decoded_on_cpu(network, spec, profile, frame, floor)
            alone.append(observation(expected, heads, floor))
            if spec.head.extra:
                require_same_shapes(found, expected)
        whole.append(observation(found, heads, floor))
    return whole, alone


def _decoded_on_cpu(
    network: _Network, spec: ModelSpec, profile: Profile, frame: Frame, floor: float
) -> tuple[Detections, dict[str, bytes]]:
    size, settings = profile.size_for(spec.input, frame.size), check_settings(floor, spec)
    tensor, placement = letterbox(frame, spec.input, size)
    head, outputs = spec.head_at(size), network(tensor)
    return select(head, outputs, settings).in_source(placement, spec.labels, settings), _sample(head, outputs)


def boxes_of(seen: Observation) -> Floats:
    return np.frombuffer(seen.boxes, "<f4").reshape(-1, 6)


def check_settings(floor: float, spec: ModelSpec) -> Settings:
    listed = min(_LISTED, spec.baked.max_det) if spec.baked else _LISTED
    # With several labels a box, two close classes that swap places lose nothing.
    return Settings(conf=floor, iou=0.7, max_det=listed, multi_label=True)


def observation(found: Detections, heads: dict[str, bytes], floor: float) -> Observation:
    rows = np.column_stack([found.xyxy, found.confidence, found.class_id]).astype("<f4")
    return Observation(rows.tobytes(), float(found.confidence[-1]) if found.capped else floor, heads)


def _sample(head: HeadSpec, outputs: Outputs) -> dict[str, bytes]:
    kinds: dict[str, list[NDArray[Any]]] = {}
    for level in () if head.rows_move else head.levels:
        for kind, field in level.fields.items():
            kinds.setdefault(kind, []).append(view(outputs, level, field, head.channels[kind]))
    if head.prototypes:
        kinds["prototypes"] = [outputs[head.prototypes.tensor]]
    sampled = {}
    for kind, arrays in kinds.items():
        # RandomState's stream is the same in every NumPy, and a stored check may meet another.
        random, parts = np.random.RandomState(0), []
        for values in arrays:
            part = values.flat[random.randint(values.size, size=_SAMPLED // len(arrays))].astype("<f4")
            if not np.isfinite(values).all():
                part[0] = np.nan  # one such value anywhere must show in the sample
            parts.append(part)
        sampled[kind] = np.concatenate(parts).tobytes()
    return sampled


_COMPARED = 9
_SAME_BOX_IOU = 0.98
# Both read one network, so only rounding lies between them. This is a share of the box, or radians.
_LIMIT = 0.05


def require_same_shapes(found: Detections, expected: Detections) -> None:
    """The median decides, since two neighbouring cells can give one box and different shapes."""
    overlaps = np.nan_to_num(pairwise_iou(found.xyxy[:_COMPARED], expected.xyxy))
    overlaps *= found.class_id[:_COMPARED, None] == expected.class_id
    pairs = [(row, int(line.argmax())) for row, line in enumerate(overlaps) if (line > _SAME_BOX_IOU).any()]
    gaps = [_gap(found, expected, *pair) for pair in pairs]
    if gaps and not np.median(gaps) <= _LIMIT:
        shapes = "masks" if found.masks else "keypoints" if found.xywhr is None else "angles"
        raise CheckError(
            f"The GPU's kernels give other {shapes} than the CPU does from the same engine's outputs. "
            f"{KERNELS_ADVICE}"
        )


def _gap(found: Detections, expected: Detections, row: int, other: int) -> float:
    if found.masks and expected.masks:
        ours, theirs = (
            Masks([m.patches[at]], m.size).full() for m, at in ((found.masks, row), (expected.masks, other))
        )
        return int((ours ^ theirs).sum()) / max(int(found.masks.crop(row).pixels.size), 1)
    if found.keypoints is not None and expected.keypoints is not None:
        side = float((found.xyxy[row, 2:] - found.xyxy[row, :2]).max())
        errors = np.abs(found.keypoints[row] - expected.keypoints[other]) / (side, side, 1)
        return float(errors.mean(axis=0).max())
    assert found.xywhr is not None and expected.xywhr is not None
    return abs(float(found.xywhr[row, 4] - expected.xywhr[other, 4]))
