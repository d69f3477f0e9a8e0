import json
import os
import subprocess
import sys

import pytest

from edge_yolo.cli.main import COMMANDS
from edge_yolo.core.errors import CheckError, InputError
from edge_yolo.media import sources


def program(*arguments, **options):
    command = [sys.executable, "-m", "edge_yolo", *arguments]
    return subprocess.run(command, stderr=subprocess.PIPE, text=True, **options)


def test_help_lists_every_command_and_imports_nothing_heavy():
    run = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "edge_yolo", "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    imported = {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"numpy", "cv2", "av", "onnx", "onnxruntime", "rich", "PIL", "logging", "hashlib"}
    assert all(f"  {name} " in run.stdout for name in COMMANDS)


@pytest.mark.parametrize(
    ("error", "status"), [(InputError("[b]it"), 2), (CheckError("[b]it"), 1), (KeyError("[b]it"), 3)]
)
def test_a_failure_is_one_line_unless_debugging(edge_yolo, monkeypatch, error, status):
    def fail(*arguments):
        raise error

    monkeypatch.setattr(sources, "expand", fail)
    outcome = edge_yolo("detect", "demo", "a.jpg")
    assert (outcome.status, outcome.out, outcome.err.count("\n")) == (status, "", 1)
    assert "[b]it" in outcome.err
    assert "Traceback" in edge_yolo("detect", "demo", "a.jpg", "--debug").err
    assert "Traceback" in edge_yolo("--debug", "detect", "demo", "a.jpg").err


@pytest.mark.parametrize(
    ("arguments", "closed"), [(["--help"], False), (["--version"], False), (["inspect", "demo"], True)]
)
def test_a_full_or_closed_stdout_gets_one_line(arguments, closed):
    with open("/dev/full", "w") as full:  # noqa: PTH123
        run = program(*arguments, stdout=full, preexec_fn=lambda: closed and os.close(1))
    assert (run.returncode, run.stderr.count("\n")) == (2, 1)
    assert "stdout: cannot be written" in run.stderr


@pytest.mark.parametrize("arguments", [["--help"], ["detect", "--help"], ["--version"]])
def test_help_into_a_pipe_that_nobody_reads_gets_one_line(arguments):
    reader, writer = os.pipe()
    os.close(reader)
    run = program(*arguments, stdout=writer)
    os.close(writer)
    assert (run.returncode, run.stderr) == (2, "edge-yolo: error: stdout: cannot be written: Broken pipe.\n")


def test_with_stderr_closed_stdout_holds_only_the_results():
    arguments = "detect", "demo", "demo://", "--duration", "0.01", "--backend", "cpu"
    run = program(*arguments, stdout=subprocess.PIPE, preexec_fn=lambda: os.close(2))
    assert (run.returncode, json.loads(run.stdout)["frame"]) == (0, 0)


@pytest.mark.parametrize("before", [[], ["run", "p.yaml"]])
def test_a_usage_error_repeats_no_password(edge_yolo, before):
    outcome = edge_yolo(*before, "rtsp://admin:Zq7@192.0.2.1/a?sig=Zq7")
    assert (outcome.status, "192.0.2.1" in outcome.err, "Zq7" in outcome.err) == (2, True, False)
