"""Which backend a machine gets, and what doctor tells its owner. The machines are mock file systems."""

import getpass
import json
import subprocess
import sys
from pathlib import Path

import pytest

from edge_yolo import Detector, InputError, SetupError
from edge_yolo.backends.gpu.engine import bindings
from edge_yolo.building.check.images import built_in_frames
from edge_yolo.system import machine
from tests.building.builds import run

JETPACK_6 = "# R36 (release), REVISION: 4.3, GCID: 38968081, BOARD: generic, EABI: aarch64\n"


@pytest.fixture
def pretend(tmp_path, monkeypatch):
    """`driver` is what cuInit returns, or None where the driver's library is missing."""

    def set_up(driver, packages=(), files=()):
        for name, text in dict(files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        monkeypatch.setattr(machine, "ROOT", tmp_path)
        monkeypatch.setattr(machine, "_driver_status", lambda: driver)
        for module in (machine, bindings):
            monkeypatch.setattr(module, "has_module", packages.__contains__)
        monkeypatch.syspath_prepend(tmp_path / "site")
        if "tensorrt" in packages:  # so that the one in site/ is imported, and forgotten afterwards
            monkeypatch.setitem(sys.modules, "tensorrt", None)
            del sys.modules["tensorrt"]

    return set_up


def doctor(capsys, *flags):
    capsys.readouterr()
    status = run("doctor", "--json", *flags)
    report = json.loads(capsys.readouterr().out)
    assert status == (0 if report["ok"] else 1)
    return report["backend"], {finding["name"]: finding for finding in report["findings"]}


@pytest.mark.parametrize("driver", [None, 100, 34], ids=["no driver", "no device", "the toolkit's stub"])
def test_no_gpu_means_the_cpu_whatever_is_installed(pretend, model, caplog, capsys, driver):
    pretend(driver, ("pycuda", "tensorrt"))
    assert "CPU" in Detector(model).backend
    assert "idle" not in caplog.text
    with pytest.raises(SetupError, match="no NVIDIA GPU"):
        Detector(model, backend="tensorrt")
    backend, findings = doctor(capsys)
    assert (backend, findings["GPU"]["status"]) == ("cpu", "absent")


def test_a_desktop_gpu_with_no_gpu_packages_gets_the_cpu_and_a_hint(pretend, model, caplog, capsys):
    pretend(0)
    assert "CPU" in Detector(model).backend
    assert "GPU is idle" in caplog.text
    backend, findings = doctor(capsys)
    assert (backend, findings["TensorRT"]["status"]) == ("cpu", "absent")
    assert "pip install tensorrt" in findings["TensorRT"]["fix"]


BOTH = ("pycuda", "tensorrt")
JETSON = {"etc/nv_tegra_release": JETPACK_6}
SYSTEM_TENSORRT = {"usr/lib/python3.10/dist-packages/tensorrt/__init__.py": ""}
NO_DLA_COMPILER = {"site/tensorrt.py": "raise ImportError('libnvdla_compiler.so: cannot open shared object')"}
BROKEN = {
    "half an install": (0, ("pycuda",), {}, "TensorRT", "pip install tensorrt"),
    "the other half": (0, ("tensorrt",), {}, "pycuda", "pip install pycuda"),
    "an updated driver": (803, BOTH, {}, "GPU", "reboot"),
    "no driver library": (None, BOTH, {"dev/nvidiactl": ""}, "GPU", "install NVIDIA's driver"),
    "no libnvinfer": (0, BOTH, {"site/tensorrt.py": "raise ImportError"}, "TensorRT", "pip install"),
    "no DLA compiler": (0, BOTH, JETSON | NO_DLA_COMPILER, "TensorRT", "install nvidia-l4t-dla-compiler"),
    "TensorRT 8": (0, BOTH, {"site/tensorrt.py": "__version__ = '8.6.1'"}, "TensorRT", "pip install"),
    "a bare Jetson": (0, (), JETSON, "TensorRT", "setup_jetson.sh"),
    "a closed venv": (0, (), JETSON | SYSTEM_TENSORRT, "TensorRT", "--system-site-packages"),
    "JetPack 6.0": (0, (), {"etc/nv_tegra_release": JETPACK_6.replace("4.3", "3.0")}, "Jetson", "6.1"),
    "a container": (None, (), {"proc/device-tree/compatible": "nvidia,tegra234"}, "GPU", "--runtime nvidia"),
}


@pytest.mark.parametrize(("driver", "packages", "files", "part", "fix"), BROKEN.values(), ids=BROKEN)
def test_a_broken_gpu_is_an_error_with_its_fix(pretend, model, capsys, driver, packages, files, part, fix):
    pretend(driver, packages, files)
    with pytest.raises(SetupError, match="--backend cpu") as raised:
        Detector(model)
    assert fix in str(raised.value)
    assert "CPU" in Detector(model, backend="cpu").backend
    backend, findings = doctor(capsys)
    assert (backend, findings[part]["status"]) == (None, "problem")
    assert fix in findings[part]["fix"]


def test_a_driver_older_than_tensorrt_and_nvcc_is_explained(simulated_gpu, model, empty_cache, capsys):
    simulated_gpu.controls.driver_version = 12040
    with pytest.raises(SetupError, match=r"from CUDA 13\.0.*CUDA_HOME to a CUDA 12"):
        Detector(model, precision="fp32")
    assert not list(empty_cache.rglob("*.cubin"))
    backend, findings = doctor(capsys)
    assert (backend, findings["nvcc"]["status"]) == (None, "problem")
    assert "error: 35" in findings["TensorRT"]["detail"]
    assert "tensorrt-cu12" in findings["TensorRT"]["fix"]

    simulated_gpu.controls.driver_version = 0
    Detector(model, precision="fp32").close()
    simulated_gpu.controls.driver_version = 12040
    for fit in (True, False):  # loading the cached engine, and building another
        with pytest.raises(SetupError, match=r"does not start.*580 or later"):
            Detector(model, precision="fp32", fit=fit)


def test_choosing_the_cpu_imports_no_gpu_package(model):
    if machine.gpu_present():
        pytest.skip("this machine has a GPU")
    code = f"import sys, edge_yolo; edge_yolo.Detector({str(model)!r}); print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.split()
    assert "onnxruntime" in imported
    assert not {"tensorrt", "tensorrt_rtx", "pycuda"} & set(imported)


@pytest.mark.parametrize(
    "options", [{"backend": "gpu"}, {"precision": "half"}, {"post": "x"}, {"batch": 0}, {"post": "plugin"}]
)
def test_options_that_mean_nothing_are_refused(model, options):
    with pytest.raises(InputError, match=next(iter(options))):
        Detector(model, **{"backend": "cpu", **options})


def test_the_cpu_runs_the_model_as_it_is_unless_a_precision_is_asked_for():
    frame = next(built_in_frames())
    plain, half = (Detector("demo", backend="cpu", precision=asked)(frame) for asked in (None, "fp16"))
    assert len(plain) == len(half) > 0
    assert 0 < abs(plain.confidence - half.confidence).max() < 0.01


def test_doctor_survives_a_package_that_does_not_import(tmp_path):
    (tmp_path / "cv2.py").write_text("raise AttributeError('_ARRAY_API not found')")
    command = [sys.executable, "-m", "edge_yolo", "doctor", "--self-test"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1
    assert "_ARRAY_API not found" in done.stdout
    assert "pip install --force-reinstall opencv-python-headless" in done.stdout


def test_doctor_names_an_unwritable_cache(tmp_path, monkeypatch, capsys):
    (tmp_path / "file").touch()
    monkeypatch.setenv("EDGE_YOLO_CACHE", str(tmp_path / "file" / "cache"))
    assert "EDGE_YOLO_CACHE" in doctor(capsys)[1]["cache"]["fix"]


@pytest.mark.parametrize("cache", ["home/maria/.cache", "data/maria/cache", "data/maria"])
def test_the_report_names_no_user(tmp_path, monkeypatch, capsys, cache):
    monkeypatch.setattr(Path, "home", lambda: tmp_path / "home" / "maria")
    monkeypatch.setattr(getpass, "getuser", lambda: "maria")
    monkeypatch.setenv("EDGE_YOLO_CACHE", str(tmp_path / cache))
    run("doctor")
    assert "cache" in (report := capsys.readouterr().out)
    assert "maria" not in report


def test_the_self_test_runs_every_precision_and_post_stage(simulated_gpu, capsys):
    backend, findings = doctor(capsys, "--self-test")
    assert backend == "tensorrt"
    # The plugin needs TensorRT's headers, which no package holds.
    assert "fp16 plugin" in findings or "NvInferRuntime.h" in findings["plugin"]["detail"]
    for post in ("kernel", "plugin") if "fp16 plugin" in findings else ("kernel",):
        for precision in ("fp32", "fp16", "int8"):
            assert findings[f"{precision} {post}"]["status"] == "ok"
            assert "known objects" in findings[f"{precision} {post}"]["detail"]


def test_the_self_test_reports_a_gpu_that_computes_nothing(simulated_gpu, monkeypatch, capsys):
    monkeypatch.setattr("edge_yolo.doctor.self_test.PRECISIONS", ("fp32",))
    monkeypatch.setattr(simulated_gpu.tensorrt.IExecutionContext, "execute_async_v3", lambda *_: True)
    finding = doctor(capsys, "--self-test")[1]["fp32 kernel"]
    assert finding["status"] == "problem"
    assert "fails its check" in finding["detail"]


def test_with_no_gpu_the_self_test_says_that_it_ran_on_the_cpu(pretend, monkeypatch, capsys):
    pretend(None)
    monkeypatch.setattr("edge_yolo.doctor.self_test.PRECISIONS", ("fp16",))
    assert doctor(capsys, "--self-test")[1]["fp16 on the CPU"]["status"] == "ok"
