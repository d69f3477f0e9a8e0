"""`profile PIPELINE.yaml`, beside a service that has the same file."""

import json
import socket
import tempfile
import threading
import time

import pytest

import edge_yolo
from edge_yolo import InputError
from edge_yolo.profiling import service
from edge_yolo.streaming.camera_feed import DemoCapture
from edge_yolo.streaming.tracking import Tracking
from tests.clips import save_clip
from tests.squares import picture, save_model

LIVE = {"name": "<b>gate", "source": "demo://live?size=160x120&fps=10"}


@pytest.fixture
def pipeline(tmp_path, monkeypatch):
    def write(*cameras, **keys):
        keys = {"version": 1, "model": "m.onnx", "detector": {"backend": "cpu"}, "cameras": cameras, **keys}
        (tmp_path / "site.yaml").write_text(json.dumps(keys, indent=1))
        return tmp_path / "site.yaml"

    monkeypatch.setattr(service, "_SETTLE_S", 0.2)
    save_model(tmp_path / "m.onnx")
    return write


@pytest.mark.servers
def test_every_sink_works_and_nothing_of_the_services_is_touched(pipeline, rig, tmp_path, monkeypatch):
    rig.needs("aiohttp", "prometheus_client", "paho")
    (tmp_path / "out.jsonl").write_text("")
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    taken = rig.keep(socket.create_server(("127.0.0.1", 0)))
    address = f"127.0.0.1:{taken.getsockname()[1]}"
    sinks = {
        "json": "out.jsonl",
        "video": {"folder": "video", "keep": 1},
        "events": {"folder": "events"},
        "mqtt": {"url": f"mqtt://me:hunter2@{address}", "homeassistant": True},
        "stream": {"url": f"rtsp://{address}/{{camera}}"},
        "serve": {"address": address},
    }
    zone = {"name": "all", "polygon": [[0, 0], [1, 0], [1, 1], [0, 1]]}
    path, before = pipeline(LIVE | {"zones": [zone]}, sinks=sinks), set(tmp_path.rglob("*"))
    result = edge_yolo.profile(path, duration=4)
    load = result.figures.service
    assert {"JSON", "MQTT", "events", "the stream of <b>gate"} <= {sink.name for sink in load.sinks}
    assert [sink for sink in load.sinks if sink.fault] == []
    assert {"tracking", "counting", "sink: MQTT"} <= set(load.cpu_cores)
    assert set(tmp_path.rglob("*")) == before and (tmp_path / "out.jsonl").read_text() == ""
    taken.setblocking(False)
    with pytest.raises(BlockingIOError):
        taken.accept()
    assert "hunter2" not in str(result.to_dict()) and "<b>" not in result.to_html()


def test_cpu_time_goes_to_the_part_that_used_it(pipeline, monkeypatch):
    burnt_s = {"tracking": 0, "receiving and decoding": 0}

    def burn(part, seconds):
        end_s = time.thread_time() + seconds
        while time.thread_time() < end_s:
            pass
        burnt_s[part] += seconds

    after, frames = Tracking.after, DemoCapture.frames
    monkeypatch.setattr(Tracking, "after", lambda *given: burn("tracking", 0.02) or after(*given))
    monkeypatch.setattr(
        DemoCapture,
        "frames",
        lambda *given: (burn("receiving and decoding", 0.01) or at for at in frames(*given)),
    )
    figures = edge_yolo.profile(pipeline(LIVE, track=True), frames=10).figures
    spent_s = {part: cores * figures.service.seconds for part, cores in figures.service.cpu_cores.items()}
    assert 0.19 < spent_s["tracking"] < 0.3 and spent_s["receiving and decoding"] > 0.08
    assert spent_s["scheduling, and handing to sinks"] < 0.1
    assert (figures.cameras, figures.camera_count, figures.frames) == (None, 1, 10)
    for thread in threading.enumerate():
        if thread.name.startswith("edge-yolo"):
            thread.join(10)
            assert not thread.is_alive()


@pytest.mark.parametrize("count", [3, 60])
def test_recordings_are_measured_to_their_end_and_print_no_results(edge_yolo, pipeline, tmp_path, count):
    save_clip(tmp_path / "a.mp4", picture((0, 2, 1)), range(0, 100 * count, 100))
    done = edge_yolo("profile", pipeline({"name": "a", "source": "a.mp4", "fps": 5}), "--json", "-")
    figures = json.loads(done.out)
    assert (done.status, figures["frames"], figures["dropped"]) == (0, 2 if count == 3 else 22, 0)
    assert "network" in figures["stages"]


def test_the_text_has_each_camera_and_no_report_replaces_the_services_log(edge_yolo, pipeline, tmp_path):
    path = pipeline(LIVE, sinks={"json": "out.jsonl"})
    done = edge_yolo("profile", path, "--frames", 2)
    assert done.status == 0 and "<b>gate" in done.out and "costliest part" in done.out
    (tmp_path / "out.jsonl").write_text("{}\n")
    for kept in (path, tmp_path / "out.jsonl"):
        assert edge_yolo("profile", path, "--json", kept, "--force").status == 2


def test_a_camera_that_goes_down_is_an_error(pipeline, monkeypatch):
    monkeypatch.setattr(DemoCapture, "frames", lambda *_: (frame for frame in ()))
    with pytest.raises(InputError, match=r"gate: the stream ended. .* every camera up"):
        edge_yolo.profile(pipeline(LIVE))


@pytest.mark.parametrize("flags", [("a.mp4",), ("--cameras", "auto"), ("--imgsz", 320), ("--pace", 5)])
def test_what_the_file_decides_is_refused_as_a_flag(edge_yolo, pipeline, flags):
    done = edge_yolo("profile", pipeline(LIVE), *flags)
    assert done.status == 2 and "does not go with a pipeline file" in done.err
