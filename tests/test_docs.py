"""The commands of the README and the guide run, and the manual's links lead somewhere."""

import csv
import importlib.util
import os
import pkgutil
import re
import shlex
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from edge_yolo.media.images import write_image
from edge_yolo.media.scene import scene_frames
from edge_yolo.models.references import model_path
from tests.servers import fetch, free_port, until

ROOT = Path(__file__).parents[1]
README = (ROOT / "README.md").read_text()
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def run(folder, *arguments):
    done = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def users_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("user")
    shutil.copy(model_path("demo"), folder / "model.onnx")
    for seed in range(3):
        ((frame, _),) = scene_frames(seed=seed, count=1)
        write_image(folder / "photos" / f"{seed}.jpg", frame.planes[0])
    run(folder, "-m", "edge_yolo", "detect", "demo", "demo://", "--duration", "0.2", "--save", "made")
    next((folder / "made").glob("*.mp4")).rename(folder / "clip.mp4")
    return folder


@pytest.mark.parametrize("line", re.findall(r"^edge-yolo .*", README, re.MULTILINE))
def test_each_readme_command(users_folder, line):
    arguments = shlex.split(line, comments=True)[1:]
    if arguments[0] == "build" and not any(map(importlib.util.find_spec, ("tensorrt", "tensorrt_rtx"))):
        pytest.skip("TensorRT is not installed")
    before = set(users_folder.iterdir())
    printed = run(users_folder, "-m", "edge_yolo", *arguments)
    assert printed or set(users_folder.iterdir()) > before


@pytest.mark.parametrize("page", ["README.md", "docs/python.md"])
def test_the_first_python_example(users_folder, page):
    shutil.copy(users_folder / "photos" / "0.jpg", users_folder / "photo.jpg")
    example = re.search(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[1]
    assert re.search("gear|nut|bolt|washer", run(users_folder, "-c", example))


def test_the_application_that_embeds_a_pipeline(users_folder):
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/embedding.md").read_text(), re.DOTALL)[1]
    *crossings, total = run(users_folder, "-c", example).splitlines()
    assert crossings and total == f"total: {len(crossings)}"
    assert len((users_folder / "results.jsonl").read_text().splitlines()) == 150


@pytest.mark.servers
def test_the_guide_from_a_model_to_its_counts(rig, tmp_path):
    """One shell runs the guide's blocks in order. Each YAML block is added to the end of site.yaml."""
    rig.needs("aiohttp", "prometheus_client")
    (tmp_path / "edge_yolo").symlink_to(ROOT / "edge_yolo")
    port, site, done = free_port(), tmp_path / "site", tmp_path / "done"
    guide = (ROOT / "docs/guide.md").read_text().replace("8080", str(port))
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    options = {"cwd": tmp_path, "env": os.environ | {"PATH": path}, "text": True, "start_new_session": True}

    def page(address):
        with suppress(OSError):  # it is not listening yet
            status, body = fetch(f"http://127.0.0.1:{port}/{address}")
            return status == 200 and body

    with subprocess.Popen(["bash", "-e"], stdin=subprocess.PIPE, **options) as shell:
        try:
            for language, block in re.findall(r"```(sh|yaml)\n(?!sudo)(.*?)```", guide, re.DOTALL):
                if language == "yaml":
                    block = f"cat >>site.yaml <<'END'\n{block}END\n"
                # `bash -e` would go on after a failure inside `a && b`.
                print(block.replace(" && ", "\n"), f"touch {done}", file=shell.stdin, flush=True)
                until(lambda: done.exists() or shell.poll() is not None, block)
                assert done.exists(), block
                done.unlink()
                if block.endswith("&\n"):
                    until(lambda: page("healthz"), "a healthy pipeline")
                elif "-HUP" in block:
                    until(lambda: b'"cross"' in (page("events") or b""), "a crossing")
        finally:
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
    assert (site / "tried/demo.mp4").stat().st_size and (site / "speed.html").stat().st_size
    first, *_ = csv.DictReader((site / "counts.csv").read_text("utf-8-sig").splitlines())
    assert (first["source"], first["line"], first["direction"]) == ("belt", "counter", "in")


def test_systemd_accepts_the_unit(tmp_path):
    if not shutil.which("systemd-analyze"):
        pytest.skip("systemd-analyze is not installed")
    unit = (ROOT / "examples/edge-yolo.service").read_text()
    here = tmp_path / "edge-yolo.service"
    here.write_text(unit.replace("/opt/edge-yolo/.venv/bin", str(Path(sys.executable).parent)))
    done = subprocess.run(["systemd-analyze", "verify", here], capture_output=True, text=True)
    # An unknown key or a bad value is only a warning, which names the unit.
    assert done.returncode == 0 and here.name not in done.stderr, done.stderr


def test_the_readme_links_every_page():
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in README] == []


def test_the_source_files_that_the_manual_names():
    named = re.findall(r"`((?:\w+/)+(?:\w+\.(?:py|sh))?)`", "".join(page.read_text() for page in PAGES))
    tops = {path.name for folder in (ROOT, ROOT / "edge_yolo") for path in folder.iterdir()}
    ours = [name for name in named if name.partition("/")[0] in tops]
    assert ours
    assert [
        name for name in ours if not (ROOT / name).exists() and not (ROOT / "edge_yolo" / name).exists()
    ] == []


def test_the_import_paths_that_the_manual_shows():
    shown = set(re.findall(r"edge_yolo(?:\.\w+){2,}", "".join(page.read_text() for page in PAGES)))
    assert shown
    assert all(map(pkgutil.resolve_name, shown))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for target, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if heading:
            titles = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
