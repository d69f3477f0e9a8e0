"""Copying a frame's planes to, from and within the GPU. Each copy is complete when its function returns.

None of it involves a backend, so any thread may copy while the network runs, and a copy outlives a Detector.
"""

import functools
import os
import threading
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from edge_yolo.backends.forks import never_destroy
from edge_yolo.backends.gpu.cuda.device import Device, pycuda
from edge_yolo.backends.gpu.cuda.memory import DeviceBuffer, Pitched, allocation_of, copy_rows
from edge_yolo.backends.gpu.cuda.streams import Stream
from edge_yolo.core.errors import InputError
from edge_yolo.core.planes import DevicePlane, Plane, strided_extent

_MOST_IDLE = 32  # buffers; more are left only by a program that kept many frames and then dropped them
_PITCH_ALIGNMENT = 512  # as cuMemAllocPitch has it; copies within the GPU are promised to work only with that
_DECODERS_SHARE = 1 / 8  # of the GPU's memory


class Block:
    """One frame's GPU memory, which returns to the pool when the frame and its last crop are dropped."""

    def __init__(self, buffer: DeviceBuffer) -> None:
        self.address = buffer.address


class FramePool:
    """Memory and streams for copies. They are reused, since freeing GPU memory stalls all work on the GPU."""

    def __init__(self) -> None:
        self.device = Device()
        self._lock = threading.Lock()
        self._buffers: set[DeviceBuffer] = set()
        # The garbage collector appends to this on any thread, so it cannot wait for the lock.
        self._idle: deque[DeviceBuffer] = deque()
        self._streams: deque[Stream] = deque()
        never_destroy(self)  # frames may be read until the process ends

    @contextmanager
    def copying(self) -> Iterator[Stream]:
        """A stream of this thread's own, with the device current. Its work is done when the block ends."""
        with self.device.current():
            with self._lock:
                stream = self._streams.pop() if self._streams else Stream()
            try:
                yield stream
            finally:
                stream.wait()
                self._streams.append(stream)

    def take(self, nbytes: int) -> Block:
        """The device must be current."""
        with self._lock:
            idle = sorted((self._idle.pop() for _ in range(len(self._idle))), key=lambda each: each.nbytes)
            buffer = next((each for each in idle if each.nbytes >= nbytes), None)
            if buffer:
                idle.remove(buffer)
            # A new buffer replaces one that is too small, so that they number no more than the frames held.
            surplus = max(len(idle) - _MOST_IDLE, 0 if buffer else 1)
            self._idle.extend(idle[surplus:])
            self._free(idle[:surplus])
            buffer = buffer or DeviceBuffer(nbytes)
            self._buffers.add(buffer)
        block = Block(buffer)
        weakref.finalize(block, self._idle.append, buffer).atexit = False
        return block

    @property
    def held_bytes(self) -> int:
        with self._lock:
            return sum(buffer.nbytes for buffer in self._buffers.difference(self._idle.copy()))

    def release_idle(self) -> None:
        with self.device.current(), self._lock:
            self._free([self._idle.pop() for _ in range(len(self._idle))])
            while self._streams:
                self._streams.pop().close()

    def _free(self, buffers: Sequence[DeviceBuffer]) -> None:
        for buffer in buffers:
            self._buffers.remove(buffer)
            buffer.close()


@functools.cache
def frame_pool() -> FramePool:
    return FramePool()


os.register_at_fork(after_in_child=frame_pool.cache_clear)


def release_idle_memory() -> None:
    """Give back what no frame is using."""
    if frame_pool.cache_info().currsize:
        frame_pool().release_idle()


def upload(arrays: Sequence[NDArray[np.uint8]]) -> tuple[DevicePlane, ...]:
    pool, packed, planes = frame_pool(), list(map(np.ascontiguousarray, arrays)), []
    with pool.copying() as stream:
        block = pool.take(sum(array.nbytes for array in packed))
        to = block.address
        for array in packed:
            pycuda().memcpy_htod_async(to, array, stream.raw)
            planes.append(DevicePlane(to, array.shape, array.strides, owner=block))
            to += array.nbytes
    return tuple(planes)


