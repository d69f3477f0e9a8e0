"""Building for a GPU, the engine cache and engine files, on the simulated GPU."""

import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import onnx
import pytest

import edge_yolo
from edge_yolo import CheckError, Detector
from edge_yolo.backends.gpu.cuda.device import Device
from edge_yolo.backends.gpu.engine.execution import Engine
from edge_yolo.building import build as int8_speed
from edge_yolo.building.check.images import built_in_frames
from edge_yolo.core import cache
from edge_yolo.system import machine
from tests.building.builds import edit_manifest, manifest_of, pair, run, trtexec
from tests.exports import save_export
from tests.matching import rows_of, unmatched

pytestmark = pytest.mark.usefixtures("simulated_gpu")
PICTURE = next(built_in_frames()).planes[0]


def assert_same_boxes(engine, model, fit=True, gpu=(), **options):
    with (
        Detector(engine, **options, **dict(gpu)) as on_gpu,
        Detector(model, backend="cpu", fit=fit, **options) as on_cpu,
    ):
        assert "TensorRT" in on_gpu.backend
        found, expected = on_gpu(PICTURE), on_cpu(PICTURE)
    assert len(expected)
    assert found.names == expected.names
    assert unmatched(rows_of(found), rows_of(expected), 0.1, 1e-4) == ([], [])


def refusal(capsys, engine, *flags):
    capsys.readouterr()
    assert run("detect", engine, "demo://", *flags) == 2
    message = capsys.readouterr().err
    assert message.count("error:") == 1
    assert str(engine) in message
    return message


@pytest.fixture
def engine(simulated_gpu, model):
    return edge_yolo.build(model, precision="fp32")


def test_the_engine_itself_is_checked_and_gives_the_cpus_boxes(model):
    engine = edge_yolo.build(model, precision="fp32", batch=3)
    manifest = manifest_of(engine)
    assert (manifest["check"]["subject"], manifest["first_load_check"]) == ("engine", None)
    assert manifest["target"]["tensorrt"] == "TensorRT 10.3.0"
    assert Device().name in manifest["target"]["gpu"]
    assert_same_boxes(engine, model)


def test_a_batch_may_be_a_numpy_number(model):
    assert manifest_of(edge_yolo.build(model, precision="fp32", batch=np.int64(2)))["profile"]["batch"] == 2


def test_running_an_engine_needs_no_nvcc_no_cache_and_no_import_of_onnx(simulated_gpu, engine, tmp_path):
    # The double runs on ONNX Runtime, so only onnx itself can be watched for.
    code = f"""if True:
        import os, sys, numpy, edge_yolo, edge_yolo.backends.gpu.cuda.compiler as compiler
        os.environ["EDGE_YOLO_CACHE"] = {str(tmp_path / "unused")!r}
        compiler.find_nvcc = lambda: None
        edge_yolo.Detector({str(engine)!r})(numpy.zeros((9, 9, 3), "uint8"))
        print(sorted({{"onnx", "edge_yolo.models.onnx.session"}} & set(sys.modules)))"""
    done = simulated_gpu.run("-c", code)
    assert (done.returncode, done.stdout) == (0, "[]\n"), done.stderr


def test_the_cache_is_keyed_on_content_options_version_and_gpu(
    simulated_gpu, model, tmp_path, monkeypatch, builds
):
    save_export(model, seed=11)

    def builds_anew(path=model, **options):
        before = len(builds)
        Detector(path, **{"precision": "fp32", **options}).close()
        return len(builds) > before

    assert builds_anew()
    renamed = tmp_path / "renamed.onnx"
    renamed.write_bytes(model.read_bytes())
    assert not builds_anew(renamed, conf=0.5)
    with Detector(model, precision="fp32", names=["x", "y", "z"]) as named:
        assert (named.spec.labels, len(builds)) == (("x", "y", "z"), 1)
    for options in ({"precision": None}, {"batch": 2}, {"fit": "1920x960", "batch": 3}, {"imgsz": 64}):
        assert builds_anew(**options)
    save_export(model, seed=12)
    assert builds_anew()
    monkeypatch.setattr(simulated_gpu.tensorrt, "__version__", "10.16.1")
    assert builds_anew()
    monkeypatch.setattr("edge_yolo.backends.gpu.engine.manifest.gpu_name", lambda device: "another GPU")
    assert builds_anew()


