"""Running the kernels alone, with no TensorRT."""

from contextlib import ExitStack, closing, contextmanager

import numpy as np

from edge_yolo.backends.gpu.cuda.kernels import Kernels
from edge_yolo.backends.gpu.cuda.letterbox import Letterbox
from edge_yolo.backends.gpu.cuda.memory import DeviceBuffer
from edge_yolo.backends.gpu.cuda.selection import DeviceTensor, SelectionBuffers, Selector
from edge_yolo.backends.gpu.cuda.streams import Stream
from edge_yolo.ops.select import Selection, select
from tests.matching import unmatched


@contextmanager
def bench(device):
    with device.current(), ExitStack() as resources:
        stream = resources.enter_context(closing(Stream()))
        try:
            yield resources.enter_context(closing(Kernels(device))), stream, resources
        finally:
            stream.wait()


def letterboxed(device, frames, spec, size, dtype=np.float32):
    shape = (len(frames), 3, *size)
    with bench(device) as (kernels, stream, resources):
        tensor = resources.enter_context(closing(DeviceBuffer(np.empty(shape, dtype).nbytes)))
        stage = Letterbox(device, spec, len(frames), spec.size, resources)
        stage.load(frames, size, stream)
        stage.launch(kernels, len(frames), size, tensor.address, dtype, stream)
        return tensor.read(shape, dtype, stream)


def selected(device, head, frames, settings):
    """One Selection for each frame's outputs, from one launch."""
    with bench(device) as (kernels, stream, resources):
        tensors = {}
        for name in head.tensors:
            values = np.stack([outputs[name] for outputs in frames])
            buffer = resources.enter_context(closing(DeviceBuffer(values.nbytes)))
            buffer.write(values, stream)
            tensors[name] = DeviceTensor(buffer.address, values[0].size, values.dtype)
        selector, buffers = (
            Selector(head, len(frames), stream, resources),
            SelectionBuffers(head, len(frames), resources),
        )
        buffers.load(settings, stream)
        job = selector.job(head, tensors, buffers)
        selector.decode(kernels, job, len(frames))
        selector.suppress(kernels, job, len(frames))
        selector.gather_extras(kernels, job, len(frames))
        stream.wait()
        views = map(buffers.of_frame, range(len(frames)))
        return [Selection(*(array.copy() for array in view[:3]), view.overflowed) for view in views]


def rows(selection):
    return np.column_stack(selection[:3])


def assert_close(found, expected):
    """Exponentials differ in their last bit between devices, which may swap two neighbours."""
    assert unmatched(rows(found), rows(expected), box_px=1e-3, score=1e-6) == ([], [])
    assert (np.diff(found.scores) <= 0).all()
    assert found.overflowed == expected.overflowed


def assert_identical(device, head, outputs, settings):
    (found,), expected = selected(device, head, [outputs], settings), select(head, outputs, settings)
    np.testing.assert_array_equal(rows(found), rows(expected))
    assert found.overflowed == expected.overflowed
    return found


class DeviceArray:
    """Another library's array. Its pixels are still on their way, on a stream of its own."""

    def __init__(self, device, base, view=lambda array: array):
        pixels = view(base)
        with device.current():
            self.stream, self._buffer = Stream(), DeviceBuffer(base.nbytes)
            self._buffer.write(base, self.stream)
        self.__cuda_array_interface__ = {
            "version": 3,
            "shape": pixels.shape,
            "typestr": "|u1",
            "data": (self._buffer.address + pixels.ctypes.data - base.ctypes.data, False),
            "strides": None if pixels.flags.c_contiguous else pixels.strides,
            "stream": self.stream.handle,
        }
        releases = ExitStack()
        for release in (self._buffer.close, self.stream.close, self.stream.wait):
            releases.callback(release)
        self._device, self.close = device, device.closer(self, releases.close)

    def overwrite(self, base):
        with self._device.current():
            self._buffer.write(base, self.stream)
            self.stream.wait()
