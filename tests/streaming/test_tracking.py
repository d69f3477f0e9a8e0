"""Tracking as a stage: what a camera's results hold."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from edge_yolo import InputError, Pipeline
from edge_yolo.streaming.tracker.tracker import TrackOptions
from edge_yolo.streaming.tracking import Tracking
from tests.clips import save_clip
from tests.squares import picture
from tests.streaming.doubles import bgr, boxes, result


@pytest.fixture
def track():
    stage = Tracking(TrackOptions(start_conf=0.3))

    def update(found, time_s, size=(200, 200), connection=0, **of_frame):
        given = result(found, time_s, size, connection=connection)
        return stage.after(replace(given, frame=replace(given.frame, **of_frame))).detections

    return update


def test_ids_follow_objects_that_pass_each_other_in_any_order_and_keep_their_keypoints(track):
    for step in range(30):
        pair = [(10 + 4 * step, 10, 30 + 4 * step, 30), (130 - 4 * step, 18, 150 - 4 * step, 38)]
        order = [1, 0] if step % 2 else [0, 1]
        points = np.array(order, np.float32).reshape(2, 1, 1).repeat(3, axis=2)
        found = track(boxes(*(pair[at] for at in order), keypoints=points), step / 10)
        assert found.tracker_id.tolist() == [at + 1 if step else -1 for at in order]
        assert found.keypoints[:, 0, 0].tolist() == order
        assert found.xyxy.tolist() == [list(pair[at]) for at in order]


def test_an_id_survives_a_short_break_but_not_another_picture_and_each_source_has_its_own(track):
    box = boxes((10, 10, 30, 30))
    steps = [
        (0, {}),
        (0.1, {}),
        (1.1, {"connection": 1}),
        (1.2, {"size": (50, 50)}),
        (1.3, {"size": (50, 50)}),
    ]
    assert [track(box, at, **more).tracker_id[0] for at, more in steps] == [-1, 1, 1, -1, 2]
    assert [track(box, at, source="b").tracker_id[0] for at in (0, 0.1)] == [-1, 1]


def test_bad_timestamps_cost_no_id_but_a_file_read_again_starts_anew(track):
    box, steps = boxes((10, 10, 30, 30)), [(0, 5), (1, 5.1), (2, 5.1), (3, 0), (0, 5), (1, 5.1)]
    assert [track(box, at, index=index).tracker_id[0] for index, at in steps] == [-1, 1, 1, 1, -1, 2]


def test_bare_arrays_are_tracked_and_weak_boxes_keep_an_id_without_being_reported(detector):
    bright, dim = bgr((0, 1, 2)), bgr((0, 1, 2, 130))
    assert 0.1 < detector(dim, conf=0.05).confidence[0] < 0.25
    for gap, last in (dim, 1), (bgr(), 2):
        frames = [bright] * 2 + [gap] * 35 + [bright] * 2
        found = [at.detections for at in detector.stream(frames, track=True, max_det=1)]
        assert [at.tracker_id.tolist() for at in found[:-2] + found[-1:]] == [[-1], [1], *[[]] * 35, [last]]
        assert not found[10].capped


def test_ids_reach_python_json_and_the_picture(rig, detector, edge_yolo):
    clip = save_clip(rig.folder / "c.mp4", picture((0, 1, 2), (2, 4, 2, 170)), [0, 100, 200])
    expected = [[-1, -1], [1, 2], [1, 2]]
    assert [at.detections.tracker_id.tolist() for at in detector.stream(clip, track=True)] == expected
    lines = edge_yolo("detect", "m.onnx", "c.mp4", "--backend", "cpu", "--track").lines
    assert [[entry["tracker_id"] for entry in line["detections"]] for line in lines] == expected
    one, seven = (boxes((20, 30, 40, 50), ids=[number]).draw(bgr()) for number in (1, 7))
    assert (one != seven).any()
    assert (one[30:] == seven[30:]).all()


def test_a_pipeline_file_sets_the_trackers_options_for_all_cameras_or_for_one(rig):
    save_clip(rig.folder / "c.mp4", picture((0, 1, 2)), [0, 100, 200])

    def ids(track):
        (rig.folder / "p.yaml").write_text(
            f"version: 1\nmodel: m.onnx\ndetector: {{backend: cpu}}\ntrack: {track}\ncameras:\n"
            "- {name: a, source: c.mp4}\n- {name: b, source: c.mp4, track: {min_hits: 1}}\n"
        )
        with Pipeline.from_file(rig.folder / "p.yaml") as pipeline:
            results = sorted(pipeline, key=lambda at: at.camera)
        return [at.detections.tracker_id[0] for at in results]

    assert ids("{low_conf: 0.1, start_conf: 0.45, min_hits: 3, lost_s: 3}") == [-1, -1, 1, 1, 1, 1]
    assert ids("{}") == ids("true") == [-1, 1, 1, 1, 1, 1]
    with pytest.raises(InputError, match=r"line 4.*lost_s is -1"):
        ids("{lost_s: -1}")


def test_ids_reach_supervision(monkeypatch):
    monkeypatch.setitem(sys.modules, "supervision", SimpleNamespace(Detections=SimpleNamespace))
    assert boxes((0, 0, 9, 9), ids=[7]).to_supervision().tracker_id.tolist() == [7]
    assert boxes((0, 0, 9, 9)).to_supervision().tracker_id is None
