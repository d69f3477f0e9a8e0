"""The letterbox kernel's pixels, parameter blocks and launch.

Resizing comes to it as tables of taps: which source pixels make each pixel of the input, and their weights.
"""

import functools
import math
from collections.abc import Sequence
from contextlib import ExitStack, closing
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from edge_yolo.backends.gpu.cuda.device import Device
from edge_yolo.backends.gpu.cuda.kernels import LETTERBOX_BLOCK, LETTERBOX_JOB, SOURCE, Kernels
from edge_yolo.backends.gpu.cuda.memory import Mirror
from edge_yolo.backends.gpu.cuda.streams import Stream
from edge_yolo.backends.gpu.cuda.transfers import once_written
from edge_yolo.core.colour import yuv_to_bgr_matrix
from edge_yolo.core.frame import Frame
from edge_yolo.core.planes import DevicePlane
from edge_yolo.core.spec import InputSpec, Interpolation, Size
from edge_yolo.ops.geometry import Placement, place

_ONE = 2048  # OpenCV's fixed point
# Picking rows costs more for each byte than one straight copy does.
_WORTH_PICKING = 0.75

Taps = NDArray[np.int32]  # N x (first, second, first_weight, second_weight)


class Rows(NamedTuple):
    """The rows of a plane that are uploaded."""

    which: slice | NDArray[np.int32]
    number: int


class Resampling(NamedTuple):
    taps: Taps  # as LetterboxJob in plugins/letterbox.cuh lists them for one frame
    luma_rows: Rows
    chroma_rows: Rows
    chroma_is_halved: bool


