"""Zones and lines, behind the real tracker."""

from dataclasses import replace
from functools import reduce

import numpy as np
import pytest

from edge_yolo import Detections, Detector, InputError, Pipeline
from edge_yolo.media.scene import scene_frames
from edge_yolo.streaming.camera_options import CameraOptions
from edge_yolo.streaming.tracker.tracker import TrackOptions
from edge_yolo.streaming.tracking import Tracking
from edge_yolo.streaming.zones import Line, Zone
from tests.real_data import real
from tests.squares import NAMES
from tests.streaming.doubles import result

GATE = Line("gate", (0.2, 0.5), (0.8, 0.5))


def strip(name, left, right, top=0, **more):
    return Zone(name, ((left, top), (right, top), (right, 1), (left, 1)), **more)


class Camera:
    def __init__(self, spec, **options):
        self.spec, self.stages, self.frames = spec, CameraOptions(**options).stages(spec), 0

    def change(self, **options):
        earlier, self.stages = self.stages, CameraOptions(**options).stages(self.spec)
        for stage, replaced in zip(self.stages, earlier, strict=True):
            stage.inherit(replaced)

    def show(self, time_s, *feet, size=200, **more):
        """Each is x and y in hundredths of the frame, and perhaps a class and a score."""
        rows = np.array([(*foot, *(0, 0.9)[len(foot) - 2 :]) for foot in feet], np.float32).reshape(-1, 4)
        xyxy = (rows[:, [0, 1, 0, 1]] + (-6, -28, 6, 0)) * size / 100
        found = Detections(xyxy, rows[:, 3], rows[:, 2].astype(np.int32), NAMES)
        given = result(found, time_s, (size, size), timestamp=1000 + time_s, **more)
        given, self.frames = replace(given, frame=replace(given.frame, index=self.frames)), self.frames + 1
        return reduce(lambda so_far, stage: stage.after(so_far), self.stages, given)

    def walk(self, steps, step_s=1, **more):
        """One object, and None where it is not seen."""
        return [self.show(self.frames * step_s, *[foot] * bool(foot), **more) for foot in steps]


@pytest.fixture
def camera(detector):
    return lambda **options: Camera(detector.spec, **options)


def events(results, *keys):
    return [(at, *(event.get(key) for key in keys)) for at, one in enumerate(results) for event in one.events]


@pytest.mark.parametrize("size", [100, 640])
def test_a_zone_counts_once_however_a_box_trembles_on_its_border(camera, size):
    corner = Zone("ell", ((0.2, 0.2), (0.8, 0.2), (0.8, 0.4), (0.4, 0.4), (0.4, 0.8), (0.2, 0.8)))
    steps = [(45, 50), (40.3, 50), (39.7, 50), (40.3, 50), (39.7, 50), (45, 50), (50, 45), (55, 38)]
    results = camera(zones=[corner]).walk(steps, size=size)
    assert [at.zones["ell"] for at in results] == [0, 0, 1, 1, 1, 0, 0, 1]
    assert events(results, "type", "dwell_s") == [(2, "enter", None), (5, "exit", 3), (7, "enter", None)]
    (event,) = results[2].events
    assert event.pop("xyxy") == pytest.approx(np.array([33.7, 22, 45.7, 50]) * size / 100, abs=0.01)
    assert event == {
        "id": event["id"],
        "type": "enter",
        "zone": "ell",
        "tracker_id": 1,
        "label": "red",
        "confidence": 0.9,
    }


def test_no_event_id_is_used_twice_even_by_an_identical_run(camera):
    runs = [camera(lines=[GATE]).walk([(50, 45), (50, 55), (50, 55), (50, 45)]) for _ in range(2)]
    assert len({event_id for run in runs for _, event_id in events(run, "id")}) == 4


def test_occupancy_holds_through_missed_frames_and_the_exit_has_the_time_of_the_last_sighting(camera):
    here, faint = (50, 60), (50, 60, 0, 0.15)
    results = camera(zones=[strip("all", 0, 1)]).walk([here, here, None, here, faint, *[None] * 4])
    assert [at.zones["all"] for at in results] == [0, 1, 1, 1, 1, 1, 1, 1, 0]
    assert events(results, "type", "dwell_s") == [(1, "enter", None), (8, "exit", 4)]
    (dated,) = results[8].dated_events()
    assert (dated["frame"], dated["time_s"], dated["timestamp"]) == (4, 4, 1004)


