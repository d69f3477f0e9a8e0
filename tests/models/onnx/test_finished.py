"""Outputs that are read by their values: decoded boxes behind a tail that fits no rule, and DETRs."""

import cv2
import numpy as np
import pytest
from onnx import TensorProto

from edge_yolo import Detector, InputError
from edge_yolo.models.layouts.hints import Hints
from edge_yolo.models.prepare import prepare
from tests.export_forms import (
    FRAME,
    QUERIES,
    SIZE,
    TO_CORNERS,
    assert_finds,
    detr_pairs,
    planes,
    reworked,
    run_file,
    save_detr,
    v8_pairs,
)
from tests.exports import ANCHORS, save_export
from tests.matching import rows_of, unmatched

RGB, EXTENT = FRAME[..., ::-1] / 255, np.array(SIZE[::-1] * 2, float)


class Parts:
    """Of a YOLOv8 table, each as 1 x boxes x values."""

    def __init__(self, g, table):
        table = g.turn(table, 0, 2, 1)
        self.centres, self.scores = g.cut(table, 0, 4, 2), g.cut(table, 4, 99, 2)
        self.corners, self.best = g.op("MatMul", self.centres, TO_CORNERS), g.best(self.scores)
        self.label = g.op("Cast", g.op("ArgMax", self.scores, axis=2), to=TensorProto.FLOAT)


FORMS = {
    "apart": lambda g, p: [p.corners, p.scores],
    "scores first, boxes last": lambda g, p: [g.turn(p.scores, 0, 2, 1), g.turn(p.centres, 0, 2, 1)],
    "fractions, no batch": lambda g, p: [
        g.op("Squeeze", x, [0]) for x in (p.scores, g.op("Div", p.centres, EXTENT))
    ],
    "corners as fractions": lambda g, p: [
        g.turn(g.join([g.op("Div", p.corners, EXTENT), p.scores], 2), 0, 2, 1)
    ],
    "box, score, class": lambda g, p: [g.join([p.corners, p.best, p.label], 2)],
    "class, score, box": lambda g, p: [g.join([p.label, p.best, p.corners], 2)],
    "three outputs": lambda g, p: [p.centres, p.best, p.label],
}


def in_form(tmp_path, form, ending="odd", classes=3, metadata=None):
    source = save_export(tmp_path / "source.onnx", ending=ending, classes=classes)
    path = reworked(
        source, tmp_path / "m.onnx", after=lambda g, table: form(g, Parts(g, table)), metadata=metadata
    )
    return path, v8_pairs(source, RGB)


@pytest.mark.parametrize("classes", [1, 4])
@pytest.mark.parametrize("form", FORMS)
def test_finished_outputs_in_every_form(tmp_path, form, classes):
    path, expected = in_form(tmp_path, FORMS[form], classes=classes)
    with Detector(path, backend="cpu") as detector:
        assert_finds(detector, expected)
    assert detector.spec.head.nms
    assert detector.spec.head.class_channels == classes


def test_y_first_is_read_where_a_rule_proves_it_and_refused_where_none_does(tmp_path):
    def y_first(g, p):
        return [g.op("Gather", p.corners, [1, 0, 3, 2], axis=2), p.scores]

    path, expected = in_form(tmp_path, y_first, "decoded")
    with Detector(path, backend="cpu") as detector:
        assert_finds(detector, expected)
    with pytest.raises(InputError, match="not a YOLO detector"):
        prepare(in_form(tmp_path, y_first)[0], Hints())


@pytest.mark.parametrize("ending", ["decoded", "odd"])
def test_an_nms_for_each_class_keeps_each_class_and_its_limit_is_for_each(tmp_path, ending):
    def batch_class_score_box(g, p):
        by_class = g.turn(p.scores, 0, 2, 1)
        y_first = g.op("Gather", p.corners, [1, 0, 3, 2], axis=2)
        kept = g.op("NonMaxSuppression", y_first, by_class, [90], [0.3], [0.2])
        boxes = g.op("GatherND", p.corners, g.op("Gather", kept, [0, 2], axis=1))
        score = g.op("Unsqueeze", g.op("GatherND", by_class, kept), [1])
        return [g.join([g.op("Cast", g.cut(kept, 0, 2, 1), to=TensorProto.FLOAT), score, boxes], 1)]

    path, _ = in_form(tmp_path, batch_class_score_box, ending)
    (rows,) = run_file(path, planes(RGB))
    assert np.bincount(rows[:, 1].astype(int)).max() < 90 < len(rows)
    with Detector(path, backend="cpu") as detector:
        found = rows_of(detector(FRAME))
    assert unmatched(found, np.column_stack([rows[:, 3:].clip(0, EXTENT), rows[:, 2:0:-1]]), 0.02, 1e-4) == (
        [],
        [],
    )


