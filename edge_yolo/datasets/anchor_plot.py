"""A picture of where a data set's box sizes lie, with the anchors among them."""

import cv2
import numpy as np
from numpy.typing import NDArray

from edge_yolo.datasets.anchors import AnchorFit, AnchorStudy, Sizes
from edge_yolo.media.lettering import text_coverage

Picture = NDArray[np.uint8]

_SIDE, _LEFT, _TOP = 720, 70, 116  # the square plot within the picture
_CELLS = 120
_TEXT_HEIGHT = 22
_GRID, _CLOUD, _FOUND, _MODEL = (232, 228, 226), (190, 100, 30), (20, 130, 255), (40, 40, 40)


def plot_anchors(study: AnchorStudy) -> Picture:
    """BGR. Both axes are logarithmic, so equal distances are equal ratios."""
    fits = [("k-means", study.found, _FOUND, -1)] + (
        [("model", study.model, _MODEL, 2)] if study.model else []
    )
    sides = np.concatenate(
        [np.quantile(study.sizes, [0.001, 1]), *(fit.anchors.ravel() for _, fit, _, _ in fits)]
    )
    low, high = int(np.floor(np.log2(sides.min()) - 0.1)), int(np.ceil(np.log2(sides.max()) + 0.1))

    def places(sizes: Sizes) -> NDArray[np.float64]:
        """From the plot's top left, in its pixels."""
        along = (np.log2(sizes, dtype=np.float64) - low) / (high - low)
        return np.column_stack([along[:, 0] * _SIDE, (1 - along[:, 1]) * _SIDE])

    picture = np.full((_TOP + _SIDE + 64, _LEFT + _SIDE + 40, 3), 255, np.uint8)
    _draw_axes(picture, low, high)
    _draw_cloud(picture[_TOP : _TOP + _SIDE, _LEFT : _LEFT + _SIDE], places(study.sizes))
    _write(picture, f"{len(study.sizes):,} boxes at {study.imgsz[0]}x{study.imgsz[1]}", _LEFT, 8)
    for row, (name, fit, colour, line) in enumerate(fits):
        top = 8 + _TEXT_HEIGHT * (row + 1)
        centres = np.add(places(fit.anchors).round(), (_LEFT, _TOP)).astype(int).tolist()
        for x, y in [(_LEFT + 8, top + 11), *centres]:
            cv2.circle(picture, (x, y), 7, (255, 255, 255), 4, cv2.LINE_AA)
            cv2.circle(picture, (x, y), 7, colour, line, cv2.LINE_AA)
        _write(picture, _caption(name, fit), _LEFT + 24, top)
    return picture


def _caption(name: str, fit: AnchorFit) -> str:
    return f"{name}: mean IoU {fit.mean_iou:.3f}, best possible recall {fit.best_possible_recall:.3f}"


def _draw_axes(picture: Picture, low: int, high: int) -> None:
    bottom = _TOP + _SIDE
    for power in range(low, high + 1):
        along, label = round((power - low) / (high - low) * _SIDE), f"{2.0**power:.5g}"
        cv2.line(picture, (_LEFT + along, _TOP), (_LEFT + along, bottom), _GRID)
        cv2.line(picture, (_LEFT, bottom - along), (_LEFT + _SIDE, bottom - along), _GRID)
        _write(picture, label, _LEFT + along, bottom + 6, align=0.5)
        _write(picture, label, _LEFT - 6, bottom - along - 11, align=1)
    _write(picture, "width, px", _LEFT + _SIDE // 2, bottom + 32, align=0.5)
    _write(picture, "height, px", 8, _TOP - 34)


def _draw_cloud(plot: Picture, places: NDArray[np.float64]) -> None:
    counts = np.histogram2d(places[:, 1], places[:, 0], _CELLS, [[0, _SIDE]] * 2)[0]
    strength = np.where(counts > 0, 0.15 + 0.85 * np.sqrt(counts / counts.max()), 0)
    cell = _SIDE // _CELLS
    plot[:] = plot + np.kron(strength, np.ones((cell, cell)))[..., None] * (np.array(_CLOUD) - plot)


def _write(picture: Picture, text: str, x: int, top: int, align: float = 0) -> None:
    coverage = text_coverage(text, _TEXT_HEIGHT)
    left = max(x - round(coverage.shape[1] * align), 0)
    area = picture[top : top + _TEXT_HEIGHT, left : left + coverage.shape[1]]
    area[:] = area * (1 - coverage[:, : area.shape[1], None] / 300)
