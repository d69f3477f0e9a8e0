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
    assert not list(empty_cache.glob("kernels/*"))
    backend, findings = doctor(capsys)
    assert (backend, findings["nvcc"]["status"]) == (None, "problem")
    assert "error: 35" in findings["TensorRT"]["detail"]
    assert "tensorrt-cu12" in findings["TensorRT"]["fix"]

    simulated_gpu.controls.driver_version = 0
    Detector(model, precision="fp32").close()
    simulated_gpu.controls.driver_version = 12040
    for batch in (1, 2):  # loading the cached engine, and building another
        with pytest.raises(SetupError, match=r"does not start.*580 or later"):
            Detector(model, precision="fp32", batch=batch)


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


def power_files(names, mode, low_mhz):
    modes = [f"< POWER_MODEL ID={number} NAME={name} >" for number, name in enumerate(names)]
    return {
        "etc/nvpmodel.conf": "\n".join(["# < POWER_MODEL ID=9 NAME=MAXN_SUPER >", *modes]),
        "var/lib/nvpmodel/status": f"pmode:000{mode}",
        "sys/class/devfreq/15480000.nvdec/min_freq": "115200000\n",
        "sys/class/devfreq/15480000.nvdec/max_freq": "524800000\n",
        "sys/class/devfreq/17000000.gpu/min_freq": f"{low_mhz}000000\n",
        "sys/class/devfreq/17000000.gpu/max_freq": "918000000\n",
    }


@pytest.mark.parametrize(
    ("names", "advice"),
    [
        (["15W", "25W", "MAXN_SUPER"], "-m 2 (MAXN_SUPER)"),
        (["MAXN", "MODE_15W", "MODE_30W", "MODE_50W"], "-m 0 (MAXN)"),
        (["15W", "7W"], "-m 0 (15W)"),
    ],
    ids=["Orin Nano Super", "AGX Orin", "Orin Nano"],
)
def test_doctor_advises_the_boards_own_fastest_mode(pretend, capsys, names, advice):
    pretend(None, (), JETSON | power_files(names, 1, 306))
    row = doctor(capsys)[1]["power"]
    assert (row["status"], row["detail"]) == ("ok", f"{names[1]}; GPU clock varies from 306 to 918 MHz")
    assert row["fix"].endswith(f"sudo nvpmodel {advice}, then sudo jetson_clocks")


def test_a_board_at_full_speed_gets_no_advice_and_a_container_no_row(pretend, capsys):
    pretend(None, (), JETSON)
    assert "power" not in doctor(capsys)[1]
    pretend(None, (), power_files(["15W", "25W", "MAXN_SUPER"], 2, 918))
    row = doctor(capsys)[1]["power"]
    assert (row["detail"], row["fix"]) == (
        "MAXN_SUPER, this board's fastest mode; GPU clock held at 918 MHz",
        None,
    )


@pytest.mark.parametrize(("release", "status"), [("11.5", "problem"), ("11.7", "ok"), ("12.0", "ok")])
def test_an_nvcc_too_old_for_the_kernels_is_a_problem(
    simulated_gpu, tmp_path, monkeypatch, capsys, release, status
):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/nvcc").write_text(f"#!/bin/sh\necho 'Cuda compilation tools, release {release}, V1'")
    (tmp_path / "bin/nvcc").chmod(0o755)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    row = doctor(capsys)[1]["nvcc"]
    assert (row["status"], "11.7 or later" in (row["fix"] or "")) == (status, status == "problem")
