"""`doctor --self-test`, on a sound simulated GPU and on ones with faults."""

import json
import re

import pytest

from edge_yolo.backends.gpu.backend import GpuBackend
from edge_yolo.doctor import self_test
from edge_yolo.system import machine
from tests.building.builds import run


@pytest.fixture(autouse=True)
def short_timings(monkeypatch):
    monkeypatch.setattr(self_test, "_TIMED_SECONDS", 0)


@pytest.fixture
def first_case(simulated_gpu, monkeypatch, capsys):
    """Runs the FP32 case alone, and gives its row."""
    monkeypatch.setattr(self_test, "_CASES", self_test._CASES[:1])

    def row():
        status = run("doctor", "--json", "--self-test")
        finding = json.loads(capsys.readouterr().out)["findings"][-1]
        assert (finding["name"], status) == ("fp32 kernel", int(finding["status"] == "problem"))
        return finding["status"], finding["detail"]

    return row


def test_rows_come_as_they_are_known_and_timings_last(simulated_gpu, monkeypatch, capsys, caplog):
    printed, builds = [], []

    def watch(build):
        printed.append(capsys.readouterr())
        builds.append(build)

    monkeypatch.setattr(simulated_gpu.tensorrt._bugs, "active", [watch])
    assert run("doctor", "--self-test") == 0
    (notice,) = caplog.messages
    assert re.search(r"may take \d+ minutes", notice)
    assert "ok       GPU" in printed[0].out
    assert printed[1].out.startswith("ok       fp32 kernel")
    assert printed[2].out.startswith("ok       fp16 kernel")
    rest = "".join(part.out for part in (*printed[3:], capsys.readouterr()))
    assert re.match(r"ok +int8 kernel .* known objects, also with frames in flight", rest)
    # The plugin needs TensorRT's headers, which no package holds.
    assert "ok       fp16 plugin" in rest or "NvInferRuntime.h" in rest
    assert re.search(
        r"fp16 speed .* [\d.]+ ms; \d+ frames/s.*Simulated GPU\nok +int8 speed .*\n\nModels run", rest
    )

    assert [build.level for build in builds] == [0, 3, 3, 0][: len(builds)]
    heights = [build.proto.graph.input[0].type.tensor_type.shape.dim[2].dim_value for build in builds]
    assert heights[:2] == [512, 0]  # one static, and one for every shape
    assert all(build.nodes(op) for build in builds for op in ("Split", "MatMul", "Softmax"))


@pytest.mark.parametrize("layer", ["Softmax", "MatMul", "Split"])
def test_a_wrong_layer_of_recent_yolos_is_found(simulated_gpu, first_case, monkeypatch, layer):
    monkeypatch.setattr("edge_yolo.building.engine.fallbacks", lambda *_: ())
    bugs = [lambda build: build.miscompile(build.nodes(layer)[0])]
    monkeypatch.setattr(simulated_gpu.tensorrt._bugs, "active", bugs)
    status, detail = first_case()
    assert status == "problem"
    assert "TensorRT miscompiled it" in detail


def test_a_fall_back_is_in_the_row(simulated_gpu, first_case, monkeypatch):
    bugs = [lambda build: build.has_timing_cache and build.refuse()]
    monkeypatch.setattr(simulated_gpu.tensorrt._bugs, "active", bugs)
    status, detail = first_case()
    assert status == "ok"
    assert "only with optimisation level 2" in detail


def test_results_that_go_astray_only_in_flight_are_found(first_case, monkeypatch):
    submit, submitted = GpuBackend.submit, []

    def with_stale_frames(backend, frames, settings):
        submitted.append(frames)
        return submit(backend, submitted[0][:1] * len(frames), settings)

    monkeypatch.setattr(GpuBackend, "detect", lambda *given: submit(*given).collect())
    monkeypatch.setattr(GpuBackend, "submit", with_stale_frames)
    status, detail = first_case()
    assert status == "problem"
    assert "with several frames in flight" in detail


def test_with_no_gpu_it_says_that_it_ran_on_the_cpu(monkeypatch, capsys):
    monkeypatch.setattr(machine, "gpu_present", lambda: False)
    monkeypatch.setattr(self_test, "_CASES", self_test._CASES[1::2])
    assert run("doctor", "--self-test") == 0
    assert re.search(r"ok +fp16 on the CPU .*\nok +fp16 speed .*CPU, ONNX Runtime", capsys.readouterr().out)
