"""Real kills, real full disks and real rivals: the engine on disk is always one whole build."""

import hashlib
import itertools
import shlex
import shutil
import signal
import subprocess
import sys

import pytest

import edge_yolo
from edge_yolo.backends.gpu.engine.store import read_engine
from tests.building.builds import manifest_of, pair

# Saves the engine at argv[1] over the one at argv[2], dying just before its Nth operation on a file.
DYING_SAVE = """
import os, signal, sys
from pathlib import Path
from edge_yolo.backends.gpu.engine.store import read_engine, save_engine

new = read_engine(Path(sys.argv[1]))
for line in sys.stdin:
    if (child := os.fork()) == 0:
        left = [int(line)]
        def count(event, _):
            if event in ("open", "os.rename", "os.remove"):
                left[0] -= 1
                if left[0] < 0:
                    os.kill(os.getpid(), signal.SIGKILL)
        sys.addaudithook(count)
        save_engine(Path(sys.argv[2]), *new)
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""

REPEATED_SAVE = """
import sys
from pathlib import Path
from edge_yolo.backends.gpu.engine.store import read_engine, save_engine

new = read_engine(Path(sys.argv[1]))
print(flush=True), input()
for _ in range(40):
    save_engine(Path(sys.argv[2]), *new)
"""

# The command line, which sends itself a signal from inside TensorRT's build and reports if that is cancelled.
SIGNALLED_BUILD = """
import os, sys, time
from edge_yolo.cli.main import main
from edge_yolo.backends.gpu.engine.builder import Phases

def step(self, name, step):
    if not self.cancelled:
        os.kill(os.getpid(), int(sys.argv[1]))
    while not self.cancelled:
        time.sleep(0.01)
    print("step")

Phases.step = step
main(sys.argv[2:])
"""


def python(code, *arguments, **options):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, **options)


def copy_engine(source, target):
    for ending in ("", ".json"):
        shutil.copy(f"{source}{ending}", f"{target}{ending}")


@pytest.fixture
def old(rtx, model, tmp_path):
    return edge_yolo.build(model, tmp_path / "old.engine", precision="fp32")


@pytest.fixture
def new(rtx, model, tmp_path):
    return edge_yolo.build(model, tmp_path / "new.engine", precision="fp32", imgsz=64)


@pytest.mark.parametrize("earlier", ["ours", "trtexec's", "none"])
def test_a_kill_at_any_instant_of_saving_leaves_one_whole_engine(old, new, tmp_path, earlier):
    path, outcomes = tmp_path / "out" / "m.engine", []
    before = {"ours": read_engine(old), "trtexec's": (old.read_bytes(), None), "none": None}[earlier]
    with python(DYING_SAVE, new, path) as saver:
        for instant in itertools.count():
            shutil.rmtree(path.parent, ignore_errors=True)
            path.parent.mkdir()
            if before:
                (copy_engine if earlier == "ours" else shutil.copy)(old, path)
            print(instant, file=saver.stdin, flush=True)
            status = int(saver.stdout.readline())
            outcomes.append([before, read_engine(new)].index(read_engine(path) if path.exists() else None))
            if status == 0:
                break
            assert status == -signal.SIGKILL
    assert outcomes == sorted(outcomes)
    assert outcomes.count(0) > 5
    assert outcomes.count(1) > 1
    assert pair(path) == pair(new)


@pytest.mark.parametrize(("sent", "status"), [(signal.SIGKILL, -signal.SIGKILL), (signal.SIGINT, 130)])
def test_a_build_stopped_inside_tensorrt_keeps_the_earlier_engine(old, model, tmp_path, sent, status):
    before, files = pair(old), set(tmp_path.iterdir())
    command = [sys.executable, "-c", SIGNALLED_BUILD, str(int(sent)), "build", model, "-o", old]
    build = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert build.returncode == status
    assert build.stdout.count("step") <= 2  # a whole build takes over a hundred
    assert "Traceback" not in build.stderr
    assert (pair(old), set(tmp_path.iterdir())) == (before, files)


def test_a_full_disk_keeps_the_earlier_engine(old, model, tmp_path):
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"]).returncode:
        pytest.skip("mounting a small disk needs user namespaces")
    disk, after = tmp_path / "disk", tmp_path / "after"
    disk.mkdir()
    # Room for the earlier pair and a new manifest, but not for a new plan as well.
    size = old.stat().st_size * 3 // 2 + 2 * len(old.with_name("old.engine.json").read_bytes()) + 8192
    build = shlex.join([sys.executable, "-m", "edge_yolo", "build", str(model), "--precision", "fp32"])
    script = f"""
        mount -t tmpfs -o size={size} none disk && cp old.engine old.engine.json disk || exit 77
        {build} --no-fit -o disk/old.engine; status=$?; cp -a disk after; exit $status"""
    done = subprocess.run(
        ["unshare", "-rm", "sh", "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    if done.returncode == 77:
        pytest.skip("this system does not let a user mount a tmpfs")
    assert done.returncode == 2
    assert "cannot be written: No space left on device" in done.stderr
    assert pair(after / "old.engine") == pair(old)
    assert not list(after.glob("*.partial"))


def test_a_reader_never_sees_two_rival_saves_mixed(old, new, tmp_path):
    path, whole = tmp_path / "m.engine", [read_engine(old), read_engine(new)]
    copy_engine(old, path)
    with python(REPEATED_SAVE, old, path) as first, python(REPEATED_SAVE, new, path) as second:
        for saver in (first, second):
            saver.stdout.readline()
        for saver in (first, second):
            print(file=saver.stdin, flush=True)
        while None in (first.poll(), second.poll()):
            assert read_engine(path) in whole
    assert (first.returncode, second.returncode) == (0, 0)
    assert pair(path) in (pair(old), pair(new))


def test_two_builds_at_once_leave_one_of_them(rtx, model):
    command = [sys.executable, "-m", "edge_yolo", "build", model, "--precision", "fp32", "--imgsz"]
    builds = [subprocess.Popen([*command, size]) for size in ("64", "128")]
    assert [build.wait() for build in builds] == [0, 0]
    engine = model.with_suffix(".engine")
    assert manifest_of(engine)["plan_sha256"] == hashlib.sha256(engine.read_bytes()).hexdigest()
    assert manifest_of(engine)["replaces"] is None
