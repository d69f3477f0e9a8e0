import itertools
import json
import re
import shutil

import cv2
import pytest

from tests.backends.backends import picture, small_model_path
from tests.squares import save_model

# Format 1, as far as --compare reads it.
EARLIER = {
    "version": 1,
    "model": "old.onnx",
    "backend": "CPU",
    "sources": ["a.jpg"],
    "frame_size": "160x120",
    "pace": "flat out",
    "stages": {"total": {"p50_ms": 10, "p95_ms": 15, "p99_ms": 20, "max_ms": 0}},
    "throughput_fps": 50,
}


@pytest.fixture
def photo(tmp_path):
    cv2.imwrite(str(tmp_path / "<b>photo.png"), picture().planes[0])
    return tmp_path / "<b>photo.png"


@pytest.fixture
def profile(edge_yolo, photo):
    return lambda *more: edge_yolo(
        "profile", small_model_path(), photo, "--frames", 3, "--backend", "cpu", *more
    )


def test_it_needs_no_source(edge_yolo):
    done = edge_yolo("profile", "demo", "--frames", 2, "--backend", "cpu")
    assert done.status == 0
    assert "2 frames of the built-in scene at 1920x1080" in done.out
    assert re.search(r"^total( +\d+\.\d{3}){4}$", done.out, re.MULTILINE)
    assert "The bottleneck is" in done.out


def test_the_outputs_tell_the_same_story(profile, tmp_path):
    page, trace = tmp_path / "report.html", tmp_path / "trace.json"
    done = profile("--json", "-", "--html", page, "--trace", trace, "--budget-p99", 1e9)
    figures = json.loads(done.out)
    assert (done.status, figures["version"], figures["budget"]["met"]) == (0, 2, True)
    assert figures["peak_memory_mb"] > 20
    html, slices = (
        page.read_text(),
        [e for e in json.loads(trace.read_text())["traceEvents"] if e["ph"] == "X"],
    )
    for stage, times in figures["stages"].items():
        assert 0 < times["p50_ms"] <= times["p95_ms"] <= times["p99_ms"] <= times["max_ms"]
        assert f"<td>{stage}</td><td>{times['p50_ms']:.3f}</td>" in html
    totals_ms = [event["dur"] / 1000 for event in slices if event["name"] == "total"]
    assert len(totals_ms) == 3
    assert max(totals_ms) == pytest.approx(figures["stages"]["total"]["max_ms"], abs=0.002)
    assert {event["name"] for event in slices} == set(figures["stages"])
    assert "&lt;b&gt;photo.png" in html and "<b>" not in html
    assert not re.search(r"<script|<link|src=|https?://", html)


def test_slices_on_one_track_nest_even_when_frames_overlap(profile, tmp_path):
    assert profile("--pace", 1000, "--trace", tmp_path / "trace.json").status == 0
    slices = [e for e in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if e["ph"] == "X"]
    for first, second in itertools.permutations(slices, 2):
        if first["tid"] == second["tid"]:
            assert not first["ts"] < second["ts"] < first["ts"] + first["dur"] < second["ts"] + second["dur"]


def test_a_missed_budget_exits_with_1_after_writing(profile, tmp_path):
    done = profile("--budget-p99", 1e-6, "--json", tmp_path / "run.json")
    assert done.status == 1
    assert "MISSED" in done.out and "over the budget" in done.err
    assert json.loads((tmp_path / "run.json").read_text())["budget"] == {"p99_ms": 1e-6, "met": False}


def test_compare(profile, tmp_path):
    old, new = tmp_path / "old.json", tmp_path / "new.json"
    old.write_text(json.dumps(EARLIER), "utf-8-sig")
    done = profile("--compare", old, "--json", new)
    figures = json.loads(new.read_text())
    change, total = figures["comparison"], figures["stages"]["total"]
    assert change["stages"]["total"]["p99_ms"] == pytest.approx((total["p99_ms"] - 20) / 20, abs=1e-4)
    assert change["stages"]["total"]["max_ms"] is None
    assert change["throughput_fps"] == pytest.approx((figures["throughput_fps"] - 50) / 50, abs=1e-4)
    assert "earlier model: old.onnx" in done.out and "earlier frame size" not in done.out
    assert re.search(r"^network .* new$", done.out, re.MULTILINE)
    assert "under the same conditions" in profile("--compare", new).out


@pytest.mark.parametrize(
    ("content", "message"),
    [("", "not a profile"), ('{"version": 1, "map": 0.5}', "not a profile"), ('{"version": 3}', "format 3")],
)
def test_what_is_no_earlier_profile_is_refused_before_the_run(profile, tmp_path, content, message):
    (tmp_path / "old.json").write_text(content)
    done = profile("--compare", tmp_path / "old.json")
    assert done.status == 2
    assert message in done.err and "old.json" in done.err and "backend:" not in done.err


def test_no_input_is_overwritten(profile, photo, tmp_path):
    old = tmp_path / "old.json"
    old.write_text(json.dumps(EARLIER))
    assert profile("--compare", old, "--json", old).status == 2
    assert profile("--trace", small_model_path()).status == 2
    shutil.copy(photo, tmp_path / "another.jpg")
    assert profile("--html", tmp_path / "another.jpg").status == 2
    assert json.loads(old.read_text()) == EARLIER


def test_a_bad_file_is_reported_once_and_the_rest_are_profiled(profile, edge_yolo, tmp_path):
    (tmp_path / "bad.jpg").write_bytes(b"not a picture")
    done = profile(tmp_path / "bad.jpg")
    assert (done.status, done.err.count("bad.jpg")) == (2, 1)
    assert "The bottleneck is" in done.out
    alone = edge_yolo("profile", small_model_path(), tmp_path / "bad.jpg")
    assert alone.status == 2 and "nothing to profile" in alone.err


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (("--imgsz", 96), "imgsz"),
        (("--no-fit",), "fit"),
        (("--conf", 0.6), "conf"),
        (("--tile", 96), "tile"),
    ],
)
def test_a_comparison_names_whatever_changes_the_work(profile, tmp_path, flags, named):
    profile("--json", tmp_path / "old.json")
    told = profile("--compare", tmp_path / "old.json", *flags).out.replace("\n ", "")
    assert f"earlier {named}:" in told and "same conditions" not in told


def test_a_comparison_notices_another_model_under_the_same_name(edge_yolo, photo, tmp_path):
    run = ["profile", save_model(tmp_path / "m.onnx"), photo, "--frames", 1, "--backend", "cpu"]
    edge_yolo(*run, "--json", tmp_path / "old.json")
    save_model(tmp_path / "m.onnx", ("a", "b", "c"))
    assert "earlier model sha256:" in edge_yolo(*run, "--compare", tmp_path / "old.json", "--json", "-").out
