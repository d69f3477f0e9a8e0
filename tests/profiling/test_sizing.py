"""Playing a clip as cameras, the search for their number, and what the alternatives are said to change."""

import json
import math
import threading
import time

import av
import numpy as np
import pytest

import edge_yolo
from edge_yolo import Detections, InputError
from edge_yolo.backends.cpu.backend import CpuBackend
from edge_yolo.media.sources import Source
from edge_yolo.profiling import service, sizing
from edge_yolo.profiling.alternatives import agreement
from edge_yolo.profiling.clip import Clip
from edge_yolo.profiling.loopback import RtspServer
from tests.backends.backends import small_model_path
from tests.clips import luma_number, number_of, numbers_in, save_clip, save_numbered
from tests.media.gpu.conftest import board, nvdec  # noqa: F401
from tests.server_fixtures import take
from tests.simgpu.video.nvmm import BOARDS
from tests.squares import picture, save_model


@pytest.fixture(autouse=True)
def short_trials(monkeypatch):
    monkeypatch.setattr(sizing, "SHORT_TRIAL_S", 1)
    monkeypatch.setattr(sizing, "LONG_TRIAL_S", 1.5)
    monkeypatch.setattr(service, "_SETTLE_S", 0.3)


@pytest.fixture
def still(tmp_path):
    """A model, and three seconds of a square that stands still."""
    clip = save_clip(tmp_path / "clip.mp4", picture((0, 2, 1)), range(0, 3000, 100))
    return save_model(tmp_path / "m.onnx"), clip


@pytest.mark.parametrize("guess", [0, 1, 7, 40, 500])
def test_the_search_ends_near_the_truth_in_few_trials(guess):
    for truth in range(135):
        tried = []
        found = sizing.most_that_hold(lambda n, t=truth, at=tried: at.append(n) or n <= t, guess, 128)
        assert min(truth, 128) / 1.05 <= found <= truth
        assert len(tried) == len(set(tried)) <= (3 if truth == guess < 20 else 13)
        assert found in tried or not found
    assert sizing.most_that_hold(pytest.fail, guess, 0) == 0


@pytest.mark.parametrize(
    ("name", "codec", "recoded"),
    [("a.mp4", "libx264", False), ("a.mkv", "libx265", False), ("a.avi", "mjpeg", True)],
)
def test_a_played_clip_shows_every_frame_in_order_round_and_round(rig, name, codec, recoded):
    clip = Clip.read(Source(str(save_numbered(rig.folder / name, count=30, codec=codec)), "video"))
    assert (clip.recoded, round(clip.own_fps)) == (recoded, 30)
    assert numbers_in(clip.save(rig.folder / "a.ts", 10)) == list(range(30))
    with av.open(rig.keep(RtspServer(clip, 200)).url(3), options={"rtsp_transport": "tcp"}) as camera:
        pictures = camera.decode(video=0)
        numbers = [luma_number(next(pictures).to_ndarray(format="gray")) for _ in range(80)][10:]
    assert numbers == [(numbers[0] + at) % 30 for at in range(70)]


@pytest.mark.parametrize("codec", ["libx264", "libx265"])
def test_pictures_larger_than_a_packet_arrive_whole(rig, codec):
    noise = np.random.default_rng(0).integers(0, 256, (192, 256, 3), np.uint8)
    path = save_clip(rig.folder / "a.mp4", noise, range(0, 300, 100), codec)
    clip = Clip.read(Source(str(path), "video"))
    assert len(clip.pictures[0].content) > 5000
    server = rig.keep(RtspServer(clip, 100))
    with av.open(server.url(0), options={"rtsp_transport": "tcp"}) as camera, av.open(path) as file:
        received = next(camera.decode(video=0)).to_ndarray()
        assert any(np.array_equal(received, stored.to_ndarray()) for stored in file.decode(video=0))
    with pytest.raises(av.HTTPNotFoundError):
        av.open(f"rtsp://{server.host}/guess/0", options={"rtsp_transport": "tcp"})


@pytest.mark.servers
def test_jetsons_pipeline_reads_a_played_clip(rig, board):  # noqa: F811
    board(**BOARDS["orin"])
    clip = Clip.read(Source(str(save_numbered(rig.folder / "a.mp4", count=30)), "video"))
    feed = rig.feed(rig.keep(RtspServer(clip, 30)).url(0), on_gpu=True)
    frames = take(feed, 40)
    assert frames[-1].on_device and "GStreamer" in feed.path
    assert len({number_of(frame) for frame in frames}) > 10


