"""Device and pinned memory. Everything here needs the device to be current."""

import math
from ctypes import Structure, addressof, byref, c_int, c_size_t, c_void_p
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from edge_yolo.backends.gpu.cuda.device import call, pycuda
from edge_yolo.backends.gpu.cuda.streams import Stream, capture_lock

_TYPE_ORDINAL_CONTEXT = (c_int * 3)(2, 9, 1)  # CUpointer_attribute
_MEMORY_TYPES = {"host": 1, "device": 2, "array": 3}  # CUmemorytype


class DeviceBuffer:
    def __init__(self, nbytes: int) -> None:
        with capture_lock:
            self._allocation = pycuda().mem_alloc(max(nbytes, 1))
        self.nbytes = nbytes
        self.address = int(self._allocation)

    def clear(self, stream: Stream) -> None:
        pycuda().memset_d8_async(self.address, 0, self.nbytes, stream.raw)

    def write(self, array: NDArray[Any], stream: Stream, offset: int = 0) -> None:
        """Queue a copy of a contiguous array, which must stay as it is until the stream has done it."""
        pycuda().memcpy_htod_async(self.address + offset, array, stream.raw)

    def read(self, shape: tuple[int, ...], dtype: DTypeLike, stream: Stream) -> NDArray[Any]:
        """A new array, once the stream's work is done."""
        array = np.empty(shape, dtype)
        pycuda().memcpy_dtoh_async(array, self.address, stream.raw)
        stream.wait()
        return array

    def close(self) -> None:
        with capture_lock:
            self._allocation.free()


class PinnedBuffer:
    """Host memory that kernels can also reach, at `address`. Views of `array` die with it."""

    def __init__(self, shape: tuple[int, ...], dtype: DTypeLike) -> None:
        cuda = pycuda()
        nbytes = math.prod(shape) * np.dtype(dtype).itemsize
        with capture_lock:
            raw = cuda.pagelocked_empty(nbytes, np.uint8, mem_flags=cuda.host_alloc_flags.DEVICEMAP)
        self._allocation = raw.base
        self.array: NDArray[Any] = raw.view(dtype).reshape(shape)
        self.address = int(self._allocation.get_device_pointer())

    def close(self) -> None:
        with capture_lock:
            self._allocation.free()


class Mirror:
    """An array that the host writes, and that kernels read at `address` after `upload`.

    That holds on a Jetson too. Its GPU could read the pinned memory itself, but does not cache it.
    """

    def __init__(self, shape: tuple[int, ...], dtype: DTypeLike) -> None:
        self._host = PinnedBuffer(shape, dtype)
        self.array = self._host.array
        self._bytes = self.array.reshape(-1).view(np.uint8)
        try:
            self._copy = DeviceBuffer(self.array.nbytes)
        except BaseException:
            self._host.close()
            raise
        self.address = self._copy.address

    def upload(self, stream: Stream, nbytes: int | None = None) -> None:
        self._copy.write(self._bytes[:nbytes], stream)

    def close(self) -> None:
        self._copy.close()
        self._host.close()


class Pitched(NamedTuple):
    """Rows of bytes that start `pitch` apart, or a CUDA array's handle."""

    address: int
    pitch: int
    memory: Literal["host", "device", "array"] = "device"


class _CopySide(Structure):
    _fields_ = (
        *((name, c_size_t) for name in ("x", "y")),
        ("memory_type", c_int),
        *((name, c_void_p) for name in _MEMORY_TYPES),
        ("pitch", c_size_t),
    )


class _Copy(Structure):
    """CUDA_MEMCPY2D"""

    _fields_ = (("source", _CopySide), ("target", _CopySide), ("width", c_size_t), ("height", c_size_t))


def copy_rows(source: Pitched, target: Pitched, width_bytes: int, rows: int, stream: Stream) -> None:
    sides = [
        _CopySide(memory_type=_MEMORY_TYPES[memory], pitch=pitch, **{memory: address})
        for address, pitch, memory in (source, target)
    ]
    call("cuMemcpy2DAsync_v2", byref(_Copy(*sides, width_bytes, rows)), stream.handle)


class Allocation(NamedTuple):
    """Where memory was allocated."""

    ordinal: int | None  # None if CUDA does not know the pointer
    context: int | None  # None for memory that any context may use, such as a pool's


def allocation_of(address: int) -> Allocation:
    memory_type, ordinal, context = c_int(), c_int(), c_void_p()
    answers = (c_void_p * 3)(addressof(memory_type), addressof(ordinal), addressof(context))
    call("cuPointerGetAttributes", len(answers), _TYPE_ORDINAL_CONTEXT, answers, address)
    return Allocation(ordinal.value if memory_type else None, context.value)
