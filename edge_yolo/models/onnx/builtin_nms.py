"""The NMS or top-k stage that some exports end in: setting it aside, and reading its thresholds."""

from typing import Any, NamedTuple

import onnx
from msgspec.structs import replace

from edge_yolo.core.settings import MAX_CANDIDATES
from edge_yolo.core.spec import ModelSpec
from edge_yolo.models.layouts.families import FAMILIES
from edge_yolo.models.onnx.network import CONVOLUTIONS, Network, attributes, reads

_PICKING_OPS = ("TopK", "NonZero", "Compress")
_INDEXING_OPS = ("Compress", "Gather", "GatherElements", "GatherND", "Reshape", "Slice")


class BuiltInSelection(NamedTuple):
    dense: Network  # everything before the selection; its outputs are what the selection reads
    kind: str | None = None  # the operator that decides, or None if the export has no selection
    nms: bool = True
    settings: dict[str, Any] = {}  # noqa: RUF012 - the Settings fields that it fixes
    per_class: int | None = None  # the most boxes of each class
    has_queries: bool = False  # a top-k within the network picks what its last layers work on, as in a DETR

    @property
    def is_runnable(self) -> bool:
        """Other kinds of NMS are TensorRT's plugins."""
        return self.kind is None or "NMS" not in self.kind

    def as_defaults_of(self, spec: ModelSpec) -> ModelSpec:
        spec = replace(spec, defaults=replace(spec.defaults, **self._settings_for(spec)))
        fixed = ", ".join(f"{key} {value}" for key, value in self._settings_for(spec).items() if value)
        kept = f", and leaves these defaults: {fixed}" if fixed else ""
        return spec.noting(f"The built-in {self.kind} is cut{kept}.") if self.kind else spec

    def _settings_for(self, spec: ModelSpec) -> dict[str, Any]:
        if self.per_class is None:
            return self.settings
        most = min(self.per_class * spec.head.label_count, self.settings.get("max_det", MAX_CANDIDATES))
        return {**self.settings, "max_det": most, "multi_label": not FAMILIES[spec.family].best_class_only}


def split_selection(network: Network, at_best_class: bool = False) -> BuiltInSelection:
    """With `at_best_class`, taking each box's best class is part of the selection too."""
    inside = network.upstream(network.learned)
    choosers = (node for node in network.nodes if node.op_type in _PICKING_OPS or _is_nms(node))
    pickers = [node for node in choosers if not network.pixel_dependent.isdisjoint(reads(node))]
    inner = [node for node in pickers if not inside.isdisjoint(node.output)]
    # Some backbones route their attention by a top-k, but convolutions follow that.
    convolved = network.upstream(network.learned.intersection(network.results_of(*CONVOLUTIONS)))
    has_queries = any(node.op_type == "TopK" and convolved.isdisjoint(node.output) for node in inner)
    pickers = [node for node in pickers if inside.isdisjoint(node.output)]
    maxima = (name for name in network.results_of("ReduceMax") if name not in inside)
    reduces = at_best_class and not any(_is_altered(network, name) for name in maxima)
    reducers = network.of_type("ArgMax", "ReduceMax") if reduces else []
    starts = network.pixel_dependent & {name for node in (*pickers, *reducers) for name in node.output}
    picked = network.downstream(starts - inside)
    if not picked:
        return BuiltInSelection(network, has_queries=has_queries)
    read = [
        name
        for node in network.nodes
        if not picked.isdisjoint(node.output) and node.op_type != "Shape"
        for name in reads(node)
    ]
    dense = network.pixel_dependent - picked
    frontier = [name for name in dict.fromkeys([*network.outputs, *read]) if name in dense]
    return _selection(network, pickers, picked, frontier)._replace(has_queries=has_queries)


def _is_altered(network: Network, best: str) -> bool:
    """Whether arithmetic follows on each box's best score, other than its product with an objectness."""
    for node in network.consumers[best]:
        by_objectness = node.op_type == "Mul" and network.pixel_dependent.issuperset(node.input)
        if by_objectness or node.op_type in ("Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"):
            if _is_altered(network, node.output[0]):
                return True
        elif node.op_type in ("Add", "Div", "Exp", "Mul", "Pow", "Sqrt", "Sub"):
            return True
    return False


def _selection(
    network: Network, pickers: list[onnx.NodeProto], picked: set[str], frontier: list[str]
) -> BuiltInSelection:
    if logs := [name for name in network.results_of("Log") if name in picked]:
        return _rotated_nms(network, frontier, logs)
    dense = network.rebuilt(outputs=frontier)
    if not pickers:
        return BuiltInSelection(dense, settings={"multi_label": False})
    if nms := next(filter(_is_nms, pickers), None):
        return BuiltInSelection(dense, nms.op_type, True, *_nms_settings(network, nms, pickers))
    last = pickers[-1]
    if last.op_type != "TopK":  # a threshold alone leaves the duplicates in
        return BuiltInSelection(dense, last.op_type)
    # The usual export picks the best boxes, then the best (box, class) pairs among them.
    one_label = len(pickers) == 1 and _ranks_best_class(network, last.input[0])
    settings = _valid(max_det=_scalar(network, last, 1)) | {"multi_label": not one_label}
    return BuiltInSelection(dense, "TopK", False, settings)


