"""What real cameras do, played by servers on loopback."""

import itertools
import threading
import time
from contextlib import closing

import av
import numpy as np
import pytest

from edge_yolo import InputError
from edge_yolo.media.cameras import gstreamer, intake, pyav
from edge_yolo.media.cameras.camera import CameraLost, parse_camera
from tests.clips import encoder_parameters, number_of, save_numbered
from tests.server_fixtures import take
from tests.servers import until
from tests.streaming.doubles import bgr, numbered

pytestmark = pytest.mark.servers

MD5 = 'Digest realm="camera", nonce="1234"'
SHA_256 = f"{MD5}, algorithm=SHA-256"


def test_fps_thins_a_camera_changes_while_it_runs_and_converts_only_what_is_used(
    rig, either_machine, monkeypatch
):
    made = []
    for owner, name in ((pyav, "as_frame"), (gstreamer.GstCapture, "_as_frame")):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given, original=original: made.append(1) or original(*given))
    feed = rig.feed(rig.camera(numbered, fps=20).start().url, fps=5)
    first, *_, last = take(feed, 9)
    assert last.time_s - first.time_s >= 8 / 5
    assert last.index - first.index == number_of(last) - number_of(first) >= 16
    assert len(made) <= feed.captured + 1 < feed.skipped
    feed.fps = None
    take(feed)
    skipped = feed.skipped
    take(feed, 3)
    assert feed.skipped == skipped


def test_live_frames_average_fps_through_jitter(monkeypatch):
    for rate, fps, expected in ((15, 3, 3), (25, 10, 10), (15, 15, 15), (10, 30, 10), (30, 0.2, 0.2)):
        gate, jitter = (
            intake.Intake(intake.Sampler(fps)),
            np.random.default_rng(0).uniform(0, 0.02, 100 * rate),
        )
        times_s = np.arange(100 * rate) / rate + jitter
        used = 0
        for gate.clock in (lambda at_s=at_s: at_s for at_s in times_s):
            used += gate.picture(None, recorded=False) is not None
        assert used == pytest.approx(100 * expected, abs=1)


def test_a_slow_fps_is_no_outage_and_a_real_one_is_still_seen(rig, either_machine):
    camera = rig.camera(fps=20).start()
    feed, states = rig.feed(camera.url, fps=0.01, timeout_s=1.5), []
    take(feed)
    feed.listeners.append(lambda name, state, reason: states.append(state))
    until(lambda: feed.skipped > 45)
    assert (states, feed.captured) == ([], 1)
    camera.freeze()
    until(lambda: states)
    camera.thaw()
    until(lambda: states[:2] == ["down", "up"])


def test_a_recording_over_http_is_thinned_by_its_own_time(rig, either_machine):
    save_numbered(rig.folder / "c.mp4", movflags="faststart")
    feed = rig.feed(f"{rig.web_camera(bgr()).url}/c.mp4", fps=2)
    assert [(frame.index, number_of(frame)) for frame in take(feed, 6)] == [(n, n) for n in range(0, 90, 15)]
    until(lambda: feed.state == "ended")


def test_an_error_in_on_state_is_the_callers_and_no_fault_of_the_camera(detector, caplog):
    with pytest.raises(ZeroDivisionError):
        list(itertools.islice(detector.stream("demo://live?size=96x64", on_state=lambda *_: 1 / 0), 50))
    assert "is down" not in caplog.text


def test_thin_mjpeg_that_never_ends_starts(rig, either_machine):
    assert number_of(take(rig.feed(f"{rig.web_camera(numbered(5)).url}/endless"))[0]) == 5


@pytest.mark.parametrize("challenges", [[MD5], [SHA_256], [MD5, SHA_256], ['Basic realm="camera"']])
def test_a_refused_login_is_tried_once_and_then_not_for_minutes(rig, either_machine, challenges):
    camera = rig.relay(challenges=challenges)
    feed = rig.feed(camera.url.replace("//", "//admin:wrong@"))
    until(lambda: feed.state == "down")
    time.sleep(0.4)  # longer than the first pause after any other failure
    assert sum("Authorization:" in request for request in camera.requests) <= 1
    assert all(words in feed.reason for words in ("login was refused", "2 minutes", "MD5 alone"))


def test_a_reader_that_falls_behind_gets_the_newest_frame(rig, jetson):
    camera = rig.camera(numbered, fps=20).start()
    with closing(gstreamer.GstCapture(parse_camera(camera.url)).frames(threading.Event())) as frames:
        first = number_of(next(frames))
        until(lambda: len(camera.sent_s) > first + 25)
        later = next(frames)
    assert number_of(later) > first + 12
    assert later.index == number_of(later) - first


def test_a_gstreamer_decoder_that_cannot_keep_up_gives_up_rather_than_lag(rig, jetson, monkeypatch):
    monkeypatch.setattr(intake.Intake, "packet", lambda *_: not time.sleep(0.3))
    feed = rig.feed(rig.camera(fps=20).start().url, timeout_s=1.5)
    until(lambda: "decoding fell 1.5 s behind" in feed.reason)


@pytest.mark.parametrize("transport", [None, "udp"])
def test_a_camera_that_refuses_tcp_is_read_over_udp(rig, either_machine, transport):
    feed = rig.feed(rig.camera(numbered, udp=True).start().url, transport=transport)
    first, second = take(feed, 2)
    assert number_of(second) > number_of(first)


