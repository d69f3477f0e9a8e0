"""The logic of scripts/check_gpu.sh, run in the simulation."""

import os
import re
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[4] / "scripts/check_gpu.sh"


def check(env, tmp_path):
    quick = {"ROUNDS": "1", "PYTEST_ADDOPTS": "-k 'test_no_detections or test_empty_and_inverted'"}
    env = {**env, **quick, "PYTHON": sys.executable, "REPORT": str(tmp_path / "report.md")}
    return subprocess.run([SCRIPT], env=env, capture_output=True, text=True)


def test_the_report_names_each_step_and_a_failure_fails_the_script(simulated_gpu, tmp_path):
    sanitizer = tmp_path / "compute-sanitizer"
    sanitizer.write_text('#!/bin/sh\necho "ran $2"\n[ "$2" = memcheck ]\n')
    sanitizer.chmod(0o755)
    done = check({**simulated_gpu.env, "PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}, tmp_path)
    report = (tmp_path / "report.md").read_text()
    assert done.returncode == 1
    assert re.findall(r"^## .*: (\w+)$", report, re.MULTILINE) == ["passed"] * 4 + ["FAILED"] * 2, report
    assert report.strip().endswith("FAILED\n- compute-sanitizer racecheck")
    assert re.findall(r"(\d+) passed", report) == ["1", "3", "1"]
    assert "simulation, not hardware" in report
    assert report.count("| not measured |") == 17
    assert not re.search(r"\| [\d.]+ \|", report)


def test_with_no_gpu_there_is_no_report(simulated_gpu, tmp_path):
    env = simulated_gpu.env
    del env["SIMGPU_ENABLED"]
    done = check(env, tmp_path)
    assert done.returncode == 2
    assert "GPU 0 cannot be opened" in done.stderr
    assert not (tmp_path / "report.md").exists()
