"""Video files and a desktop's cameras, decoded on the simulated GPU and held against the software decoder."""

import av
import numpy as np
import pytest
from av.video.reformatter import Colorspace

from edge_yolo import InputError
from edge_yolo.backends.gpu.cuda import transfers
from edge_yolo.media.sampling import Sampler
from edge_yolo.media.sources import frames
from tests.clips import colourful, number_of, save_clip, save_numbered
from tests.server_fixtures import take
from tests.simgpu.video.nvmm import BOARDS
from tests.streaming.doubles import numbered


def read(path, on_gpu=True, fps=None):
    sampler = Sampler(fps)
    sampler.on_gpu = on_gpu
    return frames([path], fps=sampler)


def assert_as_on_the_cpu(path, fps=None):
    """Gives, for each frame, whether it stayed on the GPU."""
    sides = []
    for found, expected in zip(read(path, fps=fps), read(path, False, fps), strict=True):
        assert (found.source, found.index, found.time_s) == (expected.source, expected.index, expected.time_s)
        np.testing.assert_array_equal(found.bgr(), expected.bgr())
        sides.append(found.on_device)
    return sides


@pytest.fixture(
    params=["desktop", *(pytest.param(name, marks=pytest.mark.servers) for name in ("orin", "thor"))]
)
def machine(request):
    if request.param == "desktop":
        request.getfixturevalue("nvdec")()
    else:
        request.getfixturevalue("board")(**BOARDS[request.param])


@pytest.mark.parametrize(("name", "fps"), [("a.mp4", None), ("a.mkv", 4), ("a.ts", None)])
def test_a_file_gives_the_cpus_frames_numbers_and_times(machine, fall_backs, tmp_path, name, fps):
    sides = assert_as_on_the_cpu(save_numbered(tmp_path / name, count=150), fps)
    assert sides == sorted(sides)
    assert sides.count(True) > len(sides) / 2
    assert not fall_backs()


@pytest.mark.parametrize("name", ["a.mp4", "a.ts"])
def test_a_jetson_takes_h265_packed_and_as_a_byte_stream(board, fall_backs, tmp_path, name):
    board(hevc=True)
    assert assert_as_on_the_cpu(save_numbered(tmp_path / name, codec="libx265", scale=2))[-1]
    assert not fall_backs()


def test_the_containers_colours_hold_on_the_gpu(machine, tmp_path):
    path = save_clip(
        tmp_path / "a.mp4", colourful(), range(0, 6000, 100), matrix=Colorspace.ITU709, full_range=True
    )
    assert assert_as_on_the_cpu(path)[-1]


def test_an_edit_list_hides_the_same_pictures(machine, fall_backs, tmp_path):
    with (
        av.open(str(save_numbered(tmp_path / "a.mp4"))) as whole,
        av.open(str(tmp_path / "b.mp4"), "w") as cut,
    ):
        stream = cut.add_stream_from_template(whole.streams.video[0])
        for packet in filter(lambda packet: packet.size, whole.demux()):
            early = int(5 / 30 / packet.time_base)
            packet.pts, packet.dts, packet.stream = packet.pts - early, packet.dts - early, stream
            cut.mux(packet)
    assert number_of(next(read(tmp_path / "b.mp4", False))) == 5
    assert assert_as_on_the_cpu(tmp_path / "b.mp4")[-1]
    assert not fall_backs()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.mp4", {"rotation": 90}),
        ("a.mp4", {"mirrored": True}),
        ("a.mp4", {"pixel_aspect": 2}),
        ("a.mp4", {"pixels": "yuv420p10le"}),
        ("a.mp4", {"pixels": "yuv444p"}),
        ("a.mkv", {"codec": "mjpeg", "pixels": "yuvj420p", "full_range": True}),
        ("a.avi", {}),
        ("a.h264", {}),
    ],
    ids=str,
)
def test_what_needs_the_cpu_never_starts_the_hardware(nvdec, fall_backs, tmp_path, name, options):
    started = nvdec()
    assert not any(assert_as_on_the_cpu(save_clip(tmp_path / name, colourful(), **options)))
    assert not started + fall_backs()


