"""Real RTSP and HTTP servers, and the product as a user runs it."""

import gc
import itertools
import json
import os
import signal
import socket
import statistics
import subprocess
import sys
import threading
import time
from contextlib import closing, suppress
from dataclasses import replace

import numpy as np
import pytest

from edge_yolo.core.settings import Settings
from edge_yolo.media.cameras.camera import CameraLost, parse_camera
from edge_yolo.media.cameras.pyav import AvCapture
from edge_yolo.streaming.camera_feed import CameraFeed, camera_feeds
from edge_yolo.streaming.scheduler import Lane, Scheduler
from tests.clips import play, save_clip
from tests.servers import ROOT, fetch, until
from tests.squares import picture
from tests.streaming.doubles import (
    PASSWORD,
    PASSWORD_PIECES,
    SerialBackend,
    bgr,
    json_lines,
    number_in,
    numbered,
)

pytestmark = pytest.mark.servers

DETECT = ("detect", "m.onnx", "--backend", "cpu")


def test_each_of_four_cameras_fails_alone_and_comes_back(rig):
    steady, killed, frozen, late = cameras = [rig.camera() for _ in range(4)]
    for camera in (steady, killed, frozen):
        camera.start()
    product = rig.product(
        *DETECT, *(camera.url for camera in cameras), "--serve", 0, "--json", "r.jsonl", "--save", "v"
    )

    def lines_of(camera):
        return [line for line in json_lines("r.jsonl") if line["source"] == camera.url]

    def expect(*states):
        for camera, state in zip(cameras, states, strict=True):
            product.wait_for(camera.url, state)
        before = [len(lines_of(camera)) for camera in cameras]
        for camera, state, count in zip(cameras, states, before, strict=True):
            until(lambda: state == "down" or len(lines_of(camera)) > count + 2)  # noqa: B023

    expect("up", "up", "up", "down")
    killed.kill()
    frozen.freeze()
    late.start()
    expect("up", "down", "down", "up")
    silent = len(lines_of(killed)), len(lines_of(frozen))
    assert json.loads(fetch(f"{product.url}/healthz")[1])["faults"] == [killed.url, frozen.url]
    expect("up", "down", "down", "up")
    assert (len(lines_of(killed)), len(lines_of(frozen))) == silent

    killed.picture = lambda number: bgr((0, 2, 1)).repeat(2, axis=0).repeat(2, axis=1)
    killed.start()
    frozen.thaw()
    expect("up", "up", "up", "up")
    assert fetch(f"{product.url}/healthz")[0] == 200
    assert product.stop() == 0
    for line in json_lines("r.jsonl"):
        assert [found["xyxy"] for found in line["detections"]] == [
            [at * line["width"] / 96 for at in (32, 16, 48, 32)]
        ]
    videos = [play(path) for path in rig.folder.glob(f"v/*-{killed.port}-*.mp4")]
    assert sorted(video[0][1].shape[1] for video in videos) == [96, 192]


def test_lag_does_not_build_up_behind_a_slow_detector(rig):
    camera, behind = rig.camera(numbered, fps=20).start(), []
    (feed,) = camera_feeds([camera.url])
    backend = SerialBackend(takes_s=0.15)
    with closing(Scheduler(backend, [Lane(feed, Settings())]).results()) as results:
        list(itertools.islice(results, 20))
    for (frame,), started_s in zip(backend.batches, backend.starts_s, strict=True):
        behind.append(
            sum(camera.sent_s[number_in(frame)] < sent_s < started_s for sent_s in [*camera.sent_s.values()])
        )
    assert statistics.median(behind[10:]) < 3  # frames; reading in order would be 30 behind
    assert feed.dropped > 20


