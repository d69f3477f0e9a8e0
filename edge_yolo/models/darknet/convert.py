"""A Darknet cfg and its weights as a prepared Model."""

from pathlib import Path

from msgspec.structs import replace

from edge_yolo.core.errors import InputError, ModelError
from edge_yolo.core.head import ScoreRule, WordTree
from edge_yolo.core.names import load_names
from edge_yolo.core.spec import first_fault
from edge_yolo.models.darknet.cfg import nms_notes, read_cfg, resize_rule
from edge_yolo.models.darknet.files import find_names, find_tree, read_map, read_tree
from edge_yolo.models.darknet.heads import Head, Region
from edge_yolo.models.darknet.network import Network
from edge_yolo.models.darknet.weights import header_version
from edge_yolo.models.layouts.families import family_spec
from edge_yolo.models.layouts.hints import Hints, apply_hints
from edge_yolo.models.layouts.inputs import with_stated_normalisation
from edge_yolo.models.model import Model
from edge_yolo.models.onnx.network import Network as Graph
from edge_yolo.models.onnx.preprocessing import with_normalisation

Names = tuple[str, ...]


def convert(cfg: Path, weights: Path, hints: Hints, tree_map: Path | None = None) -> Model:
    """With `tree_map`, a YOLO9000 model scores only the nodes listed there, and does not walk its tree."""
    sections = read_cfg(cfg)
    network = Network(sections)
    last = network.heads[-1]
    rigid = network.rigid_layer
    if rigid and hints.imgsz not in (None, network.size):
        height, width = network.size
        raise rigid.section.error(
            f"{rigid.rigid}, so this model runs only at {height}x{width}. Leave --imgsz out."
        )
    tree, node_labels = _read_word_tree(last, tree_map)
    names, names_notes = _choose_names(last, tree, node_labels, hints.names)

    proto, head = network.write(weights)
    resize, resize_note = resize_rule(sections, hints.resize, header_version(weights))
    choices = [resize_note]
    if isinstance(last, Region) and last.score_rule is ScoreRule.SIGMOID:
        choices.append(
            "Scores: [region] has no softmax=1, so classes are sigmoids, as in pjreddie's Darknet."
        )
    choices += nms_notes(sections) + names_notes
    layers = f"Darknet cfg: {len(sections) - 1} layers, ending in [{last.section.kind}]."
    spec = family_spec(last.family, network.size, replace(head, tree=tree), (layers,))
    spec = spec.noting(*choices, notice=True)
    input_spec = replace(spec.input, resize=resize, multiple=network.multiple, batchable=True)
    spec = replace(spec, input=with_stated_normalisation(input_spec, hints, cfg))
    if key := first_fault(spec):
        raise ModelError(f"{cfg}: it gives a value of {key} that no model has. Check the head's numbers.")
    if spec.input != input_spec:
        proto = with_normalisation(Graph(proto), spec.input).proto
    return Model(proto, apply_hints(spec, replace(hints, names=names), cfg))


def _read_word_tree(head: Head, tree_map: Path | None) -> tuple[WordTree | None, Names | None]:
    """The tree, and the labels in its file."""
    path = find_tree(head.section)
    if path is None:
        if tree_map:
            raise InputError(f"{head.section.path}: this model has no tree to map. Leave --tree-map out.")
        return None, None
    labels, parents = read_tree(path)
    if len(parents) != head.classes:
        raise head.section.error(
            f"has classes={head.classes}, but {path} has {len(parents)} nodes. Use the model's own tree.",
            "classes",
        )
    return WordTree(parents, read_map(tree_map, len(parents)) if tree_map else None), labels


def _choose_names(
    head: Head, tree: WordTree | None, node_labels: Names | None, given: Names | None
) -> tuple[Names | None, list[str]]:
    """One name for each label, and where they came from. A mapped tree also takes one for each node."""
    mapped = tree.mapped if tree else None
    counts = {head.classes, len(mapped)} if mapped else {head.classes}
    names, notes = node_labels if given is None else given, []
    if given is None and (path := find_names(head.section.path, find_tree(head.section), counts)):
        names, notes = load_names(path), [f"Names: from {path.name}. --names overrides this."]
        if len(names) not in counts:
            raise head.section.error(
                f"has {head.classes} classes, but {path} has {len(names)} names. Fix it, or pass --names.",
                "classes",
            )
    if mapped and names and len(names) == head.classes:
        names = tuple(names[node] for node in mapped)
    return names, notes
