"""The decode and NMS kernels against ops.select."""

import hypothesis
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from edge_yolo.backends.gpu.cuda import selection
from edge_yolo.core.errors import ModelError
from edge_yolo.core.head import BoxRule, ScoreRule
from edge_yolo.core.settings import MAX_CANDIDATES, Settings
from edge_yolo.ops.packed_head import KEY_CAPACITY, tree_table
from edge_yolo.ops.select import select
from tests.backends.gpu.cuda.heads import KINDS, crowd, finished_head, random_head
from tests.backends.gpu.cuda.kernel_bench import assert_close, assert_identical, selected

SETTINGS = (
    Settings(iou=0.45),
    Settings(conf=0.001, multi_label=True, hier=0.05),
    Settings(conf=0.1, iou=0.3, agnostic=True, max_det=20, classes=(0, 1, 2, 5, 33), hier=0.9),
)


def test_the_kinds_cover_every_rule():
    assert {kind.box for kind in KINDS.values()} == set(BoxRule)
    assert {kind.score for kind in KINDS.values()} == set(ScoreRule)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("channels_last", "dtype"), [(False, np.float32), (True, np.float16)])
def test_every_head_in_a_batch(any_order, kind, channels_last, dtype):
    heads, frames = zip(*(random_head(kind, channels_last, dtype, seed=seed) for seed in (1, 2)), strict=True)
    for settings in SETTINGS:
        for found, outputs in zip(selected(any_order, heads[0], frames, settings), frames, strict=True):
            assert len(found.scores)
            assert_close(found, select(heads[0], outputs, settings))


@pytest.mark.parametrize("kind", KINDS)
def test_nan_and_infinity_anywhere(device, kind):
    head, outputs = random_head(kind)
    random = np.random.default_rng(0)
    for values in outputs.values():
        spoiled = random.random(values.shape) < 0.006
        values[spoiled] = random.choice([np.nan, np.nan, np.inf, -np.inf], spoiled.sum())
    for settings in SETTINGS[:2]:
        (found,), expected = selected(device, head, [outputs], settings), select(head, outputs, settings)
        finite = np.isfinite(expected.scores)
        assert finite.any()
        np.testing.assert_array_equal(found.class_ids[: (~finite).sum()], expected.class_ids[~finite])
        assert_close(*(part._replace(scores=np.minimum(part.scores, 9)) for part in (found, expected)))


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_whole_number_labels(device, dtype):
    head, outputs = random_head("rows", grids=((1, 300),))
    level = head.levels[0]
    head = replace(head, levels=(replace(level, classes=replace(level.classes, tensor="ids", offset=0)),))
    assert len(
        assert_identical(device, head, {**outputs, "ids": np.arange(-9, 291, dtype=dtype)}, Settings())[1]
    )


def test_1200_classes(device):
    head, outputs = random_head("yolov8", classes=1203)
    for settings in SETTINGS[:2]:
        assert_close(selected(device, head, [outputs], settings)[0], select(head, outputs, settings))


@pytest.mark.parametrize("scores", [0.25, 0.0, -1.0, np.nan])
def test_nothing_above_the_threshold(any_order, scores):
    assert not len(assert_identical(any_order, *finished_head(np.full((70, 3), scores)), Settings()).scores)


@pytest.mark.parametrize("count", [1, 2, 31, 32, 33, 65, 513, 1023, 1024, 1025, 5000])
def test_lists_of_every_length_with_ties(any_order, count):
    scores = np.random.default_rng(count).integers(5, 16, (count, 2)) / 16
    for max_det in (1, 300, 513, MAX_CANDIDATES):
        settings = Settings(iou=0.5, max_det=max_det)
        assert_identical(any_order, *finished_head(scores, crowd(count)), settings)


def test_a_chain_in_which_each_box_saves_the_next_but_one(any_order):
    boxes = np.arange(100)[:, None] * [2, 0, 2, 0] + [0, 0, 10, 10]
    head, outputs = finished_head(np.linspace(0.9, 0.5, 100)[:, None], boxes)
    found = assert_identical(any_order, head, outputs, Settings(iou=0.6))
    assert found.boxes_xyxy[:, 0].tolist() == list(range(0, 200, 4))


@pytest.mark.parametrize(("iou", "kept"), [(0.5, 2), (0.5 - 2**-25, 1)])
def test_an_overlap_exactly_at_the_limit_is_kept(device, iou, kept):
    head, outputs = finished_head([[0.9], [0.8]], [[0, 0, 10, 10], [0, 0, 10, 5]])
    assert len(assert_identical(device, head, outputs, Settings(iou=iou)).scores) == kept


def test_empty_and_inverted_boxes(device):
    boxes = [[5, 5, 5, 5], [5, 5, 5, 5], [9, 9, 0, 0], [9, 9, 0, 0], [0, 0, 9, 9], [0, 0, 3e38, 3e38]]
    assert_identical(device, *finished_head(np.full((6, 1), 0.5), boxes), Settings(iou=0))