def test_a_short_break_makes_no_events_and_an_exit_after_an_outage_is_dated_before_it(camera):
    yard, times = (
        camera(zones=[strip("all", 0, 1)]),
        [(0, 0), (0.1, 0), (1.2, 1), (1.3, 1), (90, 2), (90.1, 2)],
    )
    results = [yard.show(at, (50, 60), connection=connection) for at, connection in times]
    assert events(results, "type", "time_s") == [(1, "enter", None), (4, "exit", 1.3), (5, "enter", None)]


@pytest.mark.parametrize("lost_s", [1, 3])
def test_still_objects_stay_in_their_zones_while_the_network_rests(camera, lost_s):
    yard = camera(zones=[strip("all", 0, 1, loiter_s=5)], track=TrackOptions(lost_s=lost_s))
    results = [
        yard.show(at / 10, (min(20 + 3 * at, 50), 60), held=at > 10 and at % 20 != 10) for at in range(100)
    ]
    assert events(results, "type", "tracker_id") == [(1, "enter", 1), (50, "loiter", 1)]
    assert {(at.zones["all"], *at.detections.tracker_id) for at in results[1:]} == {(1, 1)}


def test_a_repeated_frame_confirms_nothing_and_keeps_nothing_that_has_gone(camera):
    yard = camera(zones=[strip("all", 0, 1)])
    assert not events([yard.show(at / 10, (50, 60), held=at > 0) for at in range(20)])
    results = [yard.show(2, (50, 60)), *(yard.show(2 + at / 8, held=at > 1) for at in range(1, 30))]
    assert events(results, "type") == [(0, "enter"), (25, "exit")]


@pytest.mark.parametrize(("right", "exit_at"), [(0.59, 7), (1, 17)])
def test_what_leaves_the_roi_is_not_waited_for(camera, right, exit_at):
    yard = camera(zones=[strip("all", 0, 1)])
    yard.stages[0] = Tracking(TrackOptions(), (0, 0, right, 1))
    results = yard.walk([(x, 60) for x in range(24, 55, 6)] + [None] * 14, 0.26)
    assert events(results, "type") == [(1, "enter"), (exit_at, "exit")]


def test_a_zone_counts_its_classes_after_min_s_and_tells_of_loitering_once(camera):
    shop = camera(zones=[strip("till", 0.4, 1, classes=("red",), min_s=2, loiter_s=4)])
    path = [35, 43, 43, 35, 43, *[45] * 6, 35]
    results = [shop.show(at, (x, 40), (80, 90, 2)) for at, x in enumerate(path)]
    assert events(results, "type", "dwell_s") == [(6, "enter", None), (8, "loiter", 4), (11, "exit", 7)]
    assert [at.zones["till"] for at in results] == [0] * 6 + [1] * 5 + [0]


def test_nothing_is_counted_in_both_of_two_neighbouring_zones(camera):
    both = camera(zones=[strip("left", 0, 0.5), strip("right", 0.5, 1)])
    results = both.walk([(x / 2, 60) for x in [*range(90, 110), *range(110, 90, -1)]], 0.1)
    assert {sum(at.zones.values()) for at in results[1:]} == {1}
    assert len(events(results)) == 5


def test_a_box_cut_by_the_frames_edge_is_in_every_zone_drawn_to_that_edge(camera):
    results = camera(zones=[strip("all", 0, 1), strip("low", 0.3, 0.7, 0.8)]).walk([(50, 100)] * 3)
    assert results[-1].zones == {"all": 1, "low": 1}


@pytest.mark.parametrize(
    ("steps", "totals"),
    [
        ([(50, 40), (50, 60)], (1, 0)),
        ([(50, 70), (50, 60), (50, 50), None, None, (50, 30)], (0, 1)),
        ([(50, 45), (50, 50.5), (50, 49.5), (50, 50.5), (50, 45)], (0, 0)),
        ([(90, 40), (90, 60)], (0, 0)),
        ([(75, 45), (75, 55), (85, 55), (85, 45), (75, 45), (75, 55)], (2, 0)),
        ([(50, 45, 0, 0.3), (50, 55, 0, 0.3), (50, 65, 0, 0.3), (50, 75)], (1, 0)),
        ([(50, 45, 0, 0.3), (50, 55, 0, 0.3), (50, 65, 0, 0.3)], (0, 0)),
    ],
    ids=["at once", "hidden", "trembling", "past its end", "around it", "before its id", "never sure"],
)
def test_a_line_counts_only_what_passes_between_its_ends(camera, steps, totals):
    results = camera(lines=[GATE]).walk(steps, 0.8)
    assert (results[-1].lines["gate"]["in"], results[-1].lines["gate"]["out"]) == totals
    assert len(events(results)) == sum(totals)


