import json
import os
import shutil
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from edge_yolo import Frame, Result
from edge_yolo.service import health
from edge_yolo.service.sinks import video
from edge_yolo.service.sinks.video import VideoSink
from tests.clips import colourful, play, save_clip
from tests.servers import fetch, until
from tests.streaming.doubles import HandFeed, boxes, json_lines, result, site_of

STORED = Path(__file__).parents[2] / "stored"
DAY_S = 86400
NOW = 1_800_000_000


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(video, "RETRY_S", 0, raising=False)
    monkeypatch.setattr(health, "HOLD_S", 0)


class Run:
    """One run of a camera at five frames a second, whose picture has the grey `level`, or is noise."""

    def __init__(self, folder, keep=None, date=NOW, segment_s=2, **more):
        self.sink = VideoSink(folder, segment_s, keep, persistent=True, **more)
        self.sink.open(threading.Event())
        self.sink.watch(site_of(HandFeed("cam")))
        self.outlet, self.date, self.frames = self.sink.outlets[0], date, 0
        self._noise = np.random.default_rng(0)

    def record(self, seconds, level=None, connection=0):
        for _ in range(round(seconds * 5)):
            pixels = self._noise.integers(0, 256, (96, 128, 3), np.uint8)
            if level is not None:
                pixels[:] = level
            frame = Frame((pixels,), time_s=self.frames / 5)
            when = self.date + frame.time_s
            self.sink.add(Result(frame, boxes(), 1.0, timestamp=when, camera="cam", connection=connection))
            self.frames += 1
            while self.outlet.pending:
                time.sleep(0.001)
        return self

    def stop(self):
        self.sink.drain()


def videos(folder):
    return sorted(folder.glob("*.mp4"))


def contents(folder):
    """Each file's grey level, to the nearest ten, and its number of frames."""
    return sorted((round(frames[0][1].mean() / 10) * 10, len(frames)) for frames in map(play, videos(folder)))


@pytest.mark.parametrize("leaving", [0, 8192, 150_000])
@pytest.mark.parametrize("while_running", [False, True])
def test_a_full_disk_costs_no_good_recording(small_disk, leaving, while_running):
    Run(small_disk.path, keep=4).record(8, level=50).stop()
    good = {path: path.read_bytes() for path in videos(small_disk.path)}
    run = Run(small_disk.path, keep=4, date=NOW + 100).record(0.6 * while_running)
    small_disk.fill(leaving)
    run.record(8)
    assert "nearly full" in run.outlet.fault.cause
    run.stop()
    assert len(good) == 4
    assert {path: path.read_bytes() for path in good} == good
    assert all(map(play, videos(small_disk.path)))


def test_video_stops_short_of_a_full_disk_and_resumes_when_there_is_room(small_disk):
    small_disk.fill(leaving=600_000)
    run = Run(small_disk.path).record(30)
    assert "nearly full" in run.outlet.fault.cause
    assert small_disk.free > 100_000
    (small_disk.path / "log.jsonl").write_bytes(bytes(50_000))
    before = videos(small_disk.path)
    assert sum(len(play(path)) for path in before) + run.outlet.dropped == run.frames
    small_disk.empty()
    run.record(2)
    assert run.outlet.working
    run.stop()
    assert [len(play(path)) for path in videos(small_disk.path) if path not in before] == [10]


@pytest.mark.parametrize("dates", [(NOW, NOW - DAY_S, 0), (NOW, NOW + 9999 * DAY_S, NOW + 9), (0, 0, 0)])
def test_the_last_recorded_are_kept_whatever_the_clock_says(tmp_path, dates):
    for date, level in zip(dates, (50, 100, 150), strict=True):
        Run(tmp_path, keep=2, date=date).record(4.2, level).stop()
    assert contents(tmp_path) == [(150, 1), (150, 10), (150, 10)]


def test_short_runs_do_not_push_out_long_ones_until_they_add_up(tmp_path):
    Run(tmp_path, keep=4, segment_s=4).record(16.2, level=50).stop()
    for number in range(1, 5):
        Run(tmp_path, keep=4, date=NOW + 100 * number, segment_s=4).record(0.6, level=100).stop()
    assert contents(tmp_path).count((50, 20)) == 4
    Run(tmp_path, keep=4, date=NOW + 900, segment_s=4).record(3, level=100).stop()
    assert contents(tmp_path).count((50, 20)) == 3


def test_an_outage_is_not_counted_as_footage(tmp_path):
    run = Run(tmp_path, keep=2).record(4, level=50)
    for connection in range(1, 5):
        run.record(0.2, level=100, connection=connection - 1).frames += 9
    run.stop()
    assert contents(tmp_path).count((50, 10)) == 2