@pytest.mark.parametrize("codec", ["libx264", "libx265"])  # the second has open GOPs
@pytest.mark.parametrize("packet", [0, 12, 15, 16, 17, 29, 44, 45])
def test_no_frame_is_lost_or_repeated_when_nvdec_fails(nvdec, fall_backs, tmp_path, codec, packet):
    nvdec(fails_at_packet=packet)
    sides = assert_as_on_the_cpu(save_numbered(tmp_path / "a.mp4", count=45, codec=codec))
    assert (len(sides), any(sides), sides[-1]) == (45, packet > 0, False)
    assert len(fall_backs()) == 1


@pytest.mark.parametrize(
    "fault", [{"loses_picture": 70}, {"fails_at_picture": 70}, {"refuses_egl": True}], ids=str
)
def test_no_frame_is_lost_or_repeated_when_a_jetson_fails(board, fall_backs, tmp_path, fault):
    board(**fault)
    sides = assert_as_on_the_cpu(save_numbered(tmp_path / "a.mp4"))
    assert (any(sides), sides[-1]) == ("refuses_egl" not in fault, False)
    assert len(fall_backs()) == 1


@pytest.mark.parametrize(
    ("fault", "cause"), [("swaps_colours", "differs from the same frame"), ("unsupported", "does not take")]
)
def test_a_decoder_in_doubt_gives_no_frame_and_is_named_once(nvdec, fall_backs, tmp_path, fault, cause):
    nvdec(**{fault: True})
    for name in ("a.mp4", "b.mp4"):
        assert not any(assert_as_on_the_cpu(save_clip(tmp_path / name, colourful())))
    (warning,) = fall_backs()
    assert cause in warning


def test_a_decoder_may_leave_out_the_first_pictures(nvdec, fall_backs, tmp_path):
    nvdec(leaves_out=3)
    assert assert_as_on_the_cpu(save_numbered(tmp_path / "a.mp4", count=30))[-1]
    assert not fall_backs()


def test_a_blank_start_proves_nothing(nvdec, fall_backs, tmp_path):
    nvdec(swaps_colours=True)
    with av.open(str(tmp_path / "a.mp4"), "w") as clip:
        stream = clip.add_stream("libx264", rate=10, width=64, height=48)
        for number in range(40):
            clip.mux(stream.encode(av.VideoFrame.from_ndarray(colourful() * (number > 25), "rgb24")))
        clip.mux(stream.encode(None))
    assert not any(assert_as_on_the_cpu(tmp_path / "a.mp4"))
    assert len(fall_backs()) == 1


def test_ffmpeg_itself_finds_no_nvdec_in_the_simulation_and_the_cause_is_named(
    simulated_gpu, fall_backs, tmp_path
):
    assert not any(assert_as_on_the_cpu(save_clip(tmp_path / "a.mp4", colourful())))
    (warning,) = fall_backs()
    assert "libnvcuvid" in warning
    assert "not permitted" not in warning


def test_a_file_that_is_cut_short_is_still_reported(machine, tmp_path):
    path = save_numbered(tmp_path / "a.mp4", movflags="faststart")
    path.write_bytes(path.read_bytes()[:-400])
    with pytest.raises(InputError, match="cut short"):
        list(read(path))


def test_a_program_that_keeps_every_frame_leaves_room_on_the_gpu(simulated_gpu, nvdec, monkeypatch, tmp_path):
    nvdec()
    frame_bytes = 512 * 96
    monkeypatch.setattr(
        transfers, "_DECODERS_SHARE", 10 * frame_bytes / transfers.frame_pool().device.memory_bytes
    )
    kept = list(read(save_numbered(tmp_path / "a.mp4")))
    assert 5 < sum(frame.on_device for frame in kept) <= 10
    assert list(map(number_of, kept)) == list(range(90))


def test_an_rtsp_camera_goes_over_to_nvdec_and_comes_back_without_reconnecting(nvdec, rig, fall_backs):
    started = nvdec()
    feed = rig.feed(rig.camera(numbered, fps=30).start().url, on_gpu=True)
    while not (frame := take(feed)[0]).on_device:
        assert not fall_backs()
    assert feed.path == "PyAV, h264 decoded by NVDEC, on the GPU"
    numbers = [number_of(frame), *map(number_of, take(feed, 3))]
    started[0].fail_soon()
    while (frame := take(feed)[0]).on_device:
        numbers.append(number_of(frame))
    numbers.append(number_of(frame))
    assert numbers == sorted(set(numbers))
    assert (feed.path, feed.reconnects, len(fall_backs())) == ("PyAV, h264 decoded on the CPU", 0, 1)
