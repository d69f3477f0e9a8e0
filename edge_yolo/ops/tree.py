"""Class scores in a WordTree, as pjreddie's Darknet computes them."""

import numpy as np

from edge_yolo.core.head import WordTree
from edge_yolo.ops.fields import Floats, Indices, softmax


def walk(tree: WordTree, logits: Floats, hier: float) -> Indices:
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


def absolute_probabilities(tree: WordTree, logits: Floats, nodes: tuple[int, ...]) -> Floats:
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
