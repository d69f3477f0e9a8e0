"""`Tracker`, on scenes whose true tracks are known."""

import itertools

import cv2
import lap
import numpy as np
import pytest

from edge_yolo import Detections, Frame, InputError, Tracker
from edge_yolo.core.planes import DevicePlane
from edge_yolo.streaming.tracker.appearance import colours
from edge_yolo.streaming.tracker.matching import best_pairs, nearby

NAMES = ("person", "car", "truck")


def box(x, y=200, width=40, height=100, score=0.9, class_id=0):
    return [x - width / 2, y - height / 2, x + width / 2, y + height / 2, score, class_id]


def found(rows):
    table = np.array(rows, float).reshape(-1, 6)
    return Detections(table[:, :4], table[:, 4], table[:, 5].astype(int), NAMES)


def ids_in(frames, fps=10, **options):
    tracker = Tracker(**options)
    return [tracker.update(found(rows), at / fps).tracker_id.tolist() for at, rows in enumerate(frames)]


def test_a_track_needs_a_second_sighting_and_one_good_score():
    assert ids_in([[box(100)], [box(105), box(500)], [box(110)]]) == [[-1], [1, -1], [1]]
    assert ids_in([[box(100, score=score)] for score in (0.3, 0.4, 0.3, 0.5, 0.3)]) == [[-1]] * 3 + [[1]] * 2
    assert ids_in([[box(100)]] * 4, min_hits=4) == [[-1]] * 3 + [[1]]
    assert ids_in([[box(100, score=0.3)]], min_hits=1, start_conf=0.3) == [[1]]


@pytest.mark.parametrize(("score", "last"), [(0.15, 1), (0.05, 2)])
def test_weak_boxes_keep_a_track_alive_and_get_no_id(score, last):
    scores = [0.9] * 3 + [score] * 50 + [0.9] * 2
    ids = ids_in([[box(100 + 4 * at, score=score)] for at, score in enumerate(scores)])
    assert (ids[2], ids[3:53], ids[-1]) == ([1], [[-1]] * 50, [last])


@pytest.mark.parametrize("fps", [2, 5, 30])
@pytest.mark.parametrize(("hidden_s", "last"), [(2.4, 1), (3.6, 2)])
def test_memory_is_in_seconds_at_any_rate(fps, hidden_s, last):
    times = np.arange(8 * fps) / fps
    frames = [[] if 2 < at < 2 + hidden_s else [box(50 + 70 * at + 15 * (at > 3))] for at in times]
    assert ids_in(frames, fps)[-1] == [last]


def test_a_camera_slower_than_the_memory_keeps_its_ids_but_an_outage_does_not():
    assert ids_in([[box(100)]] * 4, fps=0.2) == [[-1], [1], [1], [1]]
    tracker = Tracker()
    ids = [tracker.update(found([box(100)]), at).tracker_id[0] for at in (0, 0.1, 0.2, 60, 60.1)]
    assert ids == [-1, 1, 1, -1, 2]


@pytest.mark.parametrize("fps", [2, 3, 10, 30])
def test_walkers_who_pass_keep_their_ids_through_noise_and_uneven_times(fps):
    rng, tracker, seen = np.random.default_rng(fps), Tracker(), set()
    for at in np.cumsum(rng.uniform(0.5, 1.5, 6 * fps)) / fps:
        pair, order = np.array([box(50 + 80 * at), box(530 - 80 * at, 220)]), rng.permutation(2)
        pair[:, :4] += rng.normal(0, 2, (2, 4))
        ids = tracker.update(found(pair[order]), at).tracker_id
        seen |= {(who, number) for who, number in zip(order, ids, strict=True) if number > 0}
    assert len(seen) == len({number for _, number in seen}) == 2


@pytest.mark.parametrize("fps", [2.5, 5, 25])
def test_a_lone_car_may_move_more_than_its_length_between_frames(fps):
    frames = [[box(450 * at / fps, width=120, height=50, class_id=1)] for at in range(6)]
    assert ids_in(frames, fps) == [[-1]] + [[1]] * 5


def belt(travelled):
    """Identical parts, unevenly spaced, and which ones they are."""
    rng = np.random.default_rng(5)
    x, y = travelled + 900 - 90 * np.arange(200) + rng.uniform(-20, 20, 200), rng.uniform(100, 160, 200)
    shown = np.flatnonzero((x > 0) & (x < 900))
    return shown, [box(x[part], y[part], 40, 40) for part in shown]


def follow_belt(places, fps):
    tracker, pairs = Tracker(), set()
    for at, travelled in enumerate(places):
        parts, rows = belt(travelled)
        ids = tracker.update(found(rows), at / fps).tracker_id
        pairs |= {(part, number) for part, number in zip(parts, ids, strict=True) if number > 0}
    return pairs


