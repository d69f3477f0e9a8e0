"""Finding the files that go with a .cfg, and reading its .tree and .map. This module does not import onnx."""

import io
import re
from collections.abc import Collection, Iterator
from pathlib import Path, PurePosixPath

from edge_yolo.core.errors import ModelError
from edge_yolo.core.files import read_text
from edge_yolo.core.limits import MAX_CLASSES
from edge_yolo.core.names import load_names
from edge_yolo.models.darknet.cfg import Section, read_cfg

_NUMBER = re.compile(r"\d{1,9}")


def companion_files(cfg: Path) -> list[Path]:
    """All that a bare .cfg may read: its weights first, then names files, then its tree."""
    tree = find_tree(read_cfg(cfg)[-1])
    return [find_weights(cfg), *_names_files(cfg, tree), *([tree] if tree else [])]


def find_weights(cfg: Path) -> Path:
    """Beside the cfg, or where a Darknet checkout keeps it for cfg/NAME.cfg."""
    name, root = f"{cfg.stem}.weights", cfg.absolute().parent.parent
    places = [cfg.parent, root, root / "weights"] if cfg.absolute().parent.name == "cfg" else [cfg.parent]
    for place in places:
        if (place / name).is_file():
            return place / name
    raise ModelError(
        f"{cfg}: there is no {name} beside it. Put the weights there under that name, or name both files: "
        "edge-yolo convert CFG WEIGHTS -o OUT.onnx"
    )


def find_tree(head: Section) -> Path | None:
    """Darknet takes `tree=` from its working folder, which is usually the one above the cfg's."""
    if "tree" not in head.options:
        return None
    written, folder = PurePosixPath(head.text("tree").replace("\\", "/")), head.path.absolute().parent
    for path in (folder / written, folder / written.name, folder.parent / written, Path(written)):
        if path.is_file():
            return path
    raise head.error(
        f"needs the tree {written}, which is missing. Put {written.name} beside the cfg.", "tree"
    )


def find_names(cfg: Path, tree: Path | None, counts: Collection[int]) -> Path | None:
    """The names file called after the cfg or the tree; else the only one beside the cfg of a right length."""
    candidates = _names_files(cfg, tree)
    for path in candidates:
        if path.stem in (cfg.stem, tree and tree.stem):
            return path
    fitting = [path for path in candidates if len(load_names(path)) in counts]
    return fitting[0] if len(fitting) == 1 else None


def _names_files(cfg: Path, tree: Path | None) -> list[Path]:
    named = [owner.with_suffix(".names") for owner in (cfg, tree) if owner]
    return [path for path in dict.fromkeys([*named, *sorted(cfg.parent.glob("*.names"))]) if path.is_file()]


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