@functools.lru_cache(maxsize=64)
def resampling(
    at: Placement, size: Size, subsampled: bool, pick_rows: bool, how: Interpolation
) -> Resampling:
    """With `pick_rows`, the taps count only the rows that are uploaded: a third of them, for 1080p at 640."""
    luma = at.source_height, at.source_width
    chroma = ((luma[0] + 1) // 2, (luma[1] + 1) // 2) if subsampled else luma
    down, across = (np.arange(side.start, side.stop) for side in at.shown(size))
    tables, uploaded = [], []
    for height, width in (luma, chroma):
        if how == "opencv":
            rows = _axis(height, at.height, down - at.top, is_columns=False)
            columns = _axis(width, at.width, across - at.left, is_columns=True)
        else:
            rows = _supports(height, at.height, down - at.top, how)
            columns = _supports(width, at.width, across - at.left, how)
        uploaded.append(_pick(rows, height) if pick_rows and how == "opencv" else Rows(slice(None), height))
        tables += [_padded(rows, down[0], size[0]), _padded(columns, across[0], size[1])]
    return Resampling(
        np.concatenate(tables), uploaded[0], uploaded[1], chroma == (2 * at.height, 2 * at.width)
    )


def _axis(source: int, target: int, places: NDArray[np.int_], is_columns: bool) -> Taps:
    # Each step has OpenCV's precision; a weight that is off by one changes pixels.
    position = ((places + 0.5) * (1 / (target / source)) - 0.5).astype(np.float32)
    first = np.floor(position)
    fraction = position - first
    if is_columns:  # rows past the edge keep both weights, each rounded on its own
        fraction[(first < 0) | (first >= source - 1)] = 0
    weights = np.rint(np.column_stack([1 - fraction, fraction]) * _ONE)
    pixels = np.column_stack([first, first + (weights[:, 1] > 0)]).clip(0, source - 1)
    return np.hstack([pixels, weights]).astype(np.int32)


def _supports(source: int, target: int, places: NDArray[np.int_], how: Interpolation) -> Taps:
    """Pillow's filters, as Support in plugins/resample.cuh."""
    centres, stretch = (places + 0.5) * (source / target), max(source / target, 1)
    reach = stretch * (2 if how == "bicubic" else 1)
    first, end = ((centres + side + 0.5).astype(np.int32).clip(0, source) for side in (-reach, reach))
    spacing = np.column_stack([first + 0.5 - centres, np.ones(len(first))]) / stretch
    return np.column_stack([first, end - first, spacing.astype(np.float32).view(np.int32)])


def _pick(taps: Taps, height: int) -> Rows:
    """The rows that the taps read, which are renumbered to match."""
    needed = np.unique(taps[:, :2])
    if len(needed) > _WORTH_PICKING * height:
        return Rows(slice(None), height)
    taps[:, :2] = np.searchsorted(needed, taps[:, :2])
    steps = np.unique(np.diff(needed))
    return Rows(slice(needed[0], needed[-1] + 1, steps[0]) if len(steps) == 1 else needed, len(needed))


def _padded(taps: Taps, before: int, length: int) -> Taps:
    return np.pad(taps, ((before, length - before - len(taps)), (0, 0)), constant_values=-1)


class Letterbox:
    """Holds one submission's frames. A launch has no argument that changes with them, so a graph can hold it.

    Its memory is released with `resources`.
    """

    def __init__(
        self, device: Device, spec: InputSpec, batch: int, largest: Size, resources: ExitStack
    ) -> None:
        self._device, self._spec = device, spec
        self._sources = resources.enter_context(closing(Mirror((batch,), SOURCE)))
        self._taps = resources.enter_context(closing(Mirror((batch, 2 * sum(largest), 4), np.int32)))
        self._stagings = [resources.enter_context(closing(_Staging())) for _ in range(batch)]
        self._uploaded_sources: list[object] = []
        self._uploaded_plans: list[Resampling] = []

    def load(self, frames: Sequence[Frame], size: Size, stream: Stream) -> list[Placement]:
        """Queue the pixels' upload, and the geometry's if it changed. The last launch must be done."""
        placements = [place(self._spec, frame.size, size) for frame in frames]
        sources: list[object] = []
        plans, records = [], []
        for frame, at, staging in zip(frames, placements, self._stagings, strict=False):
            is_yuv, on_device = frame.format in ("nv12", "i420"), frame.on_device
            plan = resampling(at, size, is_yuv, not on_device, self._spec.interpolation)
            if on_device:
                channels = _channels(once_written(frame.planes, self._device, stream))
            else:
                channels = _channels(staging.upload(frame, plan, stream))
            flags = is_yuv, frame.format == "nv12" and plan.chroma_is_halved
            plans.append(plan)
            sources.append((channels, frame.matrix, frame.full_range, flags))
            records.append((channels, yuv_to_bgr_matrix(frame.matrix, frame.full_range), *flags))
        if sources != self._uploaded_sources:
            self._uploaded_sources = []  # so that an interruption here leaves no false record
            self._sources.array[: len(records)] = records
            self._sources.upload(stream)
            self._uploaded_sources = sources
        if list(map(id, plans)) != list(map(id, self._uploaded_plans)):
            self._uploaded_plans = []
            for table, plan in zip(self._taps.array, plans, strict=False):
                table[: len(plan.taps)] = plan.taps
            self._taps.upload(stream, len(plans) * self._taps.array[0].nbytes)
            self._uploaded_plans = plans
        return placements

    def launch(
        self, kernels: Kernels, count: int, size: Size, tensor: int, dtype: DTypeLike, stream: Stream
    ) -> None:
        """Fill `count` frames of the NCHW float32 or float16 tensor at the address `tensor`."""
        spec = self._spec
        pointers = self._sources.address, self._taps.address, tensor
        flags = dtype == np.float16, spec.channels == "rgb"
        job = np.array(
            (*pointers, self._taps.array.shape[1], *size, *flags, spec.pad, spec.scale), LETTERBOX_JOB
        )
        grid = -(-size[1] // LETTERBOX_BLOCK[0]), -(-size[0] // LETTERBOX_BLOCK[1]), count
        kernels.launch(
            "letterbox" if spec.interpolation == "opencv" else spec.interpolation, grid, job, stream
        )


class _Staging:
    """Memory for one host frame. It grows to the largest frame seen, and then allocates no more."""

    def __init__(self) -> None:
        self._buffer: Mirror | None = None

    def upload(self, frame: Frame, plan: Resampling, stream: Stream) -> list[DevicePlane]:
        """Only the rows that the plan reads. Earlier work that reads this buffer must have finished."""
        rows = (plan.luma_rows, plan.chroma_rows, plan.chroma_rows)[: len(frame.planes)]
        shapes = [(picked.number, *plane.shape[1:]) for plane, picked in zip(frame.planes, rows, strict=True)]
        buffer = self._holding(sum(map(math.prod, shapes)))
        planes, used = [], 0
        for plane, picked, shape in zip(frame.planes, rows, shapes, strict=True):
            staged = np.ndarray(shape, np.uint8, buffer.array, used)
            _pick_rows(plane, picked, staged)
            planes.append(DevicePlane(buffer.address + used, shape, staged.strides))
            used += staged.nbytes
        buffer.upload(stream, used)
        return planes

    def _holding(self, nbytes: int) -> Mirror:
        if self._buffer is None or self._buffer.array.nbytes < nbytes:
            self.close()
            # With headroom, a folder of photos of nearly one size settles at once.
            self._buffer = Mirror((nbytes + nbytes // 4,), np.uint8)
        return self._buffer

    def close(self) -> None:
        buffer, self._buffer = self._buffer, None
        if buffer:
            buffer.close()


def _pick_rows(plane: NDArray[np.uint8], rows: Rows, staged: NDArray[np.uint8]) -> None:
    if isinstance(rows.which, slice) or not plane.flags.c_contiguous:
        staged[...] = plane[rows.which]
    else:  # take() makes no temporary, but would first copy the whole of a padded plane
        np.take(plane, rows.which, axis=0, out=staged, mode="clip")


def _channels(planes: Sequence[DevicePlane]) -> list[tuple[int, int, int]]:
    """The address, row step and pixel step of B, G and R, or of Y, U and V."""
    channels = []
    for address, shape, strides, *_ in planes:
        count, step = (shape[2], strides[2]) if len(shape) == 3 else (1, 0)
        channels += [(address + index * step, strides[0], strides[1]) for index in range(count)]
    return channels[:3]
