"""Each step of the ladder, against a TensorRT that has the bug which that step is for."""

import enum

import pytest

import edge_yolo
from edge_yolo import CheckError, Detector
from edge_yolo.backends.gpu.backend import GpuBackend
from edge_yolo.backends.gpu.engine.builder import build_plan
from edge_yolo.backends.gpu.engine.shape_profile import Profile
from edge_yolo.building.fallbacks import fallbacks
from edge_yolo.building.precision import convert
from edge_yolo.doctor.self_test import self_test_model
from edge_yolo.models.model import Model
from tests.backends.backends import assert_same, picture
from tests.building import breakages
from tests.building.builds import manifest_of, pair, run
from tests.building.precision.precisions import amplify, error, in_fp16, in_int8, model_in
from tests.exports import save_export


@pytest.fixture
def model(tmp_path):
    return save_export(tmp_path / "model.onnx", attention="whole")


def half_scale_before_an_add(build):
    added = {name for node in build.nodes("Add") for name in node.input}
    return any(n.output[0] in added and build.is_half(n.input[1]) for n in build.nodes("DequantizeLinear"))


FP16_BUGS = {
    "optimisation level 2": lambda build: build.level > 2,
    "weak typing": lambda build: not build.weakly_typed,
    "attention in FP32": lambda build: any(
        build.is_half(node.output[0]) for node in (*build.nodes("Softmax"), *build.nodes("MatMul"))
    ),
    "FP32 in place of FP16": lambda build: build.is_half(build.nodes("Conv")[0].output[0]),
    "optimisation level 0 and no FP16": lambda build: build.level > 0,
}


@pytest.mark.parametrize("effect", ["refuse", "miscompile"])
@pytest.mark.parametrize("step", FP16_BUGS)
def test_the_first_step_that_works_is_used_logged_and_recorded(model, bugs, builds, caplog, step, effect):
    bugs.append(lambda build: FP16_BUGS[step](build) and getattr(build, effect)())
    engine, steps = edge_yolo.build(model), list(FP16_BUGS)
    manifest = manifest_of(engine)
    assert (manifest["fallback"], manifest["weakly_typed"]) == (step, step == "weak typing")
    assert manifest["precision"] == ("fp32" if step in steps[-2:] else "fp16")
    assert [build.has_timing_cache for build in builds] == [True] + [False] * (steps.index(step) + 1)
    assert [build.weakly_typed for build in builds] == ["FP16" in build.flags for build in builds]
    assert f"the build worked with {step}" in caplog.text
    assert ("TensorRT miscompiled it" in caplog.text) == (effect == "miscompile")
    with Detector(engine) as on_gpu, Detector(model, backend="cpu") as on_cpu:
        assert len(on_cpu(picture()))
        assert_same(on_gpu(picture()), on_cpu(picture()), box_px=0.5, score=0.01, borderline=0.1)


@pytest.mark.parametrize(
    ("release", "step"), [(10, "FP32 scales and weak typing"), (11, "skip inputs in float")]
)
def test_int8_gets_round_fp16_scales_that_tensorrt_refuses(
    simulated_gpu, tmp_path, monkeypatch, bugs, builds, release, step
):
    if release == 11:
        monkeypatch.setattr(simulated_gpu.tensorrt, "BuilderFlag", enum.IntEnum("BuilderFlag", {"TF32": 6}))
    monkeypatch.setattr("edge_yolo.building.build.note_int8_speed", lambda *_: None)
    bugs.append(lambda build: half_scale_before_an_add(build) and build.refuse())
    manifest = manifest_of(edge_yolo.build("demo", tmp_path, precision="int8", imgsz=256))
    assert (manifest["fallback"], manifest["precision"], len(builds)) == (step, "int8", 2)
    assert builds[1].flags == ({"TF32", "FP16", "INT8"} if release == 10 else {"TF32"})
    assert len(builds[1].nodes("QuantizeLinear")) == len(builds[0].nodes("QuantizeLinear"))


def test_a_detector_recovers_too_and_says_so_at_each_start(model, empty_cache, bugs, builds, caplog):
    bugs.append(lambda build: build.level > 2 and build.miscompile())
    Detector(model).close()
    caplog.clear()
    Detector(model).close()
    assert len(builds) == 2
    assert "built with optimisation level 2" in caplog.text


@pytest.mark.parametrize(
    ("effect", "status", "cause"),
    [("refuse", 2, "Could not find any implementation"), ("miscompile", 1, "TensorRT miscompiled it")],
)
def test_when_no_step_works_the_cause_is_named_and_the_earlier_engine_stays(
    model, bugs, builds, capsys, effect, status, cause
):
    before = pair(engine := edge_yolo.build(model, precision="fp32"))
    bugs.append(lambda build: getattr(build, effect)())
    assert run("build", model, "--precision", "fp32") == status
    message = capsys.readouterr().err.partition("error:")[2]
    assert all(part in message for part in (cause, "level 2", "level 0", "--backend cpu"))
    assert "--check" not in message
    assert ([build.flags for build in builds], pair(engine)) == ([set()] * 4, before)  # not even TF32


def test_a_fault_in_our_conversion_is_not_blamed_on_tensorrt(model, builds, monkeypatch):
    honest = convert.with_precision
    monkeypatch.setattr(convert, "with_precision", lambda *given: breakages.swapped_channels(honest(*given)))
    with pytest.raises(CheckError, match="the FP16 ONNX fails its check"):
        edge_yolo.build(model)
    assert len(builds) == 1


def test_a_fault_in_our_kernels_is_not_blamed_on_tensorrt(model, builds, monkeypatch):
    detect = GpuBackend.detect

    def upside_down(backend, frames, settings):
        return detect(backend, [edge_yolo.Frame((f.planes[0][::-1].copy(),)) for f in frames], settings)

    monkeypatch.setattr(GpuBackend, "detect", upside_down)
    with pytest.raises(CheckError, match="The engine is right, but the GPU's letterbox"):
        edge_yolo.build(model)
    assert len(builds) == 1


def test_an_engine_that_mixes_up_the_frames_of_a_batch_fails(model, bugs):
    bugs.append(lambda build: build.level > 2 and build.miscompile(axis=0))
    assert manifest_of(edge_yolo.build(model, batch=2))["fallback"] == "optimisation level 2"


def test_layers_kept_out_of_fp16_for_their_range_are_never_weakly_typed(model):
    half = in_fp16(model_in(amplify(model, 2, 1e5))).model
    assert not any(step.options.weakly_typed for step in fallbacks(half, has_weak_typing=True))


@pytest.mark.parametrize(
    ("convert", "count"), [(lambda m: in_fp16(m).model, 4), (in_int8, 5)], ids=["fp16", "int8"]
)
def test_the_real_tensorrt_takes_each_step_and_the_network_stays_the_same(rtx, convert, count):
    whole = self_test_model().model()
    original = Model(whole.proto, whole.spec.resized(64, 64))
    model = convert(original)
    steps, profile = list(fallbacks(model, has_weak_typing=False)), Profile.choose(model.spec.input, True, 1)
    assert len(steps) == count
    for step in steps:
        assert error(step.model, original) < 1.5 * error(model, original)
        assert build_plan(step.model.to_bytes(), profile, "fp16", None, step.options).plan[:4] == b"vtrt"
