import sys
from types import SimpleNamespace

import numpy as np
import pytest

from edge_yolo import Frame, Result
from edge_yolo.streaming.tracking import Tracking
from edge_yolo.streaming.zones import Counting, Line, Zone
from tests.clips import save_clip
from tests.squares import picture
from tests.streaming.doubles import bgr, boxes, result


@pytest.fixture
def track(rig):
    rig.needs("trackforge")
    tracker = Tracking()

    def update(found, source="a", connection=0, side=100):
        frame = Frame((np.zeros((side, side, 3), np.uint8),), source=source)
        return tracker.after(Result(frame, found, 0, connection=connection)).detections

    return update


def test_ids_follow_objects_that_pass_each_other_in_any_order_and_keep_their_keypoints(track):
    for step in range(30):
        pair = [(4 * step, 0, 4 * step + 20, 20), (120 - 4 * step, 8, 140 - 4 * step, 28)]
        order = [1, 0] if step % 2 else [0, 1]
        points = np.array(order, np.float32).reshape(2, 1, 1).repeat(3, axis=2)
        found = track(boxes(*(pair[at] for at in order), keypoints=points))
        assert found.tracker_id.tolist() == [at + 1 for at in order]
        assert found.keypoints[:, 0, 0].tolist() == order
        assert found.xyxy.tolist() == [list(pair[at]) for at in order]


def test_a_hidden_object_keeps_its_id_but_no_id_survives_a_break(track):
    box = boxes((10, 10, 30, 30))
    seen = [
        track(box),
        track(boxes()),
        track(box),
        track(box, connection=1),
        track(box, connection=1, side=50),
    ]
    assert [found.tracker_id.tolist() for found in seen] == [[1], [], [1], [2], [3]]
    assert track(box, source="b").tracker_id.tolist() == [1]


def test_ids_reach_python_json_and_the_picture(rig, detector, edge_yolo):
    rig.needs("trackforge")
    clip = save_clip(rig.folder / "c.mp4", picture((0, 1, 2), (2, 4, 2, 170)), [0, 100, 200])
    tracked = [found.detections for found in detector.stream(clip, track=True)]
    assert [found.tracker_id.tolist() for found in tracked] == [[1, 2]] * 3
    lines = edge_yolo("detect", "m.onnx", "c.mp4", "--backend", "cpu", "--track").lines
    assert [[entry["tracker_id"] for entry in line["detections"]] for line in lines] == [[1, 2]] * 3
    one, seven = (boxes((20, 30, 40, 50), ids=[number]).draw(bgr()) for number in (1, 7))
    assert (one != seven).any()
    assert (one[30:] == seven[30:]).all()


def test_ids_reach_supervision(monkeypatch):
    monkeypatch.setitem(sys.modules, "supervision", SimpleNamespace(Detections=SimpleNamespace))
    assert boxes((0, 0, 9, 9), ids=[7]).to_supervision().tracker_id.tolist() == [7]
    assert boxes((0, 0, 9, 9)).to_supervision().tracker_id is None


def walk(surveyor, points, size=100):
    """An object's feet, in hundredths of the frame; None where it is not seen. One step a second."""
    for time_s, point in enumerate(points):
        x, y = np.multiply(point or (0, 0), size / 100)
        found = boxes((x - 4, y - 9, x + 4, y), ids=[5]) if point else boxes(ids=[])
        yield surveyor.after(result(found, time_s, (size, size)))


@pytest.mark.parametrize("size", [100, 640])
def test_a_zone_counts_once_however_a_box_trembles_on_its_border(size):
    corner = Zone("ell", ((0.2, 0.2), (0.8, 0.2), (0.8, 0.4), (0.4, 0.4), (0.4, 0.8), (0.2, 0.8)))
    steps = [(60, 60), (40.3, 60), (39.7, 60), (40.3, 60), (39.7, 60), (60, 60), (60, 30), None, None, None]
    surveys = list(walk(Counting([corner], []), steps, size))
    assert [survey.zones["ell"] for survey in surveys] == [0, 0, 1, 1, 1, 0, 1, 0, 0, 0]
    events = [(at, event["type"]) for at, survey in enumerate(surveys) for event in survey.events]
    assert events == [(2, "enter"), (5, "exit"), (6, "enter"), (9, "exit")]
    assert surveys[2].events == [{"type": "enter", "zone": "ell", "tracker_id": 5, "label": "red"}]


@pytest.mark.parametrize(
    ("steps", "totals"),
    [
        ([(50, 30), (50, 70)], (1, 0)),
        ([(50, 70), (50, 50), None, (50, 30)], (0, 1)),
        ([(50, 30), (50, 50.5), (50, 49.5), (50, 50.5), (50, 30)], (0, 0)),
        ([(90, 30), (90, 70)], (0, 0)),
        ([(50, 30), (50, 70), (90, 70), (90, 30), (50, 30), (50, 70)], (2, 0)),
    ],
)
def test_a_line_counts_only_what_passes_between_its_ends(steps, totals):
    surveys = list(walk(Counting([], [Line("gate", (0.2, 0.5), (0.8, 0.5))]), steps))
    assert surveys[-1].lines == {"gate": {"in": totals[0], "out": totals[1]}}
    assert sum(len(survey.events) for survey in surveys) == sum(totals)


def test_a_zone_keeps_its_place_when_the_frames_change_size():
    surveyor = Counting([Zone("left", ((0, 0), (0.5, 0), (0.5, 1), (0, 1)))], [])
    steps = [(100, 30), (640, 30), (50, 70)]  # as pixels of the first frame, each later one would be wrong
    inside = [next(walk(surveyor, [(x, 50)], size)).zones["left"] for size, x in steps]
    assert inside == [1, 1, 0]