def _rotated_nms(network: Network, frontier: list[str], logs: list[str]) -> BuiltInSelection:
    """It is spelt out, for want of an operator: a threshold, a top-k, and a probabilistic IoU's logs."""
    before, after = network.upstream(frontier), network.downstream(logs, through_shapes=False)
    comparisons = network.of_type("Greater", "GreaterOrEqual")
    tests = [node for node in comparisons if node.input[0] in network.pixel_dependent]
    conf = [test for test in tests if test.output[0] in before]
    iou = [test for test in tests if test.input[0] in after]
    # By the frontier, low scores are zeroed and a dynamic export's table is padded with empty rows.
    padded = [
        node
        for node in network.of_type("Concat")
        if node.output[0] in before
        and node.input[0] in network.pixel_dependent
        and network.pixel_dependent.isdisjoint(node.input[1:])
    ]
    dense = network.rebuilt(outputs=list(dict.fromkeys([*frontier, *(n.input[0] for n in conf + padded)])))
    settings = _valid(
        conf=_scalar(network, conf[-1], 1) if conf else None,
        iou=_scalar(network, iou[0], 1) if iou else None,
        max_det=min(_row_limits(network, after), default=None),
        agnostic=_labelled(network).isdisjoint(test.input[0] for test in iou[:1]),
    )
    return BuiltInSelection(dense, "rotated NMS", True, settings)


def _row_limits(network: Network, tensors: set[str]) -> list[int]:
    """Where slices cut these tensors' rows short."""
    slices = (node for node in network.of_type("Slice") if node.input[0] in tensors)
    ends = (_scalar(network, node, 2) for node in slices if _scalar(network, node, 3) in (0, None))
    return [end for end in ends if end and end > 0]


def _labelled(network: Network) -> set[str]:
    """Tensors that are computed from the class ids."""
    return network.downstream(network.results_of("ArgMax"), through_shapes=False)


def _ranks_best_class(network: Network, scores: str) -> bool:
    """Whether these are each box's best score. Some exports only pick boxes by that, and keep every class."""
    wanted = {scores}
    for node in reversed(network.nodes):
        if wanted.isdisjoint(node.output) or node.output[0] in network.learned or node.op_type == "Shape":
            continue
        if node.op_type == "ReduceMax":
            return True
        if node.op_type == "GatherElements" and node.input[1] in _labelled(network):
            return True
        wanted.update(node.input[:1] if node.op_type in _INDEXING_OPS else node.input)
    return False


def _is_nms(node: onnx.NodeProto) -> bool:
    inner = (nested for attribute in node.attribute for nested in attribute.g.node)
    return node.op_type == "NonMaxSuppression" or "NMS" in node.op_type or any(map(_is_nms, inner))


def _nms_settings(
    network: Network, nms: onnx.NodeProto, pickers: list[onnx.NodeProto]
) -> tuple[dict[str, Any], int | None]:
    """The Settings fields, and any limit for each class."""
    if nms.op_type != "NonMaxSuppression":
        fields = attributes(nms)
        return _valid(
            conf=fields.get("score_threshold", fields.get("scoreThreshold")),
            iou=fields.get("iou_threshold", fields.get("iouThreshold")),
            max_det=fields.get("max_output_boxes", fields.get("keepTopK")),
            agnostic=bool(fields.get("class_agnostic")),
        ), None
    # The operator takes a row of scores for each class, and its limit is for each row.
    one_row, most = _ranks_best_class(network, nms.input[1]), _scalar(network, nms, 2)
    conf, limits = _scalar(network, nms, 4), [most if one_row else None]
    for picker in pickers:  # Ultralytics thresholds before its NMS, and slices after it
        if picker.op_type == "NonZero" and (test := network.made_by(picker.input[0], "Greater")):
            conf = _scalar(network, test, 1)
    limits += _row_limits(network, network.downstream(nms.output, through_shapes=False))
    # With one score a box, classes are kept apart only by shifting each box by its class id.
    settings = _valid(
        conf=conf,
        iou=_scalar(network, nms, 3),
        max_det=min((limit for limit in limits if limit and limit > 0), default=None),
        agnostic=one_row and nms.input[0] not in _labelled(network),
    )
    return settings, None if one_row else most if most and most > 0 else MAX_CANDIDATES


def _scalar(network: Network, node: onnx.NodeProto, position: int) -> Any:
    """The node's input at that position, if it is one number that does not depend on the picture."""
    name = node.input[position] if position < len(node.input) else ""
    if not name or name in network.downstream(network.inputs):
        return None
    value = network.evaluated(name)
    return value.item() if value.size == 1 else None


def _valid(**found: Any) -> dict[str, Any]:
    limits = {"conf": (0, 1), "iou": (0, 1), "max_det": (1, MAX_CANDIDATES), "agnostic": (0, 1)}
    return {
        key: round(value, 6) if isinstance(value, float) else value  # undoes the float32 rounding of 0.45
        for key, value in found.items()
        if value is not None and limits[key][0] <= value <= limits[key][1]
    }
