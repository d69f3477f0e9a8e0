import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edge_yolo.core.frame import Frame
from edge_yolo.core.spec import InputSpec
from edge_yolo.ops.geometry import fitted_size, place
from edge_yolo.ops.letterbox import letterbox

SIDES = st.integers(1, 8000)


@given(SIDES, SIDES, st.sampled_from([(640, 640), (384, 640), (1280, 736)]), st.booleans())
def test_fitting_removes_padding_and_never_resolution(height, width, size, round_down):
    spec = InputSpec(*size, multiple=32, round_down=round_down)
    fitted = fitted_size(spec, (height, width))
    small, full = place(spec, (height, width), fitted), place(spec, (height, width), size)
    assert (small.height, small.width) == (full.height, full.width)
    assert 0 <= fitted[0] - small.height < 32 and 0 <= fitted[1] - small.width < 32
    assert fitted[0] % 32 == fitted[1] % 32 == 0
    assert full.height == size[0] or full.width == size[1]


@pytest.mark.parametrize("resize", ["letterbox", "stretch"])
@pytest.mark.parametrize("network", [(384, 640), (640, 384), (1280, 1280)])
@pytest.mark.parametrize("source", [(1571, 3775), (1500, 1000), (241, 333)])
def test_a_painted_box_comes_back_in_place(source, network, resize):
    box = np.array([source[1] // 2, source[0] // 3, source[1] * 9 // 10, source[0] * 19 // 20])
    picture = np.zeros((*source, 3), np.uint8)
    picture[box[1] : box[3], box[0] : box[2], 2] = 255
    tensor, placement = letterbox(Frame.from_array(picture), InputSpec(*network, resize=resize), network)
    rows, columns = np.nonzero(tensor[0, 0] > 0.5)  # red comes first
    seen = np.array([[columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]], np.float32)
    assert np.abs(placement.to_source(seen)[0] - box).max() <= 0.51 * max(*placement.gain_xy, 1)


def test_padding_and_channel_order():
    picture = np.full((10, 40, 3), (1, 2, 3), np.uint8)
    tensor, _ = letterbox(Frame.from_array(picture), InputSpec(40, 40), (40, 40))
    np.testing.assert_allclose(tensor[0, 0, :, 0] * 255, [114] * 15 + [3] * 10 + [114] * 15, rtol=1e-6)
    yolox = InputSpec(40, 40, centred=False, channels="bgr", scale=1)
    assert (
        letterbox(Frame.from_array(picture), yolox, (40, 40))[0][0, 0, :, 0].tolist() == [1] * 10 + [114] * 30
    )


@pytest.mark.parametrize(
    ("matrix", "full_range", "yuv"),
    [("bt601", False, (81, 90, 240)), ("bt709", False, (63, 102, 240)), ("bt601", True, (76, 85, 255))],
)
def test_the_standards_own_red_is_red(matrix, full_range, yuv):
    planes = tuple(
        np.full(shape, value, np.uint8) for shape, value in zip([(5, 3), (3, 2), (3, 2)], yuv, strict=True)
    )
    assert np.abs(Frame(planes, "i420", matrix, full_range).bgr().astype(int) - (0, 0, 255)).max() <= 1


def test_nv12_and_i420_agree_with_opencv():
    smooth = cv2.resize(np.random.default_rng(0).integers(0, 256, (3, 4, 3), np.uint8), (320, 240))
    packed = cv2.cvtColor(smooth, cv2.COLOR_BGR2YUV_I420)
    luma, (u, v) = packed[:240], packed[240:].reshape(2, 120, 160)
    planar = Frame((luma, u, v), "i420").bgr()
    assert np.abs(planar.astype(int) - smooth).mean() < 1.5
    assert np.array_equal(planar, Frame((luma, np.dstack([u, v])), "nv12").bgr())


@pytest.mark.parametrize("size", [(37, 53), (100, 133), (300, 400)])
def test_a_fourth_channel_changes_nothing(size):
    bgrx = np.random.default_rng(0).integers(0, 256, (120, 160, 4), np.uint8)
    assert np.array_equal(Frame.from_array(bgrx).bgr(size), cv2.resize(bgrx[..., :3], size[::-1]))


@given(
    SIDES,
    SIDES,
    st.sampled_from([(384, 640), (640, 384), (1280, 1280)]),
    st.sampled_from(["letterbox", "stretch"]),
    st.booleans(),
    st.booleans(),
    st.lists(st.floats(0, 1), min_size=4, max_size=4),
)
def test_any_fraction_of_the_placed_picture_is_that_fraction_of_the_frame(
    height, width, size, resize, centred, round_down, fractions
):
    at = place(InputSpec(*size, resize, centred, round_down), (height, width), size)
    box = np.multiply(fractions, [at.width, at.height] * 2) + [at.left, at.top] * 2
    back = at.to_source(box[None].astype(np.float32))[0]
    assert min(at.left, at.top) >= 0 and at.left + at.width <= size[1] and at.top + at.height <= size[0]
    np.testing.assert_allclose(back, np.multiply(fractions, [width, height] * 2), atol=0.01)
