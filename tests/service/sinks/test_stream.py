import json
import threading
import time
from contextlib import closing, suppress
from itertools import islice, pairwise
from types import SimpleNamespace
from urllib.parse import quote

import av
import pytest

from edge_yolo import Frame, InputError, Pipeline, Result
from edge_yolo.media.encoding import encoder, rtsp
from edge_yolo.service import health
from edge_yolo.service.config import CameraConfig
from edge_yolo.service.sinks import stream
from edge_yolo.service.sinks.stream import StreamSink
from edge_yolo.system import machine
from tests.clips import save_clip
from tests.media.encoding.jetson_encoder import jetson_encoder
from tests.servers import PATIENCE_S, Server, _hashed, find_program, free_port, self_signed, until
from tests.streaming.doubles import PASSWORD, PASSWORD_PIECES, HandFeed, boxes, number_in, numbered, site_of

pytestmark = pytest.mark.servers


class Mediamtx(Server):
    """Anyone may read. With a `password`, only admin may publish."""

    def __init__(self, folder, password=None, tls=None, paths=("all_others",)):
        super().__init__()
        self.url, hls, secure = (f"127.0.0.1:{port}" for port in (self.port, free_port(), free_port()))
        publisher = {"user": "admin", "pass": _hashed(password)} if password else {"user": "any"}
        config = {
            **dict.fromkeys(("rtmp", "webrtc", "srt", "api", "metrics", "pprof", "playback"), False),
            "rtspAddress": self.url,
            "rtspTransports": ["tcp"],
            "hlsAddress": hls,
            "hlsVariant": "fmp4",
            "readTimeout": "2s",
            "authInternalUsers": [
                {"user": "any", "permissions": [{"action": "read"}]},
                {**publisher, "permissions": [{"action": "publish"}]},
            ],
            "paths": {path: {} for path in paths},
        }
        if tls:
            config |= {"rtspEncryption": "optional", "rtspsAddress": secure}
            config |= {"rtspServerCert": str(tls[0]), "rtspServerKey": str(tls[1])}
        self.url, self.hls_url, self.secure_url = f"rtsp://{self.url}", f"http://{hls}", f"rtsps://{secure}"
        (folder / "server.yml").write_text(json.dumps(config))
        self.command = [find_program("mediamtx"), str(folder / "server.yml")]


class Cameras:
    """Numbered pictures into a sink, twenty a second."""

    def __init__(self, sink, *names, site=None):
        self.sink, self.names, self.number, self.zero, self.paused = sink, names, 0, 0, False
        self.longest_pause_s, self._stopping = 0, threading.Event()
        sink.open(self._stopping)
        sink.watch(site or site_of(*map(HandFeed, names)))
        for outlet in sink.outlets:
            outlet.persistent = True
        self.outlet, self._thread = sink.outlets[0], threading.Thread(target=self._run)
        self._thread.start()

    def _run(self):
        last_s = time.monotonic()
        while not self._stopping.wait(0.05):
            self.longest_pause_s = max(self.longest_pause_s, -last_s + (last_s := time.monotonic()))
            self.number += 1
            for at, name in enumerate(() if self.paused else self.names):
                frame = Frame((numbered(self.number + 2048 * at),), time_s=(self.number - self.zero) / 20)
                self.sink.add(Result(frame, boxes(), 1.0, timestamp=0, camera=name))

    def cause(self, outlet=None):
        return until(lambda: (outlet or self.outlet).fault, "A fault").cause

    def close(self):
        self._stopping.set()
        self._thread.join()
        self.sink.drain()


@pytest.fixture
def start(rig, monkeypatch):
    rig.needs(programs=["mediamtx"])
    monkeypatch.setattr(health, "HOLD_S", 0)
    monkeypatch.setattr(stream, "LONGEST_WAIT_S", 1.0)
    return SimpleNamespace(
        server=lambda **how: rig.keep(Mediamtx(rig.folder, **how)).start(),
        cameras=lambda sink, *names, **how: rig.keep(Cameras(sink, *names, **how)),
    )


def opened(url):
    def attempt():
        try:
            options = {"rtsp_transport": "tcp", "analyzeduration": "1", "fpsprobesize": "0"}
            return av.open(url, timeout=PATIENCE_S, options=options)
        except av.FFmpegError:
            time.sleep(0.1)

    return until(attempt, url)


def seen(frames):
    grey = [(frame, SimpleNamespace(planes=[frame.to_ndarray(format="gray")])) for frame in frames]
    return [(number_in(at), frame.time, frame.key_frame, frame.pict_type) for frame, at in grey]


def watch(url, count=5):
    """Each frame's number, time, whether it is a key frame, and its type."""
    with closing(opened(url)) as video:
        return seen(islice(video.decode(video=0), count))


@pytest.mark.parametrize("on_jetson", [False, True])
def test_it_is_read_back_over_rtsp_and_hls_across_a_restart_of_the_server(
    start, request, monkeypatch, on_jetson
):
    if on_jetson:
        rig = request.getfixturevalue("rig")
        board = rig._stack.enter_context(jetson_encoder(rig.gstreamer()))
        monkeypatch.setattr(machine, "is_jetson", lambda: True)
        encoder._passes_trial.cache_clear()
    server = start.server()
    cameras = start.cameras(StreamSink(f"{server.url}/{{camera}}"), "gate")
    for restarted in (False, True):
        began = cameras.number
        for url, count in ((f"{server.url}/gate", 45), (f"{server.hls_url}/gate/index.m3u8", 10))[
            : 2 - on_jetson
        ]:
            numbers, times, keys, types = zip(*watch(url, count), strict=True)
            assert began <= numbers[0] < numbers[-1] <= cameras.number
            for (a, b), (a_s, b_s) in zip(pairwise(numbers[1:]), pairwise(times[1:]), strict=True):
                assert b_s - a_s == pytest.approx((b - a) / 20, abs=0.002)
            assert sum(keys) >= count // 20
            assert av.video.frame.PictureType.B not in types
        assert cameras.outlet.working
        if not restarted:
            server.kill()
            assert f"{server.url}/gate" in cameras.cause()
            server.start()
    assert not on_jetson or board.frames > 90


