import json
import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from edge_yolo import Detector
from tests.clips import play, save_clip
from tests.squares import picture, save_model, save_picture


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    save_model(Path("m.onnx"))
    save_picture(Path("in/a.png"), (2, 1, 0, 166), (0, 4, 2))
    save_picture(Path("in/b.png"))


@pytest.fixture
def detect(edge_yolo):
    return lambda *arguments: edge_yolo("detect", "m.onnx", "--backend", "cpu", *arguments)


def start(*arguments, file_bytes=None, **streams):
    def limit():
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        if file_bytes:  # writes past it fall short and then fail, as on a full disk
            resource.setrlimit(resource.RLIMIT_FSIZE, (file_bytes, file_bytes))

    command = [sys.executable, "-B", "-m", "edge_yolo", "detect", "m.onnx", "--backend", "cpu", *arguments]
    return subprocess.Popen(command, preexec_fn=limit, **{"stderr": subprocess.PIPE, "text": True, **streams})


def test_with_no_flags_a_pipe_gets_a_line_for_each_frame(detect):
    outcome = detect("in")
    frame = {"frame": 0, "time_s": 0.0, "width": 96, "height": 64}
    red = {"xyxy": [64, 32, 80, 48], "confidence": pytest.approx(1, abs=0.001), "class_id": 0, "label": "red"}
    blue = {
        "xyxy": [16, 0, 32, 16],
        "confidence": pytest.approx(0.735, abs=0.001),
        "class_id": 2,
        "label": "blue",
    }
    assert outcome.status == 0
    assert outcome.lines == [
        {"source": "in/a.png", **frame, "detections": [red, blue]},
        {"source": "in/b.png", **frame, "detections": []},
    ]


