"""Every command that writes: no input is replaced, and a write that fails costs nothing else."""

import resource
import shutil
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest

from edge_yolo.media.video_writer import VideoWriter
from tests.clips import save_clip
from tests.models.darknet import models
from tests.squares import picture, save_coco, save_model

REPORTING = ["detect m.onnx images", "eval m.onnx labels.json", "profile m.onnx images --frames 2"]


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_model(Path("m.onnx"))
    save_coco(Path(), [[(0, 0, 0), (1, 2, 1)], [(2, 5, 3)]])
    models.write("v3", Path())
    for name in ("m.names", "listed.txt"):
        Path(name).write_text("a\nb\nc\n")
    Path("spec.yaml").write_text("names: listed.txt\n")
    Path("m.onnx_data").write_text("weights")
    Path("other.jpg").write_text("a photo that is no input")


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@contextmanager
def full_disk():
    """Python ignores SIGXFSZ, so writes past this size fall short and then fail."""
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (40, usual[1]))
    try:
        with mock.patch("sys.dont_write_bytecode", True):  # Python would keep a .pyc that was cut short
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)


@pytest.mark.parametrize("command", [*REPORTING, "anchors labels.json -k 1 --model v3.cfg"])
def test_json_replaces_nothing_that_the_model_reads_and_no_photo(edge_yolo, command):
    files = ["v3.cfg", "v3.weights"] if "v3" in command else ["m.onnx", "m.onnx_data"]
    before = contents()
    for name in [*files, "m.names", "spec.yaml", "listed.txt", "other.jpg"]:
        outcome = edge_yolo(*command.split(), "--spec", "spec.yaml", "--json", name)
        assert outcome.status == 2
        assert ("--force" if name == "other.jpg" else "one of the inputs") in outcome.err
    assert contents() == before


@pytest.mark.parametrize("name", ["m.names", "listed.txt", "c.mp4", "ca.pem"])
def test_a_pipeline_appends_to_none_of_its_inputs(edge_yolo, name):
    save_clip(Path("c.mp4"), picture(), [0])
    Path("ca.pem").write_text("a certificate")
    Path("p.yaml").write_text(
        "version: 1\nmodel: m.onnx\ndetector: {names: listed.txt}\ncameras: [{name: a, source: c.mp4}]\n"
        f"sinks: {{json: {name}, mqtt: {{url: 'mqtts://127.0.0.1', ca: ca.pem}}}}"
    )
    assert "one of the inputs" in edge_yolo("run", "p.yaml", "--check").err


def test_a_recording_that_is_played_again_is_not_deleted_as_old(edge_yolo):
    played, old = Path("a-20200101T000000Z.mp4"), Path("a-20200102T000000Z.mp4")
    with VideoWriter(played) as recording:
        for step in range(12):
            recording.write(picture(), step / 10)
    shutil.copy(played, old)
    Path("p.yaml").write_text(
        f"version: 1\nmodel: m.onnx\ndetector: {{backend: cpu}}\ncameras: [{{name: a, source: {played}}}]\n"
        "sinks: {video: {folder: ., keep: 1, segment_s: 1}}"
    )
    assert edge_yolo("run", "p.yaml").status == 0
    assert (played.exists(), old.exists()) == (True, False)


@pytest.mark.parametrize("command", ["convert v3.cfg v3.weights", "build v3.cfg --onnx-only"])
def test_a_model_is_not_written_through_a_link_to_its_weights(edge_yolo, command):
    Path("out.onnx").symlink_to("v3.weights")
    assert "one of the inputs" in edge_yolo(*command.split(), "-o", "out.onnx").err


@pytest.mark.parametrize(
    "command",
    [
        "convert v3.cfg v3.weights -o old.onnx",
        "build m.onnx --onnx-only --precision fp32 --check images -o old.onnx",
        "anchors labels.json -k 1 --json old.json",
        *(f"{command} --backend cpu --json old.json" for command in REPORTING[1:]),
    ],
)
def test_a_full_disk_keeps_the_earlier_output(edge_yolo, command):
    shutil.copy("m.onnx", name := command.split()[-1])
    before = contents()
    with full_disk():
        outcome = edge_yolo(*command.split(), "--force")
    assert outcome.status == 2
    assert f"{name}: cannot be written" in outcome.err
    assert contents() == before


@pytest.mark.parametrize("command", REPORTING[1:])
def test_one_report_that_cannot_be_written_does_not_cost_the_next(edge_yolo, command):
    outcome = edge_yolo(*command.split(), "--backend", "cpu", "--json", "/dev/full", "--html", "r.html")
    assert outcome.status == 2
    assert "/dev/full: cannot be written: No space" in outcome.err
    assert "</html>" in Path("r.html").read_text("utf-8")