@pytest.mark.parametrize(
    "count",
    [MAX_CANDIDATES, MAX_CANDIDATES + 100, KEY_CAPACITY + 56],
    ids=["full", "over", "past-the-buffer"],
)
@pytest.mark.parametrize("distinct_scores", [1, 1 << 20], ids=["tied", "varied"])
def test_overflow_keeps_exactly_the_best_and_says_so(any_order, count, distinct_scores):
    scores = 0.5 + np.random.default_rng(0).integers(0, distinct_scores, (count // 100, 100)) / (1 << 21)
    head, outputs = finished_head(scores)
    settings = Settings(multi_label=True, max_det=MAX_CANDIDATES)
    found = assert_identical(any_order, replace(head, nms=False), outputs, settings)
    assert (len(found.scores), found.overflowed) == (MAX_CANDIDATES, count > MAX_CANDIDATES)


def test_nms_never_reaches_past_the_best_candidates(device):
    boxes = np.tile([0, 0, 9, 9], (MAX_CANDIDATES + 1, 1))
    boxes[-2:] += [[20], [40]]
    head, outputs = finished_head(np.linspace(0.9, 0.3, len(boxes))[:, None], boxes)
    assert assert_identical(device, head, outputs, Settings()).boxes_xyxy[:, 0].tolist() == [0, 20]


def test_one_frame_past_the_buffer_leaves_the_others_alone(device):
    head, crowded = random_head("yolov5", classes=700, seed=3)
    quiet = {name: values - np.float32(200) * (values < 4) for name, values in crowded.items()}
    settings, frames = Settings(conf=0, multi_label=True), [quiet, crowded, quiet]
    assert head.box_count * 700 > KEY_CAPACITY
    results = selected(device, head, frames, settings)
    assert [found.overflowed for found in results] == [False, True, False]
    for found, outputs in zip(results, frames, strict=True):
        assert_close(found, select(head, outputs, settings))


def test_a_head_that_reads_outside_its_tensor_is_refused(device):
    head, outputs = finished_head(np.zeros((10, 3)))
    with pytest.raises(ModelError, match=r"reads 30 values of the output 'scores', which has only 29"):
        selected(device, head, [{**outputs, "scores": np.zeros(29, np.float32)}], Settings())
    with pytest.raises(ModelError, match="'scores' is not float32"):
        selected(device, head, [{**outputs, "scores": np.zeros(30, np.uint8)}], Settings())
    level = head.levels[0]
    backwards = replace(head, levels=(replace(level, box=replace(level.box, cell_step=-4)),))
    with pytest.raises(ModelError, match="before the start of 'boxes'"):
        selected(device, backwards, [outputs], Settings())


def test_a_head_too_large_for_the_kernels_is_refused(device):
    head, outputs = random_head("yolov5", grids=[(1, 1)] * 11)
    with pytest.raises(ModelError, match=r"33 anchors.*--backend cpu"):
        selected(device, head, [outputs], Settings())


@hypothesis.settings(max_examples=40, suppress_health_check=[hypothesis.HealthCheck.function_scoped_fixture])
@given(st.integers(0, 2**32), st.integers(1, 200), st.integers(1, 40), st.data())
def test_any_crowd_under_any_thresholds(device, seed, count, classes, data):
    scores = np.random.default_rng(seed).integers(0, 17, (count, classes)) / 16
    sixteenths = st.integers(0, 16).map(lambda n: n / 16)  # so that values often equal their thresholds
    chosen = st.none() | st.lists(st.integers(0, classes - 1), min_size=1).map(tuple)
    flags = st.booleans(), st.booleans()
    thresholds = data.draw(st.builds(Settings, sixteenths, sixteenths, st.integers(1, 400), chosen, *flags))
    assert_identical(device, *finished_head(scores, crowd(count, seed)), thresholds)


def test_half_precision_twins_of_the_highest_class_in_the_last_frame_become_one(device):
    scores = np.zeros((2, 1203))
    scores[:, -1] = 0.9, 0.8
    head, outputs = finished_head(scores, [[0, 0, 300, 300], [1, 1, 301, 301]])
    halves = {name: values.astype(np.float16) for name, values in outputs.items()}
    for found in (selected(device, head, [halves] * 8, Settings())[-1], select(head, halves, Settings())):
        assert (found.class_ids.tolist(), found.boxes_xyxy.tolist()) == ([1202], [[0, 0, 300, 300]])


@pytest.mark.parametrize("kind", ["yolo9000", "yolo9000-map"])
@pytest.mark.parametrize("bound", [0, 3, 100, 2**31 - 1])
def test_a_made_up_tree_table_ends_within_bounds(device, monkeypatch, kind, bound):
    """TensorRT times the plugin on such inputs. The simulation faults on a read outside any buffer."""
    head, outputs = random_head(kind)
    table = np.random.default_rng(0).integers(-bound, bound, len(tree_table(head)), np.int32, endpoint=True)
    monkeypatch.setattr(selection, "tree_table", lambda head: table)
    (found,) = selected(device, head, [outputs], Settings(conf=0.001, hier=0))
    assert len(found.class_ids)
    assert set(found.class_ids.tolist()) <= set(range(head.label_count))