@pytest.mark.parametrize("damaged", [b"ftrt", b"stride_xy"], ids=["plan", "spec"])
def test_a_damaged_cached_engine_is_built_again(model, empty_cache, caplog, damaged):
    Detector(model, precision="fp32").close()
    (cached,) = (file for file in empty_cache.glob("engines/*") if not file.suffix)
    whole = cached.read_bytes()
    at = whole.rindex(damaged) + len(damaged) + 3
    cached.write_bytes(whole[:at] + bytes([whole[at] ^ 16]) + whole[at + 1 :])
    Detector(model, precision="fp32").close()
    assert "made again" in caplog.text
    assert cached.read_bytes() == whole


def test_processes_that_start_together_build_once(simulated_gpu, model):
    save_export(model, seed=13)
    command = [sys.executable, "-c", f"import edge_yolo; edge_yolo.Detector({str(model)!r})"]
    started = [
        subprocess.Popen(command, env=simulated_gpu.env, stderr=subprocess.PIPE, text=True) for _ in "ab"
    ]
    logs = "".join(process.communicate()[1] for process in started)
    assert (logs.count("building an FP16 engine"), logs.count("backend: TensorRT")) == (1, 2), logs


def test_kernel_timings_carry_over_and_damaged_ones_are_dropped(model, empty_cache):
    for _ in range(2):
        edge_yolo.build(model, precision="fp32")
    (timings,) = empty_cache.glob("timings/*")
    assert cache.read_verified(timings) == b"timings.."  # the double adds a dot in each build
    timings.write_bytes(b"rubbish")
    edge_yolo.build(model, precision="fp32")
    assert cache.read_verified(timings) == b"timings."


def test_a_cached_engine_for_every_shape_serves_in_place_of_a_static_one(model, empty_cache, builds):
    Detector(model, precision="fp32").close()
    for fit in ("640x360", False):
        assert_same_boxes(model, model, fit=fit, gpu={"fit": fit, "precision": "fp32"})
    assert len(builds) == 1


def test_a_cached_engine_does_not_outlive_the_code_that_made_it(model, empty_cache, builds, monkeypatch):
    for code in ("before a fix", "before a fix", "after it"):
        monkeypatch.setattr(cache, "code_digest", lambda code=code: code)
        Detector(model, precision="fp32").close()
    assert len(builds) == 2


def test_a_full_cache_does_not_waste_a_build(model, empty_cache, monkeypatch, caplog):
    monkeypatch.setattr(cache.Entry, "write", lambda *_: False)
    assert_same_boxes(model, model, gpu={"precision": "fp32"})
    assert "the next start will build the engine again" in caplog.text


def test_the_workspace_is_capped_only_where_the_gpu_shares_ram(simulated_gpu, model, builds, monkeypatch):
    monkeypatch.setattr(machine, "kernel_text", {"proc/meminfo": "MemAvailable:  4194304 kB"}.get)
    monkeypatch.setattr(machine, "is_jetson", lambda: False)
    for simulated_gpu.controls.integrated in (0, 1):
        edge_yolo.build(model, precision="fp32")
    assert [build.workspace_limit for build in builds] == [None, 2**30]


def test_the_manifest_lists_the_engines_own_tensors(model):
    engine = edge_yolo.build(model, imgsz=256, fit="1920x1080")
    with closing(Engine(engine.read_bytes(), Device())) as loaded:
        real = [(t.name, t.dtype.name, list(t.shape)) for t in (loaded.input, *loaded.outputs)]
    manifest = manifest_of(engine)
    assert [tuple(tensor.values()) for tensor in manifest["inputs"] + manifest["outputs"]] == real
    assert real[0] == ("images", "float16", [1, 3, 160, 256])


def test_a_build_says_which_engine_it_replaces(engine, model, caplog):
    assert "replace" not in caplog.text
    edge_yolo.build(model)
    (said,) = (record for record in caplog.records if "will replace it" in record.message)
    assert said.levelname == "WARNING"
    assert "FP32 engine of model.onnx" in said.message


