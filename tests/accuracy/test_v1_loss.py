import json

import numpy as np
import pytest

from edge_yolo.accuracy.v1_loss import v1_loss
from edge_yolo.core.errors import InputError
from edge_yolo.models.layouts.families import FAMILIES
from edge_yolo.models.layouts.grids import Grid, anchored_head, v1_head
from edge_yolo.models.layouts.hints import Hints
from tests.real_data import real

# The image is 200 wide and 100 high, with 2 x 2 cells. This is in the middle of cell 1, with roots of 0.5.
OBJECT = [125, 12.5, 175, 37.5]


def loss_of(cell_1, boxes=(OBJECT,), class_ids=(1,), sqrt=True, **options):
    """Cell 1 has two boxes of x, y, w, h, confidence, then two classes. Every other value is 0.1."""
    output = np.full((1, 2, 2, 12), 0.1, np.float32)
    output[0, 0, 1] = cell_1
    hints = Hints(classes=2, boxes_per_cell=2, layout="interleaved", sqrt=sqrt)
    head = v1_head("out", output.shape, (100, 200), hints, "test")
    return v1_loss(head, {"out": output}, boxes, class_ids, **options)


# The second box lies inside the object, with 0.16 / 0.25 of its width: an IoU of 0.64.
CELL = [0.5, 0.5, 0.1, 0.1, 0.9, 0.52, 0.5, 0.4, 0.5, 0.44, 0.3, 0.6]


def test_a_case_worked_by_hand():
    loss = loss_of(CELL)
    assert loss.coordinates == pytest.approx(5 * (0.02**2 + 0.1**2), rel=1e-5)
    assert loss.object == pytest.approx((0.64 - 0.44) ** 2, rel=1e-5)
    assert loss.no_object == pytest.approx(0.5 * (0.9**2 + 6 * 0.1**2), rel=1e-5)
    assert loss.classes == pytest.approx(0.3**2 + 0.4**2, rel=1e-5)
    assert loss.total == pytest.approx(0.052 + 0.04 + 0.435 + 0.25, rel=1e-5)
    assert loss_of(CELL, rescore=False).object == pytest.approx(0.56**2, rel=1e-5)


def test_a_network_that_emits_sizes_is_still_scored_on_their_roots():
    squared = np.array(CELL)
    squared[[2, 3, 7, 8]] **= 2
    assert loss_of(squared, sqrt=False) == pytest.approx(loss_of(CELL), rel=1e-5)


def test_the_nearest_box_is_responsible_when_none_overlaps():
    loss = loss_of([0, 0, 0.1, 0.1, 0.9, 0.9, 0.5, 0.2, 0.5, 0.3, 0, 1])
    assert loss.object == pytest.approx(0.3**2)
    assert loss.coordinates == pytest.approx(5 * (0.4**2 + 0.3**2))


def test_a_cell_keeps_its_first_object():
    assert loss_of(CELL, [OBJECT, [110, 5, 130, 15]], [1, 0]) == loss_of(CELL)


def test_an_empty_image_costs_only_its_confidences():
    assert loss_of(CELL, [], []) == pytest.approx((0, 0, 0.5 * (0.9**2 + 0.44**2 + 6 * 0.1**2), 0))


@pytest.mark.parametrize(("boxes", "class_ids"), [([OBJECT], [2]), ([OBJECT], []), ([[9, 9, 1, 1]], [0])])
def test_bad_truth_is_refused(boxes, class_ids):
    with pytest.raises(InputError, match="true box"):
        loss_of(CELL, boxes, class_ids)


def test_other_heads_are_refused():
    head = anchored_head([Grid("out", 6, 1, 1)], (32, 32), (((8, 8),),), FAMILIES["yolov3"])
    with pytest.raises(InputError, match="YOLOv1"):
        v1_loss(head, {}, [], [])


def test_darknets_own_figures():
    fixture = json.loads(real("darknet/expected/yolov1-loss.json").read_text())
    head = v1_head("out", (1, 1470), (448, 448), Hints(classes=20, boxes_per_cell=2, layout="blocks"), "test")
    outputs = {"out": np.array(fixture["prediction"], np.float32)}
    centre, size = np.hsplit(
        448 * np.array([[o["cx"], o["cy"], o["w"], o["h"]] for o in fixture["objects"]]), 2
    )
    boxes, class_ids = (
        np.hstack([centre - size / 2, centre + size / 2]),
        [o["class_id"] for o in fixture["objects"]],
    )
    assert len(fixture["results"]) == 2
    for result in fixture["results"]:
        loss = v1_loss(head, outputs, boxes, class_ids, rescore=result["rescore"])
        errors = result["derived"]["squared_error"]
        terms = 5 * errors["coord"], errors["object"], 0.5 * errors["noobject"], errors["classes"]
        assert loss == pytest.approx(terms, abs=1e-5)
        assert loss.total == pytest.approx(result["derived"]["paper_loss"], abs=1e-4)
        # Darknet squares the weights along with the errors.
        cost = 5 * loss.coordinates + loss.object + 0.5 * loss.no_object + loss.classes
        assert cost == pytest.approx(result["darknet_cost"], abs=1e-4)
