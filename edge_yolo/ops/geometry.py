"""Where a frame lands in the network's input, and the way back. Both backends use these numbers."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edge_yolo.core.masks import Patch, pixel_bounds
from edge_yolo.core.spec import InputSpec, Size


class Placement(NamedTuple):
    """The rectangle of the input that the resized frame fills, or with a crop overfills, and its own size."""

    top: int
    left: int
    height: int
    width: int
    source_height: int
    source_width: int
    gain_xy: tuple[float, float]  # source pixels for each network pixel

    def shown(self, network: Size) -> tuple[slice, slice]:
        """The input's rows and columns that are not padding."""
        rows = slice(max(self.top, 0), min(self.top + self.height, network[0]))
        return rows, slice(max(self.left, 0), min(self.left + self.width, network[1]))

    def to_source(self, boxes_xyxy: NDArray[np.float32]) -> NDArray[np.float32]:
        """Network pixels to source pixels, clipped. The result is a new array."""
        origin = np.array((self.left, self.top) * 2, np.float32)
        return self.clipped((boxes_xyxy - origin) * np.array(self.gain_xy * 2, np.float32))

    def clipped(self, boxes_xyxy: NDArray[np.float32]) -> NDArray[np.float32]:
        limit = np.array((self.source_width, self.source_height) * 2, np.float32)
        return np.minimum(np.maximum(boxes_xyxy, np.float32(0)), limit)

    def points_to_source(self, points: NDArray[np.float32]) -> NDArray[np.float32]:
        """N x K x (x, y, confidence), clipped. A missing confidence is 1, and a point with NaN is all 0."""
        moved = np.ones((*points.shape[:2], 3), np.float32)
        moved[..., : points.shape[2]] = points
        moved -= np.array((self.left, self.top, 0), np.float32)
        moved *= np.array((*self.gain_xy, 1), np.float32)
        moved[np.isnan(moved.sum(axis=2))] = 0
        return np.minimum(
            np.maximum(moved, 0), np.array((self.source_width, self.source_height, 1), np.float32)
        )

    def rotated_to_source(
        self, boxes_xywh: NDArray[np.float32], angles: NDArray[np.float32]
    ) -> NDArray[np.float32]:
        """N x 5, not clipped."""
        (gain_x, gain_y), (x, y, width, height) = self.gain_xy, boxes_xywh.T
        centre = (x - self.left) * gain_x, (y - self.top) * gain_y
        if math.isclose(gain_x, gain_y, rel_tol=0.02):  # a letterbox's gains differ only by rounding
            return np.column_stack([*centre, width * gain_x, height * gain_y, angles])
        cos, sin = np.cos(angles), np.sin(angles)
        turn = np.arctan2((gain_y - gain_x) * sin * cos, gain_x * cos * cos + gain_y * sin * sin)
        sides = width * np.hypot(gain_x * cos, gain_y * sin), height * np.hypot(gain_x * sin, gain_y * cos)
        return np.column_stack([*centre, *sides, angles + turn])

    def patch_to_source(self, patch: Patch, source_box: list[float]) -> Patch:
        (gain_x, gain_y), (x, y), (width, height) = self.gain_xy, patch.origin_xy, patch.cell_xy
        origin = (x - self.left) * gain_x, (y - self.top) * gain_y
        return Patch(patch.logits, origin, (width * gain_x, height * gain_y), pixel_bounds(source_box))


def fitted_size(spec: InputSpec, source: Size) -> Size:
    """The smallest input that holds the frame at the resolution which the full input gives it."""
    if spec.multiple is None or spec.resize == "stretch":
        return spec.size
    height, width = _scaled(source, spec.size, spec.round_down)
    return height + -height % spec.multiple, width + -width % spec.multiple


def place(spec: InputSpec, source: Size, network: Size) -> Placement:
    """Put a frame into an input of size `network`, which may be a fitted one."""
    if spec.resize == "stretch":
        return Placement(0, 0, *network, *source, (source[1] / network[1], source[0] / network[0]))
    if spec.resize == "crop":  # rounded as torchvision's Resize and CenterCrop are
        least = [int(side / spec.crop_pct) for side in network]
        gain = max(least[0] / source[0], least[1] / source[1])
        height, width = (int(side * gain + 1e-9) for side in source)
        top, left = -round((height - network[0]) / 2), -round((width - network[1]) / 2)
        return Placement(top, left, height, width, *source, (source[1] / width, source[0] / height))
    height, width = _scaled(source, spec.size, spec.round_down)
    if height > network[0] or width > network[1]:
        height, width = _scaled(source, network, spec.round_down)
    top, left = ((network[0] - height) // 2, (network[1] - width) // 2) if spec.centred else (0, 0)
    gain_x, gain_y = source[1] / width, source[0] / height
    if spec.one_gain:
        gain_x = gain_y = gain_x if source[1] * spec.height >= source[0] * spec.width else gain_y
    return Placement(top, left, height, width, *source, (gain_x, gain_y))


def _scaled(source: Size, bounds: Size, round_down: bool) -> Size:
    gain = min(bounds[0] / source[0], bounds[1] / source[1])
    # The nudge keeps the longer side from rounding down to one short of its bound.
    height, width = (int(side * gain + 1e-9) if round_down else round(side * gain) for side in source)
    return max(height, 1), max(width, 1)
