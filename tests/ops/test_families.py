"""Each family's preset through ops.select, against loops that know nothing of HeadSpec."""

from itertools import chain

import numpy as np
import pytest
from msgspec.structs import replace

from edge_yolo.core.head import ScoreRule, WordTree
from edge_yolo.core.settings import Settings
from edge_yolo.models.layouts.families import FAMILIES
from edge_yolo.models.layouts.grids import Grid, anchored_head, branched_heads, v1_head
from edge_yolo.models.layouts.hints import Hints
from edge_yolo.ops.select import select
from tests.matching import unmatched
from tests.reference import families
from tests.reference.nms import candidates, nms

SIZE = (64, 96)
CLASSES = 5
STRIDES = (8, 16, 32)
ANCHORS = (((10, 13), (16, 30)), ((33, 23), (30, 61)), ((62, 45), (59, 119)))
PARENTS = (-1, -1, 0, 0, 0, 1, 1, 2, 2, 7, 7, 7)


def logits(rng, channels, stride, spread=1.5):
    return rng.normal(0, spread, (channels, SIZE[0] // stride, SIZE[1] // stride)).astype(np.float32)


def grids_of(outputs):
    return [Grid(name, *tensor.shape) for name, tensor in outputs.items()]


def v1(rng, layout, decode, sqrt=True):
    output = rng.uniform(-0.1, 1.1, 4 * 4 * (5 * 3 + CLASSES)).astype(np.float32)
    hints = Hints(classes=CLASSES, boxes_per_cell=3, layout=layout, sqrt=sqrt)
    if not sqrt:
        output = np.abs(output)
    head = v1_head("out", (1, output.size), SIZE, hints, "test")
    return head, {"out": output}, decode(output, SIZE, 4, 3, CLASSES, sqrt)


def region(rng, classes, decode, tree=None):
    in_cells = ((0.6, 0.7), (1.9, 2.1), (3.3, 5.5))
    outputs = {"out": logits(rng, 3 * (5 + classes), 16)}
    in_pixels = tuple((width * 16, height * 16) for width, height in in_cells)
    head = anchored_head(grids_of(outputs), SIZE, (in_pixels,), FAMILIES["yolov2"])
    if tree:
        head = replace(head, score_rule=ScoreRule.TREE, tree=tree)
    return head, outputs, decode(outputs["out"], 16, in_cells)


def pyramid(rng, family, decode):
    outputs = {f"p{stride}": logits(rng, 2 * (5 + CLASSES), stride) - 0.5 for stride in STRIDES}
    head = anchored_head(grids_of(outputs), SIZE, ANCHORS, family)
    return head, outputs, chain(*map(decode, outputs.values(), STRIDES, ANCHORS))


def branches(rng, widths, decode, shift=-1):
    levels = [
        {f"{role}{s}": logits(rng, width, s) + shift for role, width in widths.items()} for s in STRIDES
    ]
    (head,) = branched_heads([grids_of(level) for level in levels], SIZE)
    decoded = chain(*(decode(*level.values(), stride) for level, stride in zip(levels, STRIDES, strict=True)))
    return head, {name: tensor for level in levels for name, tensor in level.items()}, decoded


def v4(output, stride, anchors):
    return families.v3(output, stride, anchors, {8: 1.2, 16: 1.1, 32: 1.05}[stride])


def new_coords(output, stride, anchors):
    return families.new_coords(1 / (1 + np.exp(-output)), stride, anchors, 1.5)


def walked(hier):
    def case(rng):
        return region(
            rng, len(PARENTS), lambda *raw: families.tree_walk(*raw, PARENTS, hier), WordTree(PARENTS)
        )

    return case


def mapped(rng, nodes=(7, 1, 4, 0, 10)):
    return region(
        rng, len(PARENTS), lambda *raw: families.tree_map(*raw, PARENTS, nodes), WordTree(PARENTS, nodes)
    )


CASES = {
    "v1": lambda rng: v1(rng, "blocks", families.v1_blocks),
    "v1 interleaved": lambda rng: v1(rng, "interleaved", families.v1_interleaved),
    "v1 without roots": lambda rng: v1(rng, "interleaved", families.v1_interleaved, sqrt=False),
    "v2": lambda rng: region(rng, CLASSES, families.v2),
    "tree walk": walked(0.5),
    "tree map": mapped,
    "v3": lambda rng: pyramid(rng, FAMILIES["yolov3"], families.v3),
    "v4": lambda rng: pyramid(rng, FAMILIES["yolov4"], v4),
    "new_coords": lambda rng: pyramid(rng, FAMILIES["yolov5"]._replace(centre_gains=(1.5,)), new_coords),
    "v5": lambda rng: pyramid(rng, FAMILIES["yolov5"], families.v5),
    "X": lambda rng: branches(rng, {"box": 4, "objectness": 1, "classes": CLASSES}, families.yolox, 0),
    "v8": lambda rng: branches(rng, {"box": 64, "classes": CLASSES}, families.v8),
    "26": lambda rng: branches(rng, {"box": 4, "classes": CLASSES}, families.v8, 1),
}


def assert_selects_like_the_loops(case, settings):
    head, outputs, decoded = case(np.random.default_rng(1))
    expected = nms(candidates(decoded, settings.conf, settings.multi_label), settings.iou, settings.agnostic)
    boxes, scores, class_ids, *_ = select(head, outputs, settings)
    assert len(expected) > 3
    assert unmatched(np.column_stack([boxes, scores, class_ids]), expected, 5e-3, 1e-6) == ([], [])


@pytest.mark.parametrize("options", [{}, {"multi_label": True}, {"agnostic": True}], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_family(name, options):
    assert_selects_like_the_loops(CASES[name], Settings(iou=0.45, max_det=2000, **options))


@pytest.mark.parametrize("hier", [0, 0.1, 0.9])
def test_the_tree_walk_at_other_thresholds(hier):
    assert_selects_like_the_loops(walked(hier), Settings(hier=hier))


def test_the_worked_v5_numbers():
    output = np.full((6, 2, 2), -20, np.float32)
    output[:, 1, 1] = 1.69, -6.3, 1.03, 2.6, 20, 20
    head = anchored_head([Grid("out", 6, 2, 2)], (16, 16), (((10, 13),),), FAMILIES["yolov5"])
    ours = select(head, {"out": output}, Settings()).boxes_xyxy
    loops = [row[:4] for row in candidates(families.v5(output, 8, [(10, 13)]), 0.25, False)]
    for ((x1, y1, x2, y2),) in (ours, loops):
        centre_and_size = (x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1
        assert centre_and_size == pytest.approx((17.5076, 4.0293, 21.7218, 45.0582), abs=1e-4)
