"""Outputs of networks that run whole. Each case plants one box by hand and expects it back."""

from contextlib import nullcontext

import numpy as np
import pytest

from edge_yolo import ModelError
from edge_yolo.models.layouts.families import ANCHOR_PRESETS, paired_anchors
from edge_yolo.models.layouts.hints import Hints
from edge_yolo.models.layouts.trial import try_head
from edge_yolo.models.layouts.whole import spec_from_outputs
from edge_yolo.ops.select import select

NAMES = {"names": "{0: 'a', 1: 'b', 2: 'c'}"}
V5 = Hints(family="yolov5", anchors=paired_anchors(ANCHOR_PRESETS["yolov5"][1]))


def only_box(outputs, hints=None, metadata=None, size=(64, 96)):
    shapes = {name: (1, *values.shape) for name, values in outputs.items()}
    spec = spec_from_outputs((1, 3, *size), shapes, metadata or {}, hints or Hints(), "x.engine")
    found = select(spec.head, {name: np.ascontiguousarray(v) for name, v in outputs.items()}, spec.defaults)
    (row,) = np.column_stack([found.boxes_xyxy, found.scores, found.class_ids])
    return pytest.approx(row.tolist(), abs=1e-3)


def table(rows, row, values):
    planted = np.zeros((rows, len(values)), np.float32)
    planted[row] = values
    return planted


def test_v8_and_v5_tables_are_told_apart_by_their_box_count():
    expected = [20, 15, 40, 25, 0.8, 1]
    assert only_box({"o": table(126, 99, [30, 20, 20, 10, 0, 0.8, 0]).T}) == expected
    assert only_box({"o": table(126, 99, [30, 20, 20, 10, 0, 0.8, 0])}, metadata=NAMES) == expected
    assert only_box({"o": table(378, 300, [30, 20, 20, 10, 0.8, 0, 1, 0])}) == expected


def test_undecoded_yolox_needs_its_family():
    outputs = {"o": table(126, 96 + 7, [0.5, 0.25, 0, np.log(2), 0.8, 0, 0, 1])}  # stride 16, row 1, column 1
    assert only_box(outputs, Hints(family="yolox")) == [16, 4, 32, 36, 0.8, 2]
    with pytest.raises(ModelError, match="family: yolox"):
        only_box(outputs, metadata=NAMES)


def test_six_columns_are_never_guessed():
    outputs = {"o": table(300, 0, [1, 2, 3, 4, 0.9, 2])}
    with pytest.raises(ModelError, match="layout: rows"):
        only_box(outputs, metadata=NAMES)
    for said in ({"end2end": "True"}, {"args": "{'nms': True}"}):
        assert only_box(outputs, metadata=NAMES | said) == [1, 2, 3, 4, 0.9, 2]
    assert only_box(outputs, Hints(layout="rows", classes=3)) == [1, 2, 3, 4, 0.9, 2]


@pytest.mark.parametrize(
    ("shape", "reading"),
    [
        ((1, 7, 126), "1x7x126: decoded boxes as centre and size, then class scores"),
        ((1, 378, 8), "1x378x8: decoded boxes as centre and size, then objectness and class scores"),
    ],
)
def test_the_chosen_layout_is_in_the_evidence(shape, reading):
    spec = spec_from_outputs((1, 3, 64, 96), {"o": shape}, {}, Hints(), "x.engine")
    assert spec.evidence == (f"Outputs {reading}.",)


