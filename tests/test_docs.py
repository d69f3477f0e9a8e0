"""The README's commands run, and the manual's links lead somewhere."""

import importlib.util
import pkgutil
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from edge_yolo.media.images import write_image
from edge_yolo.media.scene import scene_frames
from edge_yolo.models.references import model_path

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
    example = re.search(
        r"## Pipeline\n.*?```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL
    )[1]
    *crossings, total = run(users_folder, "-c", example).splitlines()
    assert crossings and total == f"total: {len(crossings)}"
    assert len((users_folder / "results.jsonl").read_text().splitlines()) == 150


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
