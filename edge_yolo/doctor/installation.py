"""What is installed, what is missing, and the fix for each."""

import importlib
import platform
from collections.abc import Callable
from importlib.metadata import version
from typing import Literal

import msgspec

from edge_yolo.backends.gpu.availability import gpu_is_expected
from edge_yolo.backends.gpu.cuda.compiler import find_nvcc, release_of, require_usable
from edge_yolo.backends.gpu.cuda.device import Device
from edge_yolo.backends.gpu.engine.bindings import new_runtime, tensorrt_version
from edge_yolo.backends.gpu.engine.manifest import gpu_name
from edge_yolo.core.errors import InputError, SetupError, one_line
from edge_yolo.core.files import cache_folder, require_writable
from edge_yolo.models.onnx.onnx_runtime import load_onnxruntime
from edge_yolo.system import machine
from edge_yolo.system.fixes import driver_fix, nvcc_fix, package_fix, pycuda_fix, tensorrt_fix

# "absent": not there, and not needed for what this machine is set up to do.
Status = Literal["ok", "absent", "problem"]

_PACKAGES = {
    "numpy": "numpy",
    "cv2": "opencv-python-headless",
    "onnx": "onnx",
    "onnxruntime": "onnxruntime",
    "av": "av",
}
_JETPACKS = {
    (36, 3): "6.0",
    (36, 4): "6.1 or 6.2",
    (36, 5): "6.2",
    (38, 2): "7.0",
    (38, 4): "7.1",
    (39, 2): "7.2",
}


class Finding(msgspec.Struct, frozen=True):
    name: str
    status: Status
    detail: str
    fix: str | None = None


def examine() -> list[Finding]:
    return [
        Finding("edge-yolo", "ok", version("edge-yolo")),
        Finding("Python", "ok", f"{platform.python_version()} on {platform.system()} {platform.machine()}"),
        *([_jetson(), *_power()] if machine.is_jetson() else []),
        *(_package(module, distribution) for module, distribution in _PACKAGES.items()),
        *_gpu_stack(),
        _cache(),
    ]


def backend_for_auto(findings: list[Finding]) -> str | None:
    """What `--backend auto` gives here: "tensorrt", "cpu", or None for an error."""
    if not gpu_is_expected():
        return "cpu"
    needed = [finding for finding in findings if finding.name in ("GPU", "TensorRT", "pycuda")]
    return "tensorrt" if all(finding.status == "ok" for finding in needed) else None


def _jetson() -> Finding:
    release = machine.l4t_release()
    if release is None:
        return Finding("Jetson", "ok", machine.board_name())
    jetpack = f", JetPack {_JETPACKS[release]}" if release in _JETPACKS else ""
    detail = f"{machine.board_name()}, Jetson Linux {release[0]}.{release[1]}{jetpack}"
    if release < machine.OLDEST_L4T:
        return Finding("Jetson", "problem", detail, tensorrt_fix())
    return Finding("Jetson", "ok", detail)


def _power() -> list[Finding]:
    """Never a problem: the owner may have chosen a slow mode for its heat or its supply."""
    mode, fastest, clocks = machine.power_mode(), machine.fastest_power_mode(), machine.gpu_clock_range_mhz()
    facts, steps = [], []
    if mode:
        facts.append(f"{mode.name}, this board's fastest mode" if mode == fastest else mode.name)
        if fastest and mode != fastest:
            steps.append(f"sudo nvpmodel -m {fastest.number} ({fastest.name})")
    if clocks and clocks[0] == clocks[1]:
        facts.append(f"GPU clock held at {clocks[1]} MHz")
    elif clocks:
        facts.append("GPU clock varies from {} to {} MHz".format(*clocks))
        steps.append("sudo jetson_clocks")
    advice = f"For most speed, if the supply and cooling allow: {', then '.join(steps)}" if steps else None
    return [Finding("power", "ok", "; ".join(facts), advice)] if facts else []


def _package(module: str, distribution: str) -> Finding:
    try:
        loaded = load_onnxruntime() if module == "onnxruntime" else importlib.import_module(module)
        return Finding(module, "ok", loaded.__version__)
    except SetupError as error:
        return Finding(module, "problem", str(error).removesuffix(f" {error.fix}"), error.fix)
    except Exception as error:  # a package built for another NumPy fails in many ways
        return Finding(module, "problem", one_line(error), package_fix(distribution))


def _gpu_stack() -> list[Finding]:
    lacking: Status = "problem" if gpu_is_expected() else "absent"

    def probe(name: str, describe: Callable[[], str], fix: str) -> Finding:
        try:
            return Finding(name, "ok", describe())
        except SetupError as error:
            fix = error.fix or fix
            cause = one_line(error).removesuffix(fix).strip()
            return Finding(name, lacking, cause, fix if machine.gpu_present() else None)

    return [
        probe("GPU", _gpu, driver_fix()),
        probe("TensorRT", _tensorrt, tensorrt_fix()),
        probe("pycuda", _pycuda, pycuda_fix()),
        probe("nvcc", _nvcc, nvcc_fix()),
    ]


def _gpu() -> str:
    if not machine.gpu_present():
        raise SetupError("there is no NVIDIA GPU")
    if fault := machine.driver_fault():
        raise SetupError(fault)
    try:
        device = Device()
    except SetupError:
        return "the driver works"  # pycuda's own line tells why there is no name
    return f"{gpu_name(device)}, {device.multiprocessors} SMs"


def _tensorrt() -> str:
    if machine.gpu_present() and not machine.driver_fault():
        new_runtime()  # one that is built for a later driver still imports
    return tensorrt_version()


def _pycuda() -> str:
    if not machine.has_module("pycuda"):
        raise SetupError("not installed")
    try:
        importlib.import_module("pycuda.driver")
    except ImportError as error:
        raise SetupError(f"installed, but it does not load: {error}") from None
    return version("pycuda")


def _nvcc() -> str:
    nvcc = find_nvcc()
    if nvcc is None:
        raise SetupError("not found; it compiles the kernels once, unless they came with the engine")
    require_usable(nvcc)
    release = release_of(nvcc)
    return f"CUDA {release} at {nvcc}" if release else str(nvcc)


def _cache() -> Finding:
    folder = cache_folder("")
    try:
        require_writable(folder)
    except InputError as error:
        return Finding("cache", "problem", str(error), "Set EDGE_YOLO_CACHE to a folder that you can write.")
    return Finding("cache", "ok", str(folder))
