"""Anchor sizes by k-means with the distance 1 - IoU, as in the YOLO9000 paper."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from edge_yolo.core.errors import InputError

Sizes = NDArray[np.float32]  # N x 2: width, height

_RESTARTS = 8
_MAX_STEPS = 200
# Sizes within about 3% of each other are clustered as one weighted point, so time hardly grows with N.
_BINS_PER_OCTAVE = 24
_NEIGHBOURS = np.array(
    [(0, 0), (-1, -1), (-1, 0), (-1, 1), (0, -1), (0, 1), (1, -1), (1, 0), (1, 1)], np.float32
)


def cluster(sizes_wh: ArrayLike, k: int, seed: int = 0) -> Sizes:
    """k x 2 anchors in the sizes' own unit, small to large: the best of several k-means++ starts."""
    sizes = np.asarray(sizes_wh, np.float32).reshape(-1, 2)
    if not (np.isfinite(sizes) & (sizes > 0)).all():
        raise InputError("Every box needs a width and a height above 0 to be clustered.")
    points, weights = _binned(sizes)
    if not 1 <= k <= len(points):
        raise InputError(
            f"Cannot make {k} anchors from {len(sizes)} boxes of {len(points)} different sizes. "
            "Choose a smaller -k, or label more images."
        )
    random = np.random.default_rng(seed)
    runs = [_refine(points, weights, _spread(points, weights, k, random)) for _ in range(_RESTARTS)]
    best = _polish(points, weights, max(runs, key=lambda run: run[0])[1])
    return best[np.argsort(best.prod(axis=1), kind="stable")]


def size_iou(anchors: Sizes, sizes: Sizes) -> NDArray[np.float32]:
    """k x N: the IoU of boxes that share a centre."""
    shared = np.minimum(anchors[:, :1], sizes[:, 0]) * np.minimum(anchors[:, 1:], sizes[:, 1])
    iou: NDArray[np.float32] = shared / (anchors[:, :1] * anchors[:, 1:] + sizes[:, 0] * sizes[:, 1] - shared)
    return iou


def _binned(sizes: Sizes) -> tuple[Sizes, NDArray[np.float64]]:
    """The mean size in each occupied bin, and that bin's share of the boxes."""
    bins = np.round(np.log2(sizes) * _BINS_PER_OCTAVE).astype(np.int64)
    _, members, counts = np.unique(bins[:, 0] * 2**20 + bins[:, 1], return_inverse=True, return_counts=True)
    means = np.column_stack([np.bincount(members, side) / counts for side in sizes.T])
    return np.asfortranarray(means, np.float32), counts / len(sizes)


def _spread(points: Sizes, weights: NDArray[np.float64], k: int, random: np.random.Generator) -> Sizes:
    chosen = [random.choice(len(points), p=weights)]
    while len(chosen) < k:
        chances = weights * (np.square(1 - size_iou(points[chosen], points).max(axis=0)) + 1e-12)
        chances[chosen] = 0
        chosen.append(random.choice(len(points), p=chances / chances.sum()))
    return points[chosen]


def _refine(points: Sizes, weights: NDArray[np.float64], anchors: Sizes) -> tuple[float, Sizes]:
    """The best mean IoU on the way, and its anchors: under this distance a step can make things worse."""
    best = (0.0, anchors)
    logs = np.log(points).T * weights
    for _ in range(_MAX_STEPS):
        iou = size_iou(anchors, points)
        best = max(best, (float((iou.max(axis=0) * weights).sum()), anchors), key=lambda run: run[0])
        nearest = iou.argmax(axis=0)
        share = np.bincount(nearest, weights, len(anchors))
        used = share > 0
        moved = anchors.copy()
        # IoU depends on ratios, so a cluster's centre is its geometric mean.
        sums = np.column_stack([np.bincount(nearest, side, len(anchors)) for side in logs])
        moved[used] = np.exp(sums[used] / share[used, None])
        if np.allclose(moved, anchors, rtol=2e-3, atol=0):
            break
        anchors = moved
    return best


def _polish(points: Sizes, weights: NDArray[np.float64], anchors: Sizes) -> Sizes:
    """A mean is not quite the size with the best IoU, so nudge each anchor for as long as that helps."""
    anchors, iou = anchors.copy(), size_iou(anchors, points)
    for octaves in (0.16, 0.08, 0.04, 0.02, 0.01):
        for _ in range(_MAX_STEPS):
            before = anchors.copy()
            for at in range(len(anchors)):
                iou[at] = 0
                tried = anchors[at] * np.exp2(_NEIGHBOURS * np.float32(octaves))
                tried_iou = size_iou(tried, points)
                choice = np.einsum("ij,j", np.maximum(tried_iou, iou.max(axis=0)), weights).argmax()
                anchors[at], iou[at] = tried[choice], tried_iou[choice]
            if (anchors == before).all():
                break
    return anchors
