"""A frame gives the same pixels wherever it lies."""

import cv2
import numpy as np
import pytest

from edge_yolo import Detections, Detector, Frame, InputError
from tests.backends.backends import assert_same, picture, small_model_path
from tests.backends.gpu.cuda.kernel_bench import DeviceArray

FORMATS = ("bgr", "bgrx", "nv12", "i420")


def in_format(bgr, pixel_format):
    """By OpenCV, whose YUV is BT.601 in the limited range."""
    if pixel_format in ("bgr", "bgrx"):
        return Frame.from_array(bgr if pixel_format == "bgr" else cv2.cvtColor(bgr, cv2.COLOR_BGR2BGRA))
    height, width = bgr.shape[:2]
    packed = cv2.cvtColor(bgr, cv2.COLOR_BGR2YUV_I420)
    u, v = packed[height:].reshape(2, height // 2, width // 2)
    return Frame(
        (packed[:height], *((u, v) if pixel_format == "i420" else [np.dstack([u, v])])), pixel_format
    )


@pytest.fixture(params=["host", "gpu"])
def placed(request):
    """A function that puts a frame on that side, in another library's memory."""
    if request.param == "host":
        return lambda frame: frame
    device = request.getfixturevalue("device")
    return lambda frame: Frame(tuple(DeviceArray(device, plane) for plane in frame.planes), frame.format)


@pytest.mark.parametrize("pixel_format", FORMATS)
def test_bgr_whole_resized_and_cropped(placed, pixel_format):
    bgr = picture(720, 960).planes[0][:360, :480].copy()  # smooth, so that subsampling colour loses little
    frame = placed(in_format(bgr, pixel_format))
    small = cv2.resize(bgr, (48, 36), interpolation=cv2.INTER_AREA)
    for found, expected, levels in (
        (frame.bgr(), bgr, 0),
        (frame.crop(20, 10, 121, 61).bgr(), bgr[10:61, 20:121], 0),
        (frame.crop(21, 11, 480, 360).bgr(), bgr[11:, 21:], 0),
        (frame.crop(479, 359, 480, 360).bgr(), bgr[359:, 479:], 0),
        (frame.bgr((36, 48), exact=False), small, 3),
    ):
        assert (found.shape, found.dtype, found.flags.c_contiguous) == (expected.shape, np.uint8, True)
        assert np.abs(found - expected.astype(int)).mean() <= levels + 2 * (len(frame.planes) > 1)


def test_drawing_on_bgr_leaves_the_frame_alone(placed):
    frame = placed(picture())
    frame.bgr()[:] = 0
    np.testing.assert_array_equal(frame.bgr(), picture().planes[0])


@pytest.mark.parametrize("bounds", [(0, 0, 161, 10), (5, 5, 5, 9), (-1, 0, 4, 4), (0, 100, 4, 121)])
def test_a_crop_outside_the_frame_is_refused(bounds):
    with pytest.raises(InputError, match="160x120"):
        picture().crop(*bounds)


def test_a_crop_shares_memory_and_a_copy_does_not():
    frame = Frame(picture().planes, source="gate", index=7)
    crop, copy = frame.crop(2, 4, 10, 12), frame.copy()
    frame.planes[0][:] = 0
    assert not crop.bgr().any()
    np.testing.assert_array_equal(copy.bgr(), picture().planes[0])
    assert (copy.source, copy.index) == (crop.source, crop.index) == ("gate", 7)


@pytest.mark.parametrize(
    "view",
    [
        lambda base: base[100:9:-1, 5:, ::-1],
        lambda base: base[::3, ::-2],
        lambda base: base.reshape(3, 120, 160).transpose(1, 2, 0),
        lambda base: base.transpose(1, 0, 2),
        lambda base: np.broadcast_to(base[:1], base.shape),
    ],
    ids=["flipped", "sparse", "channels first", "transposed", "one row"],
)
def test_a_device_copy_of_any_strides_outlives_its_source(device, view):
    base = picture().planes[0]
    surface = DeviceArray(device, base, view)
    copy = Frame.from_array(surface).copy()
    surface.overwrite(np.zeros_like(base))
    surface.close()
    assert copy.on_device
    np.testing.assert_array_equal(copy.on_host().planes[0], view(base))


def test_device_memory_is_reused_but_never_while_a_crop_of_it_lives(simulated_gpu):
    crop = picture().to_gpu().crop(0, 0, 8, 8)
    picture().to_gpu()
    before = simulated_gpu.controls.allocations
    for seed in range(1, 9):
        picture(seed=seed).to_gpu()
    assert simulated_gpu.controls.allocations == before
    np.testing.assert_array_equal(crop.bgr(), picture().planes[0][:8, :8])


def test_a_device_frame_is_drawn_on_and_runs_on_the_cpu_backend(device):
    host = in_format(picture().planes[0], "nv12")
    with Detector(small_model_path(), backend="cpu") as detector:
        found: Detections = detector(host.to_gpu())
        assert_same(found, detector(host))
    np.testing.assert_array_equal(found.draw(host.to_gpu()), found.draw(host))
    assert (found.draw(host) != host.bgr(exact=False)).any()


@pytest.mark.parametrize("pixel_format", FORMATS)
@pytest.mark.parametrize("size", [(1080, 1920), (480, 270), (30, 40)])
def test_a_thumbnail_is_the_mean_brightness(placed, pixel_format, size):
    frame = in_format(picture(*size).planes[0], pixel_format)
    first = frame.planes[0]
    luma = first if first.ndim == 2 else cv2.cvtColor(first, cv2.COLOR_BGR2GRAY)
    found = placed(frame).thumbnail(96)
    assert found.shape == {(1080, 1920): (54, 96), (480, 270): (171, 96), (30, 40): (30, 40)}[size]
    expected = cv2.resize(luma, found.shape[::-1], interpolation=cv2.INTER_AREA)
    assert np.abs(found - expected.astype(int)).mean() < 1


def test_a_thumbnail_tames_noise_and_fetches_a_fraction_of_the_frame(simulated_gpu):
    noise = np.random.default_rng(0).normal(128, 16, (1080, 1920)).astype(np.uint8)
    frame = Frame((noise, np.zeros((540, 960, 2), np.uint8)), "nv12").to_gpu()
    before = simulated_gpu.controls.bytes_downloaded
    assert frame.thumbnail(96).std() < 4.2
    assert simulated_gpu.controls.bytes_downloaded - before == noise.nbytes // 5


def test_names_are_taken_as_standards_write_them():
    planes = in_format(picture().planes[0], "nv12").planes
    expected = Frame(planes, "nv12", "bt709").bgr()
    assert (expected != Frame(planes, "nv12").bgr()).any()
    for matrix in ("BT709", "BT.709"):
        np.testing.assert_array_equal(Frame(planes, "NV12", matrix).bgr(), expected)
    with pytest.raises(InputError, match="matrix is 'srgb'; it must be one of bt601, bt709, bt2020"):
        Frame(planes, "nv12", "srgb")