@pytest.mark.parametrize(
    ("steps", "fps"),
    [([5] * 300, 30), ([30] * 60, 5), (np.linspace(10, 80, 80), 5), (([20] * 10 + [0] * 10) * 4, 10)],
    ids=["30 fps", "5 fps", "speeding up", "stop and go"],
)
def test_identical_parts_on_a_belt_have_one_id_each(steps, fps):
    pairs = follow_belt(np.cumsum(steps), fps)
    assert len(pairs) == len({part for part, _ in pairs}) == len({number for _, number in pairs}) > 15


@pytest.mark.parametrize(("fps", "warnings"), [(30, 0), (5, 0), (3, 1), (1, 1), (0.5, 1)])
def test_a_rate_too_low_for_what_moves_is_warned_of_once(caplog, fps, warnings):
    follow_belt(np.arange(60) * 150 / fps, fps)
    assert caplog.text.count(f"the frame rate, {fps} a second, is too low") == warnings


def test_ids_hold_when_the_camera_is_knocked():
    def crowd(shift):
        return [box(100 + 70 * at + shift, 200 + 23 * (at % 3), 30, 60 + 25 * (at % 4)) for at in range(8)]

    ids = ids_in([crowd(0)] * 10 + [crowd(28)] * 5)
    assert ids[9] == ids[10] == ids[-1] == list(range(1, 9))


@pytest.mark.parametrize(
    "second",
    [box(2, class_id=2, score=0.8), box(12, score=0.8), box(0, 175, height=50, score=0.8)],
    ids=["another class", "shifted", "its upper half"],
)
def test_a_second_box_around_one_object_gets_no_id(second):
    frames = [np.array([box(0), second]) + np.array([1, 0, 1, 0, 0, 0]) * 5 * at for at in range(20)]
    assert ids_in(frames)[1:] == [[1, -1]] * 19


def test_a_track_that_comes_to_ride_on_an_older_one_is_not_shown():
    ids = ids_in([[box(100), box(max(130 - 4 * at, 110), score=0.8)] for at in range(30)])
    assert (ids[1], ids[-1]) == ([1, 2], [1, -1])


def test_a_rider_and_a_vehicle_are_two_objects():
    assert ids_in([[box(100), box(100, 225, 60, 80, class_id=1)]] * 3)[-1] == [1, 2]


def test_no_track_survives_a_jump_in_size():
    car, table = box(380, 210, 150, 200, class_id=1), box(384, 216, 768, 432, class_id=2)
    assert ids_in([[car]] * 3 + [[table]] * 2, fps=4) == [[-1], [1], [1], [-1], [2]]


def test_the_label_is_the_tracks_vote():
    tracker, given = Tracker(), [2, 1, 1, 1, 2, 1, 2]
    tracked = [tracker.update(found([box(100, class_id=said)]), at / 10) for at, said in enumerate(given)]
    assert [at.labels[0] for at in tracked[2:]] == ["car"] * 5


def test_an_object_keeps_its_id_as_the_frames_edges_cut_it_and_is_forgotten_once_out():
    tracker, frame, ids = Tracker(), np.zeros((400, 600, 3), np.uint8), []
    for at, bottom in enumerate(range(30, 950, 90)):
        rows = [[200, max(bottom - 300, 0), 350, min(bottom, 400), 0.9, 1]] if bottom < 690 else []
        ids += tracker.update(found(rows), at * 0.4, frame).tracker_id.tolist()
    assert ids == [-1] + [1] * 7
    assert not tracker.last_seen


@pytest.mark.parametrize("coloured", [True, False])
def test_colour_tells_apart_two_who_meet_and_turn_back(coloured):
    tracker = Tracker()
    for at, apart in enumerate([130, 90, 50, 22, 22, 50, 90]):
        rows, frame = [box(300 - apart), box(300 + apart)], np.zeros((400, 600, 3), np.uint8)
        for (x1, y1, x2, y2, *_), bgr in zip(rows, [(0, 0, 220), (220, 60, 0)], strict=True):
            frame[int(y1) : int(y2), int(x1) : int(x2)] = bgr
        if at != 4:
            ids = tracker.update(found(rows), at / 2, frame if coloured else None).tracker_id.tolist()
    assert ids == ([1, 2] if coloured else [2, 1])


def test_colours_are_alike_in_every_pixel_format():
    bgr = cv2.resize(np.random.default_rng(0).integers(40, 215, (3, 4, 3), np.uint8), (160, 120))
    yuv = cv2.cvtColor(bgr, cv2.COLOR_BGR2YUV_I420)
    y, (u, v) = yuv[:120], yuv[120:].reshape(2, 60, 80)
    boxes = np.array([[10, 10, 60, 110], [100, 0, 160, 120]], np.float32)
    expected = colours(Frame((bgr,)), boxes)
    for frame in (
        Frame((y, u, v), "i420"),
        Frame((y, np.dstack([u, v])), "nv12"),
        Frame.from_array(np.dstack([bgr, y])),
    ):
        assert np.abs(colours(frame, boxes) - expected).max() < 8 < expected.std()


