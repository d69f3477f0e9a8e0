import subprocess
import sys
from types import SimpleNamespace

import av
import numpy as np
import pytest

from edge_yolo.media.encoding import encoder, jetson
from edge_yolo.media.encoding.encoder import Encoder
from edge_yolo.media.video_writer import VideoWriter, written_by_us
from edge_yolo.system import machine
from tests.clips import colourful, play
from tests.media.encoding.jetson_encoder import jetson_encoder
from tests.streaming.doubles import number_in, numbered

TIMES_MS = [number * 100 + number % 3 * 20 for number in range(30)]


@pytest.fixture(autouse=True)
def dev(tmp_path, monkeypatch):
    """Of a machine on which nothing has been tried yet."""
    monkeypatch.setattr(machine, "ROOT", tmp_path)
    monkeypatch.setattr(jetson, "PATIENCE_S", 1.0)
    (tmp_path / "dev").mkdir()
    encoder._passes_trial.cache_clear()
    encoder._fall_back.cache_clear()
    return tmp_path / "dev"


@pytest.fixture
def board(gst, dev):
    (dev / "nvmap").touch()
    with jetson_encoder(gst) as it:
        yield it
    assert it.open_sessions == 0


def write_and_check(path, **how):
    """Every frame must be there once, at its own time."""
    with VideoWriter(path, **how) as writer:
        for number, time_ms in enumerate(TIMES_MS):
            writer.write(numbered(number), time_ms / 1000)
    played = [
        (round(time_s * 1000), number_in(SimpleNamespace(planes=[rgb[..., 0]]))) for time_s, rgb in play(path)
    ]
    assert played == [(time_ms, number) for number, time_ms in enumerate(TIMES_MS)]
    assert written_by_us(path)


def test_jetsons_encoder_is_used_when_its_trial_passes(board, tmp_path, caplog):
    write_and_check(tmp_path / "a.mp4")
    write_and_check(tmp_path / "b.mp4")
    assert (len(board.sessions), board.frames) == (3, 63)
    assert board.sessions[-1] == {"bitrate": 200_000, "idrinterval": 60}
    assert caplog.messages == ["video of 96x64 is encoded by nvv4l2h264enc."]


@pytest.mark.parametrize("size", [(49, 61), (50, 66), (54, 100)])
def test_jetsons_encoder_takes_rows_of_any_length(board, tmp_path, size):
    with VideoWriter(tmp_path / "a.mp4") as writer:
        writer.write(colourful(*size)[..., ::-1], 0)
    assert board.frames == 4
    shown = play(tmp_path / "a.mp4")[0][1][: size[0], : size[1]]
    assert np.abs(shown - colourful(*size).astype(int)).mean() < 4


@pytest.mark.parametrize(
    ("faults", "cause"),
    [
        ({"fault": "no device"}, "/dev/v4l2-nvenc"),  # Orin Nano
        ({"fault": "garbled"}, "came out wrong"),
        ({"fault": "reordering"}, "came out wrong"),
        ({"fault": "stall"}, "did not give them back"),
        ({"least_side": 128}, "Failed to process"),
        ({"fault": "stall", "after": 8}, "did not give them back"),
        ({"fault": "stall", "after": 28}, "did not give them back"),
        ({"fault": "error", "after": 8}, "Failed to process"),
    ],
)
def test_a_failing_encoder_costs_no_frame_and_is_told_once(board, tmp_path, caplog, faults, cause):
    vars(board).update(faults)
    write_and_check(tmp_path / "a.mp4")
    write_and_check(tmp_path / "b.mp4")
    (warning,) = (record.message for record in caplog.records if record.levelname == "WARNING")
    assert cause in warning
    assert "encoded on the CPU" in warning


def test_a_missing_element_is_named(board, gst, tmp_path, caplog):
    gst.Registry.get().remove_feature(gst.ElementFactory.find("nvv4l2h264enc"))
    write_and_check(tmp_path / "a.mp4")
    assert 'no element "nvv4l2h264enc"' in caplog.text


def test_only_the_videos_past_the_session_limit_go_to_the_cpu(board, tmp_path):
    board.most_sessions = 1
    first = Encoder(live=True)
    first.encode(numbered(0), 0)
    write_and_check(tmp_path / "a.mp4")
    first.finish()
    assert board.frames == 4
    write_and_check(tmp_path / "b.mp4")
    assert board.frames == 34


def test_software_can_be_asked_for(board, tmp_path):
    write_and_check(tmp_path / "a.mp4", hardware=False)
    assert not board.sessions


def test_a_driver_with_no_nvenc_is_fallen_back_from(dev, tmp_path, caplog):
    if "h264_nvenc" not in av.codecs_available or machine.driver_fault() is None:
        pytest.skip("needs a PyAV with NVENC, and no NVIDIA driver")
    (dev / "nvidiactl").touch()
    write_and_check(tmp_path / "a.mp4")
    # FFmpeg reads the options before it loads the driver, and would call a wrong one an invalid argument.
    assert "h264_nvenc does not work (Operation not permitted; it needs a card with NVENC" in caplog.text


def test_a_machine_with_no_gpu_tries_and_says_nothing(tmp_path):
    script = f"""
import pathlib, sys, numpy
from edge_yolo.system import machine
machine.ROOT = pathlib.Path({str(tmp_path)!r})
from edge_yolo.media.video_writer import VideoWriter
with VideoWriter(machine.ROOT / "a.mp4") as writer:
    writer.write(numpy.zeros((64, 64, 3), "uint8"), 0)
from edge_yolo.media.encoding.encoder import _passes_trial
print("gi" in sys.modules, _passes_trial.cache_info().misses)"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("False 0\n", "")


@pytest.mark.parametrize("fps", [2, 25])
def test_live_video_has_a_key_frame_each_second_and_holds_nothing_back(fps):
    live = Encoder(live=True)
    packets = [live.encode(numbered(0), number / fps) for number in range(4 * fps)]
    assert [packet.tick / 90_000 for (packet,) in packets if packet.key] == [0, 1, 2, 3]
