"""The plugin's library: compiled on demand, kept beside the engine, and loaded into TensorRT."""

import ctypes
import importlib.util
import os
import platform
import re
import shlex
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from edge_yolo.backends.gpu.cuda.compiler import architecture, compile_source, compiled, source_digest
from edge_yolo.backends.gpu.engine.bindings import collected_errors, is_rtx, load_tensorrt, tensorrt_version
from edge_yolo.core.errors import SetupError
from edge_yolo.core.files import read_text
from edge_yolo.core.settings import Settings
from edge_yolo.ops.packed_head import PLUGIN_NAME, PLUGIN_VERSION, pack_thresholds

HEADERS_VARIABLE = "TENSORRT_INCLUDE_DIR"
USUAL_HEADERS = (
    f"/usr/include/{platform.machine()}-linux-gnu",
    "/usr/include",
    "/usr/local/tensorrt/include",
)
# For a build with no GPU: machine code for Ampere and Ada, and PTX that later GPUs compile for themselves.
_PORTABLE = (8, 0)
_RTX_LIBRARY = "libtensorrt_rtx.so"

_lock = threading.Lock()
_loaded: dict[Any, ctypes.CDLL] = {}  # by TensorRT module


def find_headers() -> Path:
    """The folder with NvInferRuntime.h. pip's TensorRT has none."""
    trt, named = load_tensorrt(), os.environ.get(HEADERS_VARIABLE)
    folders = [Path(folder) for folder in ([named] if named else USUAL_HEADERS)]
    found = next((folder for folder in folders if (folder / "NvInferRuntime.h").is_file()), None)
    release = "11.1" if is_rtx(trt) else ".".join(trt.__version__.split(".")[:2])
    fix = (
        f"Set {HEADERS_VARIABLE} to the include folder of https://github.com/NVIDIA/TensorRT at release "
        f"{release}, or on Jetson run: sudo apt install libnvinfer-headers-dev. --post kernel needs neither."
    )
    if found is None:
        raise SetupError(
            f"The plugin needs NvInferRuntime.h, which is not in {', '.join(map(str, folders))}. {fix}"
        )
    major = re.search(
        r"#define (?:TRT_MAJOR_ENTERPRISE|NV_TENSORRT_MAJOR) (\d+)", read_text(found / "NvInferVersion.h")
    )
    if major and not release.startswith(f"{major[1]}."):
        raise SetupError(
            f"{found} holds TensorRT {major[1]}'s headers, and this is {tensorrt_version()}. {fix}"
        )
    return found


def compile_plugin(headers: Path, target: str, tensorrt_library: str) -> bytes:
    """It links to no part of TensorRT, and carries its own CUDA runtime."""
    options = ["-shared", "-O2", "-Xcompiler", "-fPIC,-fvisibility=hidden", "-ldl"]
    return compile_source(
        "plugin.cu", target, [*options, "-I", str(headers), f"-DTENSORRT_LIBRARY={tensorrt_library}"]
    )


def plugin_library(compute_capability: tuple[int, int] | None, beside: Path | None = None) -> Path:
    """The library's file, which is next to the engine file `beside` unless that folder is read-only."""
    trt, digest = load_tensorrt(), source_digest(tensorrt_version())
    own, portable = architecture(compute_capability or _PORTABLE), architecture(_PORTABLE)
    names = {target: f"libedge_yolo_plugin-{target}-{digest}.so" for target in (own, portable)}
    # An engine that was built with no GPU comes with the portable library.
    came_along = beside and beside.with_name(names[portable]).is_file()
    target = portable if came_along and (compute_capability or _PORTABLE) >= _PORTABLE else own
    library = f"{_RTX_LIBRARY}.1" if is_rtx(trt) else f"libnvinfer.so.{trt.__version__.split('.')[0]}"
    path = compiled(names[target], beside, lambda: compile_plugin(find_headers(), target, library)).path
    if path is None:
        raise SetupError("The plugin's library cannot be saved. Set EDGE_YOLO_CACHE to a folder with room.")
    return path


def load_plugin(compute_capability: tuple[int, int] | None, beside: Path | None = None) -> None:
    """Register the plugin with TensorRT, once for the process."""
    trt = load_tensorrt()
    with _lock:
        if trt in _loaded:
            return
        path, registry = str(plugin_library(compute_capability, beside).resolve()), trt.get_plugin_registry()
        try:
            library = ctypes.CDLL(path)
        except OSError as error:
            raise SetupError(
                f"The plugin cannot be loaded: {error}. Delete that file to have it made again."
            ) from None
        with collected_errors() as errors:
            if not registry.get_creator(PLUGIN_NAME, PLUGIN_VERSION, "") and not registry.load_library(path):
                raise SetupError(f"{path}: TensorRT refused the plugin. {' '.join(errors[-1:])}")
        _loaded[trt] = library


def ready_parser() -> None:
    """Call before parsing a network that holds the plugin."""
    trt = load_tensorrt()
    if not is_rtx(trt):
        return
    # The parser aborts the process unless it can open a library of this name, which pip's wheel lacks.
    with suppress(OSError):
        ctypes.CDLL(_RTX_LIBRARY)
        return
    wheel = importlib.util.find_spec("tensorrt_rtx_libs")
    real = Path(wheel.origin).with_name(f"{_RTX_LIBRARY}.1") if wheel and wheel.origin else None
    with tempfile.TemporaryDirectory() as folder:
        alias = f"{folder}/{_RTX_LIBRARY}"
        try:
            command = ["g++", "-shared", f"-Wl,-soname,{_RTX_LIBRARY},--no-as-needed", "-o", alias, str(real)]
            subprocess.run(command, check=True, capture_output=True)
            ctypes.CDLL(alias)
        except (OSError, subprocess.CalledProcessError) as error:
            raise SetupError(
                f"TensorRT-RTX needs {_RTX_LIBRARY} to read a plugin, and g++ could not make it ({error}). "
                f"Put a link of that name to {_RTX_LIBRARY}.1 on LD_LIBRARY_PATH."
            ) from None


@contextmanager
def loading_with(settings: Settings) -> Iterator[None]:
    """Plugin engines that this thread loads in the block use `settings`, up to their own max_det."""
    replace_thresholds, packed = _loaded[load_tensorrt()].edge_yolo_load_with, pack_thresholds(settings)
    replace_thresholds(ctypes.c_void_p(packed.ctypes.data))
    try:
        yield
    finally:
        replace_thresholds(None)


def how_to_load(engine: Path, library: Path) -> str:
    plan, plugin = shlex.quote(str(engine)), shlex.quote(str(library.resolve()))
    return (
        f"{engine} needs {library}; edge-yolo finds it beside the engine. In other hosts:\n"
        f"  trtexec --loadEngine={plan} --dynamicPlugins={plugin}\n"
        f"  LD_PRELOAD={plugin} tritonserver ...   (likewise deepstream-app)"
    )
