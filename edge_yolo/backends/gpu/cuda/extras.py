"""What the `extras` kernel writes: the kept boxes' keypoints, angles or masks."""

from contextlib import ExitStack, closing

import numpy as np

from edge_yolo.backends.gpu.cuda.layout import EXTRA_ROWS
from edge_yolo.backends.gpu.cuda.memory import Mirror, PinnedBuffer
from edge_yolo.backends.gpu.cuda.streams import Stream
from edge_yolo.core.head import HeadSpec, Prototypes
from edge_yolo.core.spec import Size
from edge_yolo.ops.fields import Floats
from edge_yolo.ops.masks import mask_logits, windows_of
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