def duplicate(planes: Sequence[Plane]) -> tuple[DevicePlane, ...]:
    """The gaps between pixels are copied too, so that any strides take one transfer."""
    pool, copies = frame_pool(), []
    with pool.copying() as stream:
        sources = once_written(planes, pool.device, stream)
        block = pool.take(sum(len(plane.extent) for plane in sources))
        to = block.address
        for plane in sources:
            extent = plane.extent
            pycuda().memcpy_dtod_async(to, extent.start, len(extent), stream.raw)
            address = to + plane.address - extent.start
            copies.append(DevicePlane(address, plane.shape, plane.strides, owner=block))
            to += len(extent)
    return tuple(copies)


def copy_nv12(
    luma: Pitched, chroma: Pitched, size: tuple[int, int], writer: int | None = None
) -> tuple[Plane, ...]:
    """A decoder's picture, once the stream `writer` has finished it, so that the decoder can have it back.

    The copy is on the GPU, unless the program keeps so many frames there that the network might lack room.
    """
    pool, (height, width) = frame_pool(), size
    chroma_shape = ((height + 1) // 2, (width + 1) // 2, 2)
    pitch, rows = -(-width // _PITCH_ALIGNMENT) * _PITCH_ALIGNMENT, height + chroma_shape[0]
    layouts = ((size, (pitch, 1), 0), (chroma_shape, (pitch, 2, 1), pitch * height))
    planes: tuple[Plane, ...]
    with pool.copying() as stream:
        if pool.held_bytes < _DECODERS_SHARE * pool.device.memory_bytes:
            block = pool.take(rows * pitch)
            target = Pitched(block.address, pitch)
            planes = tuple(
                DevicePlane(block.address + at, shape, steps, owner=block) for shape, steps, at in layouts
            )
        else:
            pixels = np.empty(rows * pitch, np.uint8)
            target = Pitched(pixels.ctypes.data, pitch, "host")
            planes = tuple(np.ndarray(shape, np.uint8, pixels, at, steps) for shape, steps, at in layouts)
        if writer is not None:
            stream.follow(writer)
        copy_rows(luma, target, width, height, stream)
        below = target._replace(address=target.address + pitch * height)
        copy_rows(chroma, below, 2 * chroma_shape[1], chroma_shape[0], stream)
    return planes


def download(planes: Sequence[Plane]) -> tuple[NDArray[np.uint8], ...]:
    """Only a crop's own rows and columns are fetched."""
    pool = frame_pool()
    with pool.copying() as stream:
        arrays = [_queue_download(plane, stream) for plane in once_written(planes, pool.device, stream)]
    return tuple(map(np.ascontiguousarray, arrays))


def _queue_download(plane: DevicePlane, stream: Stream) -> NDArray[np.uint8]:
    row_step, *within = plane.strides
    rows, pitch, width = plane.shape[0], abs(row_step), len(strided_extent(0, plane.shape[1:], within))
    if pitch >= width:
        row_step = width if row_step > 0 else -width
    else:  # its rows are interleaved, as in a channels-first tensor
        rows, pitch, width = 1, len(plane.extent), len(plane.extent)
    fetched = np.empty(rows * width, np.uint8)
    source, target = Pitched(plane.extent.start, pitch), Pitched(fetched.ctypes.data, width, "host")
    copy_rows(source, target, width, rows, stream)
    strides = (row_step, *within)
    return np.ndarray(plane.shape, np.uint8, fetched, -strided_extent(0, plane.shape, strides).start, strides)


def once_written(planes: Sequence[Plane], device: Device, stream: Stream) -> list[DevicePlane]:
    """Planes that `device` can read. Later work on `stream` waits for the streams that write them."""
    found = list(map(DevicePlane.of, planes))
    for allocation in {allocation_of(plane.address) for plane in found}:
        if allocation.ordinal != device.ordinal:
            raise InputError(
                f"A frame's __cuda_array_interface__ points outside GPU {device.ordinal} ({device.name}), "
                "where the model runs. Move the frame to that GPU, or pass a NumPy array."
            )
        if allocation.context not in (None, device.context_handle):  # its streams could not be waited for
            raise InputError(
                "A frame lies in a CUDA context of its own, and the model runs in the GPU's primary one. "
                "With pycuda, import pycuda.autoprimaryctx in place of pycuda.autoinit."
            )
    for producer in {plane.stream for plane in found if plane.stream is not None}:
        stream.follow(producer)
    return found