def test_a_decoder_that_cannot_keep_up_gives_up_rather_than_lag(rig):
    camera = replace(parse_camera(rig.camera(fps=20).start().url), timeout_s=2)
    with pytest.raises(CameraLost, match="decoding fell 2 s behind"):
        for _ in itertools.islice(AvCapture(camera).frames(threading.Event()), 60):
            time.sleep(0.4)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_a_run_with_a_frozen_camera_and_a_stuck_pipe_cleanly(rig, number):
    camera = rig.camera().start()
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    os.write(writer, bytes(1 << 20))  # fills it
    os.set_blocking(writer, True)
    outputs = ("--json", "-" if number == signal.SIGINT else "r.jsonl", "--save", "v", "--serve", 0)
    product = rig.product(*DETECT, camera.url, *outputs, stdout=writer)
    until(lambda: product.cameras()[camera.url]["processed"] > 3)
    camera.freeze()
    assert product.stop(number) == 0
    os.close(reader)
    os.close(writer)
    assert "Traceback" not in product.log
    (video,) = rig.folder.glob("v/*.mp4")
    assert len(play(video)) > 1
    if number == signal.SIGTERM:
        assert (rig.folder / "r.jsonl").read_text().endswith("}\n")
        assert len(json_lines("r.jsonl")) > 3