def test_a_camera_whose_time_starts_again_gets_a_new_file(tmp_path):
    run = Run(tmp_path, segment_s=60).record(2, level=50)
    run.frames = 0
    run.record(1, level=100).stop()
    assert contents(tmp_path) == [(50, 10), (100, 5)]


def test_recording_goes_on_when_its_folder_is_deleted(tmp_path):
    run = Run(tmp_path / "video", segment_s=60).record(2, level=50)
    shutil.rmtree(tmp_path / "video")
    run.record(1, level=100).stop()
    assert contents(tmp_path / "video") == [(100, 5)]


def test_the_last_releases_files_are_ours_but_inputs_and_look_alikes_are_not(tmp_path):
    earlier, source, added = (tmp_path / f"cam-2020010{day}T000000Z.mp4" for day in (1, 2, 3))
    for path in (earlier, source, added):
        shutil.copy(STORED / "v1/recording.mp4", path)
    foreign = save_clip(tmp_path / "cam-20190101T000000Z.mp4", colourful())
    link, pipe = tmp_path / "cam-20190102T000000Z.mp4", tmp_path / "cam-20190103T000000Z.mp4"
    link.symlink_to(source)
    os.mkfifo(pipe)
    run, reader = Run(tmp_path, keep=1, inputs=[source]), HandFeed("replay")
    reader.files = [SimpleNamespace(name=str(added))]
    run.sink.watch(site_of(HandFeed("cam"), reader))
    run.record(4, level=50).stop()
    assert {path for path in videos(tmp_path) if path.name < "cam-2021"} == {
        source,
        added,
        foreign,
        link,
        pipe,
    }


def test_what_a_power_cut_leaves_counts_for_as_much_as_plays(tmp_path):
    live, cut = tmp_path / "live", tmp_path / "cut"
    run = Run(live, keep=2, segment_s=20).record(40, level=50).record(12, level=100)
    shutil.copytree(live, cut)
    run.stop()
    assert 0 < contents(cut)[-1][1] < 60
    Run(cut, keep=2, date=NOW + 100, segment_s=20).record(1, level=150).stop()
    assert [level for level, _ in contents(cut)] == [50, 50, 100, 150]
    Run(cut, keep=2, date=NOW + 200, segment_s=20).record(17, level=200).stop()
    assert [level for level, _ in contents(cut)] == [50, 100, 150, 200]


def test_recordings_are_still_ours_when_the_journal_is_lost(tmp_path):
    Run(tmp_path, keep=1).record(2.2, level=50).stop()
    next(tmp_path.glob(".*")).unlink()
    Run(tmp_path, keep=1, date=NOW + 100).record(2.2, level=100).stop()
    assert contents(tmp_path) == [(100, 1), (100, 10)]


def test_a_second_recorder_of_one_name_waits_and_harms_nothing(tmp_path):
    first = Run(tmp_path, keep=1).record(1, level=50)
    second = Run(tmp_path, keep=1, date=NOW + 100).record(3, level=100)
    assert "another program is recording" in second.outlet.fault.cause
    first.stop()
    second.record(1, level=100)
    until(lambda: second.outlet.working)
    second.stop()
    assert contents(tmp_path) == [(50, 5), (100, 5)]


def test_files_are_cut_by_length_and_at_a_change_of_size(tmp_path):
    run = Run(tmp_path).record(3, level=50)
    run.sink.add(result(boxes(), 3, (48, 64), timestamp=NOW, camera="cam"))
    run.stop()
    played = [play(path) for path in videos(tmp_path)]
    assert sorted((len(frames), len(frames[0][1])) for frames in played) == [(1, 48), (5, 96), (10, 96)]


@pytest.mark.servers
def test_a_service_on_a_filling_disk_says_so_and_keeps_its_json(rig, small_disk):
    rig.needs("aiohttp")
    (rig.folder / "site.yaml").write_text(
        "{version: 1, model: m.onnx, detector: {backend: cpu},"
        "cameras: [{name: belt, source: 'demo://live'}],"
        "sinks: {json: disk/log.jsonl, video: {folder: disk, height: 120}, serve: {address: '127.0.0.1:0'}}}"
    )
    product = rig.product("run", "site.yaml")
    url, log = product.url, small_disk.path / "log.jsonl"
    until(lambda: len(json_lines(log)) > 5)
    small_disk.fill(leaving=200_000)
    until(lambda: b"nearly full" in fetch(f"{url}/healthz")[1], lambda: f"The fault, after {product.log!r},")
    lines = len(json_lines(log))
    while len(json_lines(log)) < lines + 10:
        status, body = fetch(f"{url}/healthz")
        assert (status, json.loads(body)["faults"]) == (503, ["the video of belt"])
    small_disk.empty()
    until(lambda: len(videos(small_disk.path)) == 2 and videos(small_disk.path)[1].stat().st_size)
    product.stop()
    assert all(map(play, videos(small_disk.path)))
