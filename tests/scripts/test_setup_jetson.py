"""scripts/setup_jetson.sh on a mock Jetson, whose programs only record how they were called."""

import os
import subprocess
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).resolve().parents[2]
RECORD = 'echo "${0##*/} $*" >> "$EDGE_YOLO_SYSROOT/calls"'
PYTHON = f"""
[ "$1" = -c ] && exec test -e "$EDGE_YOLO_SYSROOT/tensorrt"
{RECORD}
case "$*" in
*"[gpu,"*) command -v nvcc > "$EDGE_YOLO_SYSROOT/nvcc seen by pip" ;;
"-m venv"*)
    mkdir -p "$4/bin"
    printf 'home = %s\\ninclude-system-site-packages = true\\n' "${{0%/*}}" > "$4/pyvenv.cfg"
    for name in python pip edge-yolo; do cp "$0" "$4/bin/$name"; done ;;
doctor) exit "${{DOCTOR_STATUS:-0}}" ;;
esac
"""


class Jetson:
    def __init__(self, root):
        self.root, self.venv = root, root / "my env"
        self.write("etc/nv_tegra_release", "# R36 (release), REVISION: 4.3, GCID: 1, BOARD: generic\n")
        self.write("usr/local/cuda/include/cuda.h", "")
        self.write("tensorrt", "")
        self.program("usr/local/cuda/bin/nvcc", "")
        self.program("usr/bin/python3", PYTHON)
        self.program("tools/sudo", RECORD)
        self.program("tools/apt-get", RECORD)
        self.program("tools/id", "echo 1000")
        self.program("tools/dpkg-query", "echo installed")

    def write(self, name, text):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(text)

    def program(self, name, body):
        self.write(name, f"#!/bin/sh\n{body}\n")
        (self.root / name).chmod(0o755)

    def set_up(self, *flags, **variables):
        self.write("calls", "")
        environment = {
            "EDGE_YOLO_SYSROOT": str(self.root),
            "PATH": f"{self.root}/tools:{os.defpath}",
            **variables,
        }
        command = [CHECKOUT / "scripts" / "setup_jetson.sh", *flags, self.venv]
        self.done = subprocess.run(command, env=environment, capture_output=True, text=True)
        return (self.root / "calls").read_text().splitlines()


@pytest.fixture
def jetson(tmp_path):
    return Jetson(tmp_path)


@pytest.mark.parametrize(
    ("release", "pin"), [("36 (release), REVISION: 4.0", " numpy<2"), ("38 (release), REVISION: 2.1", "")]
)
def test_it_installs_into_a_venv_that_sees_jetpack(jetson, release, pin):
    jetson.write("etc/nv_tegra_release", f"# R{release}, GCID: 1\n# KERNEL_VARIANT: oot\n")
    calls = jetson.set_up()
    assert jetson.done.returncode == 0
    assert calls == [
        f"python3 -m venv --system-site-packages {jetson.venv}",
        "python -m pip install --upgrade pip",
        f"python -m pip install {CHECKOUT}[gpu,mqtt,serve,track]{pin}",
        "edge-yolo doctor",
    ]
    assert (jetson.root / "nvcc seen by pip").read_text() == f"{jetson.root}/usr/local/cuda/bin/nvcc\n"
    assert jetson.set_up() == calls[1:]


def test_only_missing_system_packages_are_installed(jetson):
    (jetson.root / "tensorrt").unlink()
    (jetson.root / "usr/local/cuda/bin/nvcc").unlink()
    jetson.program("tools/dpkg-query", '[ "$3" != python3-venv ] && echo installed')
    assert jetson.set_up()[:2] == [
        "sudo apt-get update",
        "sudo apt-get install --yes python3-venv nvidia-tensorrt-dev python3-libnvinfer nvidia-cuda-dev",
    ]


def test_the_library_that_jetpack_6s_tensorrt_lacks_is_installed(jetson):
    failure = '[ "$1" = -c ] && echo "ImportError: libnvdla_compiler.so: cannot open" >&2 && exit 1'
    jetson.program("usr/bin/python3", failure + PYTHON)
    assert "sudo apt-get install --yes nvidia-l4t-dla-compiler" in jetson.set_up()


def test_a_dry_run_changes_nothing(jetson):
    (jetson.root / "tensorrt").unlink()
    assert jetson.set_up("--dry-run") == []
    assert jetson.done.returncode == 0
    assert "+ sudo apt-get install" in jetson.done.stderr


def test_it_is_not_ready_if_doctor_finds_a_problem(jetson):
    jetson.set_up(DOCTOR_STATUS="1")
    assert (jetson.done.returncode, jetson.done.stdout) == (1, "")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("etc/nv_tegra_release", None, "not a Jetson"),
        ("etc/nv_tegra_release", None, "/usr/local/cuda/bin:$PATH pip install"),
        ("etc/nv_tegra_release", "# R36 (release), REVISION: 3.0", "Upgrade the board to JetPack 6.1"),
        ("etc/nv_tegra_release", "# R35 (release), REVISION: 6.0", "Upgrade the board to JetPack 6.1"),
        ("my env/pyvenv.cfg", "include-system-site-packages = false", "cannot see JetPack's TensorRT"),
        ("my env/pyvenv.cfg", "home = /opt/conda/bin\ninclude-system-site-packages = true", "cannot see"),
        ("my env/notes.txt", "mine", "not a virtual environment"),
    ],
)
def test_it_stops_before_changing_anything(jetson, name, text, message):
    if text is None:
        (jetson.root / name).unlink()
    else:
        jetson.write(name, text)
    assert jetson.set_up() == []
    assert jetson.done.returncode == 2
    assert message in jetson.done.stderr


def test_it_refuses_sudo(jetson):
    jetson.program("tools/id", "echo 0")
    assert jetson.set_up(SUDO_USER="someone") == []
    assert "without sudo" in jetson.done.stderr
