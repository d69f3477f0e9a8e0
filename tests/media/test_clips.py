"""Clips are played back by FFmpeg alone, and each frame says its own number."""

import av
import pytest

from edge_yolo import InputError
from edge_yolo.media.bitstream import Bitstream
from edge_yolo.media.clips import PacketRing
from edge_yolo.media.sources import expand
from edge_yolo.streaming.sources import FileFeed
from tests.clips import colourful, encoder_parameters, number_of, numbers_in, play, save_clip, save_numbered
from tests.server_fixtures import take
from tests.servers import until
from tests.streaming.doubles import numbered

CODECS = ["libx264", "libx265"]


def file_clips(path):
    return FileFeed(expand(path), None, None, "door").clips(10)


def unbroken(numbers):
    return numbers == list(range(numbers[0], numbers[-1] + 1))


class Replay:
    """A file's packets into a ring, 30 a second."""

    def __init__(self, **options):
        self.now_s = 0
        self.ring = PacketRing(clock=lambda: self.now_s, **options)

    def connect(self, path):
        with av.open(path) as clip:
            context = clip.streams.video[0].codec_context
            stream = Bitstream(context.name, context.extradata)
            for at, packet in enumerate(packet for packet in clip.demux(video=0) if packet.size):
                pts_s = float(packet.pts * packet.time_base) if at else None  # as from RTSP
                self.ring.add(stream, bytes(packet), pts_s, packet.is_keyframe)
                self.now_s += 1 / 30


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts"])
def test_a_file_is_cut_from_the_key_frame_before_the_start(tmp_path, codec, suffix):
    clips, out = file_clips(save_numbered(tmp_path / f"a.{suffix}", codec=codec)), tmp_path / "clip.mp4"
    for start_s, end_s, first, last in ((1.2, 2.11, 30, 63), (-5, 0.31, 0, 9), (2.9, 99, 75, 89)):
        clip = clips.cut(out, start_s, end_s)
        numbers = numbers_in(out)
        assert unbroken(numbers)
        assert (numbers[0], len(numbers)) == (first, clip.frames)
        assert last <= numbers[-1] <= last + 3
        assert clip[:2] == pytest.approx((first / 30, numbers[-1] / 30), abs=0.002)
        assert [at for at, _ in play(out)] == pytest.approx([n / 30 for n in range(clip.frames)], abs=0.002)
    assert (b"hvc1" in out.read_bytes()) == (codec == "libx265")
    assert clips.cut(tmp_path / "none.mp4", 50, 60) is None
    assert not (tmp_path / "none.mp4").exists()


def test_a_turned_file_gives_a_turned_clip(tmp_path):
    file_clips(save_clip(tmp_path / "a.mp4", colourful(), rotation=90)).cut(tmp_path / "clip.mp4", 0, 1)
    with av.open(tmp_path / "clip.mp4") as clip:
        assert next(clip.decode(video=0)).rotation == 90


@pytest.mark.parametrize(("name", "codec"), [("a.avi", "libx264"), ("a.h264", "libx264"), ("a.mkv", "mjpeg")])
def test_a_file_that_cannot_be_cut_says_so(tmp_path, name, codec):
    assert not file_clips(save_numbered(tmp_path / name, 5, codec=codec)).available


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("limit", [{"keep_s": 1}, {"keep_s": 99, "max_bytes": 3000}])
def test_the_ring_forgets_whole_groups(tmp_path, codec, limit):
    replay = Replay(**limit)
    replay.connect(save_numbered(tmp_path / "a.mp4", 150, codec=codec))
    replay.ring.cut(tmp_path / "clip.mp4", 0, 99)
    numbers = numbers_in(tmp_path / "clip.mp4")
    assert unbroken(numbers)
    assert (numbers[0] % 15, numbers[-1]) == (0, 149)
    assert 30 <= len(numbers) <= 45 if limit["keep_s"] == 1 else len(numbers) < 150


def test_a_clip_spans_no_break_and_what_came_before_one_is_kept(tmp_path):
    replay, out = Replay(keep_s=99), tmp_path / "clip.mp4"
    replay.connect(save_numbered(tmp_path / "a.ts", 30))
    replay.connect(save_numbered(tmp_path / "b.ts", 45, codec="libx265"))
    for at_s, count in ((0.9, 30), (1.1, 45)):
        replay.ring.cut(out, 0, 9, at_s)
        assert numbers_in(out) == list(range(count))


def test_a_change_of_size_is_a_break(tmp_path):
    parts = [save_clip(tmp_path / f"{side}.ts", colourful(side, side)).read_bytes() for side in (32, 64)]
    (tmp_path / "both.ts").write_bytes(b"".join(parts))
    replay = Replay(keep_s=99)
    replay.connect(tmp_path / "both.ts")
    replay.ring.cut(tmp_path / "clip.mp4", 0, 9, at_s=0.6)
    assert [len(picture) for _, picture in play(tmp_path / "clip.mp4")] == [64] * 10


def test_a_clip_that_cannot_be_finished_leaves_nothing(tmp_path):
    resource = pytest.importorskip("resource")
    clips, limits = file_clips(save_numbered(tmp_path / "a.mp4")), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(InputError, match="cannot be written"):
            clips.cut(tmp_path / "out/clip.mp4", 0, 3)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list((tmp_path / "out").iterdir()) == []


@pytest.mark.servers
@pytest.mark.parametrize("codec", CODECS)
def test_a_cameras_clip_has_every_frame_around_an_event_whatever_fps_is(rig, either_machine, codec):
    b_frames = "bframes=2:b-adapt=0:rc-lookahead=3:scenecut=0"
    encoding = encoder_parameters(codec, b_frames)
    camera = rig.camera(numbered, fps=20, codec=codec, encoding=encoding).start()
    feed = rig.feed(camera.url, keep_s=30, fps=4)
    clips, (before, *_, event, after) = feed.clips(30), take(feed, 5)
    assert clips.available
    assert not clips.ready(after.time_s + 20)
    until(lambda: clips.ready(after.time_s))
    camera.kill()
    clip = clips.cut(rig.folder / "clip.mp4", before.time_s, after.time_s)
    numbers = numbers_in(rig.folder / "clip.mp4")
    assert unbroken(numbers)
    assert numbers[0] <= number_of(before) < number_of(event) < number_of(after) <= numbers[-1]
    assert numbers[-1] < number_of(after) + 10
    assert clip.frames == len(numbers)


@pytest.mark.servers
def test_a_camera_with_no_such_packets_says_so(rig, either_machine):
    feed = rig.feed(f"{rig.web_camera(numbered(1)).url}/endless", keep_s=5)
    take(feed, 2)
    assert not feed.clips(5).available
    assert feed.clips(5).cut(rig.folder / "clip.mp4", 0, 9) is None
