"""The files that go with a .cfg. This module does not import onnx."""

from collections.abc import Collection
from pathlib import Path, PurePosixPath

from edge_yolo.core.errors import ModelError
from edge_yolo.core.names import load_names
from edge_yolo.models.darknet.cfg import Section, read_cfg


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
