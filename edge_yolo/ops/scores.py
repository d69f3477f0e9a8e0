"""Which (box, class) pairs pass the threshold. Raw values are tested first, so few are ever activated."""

import math
from typing import NamedTuple

import numpy as np

from edge_yolo.core.head import HeadSpec, Level, ScoreRule, WordTree
from edge_yolo.core.settings import MAX_CANDIDATES, Settings
from edge_yolo.ops.fields import Floats, Indices, Outputs, gather, sigmoid, softmax, view


class Candidates(NamedTuple):
    """Ordered by falling score, then by box number, then by class."""

    boxes: Indices
    class_ids: Indices
    scores: Floats
    overflowed: bool


def logit_gate(conf: float) -> float:
    """No logit at or below this has a sigmoid above `conf`. The slack leaves rounding to the exact test."""
    slack = min(conf, 1.0) * 0.9999
    return math.log(slack / (1 - slack)) if slack > 0 else -math.inf


@np.errstate(all="ignore")
def find_candidates(head: HeadSpec, outputs: Outputs, settings: Settings) -> Candidates:
    """The best MAX_CANDIDATES pairs scoring above `settings.conf`. NaN never passes, nor wins a box."""
    found, first_box = [], 0
    for level in head.levels:
        boxes = _promising_boxes(head, level, outputs, settings.conf)
        if len(boxes):
            rows, class_ids, scores = _passing_pairs(head, level, outputs, boxes, settings)
            found.append((boxes[rows] + first_box, class_ids, scores))
        first_box += level.box_count
    if not found:
        return Candidates(np.empty(0, np.intp), np.empty(0, np.intp), np.empty(0, np.float32), False)
    boxes, class_ids, scores = (np.concatenate(parts) for parts in zip(*found, strict=True))
    if settings.classes is not None:
        wanted = np.isin(class_ids, settings.classes)
        boxes, class_ids, scores = boxes[wanted], class_ids[wanted], scores[wanted]
    order = _best_first(scores)
    return Candidates(boxes[order], class_ids[order], scores[order], len(scores) > MAX_CANDIDATES)


def _best_first(scores: Floats) -> Indices:
    # Positive floats order as their bits do; the position in the low half breaks ties.
    keys = (~scores.view(np.uint32)).astype(np.uint64) << np.uint64(32)
    keys |= np.arange(len(scores), dtype=np.uint64)
    if len(keys) > MAX_CANDIDATES:
        keys = np.partition(keys, MAX_CANDIDATES)[:MAX_CANDIDATES]
    return np.sort(keys).astype(np.uint32).astype(np.intp)


def _promising_boxes(head: HeadSpec, level: Level, outputs: Outputs, conf: float) -> Indices:
    activated = head.score_rule in (ScoreRule.PRODUCT, ScoreRule.LABELLED)
    if level.objectness is None and head.score_rule is ScoreRule.SOFTMAX:
        return np.arange(level.box_count)  # one logit says nothing about a softmax
    if level.objectness is None:
        ceiling = np.fmax.reduce(view(outputs, level, level.classes, head.class_channels), axis=1)
    elif head.score_rule is ScoreRule.PRODUCT:
        return np.arange(level.box_count)  # YOLOv1's class values may exceed 1, so objectness is no bound
    else:
        ceiling = view(outputs, level, level.objectness, 1)
    gate = np.float32(conf if activated else logit_gate(conf))
    return np.flatnonzero(ceiling.astype(np.float32, copy=False) > gate)


def _passing_pairs(
    head: HeadSpec, level: Level, outputs: Outputs, boxes: Indices, settings: Settings
) -> tuple[Indices, Indices, Floats]:
    """Positions in `boxes`, class ids and scores."""
    rule, conf = head.score_rule, np.float32(settings.conf)
    values = gather(
        outputs, level, level.classes, 1 if rule is ScoreRule.LABELLED else head.class_channels, boxes
    )
    objectness = np.ones((len(boxes), 1), np.float32)
    if level.objectness:
        objectness = gather(outputs, level, level.objectness, 1, boxes)
        if rule not in (ScoreRule.PRODUCT, ScoreRule.LABELLED):
            objectness = sigmoid(objectness)

    if rule is ScoreRule.LABELLED:
        rows = np.flatnonzero((values >= 0) & (values < head.class_channels))
        return rows, values[rows, 0].astype(np.intp), objectness[rows, 0]
    if head.tree and not head.tree.mapped:
        rows = np.flatnonzero(objectness > conf)
        return rows, _walk_tree(head.tree, values[rows], settings.hier), objectness[rows, 0]

    if head.tree and head.tree.mapped:
        values = _absolute_probabilities(head.tree, values, head.tree.mapped)
    elif rule is ScoreRule.SOFTMAX:
        values = softmax(values)
    if settings.multi_label:
        scores = (sigmoid(values) if rule is ScoreRule.SIGMOID else values) * objectness
        rows, class_ids = np.nonzero(scores > conf)
        return rows, class_ids, scores[rows, class_ids]
    ranking = np.fmax(values * objectness if rule is ScoreRule.PRODUCT else values, -np.inf)
    class_ids = ranking.argmax(axis=1)
    best = values[np.arange(len(values)), class_ids]
    scores = (sigmoid(best) if rule is ScoreRule.SIGMOID else best) * objectness[:, 0]
    rows = np.flatnonzero(scores > conf)
    return rows, class_ids[rows], scores[rows]


def _walk_tree(tree: WordTree, logits: Floats, hier: float) -> Indices:
    """For each row of logits, the deepest node that the likeliest path reaches while it is sure enough.

    Each step multiplies by the node's absolute probability, so ancestors count repeatedly. That differs
    from the paper, and is what Darknet does. The best root is the answer when even it is unsure.
    """
    nodes = np.empty(len(logits), np.intp)
    for row, values in enumerate(logits):
        group, absolute, certainty = 0, np.float32(1), np.float32(1)
        while group >= 0:
            start, stop = tree.group_starts[group : group + 2]
            best = int(values[start:stop].argmax())
            absolute *= softmax(values[start:stop])[best]
            certainty *= absolute
            sure = certainty > np.float32(hier)
            if sure or group == 0:
                nodes[row] = start + best
            group = int(tree.child_group[start + best]) if sure else -1
    return nodes


def _absolute_probabilities(tree: WordTree, logits: Floats, nodes: tuple[int, ...]) -> Floats:
    """Rows x nodes: the product of the sibling softmaxes from each node up to its root."""
    softmaxes: dict[int, Floats] = {}
    probabilities = np.ones((len(logits), len(nodes)), np.float32)
    for column, node in enumerate(nodes):
        while node >= 0:
            group = int(tree.group_of[node])
            start, stop = tree.group_starts[group : group + 2]
            if group not in softmaxes:
                softmaxes[group] = softmax(logits[:, start:stop])
            probabilities[:, column] *= softmaxes[group][:, node - start]
            node = tree.parents[node]
    return probabilities
