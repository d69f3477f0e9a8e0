import itertools
from collections import Counter
from contextlib import closing

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from edge_yolo import Detections, Detector, Frame
from edge_yolo.core.settings import Settings
from edge_yolo.media.scene import scene_frames
from edge_yolo.ops.nms import suppress
from edge_yolo.streaming.feeds import RecordedFeed
from edge_yolo.streaming.scheduler import Lane, Scheduler, narrowed, shared_settings
from tests.squares import NAMES
from tests.streaming.doubles import HandFeed, SerialBackend, bgr


def serve(backend, feeds, settings=None):
    lanes = map(Lane, feeds, settings or itertools.repeat(Settings()))
    return closing(Scheduler(backend, list(lanes)).results())


def test_a_camera_gives_its_newest_frame_and_counts_the_rest():
    camera = HandFeed("a")
    with serve(SerialBackend(), [camera]) as results:
        assert next(results)[1].frame.index == 0
        for _ in range(5):
            camera.show()
        assert next(results)[1].frame.index == 5
    assert camera.dropped == 4


def test_a_file_drops_nothing_beside_a_camera_that_is_always_ready():
    camera, film = HandFeed("a"), RecordedFeed(Frame((bgr(),), index=index) for index in range(30))
    seen = []
    with serve(SerialBackend(batch=2), [camera, film]) as results:
        while len(seen) < 30:
            feed, result = next(results)
            seen += [result.frame.index] if feed is film else []
            camera.show()
    assert seen == list(range(30))


def test_a_batch_takes_what_is_ready_and_does_not_wait_for_more():
    cameras, backend = [HandFeed(name) for name in "abc"], SerialBackend(batch=8)
    with serve(backend, cameras) as results:
        list(itertools.islice(results, 3))
        cameras[1].show()
        next(results)
    assert [[frame.source for frame in batch] for batch in backend.batches] == [["a", "b", "c"], ["b"]]


def test_no_camera_starves_whatever_its_thresholds():
    cameras, served = [HandFeed(name) for name in "abcde"], Counter()
    with serve(SerialBackend(batch=2), cameras, [*[Settings()] * 4, Settings(iou=0.3)]) as results:
        for feed, _ in itertools.islice(results, 100):
            served[feed.name] += 1
            for camera in cameras:
                camera.show()
    assert served == dict.fromkeys("abcde", 20)


def test_live_frames_overlap_only_while_the_wait_is_a_small_part_of_a_frame_period():
    def most_in_flight(period_s, on_gpu=True):
        cameras, backend, most = [HandFeed(name, period_s) for name in "abcd"], SerialBackend(), 0
        backend.on_gpu = on_gpu
        with serve(backend, cameras) as results:
            for done, _ in enumerate(itertools.islice(results, 20)):
                most = max(most, len(backend.batches) - done)
                for camera in cameras:
                    camera.show()
        return most

    assert (most_in_flight(1e-9), most_in_flight(3600)) == (1, 3)
    assert most_in_flight(1e-9, on_gpu=False) == 2  # one for each core


def test_cameras_with_their_own_thresholds_share_a_batch_on_the_gpu(simulated_gpu):
    scene = next(scene_frames(size=(180, 320)))[0].planes[0]
    choices = [{}, {"conf": 0.9}, {"classes": [1]}, {"max_det": 1}]
    cameras = [HandFeed(name) for name in "abcd"]
    with Detector("demo", backend="tensorrt", precision="fp32", batch=4, fit="320x180") as gpu:
        alone = [gpu(scene, **choice) for choice in choices]
        counting = SerialBackend(4, find=gpu._backend.detect)
        for camera in cameras:
            camera.on_start = lambda feed: feed.show(scene)
        with serve(counting, cameras, [gpu.settings_with(**choice) for choice in choices]) as results:
            together = [result.detections for _, result in itertools.islice(results, 4)]
    assert [len(batch) for batch in counting.batches] == [4]
    assert all(0 < len(found) < len(alone[0]) for found in alone[1:])
    for found, expected in zip(together, alone, strict=True):
        assert found.labels == expected.labels
        np.testing.assert_allclose(found.xyxy, expected.xyxy, atol=0.01)


def select(seed, settings):
    rng = np.random.default_rng(seed)
    corners, scores = rng.uniform(0, 30, (40, 2)), np.sort(rng.random(40, np.float32))[::-1]
    xyxy, classes = np.hstack([corners, corners + 20]).astype(np.float32), rng.integers(0, 3, 40, np.int32)
    rows = np.flatnonzero((scores > settings.conf) & np.isin(classes, settings.classes or (0, 1, 2)))
    groups = classes[rows] * (not settings.agnostic)
    rows = rows[suppress(xyxy[rows], groups, settings.iou, settings.max_det)][: settings.max_det]
    return Detections(xyxy[rows], scores[rows], classes[rows], NAMES, capped=len(rows) >= settings.max_det)


ANY_SETTINGS = st.builds(
    Settings,
    conf=st.sampled_from([0.125, 0.5, 0.75]),
    iou=st.sampled_from([0.3, 0.7]),
    max_det=st.sampled_from([2, 6, 300]),
    classes=st.sampled_from([None, (0,), (1, 2)]),
    agnostic=st.booleans(),
)


@given(st.integers(0, 1000), st.lists(ANY_SETTINGS, min_size=4, max_size=8))
def test_narrowing_equals_running_alone(seed, own):
    for settings, shared in zip(own, shared_settings(own), strict=True):
        found, alone = narrowed(select(seed, shared), shared, settings), select(seed, settings)
        assert found is not None or select(seed, shared).capped
        if found is not None:
            assert (found.xyxy.tolist(), found.capped) == (alone.xyxy.tolist(), alone.capped)


def test_a_camera_whose_class_was_crowded_out_is_run_again():
    own = [Settings(max_det=2), Settings(max_det=2, classes=(0,)), Settings(max_det=2, classes=(1,))]
    backend = SerialBackend(4, find=lambda frames, settings: [select(1, settings) for _ in frames])
    with serve(backend, [HandFeed(name) for name in "abc"], own) as results:
        found = [result.detections.xyxy.tolist() for _, result in itertools.islice(results, 3)]
    assert found == [select(1, settings).xyxy.tolist() for settings in own]
