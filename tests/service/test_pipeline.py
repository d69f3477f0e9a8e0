"""`Pipeline` as an application uses it."""

import asyncio
import gc
import itertools
import json
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest

from edge_yolo import InputError, ModelError, Pipeline
from edge_yolo.streaming.camera_options import CameraOptions
from edge_yolo.streaming.stage import Stage
from tests.clips import play, save_clip
from tests.servers import free_port, until
from tests.squares import picture, save_model
from tests.streaming.doubles import bgr, json_lines

SQUARES = (0, 1, 2), (2, 4, 2, 170)
LEFT = {"name": "left", "polygon": np.array([[0, 0], [0.5, 0], [0.5, 1], [0, 1]])}
LIVE = "demo://live?size=160x90&fps=50"


@pytest.fixture
def open_pipeline(rig):
    save_clip(rig.folder / "c.mp4", picture(*SQUARES), range(0, 3000, 100))

    def opened(*cameras, **keys):
        cameras = [{"name": "a", "source": rig.folder / "c.mp4"} | camera for camera in cameras or [{}]]
        return rig.keep(Pipeline(model="m.onnx", cameras=cameras, detector={"backend": "cpu"}, **keys))

    return opened


def down():
    return f"http://127.0.0.1:{free_port()}/"


def test_results_hold_what_the_sinks_write(open_pipeline, capsys):
    results = list(open_pipeline({"zones": [LEFT]}, sinks={"json": "out.jsonl"}))
    assert json.loads(json.dumps([result.to_dict() for result in results])) == json_lines("out.jsonl")
    assert (len(results), results[-1].frame.source, results[-1].zones) == (30, "a", {"left": 1})
    assert [(event["type"], event["label"]) for at in results for event in at.events] == [("enter", "red")]
    assert np.abs(results[0].frame.bgr() - bgr(*SQUARES).astype(int)).mean() < 3
    assert (results[-1].draw() != results[-1].detections.draw(results[-1].frame)).any()
    assert list(open_pipeline()) and not capsys.readouterr().out


def test_a_change_holds_from_the_next_result_and_loses_no_frame_track_or_total(open_pipeline):
    pipeline = open_pipeline({"zones": [LEFT]})
    before = list(itertools.islice(pipeline, 10))
    pipeline.update("a", conf=0.9)
    during = list(itertools.islice(pipeline, 10))
    pipeline.update(conf=None)
    after = list(pipeline)
    assert [result.frame.index for result in before + during + after] == list(range(30))
    assert [len(result.detections) for result in before + during + after] == [2] * 10 + [1] * 10 + [2] * 10
    assert {result.detections.tracker_id[0] for result in [before[-1], *during, *after]} == {1}
    assert not any(result.events for result in during + after)


@pytest.mark.parametrize(
    ("change", "error"),
    [
        (lambda p: p.update("b", conf=0.5), "no camera 'b'. The cameras are: a"),
        (lambda p: p.update("a", conf=50), "conf: expected a number from 0 to 1"),
        (lambda p: p.update("a", confi=0.5), "Did you mean conf"),
        (lambda p: p.update("a", conf=0.9, classes="bleu"), "no class 'bleu'"),
        (lambda p: p.add_camera("a", "c.mp4"), "used twice"),
        (lambda p: p.add_camera("b", "gone.mp4"), "gone.mp4"),
        (lambda p: p.set_model("c.mp4"), "c.mp4"),
        (lambda p: p.reload(), "no file"),
    ],
)
def test_a_change_that_fails_changes_nothing(open_pipeline, change, error):
    pipeline = open_pipeline()
    next(pipeline)
    with pytest.raises(InputError, match=error):
        change(pipeline)
    assert [(result.camera, len(result.detections)) for result in pipeline] == [("a", 2)] * 29


def test_a_new_model_takes_over_from_another_thread_and_no_camera_notices(rig, open_pipeline):
    pipeline = open_pipeline({"source": LIVE})
    first, (lane,) = next(pipeline), pipeline.lanes
    save_model(rig.folder / "m.onnx", names=("x", "y", "z"))  # retrained, under the same name
    threading.Thread(target=pipeline.set_model, args=["m.onnx"]).start()
    taken_over = next(result for result in pipeline if result.detections.names == ("x", "y", "z"))
    assert pipeline.lanes[0].feed is lane.feed
    assert (lane.feed.reconnects, taken_over.frame.index > first.frame.index) == (0, True)
    with pytest.raises(Exception, match="closed"):
        lane.backend.detect([first.frame], lane.settings)
    with pytest.raises(ModelError):
        pipeline.set_model("c.mp4")
    assert next(pipeline).detections.names == ("x", "y", "z")