def test_int8_is_timed_against_fp16(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(int8_speed, "_ROUNDS", 1)
    measure = int8_speed.median_ms

    def as_if_equal(*given):
        assert all(taken > 0 for taken in measure(*given))
        return [2.0, 2.0]

    monkeypatch.setattr(int8_speed, "median_ms", as_if_equal)
    assert manifest_of(edge_yolo.build("demo", tmp_path, precision="int8"))["precision"] == "int8"
    assert "INT8 is no faster than FP16 on this GPU (2.00 ms against 2.00 ms" in caplog.text


def built_with_no_gpu(model, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("edge_yolo.building.build.device_for_building", lambda: None)
        return edge_yolo.build(model, imgsz=160)


@pytest.fixture
def unchecked(simulated_gpu, model, monkeypatch):
    return built_with_no_gpu(model, monkeypatch)


def test_an_engine_built_with_no_gpu_is_checked_at_its_first_load_only(simulated_gpu, unchecked, caplog):
    before = pair(unchecked)
    code = "import sys, edge_yolo; edge_yolo.Detector(sys.argv[1], resize='stretch'); print(*sys.modules)"
    first = simulated_gpu.run("-c", code, unchecked)
    assert "the FP16 engine passes its check" in first.stderr
    assert not {"onnx", "edge_yolo.models.onnx.session"} & set(first.stdout.split())
    caplog.clear()
    Detector(unchecked).close()
    assert "check" not in caplog.text
    assert pair(unchecked) == before


def test_an_engine_that_fails_its_first_load_fails_every_time(model, monkeypatch, bugs):
    bugs.append(lambda build: build.miscompile())
    engine = built_with_no_gpu(model, monkeypatch)
    for _ in range(2):
        with pytest.raises(CheckError, match=r"engine fails its check.*TensorRT miscompiled it"):
            Detector(engine)


def test_a_version_1_manifest_is_still_checked_on_its_own_pictures(tmp_path, monkeypatch, caplog):
    v1 = Path(__file__).parents[1] / "stored/v1"
    with monkeypatch.context() as patch:
        patch.setattr("edge_yolo.building.build.device_for_building", lambda: None)
        engine = edge_yolo.build(v1 / "prepared.onnx", tmp_path)
    plan = {key: manifest_of(engine)[key] for key in ("plan_sha256", "target")}
    del plan["target"]["multiprocessors"]
    shutil.copy(v1 / "manifest.json", f"{engine}.json")
    edit_manifest(engine, **plan)
    caplog.clear()
    Detector(engine).close()
    assert "the FP16 engine passes its check" in caplog.text


@pytest.mark.parametrize("family", ["yolov5", "yolov8"])
def test_a_plain_engine_from_trtexec_runs(simulated_gpu, tmp_path, family):
    model = save_export(tmp_path / "m.onnx", family)
    assert_same_boxes(trtexec(simulated_gpu.tensorrt, model), model, fit=False)


def test_an_ultralytics_engine_runs_with_its_metadata(simulated_gpu, model):
    metadata = {"task": "detect", "imgsz": [96, 128], "names": {"0": "a", "1": "b", "2": "c"}, "args": {}}
    proto = onnx.load(model)
    for axis in (2, 3):  # dynamic, and tuned for another size than the one that it was exported at
        proto.graph.input[0].type.tensor_type.shape.dim[axis].dim_param = f"side{axis}"
    onnx.save(proto, dynamic := model.with_name("dynamic.onnx"))
    shapes = (1, 3, 32, 32), (1, 3, 64, 64), (1, 3, 96, 128)
    assert_same_boxes(trtexec(simulated_gpu.tensorrt, dynamic, metadata, shapes), model, fit=False)


def test_a_plain_engine_with_a_fixed_batch_gives_one_result_for_one_frame(simulated_gpu, tmp_path):
    model = save_export(tmp_path / "m.onnx", batch=2)
    assert_same_boxes(trtexec(simulated_gpu.tensorrt, model), model, fit=False)


def test_an_ultralytics_engine_of_another_task_is_refused(simulated_gpu, model, capsys):
    engine = trtexec(simulated_gpu.tensorrt, model, {"task": "classify"})
    assert "'classify' model" in refusal(capsys, engine)


@pytest.mark.parametrize("maker", ["edge-yolo", "trtexec"])
def test_an_engine_from_another_tensorrt_names_both_versions(
    simulated_gpu, model, monkeypatch, capsys, maker
):
    engine = edge_yolo.build(model) if maker == "edge-yolo" else trtexec(simulated_gpu.tensorrt, model)
    monkeypatch.setattr(simulated_gpu.tensorrt, "__version__", "10.16.1")
    message = refusal(capsys, engine)
    assert all(part in message for part in ("TensorRT 10.3.0", "TensorRT 10.16.1", "edge-yolo build"))


def test_an_engine_from_another_gpu_names_both(engine, capsys):
    edit_manifest(engine, target={"tensorrt": "TensorRT 10.3.0", "gpu": "Tesla T4 (compute capability 7.5)"})
    message = refusal(capsys, engine)
    assert all(part in message for part in ("Tesla T4", Device().name, "edge-yolo build"))


def test_two_modules_of_one_name_are_told_apart_where_the_manifest_can(engine, capsys):
    here = manifest_of(engine)["target"]
    edit_manifest(engine, target=here | {"multiprocessors": 16})
    message = refusal(capsys, engine)
    assert all(part in message for part in ("16 SMs", "8 SMs", "edge-yolo build"))
    edit_manifest(engine, version=1, target={key: here[key] for key in ("tensorrt", "gpu")})
    Detector(engine).close()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda plan, manifest: plan.write_bytes(plan.read_bytes()[:-1]), "cut short"),
        (lambda plan, manifest: manifest.unlink(), "without model.engine.json"),
        (
            lambda plan, manifest: manifest.write_text(manifest.read_text()[:-99]),
            "not a whole edge-yolo manifest",
        ),
        (lambda plan, manifest: manifest.write_text('{"version": 3, "other": "layout"}'), "newer edge-yolo"),
        (lambda plan, manifest: (manifest.unlink(), plan.write_bytes(b"")), "it is empty"),
        (lambda plan, manifest: (manifest.unlink(), plan.write_text("<html>")), "not a TensorRT engine"),
        (lambda plan, manifest: plan.unlink(), "No such file"),
    ],
)
def test_a_damaged_pair_gets_one_message(engine, capsys, damage, message):
    damage(engine, engine.with_name("model.engine.json"))
    assert message in refusal(capsys, engine)


