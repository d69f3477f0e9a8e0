"""A Jetson's cameras, through real GStreamer pipelines around a stand-in for NVIDIA's surfaces."""

import re
import time
from contextlib import closing

import numpy as np
import pytest

from edge_yolo import Detector
from edge_yolo.backends.gpu.cuda.transfers import release_idle_memory
from edge_yolo.media.cameras import gstreamer
from tests.backends.backends import assert_same
from tests.clips import colourful, number_of, save_numbered
from tests.server_fixtures import take
from tests.servers import until
from tests.simgpu.video.nvmm import BOARDS
from tests.streaming.doubles import numbered

pytestmark = pytest.mark.servers

BARS = 191 * np.array([(1, 1, 1), (0, 1, 1), (1, 1, 0), (0, 1, 0), (1, 0, 1), (0, 0, 1), (1, 0, 0)])
CSI, USB = "csi://0?size=280x96&fps=120", "/dev/video99?size=280x96&fps=120&format=yuyv"


@pytest.fixture
def sensor(monkeypatch):
    """A function that puts colour bars, moving at `speed`, where the CSI or USB camera would be."""

    def install(colorimetry="bt709", speed=0):
        bars = f"videotestsrc name=camera is-live=true pattern=smpte75 horizontal-speed={speed} "
        caps = f"video/x-raw,format=NV12,width=280,height=96,framerate=120/1,colorimetry={colorimetry}"
        stand_ins, real = (
            {
                "v4l2src": bars,
                "nvarguscamerasrc": f"{bars}! video/x-raw,format=RGB ! videoconvert ! {caps} ! nvvidconv ",
            },
            gstreamer.launch_line,
        )

        def launch_line(*arguments):
            return re.sub(r"^(\w+) [^!]*", lambda source: stand_ins[source[1]], real(*arguments))

        monkeypatch.setattr(gstreamer, "launch_line", launch_line)

    return install


def assert_bars(frame):
    assert np.abs(frame.bgr()[:60, 20::40] - BARS).max() <= 4


def stop(feed):
    feed.stop()
    feed.join(time.monotonic() + 10)


@pytest.mark.parametrize("kind", BOARDS)
def test_frames_stay_on_the_gpu_outlive_the_camera_and_never_stall_it(
    simulated_gpu, board, sensor, rig, fall_backs, kind
):
    controls, made = simulated_gpu.controls, board(**BOARDS[kind])
    registrations = controls.egl_registrations
    sensor()
    feed = rig.feed(CSI, on_gpu=True)
    kept = take(feed, 40)  # ten times the pool
    assert feed.path.endswith("on the GPU")
    stop(feed)
    for frame in kept:
        assert (frame.on_device, frame.format, frame.matrix, frame.source) == (
            True,
            "nv12",
            "bt709",
            "csi://0",
        )
        assert_bars(frame)
    assert controls.egl_registrations - registrations == (0 if kind == "thor" else 4)
    assert (made.downloads, fall_backs()) == (2, [])


def test_nothing_is_left_after_a_connection(simulated_gpu, board, sensor, rig):
    board(**BOARDS["orin"])
    sensor()

    def live_after_one():
        feed = rig.feed(CSI, on_gpu=True)
        take(feed, 6)
        stop(feed)
        feed.waiting.clear()
        release_idle_memory()
        return simulated_gpu.controls.live_allocations, simulated_gpu.controls.live_handles

    assert live_after_one() == live_after_one()


