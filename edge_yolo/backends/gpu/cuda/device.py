"""The CUDA driver, and one GPU: its primary context, and the lifetime of everything that is made on it.

The driver is reached through pycuda, and through ctypes for the few calls that pycuda lacks.
"""

import atexit
import ctypes
import functools
import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from ctypes import POINTER, c_int, c_uint, c_ulonglong, c_void_p
from typing import Any

from edge_yolo.backends.forks import never_destroy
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


FORKED = (
    "CUDA was started before this process was forked, and cannot be used in the child. Use "
    "multiprocessing.get_context('spawn'), or make the first Detector after the fork."
)


class Device:
    """Uses the primary context, so memory and streams can be shared with TensorRT, torch and CuPy."""

    def __init__(self, ordinal: int = 0) -> None:
        cuda = pycuda()
        refuse_fork()
        try:
            cuda.init()
            gpu = cuda.Device(ordinal)
            self.name: str = gpu.name()
            self.compute_capability: tuple[int, int] = gpu.compute_capability()
            self.integrated = bool(gpu.get_attribute(cuda.device_attribute.INTEGRATED))
            self.multiprocessors: int = gpu.get_attribute(cuda.device_attribute.MULTIPROCESSOR_COUNT)
            self.memory_bytes: int = gpu.total_memory()
            self._context = _primary_context(ordinal)
        except cuda.Error as error:
            raise SetupError(
                f"GPU {ordinal} cannot be opened: {error}. `edge-yolo doctor` shows what is missing."
            ) from None
        self.ordinal = ordinal
        self.context_handle: int = self._context.handle
        self._releases: list[Callable[[], object]] = []

    @contextmanager
    def current(self) -> Iterator[None]:
        """Make the context current on this thread, whichever it is. Driver errors become SetupError."""
        refuse_fork()
        cuda = pycuda()
        self._context.push()
        try:
            yield
        except cuda.MemoryError:
            raise DriverError(
                f"{self.name} is out of memory. Close other GPU programs, or lower --batch or --imgsz."
            ) from None
        except cuda.Error as error:
            raise DriverError(
                f"{self.name}: {error}. Check the installation with `edge-yolo doctor`."
            ) from None
        finally:
            self._context.pop()

    def closer(self, owner: object, release: Callable[[], object]) -> Callable[[], object]:
        """A repeatable close() for `owner`, to which `release` must not refer.

        `release` runs once, with the context current: at that call, when the owner is collected, when this
        device closes, or at exit. A forked child leaves its parent's resources alone.
        """

        def release_here() -> None:
            if os.getpid() == _started_in():
                with self.current():
                    release()
            else:
                never_destroy(release)

        close = weakref.finalize(owner, release_here)
        self._releases.append(close)
        return close

    def close(self) -> None:
        """Close whatever is still open on this device, newest first. Repeatable."""
        while self._releases:
            self._releases.pop()()


@functools.cache
def _started_in() -> int:
    return os.getpid()


def refuse_fork() -> None:
    """Call before taking a lock too, which a fork may have copied while it was held."""
    if os.getpid() != _started_in():
        raise SetupError(FORKED)


@functools.cache
def _primary_context(ordinal: int) -> Any:
    """Kept until exit, as TensorRT keeps it too. pycuda can release one only on the thread that took it."""
    cuda = pycuda()
    context = cuda.Device(ordinal).retain_primary_context()

    @atexit.register
    def leave_cleanly() -> None:
        if os.getpid() != _started_in():
            never_destroy(context)
            return
        # Ctrl-C can land between a push and its `try`, and pycuda aborts at exit on a context left pushed.
        while cuda.Context.get_current() is context:
            context.pop()

    return context
