"""The decode and NMS kernels' memory and launches: ops/select.py on the GPU."""

from collections.abc import Mapping
from contextlib import ExitStack, closing
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edge_yolo.backends.gpu.cuda.kernels import (
    ELEMENTS,
    EXTRA_ROWS,
    EXTRAS_BLOCKS,
    GAUSSIAN_BYTES,
    SELECT_JOB,
    Kernels,
)
from edge_yolo.backends.gpu.cuda.memory import DeviceBuffer, Mirror, PinnedBuffer
from edge_yolo.backends.gpu.cuda.streams import Stream
from edge_yolo.core.errors import ModelError
from edge_yolo.core.head import HeadSpec, Prototypes
from edge_yolo.core.settings import MAX_CANDIDATES, Settings
from edge_yolo.core.spec import Size
from edge_yolo.ops.fields import Floats
from edge_yolo.ops.masks import mask_logits, windows_of
from edge_yolo.ops.packed_head import (
    THRESHOLDS,
    pack_extra,
    pack_head,
    pack_thresholds,
    reach,
    tree_table,
    wanted_flags,
)
from edge_yolo.ops.select import Selection


class ExtraResults:
    """One submission's, in pinned memory that is released with `resources`."""

    def __init__(self, largest: HeadSpec, batch: int, resources: ExitStack) -> None:
        self._head, self._batch, self._channels = largest, batch, largest.channels["extra"]
        self._where = resources.enter_context(closing(Mirror((1,), EXTRA_ROWS)))
        self._values: PinnedBuffer | None = None
        resources.callback(self._release)
        maps = largest.prototypes
        logits = batch * self._channels * maps.rows * maps.columns if maps else 1
        self._logits = resources.enter_context(closing(PinnedBuffer((logits,), np.float32)))
        self.addresses = {"out_extras": self._where.address, "out_logits": self._logits.address}

    def reserve(self, rows: int, stream: Stream) -> None:
        """Make room for this many boxes in each frame. The previous launch must have finished."""
        if self._values is None or self._values.array.shape[1] < rows:
            self._release()
            self._values = PinnedBuffer((self._batch, rows, self._channels), np.float32)
        self._where.array[0] = self._values.address, self._values.array.shape[1]
        self._where.upload(stream)

    def added_to(self, selection: Selection, frame: int, size: Size | None) -> Selection:
        """`size` is the network's input, if it was not the largest."""
        assert self._values
        head = self._head.resized(*size) if size and self._head.prototypes else self._head
        values, maps = self._values.array[frame, : len(selection.scores)], head.prototypes
        logits = self._windows(maps, frame, selection.boxes_xyxy, values) if maps else []
        return selection.with_extras(head, values, logits)

    def _windows(self, maps: Prototypes, frame: int, boxes_xyxy: Floats, weights: Floats) -> list[Floats]:
        capacity = self._channels * maps.rows * maps.columns
        written = self._logits.array[frame * capacity :][:capacity]
        windows = windows_of(boxes_xyxy, maps)
        sides = windows[:, 2:] - windows[:, :2]
        areas = sides[:, 0] * sides[:, 1]
        if areas.sum() > capacity:  # the kernel has sent the prototypes, as they are less
            return mask_logits(maps, {maps.tensor: written.copy()}, boxes_xyxy, weights)
        owned, ends = written[: areas.sum()].copy(), np.cumsum(areas).tolist()
        return [
            owned[end - width * height : end].reshape(height, width)
            for end, (width, height) in zip(ends, sides.tolist(), strict=True)
        ]

    def _release(self) -> None:
        values, self._values = self._values, None
        if values:
            values.close()


class DeviceTensor(NamedTuple):
    """Borrowed memory that holds a network output."""

    address: int
    frame_elements: int
    dtype: np.dtype[Any]


