"""A `Pipeline` in a program that forks, forgets to close it, or changes it from several threads."""

import itertools
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from edge_yolo import Detector, InputError, Pipeline
from edge_yolo.service.document import Document
from tests.clips import play, save_clip
from tests.squares import picture
from tests.streaming.doubles import json_lines

CAMERA = {"name": "a", "source": "c.mp4"}
OPENING = """
import itertools, os, signal, sys
from edge_yolo import InputError, Pipeline
zone = {"name": "all", "polygon": [[0, 0], [1, 0], [1, 1], [0, 1]]}
pipeline = Pipeline(
    "m.onnx",
    [{"name": "a", "source": "c.mp4", "zones": [zone]}],
    detector={"backend": "cpu"},
    sinks={"json": "out.jsonl", "video": {"folder": "video"}, "events": {"folder": "events"}},
)
"""


@pytest.fixture
def folder(rig):
    save_clip(rig.folder / "c.mp4", picture((0, 1, 2)), range(0, 3000, 100))
    return rig.folder


def printed_by(program):
    done = subprocess.run([sys.executable, "-c", OPENING + program], capture_output=True, text=True)
    assert (done.returncode, "Traceback" in done.stderr) == (0, False), done.stderr
    return done.stdout


def frames_in(folder, pattern):
    return [len(play(path)) for path in folder.glob(pattern)]


def test_a_program_that_ends_without_closing_it_loses_no_frame_or_clip(folder):
    printed_by("list(itertools.islice(pipeline, 20))")
    assert (len(json_lines("out.jsonl")), frames_in(folder, "video/*.mp4")) == (20, [20])
    assert len(frames_in(folder, "events/clips/*/*.mp4")) == 1


def test_a_forked_child_is_refused_and_leaves_its_parents_files_alone(folder):
    program = """
next(pipeline)
if not os.fork():
    signal.alarm(20)
    for use in (pipeline.run, pipeline.update):
        try:
            use()
        except InputError as error:
            print(error)
    pipeline.close()
    sys.stdout.flush()
    os._exit(0)
os.wait()
pipeline.run()
"""
    assert printed_by(program).count("before a fork") == 2
    assert (len(json_lines("out.jsonl")), frames_in(folder, "video/*.mp4")) == (30, [30])


def test_of_two_reloads_the_later_file_wins(folder, monkeypatch):
    file, read = folder / "p.yaml", Document.read
    text = "version: 1\nmodel: m.onnx\ncameras: [{name: NAME, source: c.mp4}]\n"
    file.write_text(text.replace("NAME", "old"))
    with Pipeline.from_file(file) as pipeline:
        later = threading.Thread(target=pipeline.reload)

        def overtaken(path):
            document = read(path)
            if not later.ident:
                file.write_text(text.replace("NAME", "new"))
                later.start()
                later.join(0.3)
            return document

        monkeypatch.setattr(Document, "read", overtaken)
        pipeline.reload()
        later.join()
        assert next(pipeline).camera == "new"


def test_a_file_whose_name_is_not_utf8_does_not_prevent_changes(folder):
    source = (folder / "c.mp4").rename(folder / os.fsdecode(b"caf\xe9.mp4"))
    with Pipeline("m.onnx", [CAMERA | {"source": source}]) as pipeline:
        pipeline.update(camera="a", classes="blue")
        assert [len(result.detections) for result in itertools.islice(pipeline, 2)] == [0, 0]


def test_a_mistyped_tracking_key_is_told_the_right_one(folder):
    with pytest.raises(InputError, match=r"track\.min_hit: .* Did you mean min_hits"):
        Pipeline("m.onnx", [CAMERA], track={"min_hit": 1})


def test_an_update_that_changes_nothing_costs_no_inference(folder):
    held = []
    with Pipeline("m.onnx", [CAMERA | {"motion": True, "conf": 0.5}]) as pipeline:
        for result in pipeline:
            held.append(result.held)
            pipeline.update("a", conf=0.5, roi=[0, 0, 1, 1])
    assert held.count(False) == 2


@pytest.mark.parametrize("meanwhile", [Path.unlink, lambda path: path.write_bytes(b"half a copy")])
def test_an_update_leaves_the_running_model_alone_whatever_became_of_its_file(folder, meanwhile):
    with Pipeline("m.onnx", [CAMERA]) as pipeline:
        meanwhile(folder / "m.onnx")
        pipeline.update(conf=0.5)
        pipeline.add_camera("b", "c.mp4")
        assert [result.detections.labels for result in pipeline] == [["red"]] * 60


def test_a_model_that_was_fitted_to_the_frames_is_opened_again_for_another_shape(folder, monkeypatch):
    fits, opened = [], Detector.open
    monkeypatch.setattr(Detector, "open", lambda *given: fits.append(given[1].fit) or opened(*given))
    with Pipeline("m.onnx", [CAMERA]) as pipeline:
        pipeline.update(conf=0.5)
        pipeline.add_camera("b", "c.mp4", roi=[0, 0, 0.25, 1])
        pipeline.remove_camera("b")
    assert fits == [(64, 96), True]
