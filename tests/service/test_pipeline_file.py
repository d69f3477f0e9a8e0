import configparser
import shlex
import shutil

import pytest

from edge_yolo.service.config import read_config
from edge_yolo.service.document import Document
from tests.clips import play, save_clip
from tests.servers import ROOT
from tests.squares import picture
from tests.streaming.doubles import json_lines

PIPELINE = """\
version: 1
model: m.onnx
detector: {backend: cpu, conf: 0.5}
cameras:
  - name: no
    source: c.mp4
    zones:
      - name: left
        polygon: [[0, 0], [0.5, 0], [0.5, 1], [0, 1]]
  - name: 010
    source: c.mp4
    conf: 0.9
  - name: ../blue only
    source: c.mp4
    classes: [blue]
sinks:
  json: out/results.jsonl
  video: {folder: out}
"""


@pytest.fixture
def run(rig, edge_yolo, monkeypatch):
    save_clip(rig.folder / "c.mp4", picture((0, 1, 2), (2, 4, 2, 170)), [0, 100, 200])
    (rig.folder / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")

    def run_text(text, *flags):
        (rig.folder / "p.yaml").write_bytes(text.encode())
        return edge_yolo("run", "../p.yaml", *flags)

    return run_text


def test_each_camera_has_its_own_thresholds_zones_and_video(rig, run):
    assert run("\ufeff" + PIPELINE.replace("\n", "\r\n")).status == 0
    lines = json_lines(rig.folder / "out/results.jsonl")
    labels = {line["source"]: [entry["label"] for entry in line["detections"]] for line in lines}
    assert labels == {"no": ["red", "blue"], "010": ["red"], "../blue only": ["blue"]}
    zoned = [line for line in lines if line["source"] == "no"]
    assert [(line["zones"], len(line["events"])) for line in zoned] == [
        ({"left": 0}, 0),
        ({"left": 1}, 1),
        ({"left": 1}, 0),
    ]
    videos = {path.name.rpartition("-")[0]: len(play(path)) for path in (rig.folder / "out").glob("*.mp4")}
    assert videos == {"no": 3, "010": 3, "blue-only": 3}


def test_a_restart_loses_nothing_even_after_half_a_line(rig, run):
    results = rig.folder / "out/results.jsonl"
    run(PIPELINE)
    results.write_text(results.read_text() + '{"sour')
    run(PIPELINE)
    assert [line.endswith("}") for line in results.read_text().splitlines()] == [True] * 9 + [False] + [
        True
    ] * 9
    assert len(list(results.parent.glob("*.mp4"))) == 6


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("version: 1\n", "", "version: it is missing"),
        ("version: 1", "version: 2", "line 1: version: this edge-yolo cannot read"),
        ("m.onnx", "gone.onnx", "line 2: model: ../gone.onnx"),
        ("backend: cpu", "backend: gpu", "line 3: detector.backend: expected one of"),
        ("conf: 0.5", "classes: bleu", "line 3: detector.classes: the model has no class"),
        ("conf: 0.9", "conf: 90", "line 12: cameras[1].conf: expected a number from 0 to 1"),
        ("conf: 0.9", "conf: 0,9", "line 12: cameras[1].conf: expected a number"),
        ("conf: 0.9", "confi: 0.9", "line 12: cameras[1].confi: there is no such key. Did you mean conf?"),
        ("conf: 0.9", "source: c.mp4", "line 12: source is given twice"),
        ("    conf: 0.9", "\tconf: 0.9", "line 12: not valid YAML: a tab"),
        ("    source: c.mp4\n    conf", "    conf", "line 10: cameras[1]: add the key source"),
        ("name: 010", "name: no", "line 10: cameras[1].name: 'no' is used twice"),
        ("[blue]", "[bleu]", "line 15: cameras[2].classes: the model has no class 'bleu'"),
        (
            "[0.5, 1]",
            "[640, 480]",
            "line 9: cameras[0].zones[0].polygon[2][0]: expected a number <= 1.0; points",
        ),
        ("[0.5, 1], [0, 1]", "[1, 0]", "line 8: cameras[0].zones[0]: this polygon has no area"),
        ("c.mp4", "gone.mp4", "line 6: cameras[0].source: ../gone.mp4"),
        ("out/results.jsonl", "p.yaml", "line 17: sinks.json: ../p.yaml: this is one of the inputs"),
        ("video: {folder: out}", "serve: {address: '0.0.0.0:1'}", "line 18: sinks.serve.address: Serving on"),
        (
            "conf: 0.9",
            "password: ${NEVER_SET}",
            "line 12: cameras[1].password: the environment variable NEVER_SET",
        ),
        *(
            ("conf: 0.9", f"password{written}", "line 1")
            for written in (
                ": *Zq7",
                ": !Zq7",
                ": &Zq7",
                ": @Zq7",
                ": #Zq7",
                ": [Zq7]",
                ":Zq7",
                ": Zq7: x",
                ": {Zq7}",
            )
        ),
        ("video: {folder: out}", "mqtt: {url: 'mqtt://localhost', password: a,Zq7}", "line 18: sinks.mqtt"),
    ],
)
def test_a_fault_is_named_by_key_and_line_and_no_secret_is_repeated(run, old, new, message):
    outcome = run(PIPELINE.replace(old, new, 1), "--check", "--debug")
    assert outcome.status == 2
    assert message in outcome.err
    assert "Zq7" not in outcome.err


@pytest.mark.servers
def test_the_example_and_its_unit_agree_and_pass_the_check(rig, edge_yolo, monkeypatch):
    rig.needs("aiohttp")
    rig.needs("paho")
    unit = configparser.ConfigParser(interpolation=None, strict=False)
    unit.read(ROOT / "examples/edge-yolo.service")
    assert shlex.split(unit["Service"]["ExecStart"])[1:] == ["run", "/etc/edge-yolo/pipeline.yaml"]
    for name in ("CAMERA_PASSWORD", "MQTT_PASSWORD"):
        monkeypatch.setenv(name, "Zq7")
    assert read_config(Document.read(ROOT / "examples/pipeline.yaml")).cameras[0].password == "Zq7"
    shutil.copy(ROOT / "examples/demo.yaml", "demo.yaml")
    outcome = edge_yolo("run", "demo.yaml", "--check")
    assert outcome.status == 0
    assert outcome.out.count("the built-in scene") == 2