def test_totals_are_by_the_voted_class_and_a_line_counts_only_its_own(camera):
    road = camera(lines=[GATE, Line("few", (0, 0.5), (1, 0.5), classes=("green", 2))])
    for at, y in enumerate([36, 41, 46, 52, 57]):
        last = road.show(at / 2, (25, y, 1 if y == 52 else 0), (50, 100 - y, 1), (75, y, 2))
    by_class = {"green": {"in": 0, "out": 1}, "blue": {"in": 1, "out": 0}}
    assert last.lines == {
        "gate": {"in": 2, "out": 1, "by_class": by_class | {"red": {"in": 1, "out": 0}}},
        "few": {"in": 1, "out": 1, "by_class": by_class},
    }


def test_a_change_of_zones_and_lines_keeps_visitors_and_totals_and_invents_no_crossing(camera):
    yard = camera(zones=[strip("all", 0, 1), strip("old", 0, 1)], lines=[GATE])
    yard.walk([(50, 45), (50, 55)])
    yard.change(zones=[strip("all", 0, 1), strip("new", 0, 1)], lines=[Line("gate", (0, 0.57), (1, 0.57))])
    results = yard.walk([(50, 60)])
    assert events(results, "type", "zone") == [(0, "enter", "new")]
    assert (results[0].zones, results[0].lines["gate"]["in"]) == ({"all": 1, "new": 1}, 1)


def test_a_zone_keeps_its_place_when_the_frames_change_size(camera):
    yard = camera(zones=[strip("left", 0, 0.5)])
    steps = [(100, 30), (640, 30), (50, 70)]  # as pixels of the first frame, each later one would be wrong
    assert [yard.walk([(x, 50)] * 2, size=size)[-1].zones["left"] for size, x in steps] == [1, 1, 0]


def test_the_picture_shows_the_totals_that_the_result_has(camera):
    (shown,) = camera(lines=[GATE]).walk([None])
    assert (shown.draw() != replace(shown, lines={"gate": {"in": 7, "out": 0}}).draw()).any()


def test_a_class_that_the_model_lacks_is_refused_with_the_zones_name(rig):
    zones = [{"name": "till", "polygon": [[0, 0], [1, 0], [1, 1]], "classes": ["bleu"]}]
    with pytest.raises(InputError, match=r"zone 'till'.*no class 'bleu'"):
        cameras = [{"name": "a", "source": "demo://live", "zones": zones}]
        rig.keep(Pipeline(model="m.onnx", cameras=cameras, detector={"backend": "cpu"}))


@pytest.mark.parametrize("every", [1, 6])
def test_the_demo_belt_is_counted_right_at_30_and_5_fps(every):
    shown, true = [], 0
    for frame, truth in scene_frames(count=241, size=(270, 480)):
        shown += [frame] * (frame.index % every == 0)
        beyond = truth.xyxy[:, ::2].mean(axis=1) - 0.51 * 480
        # The belt moves 2 pixels a frame here, so each part is just past the line in one frame.
        true += np.count_nonzero((beyond >= 0) & (beyond < 2)) * (frame.index > 5)  # one starts on the line
    line = {"name": "counter", "from": [0.5, 1], "to": [0.5, 0]}
    with Detector("demo", backend="cpu") as detector:
        *_, last = detector.stream(shown, anchor="centre", lines=[line])
    assert (last.lines["counter"]["in"], last.lines["counter"]["out"]) == (true, 0)
    assert true > 5


def test_two_real_cars_go_each_way_at_a_fifth_of_the_frames():
    line = {"name": "road", "from": [0, 0.5], "to": [1, 0.5]}
    with Detector(real("models/yolo11n.onnx"), backend="cpu") as detector:
        results = list(detector.stream(real("video/car-detection.mp4"), fps=2.5, lines=[line]))
    assert (results[-1].lines["road"]["in"], results[-1].lines["road"]["out"]) == (2, 2)
    assert len({number for _, number in events(results, "tracker_id")}) == 4
