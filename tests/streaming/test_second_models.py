"""The stage alone, on boxes that the test chooses: when it looks, what it remembers, and what it spares."""

import tracemalloc
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from edge_yolo import Detections, Detector
from edge_yolo.core.detections import ClassScore
from edge_yolo.core.settings import Settings
from edge_yolo.streaming import second_models
from edge_yolo.streaming.result import TrackMemory
from edge_yolo.streaming.second_models import SecondModel, SecondModels
from tests.classifiers import save_colour_classifier
from tests.squares import NAMES, save_model
from tests.streaming.doubles import HandFeed, boxes, result

BOX = (10, 10, 30, 50)


class Looker:
    """A backend that notes each crop's size, and costs `crop_s` of a clock of its own."""

    on_gpu, batch = False, 1

    def __init__(self, answer=lambda: boxes((0, 0, 10, 10)), classifier=False, crop_s=0.0):
        self.spec = SimpleNamespace(head=SimpleNamespace(classifier=classifier), defaults=None, labels=NAMES)
        self.sizes, self.now_s, self._answer, self._crop_s = [], 0.0, answer, crop_s

    def detect(self, frames, settings):
        self.sizes += [frame.size for frame in frames]
        self.now_s += self._crop_s * len(frames)
        return [self._answer() for _ in frames]

    def submit(self, frames, settings):
        return SimpleNamespace(collect=lambda: self.detect(frames, settings))


def stage_of(backend, every_s=1.0, conf=0.0, classes=None, feeds=()):
    model = SecondModel("second", backend, Settings(conf=conf), classes, every_s)
    return SecondModels([model], feeds[0] if feeds else HandFeed("cam"), feeds)


def tracked(found, now_s, keys=None, **more):
    keys = list(range(len(found))) if keys is None else keys
    return result(
        found, now_s, tracks=TrackMemory(now_s, keys, {key: now_s for key in keys if key >= 0}), **more
    )


def then_of(outcome):
    return [entry.get("then") for entry in outcome.to_dict()["detections"]]


@pytest.mark.parametrize(
    ("keys", "looks"), [([7], 3), ([-1], 3), (None, 30)], ids=["track", "weak box", "off"]
)
def test_an_object_is_looked_at_once_a_second_and_keeps_its_answer(keys, looks):
    stage = stage_of(backend := Looker())
    for number in range(30):
        seen = tracked(boxes(BOX), number / 10, keys) if keys else result(boxes(BOX), number / 10)
        assert then_of(stage.after(seen))[0][0]["xyxy"] == [10, 10, 20, 20]
    assert backend.sizes == [(40, 20)] * looks


def test_an_answer_moves_and_grows_with_its_object():
    points = np.array([[[5, 10, 0.5]]], np.float32)
    stage = stage_of(backend := Looker(lambda: boxes((5, 10, 20, 20), keypoints=points)))
    stage.after(tracked(boxes(BOX), 0))
    ((entry,),) = then_of(stage.after(tracked(boxes((40, 5, 80, 65)), 0.1)))
    assert (entry["xyxy"], entry["keypoints"], len(backend.sizes)) == ([50, 20, 80, 35], [[50, 20, 0.5]], 1)


def test_a_new_object_or_another_run_of_a_file_inherits_nothing():
    stage = stage_of(backend := Looker())
    for number, (key, index) in enumerate([(1, 5), (2, 6), (1, 7), (1, 0)]):
        seen = tracked(boxes(BOX), number / 10, [key])
        stage.after(replace(seen, frame=replace(seen.frame, index=index)))
    assert len(backend.sizes) == 4


def test_a_held_frame_costs_no_look():
    stage = stage_of(backend := Looker())
    answers = [then_of(stage.after(result(boxes(BOX), held=held))) for held in (False, True, True)]
    assert answers == [answers[0]] * 3
    assert len(backend.sizes) == 1


def test_the_class_is_a_vote_that_follows_a_lasting_change():
    shown = iter([0, 0, 1, 0, *[0] * 20, *[1] * 10])

    def answer():
        best = next(shown)
        scores = ClassScore(NAMES[best], best, 0.9), ClassScore(NAMES[1 - best], 1 - best, 0.1)
        return replace(Detections.empty(NAMES), classes=scores)

    stage = stage_of(Looker(answer, classifier=True), conf=0.55)
    votes = [then_of(stage.after(tracked(boxes(BOX), second)))[0] for second in range(34)]
    assert votes[2] == [{"model": "second", "label": "red", "class_id": 0, "confidence": 0.63333}]
    assert [[entry["label"] for entry in vote] for vote in votes] == [["red"]] * 28 + [[]] + [["green"]] * 5


