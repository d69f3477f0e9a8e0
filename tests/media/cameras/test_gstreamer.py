from contextlib import closing

import numpy as np
import pytest

from edge_yolo import InputError, SetupError
from edge_yolo.streaming import camera_feed
from tests.clips import colourful
from tests.servers import until
from tests.streaming.doubles import PASSWORD, json_lines

pytestmark = [pytest.mark.servers, pytest.mark.usefixtures("gst")]


@pytest.mark.parametrize(
    ("caps", "expected"),
    [
        ("NV12,colorimetry=bt709", ("nv12", "bt709", False)),
        ("I420,colorimetry=bt601", ("i420", "bt601", False)),
        ("I420,colorimetry=1:4:0:0", ("i420", "bt601", True)),
        ("BGRx", ("bgrx",)),
        ("BGR", ("bgrx",)),
    ],
)
def test_odd_widths_keep_their_shape_and_each_format_its_colours(detector, caps, expected):
    bars = "videotestsrc pattern=smpte75 num-buffers=20 ! video/x-raw,format=RGB,width=210,height=99"
    results = list(
        detector.stream(f"gst://{bars} ! videoconvert ! video/x-raw,format={caps} ! appsink drop=1")
    )
    frame = results[-1].frame
    assert [result.frame.index for result in results] == list(range(20))
    assert (frame.format, frame.matrix, frame.full_range)[: len(expected)] == expected
    colours = 191 * np.array([(1, 1, 1), (0, 1, 1), (1, 1, 0), (0, 1, 0), (1, 0, 1), (0, 0, 1), (1, 0, 0)])
    assert np.abs(frame.bgr()[:60, 15::30] - colours).max() <= 4


def test_pixels_that_are_not_square_are_stretched(detector):
    caps = "video/x-raw,format=NV12,width=105,height=99,pixel-aspect-ratio=2/1"
    [result] = detector.stream(f"gst://videotestsrc num-buffers=1 ! {caps}")
    assert result.frame.size == (99, 210)


def test_an_element_that_prints_spoils_no_json(rig):
    """As nvarguscamerasrc and nvv4l2decoder do."""
    source = "gst://videotestsrc num-buffers=2 ! video/x-raw,width=4,height=4 ! identity dump=true"
    with (rig.folder / "out").open("wb") as stdout:
        product = rig.product("detect", "m.onnx", source, "--backend", "cpu", stdout=stdout)
    assert product.process.wait() == 0
    assert [line["frame"] for line in json_lines("out")] == [0, 1]
    assert "00000000 (0x" in product.log


def test_a_live_pipeline_that_ends_is_started_again(detector):
    source = "gst://videotestsrc is-live=true num-buffers=2 ! video/x-raw,width=64,height=48"
    with closing(detector.stream(source)) as results:
        assert next(result for result in results if result.frame.index >= 4).timestamp


def test_duration_ends_a_pipeline_that_is_neither_live_nor_finite(edge_yolo):
    outcome = edge_yolo("detect", "m.onnx", "gst://videotestsrc", "--backend", "cpu", "--duration", 1)
    assert [line["frame"] for line in outcome.lines] == list(range(max(len(outcome.lines), 1)))


@pytest.mark.parametrize(
    ("source", "kind", "message"),
    [
        ("csi://0", SetupError, "no element 'nvarguscamerasrc'.*nvidia-l4t-gstreamer"),
        ("gst://videotestsrc ! nosuchthing", SetupError, "no element 'nosuchthing'"),
        ("gst://videotestsrc colour=1", InputError, "colour"),
        ('gst://rtspsrc user-pw="Zq7 ! Xv9 ! decodebin', InputError, "cannot use"),
    ],
)
def test_what_is_missing_is_named(gst, detector, source, kind, message):
    if source.startswith("csi") and gst.ElementFactory.find("nvarguscamerasrc"):
        pytest.skip("this machine has the element")
    with pytest.raises(kind, match=message) as refusal:
        detector.stream(source)
    assert "Xv9" not in f"{refusal.value} {refusal.value.__context__}"


def test_a_jetson_reads_rtsp_through_gstreamer_and_outlasts_a_freeze(rig, detector, jetson, caplog):
    camera, states = rig.camera(password=PASSWORD).start(), []
    source = camera.url.replace("//", f"//admin:{PASSWORD}@")
    with closing(
        detector.stream(source, on_state=lambda name, state, reason: states.append(state))
    ) as results:
        first = next(results)
        camera.freeze()
        until(lambda: states[-1] == "down")
        camera.thaw()
        until(lambda: states[-1] == "up")
        assert next(results).detections.xyxy.tolist() == first.detections.xyxy.tolist() == [[32, 16, 48, 32]]
    assert "bgrx, by GStreamer, rtspsrc and nvv4l2decoder" in caplog.text
    assert "Zq7" not in caplog.text


def test_a_csi_camera_is_named_in_its_path(detector, jetson, caplog):
    with closing(detector.stream("gst://nvarguscamerasrc is-live=true")) as results:
        next(results)
    assert "by GStreamer, nvarguscamerasrc" in caplog.text


def test_a_jetson_decodes_mjpeg_on_the_cpu_in_its_own_colours(rig, detector, jetson, caplog):
    with closing(detector.stream(f"{rig.web_camera(colourful()).url}/live")) as results:
        first = next(results)
    assert "by GStreamer, souphttpsrc and jpegdec" in caplog.text
    assert (first.frame.format, first.frame.full_range, first.timestamp is not None) == ("i420", True, True)
    assert np.abs(first.frame.bgr() - colourful().astype(int)).mean() < 2.5


def test_a_jetson_without_its_decoder_says_so_and_uses_the_cpu(rig, gst, detector, monkeypatch, caplog):
    if gst.ElementFactory.find("nvv4l2decoder"):
        pytest.skip("this machine has the element")
    monkeypatch.setattr(camera_feed, "is_jetson", lambda: True)
    with closing(detector.stream(rig.camera().start().url)) as results:
        assert next(results).detections.labels == ["red"]
    assert "no element 'nvv4l2decoder'" in caplog.text
    assert "by PyAV" in caplog.text
