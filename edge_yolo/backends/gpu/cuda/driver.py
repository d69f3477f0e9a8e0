"""The CUDA driver: through pycuda, and through ctypes for the few calls that pycuda lacks."""

import ctypes
import functools
from contextlib import suppress
from ctypes import POINTER, c_int, c_uint, c_ulonglong, c_void_p
from typing import Any

from edge_yolo.core.errors import SetupError

_ARGUMENTS: dict[str, tuple[Any, ...]] = {
    "cuStreamBeginCapture_v2": (c_void_p, c_int),
    "cuStreamEndCapture": (c_void_p, POINTER(c_void_p)),
    "cuGraphInstantiateWithFlags": (POINTER(c_void_p), c_void_p, c_ulonglong),
    "cuGraphLaunch": (c_void_p, c_void_p),
    "cuGraphExecDestroy": (c_void_p,),
    "cuGraphDestroy": (c_void_p,),
    # pycuda cannot name a stream or a pointer that another library made.
    "cuEventCreate": (POINTER(c_void_p), c_uint),
    "cuEventRecord": (c_void_p, c_void_p),
    "cuEventDestroy_v2": (c_void_p,),
    "cuStreamWaitEvent": (c_void_p, c_void_p, c_uint),
    "cuPointerGetAttributes": (c_uint, POINTER(c_int), POINTER(c_void_p), c_ulonglong),
    "cuMemcpy2DAsync_v2": (c_void_p, c_void_p),
    # Nor can it put an event into a graph.
    "cuStreamIsCapturing": (c_void_p, POINTER(c_int)),
    "cuEventRecordWithFlags": (c_void_p, c_void_p, c_uint),
    "cuEventElapsedTime": (POINTER(ctypes.c_float), c_void_p, c_void_p),
    # Nor reach a Jetson's video surfaces.
    "cuGraphicsEGLRegisterImage": (POINTER(c_void_p), c_void_p, c_uint),
    "cuGraphicsResourceGetMappedEglFrame": (c_void_p, c_void_p, c_uint, c_uint),
    "cuGraphicsUnregisterResource": (c_void_p,),
    "cuDriverGetVersion": (POINTER(c_int),),
    "cuGetErrorString": (c_int, POINTER(ctypes.c_char_p)),
}


class DriverError(SetupError):
    """A driver call failed."""


@functools.cache
def pycuda() -> Any:
    """The pycuda.driver module."""
    try:
        import pycuda.driver
    except ImportError as error:
        raise SetupError(
            f"pycuda cannot be loaded: {error}. It needs NVIDIA's driver and `pip install 'edge-yolo[gpu]'`; "
            "`edge-yolo doctor` gives the exact fix."
        ) from None
    return pycuda.driver


def newest_cuda_major() -> int | None:
    """The latest major release of CUDA that the driver runs, or None with no driver."""
    version = c_int()
    with suppress(OSError):
        _function("cuDriverGetVersion")(version)
    return version.value // 1000 or None


def call(name: str, *arguments: Any) -> None:
    status = _function(name)(*arguments)
    if status:
        text = ctypes.c_char_p()
        _function("cuGetErrorString")(status, text)
        raise DriverError(f"{name} failed: {(text.value or b'unknown error').decode()}")


@functools.cache
def _function(name: str) -> Any:
    function = ctypes.CDLL("libcuda.so.1")[name]
    function.argtypes = _ARGUMENTS[name]
    return function
