import cv2
import numpy as np
import pytest

from edge_yolo import Frame, SetupError
from edge_yolo.media.gpu.check import confirms
from tests.backends.backends import picture


def in_each_form(bgr):
    """Luma, U and V, and what a converter makes of them: OpenCV's, which repeats each colour sample."""
    packed = cv2.cvtColor(bgr, cv2.COLOR_BGR2YUV_I420)
    height, width = bgr.shape[:2]
    u, v = packed[height:].reshape(2, height // 2, width // 2)
    return packed[:height], u, v, Frame((cv2.cvtColor(packed, cv2.COLOR_YUV2BGR_I420),))


LUMA, U, V, CONVERTED = in_each_form(picture(240, 320).planes[0])
CHROMA = np.dstack([U, V])


def test_another_converters_rounding_passes():
    assert confirms(CONVERTED, Frame((LUMA, CHROMA), "nv12"))


@pytest.mark.parametrize(
    "frame",
    [
        Frame((LUMA, CHROMA), "nv12", full_range=True),
        Frame((LUMA, CHROMA), "nv12", "bt709"),
        Frame((LUMA, np.dstack([V, U])), "nv12"),
        Frame((LUMA, np.roll(CHROMA, 4, 0)), "nv12"),
        Frame((np.vstack([LUMA[:-8], 0 * LUMA[:8]]), CHROMA), "nv12"),
        Frame((LUMA[:-2], CHROMA[:-1]), "nv12"),
    ],
    ids=["range", "matrix", "swapped", "colour offset", "last rows", "size"],
)
def test_a_misread_surface_is_caught(frame):
    with pytest.raises(SetupError, match="through system memory"):
        confirms(CONVERTED, frame)


def test_a_blank_picture_agrees_but_proves_nothing():
    luma, u, v, converted = in_each_form(np.full((48, 64, 3), 20, np.uint8))
    assert not confirms(converted, Frame((luma, np.dstack([u, v])), "nv12"))


def test_two_decoders_must_agree_on_every_sample():
    software, chroma = Frame((LUMA, U, V), "i420"), CHROMA.copy()
    assert confirms(software, Frame((LUMA, chroma), "nv12"))
    chroma[-1, -1, 1] ^= 1
    with pytest.raises(SetupError, match="differs"):
        confirms(software, Frame((LUMA, chroma), "nv12"))
