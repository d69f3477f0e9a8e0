"""Antialiased resizing and centre crops: the CPU against Pillow, and the kernels against the CPU."""

import numpy as np
import pytest

from edge_yolo.core.spec import InputSpec
from edge_yolo.ops.letterbox import letterbox
from tests.backends.gpu.cuda.kernel_bench import letterboxed
from tests.backends.gpu.cuda.test_letterbox_kernel import FORMATS, noise
from tests.classifiers import centre_crop

SIZES = [(1, 1), (2, 3), (1, 90), (90, 1), (32, 32), (37, 53), (301, 120), (215, 480)]
FILTERS = pytest.mark.parametrize("how", ["bilinear", "bicubic"])


@FILTERS
@pytest.mark.parametrize("crop_pct", [1.0, 0.875])
def test_a_centre_crop_is_that_of_the_whole_resized_picture(how, crop_pct):
    spec = InputSpec(32, 32, "crop", scale=1.0, crop_pct=crop_pct, interpolation=how)
    for size in SIZES:
        frame = noise("bgr", *size)
        found = letterbox(frame, spec, spec.size)[0][0].transpose(1, 2, 0)
        gaps = np.abs(found - centre_crop(frame.bgr(), 32, crop_pct, how))
        assert gaps.max() <= 2, size  # each pass may round a tie the other way
        assert gaps.mean() < 0.25, size


@FILTERS
@pytest.mark.parametrize("resize", ["crop", "stretch", "letterbox"])
def test_the_kernel_gives_pillows_pixels(device, how, resize):
    spec = InputSpec(24, 40, resize, scale=1.0, crop_pct=0.9, interpolation=how)
    frames = [noise(kind, *size, padding=3) for size in SIZES for kind in FORMATS]
    for found, frame in zip(letterboxed(device, frames, spec, spec.size), frames, strict=True):
        gaps = np.abs(found - letterbox(frame, spec, spec.size)[0][0])
        assert gaps.max() <= (2 if "bgr" in frame.format else 4)  # a level of U is two of blue
        assert gaps.mean() < 0.25
