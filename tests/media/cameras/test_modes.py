"""Local cameras' modes, from a stand-in driver whose structs are written from linux/videodev2.h."""

import ctypes
import errno
import shutil
import subprocess
import threading
from dataclasses import replace

import pytest

from edge_yolo.media.cameras import gstreamer, modes, pyav
from edge_yolo.media.cameras.camera import CameraLost, parse_camera
from edge_yolo.media.cameras.gst_pipelines import launch_line

U32 = ctypes.c_uint32


def struct(**fields):
    return type("v4l2", (ctypes.Structure,), {"_fields_": list(fields.items())})


FMTDESC = struct(
    index=U32, type=U32, flags=U32, description=ctypes.c_char * 32, pixelformat=U32, rest=U32 * 4
)
FRMSIZE = struct(index=U32, pixel_format=U32, type=U32, width=U32, height=U32, rest=U32 * 6)
FRMIVAL = struct(
    index=U32, pixel_format=U32, width=U32, height=U32, type=U32, numerator=U32, denominator=U32, rest=U32 * 6
)

WEBCAM = {
    "YUYV": [(640, 480, 30, 15), (1280, 720, 10), (1920, 1080, 5)],
    "MJPG": [(640, 480, 30, 15), (1280, 720, 60, 30), (1920, 1080, 30), (3840, 2160, 30)],
}
IMX219 = {"RG10": [(3280, 2464, 21), (3280, 1848, 28), (1920, 1080, 30), (1640, 1232, 30), (1280, 720, 60)]}
IMX477 = {"RG10": [(3840, 2160, 30), (1920, 1080, 60)]}
IMX708 = {"RG10": [(4608, 2592, 14)]}


@pytest.fixture
def plug_in(tmp_path, monkeypatch):
    def plug(formats):
        codes = {int.from_bytes(name.encode(), "little"): sizes for name, sizes in formats.items()}

        def ioctl(descriptor, request, given):
            kind = {2: FMTDESC, 74: FRMSIZE, 75: FRMIVAL}[request & 0xFF]
            assert len(given) == ctypes.sizeof(kind)
            entry = kind.from_buffer_copy(given)
            try:
                if kind is FMTDESC:
                    entry.pixelformat = list(codes if entry.type == 1 else ())[entry.index]
                elif kind is FRMSIZE:
                    entry.type, (entry.width, entry.height, *_) = 1, codes[entry.pixel_format][entry.index]
                else:
                    rates = {size[:2]: size[2:] for size in codes[entry.pixel_format]}
                    entry.type, entry.numerator = 1, 1
                    entry.denominator = rates[entry.width, entry.height][entry.index]
            except LookupError:
                raise OSError(errno.EINVAL, "Invalid argument") from None
            return bytes(entry)

        def modes_of(device):
            with monkeypatch.context() as patch:
                patch.setattr(modes.fcntl, "ioctl", ioctl)
                return real(tmp_path / "video1/name") if device == "/dev/video1" else []

        for node, name in (("video0", "HD Webcam"), ("video1", "vi-output, imx219 9-0010")):
            (tmp_path / node).mkdir()
            (tmp_path / node / "name").write_text(name)
        real = modes.modes_of
        monkeypatch.setattr(modes, "DEVICES", tmp_path)
        monkeypatch.setattr(modes, "modes_of", modes_of)

    return plug


def test_the_requests_are_the_kernels(tmp_path):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    names = ("ENUM_FMT", "ENUM_FRAMESIZES", "ENUM_FRAMEINTERVALS")
    checks = [f'_Static_assert(VIDIOC_{name} == {getattr(modes, f"_{name}")}u, "");' for name in names]
    program = "\n".join(["#include <sys/time.h>", "#include <linux/videodev2.h>", *checks])
    subprocess.run(["cc", "-fsyntax-only", "-xc", "-"], input=program, text=True, check=True)


@pytest.mark.parametrize(
    ("query", "caps"),
    [
        ("", "image/jpeg,width=1920,height=1080,framerate=30/1 ! jpegdec"),
        ("?size=1280x720", "image/jpeg,width=1280,height=720,framerate=30/1"),
        ("?size=640x480", "video/x-raw,format=YUY2,width=640,height=480,framerate=30/1"),
        ("?format=yuyv", "video/x-raw,format=YUY2,width=640,height=480,framerate=30/1"),
        ("?fps=60", "image/jpeg,width=1280,height=720,framerate=60/1"),
    ],
)
def test_a_usb_camera_gets_mjpeg_when_that_is_faster(plug_in, query, caps):
    plug_in(WEBCAM)
    camera = parse_camera(f"1{query}")
    assert caps in launch_line(replace(camera, options=modes.usb_options(camera)))


def test_so_it_does_through_pyav(plug_in):
    plug_in(WEBCAM)
    assert pyav._options(parse_camera("1?size=1280x720"))["input_format"] == "mjpeg"


@pytest.mark.parametrize(
    ("sensor", "query", "expected"),
    [
        (IMX219, "", (3, 1640, 1232, 30)),
        (IMX219, "?size=1280x720", (1, 1280, 720, 28)),
        (IMX219, "?size=1920x1080&fps=30", (2, 1920, 1080, 30)),
        (IMX219, "?fps=60", (4, 1280, 720, 60)),
        (IMX219, "?mode=0", (0, 1920, 1442, 21)),
        (IMX477, "", (1, 1920, 1080, 30)),
        (IMX708, "", (0, 1920, 1080, 14)),
    ],
)
def test_a_sensor_gets_a_mode_that_it_has_and_its_whole_view(plug_in, sensor, query, expected):
    plug_in(sensor)
    camera = parse_camera(f"csi://0{query}")
    line = "sensor-mode={} ! video/x-raw(memory:NVMM),format=NV12,width={},height={},framerate={}/1"
    assert line.format(*expected) in launch_line(replace(camera, options=modes.csi_options(camera)))


def test_a_sensor_can_be_turned():
    assert "nvvidconv flip-method=2 !" in launch_line(parse_camera("csi://0?flip=2"))


@pytest.mark.servers
@pytest.mark.parametrize(
    ("device", "source", "offered"),
    [
        (WEBCAM, "1?size=800x600", "mjpeg 1280x720 at 60 fps"),
        (IMX708, "csi://0?fps=30", "4608x2592 at 14 fps"),
    ],
)
def test_a_mode_that_is_not_there_is_refused_with_those_that_are(
    gst, plug_in, monkeypatch, device, source, offered
):
    plug_in(device)
    monkeypatch.setattr(gstreamer, "launch_line", lambda camera, on_gpu: "videotestsrc ! fakesink")
    with pytest.raises(CameraLost, match=offered):
        next(gstreamer.GstCapture(parse_camera(source)).frames(threading.Event()))


@pytest.mark.servers
def test_argus_ending_with_no_frame_is_explained(gst, plug_in, monkeypatch):
    plug_in(IMX219)
    line = launch_line(parse_camera("gst://videotestsrc name=camera is-live=true num-buffers=0"))
    monkeypatch.setattr(gstreamer, "launch_line", lambda camera, on_gpu: line)
    with pytest.raises(CameraLost, match="nvargus-daemon"):
        next(gstreamer.GstCapture(parse_camera("csi://0")).frames(threading.Event()))