def test_nothing_found_differs_from_not_looked_at():
    found = replace(boxes(BOX, BOX), class_id=np.array([0, 1], np.int32))
    assert then_of(stage_of(Looker(boxes), classes=(1,)).after(result(found))) == [None, []]


CROWD = boxes(*((0, 0, 10 + number, 20) for number in range(40)))


def crowded(monkeypatch, crop_s, tracking, busy=False, slow_frame=None):
    """Ten seconds of a 10 fps camera: the time that each frame's looks took, and how often each was seen."""
    backend, feeds = Looker(crop_s=crop_s), [HandFeed("cam", 0.1), HandFeed("other", 0.1)]
    monkeypatch.setattr(second_models, "time", SimpleNamespace(monotonic=lambda: backend.now_s))
    stage, spent = stage_of(backend, feeds=feeds), []
    for number in range(100):
        backend.now_s = started_s = max(backend.now_s, number / 10)
        backend._crop_s = 1.0 if number == slow_frame else crop_s
        feeds[1].waiting.clear()
        feeds[1].waiting.extend([SimpleNamespace(at_s=started_s - 0.09)] * busy)
        stage.after(tracked(CROWD, started_s, timestamp=1) if tracking else result(CROWD, timestamp=1))
        spent.append(backend.now_s - started_s)
    counts = Counter(backend.sizes)
    return spent, [counts[20, 10 + number] for number in range(40)]


@pytest.mark.parametrize("tracking", [True, False])
def test_a_crowd_takes_turns_within_its_cameras_share(monkeypatch, tracking):
    spent, looks = crowded(monkeypatch, 0.01, tracking)
    assert max(spent) <= 0.025
    assert 4 <= min(looks) <= max(looks) <= min(looks) + 1


@pytest.mark.parametrize(("crop_s", "busy"), [(0.01, True), (0.05, False)])
def test_with_no_time_to_spare_looks_are_rare_but_go_on(monkeypatch, crop_s, busy):
    spent, looks = crowded(monkeypatch, crop_s, True, busy)
    assert 0.3 <= sum(spent[1:]) <= 0.55
    assert max(looks) <= min(looks) + 1


@pytest.mark.parametrize("slow_frame", [0, 5])
def test_one_slow_run_does_not_hold_up_the_later_looks(monkeypatch, slow_frame):
    assert min(crowded(monkeypatch, 0.01, True, slow_frame=slow_frame)[1]) >= 4


def test_a_recording_gets_every_look():
    stage = stage_of(backend := Looker(crop_s=100), feeds=[HandFeed("cam", 0.1)])
    assert all(then_of(stage.after(tracked(CROWD, 0))))
    assert len(backend.sizes) == 40


@pytest.mark.parametrize("save", [save_model, save_colour_classifier])
@pytest.mark.parametrize("where", ["cpu", "tensorrt"])
def test_empty_and_one_pixel_crops_and_300_in_a_frame(request, tmp_path, save, where):
    if where == "tensorrt":
        request.getfixturevalue("gpu")
    odd = [
        (5, 5, 5, 9),
        (100, 0, 100, 100),
        (7, 7, 7.2, 7.2),
        (99, 99, 100, 100),
        (0, 3, 100, 4),
        (3, 0, 4, 100),
    ]
    many = 300 if where == "cpu" or save is save_colour_classifier else 10
    found = boxes(*odd, *((at % 50, at % 31, 52 + at % 43, 33 + at % 59) for at in range(many - len(odd))))
    with Detector(save(tmp_path / "m.onnx"), backend=where) as second:
        then = then_of(stage_of(second.runtime, conf=0.25).after(result(found)))
    assert then[:3] == [[]] * 3
    assert list(map(len, then[3:])) == [int(save is save_colour_classifier)] * (many - 3)


def test_objects_that_have_left_leave_no_memory():
    stage, used = stage_of(backend := Looker()), []
    tracemalloc.start()
    try:
        for number in range(12):
            stage.after(tracked(boxes(*[BOX] * 300), number, list(range(300 * number, 300 * number + 300))))
            backend.sizes.clear()
            used.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert used[-1] < 1.5 * used[2]
