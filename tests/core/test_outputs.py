"""The rule for what an output may replace, as `detect` and `run` apply it."""

import csv
import errno
import os
import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from edge_yolo.core.files import replacing, write_whole
from edge_yolo.core.outputs import GrowingOutput, LineOutput, csv_line
from tests.clips import play, save_clip
from tests.squares import picture, save_coco, save_model, save_picture
from tests.streaming.doubles import json_lines

PIPELINE = "version: 1\nmodel: m.onnx\ncameras: [{name: a, source: c.mp4}]\nsinks: {json: %s}"


@pytest.fixture(autouse=True, params=["attributes", "none, as on FAT"])
def workplace(tmp_path, monkeypatch, request):
    def unsupported(*_):
        raise OSError(errno.ENOTSUP, "Operation not supported")

    if request.param != "attributes":
        monkeypatch.setattr(os, "setxattr", unsupported)
        monkeypatch.setattr(os, "getxattr", unsupported)
    monkeypatch.chdir(tmp_path)
    save_model(Path("m.onnx"))
    save_picture(Path("2025/IMG_0001.jpg"), (0, 1, 1))
    save_clip(Path("c.mp4"), picture((1, 1, 1)), [0, 100])


@pytest.fixture
def detect(edge_yolo):
    return lambda *arguments: edge_yolo("detect", "m.onnx", "--backend", "cpu", *arguments)


def test_a_copy_replaces_no_original_unless_forced(detect):
    original = save_picture(Path("2024/IMG_0001.jpg"), (2, 3, 3)).read_bytes()
    outcome = detect("2025", "c.mp4", "--save", "2024", "--json", "found.jsonl")
    assert (outcome.status, "2024/IMG_0001.jpg" in outcome.err, "--force" in outcome.err) == (2, True, True)
    assert Path("2024/IMG_0001.jpg").read_bytes() == original
    assert not Path("found.jsonl").exists()
    assert detect("2025", "--save", "2024", "--force").status == 0
    assert Path("2024/IMG_0001.jpg").read_bytes() != original


def test_a_second_run_replaces_the_first_until_the_user_changes_a_file(detect):
    arguments = "2025", "c.mp4", "--save", "out", "--json", "found.jsonl"
    assert [detect(*arguments).status for _ in range(2)] == [0, 0]
    assert (len(json_lines("found.jsonl")), len(play(Path("out/c.mp4")))) == (3, 2)
    for name in ("found.jsonl", "out/IMG_0001.jpg", "out/c.mp4"):
        shutil.copyfile("m.onnx", name)
        assert name in detect(*arguments).err
        Path(name).write_bytes(b"")
        assert detect(*arguments).status == 0


def test_json_replaces_no_data_set_picture_or_log_and_force_no_input(detect, edge_yolo):
    save_coco(Path(), [[(0, 0, 0)]])
    Path("p.yaml").write_text(PIPELINE % "log.jsonl")
    assert edge_yolo("run", "p.yaml").status == detect("2025", "--save", "out").status == 0
    for name in ("labels.json", "out/IMG_0001.jpg", "log.jsonl"):
        before = Path(name).read_bytes()
        assert detect("c.mp4", "--json", name).status == 2
        assert Path(name).read_bytes() == before
    assert "one of the inputs" in detect("c.mp4", "--json", "m.onnx", "--force").err


def test_run_appends_only_to_its_own_kind_of_lines(edge_yolo):
    before = save_coco(Path(), [[(0, 0, 0)]]).read_bytes()
    Path("p.yaml").write_text(PIPELINE % "labels.json")
    assert "line 4: sinks.json: labels.json: it holds something other" in edge_yolo("run", "p.yaml").err
    assert Path("labels.json").read_bytes() == before
    Path("labels.json").write_text('{"source": "from the last release, which marked nothing"}\n')
    assert (edge_yolo("run", "p.yaml").status, len(json_lines("labels.json"))) == (0, 3)


@pytest.mark.parametrize(
    ("name", "kind", "flags"),
    [
        ("a.jsonl", "lines", "--json a.jsonl"),
        ("a.jsonl", "log", "--json a.jsonl"),
        ("o/c.mp4", "picture", "--save o"),
    ],
)
def test_a_file_that_is_being_written_is_refused_even_with_force(detect, name, kind, flags):
    with closing(GrowingOutput(Path(name), kind)) as first:
        first.file.write(b"so far\n")
        assert "another program is writing it" in detect("c.mp4", *flags.split(), "--force").err
    assert Path(name).read_bytes() == b"so far\n"


def test_of_two_runs_that_start_together_the_second_to_write_is_refused():
    with closing(LineOutput("a.jsonl")) as first, closing(LineOutput("a.jsonl")) as second:
        first.write("1")
        with pytest.raises(Exception, match="another program"):
            second.write("2")
    assert json_lines("a.jsonl") == [1]


def test_what_a_killed_run_was_writing_is_replaced(detect):
    killed = GrowingOutput(Path("a.jsonl"), "lines")
    killed.file.write(b"half a li")
    killed.file.close()
    assert detect("c.mp4", "--json", "a.jsonl").status == 0


def test_a_log_that_is_deleted_or_rotated_is_made_again():
    with closing(LineOutput("logs/a.jsonl", "log")) as log:
        log.write("1")
        shutil.rmtree("logs")
        log.write("2")
        Path("logs/a.jsonl").rename("a.1")
        log.write("3")
    assert (json_lines("a.1"), json_lines("logs/a.jsonl")) == ([2], [3])


def test_a_killed_runs_scratch_files_are_cleared_and_a_live_ones_are_not(tmp_path):
    program = "import os, pathlib, edge_yolo.core.files as f\nwith f.replacing(pathlib.Path('%s')) as s: "
    subprocess.run([sys.executable, "-c", program % "out/a" + "s.write_text('x'); os._exit(0)"], check=True)
    assert len(list(Path("out").glob("*.partial"))) == 1
    Path("out/mine.partial").touch()
    write_whole(Path("out/b"), b"b")
    assert sorted(path.name for path in Path("out").iterdir()) == ["b", "mine.partial"]
    with replacing(Path("out/c")) as scratch:
        scratch.write_text("c")
        subprocess.run([sys.executable, "-c", program % "out/d" + "s.write_text('d')"], check=True)
    assert Path("out/c").read_text() == "c"


def test_in_a_table_text_stays_text_and_numbers_stay_numbers():
    line = csv_line(["=1+1", "\t@x", 'a,"b"\nc', -1.5, None])
    assert next(csv.reader([line])) == ["'=1+1", "'\t@x", 'a,"b"\nc', "-1.5", ""]
