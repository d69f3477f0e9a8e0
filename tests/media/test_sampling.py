"""`fps` on video files."""

import av
import pytest

from edge_yolo import InputError
from edge_yolo.media import video_reader
from edge_yolo.media.sampling import Sampler, Timeline
from edge_yolo.media.sources import expand, frames, outline
from tests.clips import colourful, number_of, save_clip, save_numbered

FORMS = [
    *((f"a.{suffix}", "libx264") for suffix in ("mp4", "mkv", "ts", "avi", "h264")),
    ("a.mp4", "libx265"),
    ("a.ts", "libx265"),
    ("a.mkv", "mjpeg"),
    ("a.mp4", "mpeg4"),
]


@pytest.mark.parametrize(("name", "codec"), FORMS)
def test_the_first_frame_of_each_period_is_used_with_its_own_number_and_time(tmp_path, name, codec):
    path = save_numbered(tmp_path / name, codec=codec)
    every = list(frames(path))
    for fps in (0.5, 3, 7, 30, 100):
        sampler = Sampler(fps)
        used = list(frames(path, fps=sampler))
        if name.endswith(("avi", "h264")):  # their times are not the frames' own
            assert len(used) == pytest.approx(min(every[-1].time_s * fps, 90), abs=1.5)
        else:
            expected = [n for n in range(90) if n == 0 or n * fps // 30 != (n - 1) * fps // 30]
            assert [frame.index for frame in used] == expected
            assert outline(expand(path)[0], fps=fps).frame_count == len(expected) or name == "a.ts"
        assert [(number_of(f), f.time_s) for f in used] == [(f.index, every[f.index].time_s) for f in used]
        assert (sampler.seen, sampler.skipped) == (90, 90 - len(used))


@pytest.mark.parametrize("codec", ["libx264", "libx265", "mjpeg"])
def test_unused_frames_are_not_converted_and_those_that_nothing_needs_are_not_decoded(
    tmp_path, monkeypatch, codec
):
    path, decoded, converted = save_numbered(tmp_path / "a.mkv", codec=codec), [], []
    take, as_frame = Timeline.take, video_reader.as_frame
    monkeypatch.setattr(Timeline, "take", lambda *given: decoded.append(1) or take(*given))
    monkeypatch.setattr(video_reader, "as_frame", lambda *given: converted.append(1) or as_frame(*given))
    assert len(list(frames(path, fps=1))) == len(converted) == 3
    with av.open(path) as clip:
        clip.streams.video[0].codec_context.skip_frame = "NONREF"
        needed = 3 if codec == "mjpeg" else len(list(clip.decode(video=0)))
    assert len(decoded) <= needed + 12 < 80  # none is skipped until the decoder has given its first


def test_a_variable_rate_goes_by_the_timestamps(tmp_path):
    path = save_clip(tmp_path / "a.mp4", colourful(), [0, 100, 200, 1700, 1800, 2000, 2100])
    assert [frame.index for frame in frames(path, fps=1)] == [0, 3, 5]


def test_it_may_change_midway_and_starts_afresh_with_each_source(tmp_path):
    path, sampler, used = save_numbered(tmp_path / "a.mp4"), Sampler(1), []
    for frame in frames([path, "demo://"], duration_s=3, fps=sampler):
        used.append(frame.index)
        sampler.fps = 2 if frame.index >= 30 else sampler.fps
        assert frame.source == "demo://" or number_of(frame) == frame.index
    assert used == [0, 30, 45, 60, 75, 0, 15, 30, 45, 60, 75]


@pytest.mark.parametrize("fps", [0, -1, float("nan"), float("inf"), True])
def test_a_rate_that_is_none_is_refused(fps):
    with pytest.raises(InputError, match="above 0"):
        list(frames("demo://", fps=fps))