@pytest.mark.parametrize(
    ("source", "transport"), [("rtsps://localhost/1", "udp"), ("0", "tcp"), ("rtsp://localhost", "x")]
)
def test_a_transport_that_cannot_be_is_refused(rig, source, transport):
    with pytest.raises(InputError, match="transport"):
        rig.feed(source, transport=transport)


def test_a_camera_that_is_slower_to_answer_than_to_send_works_and_its_sound_is_left(rig, either_machine):
    relay = rig.relay(rig.camera(sound=True).start(), delay_s=1.3)
    take(rig.feed(relay.url, timeout_s=1))
    assert sum(request.startswith("SETUP") for request in relay.requests) == 1


@pytest.mark.parametrize("codec", ["libx264", "libx265"])
def test_intra_refresh_gives_whole_pictures(rig, either_machine, monkeypatch, codec):
    monkeypatch.setattr(intake, "KEY_FRAME_WAIT_S", 1.5)
    encoding = encoder_parameters(codec, "intra-refresh=1:scenecut=0")
    picture = np.hstack([numbered(0b101100111010)] * 2)
    camera = rig.camera(lambda number: picture, fps=20, codec=codec, encoding=encoding).start()
    assert np.abs(take(rig.feed(camera.url))[0].bgr() - picture.astype(int)).mean() < 8


@pytest.mark.parametrize("digest", [False, True])
def test_a_snapshot_address_is_a_camera_that_stays_up(rig, either_machine, caplog, digest):
    server = rig.web_camera(numbered(1), login="admin:se cret", digest=digest)
    feed = rig.feed(server.url.replace("//", "//admin:se cret@") + "/snapshot")
    assert number_of(take(feed, 2)[1]) == 1
    server.jpeg = rig.web_camera(numbered(2)).jpeg
    until(lambda: number_of(take(feed)[0]) == 2)
    assert (feed.reconnects, "is down" in caplog.text) == (0, False)
    server.login = "admin:another"
    until(lambda: "login was refused" in feed.reason)
    assert server.refusals == 1


def test_a_wrong_password_over_http_is_tried_once(rig, either_machine):
    server = rig.web_camera(bgr(), login="admin:right", digest=True)
    feed = rig.feed(server.url.replace("//", "//admin:wrong@") + "/snapshot")
    until(lambda: "login was refused" in feed.reason)
    assert server.refusals == 1


@pytest.mark.parametrize("ended", [False, True])
def test_hls_comes_at_its_own_pace_or_as_a_recording(rig, either_machine, ended):
    save_numbered(rig.folder / "a.ts", 45, rate=15)
    lines = ["#EXTM3U", "#EXT-X-TARGETDURATION:3", "#EXTINF:3,", "a.ts", *["#EXT-X-ENDLIST"] * ended, ""]
    (rig.folder / "a.m3u8").write_text("\n".join(lines))
    first, *_, last = take(rig.feed(f"{rig.web_camera(bgr()).url}/a.m3u8"), 12)
    assert last.time_s - first.time_s > 0.5
    assert not ended or (number_of(first), number_of(last)) == (0, 11)


def test_a_stored_picture_is_read_once(rig, either_machine, detector):
    server = rig.web_camera(bgr((0, 2, 1)))
    (rig.folder / "a.jpg").write_bytes(server.jpeg)
    (result,) = detector.stream(f"{server.url}/a.jpg")
    assert (result.detections.labels, result.frame.index, result.timestamp) == (["red"], 0, None)


def test_each_new_reason_for_being_down_is_logged_once(rig, caplog):
    camera = rig.camera().start()
    feed = rig.feed(camera.url)
    take(feed)
    camera.kill()
    until(lambda: "refused" in caplog.text)
    time.sleep(0.6)
    assert caplog.text.count("refused") == 1


def test_caps_that_cannot_be_met_are_named_as_the_cause(rig, gst):
    url = rig.web_camera(bgr()).url
    source = f"gst://souphttpsrc location={url}/endless ! multipartdemux ! jpegdec ! video/x-raw,width=7"
    with pytest.raises(CameraLost, match="size, rate or format"):
        next(gstreamer.GstCapture(parse_camera(source)).frames(threading.Event()))


def test_a_change_of_size_within_a_connection_starts_nvvidconv_afresh(rig, jetson):
    server = rig.web_camera(numbered(1))
    feed = rig.feed(f"{server.url}/endless")
    take(feed)
    server.jpeg = rig.web_camera(numbered(1).repeat(2, axis=0)).jpeg
    until(lambda: take(feed)[0].size == (128, 96))
    assert feed.reconnects == 1


def test_a_busy_decoder_moves_to_several_cores_and_loses_no_frame(tmp_path, monkeypatch):
    monkeypatch.setattr(pyav, "usable_cores", lambda: 2)
    for window_s, threads in ((99, 1), (0, 2)):
        monkeypatch.setattr(pyav, "_BUSY_WINDOW_S", window_s)
        monkeypatch.setattr(pyav, "_BUSY_SHARE", 0)
        with av.open(save_numbered(tmp_path / "a.mp4")) as clip:
            decoder = pyav._Decoder(clip.streams.video[0])
            stamps = [picture.pts for packet in clip.demux() for picture in decoder.decode(packet)]
            assert (decoder.threads, len(stamps), sorted(stamps)) == (threads, 90, stamps)