def test_a_tall_input_keeps_rows_and_columns_apart():
    heads = {
        str(stride): np.full((3, 96 // stride, 64 // stride, 7), -20, np.float32) for stride in (8, 16, 32)
    }
    heads["16"][1, 5, 3] = [0, 0, 0, 0, 0, -20, 20]
    assert only_box(heads, V5, size=(96, 64)) == [25, 65.5, 87, 110.5, 0.5, 1]


def test_efficient_nms_outputs():
    outputs = {
        "count": np.array([1], np.int32),
        "boxes": table(100, 0, [1, 2, 3, 4]),
        "scores": table(100, 0, [0.9])[:, 0],
        "classes": table(100, 0, [2])[:, 0].astype(np.int32),
    }
    assert only_box(outputs, Hints(classes=3)) == [1, 2, 3, 4, 0.9, 2]
    with pytest.raises(ModelError, match="how many classes"):
        only_box(outputs)


@pytest.mark.parametrize(
    "arrange",
    [
        lambda v: v,
        lambda v: v.transpose(1, 2, 0, 3),
        lambda v: v.transpose(1, 2, 0, 3).reshape(*v.shape[1:3], -1),
        lambda v: v.transpose(0, 3, 1, 2).reshape(-1, *v.shape[1:3]),
    ],
    ids=["AHWK", "HWAK", "HWC", "CHW"],
)
def test_raw_heads_in_every_order(arrange):
    heads = {
        str(stride): np.full((3, 64 // stride, 96 // stride, 7), -20, np.float32) for stride in (32, 8, 16)
    }
    heads["16"][1, 2, 3] = [0, 0, 0, 0, 0, -20, 20]
    assert only_box({name: arrange(v) for name, v in heads.items()}, V5) == [25, 17.5, 87, 62.5, 0.5, 1]


@pytest.mark.parametrize(("sqrt", "extent"), [(True, [0.5, 0.25]), (False, [0.25, 0.0625])])
def test_v1_in_both_layouts(sqrt, extent):
    boxes, confidence, classes = (
        np.zeros((4, 4, 2, 4), "f4"),
        np.zeros((4, 4, 2), "f4"),
        np.zeros((4, 4, 3), "f4"),
    )
    boxes[1, 2, 1], confidence[1, 2, 1], classes[1, 2, 2] = [0.5, 0.75, *extent], 0.8, 0.5
    interleaved = np.dstack([np.concatenate([boxes, confidence[..., None]], 3).reshape(4, 4, 10), classes])
    blocks = np.concatenate([classes.ravel(), confidence.ravel(), boxes.ravel()])
    for layout, output in [
        ("blocks", blocks),
        *(("interleaved", v) for v in (interleaved, interleaved.ravel(), interleaved.transpose(2, 0, 1))),
    ]:
        hints = Hints(family="yolov1", classes=3, boxes_per_cell=2, layout=layout, sqrt=sqrt)
        assert only_box({"o": output}, hints) == [48, 26, 72, 30, 0.4, 2]


@pytest.mark.parametrize(
    ("shape", "hints", "metadata", "message"),
    [
        ((1000,), Hints(), {}, "not a YOLO detector"),
        ((100, 7), Hints(), NAMES | {"end2end": "True"}, "not a YOLO detector"),
        ((300, 84), Hints(), {}, "not a YOLO detector"),
        ((56, 126), Hints(), {"names": "{0: 'person'}"}, "does not fit YOLOv8 with 1 classes"),
        ((1470,), Hints(family="yolov1"), {}, "needs 'classes:', 'boxes_per_cell:' and 'layout:'"),
        ((1470,), Hints(family="yolov1", classes=21, boxes_per_cell=2, layout="blocks"), {}, "not S x S"),
        ((125, 2, 3), Hints(), {}, "carry no anchors"),
    ],
)
def test_what_stays_open_is_refused(shape, hints, metadata, message):
    with pytest.raises(ModelError, match=rf"x\.engine.*{message}"):
        spec_from_outputs((1, 3, 64, 96), {"o": (1, *shape)}, metadata, hints, "x.engine")


@pytest.mark.parametrize(("last", "passes"), [(0.002, True), (0.1, False), (-0.1, False)])
def test_an_angle_that_stays_small_does_not_pass_for_a_class(last, passes):
    cells = [(x + s / 2, y + s / 2) for s in (8, 16, 32) for y in range(0, 64, s) for x in range(0, 96, s)]
    outputs = {"o": np.array([(*cell, 20, 20, 0.001, 0.002, last) for cell in cells], np.float32).T.copy()}
    spec = spec_from_outputs((1, 3, 64, 96), {"o": (1, 7, 126)}, {}, Hints(), "x.engine")
    with nullcontext() if passes else pytest.raises(ModelError, match="'task:' and 'kpt_shape:'"):
        try_head(spec, [outputs], "x.engine", assumed=True)
