"""Random outputs for every kind of head, in planar and channels-last layouts."""

from typing import NamedTuple

import numpy as np

from edge_yolo.core.head import BoxRule, Field, HeadSpec, Level, ScoreRule, WordTree

# Three roots, a run of 40 siblings that is wider than a warp, and four levels.
PARENTS = (-1, -1, -1, *[0] * 40, 1, 1, 3, 3, 3, 43, 43, 45, 45)
MAPPED = (2, 50, 7, 0, 48, 46)


class Kind(NamedTuple):
    box: BoxRule
    score: ScoreRule
    anchors: int = 3
    objectness: bool = True
    bins: int = 1
    gain: float = 1.0
    nms: bool = True
    tree: WordTree | None = None


KINDS = {
    "yolov1": Kind(BoxRule.CELL_SQUARE, ScoreRule.PRODUCT),
    "yolov1-linear": Kind(BoxRule.CELL_LINEAR, ScoreRule.PRODUCT),
    "yolov2": Kind(BoxRule.ANCHOR_EXP, ScoreRule.SOFTMAX),
    "yolo9000": Kind(BoxRule.ANCHOR_EXP, ScoreRule.TREE, tree=WordTree(PARENTS)),
    "yolo9000-map": Kind(BoxRule.ANCHOR_EXP, ScoreRule.TREE, tree=WordTree(PARENTS, MAPPED)),
    "yolov4": Kind(BoxRule.ANCHOR_EXP, ScoreRule.SIGMOID, gain=1.1),
    "yolov5": Kind(BoxRule.ANCHOR_SQUARE, ScoreRule.SIGMOID, gain=2.0),
    "yolox": Kind(BoxRule.CELL_EXP, ScoreRule.SIGMOID, anchors=1),
    "yolov8": Kind(BoxRule.DISTANCES, ScoreRule.SIGMOID, anchors=1, objectness=False, bins=16),
    "yolo26": Kind(BoxRule.DISTANCES, ScoreRule.SIGMOID, anchors=1, objectness=False, nms=False),
    "nanodet": Kind(BoxRule.DISTANCES, ScoreRule.SIGMOID, anchors=1, objectness=False, bins=8, gain=0.0),
    "decoded": Kind(BoxRule.CENTRE_SIZE, ScoreRule.PRODUCT, anchors=1, objectness=False),
    "rows": Kind(BoxRule.CORNERS, ScoreRule.LABELLED, anchors=1, nms=False),
}


def random_head(kind, channels_last=False, dtype=np.float32, classes=37, grids=((9, 13), (5, 7)), seed=0):
    """A head, and one frame's outputs for it. No grid fills a whole number of tiles."""
    options, random = KINDS[kind], np.random.default_rng(seed)
    classes = len(PARENTS) if options.tree else classes
    levels, outputs = [], {}
    for index, (rows, columns) in enumerate(grids):
        name, cells, stride = f"level{index}", rows * columns, 8.0 * 2**index
        parts = _values(random, options, (options.anchors, cells), classes)
        values = np.concatenate(parts, axis=2).astype(dtype)
        outputs[name] = np.ascontiguousarray(values if channels_last else values.transpose(0, 2, 1))
        width = values.shape[2]
        channel_step, cell_step = (1, width) if channels_last else (cells, 1)
        starts = np.cumsum([0, *(part.shape[2] for part in parts[:-1])]).tolist()
        fields = [
            Field(name, start * channel_step, width * cells, channel_step, cell_step) for start in starts
        ]
        unit = 0.25 if options.box.is_decoded else stride
        anchors = tuple((unit * (2 + anchor), unit * (4 - anchor)) for anchor in range(options.anchors))
        levels.append(
            Level(rows, columns, (stride, stride * 1.5), anchors, *fields, centre_gain=options.gain)
        )
    shared = {key: getattr(options, key) for key in ("nms", "bins", "tree")}
    return HeadSpec(tuple(levels), classes, options.box, options.score, **shared), outputs


def _values(random, options, shape, classes):
    """Box, class and perhaps objectness values, each anchors x cells x channels."""

    def uniform(low, high, channels):
        return random.uniform(low, high, (*shape, channels))

    rule, score = options.box, options.score
    box = uniform(0.1, 1.5, 4) if options.bins == 1 else uniform(-3, 3, 4 * options.bins)
    if rule is BoxRule.CENTRE_SIZE:
        box *= 50
    elif rule is BoxRule.CORNERS:
        box = np.cumsum(box.reshape(*shape, 2, 2) * 50, axis=2).reshape(*shape, 4)
    if score is ScoreRule.LABELLED:
        scores = np.floor(uniform(-2, classes + 2, 1))
    elif score is ScoreRule.PRODUCT:
        scores = uniform(0, 1.02, classes) ** 30
    else:
        scores = random.normal(-5 if score is ScoreRule.SIGMOID else 0, 3, (*shape, classes))
    activated = score in (ScoreRule.PRODUCT, ScoreRule.LABELLED)
    objectness = uniform(0, 1, 1) if activated else uniform(-6, 3, 1)
    return [box, scores, objectness][: 2 + options.objectness]


def finished_head(scores, boxes=None):
    """Scores (boxes x classes) and corners that are used as they are, so every device must agree exactly.

    By default no two boxes touch.
    """
    count, classes = np.shape(scores)
    if boxes is None:
        boxes = np.arange(count)[:, None] * [2, 0, 2, 0] + [0, 0, 1, 1]
    level = Level(1, count, (1, 1), ((1, 1),), Field("boxes", 0, 0, 1, 4), Field("scores", 0, 0, 1, classes))
    head = HeadSpec((level,), classes, BoxRule.CORNERS, ScoreRule.PRODUCT)
    return head, {"boxes": np.array(boxes, np.float32), "scores": np.array(scores, np.float32)}


def crowd(count, seed=0, span=60):
    """Boxes with whole corners, which overlap in long chains and often by exactly a half."""
    random = np.random.default_rng(seed)
    corner = random.integers(0, span, (count, 2))
    return np.hstack([corner, corner + random.integers(4, 12, (count, 2))])
