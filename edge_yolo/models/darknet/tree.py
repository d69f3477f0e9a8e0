"""Darknet's .tree and .map files."""

import io
import re
from collections.abc import Iterator
from pathlib import Path

from edge_yolo.core.errors import ModelError
from edge_yolo.core.files import read_text
from edge_yolo.core.limits import MAX_CLASSES

_NUMBER = re.compile(r"\d{1,9}")


def read_tree(path: Path) -> tuple[tuple[str, ...], tuple[int, ...]]:
    """Each node's label and parent."""
    labels: list[str] = []
    parents: list[int] = []
    seen: set[int] = set()
    for place, line in _lines(path):
        *label, last = line.split()
        if not label or not _NUMBER.fullmatch(last.removeprefix("-")):
            raise ModelError(f"{place}: expected a label and its parent's number, as in 'n00002452 -1'.")
        parent = int(last)
        if not -1 <= parent < len(parents):
            raise ModelError(
                f"{place}: the parent is {parent}, which is not an earlier node. Nodes count from 0, parents "
                "come before their children, and a root has -1."
            )
        if parent in seen and parent != parents[-1]:
            raise ModelError(
                f"{place}: this node is apart from the others with the parent {parent}. Siblings must be "
                "adjacent; use the tree that the model was trained with."
            )
        labels.append(" ".join(label))
        parents.append(parent)
        seen.add(parent)
    return tuple(labels), tuple(parents)


def read_map(path: Path, node_count: int) -> tuple[int, ...]:
    """The tree node of each class."""
    nodes = []
    for place, line in _lines(path):
        if not _NUMBER.fullmatch(line) or int(line) >= node_count:
            raise ModelError(f"{place}: expected one node of the tree, a number from 0 to {node_count - 1}.")
        nodes.append(int(line))
    if not nodes:
        raise ModelError(f"{path}: the map is empty. It needs one node number a line, as in coco9k.map.")
    return tuple(nodes)


def _lines(path: Path) -> Iterator[tuple[str, str]]:
    count = 0
    for number, line in enumerate(io.StringIO(read_text(path), newline=None), start=1):
        if line.strip():
            if (count := count + 1) > MAX_CLASSES:
                raise ModelError(f"{path}, line {number}: this is past the limit of {MAX_CLASSES:,} nodes.")
            yield f"{path}, line {number}", line.strip()
