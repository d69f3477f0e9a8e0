"""A Jetson pipeline's NVMM samples as frames on the GPU."""

import ctypes
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from edge_yolo.backends.gpu.cuda.surfaces import SurfaceReader
from edge_yolo.core.errors import SetupError
from edge_yolo.core.frame import Frame
from edge_yolo.media.cameras.gst_pipelines import FROM_NVMM, c_library
from edge_yolo.media.gpu.check import confirms, warn_of_fall_back

_TO_SYSTEM_MEMORY = f"appsrc name=in format=time ! nvvidconv ! {FROM_NVMM} ! appsink name=out sync=false"
_CONVERSION_NS = 5 * 10**9
# By this frame the pool has gone round, so the second check reads a surface that was registered earlier.
_SECOND_CHECK = 32
_READ = 1  # GstMapFlags


class _MapInfo(ctypes.Structure):
    _fields_ = (
        ("memory", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("data", ctypes.c_void_p),
        ("size", ctypes.c_size_t),
        ("rest", ctypes.c_void_p * 9),
    )


def is_nvmm(sample: Any) -> bool:
    caps = sample.get_caps()
    return bool(caps.get_features(0).contains("memory:NVMM"))


def surface_frame(reader: SurfaceReader, sample: Any) -> Frame:
    """PyGObject's own map gives a copy of the descriptor, which NVIDIA's library would not know."""
    caps, held, mapped = sample.get_caps(), sample.get_buffer(), _MapInfo()
    structure = caps.get_structure(0)
    buffer = ctypes.c_void_p(hash(held))
    if not c_library().gst_buffer_map(buffer, ctypes.byref(mapped), _READ):
        raise SetupError("a video surface cannot be mapped")
    try:
        size = structure.get_value("height"), structure.get_value("width")
        return reader.frame(mapped.data, mapped.size, size)
    finally:
        c_library().gst_buffer_unmap(buffer, ctypes.byref(mapped))


class NvmmFrames:
    """One connection's. No sample is held, since a pool is small and its camera stalls when it is empty.

    The first frame is checked, and later ones ever more rarely until one with detail has passed. After a
    fault the connection goes on, with each sample sent through system memory.
    """

    def __init__(self, gst: Any, name: str, host_frame: Callable[[Any], Frame]) -> None:
        """`host_frame` reads a sample in system memory."""
        self.faulted = False
        self._gst, self._name, self._host_frame = gst, name, host_frame
        self._reader: SurfaceReader | None = None
        self._converter: Any = None
        self._count, self._next_check = 0, 0

    def frame(self, sample: Any) -> Frame:
        """Raises SetupError only if the sample cannot reach system memory either."""
        if not self.faulted:
            try:
                return self._checked(sample)
            except SetupError as fault:
                self.faulted = True
                warn_of_fall_back(self._name, fault)
        return self._through_system_memory(sample)

    def close(self) -> None:
        self._stop_converter()
        if self._reader:
            with suppress(SetupError):
                self._reader.close()

    def _checked(self, sample: Any) -> Frame:
        self._reader = self._reader or SurfaceReader()
        frame = surface_frame(self._reader, sample)
        if self._count == self._next_check:
            proven = confirms(self._through_system_memory(sample), frame) and self._count
            self._next_check = -1 if proven else max(2 * self._count, _SECOND_CHECK)
            self._stop_converter()
        self._count += 1
        return frame

    def _through_system_memory(self, sample: Any) -> Frame:
        if not self._converter:
            self._converter = self._gst.parse_launch(_TO_SYSTEM_MEMORY)
            self._converter.set_state(self._gst.State.PLAYING)
        self._converter.get_by_name("in").emit("push-sample", sample)
        converted = self._converter.get_by_name("out").emit("try-pull-sample", _CONVERSION_NS)
        if not converted:
            raise SetupError("nvvidconv does not bring a video surface to system memory")
        return self._host_frame(converted)

    def _stop_converter(self) -> None:
        converter, self._converter = self._converter, None
        if converter:
            converter.set_state(self._gst.State.NULL)
