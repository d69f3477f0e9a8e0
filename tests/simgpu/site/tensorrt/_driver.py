"""How the double joins the driver's streams and memory. What follows `allocate` is for the simulated one."""

import ctypes
import itertools
import sys
import traceback

import numpy as np

from ._types import refuse

_INSUFFICIENT_DRIVER = 35
_LAUNCH_FAILED = 719

libcuda = ctypes.CDLL("libcuda.so.1")
is_simulated = hasattr(libcuda, "simgpu_controls")
_work = {}
_numbers = itertools.count()


def violation(message):
    if is_simulated:
        libcuda.simgpu_violation(message.encode())
    else:
        print(f"simulated GPU violation: {message}", file=sys.stderr)
    return False


def needs_context(what):
    context = ctypes.c_void_p()
    libcuda.cuCtxGetCurrent(ctypes.byref(context))
    return bool(context) or violation(f"{what} with no current context")


def is_capturing(stream):
    status = ctypes.c_int()
    libcuda.cuStreamIsCapturing(ctypes.c_void_p(stream), ctypes.byref(status))
    return bool(status)


def spoil_capture(stream):
    if is_simulated:
        libcuda.simgpu_spoil_capture()
    else:
        libcuda.cuStreamSynchronize(ctypes.c_void_p(stream))


def start(logger):
    """As pip's TensorRT, which is built for CUDA 13."""
    version = ctypes.c_int()
    libcuda.cuDriverGetVersion(ctypes.byref(version))
    if status := libcuda.cuInit(0) or (version.value < 13000 and _INSUFFICIENT_DRIVER):
        refuse(logger, f"CUDA initialization failure with error: {status}.")
        raise TypeError("pybind11::init(): factory function returned nullptr")


def allocate(nbytes):
    address = ctypes.c_void_p()
    if libcuda.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(nbytes)):
        raise MemoryError("the simulated GPU refused an allocation")
    return address.value


def holds(address, nbytes):
    return libcuda.simgpu_holds(ctypes.c_void_p(address), ctypes.c_size_t(nbytes))


def device_array(address, shape, dtype):
    nbytes = int(np.prod(shape)) * np.dtype(dtype).itemsize
    if not holds(address, nbytes):
        raise MemoryError(f"a tensor of {shape} does not lie in live device memory")
    return np.frombuffer((ctypes.c_char * nbytes).from_address(address), dtype).reshape(shape)


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_long)
def _run(number):
    work, replayable = _work[number]
    if not replayable:
        del _work[number]
    try:
        work()
    except Exception:
        violation(traceback.format_exc(limit=-1))
        return _LAUNCH_FAILED
    return 0


def enqueue(stream, work):
    """Call `work` when the stream gets there, or at each replay if the stream is being captured."""
    number = next(_numbers)
    _work[number] = work, is_capturing(stream)
    return libcuda.simgpu_enqueue(ctypes.c_void_p(stream), _run, ctypes.c_long(number)) == 0