def test_a_frame_on_the_gpu_is_never_read():
    tracker, frame = Tracker(), Frame((DevicePlane(8, (400, 600, 3), (1800, 3, 1)),))
    assert [tracker.update(found([box(100)]), at, frame).tracker_id[0] for at in (0, 0.1)] == [-1, 1]


def test_plain_lists_in_any_order_and_any_unit_will_do():
    tracker = Tracker()
    assert len(tracker.update(Detections([], [], [], ["a", "b"]), 0)) == 0
    for at in (1, np.float32(1.1)):
        given = Detections(
            [[0.1, 0.1, 0.2, 0.3], [0.5, 0.5, 0.6, 0.7], [0.9, 0, 0.9, 0]],
            [0.5, 1, 0.2],
            [1, 0, 0],
            ["a", "b"],
        )
        tracked = tracker.update(given, at)
    assert (tracked.tracker_id.tolist(), tracked.xyxy.dtype) == ([2, 1, -1], np.float32)
    assert tracked[tracked.tracker_id > 0].labels == ["b", "a"]


@pytest.mark.parametrize(
    ("given", "time_s", "error"),
    [
        (found([box(100)]), 0.9, "went back from 1.0 to 0.9"),
        (found([box(100)]), float("nan"), "time_s is nan"),
        (found([box(100)]), None, "time_s is None"),
        (found([box(np.nan)]), 2, "no number"),
        (found([[100, 100, 40, 80, 0.9, 0]]), 2, "x1, y1, x2, y2"),
        (found([box(100, score=90)]), 2, "not within 0 to 1"),
        (found([box(100, class_id=3)]), 2, "only 3 names"),
        (Detections([1, 2, 3, 4], [0.9], [0], NAMES), 2, r"must be \(N, 4\)"),
        (Detections([[1, 2, 3, 4]], [0.9], ["car"], NAMES), 2, "arrays of numbers"),
        (np.zeros((1, 4)), 2, "Pass Detections"),
    ],
)
def test_bad_input_is_refused_and_costs_no_track(given, time_s, error):
    tracker = Tracker(min_hits=1)
    tracker.update(found([box(100)]), 1)
    with pytest.raises(InputError, match=error):
        tracker.update(given, time_s)
    assert tracker.update(found([box(100)]), 1.1).tracker_id.tolist() == [1]
    tracker.reset()
    assert tracker.update(found([box(100)]), 0).tracker_id.tolist() == [2]


@pytest.mark.parametrize("option", [{"conf": 2}, {"low_conf": -1}, {"min_hits": 1.5}, {"lost_s": np.nan}])
def test_bad_options_are_refused(option):
    with pytest.raises(InputError, match=next(iter(option))):
        Tracker(**option)


def test_ten_thousand_objects_keep_their_ids():
    rng, tracker = np.random.default_rng(0), Tracker()
    centres = 50.0 * np.array(list(itertools.product(range(100), repeat=2)))
    velocities, ids = rng.normal(0, 10, centres.shape), []
    for at in range(4):
        order = rng.permutation(len(centres))
        now = (centres + velocities * at / 10)[order]
        rows = np.column_stack([now - 15, now + 15, np.full(len(now), 0.9), np.zeros(len(now))])
        ids.append(tracker.update(found(rows), at / 10).tracker_id[np.argsort(order)])
    assert (ids[-1] == ids[1]).all() and sorted(ids[1]) == list(range(1, 10_001))


@pytest.mark.parametrize("count", [5, 400])
def test_nearby_finds_what_trying_every_pair_does(count):
    rng = np.random.default_rng(count)
    centres, points = rng.uniform(-200, 1200, (2, count)), rng.integers(0, 1000, (2, count)).astype(float)
    reach = rng.uniform(0, 20_000 / count, (2, count))
    pairs = itertools.product(range(count), repeat=2)
    (x, y), (px, py), (dx, dy) = centres.tolist(), points.tolist(), reach.tolist()
    expected = {(a, b) for a, b in pairs if abs(x[a] - px[b]) <= dx[a] and abs(y[a] - py[b]) <= dy[a]}
    assert sorted(zip(*nearby(centres, reach, points), strict=True)) == sorted(expected) != []


@pytest.mark.parametrize("shape", [(3, 5), (5, 3), (300, 250), (250, 300)])
def test_best_pairs_gains_as_much_as_can_be_had(shape):
    rng = np.random.default_rng(1)
    for _ in range(5):
        table = rng.integers(1, 80, shape) / 4 * (rng.random(shape) < 2.5 / shape[1])
        rows, columns = np.nonzero(table)
        chosen = best_pairs(rows, columns, table[rows, columns])
        if max(shape) < 10:
            square = np.pad(table, [(0, 5 - side) for side in shape])
            best = max(square[range(5), order].sum() for order in itertools.permutations(range(5)))
        else:
            best = -lap.lapjv(-table, extend_cost=True)[0]
        assert len(set(rows[chosen])) == len(set(columns[chosen])) == len(chosen)
        assert table[rows[chosen], columns[chosen]].sum() == best
