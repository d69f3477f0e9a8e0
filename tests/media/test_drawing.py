import numpy as np
import pytest

from edge_yolo.core.detections import Detections
from edge_yolo.core.frame import Frame
from edge_yolo.media.drawing import can_draw, class_colour


def annotated(frame, found):
    return found.draw(frame)


def one(box, name="person"):
    return Detections(
        np.array([box], np.float32), np.array([0.5], np.float32), np.zeros(1, np.int32), (name,)
    )


def drawn(name):
    return annotated(np.zeros((300, 400, 3), np.uint8), one((50, 100, 250, 200), name))


def test_the_line_lies_on_the_box_in_a_copy():
    frame = np.zeros((300, 400, 3), np.uint8)
    picture = annotated(frame, one((50, 100, 250, 200)))
    painted = (picture == class_colour(0)).all(axis=2)
    assert np.flatnonzero(painted[150]).tolist() == [50, 249]
    assert np.flatnonzero(painted[:, 200]).tolist() == [100, 199]
    assert picture[85:100, 50:100].min(axis=2).max() > 200  # white letters
    assert not frame.any()


@pytest.mark.parametrize("size", [(1, 1), (3, 500), (500, 3), (2160, 3840)])
def test_a_box_in_any_corner_of_any_frame_shows(size):
    height, width = size
    for box in ((0, 0, width, height), (width, height, width, height)):
        assert annotated(np.zeros(size, np.uint8), one(box, "two\nlines " * 40)).any()


def test_yuv_is_drawn_in_its_own_colours():
    red_in_bt709 = [
        np.full((side, side), level, np.uint8) for side, level in ((64, 63), (32, 102), (32, 240))
    ]
    picture = annotated(Frame(tuple(red_in_bt709), "i420", "bt709"), one((0, 0, 8, 8)))
    assert picture[-1, -1].tolist() == pytest.approx([0, 0, 255], abs=1)


@pytest.mark.parametrize(("name", "other"), [("кот", "пёс"), ("人", "犬")])
def test_other_scripts_get_their_own_letters(name, other):
    if not can_draw(name):
        pytest.skip("no installed font has this script")
    assert not np.array_equal(drawn(name), drawn(other))


def test_a_name_that_no_font_can_write_becomes_its_id(monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert np.array_equal(drawn("ᚠᚢᚦ"), drawn("0"))
