import json
import threading
import time

import pytest

from edge_yolo import InputError, Pipeline
from edge_yolo.service import health
from edge_yolo.service.sinks import sink as sinks
from edge_yolo.service.sinks.sink import Outlet
from tests.servers import fetch, free_port, until
from tests.streaming.doubles import HandFeed, json_lines, site_of

CAMERA = {"name": "belt", "source": "demo://live?fps=20&size=96x64"}
CPU = {"backend": "cpu"}


def started(rig, write, backlog=10, **options):
    outlet = Outlet("lines", write, backlog, persistent=True, **options)
    outlet.start(threading.Event())
    rig._stack.callback(outlet.end)
    return outlet


def running(rig, *cameras, **sinks):
    pipeline = rig.keep(Pipeline("m.onnx", cameras, detector=CPU, sinks=sinks))
    pipeline.seen = []
    pipeline.thread = threading.Thread(target=pipeline.seen.extend, args=[pipeline], daemon=True)
    pipeline.thread.start()
    return pipeline


def test_a_sink_that_takes_every_other_result_never_looks_well(rig, caplog):
    def write(number):
        if number % 2 == 0:
            raise InputError(f"no room for {number}.")

    outlet, began = started(rig, write), time.time()
    for number in range(6):
        outlet.put(number, lambda: False)
        until(lambda: not outlet.pending)
        assert outlet.fault.cause == f"no room for {number - number % 2}"
    assert (outlet.dropped, caplog.text.count("no room")) == (3, 1)
    assert began - 0.1 <= outlet.fault.since <= time.time()


def test_a_sink_that_hangs_or_falls_behind_is_a_fault_and_thinned_video_is_not(rig, monkeypatch):
    free = threading.Event()
    lines, video = (started(rig, lambda _: free.wait(), 1, thinning=thinning) for thinning in (False, True))
    for outlet in (lines, video) * 4:
        outlet.put("item", lambda: False)
    assert ("cannot keep up" in lines.fault.cause, video.fault, video.dropped > 0) == (True, None, True)
    monkeypatch.setattr(sinks, "STUCK_S", 0)
    until(lambda: video.fault)
    free.set()
    until(lambda: video.working)


def test_a_camera_is_faulty_since_its_last_result(monkeypatch):
    cameras, feed, now_s = health.CameraHealth(), HandFeed("cam"), time.monotonic()
    site = site_of(feed)
    cameras.watch(site.feeds, site.cameras)
    assert not cameras.faults()
    monkeypatch.setattr(health.time, "monotonic", lambda: now_s + 100)
    assert "no results" in cameras.faults()[0].cause
    feed.state, feed.reason = "down", "unplugged"
    assert cameras.faults() == [("camera", "cam", "unplugged", pytest.approx(time.time() - 100, abs=5))]
    cameras.watch([], {})
    assert not cameras.faults()


@pytest.mark.servers
def test_json_on_a_full_disk_fails_alone_and_steadily_and_counts_what_it_lost(small_disk, rig, monkeypatch):
    rig.needs("aiohttp", "prometheus_client")
    port, path = free_port(), small_disk.path / "out.jsonl"
    pipeline = running(rig, json=path, serve={"address": port})
    pipeline.add_camera(CAMERA)  # so the sink was made before there was a camera
    until(lambda: json_lines(path) and not pipeline.faults)

    def status():
        return json.loads(fetch(f"http://127.0.0.1:{port}/status")[1])

    small_disk.fill()
    until(lambda: pipeline.faults)
    while status()["sinks"][0]["dropped"] < 5:
        assert fetch(f"http://127.0.0.1:{port}/healthz")[0] == 503
    assert [(at["name"], "No space left" in at["cause"]) for at in status()["faults"]] == [("JSON", True)]
    monkeypatch.setattr(health, "HOLD_S", 0.1)
    small_disk.empty()
    until(lambda: not pipeline.faults)
    dropped = status()["sinks"][0]["dropped"]
    pipeline.stop()
    pipeline.thread.join()
    assert len(json_lines(path)) + dropped == len(pipeline.seen)


def test_a_deleted_or_rotated_json_file_is_made_again(rig):
    path = rig.folder / "out.jsonl"
    running(rig, CAMERA, json=path)
    for remove in (path.unlink, lambda: path.rename("out.1")):
        until(lambda: json_lines(path))
        remove()
    until(lambda: json_lines(path))


@pytest.mark.parametrize(
    ("source", "sink", "said"),
    [
        (CAMERA["source"], "/dev/full", "JSON was failing at the end"),
        ("rtsp://127.0.0.1:{port}/cam", "out.jsonl", "belt: no frame came"),
    ],
)
def test_a_run_that_ends_unhealthy_exits_with_2(rig, edge_yolo, source, sink, said):
    cameras = [{**CAMERA, "source": source.format(port=free_port())}]
    keys = {"version": 1, "model": "m.onnx", "detector": CPU, "cameras": cameras, "sinks": {"json": sink}}
    (rig.folder / "p.yaml").write_text(json.dumps(keys))
    outcome = edge_yolo("run", "p.yaml", "--duration", 1)
    assert (outcome.status, said in outcome.err) == (2, True)


def test_results_that_a_stop_leaves_unwritten_are_a_fault(rig):
    free = threading.Event()
    outlet = started(rig, lambda _: free.wait(), grace_s=0)
    for line in "abc":
        outlet.put(line, lambda: False)
    outlet.end(hurry=True)
    outlet.join()
    free.set()
    assert (outlet.dropped, "3 results left" in outlet.fault.cause) == (3, True)
