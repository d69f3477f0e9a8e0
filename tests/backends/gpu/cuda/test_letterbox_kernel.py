"""The letterbox kernel against OpenCV."""

import numpy as np
import pytest

from edge_yolo.core.errors import InputError
from edge_yolo.core.frame import Frame
from edge_yolo.core.spec import InputSpec
from edge_yolo.ops.geometry import fitted_size
from edge_yolo.ops.letterbox import letterbox
from tests.arm import ON_ARM, on_arm
from tests.backends.gpu.cuda.kernel_bench import DeviceArray, letterboxed

FORMATS = ("bgr", "bgrx", "nv12", "i420")
SPEC = InputSpec(96, 160, multiple=32)
# Arm's OpenCV resizes with NEON code of its own: luma with weights of 7 bits, not 11, which is up to 4 levels
# on noise, and two or three channels to within a level. Blue is 1.17 Y plus up to 2.15 U.
ARM_LEVELS = {"bgr": 1, "bgrx": 1, "nv12": 7, "i420": 7}


def noise(pixel_format, height, width, seed=0, padding=0, **colour):
    chroma = (height + 1) // 2, (width + 1) // 2
    shapes = {
        "bgr": [(height, width, 3)],
        "bgrx": [(height, width, 4)],
        "nv12": [(height, width), (*chroma, 2)],
        "i420": [(height, width), chroma, chroma],
    }[pixel_format]
    random = np.random.default_rng(seed)
    planes = (random.integers(0, 256, (h, w + padding, *rest), np.uint8)[:, :w] for h, w, *rest in shapes)
    return Frame(tuple(planes), pixel_format, **colour)


def assert_as_opencv(found, frames, spec, size, arm=ON_ARM, results=None):
    results = results or [letterbox(frame, spec, size) for frame in frames]
    for ours, frame, (tensor, _) in zip(found, frames, results, strict=True):
        gaps = np.abs(ours.astype(np.float64) - tensor[0].astype(found.dtype)) / spec.scale
        assert gaps.max() <= (ARM_LEVELS[frame.format] + 0.2 if arm else 0)  # 0.2 for FP16's own rounding
        assert gaps.mean() < 1


@pytest.mark.parametrize("pixel_format", FORMATS)
def test_every_kind_of_scale_matches_bit_for_bit(any_order, pixel_format):
    whole_ratios = [(96 * ratio, 160 * ratio) for ratio in (1, 2, 3, 4, 6)]
    sizes = [*whole_ratios, (1, 1), (2, 3), (1, 700), (700, 1), (37, 53), (97, 161), (1000, 667), (393, 944)]
    frames = [noise(pixel_format, *size, seed) for seed, size in enumerate(sizes)]
    assert_as_opencv(letterboxed(any_order, frames, SPEC, SPEC.size), frames, SPEC, SPEC.size)


def test_random_sizes_formats_and_strides_in_one_batch(device):
    random = np.random.default_rng(1)
    frames = [
        noise(FORMATS[seed % 4], *random.integers(1, 900, 2).tolist(), seed, padding=seed % 3 * 7)
        for seed in range(48)
    ]
    assert_as_opencv(letterboxed(device, frames, SPEC, SPEC.size), frames, SPEC, SPEC.size)


def test_arms_opencv_is_as_close_as_these_tests_ask_on_a_jetson(device):
    sizes = [(48, 80), (37, 53), (115, 192), (144, 240), (192, 320), (393, 944), (1000, 667)]
    frames = [noise(pixel_format, *size) for pixel_format in FORMATS for size in sizes]
    theirs = on_arm(letterbox, [(frame, SPEC, SPEC.size) for frame in frames])
    found = letterboxed(device, frames, SPEC, SPEC.size)
    assert_as_opencv(found, frames, SPEC, SPEC.size, arm=True, results=theirs)


@pytest.mark.parametrize("size", [(1080, 1920), (1571, 3775), (4320, 7680)])
def test_full_size_frames_in_a_fitted_input(device, size):
    spec, frames = InputSpec(640, 640, multiple=32), [noise("bgr", *size), noise("nv12", *size)]
    fitted = fitted_size(spec, size)
    assert_as_opencv(letterboxed(device, frames, spec, fitted), frames, spec, fitted)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(
    "spec",
    [
        InputSpec(70, 67, centred=False, round_down=True, channels="bgr", scale=1.0),
        InputSpec(45, 130, resize="stretch"),
        InputSpec(64, 64, pad=127.5),
    ],
    ids=["yolox", "stretch", "darknet"],
)
def test_each_input_convention_and_colour_matrix(device, spec, dtype):
    frames = [
        noise("i420", 90, 211, matrix=matrix, full_range=full_range)
        for matrix in ("bt601", "bt709", "bt2020")
        for full_range in (False, True)
    ]
    assert_as_opencv(letterboxed(device, frames, spec, spec.size, dtype), frames, spec, spec.size)


@pytest.mark.parametrize(
    "view",
    [
        lambda base: base.reshape(500, 400, 3),
        lambda base: base.reshape(500, 400, 3)[7:490, 11:380],
        lambda base: base.reshape(500, 400, 3)[::-1, ::-2, ::-1],
        lambda base: base.reshape(3, 500, 400).transpose(1, 2, 0),
    ],
    ids=["packed", "cropped", "reversed", "planar"],
)
def test_any_strides_on_the_host_and_on_the_device(device, view):
    base = np.random.default_rng(0).integers(0, 256, 500 * 400 * 3, np.uint8)
    frames = [Frame.from_array(view(base)), Frame.from_array(DeviceArray(device, base, view))]
    copies = [Frame.from_array(view(base).copy())] * 2
    assert_as_opencv(letterboxed(device, frames, SPEC, SPEC.size), copies, SPEC, SPEC.size)


def test_yuv_planes_on_the_device(device):
    host = noise("nv12", 201, 333)
    frame = Frame(tuple(DeviceArray(device, plane) for plane in host.planes), "nv12")
    assert_as_opencv(letterboxed(device, [frame], SPEC, SPEC.size), [host], SPEC, SPEC.size)


def test_planes_on_both_sides_are_refused(device):
    luma, chroma = noise("nv12", 8, 8).planes
    for planes in ((luma, DeviceArray(device, chroma)), (DeviceArray(device, luma), chroma)):
        with pytest.raises(InputError, match="both on the host and on the GPU"):
            letterboxed(device, [Frame(planes, "nv12")], SPEC, SPEC.size)


def test_a_pointer_that_is_not_on_the_gpu_is_refused(device):
    pixels = np.zeros((8, 8, 3), np.uint8)
    impostor = type("Impostor", (), {"__cuda_array_interface__": pixels.__array_interface__})()
    with pytest.raises(InputError, match="points outside GPU 0"):
        letterboxed(device, [Frame.from_array(impostor)], SPEC, SPEC.size)
