import gc
import io
from fractions import Fraction

import av
import numpy as np
import pytest
from av.video.reformatter import Colorspace
from PIL import ExifTags, Image

from edge_yolo.core.errors import InputError
from edge_yolo.media import decoded
from edge_yolo.media.sources import expand, frames, outline
from edge_yolo.media.video_writer import VideoWriter, playable_s
from tests.clips import colourful, play, save_clip

UNEVEN_MS = (0, 40, 80, 400, 440, 1200, 1240)


@pytest.mark.parametrize(
    ("name", "options", "layout"),
    [
        ("10:30 [a].mp4", {}, "i420"),
        ("a.mp4", {"matrix": Colorspace.ITU709}, "i420"),
        ("a.mp4", {"full_range": True}, "i420"),
        ("a.mp4", {"pixels": "yuv420p10le"}, "i420"),
        ("a.mkv", {"pixels": "yuv422p"}, "i420"),
        ("a.mkv", {"sound_s": 3}, "i420"),
        *[("a.mp4", {"rotation": degrees}, "i420") for degrees in (90, 180, -90)],
        *[("a.mp4", {"rotation": degrees, "mirrored": True}, "i420") for degrees in (0, 90, 180, -90)],
        *[(name, {"pixel_aspect": 2}, "i420") for name in ("a.mp4", "a.mkv", "a.ts")],
        ("a.mp4", {"pixel_aspect": Fraction(8, 9)}, "i420"),
        ("a.mp4", {"pixel_aspect": Fraction(4, 3), "rotation": 90}, "i420"),
        ("a.avi", {"codec": "mjpeg", "pixels": "yuvj420p", "full_range": True}, "i420"),
        ("a.nut", {"codec": "rawvideo", "pixels": "nv12"}, "nv12"),
        ("a.mov", {"codec": "png", "pixels": "rgb24", "full_range": True, "rotation": 90}, "bgr"),
        ("a.ts", {}, "i420"),
        ("a.m2ts", {}, "i420"),
        ("a.h264", {}, "i420"),
    ],
)
def test_each_kind_of_video_gives_the_upright_picture(tmp_path, monkeypatch, name, options, layout):
    if "rotation" in options and not hasattr(av.VideoStream, "set_display_rotation"):
        pytest.skip("this PyAV cannot write a rotated video")
    monkeypatch.chdir(tmp_path)
    save_clip(tmp_path / name, colourful(), **options)
    read = list(frames(name))
    assert [(frame.source, frame.index, frame.format) for frame in read] == [
        (name, i, layout) for i in range(10)
    ]
    assert [frame.time_s for frame in read] == pytest.approx(np.arange(10) / 10)
    assert np.abs(read[-1].bgr()[..., ::-1] - colourful().astype(int)).mean() < 2.5
    assert outline(expand(name)[0]).size == (48, 64)


@pytest.mark.parametrize(("pixel_aspect", "stored_width"), [(Fraction(100, 101), 202), (10, 20)])
def test_pixels_that_are_nearly_square_or_absurd_are_left_alone(tmp_path, pixel_aspect, stored_width):
    [frame] = frames(save_clip(tmp_path / "a.mp4", colourful(48, 200), [0], pixel_aspect=pixel_aspect))
    assert frame.size == (48, stored_width)


def test_a_picture_is_freed_with_its_frame(tmp_path):
    clip = save_clip(tmp_path / "a.mp4", colourful())
    gc.collect()
    gc.disable()
    try:
        assert sum(1 for _ in frames(clip)) == 10
        assert not [found for found in gc.get_objects() if type(found) is av.VideoFrame]
    finally:
        gc.enable()


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_exif_and_a_colour_profile_in_each_frame_are_no_obstacle(tmp_path, kind):
    exif, still = Image.Exif(), io.BytesIO()
    exif[ExifTags.Base.Make] = "a camera"
    Image.fromarray(colourful()).save(still, kind, exif=exif, icc_profile=bytes(range(256)))
    (tmp_path / "a.mjpeg").write_bytes(still.getvalue() * 30)
    assert [frame.size for frame in frames(tmp_path / "a.mjpeg")] == [(48, 64)] * 30


def test_odd_sides(tmp_path):
    [frame] = frames(save_clip(tmp_path / "a.mp4", colourful(47, 61), [0], pixels="yuv444p"))
    assert np.abs(frame.bgr()[..., ::-1] - colourful(47, 61).astype(int)).mean() < 2.5


