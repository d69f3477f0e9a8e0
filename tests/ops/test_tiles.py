"""Cutting tiles, and merging what an ideal detector sees in each."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edge_yolo.core.detections import Detections, enclosing_boxes
from edge_yolo.core.frame import Frame
from edge_yolo.core.masks import Masks, Patch, pixel_bounds
from edge_yolo.core.settings import Settings
from edge_yolo.ops.tiles import merged, views_of

SIZE = 1080, 1920
VIEWS = views_of(SIZE, 640)


def detections(boxes, confidence=0.9, class_id=0):
    xyxy = np.array(boxes, np.float32).reshape(-1, 4)
    return Detections(
        xyxy, np.full(len(xyxy), confidence, "f4"), np.full(len(xyxy), class_id, "i4"), ("a", "b")
    )


def seen(objects, view, **options):
    """The part of each object that lies in the view, if it is more than a sliver."""
    parts = np.clip(np.reshape(objects, (-1, 4)), view[:2] * 2, view[2:] * 2) - view[:2] * 2
    return detections(parts[(parts[:, 2:] - parts[:, :2]).min(axis=1) > 4], **options)


def by_tiles_alone(objects):
    return [detections([]), *(seen(objects, view) for view in VIEWS[1:])]


@given(st.integers(1, 2500), st.integers(1, 2500), st.integers(200, 900))
def test_tiles_cover_the_frame_and_overlap(height, width, tile):
    views = views_of((height, width), tile)
    assert views[0] == (0, 0, width, height)
    assert (len(views) == 1) == (max(height, width) <= tile)
    for axis, length in ((0, width), (1, height)):
        starts, stops = np.unique(np.array(views[1:] or views)[:, axis::2], axis=0).T
        assert (starts[0], stops[-1]) == (0, length)
        assert (stops - starts <= tile).all()
        assert (stops[:-1] - starts[1:] >= 0.2 * tile - 2).all()


@pytest.mark.parametrize("layout", ["nv12", "i420"])
def test_a_subsampled_tile_keeps_its_own_colours(layout):
    luma, chroma = np.full((301, 405), 128, np.uint8), np.full((151, 203, 2), 128, np.uint8)
    luma[200:260, 300:360], chroma[100:130, 150:180] = 90, (60, 200)
    frame = Frame((luma, chroma) if layout == "nv12" else (luma, chroma[..., 0], chroma[..., 1]), layout)
    *_, (left, top, _, _) = views = views_of(frame.size, 201)
    tile = frame.crop(*views[-1]).bgr()
    for x, y in ((303, 203), (356, 256), (296, 196), (363, 263)):
        assert (tile[y - top, x - left] == frame.bgr()[y, x]).all()


@given(st.integers(0, 1800), st.integers(0, 1000), st.integers(20, 1500), st.integers(20, 900), st.booleans())
def test_an_object_anywhere_is_reported_once_and_whole(x, y, width, height, in_whole_frame):
    box = [x, y, min(x + width, SIZE[1]), min(y + height, SIZE[0])]
    found = by_tiles_alone([box])
    if in_whole_frame:
        found[0] = detections([box], confidence=0.6)
    np.testing.assert_allclose(merged(VIEWS, found, Settings()).xyxy, [box], atol=7)


def test_close_neighbours_on_a_seam_stay_apart():
    row = [[300 + 30 * step, 400, 400 + 30 * step, 700] for step in range(16)]
    assert sorted(merged(VIEWS, by_tiles_alone(row), Settings()).xyxy.tolist()) == row


@pytest.mark.parametrize(("agnostic", "count"), [(False, 2), (True, 1)])
def test_tiles_that_disagree_on_the_class(agnostic, count):
    found = by_tiles_alone([[500, 100, 560, 160]])
    found[2] = replace(found[2], class_id=found[2].class_id + 1)
    assert len(merged(VIEWS, found, Settings(agnostic=agnostic))) == count


@pytest.mark.parametrize(
    ("box", "confidence", "count"),
    [
        ([100, 100, 160, 160], 0.3, 1),  # no other tile could see it
        ([500, 100, 560, 160], 0.3, 0),  # the next tile could, and did not
        ([500, 100, 560, 160], 0.5, 1),
        ([600, 100, 640, 160], 0.9, 0),  # a piece, of which the next tile saw more
        ([300, 100, 640, 160], 0.3, 0),
        ([300, 100, 640, 160], 0.5, 1),
    ],
)
def test_what_only_one_tile_reports(box, confidence, count):
    found = by_tiles_alone([])
    found[1] = detections([box], confidence)
    assert len(merged(VIEWS, found, Settings())) == count


def test_max_det_keeps_the_best():
    found = [
        seen([[x, 10, x + 20, 30] for x in (10, 1850)], view, confidence=0.5 + view[0] / 1e4)
        for view in VIEWS
    ]
    result = merged(VIEWS, found, Settings(max_det=1))
    assert (result.xyxy[:, 0].tolist(), result.capped) == ([1850], True)


def test_the_shapes_of_pieces_are_joined():
    found = by_tiles_alone([[200, 100, 1000, 200]])

    def with_mask(part, view):
        patches = [
            (Patch(np.ones((1, 1), "f4"), (0, 0), (4, 4), pixel_bounds(box)),) for box in part.xyxy.tolist()
        ]
        return replace(part, masks=Masks(patches, (view[3] - view[1], view[2] - view[0])))

    def with_keypoints(part, view):
        points = np.array([[210 - view[0], 150, 0], [990 - view[0], 150, 0]], np.float32)
        points[:, 2] = (points[:, 0] > 0) & (points[:, 0] < 640)
        return replace(part, keypoints=np.tile(points.clip(0, 640), (len(part), 1, 1)))

    def with_angle(part, view):
        low, high = part.xyxy[:, :2], part.xyxy[:, 2:]
        return replace(
            part, xywhr=np.column_stack([(low + high) / 2, (high - low)[:, ::-1], low[:, 0] * 0 + np.pi / 2])
        )

    masked, posed, turned = (
        merged(VIEWS, list(map(add, found, VIEWS)), Settings())
        for add in (with_mask, with_keypoints, with_angle)
    )
    assert masked.mask.shape == (1, *SIZE)
    assert masked.mask.sum() == masked.mask[0, 100:200, 200:1000].sum() == 80_000
    assert posed.keypoints.tolist() == [[[210, 150, 1], [990, 150, 1]]]
    np.testing.assert_allclose(turned.xywhr, [[600, 150, 100, 800, np.pi / 2]], atol=1e-3)


def test_crossed_rotated_boxes_from_two_tiles_are_two_objects():
    def turned(angles, view):
        xywhr = np.array([[530 - view[0], 100, 120, 8, angle] for angle in angles], np.float32).reshape(-1, 5)
        return replace(detections(enclosing_boxes(xywhr)), xywhr=xywhr)

    for second, count in ((-0.78, 2), (0.8, 1)):
        found = [turned({1: [0.78], 2: [second]}.get(index, []), view) for index, view in enumerate(VIEWS)]
        assert len(merged(VIEWS, found, Settings())) == count
