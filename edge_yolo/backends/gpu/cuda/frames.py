"""Making one frame's pixels readable by a kernel, wherever they are."""

import math
import threading
import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge_yolo.backends.gpu.cuda.device import Device
from edge_yolo.backends.gpu.cuda.driver import pycuda
from edge_yolo.backends.gpu.cuda.memory import Mirror, home_of
from edge_yolo.backends.gpu.cuda.streams import Stream
from edge_yolo.backends.gpu.cuda.taps import Resampling, Rows
from edge_yolo.core.errors import InputError
from edge_yolo.core.frame import DevicePlane, Frame
from edge_yolo.core.tracing import begin, listening

Channel = tuple[int, int, int]  # address, row step, pixel step


class Staging:
    """Memory for one frame. It grows to the largest frame seen, and then allocates no more."""

    def __init__(self, device: Device) -> None:
        self._mapped = device.integrated
        self._buffer: Mirror | None = None

    def upload(self, frame: Frame, plan: Resampling, stream: Stream) -> list[Channel]:
        """Earlier work that reads this buffer must have finished."""
        rows = (plan.luma_rows, plan.chroma_rows, plan.chroma_rows)[: len(frame.planes)]
        return _channels(self.upload_rows(frame, rows, stream))

    def upload_rows(self, frame: Frame, rows: Sequence[Rows], stream: Stream) -> list[DevicePlane]:
        shapes = [(picked.number, *plane.shape[1:]) for plane, picked in zip(frame.planes, rows, strict=True)]
        buffer = self._holding(sum(map(math.prod, shapes)))
        planes, used = [], 0
        for plane, picked, shape in zip(frame.planes, rows, shapes, strict=True):
            staged = np.ndarray(shape, np.uint8, buffer.array, used)
            _copy_rows(plane, picked, staged)
            planes.append(DevicePlane(buffer.address + used, shape, staged.strides))
            used += staged.nbytes
        buffer.upload(stream, used)
        return planes

    def copy(self, planes: Sequence[DevicePlane], stream: Stream) -> list[DevicePlane]:
        """The gaps between pixels are copied too, so that any strides take one transfer."""
        copies, to = [], self._holding(sum(len(plane.extent) for plane in planes)).address
        for plane in planes:
            extent = plane.extent
            pycuda().memcpy_dtod_async(to, extent.start, len(extent), stream.raw)
            copies.append(DevicePlane(to + plane.address - extent.start, plane.shape, plane.strides))
            to += len(extent)
        return copies

    def _holding(self, nbytes: int) -> Mirror:
        if self._buffer is None or self._buffer.array.nbytes < nbytes:
            self.close()
            # With headroom, a folder of photos of nearly one size settles at once.
            self._buffer = Mirror((nbytes + nbytes // 4,), np.uint8, self._mapped)
        return self._buffer

    def close(self) -> None:
        buffer, self._buffer = self._buffer, None
        if buffer:
            buffer.close()


class _Lease:
    """Its end, when the last crop of a frame is dropped, frees that frame's buffer for another."""


class Residence:
    """Whole frames in GPU memory of our own, which is released with `resources`.

    Whatever reads such a frame must keep it, or a crop of it, alive until it has finished.
    """

    def __init__(self, device: Device, resources: ExitStack) -> None:
        self._device, self._lock = device, threading.Lock()
        self._idle: deque[tuple[Staging, Stream]] = deque()
        self._resources = resources.enter_context(ExitStack())

    def upload(self, frame: Frame) -> Frame:
        begin("upload")
        staging, stream, lease = self._lease()
        planes = staging.upload_rows(frame, [Rows(slice(None), len(plane)) for plane in frame.planes], stream)
        if listening.get():
            stream.wait()  # so that the stage includes the transfer
        begin(None)
        return replace(frame, planes=tuple(p._replace(stream=stream.handle, owner=lease) for p in planes))

    def copy(self, frame: Frame) -> Frame:
        """Of a device frame, which its owner may change as soon as this returns."""
        staging, stream, lease = self._lease()
        planes = staging.copy(_once_written(frame, self._device, stream), stream)
        stream.wait()
        return replace(frame, planes=tuple(plane._replace(owner=lease) for plane in planes))

    def _lease(self) -> tuple[Staging, Stream, _Lease]:
        with self._lock:
            staging, stream = buffer = self._idle.pop() if self._idle else self._new_buffer()
        lease = _Lease()
        weakref.finalize(lease, self._idle.append, buffer)
        stream.wait()  # its last frame may have been dropped unread, while still on its way
        return staging, stream, lease

    def _new_buffer(self) -> tuple[Staging, Stream]:
        staging = self._resources.enter_context(closing(Staging(self._device)))
        stream = self._resources.enter_context(closing(Stream()))
        self._resources.callback(stream.wait)
        return staging, stream


def borrow(frame: Frame, device: Device, stream: Stream) -> list[Channel]:
    """Read a device frame in place."""
    return _channels(_once_written(frame, device, stream))


def _once_written(frame: Frame, device: Device, stream: Stream) -> list[DevicePlane]:
    """A device frame's planes. Later work on `stream` waits for the streams that write them."""
    planes = list(map(DevicePlane.of, frame.planes))
    for home in {home_of(plane.address) for plane in planes}:
        if home.ordinal != device.ordinal:
            raise InputError(
                f"A frame's __cuda_array_interface__ points outside GPU {device.ordinal} ({device.name}), "
                "where the model runs. Move the frame to that GPU, or pass a NumPy array."
            )
        if home.context not in (None, device.context_handle):  # its streams could not be waited for
            raise InputError(
                "A frame lies in a CUDA context of its own, and the model runs in the GPU's primary one. "
                "With pycuda, import pycuda.autoprimaryctx in place of pycuda.autoinit."
            )
    for producer in {plane.stream for plane in planes if plane.stream is not None}:
        stream.follow(producer)
    return planes


def _copy_rows(plane: NDArray[Any], rows: Rows, staged: NDArray[Any]) -> None:
    if isinstance(rows.which, slice) or not plane.flags.c_contiguous:
        staged[...] = plane[rows.which]
    else:  # take() makes no temporary, but would first copy the whole of a padded plane
        np.take(plane, rows.which, axis=0, out=staged, mode="clip")


def _channels(planes: Sequence[DevicePlane]) -> list[Channel]:
    channels = []
    for address, shape, strides, *_ in planes:
        count, step = (shape[2], strides[2]) if len(shape) == 3 else (1, 0)
        channels += [(address + index * step, strides[0], strides[1]) for index in range(count)]
    return channels[:3]
