"""fps, motion, roi and ignore: what the network is spared, and that results stay right."""

import itertools

import cv2
import numpy as np
import pytest

from edge_yolo import Detector, Frame, InputError, Pipeline
from edge_yolo.streaming.motion import Motion
from edge_yolo.streaming.region import Region
from tests.clips import save_clip
from tests.squares import picture
from tests.streaming.doubles import bgr
from tests.task_exports import save_task_export

ROOM = cv2.resize(
    np.random.default_rng(0).uniform(30, 200, (9, 16)), (640, 360), interpolation=cv2.INTER_CUBIC
)


def inferred_times(scene, seconds=20, noise=6, region=None):
    """At 5 frames a second. `scene(picture, time_s)` changes the room in place."""
    rng, motion, times = np.random.default_rng(1), Motion(region or Region()), []
    grain = noise * rng.standard_normal((400, 700), np.float32)
    for index in range(5 * seconds):
        room, (top, left) = ROOM.copy(), rng.integers(0, 40, 2)
        scene(room, index / 5)
        pixels = (room + grain[top : top + 360, left : left + 640]).clip(0, 255).astype(np.uint8)
        if motion.before(Frame((np.dstack([pixels] * 3),), index=index, time_s=index / 5)):
            times.append(index / 5)
    return times


def walker(room, time_s, speed=30, start_s=0):
    left = 20 + round(speed * max(time_s - start_s, 0))
    room[200:230, left : left + 12] = 250


def clock(room, time_s):
    digits = np.zeros((30, 200), np.uint8)
    cv2.putText(digits, f"12:00:{int(time_s):02}", (5, 22), cv2.FONT_HERSHEY_SIMPLEX, 0.6, 255, 2)
    room[:30, :200][digits > 0] = 255


@pytest.mark.parametrize("noise", [0, 3, 12])
@pytest.mark.parametrize("light", [0, 0.03])
def test_a_still_scene_is_looked_at_every_two_seconds_whatever_its_noise_and_light(noise, light):
    def dusk(room, time_s):
        room *= 1 - light * time_s

    assert inferred_times(dusk, noise=noise) == list(range(0, 20, 2))


def test_a_clock_is_learnt_and_hides_no_walker():
    times = inferred_times(lambda *now: (clock(*now), walker(*now, start_s=26)), seconds=30)
    assert len([at for at in times if 10 < at <= 26]) <= 10
    assert len([at for at in times if at > 26]) == 19


def test_slow_movement_adds_up():
    gaps = np.diff(inferred_times(lambda *now: walker(*now, speed=3)))
    assert 0.2 < gaps.mean() < 1.2


def test_movement_in_an_ignored_part_wakes_nothing():
    lower_half = Region(ignore=[((0, 0.5), (1, 0.5), (1, 1), (0, 1))])
    assert inferred_times(walker, seconds=6, region=lower_half) == [0, 2, 4]


def test_held_frames_repeat_the_boxes_and_keep_a_still_object_in_its_zone(detector):
    zone = {"name": "all", "polygon": [[0, 0], [1, 0], [1, 1], [0, 1]]}
    frames = [Frame((bgr((0, 2, 1)),), index=index, time_s=index / 5) for index in range(60)]
    results = list(detector.stream(frames, motion=True, zones=[zone]))
    assert 50 <= sum(result.to_dict().get("held", False) for result in results) <= 54
    assert [event["type"] for result in results for event in result.events] == ["enter"]
    assert {(len(result.detections), result.zones["all"]) for result in results[12:]} == {(1, 1)}


def test_different_photos_are_never_held(rig, edge_yolo):
    for name in "ab":
        cv2.imwrite(f"{name}.png", bgr())
    assert ["held" in line for line in edge_yolo("detect", "m.onnx", "a.png", "b.png", "--motion").lines] == [
        False
    ] * 2


def test_the_roi_is_what_the_network_sees_and_boxes_stay_in_the_frames_pixels(detector):
    whole = np.zeros((128, 384, 3), np.uint8)
    whole[64:, 96:192], whole[:64, :96] = bgr((0, 2, 1), (2, 5, 3)), bgr((1, 1, 1))
    roi = 0.25, 0.5, 0.5, 1
    (result,) = detector.stream(whole, roi=roi)
    assert sorted(result.detections.xyxy.round().tolist()) == [[128, 80, 144, 96], [176, 112, 192, 128]]
    (result,) = detector.stream(
        whole, roi=roi, ignore=np.array([[[0.45, 0.8], [0.6, 0.8], [0.6, 1], [0.45, 1]]])
    )
    assert result.detections.labels == ["red"]


@pytest.mark.parametrize("kind", ["pose8", "seg8", "obb8"])
def test_keypoints_masks_and_angles_leave_the_roi_too(tmp_path, kind):
    whole = np.random.default_rng(0).integers(0, 256, (192, 256, 3), np.uint8)
    with Detector(
        save_task_export(tmp_path / "m.onnx", kind), backend="cpu", conf=0.01, max_det=4
    ) as detector:
        (result,), part = detector.stream(whole, roi=[0.5, 0.5, 1, 1]), detector(whole[96:, 128:])
    found = result.detections
    if kind == "seg8":
        assert found.mask.sum() == part.mask.sum() > 0
        assert np.array_equal(found.mask[:, 96:, 128:], part.mask)
    else:
        name = "keypoints" if kind == "pose8" else "xywhr"
        np.testing.assert_allclose(
            getattr(found, name)[..., :2], getattr(part, name)[..., :2] + (128, 96), atol=1e-3
        )


def test_fps_means_the_same_in_a_flag_a_key_and_a_keyword_and_can_change(rig, detector, edge_yolo):
    save_clip(rig.folder / "c.mp4", picture(), range(0, 4000, 100))
    wanted = list(range(0, 40, 5))
    assert [line["frame"] for line in edge_yolo("detect", "m.onnx", "c.mp4", "--fps", "2").lines] == wanted
    timed = [Frame((bgr(),), index=index, time_s=index / 10) for index in range(40)]
    for source in ("c.mp4", timed):
        assert [result.frame.index for result in detector.stream(source, fps=2)] == wanted
    with Pipeline("m.onnx", [{"name": "a", "source": "c.mp4", "fps": 2}]) as pipeline:
        assert [result.frame.index for result in itertools.islice(pipeline, 2)] == wanted[:2]
        pipeline.update("a", fps=None)
        assert [result.frame.index for result in pipeline][-3:] == [37, 38, 39]
    with pytest.raises(InputError, match="time_s"):
        list(detector.stream([bgr()], fps=2))


@pytest.mark.parametrize(
    ("flag", "named"),
    [("--fps=0", "fps"), ("--fps=nan", "fps"), ("--roi=0,0,640,480", "roi"), ("--roi=0.5,0,0.2,1", "roi")],
)
def test_a_bad_value_is_named(edge_yolo, flag, named):
    outcome = edge_yolo("detect", "demo", "demo://", flag)
    assert (outcome.status, named in outcome.err) == (2, True)