class SelectionBuffers:
    """One submission's thresholds and results. Its memory is released with `resources`.

    The NMS kernel writes its few rows straight to pinned memory. A copy's size would be frozen in a graph,
    while max_det may change with every call.
    """

    def __init__(self, head: HeadSpec, batch: int, resources: ExitStack) -> None:
        self._head = head
        self._thresholds = resources.enter_context(closing(Mirror((1,), THRESHOLDS)))
        self._wanted = resources.enter_context(closing(Mirror((head.label_count,), np.int32)))
        self._uploaded: Settings | None = None
        self._extras = ExtraResults(head, batch, resources) if head.extra else None
        rows = _rows(head)
        self._results = {
            name: resources.enter_context(closing(PinnedBuffer((batch, *shape), dtype)))
            for name, shape, dtype in (
                ("out_counts", (), "i4"),
                ("out_overflowed", (), "i4"),
                ("out_boxes", (rows, 4), "f4"),
                ("out_scores", (rows,), "f4"),
                ("out_labels", (rows,), "i4"),
            )
        }

    @property
    def addresses(self) -> dict[str, int]:
        results = {name: buffer.address for name, buffer in self._results.items()}
        results |= self._extras.addresses if self._extras else {}
        return {"thresholds": self._thresholds.address, "wanted": self._wanted.address, **results}

    def load(self, settings: Settings, stream: Stream) -> None:
        """Queue the thresholds' upload if they changed. The previous launch must have finished."""
        if settings == self._uploaded:
            return
        self._uploaded = None
        self._thresholds.array[0] = pack_thresholds(settings)
        self._wanted.array[:] = wanted_flags(self._head, settings)
        self._thresholds.upload(stream)
        self._wanted.upload(stream)
        if self._extras:
            self._extras.reserve(min(settings.max_det, _rows(self._head)), stream)
        self._uploaded = settings

    def of_frame(self, frame: int, size: Size | None = None) -> Selection:
        """Views of a finished launch's results, valid until the next one. `size` is the network's input."""
        count, overflowed, boxes, scores, labels = (buffer.array[frame] for buffer in self._results.values())
        selection = Selection(boxes[:count], scores[:count], labels[:count], bool(overflowed))
        return self._extras.added_to(selection, frame, size) if self._extras else selection


class Selector:
    """Scratch memory for heads up to `largest`, shared by every launch on one stream."""

    def __init__(self, largest: HeadSpec, batch: int, stream: Stream, resources: ExitStack) -> None:
        self._stream, self._rows = stream, _rows(largest)
        tree = tree_table(largest)
        self._buffers = {
            name: resources.enter_context(closing(DeviceBuffer(nbytes)))
            for name, nbytes in {
                "tree": tree.nbytes,
                "key_counts": batch * 4,
                "keys": batch * 8 * int(pack_head(largest)["key_capacity"]),
                "boxes": batch * 16 * largest.box_count,
                "kept_keys": batch * 8 * self._rows,
                "kept_boxes": batch * 16 * self._rows,
                "ranked": batch * GAUSSIAN_BYTES * self._rows if largest.task == "obb" else 0,
            }.items()
        }
        self._buffers["tree"].write(tree, stream)
        stream.wait()

    def job(
        self, head: HeadSpec, tensors: Mapping[str, DeviceTensor], buffers: SelectionBuffers
    ) -> NDArray[Any]:
        """The kernels' argument, once the head is known to lie inside the tensors."""
        check_tensors(head, tensors)
        job = np.zeros((), SELECT_JOB)
        for name, buffer in self._buffers.items():
            job[name] = buffer.address
        for name, address in buffers.addresses.items():
            job[name] = address
        for index, name in enumerate(head.tensors):
            address, frame_elements, dtype = tensors[name]
            job["tensors"][index] = address, frame_elements, ELEMENTS.index(dtype)
        job["rows"], job["head"], job["extra"] = self._rows, pack_head(head), pack_extra(head)
        job["tree_groups"] = len(head.tree.group_starts) - 1 if head.tree else 0
        return job

    def decode(self, kernels: Kernels, job: NDArray[Any], count: int) -> None:
        self._buffers["key_counts"].clear(self._stream)
        kernels.launch("decode", (int(job["head"]["tile_count"]), count), job, self._stream)

    def suppress(self, kernels: Kernels, job: NDArray[Any], count: int) -> None:
        kernels.launch("nms", (count, 1), job, self._stream)

    def gather_extras(self, kernels: Kernels, job: NDArray[Any], count: int) -> bool:
        """The kept boxes' keypoints, angles or masks. False if the head has none."""
        if not job["extra"]["channels"]:
            return False
        kernels.launch("extras", (EXTRAS_BLOCKS, count), job, self._stream)
        return True


def check_tensors(head: HeadSpec, tensors: Mapping[str, DeviceTensor]) -> None:
    for name, needed in reach(head).items():
        if name not in tensors:
            raise ModelError(
                f"The model's spec reads the output {name!r}, but the engine's outputs of fixed shape are "
                f"{', '.join(map(repr, tensors))}. Correct --spec, or build the engine again."
            )
        if tensors[name].dtype not in ELEMENTS:
            raise ModelError(
                f"The engine's output {name!r} is not {', '.join(map(str, ELEMENTS))}. "
                "Build it again from the ONNX file with `edge-yolo build`."
            )
        if tensors[name].frame_elements < needed:
            raise ModelError(
                f"The model's spec reads {needed} values of the output {name!r}, which has only "
                f"{tensors[name].frame_elements} for each frame. Correct --spec, or build the engine again."
            )


def _rows(head: HeadSpec) -> int:
    return min(head.box_count * head.label_count, MAX_CANDIDATES)
