"""Anchors for a data set by k-means, as in the YOLO9000 paper, compared with a model's own and plotted."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray

from edge_yolo.core.errors import InputError
from edge_yolo.core.options import Options
from edge_yolo.core.spec import Size
from edge_yolo.datasets.dataset import DataSet
from edge_yolo.media.drawing import text_coverage
from edge_yolo.models.layouts.families import ANCHOR_PRESETS, FAMILIES, Anchors, paired_anchors
from edge_yolo.models.layouts.hints import Hints, gather_hints

Picture = NDArray[np.uint8]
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
    runs = [_kmeans(points, weights, _kmeans_plus_plus(points, weights, k, random)) for _ in range(_RESTARTS)]
    best = _hill_climb(points, weights, max(runs, key=lambda run: run[0])[1])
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


def _kmeans_plus_plus(
    points: Sizes, weights: NDArray[np.float64], k: int, random: np.random.Generator
) -> Sizes:
    chosen = [random.choice(len(points), p=weights)]
    while len(chosen) < k:
        chances = weights * (np.square(1 - size_iou(points[chosen], points).max(axis=0)) + 1e-12)
        chances[chosen] = 0
        chosen.append(random.choice(len(points), p=chances / chances.sum()))
    return points[chosen]


def _kmeans(points: Sizes, weights: NDArray[np.float64], anchors: Sizes) -> tuple[float, Sizes]:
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


def _hill_climb(points: Sizes, weights: NDArray[np.float64], anchors: Sizes) -> Sizes:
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


ANCHORS_VERSION = 1

_USUAL_COUNT, _USUAL_SIZE = 9, (640, 640)
_REACH = 4  # YOLOv5 trains an anchor only on boxes whose sides are within this factor of its own


class AnchorFit(NamedTuple):
    anchors: Sizes  # in network pixels
    mean_iou: float
    best_possible_recall: float

    @classmethod
    def of(cls, anchors: Sizes, sizes: Sizes) -> "AnchorFit":
        best_iou, reached = np.zeros(len(sizes), np.float32), np.zeros(len(sizes), bool)
        for anchor in anchors:
            np.maximum(best_iou, size_iou(anchor[None], sizes)[0], out=best_iou)
            within = (sizes < anchor * _REACH) & (sizes * _REACH > anchor)
            reached |= within[:, 0] & within[:, 1]
        return cls(anchors, float(best_iou.mean(dtype=np.float64)), float(reached.mean()))

    def to_dict(self) -> dict[str, Any]:
        pairs = [
            [int(side) if side.is_integer() else round(side, 2) for side in pair]
            for pair in self.anchors.tolist()
        ]
        return self._asdict() | {"anchors": pairs}


class ModelAnchors(NamedTuple):
    levels: Anchors
    size: Size | None = None
    stretch: bool = False


@dataclass(frozen=True, eq=False)
class AnchorResult:
    sizes: Sizes  # of the labelled boxes, in network pixels
    imgsz: Size
    seed: int
    found: AnchorFit
    model: AnchorFit | None
    per_level: list[int]  # how many of the anchors go to each level, finest first

    def to_dict(self) -> dict[str, Any]:
        """What `anchors --json` writes."""
        run = {"boxes": len(self.sizes), "imgsz": list(self.imgsz), "seed": self.seed}
        compared = {"model": self.model.to_dict()} if self.model else {}
        return {"version": ANCHORS_VERSION, **self.found.to_dict(), **run, **compared}


def fit_anchors(
    dataset: DataSet, k: int | None, hints: Hints, model: ModelAnchors | None, seed: int
) -> AnchorResult:
    """The count, the input size and the way of resizing default to the model's."""
    imgsz = hints.imgsz or (model and model.size) or _USUAL_SIZE
    stretch = hints.resize == "stretch" if hints.resize else bool(model and model.stretch)
    gains = np.divide(imgsz, dataset.sizes)
    gains = gains[:, ::-1] if stretch else gains.min(axis=1, keepdims=True)
    sizes = (dataset.xywh[:, 2:] * gains[dataset.image])[~dataset.crowd].astype(np.float32)
    sizes = np.asfortranarray(sizes)
    per_level = [len(level) for level in model.levels] if model else []
    k = k or sum(per_level) or _USUAL_COUNT
    if k != sum(per_level):
        per_level = [k] if k % 3 else [3] * (k // 3)
    # Whole pixels, so that the figures are those of the anchors as pasted.
    anchors = np.maximum(cluster(sizes, k, seed).round(), 1)
    anchors = anchors[np.argsort(anchors.prod(axis=1), kind="stable")]
    own = AnchorFit.of(np.concatenate(model.levels, dtype=np.float32), sizes) if model else None
    return AnchorResult(sizes, imgsz, seed, AnchorFit.of(anchors, sizes), own, per_level)


def model_anchors(model: str, hints: Hints) -> ModelAnchors:
    """From any MODEL, a preset's name, a YOLOv5 YAML, or a .cfg, which needs no weights here."""
    suffix = Path(model).suffix.lower()
    if model in ANCHOR_PRESETS:
        family, levels = ANCHOR_PRESETS[model]
        found = ModelAnchors(paired_anchors(levels), None, FAMILIES[family].input.get("resize") == "stretch")
    elif suffix in (".yaml", ".yml"):
        described = gather_hints(Options(spec=model))
        found = ModelAnchors(described.anchors or (), described.imgsz, described.resize == "stretch")
    else:
        found = _cfg_anchors(Path(model)) if suffix == ".cfg" else _network_anchors(model, hints)
    if not found.levels:
        raise InputError(
            f"{model}: it has no anchors to compare with. YOLOv1, YOLOX, and YOLOv8 and later use none. "
            "Leave --model out."
        )
    return found


def _cfg_anchors(path: Path) -> ModelAnchors:
    from edge_yolo.models.darknet.cfg import read_cfg, resize_rule
    from edge_yolo.models.darknet.heads import finest_first
    from edge_yolo.models.darknet.network import Network

    sections = read_cfg(path)
    network = Network(sections)
    levels = tuple(head.anchors_px for head in finest_first(network.heads))
    return ModelAnchors(levels, network.size, resize_rule(sections, None)[0] == "stretch")


def _network_anchors(model: str, hints: Hints) -> ModelAnchors:
    from edge_yolo.inspection import spec_of

    spec = spec_of(model, hints)
    levels = tuple(level.anchors_px for level in spec.head.levels) if spec.head.box_rule.is_anchored else ()
    return ModelAnchors(levels, spec.input.size, spec.input.resize == "stretch")


_SIDE, _LEFT, _TOP = 720, 70, 116  # the square plot within the picture
_CELLS = 120
_TEXT_HEIGHT = 22
_GRID, _CLOUD, _FOUND, _MODEL = (232, 228, 226), (190, 100, 30), (20, 130, 255), (40, 40, 40)


def plot_anchors(result: AnchorResult) -> Picture:
    """BGR. Both axes are logarithmic, so equal distances are equal ratios."""
    fits = [("k-means", result.found, _FOUND, -1)]
    if result.model:
        fits.append(("model", result.model, _MODEL, 2))
    anchor_sides = (fit.anchors.ravel() for _, fit, _, _ in fits)
    sides = np.concatenate([np.quantile(result.sizes, [0.001, 1]), *anchor_sides])
    low, high = int(np.floor(np.log2(sides.min()) - 0.1)), int(np.ceil(np.log2(sides.max()) + 0.1))

    def places(sizes: Sizes) -> NDArray[np.float64]:
        """From the plot's top left, in its pixels."""
        along = (np.log2(sizes, dtype=np.float64) - low) / (high - low)
        return np.column_stack([along[:, 0] * _SIDE, (1 - along[:, 1]) * _SIDE])

    picture = np.full((_TOP + _SIDE + 64, _LEFT + _SIDE + 40, 3), 255, np.uint8)
    _draw_axes(picture, low, high)
    _draw_cloud(picture[_TOP : _TOP + _SIDE, _LEFT : _LEFT + _SIDE], places(result.sizes))
    _write(picture, f"{len(result.sizes):,} boxes at {result.imgsz[0]}x{result.imgsz[1]}", _LEFT, 8)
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
