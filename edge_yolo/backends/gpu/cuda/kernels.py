"""The loaded kernels."""

from pathlib import Path
from typing import Any, Literal

from numpy.typing import NDArray

from edge_yolo.backends.gpu.cuda.compiler import compiled_kernels
from edge_yolo.backends.gpu.cuda.device import Device
from edge_yolo.backends.gpu.cuda.driver import pycuda
from edge_yolo.backends.gpu.cuda.layout import (
    DECODE_BLOCK,
    EXTRAS_BLOCK,
    LETTERBOX_BLOCK,
    LETTERBOX_JOB,
    NMS_BLOCK,
    SELECT_JOB,
)
from edge_yolo.backends.gpu.cuda.streams import Stream

KernelName = Literal["letterbox", "decode", "nms", "extras"]
_SIGNATURES = {
    "letterbox": (LETTERBOX_BLOCK, LETTERBOX_JOB),
    "decode": (DECODE_BLOCK, SELECT_JOB),
    "nms": (NMS_BLOCK, SELECT_JOB),
    "extras": (EXTRAS_BLOCK, SELECT_JOB),
}


class Kernels:
    """Each takes one struct. The device must be current."""

    def __init__(self, device: Device, beside: Path | None = None) -> None:
        self._module = pycuda().module_from_buffer(compiled_kernels(device.compute_capability, beside))
        self._functions = {
            name: self._module.get_function(name).prepare([f"{job.itemsize}s"])
            for name, (_, job) in _SIGNATURES.items()
        }

    def launch(self, name: KernelName, grid: tuple[int, ...], job: NDArray[Any], stream: Stream) -> None:
        self._functions[name].prepared_async_call(grid, _SIGNATURES[name][0], stream.raw, job.tobytes())

    def close(self) -> None:
        self._functions.clear()
        self._module = None
