"""Resizing as tables: which source pixels make each pixel of the input, and their weights."""

import functools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edge_yolo.core.spec import Interpolation, Size
from edge_yolo.ops.geometry import Placement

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