@pytest.mark.parametrize(
    ("source", "colorimetry", "expected"),
    [(CSI, "bt601", ("bt601", False)), (CSI, "1:3:5:1", ("bt709", True)), (USB, "", ("bt601", False))],
)
def test_colours_come_from_the_surface(board, sensor, rig, source, colorimetry, expected):
    board()
    sensor(colorimetry)
    (frame,) = take(rig.feed(source, on_gpu=True))
    assert (frame.on_device, frame.matrix, frame.full_range) == (True, *expected)
    assert_bars(frame)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"misreported_pitch": -64}, "differs from the same frame"),
        ({"misreported_pitch": -64, "memory_type": 2}, "differs from the same frame"),
        ({"misreported_pitch": -256}, "planes too small"),
        ({"misreported_pitch": 256, "memory_type": 2}, "past its end"),
        ({"refuses_egl": True}, "NvBufSurfaceMapEglImage failed"),
        ({"memory_type": 7}, "memory type 7"),
        ({"memory_type": 2, "layout": 1}, "block-linear CUDA memory"),
        ({"colour_format": 29}, "colour format 29"),
    ],
    ids=str,
)
def test_on_any_doubt_every_frame_goes_through_system_memory(board, sensor, rig, fall_backs, fault, cause):
    board(**fault)
    sensor("bt601")
    feed = rig.feed(CSI, on_gpu=True)
    for frame in take(feed, 6):
        assert not frame.on_device
        assert_bars(frame)
    (warning,) = fall_backs()
    assert cause in warning
    assert (feed.reconnects, feed.path.endswith("GPU")) == (0, False)


def test_a_registration_that_goes_stale_is_caught_by_the_second_check(board, sensor, rig, fall_backs):
    board(stale_egl=True)
    sensor(speed=3)
    feed = rig.feed(CSI, on_gpu=True)
    until(fall_backs)
    assert not take(feed, 2)[1].on_device


def test_a_pipeline_that_refuses_nvmm_runs_without_it(board, sensor, rig, fall_backs):
    board(refuses_nvmm=True)
    sensor()
    (frame,) = take(rig.feed(USB, on_gpu=True))
    assert not frame.on_device
    assert_bars(frame)
    assert len(fall_backs()) == 1


def test_a_camera_that_is_down_is_no_reason_to_give_up_the_gpu(board, rig, fall_backs):
    board(**BOARDS["orin"])
    camera = rig.camera(numbered, fps=30)
    feed = rig.feed(camera.url, on_gpu=True)
    until(lambda: feed.state == "down")
    camera.start()
    taken = take(feed, 8)
    numbers = list(map(number_of, taken))
    assert all(frame.on_device for frame in taken)
    assert (numbers, fall_backs()) == (sorted(set(numbers)), [])


def test_mjpeg_keeps_to_the_cpu_in_its_own_colours(board, rig, fall_backs):
    board()
    (frame,) = take(rig.feed(f"{rig.web_camera(colourful()).url}/live", on_gpu=True))
    assert (frame.on_device, frame.full_range, fall_backs()) == (False, True, [])


@pytest.mark.parametrize("source", [CSI, "clip.mp4"])
def test_a_gpu_detector_gets_its_boxes_with_no_pixel_on_the_host(simulated_gpu, board, sensor, rig, source):
    controls, made = simulated_gpu.controls, board(**BOARDS["orin"])
    sensor()
    save_numbered(rig.folder / "clip.mp4", count=120)
    options = {"conf": 0, "max_det": 30}
    with (
        Detector("m.onnx", backend="tensorrt", precision="fp32", **options) as gpu,
        closing(gpu.stream(source)) as results,
    ):
        for _ in range(60):  # past the checks
            next(results)
        before = controls.bytes_downloaded, controls.bytes_uploaded, made.downloads
        taken = [next(results) for _ in range(10)]
        after = controls.bytes_downloaded, controls.bytes_uploaded, made.downloads
    downloaded, uploaded, converted = np.subtract(after, before)
    assert (downloaded, converted) == (0, 0)
    assert uploaded <= 16 * 128  # each frame's address and strides
    with Detector("m.onnx", backend="cpu", **options) as cpu:
        for result in taken:
            assert result.frame.on_device and len(result.detections)
            assert_same(result.detections, cpu(result.frame.on_host()))