def test_cameras_come_and_go_with_their_recordings(rig, open_pipeline):
    pipeline = open_pipeline({"source": LIVE}, sinks={"video": {"folder": "video"}})
    next(pipeline), next(pipeline)
    (gone,) = pipeline.lanes
    pipeline.remove_camera("a")
    threading.Timer(0.2, pipeline.add_camera, kwargs={"name": "b", "source": "c.mp4"}).start()
    assert [result.camera for result in pipeline] == ["b"] * 30
    until(lambda: gone.feed.state == "ended")
    frames = {path.name[0]: len(play(path)) for path in (rig.folder / "video").glob("*.mp4")}
    assert frames == {"a": 2, "b": 30}


def test_cameras_that_name_one_model_share_it_and_models_take_turns(rig, open_pipeline):
    save_model(rig.folder / "other.onnx", names=("x", "y", "z"))
    pipeline = open_pipeline({}, *({"name": name, "model": "other.onnx"} for name in "bc"))
    a, b, c = (lane.backend for lane in pipeline.lanes)
    assert a is not b and b is c
    seen = [(result.camera, *result.detections.labels) for result in pipeline]
    assert sorted(seen) == [("a", "red", "blue")] * 30 + [("b", "x", "z")] * 30 + [("c", "x", "z")] * 30
    assert {entry[0] for entry in seen[:45]} == set("abc")


@pytest.mark.parametrize("end", ["stop", "close"])
def test_another_thread_ends_it_while_its_camera_is_down(open_pipeline, end):
    pipeline = open_pipeline({"source": down()})
    threading.Timer(0.2, getattr(pipeline, end)).start()
    assert list(pipeline) == []
    with pytest.raises(InputError, match="has stopped"):
        pipeline.update(conf=0.5)


@pytest.mark.parametrize("closed", ["stream", "detector"])
def test_a_detectors_stream_can_be_closed_while_its_camera_is_down(detector, closed):
    stream = detector.stream(down())
    threading.Timer(0.2, (stream if closed == "stream" else detector).close).start()
    assert list(stream) == []


def test_async_for_leaves_the_loop_free_and_a_timeout_loses_nothing(open_pipeline):
    async def application():
        async with open_pipeline({"source": down()}) as pipeline:
            with pytest.raises(asyncio.TimeoutError):
                await asyncio.wait_for(anext(pipeline), 0.1)
            pipeline.update("a", source="c.mp4")
            return [result.frame.index async for result in pipeline]

    assert asyncio.run(application()) == list(range(30))


def test_a_stage_may_crop_skip_and_loosen(open_pipeline, monkeypatch):
    class EveryOther(Stage):
        def loosened(self, settings):
            return type(settings)(conf=0.1)

        def before(self, view):
            return None if view.index % 2 == 0 else view

    monkeypatch.setattr(CameraOptions, "stages", lambda *given: [EveryOther()])
    results = list(open_pipeline({"conf": 0.9}))
    assert [result.to_dict().get("held", False) for result in results[:4]] == [False, False, True, False]
    assert {(len(result.detections), result.settings.conf) for result in results} == {(2, 0.9)}


FILE = f"version: 1\nmodel: m.onnx\ncameras: [{{name: NAME, source: '{LIVE}'}}]\nsinks: {{json: OUT}}\n"


def test_a_reload_that_cannot_open_a_sink_keeps_the_old_ones(rig):
    file = rig.folder / "p.yaml"
    file.write_text(FILE.replace("NAME", "a").replace("OUT", "a.jsonl"))
    with Pipeline.from_file(file) as pipeline:
        next(pipeline)
        file.write_text(FILE.replace("NAME", "b").replace("OUT", "b.jsonl, video: {folder: m.onnx/x}"))
        with pytest.raises(InputError, match=r"line 4: sinks\.video\.folder"):
            pipeline.reload()
        assert next(pipeline).camera == "a"
    assert (len(json_lines("a.jsonl")), json_lines("b.jsonl")) == (2, [])