def test_names_stay_text_and_cameras_come_and_go(start):
    server, names = start.server(), ("../a b?x=1#{camera}", "門")
    cameras = start.cameras(StreamSink(f"{server.url}/site/{{camera}}"), *names)
    assert watch(f"{server.url}/site/a-b-x-1-camera")[0][0] < 2048
    assert watch(f"{server.url}/site/--E9--96--80")[0][0] > 2048
    cameras.sink.watch(site_of(HandFeed(names[0])))
    assert len(cameras.sink.outlets) == 1
    with closing(opened(f"{server.url}/site/a-b-x-1-camera")) as video:
        frames = video.decode(video=0)
        before = seen(islice(frames, 2))
        cameras.zero = replaced = cameras.number
        while before[-1][0] < replaced + 10:
            before += seen(islice(frames, 1))
    assert all(b[1] - a[1] > 0.04 for a, b in pairwise(before[-5:]))
    with pytest.raises(av.HTTPNotFoundError):
        av.open(f"{server.url}/site/--E9--96--80", options={"rtsp_transport": "tcp"})


def test_a_password_works_and_is_never_shown(start, caplog):
    server = start.server(password=PASSWORD)
    login = server.url.replace("//", f"//admin:{quote(PASSWORD, safe='')}@")
    start.cameras(StreamSink(f"{login}/{{camera}}"), "a")
    start.cameras(StreamSink(f"{server.url}/{{camera}}", "admin", PASSWORD), "b")
    wrong = start.cameras(StreamSink(f"{server.url}/{{camera}}?jwt=Zq7", "admin", f"{PASSWORD}!"), "c")
    assert watch(f"{server.url}/a")
    assert watch(f"{server.url}/b")
    assert "refused the login" in wrong.cause()
    assert not any(piece in caplog.text + wrong.cause() for piece in PASSWORD_PIECES)


def test_a_certificate_is_verified(start, rig, monkeypatch):
    tls = self_signed(rig.folder / "server.pem")
    server = start.server(tls=tls)
    cameras = start.cameras(StreamSink(f"{server.secure_url}/{{camera}}"), "a")
    assert "TLS failed" in cameras.cause()
    monkeypatch.setenv("SSL_CERT_FILE", str(tls[0]))
    assert watch(f"{server.url}/a")


def test_a_frozen_server_holds_up_nothing_else(start, monkeypatch):
    monkeypatch.setattr(rtsp, "TIMEOUT_S", 3.0)
    server = start.server()
    server.freeze()
    cameras = start.cameras(StreamSink(f"{server.url}/{{camera}}"), "a")
    assert "no answer" in cameras.cause()
    assert cameras.longest_pause_s < 2.5
    server.thaw()
    assert watch(f"{server.url}/a")


def test_a_cameras_outage_is_no_fault_of_the_stream(start, monkeypatch, caplog):
    monkeypatch.setattr(stream, "IDLE_S", 1.0)
    server = start.server()
    cameras = start.cameras(StreamSink(f"{server.url}/{{camera}}"), "a")
    with closing(opened(f"{server.url}/a")) as video, suppress(av.FFmpegError):
        cameras.paused = True
        list(video.demux())  # until the server gives the publisher up
    cameras.paused = False
    assert watch(f"{server.url}/a")
    assert "failing" not in caplog.text


def test_a_path_that_is_taken_or_refused_is_told(start):
    server = start.server(paths=["one", "a"])
    shared = start.cameras(StreamSink(f"{server.url}/one"), "a", "b")
    assert "is the stream of a. Put {camera}" in shared.cause(shared.sink.outlets[1])
    assert all(number < 2048 for number, *_ in watch(f"{server.url}/one"))
    source = CameraConfig(name="a", source=f"rtsp://u:p@localhost:{server.port}/a")
    site = site_of(HandFeed("a"))._replace(cameras={"a": source})
    assert (
        "is the source of a" in start.cameras(StreamSink(f"{server.url}/{{camera}}"), "a", site=site).cause()
    )
    assert "does not take this path" in start.cameras(StreamSink(f"{server.url}/other"), "a").cause()


@pytest.mark.parametrize(
    "url",
    [
        "http://127.0.0.1/{camera}",
        "rtsp://127.0.0.1",
        "rtsp://{camera}/a",
        "rtsp://a:Zq7@127.0.0.1/{name}",
        "a:Zq7@b",
    ],
)
def test_a_wrong_url_is_refused_and_not_repeated(url):
    with pytest.raises(InputError) as error:
        StreamSink(url)
    assert "Zq7" not in str(error.value)


def test_a_pipeline_of_files_is_streamed_whole_at_its_own_speed(start, rig):
    server = start.server()
    save_clip(rig.folder / "in.mp4", numbered(5), range(0, 4000, 100))
    sinks = {"stream": {"url": f"{server.url}/{{camera}}"}}
    with Pipeline(
        "m.onnx", [{"name": "a", "source": "in.mp4"}], detector={"backend": "cpu"}, sinks=sinks
    ) as it:
        began_s, running = time.monotonic(), threading.Thread(target=it.run)
        running.start()
        assert [number for number, *_ in watch(f"{server.url}/a", 3)] == [5] * 3
        running.join()
    assert time.monotonic() - began_s > 3.9