def test_a_top_k_by_best_score_does_not_make_the_nms_after_it_agnostic(tmp_path):
    def shortlisted(g, p):
        chosen = g.op("TopK", g.op("Reshape", p.best, [-1]), [200], outputs=2)[1]
        boxes, scores = (g.op("Gather", x, chosen, axis=1) for x in (p.corners, p.scores))
        return [boxes, g.op("NonMaxSuppression", boxes, g.turn(scores, 0, 2, 1), [50], [0.5], [0.3])]

    defaults = prepare(in_form(tmp_path, shortlisted, "decoded")[0], Hints()).spec.defaults
    assert (defaults.agnostic, defaults.multi_label, defaults.max_det) == (False, True, 150)


def test_names_left_over_from_a_model_with_more_classes_are_ignored(tmp_path):
    def first_class(g, p):
        return [g.turn(g.join([p.centres, g.cut(p.scores, 0, 1, 2)], 2), 0, 2, 1)]

    path, expected = in_form(tmp_path, first_class, "decoded", metadata={"names": "['a', 'b', 'c']"})
    with Detector(path, backend="cpu") as detector:
        assert_finds(detector, expected[expected[:, 5] == 0])
    assert detector.spec.names is None


def test_a_first_score_that_may_be_objectness_is_asked_about(tmp_path):
    path, expected = in_form(tmp_path, lambda g, p: [g.join([p.corners, p.scores], 2)])
    with pytest.raises(InputError, match="'classes: 2' if it is, or 'classes: 3' if it is not"):
        prepare(path, Hints())
    with Detector(path, backend="cpu", names=["a", "b", "c"]) as detector:
        assert_finds(detector, expected)


@pytest.mark.parametrize("ending", ["table", "rows", "logits", "sized"])
def test_a_detr_in_each_makers_form(tmp_path, ending):
    expected = detr_pairs(tmp_path)
    tall = cv2.resize(FRAME, None, fx=1, fy=3, interpolation=cv2.INTER_NEAREST)
    with Detector(save_detr(tmp_path / "m.onnx", ending), backend="cpu", iou=0.0) as detector:
        assert_finds(detector, expected * (1, 3, 1, 3, 1, 1), tall, px=0.06)
        assert len(detector(FRAME, conf=0)) == (QUERIES if ending != "logits" else 5 * QUERIES)  # no NMS
    assert (detector.spec.family, detector.spec.head.queries) == ("rt-detr", True)


def test_a_detrs_own_top_k_is_the_default(tmp_path):
    path = save_detr(tmp_path / "m.onnx", "sized")
    labels, boxes, scores = (values[0] for values in run_file(path, planes(RGB), np.array([SIZE[::-1]])))
    with Detector(path, backend="cpu", conf=0) as detector:
        found = rows_of(detector(FRAME))
    assert unmatched(found, np.column_stack([boxes.clip(0, EXTENT), scores, labels]), 0.02, 1e-4) == ([], [])


def test_the_values_win_over_a_layout_that_would_turn_boxes_inside_out(tmp_path):
    (tmp_path / "spec.yaml").write_text("layout: rows")
    with Detector(
        save_detr(tmp_path / "m.onnx", "rows"), backend="cpu", spec=tmp_path / "spec.yaml"
    ) as detector:
        assert_finds(detector, detr_pairs(tmp_path))


def test_a_class_for_the_background_is_not_reported_as_objects(tmp_path):
    def with_background(g, p):
        rare = g.op("Mul", p.best, 0.05)
        return [g.join([g.op("Sub", 1.0, rare), rare], 2), p.corners]

    with pytest.raises(InputError, match="class 0 is found in nearly every box"):
        prepare(in_form(tmp_path, with_background)[0], Hints())


def test_scores_that_change_after_the_best_class_is_taken_are_read_as_changed(tmp_path):
    path, _ = in_form(tmp_path, lambda g, p: [g.join([p.corners, g.op("Sqrt", p.best), p.label], 2)])
    (table,) = run_file(path, planes(RGB))[0]
    table[:, :4] = table[:, :4].clip(0, EXTENT)
    with Detector(path, backend="cpu", names=["a", "b", "c"]) as detector:
        assert_finds(detector, table[table[:, 4] > 0.2])


def test_logits_of_a_softmax_are_not_taken_for_sigmoids(tmp_path):
    with pytest.raises(InputError, match="not a YOLO detector"):
        prepare(save_detr(tmp_path / "m.onnx", "softmax"), Hints())


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize(
    "spec",
    ["", "anchors: yolov5", f"family: yolov3\nanchors: {ANCHORS[:3]}", "family: yolox", "layout: decoded"],
)
def test_arithmetic_of_its_own_is_refused_with_any_spec_and_no_advice_to_write_one(tmp_path, spec, flat):
    def softmaxed(g, *heads):
        heads = [g.op("Softmax", head, axis=4) for head in heads]
        return [g.join([g.op("Reshape", head, [1, -1, 8]) for head in heads], 1)] if flat else heads

    path = reworked(
        save_export(tmp_path / "raw.onnx", "yolov5", ending="raw"), tmp_path / "m.onnx", after=softmaxed
    )
    (tmp_path / "spec.yaml").write_text(f"version: 1\n{spec}")
    with pytest.raises(InputError, match="which no spec can describe"):
        Detector(path, backend="cpu", spec=tmp_path / "spec.yaml")