def test_with_no_flags_a_terminal_gets_words_and_names_stay_text(detect, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    Path("in/b.png").rename("in/b\x1b[2J.png")
    save_clip(Path("in/c.mp4"), picture((1, 0, 0)))
    expected = ["in/a.png: red x1, blue x1", r"in/b\x1b[2J.png: nothing", "in/c.mp4 at 0.00 s: green x1"]
    assert detect("in").out.splitlines() == expected


def test_the_progress_bar_is_on_stderr(detect, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    outcome = detect("in")
    assert "2/2" in outcome.err
    assert len(outcome.lines) == 2


def test_flags_reach_the_detector(detect):
    for flags, labels in [(("--classes", "blue, 1"), ["blue"]), (("--conf", "0.9"), ["red"])]:
        assert [found["label"] for found in detect("in/a.png", *flags).lines[0]["detections"]] == labels


@pytest.mark.parametrize("listed", ["", " , "])
def test_an_empty_list_of_classes_does_not_pass_for_an_empty_picture(detect, listed):
    outcome = detect("in/a.png", "--classes", listed)
    assert (outcome.status, outcome.out) == (2, "")
    assert "one or more names or ids" in outcome.err


def test_a_cap_is_marked_on_each_frame_and_warned_of_once(detect):
    outcome = detect("in/a.png", "in/b.png", "in/a.png", "--max-det", "1")
    assert [line.get("capped") for line in outcome.lines] == [True, None, True]
    assert outcome.err.count("--max-det") == 1


def test_a_saved_video_has_the_sources_timing_and_the_boxes(detect):
    save_clip(Path("c.mkv"), picture((0, 2, 2)), [0, 40, 400, 440, 2000])
    outcome = detect("c.mkv", "--save", "out", "--json", "-", "--duration", "1")
    played = play("out/c.mp4")
    assert [line["time_s"] for line in outcome.lines] == [0, 0.04, 0.4, 0.44]
    assert [time for time, _ in played] == pytest.approx([0, 0.04, 0.4, 0.44])
    assert all(line["detections"][0]["xyxy"] == [32, 32, 48, 48] for line in outcome.lines)
    assert played[-1][1][20:31, 34:48, 2].mean() > 150  # the blue label above the square


@pytest.mark.parametrize(
    ("arguments", "fit"),
    [
        (["wide.mp4", "wide.mp4"], (64, 96)),
        (["wide.mp4", "tall.mp4"], True),
        (["wide.mp4", "in/a.png"], True),
        (["wide.mp4", "--no-fit"], False),
    ],
)
def test_videos_of_one_size_ask_for_one_static_shape(detect, monkeypatch, arguments, fit):
    save_clip(Path("wide.mp4"), picture(), [0])
    save_clip(Path("tall.mp4"), np.rot90(picture()), [0])
    asked, real = [], Detector.open
    monkeypatch.setattr(Detector, "open", lambda *given: asked.append(given[1].fit) or real(*given))
    assert detect(*arguments).status == 0
    assert asked == [fit]


def test_bad_files_are_reported_and_the_rest_are_processed(detect):
    Path("in/0.jpg").write_bytes(b"")
    Path("in/0.mp4").write_text("not a film")
    outcome = detect("gone.png", "in")
    assert outcome.status == 2
    assert [line["source"] for line in outcome.lines] == ["in/a.png", "in/b.png"]
    assert all(name in outcome.err for name in ("gone.png", "in/0.jpg", "in/0.mp4"))


def test_inputs_of_one_name_get_their_own_outputs(detect):
    sizes = {"x/p.png": 10, "y/p.png": 11, "y/P.png": 12, "y/p-2.png": 13}
    for name, side in sizes.items():
        Path(name).parent.mkdir(exist_ok=True)
        Image.new("RGB", (side, side)).save(name)
    assert detect(*sizes, "--save", "out").status == 0
    saved = {path.name: Image.open(path).width for path in Path("out").iterdir()}
    assert saved == {"p.png": 10, "p-3.png": 11, "P-4.png": 12, "p-2.png": 13}


def test_no_output_replaces_an_input_or_its_neighbour(detect):
    save_clip(Path("in/c.mkv"), picture(), [0])
    Path("in/c.mp4").write_text("no input, but the user's")
    Path("out").mkdir()
    Path("out/c.mp4").symlink_to("../m.onnx")
    os.link("m.onnx", "alias.jsonl")
    before = {path: path.read_bytes() for path in [*Path("in").iterdir(), Path("m.onnx")]}
    for folder in ("in", "out"):
        assert detect("in/a.png", "in/c.mkv", "--save", folder).status == 0
    for json_file in ("in/../in/a.png", "m.onnx", "alias.jsonl", "in/b.png", "in"):
        assert detect("in/a.png", "--json", json_file).status == 2
    assert {path: path.read_bytes() for path in before} == before
    assert all(Path(name).exists() for name in ("in/a.detected.png", "in/c.detected.mp4", "out/c-2.mp4"))


def test_a_run_that_finds_no_frames_leaves_earlier_results(detect):
    Path("found.jsonl").write_text("earlier")
    Path("empty.jpg").touch()
    assert detect("empty.jpg", "--json", "found.jsonl").status == 2
    assert Path("found.jsonl").read_text() == "earlier"


def test_a_full_disk_leaves_whole_lines():
    process = start(*["in"] * 20, "--json", "found.jsonl", file_bytes=2000)
    assert "found.jsonl: cannot be written" in process.communicate(timeout=120)[1]
    assert process.returncode == 2
    text = Path("found.jsonl").read_text()
    assert text.endswith("\n")
    assert len(list(map(json.loads, text.splitlines()))) > 5


def test_a_full_disk_leaves_a_video_that_plays():
    save_clip(Path("c.mp4"), picture((0, 2, 2)), range(0, 60_000, 100))
    process = start("c.mp4", "--save", "out", file_bytes=8000)
    assert "out/c.mp4: cannot be written" in process.communicate(timeout=120)[1]
    assert process.returncode == 2
    assert 20 < len(play("out/c.mp4")) < 600


@pytest.mark.parametrize(
    ("ending", "status", "message"), [("pipe", 2, "Broken pipe"), ("ctrl-c", 130, "interrupted")]
)
def test_an_early_end_leaves_whole_lines_and_a_finished_video(ending, status, message):
    process = start("demo://", "--duration", "1000", "--json", "-", "--save", "out", stdout=subprocess.PIPE)
    lines = [process.stdout.readline() for _ in range(3)]
    if ending == "pipe":
        process.stdout.close()
    else:
        process.send_signal(signal.SIGINT)
        lines += process.stdout.readlines()
    assert process.wait(timeout=120) == status
    errors = process.stderr.read()
    assert message in errors.splitlines()[-1]
    assert "Traceback" not in errors
    assert [json.loads(line)["frame"] for line in lines] == list(range(len(lines)))
    played = len(play("out/demo.mp4"))
    assert played >= 3 if ending == "pipe" else played == len(lines)
