"""Device and pinned memory. Everything here needs the device to be current."""

import math
from ctypes import addressof, c_int, c_void_p
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from edge_yolo.backends.gpu.cuda.driver import call, pycuda
from edge_yolo.backends.gpu.cuda.streams import Stream, capture_lock

_TYPE_ORDINAL_CONTEXT = (c_int * 3)(2, 9, 1)  # CUpointer_attribute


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
    """An array that the host writes and kernels read at `address`.

    With `mapped` they read the pinned memory itself. That suits a Jetson's shared RAM and data that is read
    once, since its GPU does not cache pinned memory. Otherwise `upload` copies it to device memory.
    """

    def __init__(self, shape: tuple[int, ...], dtype: DTypeLike, mapped: bool = False) -> None:
        self._host = PinnedBuffer(shape, dtype)
        self.array = self._host.array
        self._bytes = self.array.reshape(-1).view(np.uint8)
        try:
            self._copy = None if mapped else DeviceBuffer(self.array.nbytes)
        except BaseException:
            self._host.close()
            raise
        self.address = (self._copy or self._host).address

    def upload(self, stream: Stream, nbytes: int | None = None) -> None:
        if self._copy:
            self._copy.write(self._bytes[:nbytes], stream)

    def close(self) -> None:
        if self._copy:
            self._copy.close()
        self._host.close()


class Home(NamedTuple):
    """Where memory was allocated."""

    ordinal: int | None  # None if CUDA does not know the pointer
    context: int | None  # None for memory that any context may use, such as a pool's


def home_of(address: int) -> Home:
    memory_type, ordinal, context = c_int(), c_int(), c_void_p()
    answers = (c_void_p * 3)(addressof(memory_type), addressof(ordinal), addressof(context))
    call("cuPointerGetAttributes", len(answers), _TYPE_ORDINAL_CONTEXT, answers, address)
    return Home(ordinal.value if memory_type else None, context.value)