def test_a_program_that_exits_on_a_frozen_camera_outlasts_its_reader(rig):
    camera = rig.camera().start()
    program = f"""if True:
        import atexit, threading, edge_yolo
        atexit.register(lambda: print(*(thread.name for thread in threading.enumerate())))
        results = edge_yolo.Detector("m.onnx", backend="cpu").stream("{camera.url}")
        print(next(results).detections.labels, flush=True)
        input()"""
    with subprocess.Popen(
        [sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        assert process.stdout.readline() == "['red']\n"
        camera.freeze()
        assert "edge-yolo-read" not in process.communicate("\n")[0]
    assert process.returncode == 0


def test_a_password_opens_the_camera_and_the_broker_and_is_seen_nowhere(rig):
    rig.needs("psutil")
    rig.gstreamer()
    import psutil

    camera, broker = rig.camera(password=PASSWORD).start(), rig.broker(password=PASSWORD).start()
    good, wrong = (camera.url.replace("//", f"//admin:{PASSWORD}{more}@") for more in ("", "x"))
    gst = f'gst://rtspsrc location={camera.url} protocols=tcp user-id=admin user-pw="Zq7 Xv9" ! decodebin'
    login = broker.url.replace("//", "//fleet:${BROKER_PASSWORD}@")
    outputs = ("--json", "r.jsonl", "--save", "v", "--serve", 0, "--mqtt", login, "--debug")
    product = rig.product(*DETECT, good, wrong, gst, *outputs, BROKER_PASSWORD=broker.password)
    until(lambda: [status["state"] for status in product.cameras().values()] == ["up", "down", "down"])
    until(lambda: "is connected" in product.log and json_lines("r.jsonl"))
    assert all("Unauthorized" in status["reason"] for status in list(product.cameras().values())[1:])
    camera.kill()
    broker.kill()
    product.wait_for(camera.url, "down")
    shown = [fetch(f"{product.url}/{path}")[1].decode() for path in ("", "status", "metrics", "healthz")]
    shown += [str(child.cmdline()) for child in psutil.Process(product.process.pid).children(recursive=True)]
    assert product.stop() == 2  # the broker is away
    shown += [product.log, (rig.folder / "r.jsonl").read_text(), *map(str, rig.folder.glob("v/*"))]
    assert [text for text in shown for piece in PASSWORD_PIECES if piece in text] == []


def test_python_hears_of_a_camera_going_and_coming_and_leaves_no_thread(rig, detector):
    camera, states = rig.camera().start(), []
    with closing(
        detector.stream([camera.url], track=True, on_state=lambda *told: states.append(told))
    ) as results:
        first = next(results)
        camera.kill()
        until(lambda: len(states) > 1)
        camera.start()
        later = next(result for result in results if result.connection != first.connection)
    assert [state for _, state, _ in states[:3]] == ["up", "down", "up"]
    assert (first.frame.source, first.frame.format, first.detections.labels) == (camera.url, "i420", ["red"])
    assert later.frame.index > first.frame.index
    assert 0 <= later.wait_ms < later.age_ms
    until(lambda: not any(thread.name == "edge-yolo-read" for thread in threading.enumerate()))


def capture_of(url, **changes):
    return CameraFeed(replace(parse_camera(url), **changes))._capture


@pytest.mark.parametrize("scheme", ["rtsp", "rtsps", "http", "https"])
def test_a_camera_that_accepts_and_never_answers_is_given_up_in_time(rig, either_machine, scheme):
    silent = rig.keep(socket.create_server(("127.0.0.1", 0)))
    capture = capture_of(
        f"{scheme}://127.0.0.1:{silent.getsockname()[1]}/cam", timeout_s=1 / 3
    )  # a third of the time to connect
    began_s = time.monotonic()
    with pytest.raises(CameraLost):
        next(capture.frames(threading.Event()))
    assert 1 <= time.monotonic() - began_s < 5


@pytest.mark.parametrize("failure", ["refused", "unauthorized", "ended"])
def test_failed_connections_leak_no_thread_or_descriptor(rig, either_machine, failure):
    rig.needs("psutil")
    import psutil

    if failure == "ended":
        url = f"{rig.web_camera(bgr()).url}/live"
    else:
        camera = rig.camera(password=PASSWORD)
        url = (camera if failure == "refused" else camera.start()).url
    capture, process, usages = capture_of(url), psutil.Process(), []
    gc.disable()  # a service may go long between collections
    try:
        for _ in range(25):
            with suppress(CameraLost):
                assert list(capture.frames(threading.Event()))
            usages.append((process.num_threads(), process.num_fds()))
    finally:
        gc.enable()
    # A library's pool may gain a thread once, at any time. A leak goes on growing.
    growth = [
        np.min(usages[at + 10 : at + 15], axis=0) - np.max(usages[at : at + 5], axis=0) for at in (0, 10)
    ]
    assert np.min(growth, axis=0).max() <= 0


def test_a_camera_that_is_never_reached_is_a_failure(rig, edge_yolo):
    outcome = edge_yolo(*DETECT, rig.camera().url, "demo://live?size=96x64", "--duration", 1)
    assert outcome.status == 2
    assert "no frame came: Connection refused" in outcome.err
    assert {line["source"] for line in outcome.lines} == {"demo://live"}


def test_http_gives_a_live_stream_without_end_and_a_file_in_full(rig, detector):
    save_clip(rig.folder / "c.mp4", picture((0, 2, 1)), range(0, 4000, 100), movflags="faststart")
    url = rig.web_camera(bgr((1, 2, 1))).url
    film = [result.frame for result in detector.stream(f"{url}/c.mp4") if not time.sleep(0.005)]
    with closing(detector.stream(f"{url}/live")) as results:
        live = next(result for result in results if result.frame.index > 15)
    assert [frame.time_s for frame in film] == pytest.approx([number / 10 for number in range(40)])
    assert (live.detections.labels, live.frame.full_range) == (["green"], True)


def test_a_short_soak_leaks_no_thread_or_descriptor(rig):
    rig.needs("psutil", "paho", "aiohttp", programs=["mediamtx", "mosquitto"])
    command = [
        sys.executable,
        ROOT / "scripts/soak_cameras.py",
        "--minutes=0",
        "--reconnects=10",
        "--kills-only",
    ]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.stdout, done.stderr
    figures = json.loads(done.stdout)
    assert figures["reconnects"] >= 10
    # Six reconnects lie between the samples, so a leak of one at each would show as six.
    assert max(figures["threads_growth"], figures["descriptors_growth"]) < 3
    assert figures["memory_growth_percent"] < 10  # this short a run is still warming up
