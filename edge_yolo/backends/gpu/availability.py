"""Whether to use the GPU, and opening it. A GPU that is there but unusable is always an error."""

from edge_yolo.backends.gpu.cuda.device import FORKED, Device, refuse_fork
from edge_yolo.backends.gpu.engine.bindings import installed_module, is_rtx, load_tensorrt
from edge_yolo.core.errors import SetupError
from edge_yolo.core.log import log
from edge_yolo.system import machine
from edge_yolo.system.fixes import driver_fix, pycuda_fix, tensorrt_fix


def gpu_is_expected() -> bool:
    """On a Jetson, and on a desktop with a GPU whose owner has installed any GPU package."""
    return machine.gpu_present() and bool(
        machine.is_jetson() or installed_module() or machine.has_module("pycuda")
    )


def hint_at_unused_gpu() -> None:
    if machine.gpu_present():
        log.info("this machine's GPU is idle, since no GPU package is installed. See: edge-yolo doctor")


def open_device() -> Device:
    """The GPU, once TensorRT and pycuda are known to load."""
    if not machine.gpu_present():
        raise SetupError("There is no NVIDIA GPU here, and TensorRT needs one.")
    refuse_fork()  # which the driver would report only as a failure to start
    if machine.forked_from_cuda():
        raise SetupError(FORKED)
    if fault := machine.driver_fault():
        raise SetupError(f"The GPU cannot be used: {fault}. {driver_fix()}")
    missing = [] if installed_module() else [f"TensorRT is not installed. {tensorrt_fix()}"]
    if not machine.has_module("pycuda"):
        missing.append(f"pycuda is not installed. {pycuda_fix()}")
    if missing:
        raise SetupError("\n".join(missing))
    load_tensorrt()
    return Device()


def device_for_building() -> Device | None:
    if machine.gpu_present():
        return open_device()
    if not (installed_module() and is_rtx(load_tensorrt())):
        raise SetupError(
            "There is no NVIDIA GPU here, and an engine is built on the GPU that will run it. Build there, "
            "or add --onnx-only to do all the rest here. Only TensorRT-RTX builds with no GPU."
        )
    return None