def test_auto_finds_what_a_detector_of_known_cost_carries(still, monkeypatch):
    """One camera at 4 fps needs 0.64 s of it each second, and two would need 1.28 s."""
    real, alone = CpuBackend._run, threading.Lock()

    def slow(*arguments, **keywords):
        with alone:
            time.sleep(0.16)
        return real(*arguments, **keywords)

    model, clip = still
    monkeypatch.setattr(CpuBackend, "_run", slow)
    monkeypatch.setattr(sizing, "SHORT_TRIAL_S", 1.5)
    save_clip(clip, picture((0, 2, 1)), range(0, 400, 100))
    figures = edge_yolo.profile(model, clip, cameras="auto", pace=4, duration=1, backend="cpu").figures
    assert (figures.cameras, figures.camera_count, figures.sizing.at_least) == (1, 1, False)
    assert any(at.cameras == 2 and at.dropped_share > 0.01 for at in figures.sizing.trials)


def test_a_count_that_holds_is_reported_with_what_each_change_buys(edge_yolo, still, tmp_path):
    flags = ["--cameras", 2, "--pace", 3, "--duration", 1, "--backend", "cpu"]
    done = edge_yolo("profile", *still, *flags, "--json", tmp_path / "a.json", "--html", tmp_path / "a.html")
    figures = json.loads((tmp_path / "a.json").read_text())
    assert (done.status, figures["cameras"], figures["sizing"]["at_least"]) == (0, 2, True)
    assert all(camera["inferred"] for camera in figures["service"]["cameras"])
    assert {"tracking", "detector", "receiving and decoding"} <= set(figures["service"]["cpu_cores"])
    fps, motion, batch, imgsz = figures["sizing"]["alternatives"]
    # Ten seconds at this pace: one inference a second, or one every two while nothing moves.
    assert (fps["change"], fps["inferred_share"], motion["inferred_share"]) == ("fps: 1", 0.333, 0.167)
    assert (figures["sizing"]["tracks"], fps["tracks"], motion["tracks"]) == (1, 1, 1)
    assert "CPU" in batch["note"] and "one size" in imgsz["note"]
    for text in (done.out, (tmp_path / "a.html").read_text()):
        assert "carries at least 2 such cameras" in text and "cameras, estimated" in text


def test_frames_that_the_decoder_never_reaches_count_as_dropped(still, monkeypatch):
    from edge_yolo.media.cameras.intake import Intake

    real = Intake.packet
    monkeypatch.setattr(Intake, "packet", lambda *arguments: time.sleep(0.1) or real(*arguments))
    figures = edge_yolo.profile(*still, cameras=1, pace=25, duration=1, backend="cpu").figures
    assert figures.cameras == 0 and figures.dropped > figures.frames


def test_on_a_gpu_clips_are_decoded_there(simulated_gpu, nvdec, tmp_path):  # noqa: F811
    nvdec()
    clip = save_numbered(tmp_path / "a.mp4", count=10)
    gpu = {"backend": "tensorrt", "precision": "fp32"}
    assert (
        "upload"
        not in edge_yolo.profile(
            save_model(tmp_path / "m.onnx"), save_numbered(tmp_path / "b.mp4"), frames=2, **gpu
        ).stages
    )
    figures = edge_yolo.profile(small_model_path(), clip, cameras=2, pace=2, duration=1, **gpu).figures
    assert all("NVDEC" in camera.path for camera in figures.service.cameras)
    batch, imgsz = figures.sizing.alternatives[2:]
    assert (figures.setup.batch, batch.change) == (2, "--batch 1") and batch.speed_up and imgsz.speed_up


def test_agreement_is_idf1():
    def tracks(*ids):
        box, one = np.float32([[0, 0, 9, 9]]), np.ones(1, np.float32)
        return {
            frame: Detections(box, one, np.zeros(1, int), ("a",), tracker_id=np.array([number]))
            for frame, number in enumerate(ids)
        }

    assert agreement(tracks(1, 1, 1, 1), tracks(7, 7)) == 1
    assert agreement(tracks(1, 1, 1, 1), tracks(1, 2, 2, 2)) == 0.75
    assert agreement(tracks(1, 1), {0: tracks(1)[0], 1: tracks(1)[0][:0]}) == 0.667
    assert agreement({}, {}) is None


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        *(({"cameras": bad}, "or auto") for bad in (0, 2.5, "many", True, 129, math.nan)),
        ({"cameras": 1, "fps": 0}, "fps"),
        ({"cameras": 1, "duration": -1}, "seconds above 0"),
        ({"cameras": 1, "sources": "demo://live"}, "one video file"),
        ({"fps": 3}, "only with cameras"),
    ],
)
def test_what_cannot_be_played_is_refused(keywords, message):
    with pytest.raises(InputError, match=message):
        edge_yolo.profile("demo", **keywords)