def test_sighup_reloads_the_file_and_a_mistake_changes_nothing(rig):
    file, log = rig.folder / "p.yaml", rig.folder / "log"
    file.write_text(FILE.replace("NAME", "a").replace("OUT", "a.jsonl"))
    with log.open("w") as stderr:
        service = subprocess.Popen([sys.executable, "-m", "edge_yolo", "run", file], stderr=stderr)
    try:
        until(lambda: json_lines("a.jsonl"))
        file.write_text(FILE.replace("NAME", "b, conf: 50").replace("OUT", "b.jsonl"))
        service.send_signal(signal.SIGHUP)
        until(lambda: "line 3: cameras[0].conf" in log.read_text())
        count = len(json_lines("a.jsonl"))
        until(lambda: len(json_lines("a.jsonl")) > count)
        file.write_text(FILE.replace("NAME", "b").replace("OUT", "b.jsonl"))
        service.send_signal(signal.SIGHUP)
        until(lambda: any(line["source"] == "b" for line in json_lines("b.jsonl")))
    finally:
        service.terminate()
    assert service.wait() == 0
    assert {line["source"] for line in json_lines("a.jsonl")} == {"a"}


def test_one_array_is_one_picture(detector):
    (result,) = detector.stream(bgr(*SQUARES))
    found = result.detections
    assert (found[found.confidence > 0.9].labels, found[1].labels, found[::-1].labels) == (
        ["red"],
        ["blue"],
        ["blue", "red"],
    )
    assert (len(found[[]]), [one.labels for one in found]) == (0, [["red"], ["blue"]])


def test_timeouts_leave_nothing_behind_while_a_camera_is_down(open_pipeline):
    async def futures_after(pipeline, timeouts):
        for _ in range(timeouts):
            with pytest.raises(asyncio.TimeoutError):
                await asyncio.wait_for(anext(pipeline), 0.001)
        gc.collect()
        return sum(type(thing) is asyncio.Future for thing in gc.get_objects())

    assert asyncio.run(futures_after(open_pipeline({"source": down()}), 50)) < 10


def test_names_may_map_ids_to_names(rig, open_pipeline):
    names = {1: "b", 0: "a", 2: "c"}
    with Pipeline("m.onnx", [{"name": "a", "source": "c.mp4"}], detector={"names": names}) as pipeline:
        assert next(pipeline).detections.labels == ["a", "c"]


def test_a_change_after_every_result_starves_no_camera(open_pipeline):
    pipeline, cameras = open_pipeline({}, {"name": "b"}), []
    for number, result in enumerate(itertools.islice(pipeline, 20)):
        cameras.append(result.camera)
        until(lambda: all(lane.feed.waiting for lane in pipeline.lanes))
        pipeline.update("a", conf=0.3 + number / 100)
    assert cameras.count("a") == cameras.count("b") == 10


def test_changes_that_come_faster_than_inferences_do_not_stop_the_results(open_pipeline, monkeypatch):
    pipeline, numbers = open_pipeline(), iter(range(200))
    backend = pipeline.lanes[0].backend
    run, changing = backend._run, threading.Lock()

    def changed_meanwhile(*arguments, **keywords):
        with changing:
            if (number := next(numbers, None)) is not None:
                pipeline.update(conf=0.3 + number / 1000)
        return run(*arguments, **keywords)

    monkeypatch.setattr(backend, "_run", changed_meanwhile)
    assert [result.frame.index for result in itertools.islice(pipeline, 5)] == list(range(5))
    with changing:  # none may follow, since closing waits for the threads that make them here
        assert list(numbers)


@pytest.mark.parametrize("nohup", [False, True])
def test_a_terminal_that_hangs_up_leaves_detects_files_whole(rig, nohup):
    command = [sys.executable, "-m", "edge_yolo", "detect", "m.onnx", LIVE, "--fps=5", "--json=a", "--coco=b"]
    # An ignored signal is inherited, and the tests themselves may run under nohup.
    process = subprocess.Popen((["nohup"] if nohup else ["env", "--default-signal=HUP"]) + command)
    try:
        until(lambda: json_lines("a"))
        process.send_signal(signal.SIGHUP)
        if nohup:
            count = len(json_lines("a"))
            until(lambda: len(json_lines("a")) > count + 2)
            process.terminate()
        assert process.wait(30) == 0
    finally:
        process.kill()
    assert len(json.loads((rig.folder / "b").read_text())["images"]) == len(json_lines("a"))