def test_a_link_to_an_engine_finds_its_manifest(engine, model, tmp_path):
    (tmp_path / "current.engine").symlink_to(engine)
    assert_same_boxes(tmp_path / "current.engine", model)


def test_an_unwritable_cache_is_named_before_any_build(model, monkeypatch):
    monkeypatch.setenv("EDGE_YOLO_CACHE", str(model / "cache"))
    with pytest.raises(edge_yolo.SetupError, match="EDGE_YOLO_CACHE"):
        Detector(model)


def test_options_that_an_engine_cannot_honour_are_refused(engine, model, capsys):
    assert "runs only on TensorRT" in refusal(capsys, engine, "--backend", "cpu")
    assert "Leave --precision out" in refusal(capsys, engine, "--precision", "fp16")
    assert "without the plugin" in refusal(capsys, engine, "--post", "plugin")
    assert "up to 96x128" in refusal(capsys, engine, "--imgsz", "128")
    assert_same_boxes(engine, model, imgsz=64, names=["x", "y", "z"])


def test_an_export_with_no_size_builds_with_no_flags(tmp_path):
    proto = onnx.load(model := save_export(tmp_path / "m.onnx", metadata={"imgsz": "[96, 128]"}))
    for axis in (0, 2, 3):
        proto.graph.input[0].type.tensor_type.shape.dim[axis].dim_param = f"axis{axis}"
    onnx.save(proto, dynamic := tmp_path / "dynamic.onnx")
    engine = edge_yolo.build(dynamic, precision="fp32")
    assert manifest_of(engine)["profile"]["largest"] == [96, 128]
    assert_same_boxes(engine, model)
