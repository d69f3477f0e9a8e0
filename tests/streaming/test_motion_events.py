"""Skipping the network must not change what is counted."""

from edge_yolo import Frame
from tests.streaming.doubles import bgr


def test_an_object_that_appears_and_stands_still_enters_as_it_does_without_motion(detector):
    zone = {"name": "all", "polygon": [[0, 0], [1, 0], [1, 1], [0, 1]]}
    pictures = [bgr((0, 2, 1)) if 3 <= index < 6 else bgr() for index in range(20)]
    frames = [Frame((picture,), index=index, time_s=index / 2) for index, picture in enumerate(pictures)]

    def events(**keys):
        results = detector.stream(frames, zones=[zone], **keys)
        return [(event["type"], result.frame.index) for result in results for event in result.events]

    every, skipping = events(), events(motion=True)
    assert [kind for kind, _ in every] == [kind for kind, _ in skipping] == ["enter", "exit"]
    assert skipping[0] == every[0]
