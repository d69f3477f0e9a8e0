"""An Arm board with cores switched off, on which ONNX Runtime may abort as it is imported."""

import json
import subprocess
import sys

import pytest

from edge_yolo.models.onnx import onnx_runtime

ON_THE_BOARD = """
import pathlib, platform, sys
from edge_yolo.cli.main import main
from edge_yolo.models.onnx import onnx_runtime
from edge_yolo.system import machine
machine.ROOT = pathlib.Path()
platform.machine, onnx_runtime.OFFLINE_CORES = lambda: "aarch64", pathlib.Path("offline")
main(sys.argv[1:])
"""


@pytest.fixture
def board(tmp_path):
    (tmp_path / "offline").write_text("8-11\n")
    (tmp_path / "etc").mkdir()
    modes = "< POWER_MODEL ID=0 NAME=15W >\n< POWER_MODEL ID=2 NAME=MAXN_SUPER >\n"
    (tmp_path / "etc/nvpmodel.conf").write_text(modes)
    (tmp_path / "onnxruntime.py").write_text("import os; os.kill(os.getpid(), 9)")

    def run(*arguments):
        command = [sys.executable, "-c", ON_THE_BOARD, *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    return run


@pytest.mark.parametrize("command", ["demo --backend cpu", "build demo --onnx-only -o demo.onnx"])
def test_a_crash_becomes_a_message(board, command):
    done = board(*command.split())
    assert done.returncode == 2
    assert "cores 8-11" in done.stderr
    assert "nvpmodel -m 2" in done.stderr


def test_doctor_survives_and_gives_the_fix(board):
    findings = {
        finding["name"]: finding for finding in json.loads(board("doctor", "--json").stdout)["findings"]
    }
    assert findings["onnxruntime"]["status"] == "problem"
    assert "nvpmodel -m 2" in findings["onnxruntime"]["fix"]


def test_the_trial_runs_to_its_end_where_onnx_runtime_works():
    subprocess.run([sys.executable, "-c", onnx_runtime._TRIAL], check=True)
