"""An exporter's decode tail, run on its own with heads of our choosing, and compared with our decoder."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import product

import numpy as np
import onnx

from edge_yolo.core.head import BoxRule, HeadSpec, ScoreRule
from edge_yolo.core.spec import Size
from edge_yolo.models.layouts.grids import Grid
from edge_yolo.models.model import INPUT_NAME
from edge_yolo.models.onnx.network import Arrays, Network, Shape, float_tensor
from edge_yolo.ops.boxes import decode_boxes
from edge_yolo.ops.extras import decode_extras
from edge_yolo.ops.fields import Floats, Indices, gather, sigmoid, softmax

_SCORE_TOLERANCE = 1e-4
# In strides. A quantised tail rounds its own grid and distances; a wrong rule is off by far more.
_BOX_TOLERANCE, _QUANTISED_BOX_TOLERANCE = 2e-3, 0.4
_QUANTISED_ANGLE_TOLERANCE = 0.02


class Tail:
    """Random heads make a far harder test than a picture, on which nearly every score is zero."""

    def __init__(
        self,
        dense: Network,
        grids: Sequence[Grid],
        shapes: Mapping[str, Shape],
        size: Size,
        file_size: Size | None,
    ) -> None:
        """`file_size` is that of an input which the file resized, and in whose pixels it may give boxes."""
        extents = (size, (1, 1), *filter(None, [file_size]))
        self._units = [np.divide(size[::-1] * 2, extent[::-1] * 2, dtype=np.float32) for extent in extents]
        self._shapes = {grid.tensor: shapes[grid.tensor] for grid in grids}
        self._picture = {INPUT_NAME: np.zeros(shapes[INPUT_NAME], np.float32)}
        declared = [float_tensor(name, dims) for name, dims in self._shapes.items()]
        network = dense.rebuilt(inputs=[*dense.proto.graph.input, *declared])
        self._quantised = any("Quantize" in node.op_type for node in network.nodes)
        self._run = network.rewritten(_unrounded).runner()
        random = np.random.default_rng(0)
        heads = {name: random.normal(0, 1.5, dims).astype(np.float32) for name, dims in self._shapes.items()}
        self._heads = {name: values[0] for name, values in heads.items()}
        self._results = self._run(self._picture | heads)
        self._tables_by_count: dict[int, list[Floats]] = {}

    def activated_channels(self) -> dict[str, list[bool]] | None:
        """If the outputs hold every head's own values or their sigmoids: which channels are the latter.

        Each channel is filled with a number of its own, and so can be followed wherever it is moved.
        """
        ends = np.cumsum([dims[1] for dims in self._shapes.values()])
        numbers = np.linspace(-2, -0.1, ends[-1], dtype=np.float32)
        marks = dict(zip(self._shapes, np.split(numbers, ends[:-1]), strict=True))
        heads = {
            name: np.broadcast_to(marks[name][:, None, None], dims).copy()
            for name, dims in self._shapes.items()
        }
        found = np.sort(np.concatenate([v.ravel() for v in self._run(self._picture | heads).values()]))
        activated = {}
        for name, (batch, _, rows, columns) in self._shapes.items():
            as_it_is, squashed = (
                np.searchsorted(found, form + 1e-6) - np.searchsorted(found, form - 1e-6)
                >= batch * rows * columns
                for form in (marks[name], sigmoid(marks[name]))
            )
            if not (as_it_is | squashed).all():
                return None
            activated[name] = (squashed & ~as_it_is).tolist()
        return activated

    def leaves_scoring(self, head: HeadSpec) -> bool:
        """Whether the outputs hold objectness and class scores apart, for their reader to combine."""
        if not head.levels[0].objectness:
            return False
        apart = np.hstack([self._raw(head, "objectness"), self._raw(head, "classes")])
        tables = self._random_tables(head.box_count)
        return _among(sigmoid(apart), (table[:, -apart.shape[1] :] for table in tables))

    def has_table(self, box_count: int) -> bool:
        return bool(self._random_tables(box_count))

    def boxes_when_all_are(self, logit: float, box_count: int) -> list[Floats]:
        """Every way to read the outputs as corner boxes, when every head value is `logit`."""
        heads = {name: np.full(dims, logit, np.float32) for name, dims in self._shapes.items()}
        return list(self._box_readings(self._tables(self._run(self._picture | heads), box_count)))

    def agrees_with(self, head: HeadSpec) -> bool:
        """Whether the tail's outputs hold all that `head` decodes from the same values."""
        tables = self._random_tables(head.box_count)
        if head.extra:
            runs = [self._extra_columns(head, table) for table in tables]
            if not any(runs):
                return False
            tables = [np.delete(table, run or [], axis=1) for table, run in zip(tables, runs, strict=True)]
        return bool(tables) and self._boxes_agree(head, tables) and self._scores_agree(head, tables)

    def _extra_columns(self, head: HeadSpec, table: Floats) -> range | None:
        """Where the table holds the head's extra values. One row rules out most guesses."""
        width = head.channels["extra"]
        if table.shape[1] < width:
            return None
        ours, allowed = self._extras(head, np.zeros(1, np.intp))
        windows = np.lib.stride_tricks.sliding_window_view(table[0], width)
        for start in np.flatnonzero((np.abs(windows - ours) <= allowed).all(axis=1)).tolist():
            ours, allowed = self._extras(head, np.arange(head.box_count))
            if (np.abs(table[:, start : start + width] - ours) <= allowed).all():
                return range(start, start + width)
        return None

    def _extras(self, head: HeadSpec, boxes: Indices) -> tuple[Floats, Floats]:
        """Our values, and how far the tail's may be from each."""
        ours = decode_extras(head, self._heads, boxes)
        rounded = self._quantised and head.task == "obb"
        allowed = np.full_like(ours, _QUANTISED_ANGLE_TOLERANCE if rounded else _SCORE_TOLERANCE)
        if head.extra and head.extra.point_values:
            is_place = np.arange(ours.shape[1]) % head.extra.point_values < 2
            allowed[:, is_place] = self._pixel_tolerance(head, boxes, ours)
        return ours, allowed

    def _pixel_tolerance(self, head: HeadSpec, boxes: Indices, ours: Floats) -> Floats:
        strides = np.concatenate([np.full(level.box_count, level.stride_xy[0]) for level in head.levels])
        share = _QUANTISED_BOX_TOLERANCE if self._quantised else _BOX_TOLERANCE
        allowed: Floats = strides[boxes, None] * share
        allowed += 1e-4 * np.abs(ours).max(axis=1, keepdims=True)
        return allowed

    def _boxes_agree(self, head: HeadSpec, tables: list[Floats]) -> bool:
        boxes = np.arange(head.box_count)
        angles = decode_extras(head, self._heads, boxes)[:, 0] if head.task == "obb" else None
        ours = decode_boxes(head, self._heads, boxes, angles)
        allowed = self._pixel_tolerance(head, boxes, ours)
        if any((np.abs(theirs - ours) <= allowed).all() for theirs in self._box_readings(tables)):
            return True
        # YOLOX leaves its boxes for the caller to decode.
        undecoded = (table[:, :4] for table in tables)
        return head.box_rule is BoxRule.CELL_EXP and _among(self._raw(head, "box"), undecoded)

    def _scores_agree(self, head: HeadSpec, tables: list[Floats]) -> bool:
        def present(ours: Floats) -> bool:
            width = ours.shape[1]
            endings = (table[:, -width:] for table in tables if table.shape[1] - width in (0, 4, 5))
            return _among(ours, endings)

        logits = self._raw(head, "classes")
        scores = softmax(logits) if head.score_rule is ScoreRule.SOFTMAX else sigmoid(logits)
        if head.levels[0].objectness:
            objectness = sigmoid(self._raw(head, "objectness"))
            if present(np.hstack([objectness, scores])):
                return True
            scores = scores * objectness
        best, label = scores.max(axis=1, keepdims=True), scores.argmax(axis=1)[:, None].astype(np.float32)
        labelled = present(best) and (head.class_channels == 1 or present(label))
        return present(scores) or labelled or present(np.hstack([best, label]))

    def _raw(self, head: HeadSpec, role: str) -> Floats:
        parts = [
            gather(self._heads, level, level.fields[role], head.channels[role], np.arange(level.box_count))
            for level in head.levels
        ]
        return np.vstack(parts)

    def _random_tables(self, box_count: int) -> list[Floats]:
        if box_count not in self._tables_by_count:
            self._tables_by_count[box_count] = list(self._tables(self._results, box_count))
        return self._tables_by_count[box_count]

    def _tables(self, results: Arrays, box_count: int) -> Iterator[Floats]:
        """Each output that has a row for every box, as boxes x values, for the first frame."""
        batch = len(self._picture[INPUT_NAME])
        for values in results.values():
            first = values[0] if values.ndim > 1 and len(values) == batch else values
            if box_count in first.shape:
                rows = np.moveaxis(first, first.shape.index(box_count), 0)
                yield rows.reshape(box_count, -1).astype(np.float32)

    def _box_readings(self, tables: Iterable[Floats]) -> Iterator[Floats]:
        for table in tables:
            if table.shape[1] >= 4:
                for order, units in product(([0, 1, 2, 3], [1, 0, 3, 2]), self._units):
                    place, other = np.hsplit(table[:, order] * units, 2)
                    yield np.hstack([place, other])
                    yield np.hstack([place - other / 2, place + other / 2])
                    yield np.hstack([place, place + other])


def _among(ours: Floats, tables: Iterator[Floats]) -> bool:
    return any(t.shape == ours.shape and np.allclose(t, ours, rtol=0, atol=_SCORE_TOLERANCE) for t in tables)


def _unrounded(network: Network, node: onnx.NodeProto, _: Arrays) -> list[onnx.NodeProto]:
    """Skip a quantise-dequantise pair, whose calibrated range would clip our random values."""
    source = network.made_by(node.input[0], "QuantizeLinear") if node.op_type == "DequantizeLinear" else None
    return [onnx.helper.make_node("Identity", source.input[:1], node.output)] if source else []