def test_times_come_from_timestamps_and_start_at_zero(tmp_path):
    clip = save_clip(tmp_path / "a.mkv", colourful(), [5000 + time for time in UNEVEN_MS])
    assert [round(frame.time_s * 1000) for frame in frames(clip)] == list(UNEVEN_MS)
    assert [frame.index for frame in frames(clip, duration_s=0.44)] == [0, 1, 2, 3]


@pytest.mark.parametrize("into_packet", [0, 30])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.mp4", {"movflags": "faststart"}),
        ("a.mkv", {}),
        ("a.avi", {"codec": "mjpeg", "pixels": "yuvj420p", "full_range": True}),
    ],
)
def test_a_video_cut_short_gives_its_frames_and_then_says_so(tmp_path, name, options, into_packet):
    path = save_clip(tmp_path / name, colourful(), **options)
    with av.open(str(path)) as clip:
        cut = [packet.pos for packet in clip.demux()][4] + into_packet
    path.write_bytes(path.read_bytes()[:cut])
    errors = []
    assert len(list(frames(path, errors.append))) == 4
    assert len(errors) == 1
    assert "cut short or damaged; 4 frames" in str(errors[0])


@pytest.mark.parametrize("name", ["a.ts", "a.m2ts"])
def test_a_transport_stream_that_stops_inside_a_packet_says_so(tmp_path, name):
    path = save_clip(tmp_path / name, colourful())
    with av.open(str(path)) as clip:
        cut = [packet.pos for packet in clip.demux()][8] + 3
    path.write_bytes(path.read_bytes()[:cut])
    errors = []
    assert len(list(frames(path, errors.append))) == 8
    assert ["cut short or damaged; 8 frames" in str(error) for error in errors] == [True]


def test_files_that_hold_no_video(tmp_path):
    whole = save_clip(tmp_path / "a.mp4", colourful()).read_bytes()
    for name, content, cause in [
        ("a.mp4", whole[: whole.rindex(b"moov") - 4], "index"),
        ("a.mp4", b"", "empty"),
        ("a.mp4", b"<html>404</html>", "not a video"),
        ("notes.txt", b"some notes\n" * 200, "video"),
    ]:
        (tmp_path / name).write_bytes(content)
        with pytest.raises(InputError, match=f"{name}: .*{cause}"):
            next(frames(tmp_path / name))


def test_the_writer_keeps_timing_and_colour(tmp_path):
    with VideoWriter(tmp_path / "new" / "10:30.mp4") as writer:
        for time_ms in UNEVEN_MS:
            writer.write(colourful()[..., ::-1], time_ms / 1000)
    played = play(tmp_path / "new" / "10:30.mp4")
    assert [round(time * 1000) for time, _ in played] == list(UNEVEN_MS)
    assert np.abs(played[-1][1] - colourful().astype(int)).mean() < 4
    with av.open(f"file:{tmp_path}/new/10:30.mp4") as clip:
        stream = clip.streams.video[0]
        assert (stream.codec_context.codec.name, stream.frames, clip.duration) == ("h264", 7, 1_280_000)


@pytest.mark.parametrize(
    ("sizes", "written"), [([(1, 1)], (2, 2)), ([(47, 61), (20, 30), (47, 61)], (48, 62))]
)
def test_the_writer_takes_odd_and_changing_sizes_and_repeated_times(tmp_path, sizes, written):
    with VideoWriter(tmp_path / "a.mp4") as writer:
        for size in sizes:
            writer.write(colourful(*size), 0.0)
    assert [rgb.shape[:2] for _, rgb in play(tmp_path / "a.mp4")] == [written] * len(sizes)


def test_a_title_that_is_not_utf_8_is_no_obstacle(tmp_path):
    path = tmp_path / "a.mp4"
    with VideoWriter(path) as writer:
        writer.write(np.zeros((32, 32, 3), np.uint8), 0)
    content = path.read_bytes()
    assert b"VideoHandler" in content
    path.write_bytes(content.replace(b"VideoHandler", b"Vid\xe9oHandler"))
    assert len(list(frames([path]))) == 1


def test_a_recording_is_measured_with_a_pyav_that_takes_no_metadata_errors(tmp_path, monkeypatch):
    with VideoWriter(tmp_path / "a.mp4") as writer:
        for number in range(10):
            writer.write(np.zeros((32, 32, 3), np.uint8), number / 10)
    real_open = av.open
    monkeypatch.setattr(decoded, "_PYAV_RELEASE", 19)
    monkeypatch.setattr(av, "open", lambda file, mode, format=None: real_open(file, mode, format))
    assert playable_s(tmp_path / "a.mp4") == pytest.approx(1, abs=0.01)
