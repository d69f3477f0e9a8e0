"""A Detector in another process."""

import pickle
import select
import socket
import sys
import time
from contextlib import suppress

import pytest

from edge_yolo import Detector
from tests.clips import save_clip
from tests.servers import ROOT
from tests.squares import picture
from tests.streaming.doubles import bgr, json_lines


def test_a_pickle_keeps_the_keywords_and_outlives_its_folder_and_its_original(rig, monkeypatch):
    (rig.folder / "mine.names").write_text("r\ng\nb\n")
    with Detector("m.onnx", backend="cpu", conf=0.9, names="mine.names", classes=["r", "b"]) as original:
        stored = pickle.dumps(original)
    monkeypatch.chdir("/")
    with pickle.loads(stored) as copy:
        assert copy(bgr((0, 0, 0), (1, 2, 0), (2, 4, 0, 166))).labels == ["r"]


@pytest.mark.servers
def test_ray_gives_what_detect_gives_and_a_bad_file_fails_alone(rig, edge_yolo, monkeypatch):
    rig.needs("ray", "psutil")
    import psutil

    clips = [rig.folder / folder / "c.mp4" for folder in "ab"]
    for class_id, clip in enumerate(clips):
        clip.parent.mkdir()
        save_clip(clip, picture((class_id, 2, 1)))
    (rig.folder / "a/bad.mp4").write_text("no film")
    command = [sys.executable, ROOT / "scripts/detect_on_ray.py", "m.onnx", "a", "b", "--out", "out"]
    trap = rig.keep(socket.create_server(("127.0.0.1", 0)))  # any web request would come here
    for name in ("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"):
        monkeypatch.setenv(name, f"http://127.0.0.1:{trap.getsockname()[1]}")
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.setenv(name, "127.0.0.1,localhost")
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")  # the product must see to that itself
    monkeypatch.setenv("RAY_worker_niceness", "0")  # or a busy machine starves the actor
    with (rig.folder / "errors").open("w") as errors:
        process, parts, listening = psutil.Popen(command, stderr=errors), set(), set()
    try:
        while process.poll() is None:
            with suppress(psutil.Error):
                parts |= {process, *process.children(recursive=True)}
                sockets = (at for part in parts if part.is_running() for at in part.net_connections("tcp"))
                listening |= {at.laddr.ip.removeprefix("::ffff:") for at in sockets if at.status == "LISTEN"}
            time.sleep(0.3)
    finally:
        for part in parts:  # Ray's agents outlive it by a minute
            with suppress(psutil.Error):
                part.kill()
    assert process.returncode == 2
    assert "bad.mp4" in (rig.folder / "errors").read_text()
    assert listening == {"127.0.0.1"}
    assert not select.select([trap], [], [], 0)[0], trap.accept()[0].recv(200)
    found = sorted((json_lines(path) for path in (rig.folder / "out").iterdir()), key=str)
    assert found == [edge_yolo("detect", "m.onnx", clip.resolve()).lines for clip in clips]
