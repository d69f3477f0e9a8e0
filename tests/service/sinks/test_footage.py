import threading
import time
from dataclasses import replace

import cv2
import numpy as np
import pytest
from av import VideoFrame
from av.video.reformatter import ColorRange, Colorspace

from edge_yolo import Frame, Pipeline, Result
from edge_yolo.core.masks import Masks, Patch
from edge_yolo.service.config import Encoding
from edge_yolo.service.sinks import footage
from edge_yolo.service.sinks.footage import Footage, drawn
from edge_yolo.service.sinks.sink import FRAME_BACKLOG, Outlet
from tests.clips import colourful, play, save_clip
from tests.streaming.doubles import boxes, result


@pytest.mark.parametrize("size", [(100, 140), (50, 70), (51, 71)])
@pytest.mark.parametrize(("layout", "matrix", "full"), [("nv12", "bt709", False), ("i420", "bt601", True)])
def test_colours_are_the_sources_at_any_size(size, layout, matrix, full):
    rgb = colourful(100, 140)
    yuv = VideoFrame.from_ndarray(rgb, "rgb24").reformat(
        format="yuv420p",
        dst_colorspace=Colorspace.ITU709 if matrix == "bt709" else Colorspace.ITU601,
        dst_color_range=ColorRange.JPEG if full else ColorRange.MPEG,
    )
    y, u, v = (np.frombuffer(at, np.uint8).reshape(at.height, -1)[:, : at.width] for at in yuv.planes)
    frame = Frame((y, np.dstack([u, v])) if layout == "nv12" else (y, u, v), layout, matrix, full)
    picture = drawn(Result(frame, boxes(), 1.0), size)
    assert np.abs(picture[..., ::-1] - cv2.resize(rgb, size[::-1]).astype(int)).mean() < 2.5


@pytest.mark.parametrize("shape", ["masks", "keypoints", "xywhr"])
def test_a_smaller_picture_is_drawn_as_if_it_had_been_detected_at_that_size(shape):
    def found(scale):
        box, logits = tuple(scale * side for side in (20, 30, 60, 70)), np.eye(4, dtype=np.float32) - 0.3
        shapes = {
            "masks": Masks([(Patch(logits, box[:2], (10 * scale,) * 2, box),)], (80 * scale, 120 * scale)),
            "keypoints": np.array([[[40 * scale, 50 * scale, 0.6]]], np.float32),
            "xywhr": np.array([[*(scale * side for side in (40, 50, 30, 10)), 0.5]], np.float32),
        }
        return result(boxes(box, **{shape: shapes[shape]}), size=(80 * scale, 120 * scale))

    large = found(4)
    assert np.array_equal(drawn(large, (80, 120)), found(1).draw())
    assert drawn(large, (320, 480)).any()
    assert not large.frame.planes[0].any()


@pytest.mark.parametrize(
    ("height", "slow", "expected"),
    [(None, True, (720, 1280)), (None, False, (1080, 1920)), (2000, True, (1080, 1920))],
)
def test_the_picture_shrinks_for_a_while_if_encoding_falls_behind(
    monkeypatch, caplog, height, slow, expected
):
    free, made = threading.Event(), Footage("the video", Encoding(height=height))
    outlet = Outlet(made.name, lambda item: slow and free.wait(), FRAME_BACKLOG, thinning=True)
    outlet.start(threading.Event())
    each = result(boxes(), size=(1080, 1920), timestamp=0)
    for number in range(20):
        monkeypatch.setattr(footage, "WINDOW_S", 0 if number == 19 else 99)
        made.offer(replace(each, frame=replace(each.frame, time_s=number)), outlet, patient=False)
        while outlet.pending and not slow:
            time.sleep(0.001)
    free.set()
    outlet.join()
    assert made.size_for(each.frame) == expected
    assert ("720p" in caplog.text) == (expected[0] == 720)
    later_s = time.monotonic() + footage.EASED_S
    monkeypatch.setattr(footage.time, "monotonic", lambda: later_s)
    assert made.size_for(each.frame) == (1080, 1920)


def test_height_and_fps_are_keys_of_the_video_sink(rig):
    save_clip(rig.folder / "in.mp4", colourful(96, 128), range(0, 2000, 100))
    video = {"folder": "out", "height": 48, "fps": 2, "encoder": "software"}
    with Pipeline(
        "m.onnx", [{"name": "a", "source": "in.mp4"}], detector={"backend": "cpu"}, sinks={"video": video}
    ) as it:
        assert len(list(it)) == 20
    (path,) = (rig.folder / "out").glob("*.mp4")
    assert [(time_s, rgb.shape[:2]) for time_s, rgb in play(path)] == [(n / 2, (48, 64)) for n in range(4)]
