"""A Jetson's video surfaces (NVMM), copied into CUDA memory.

Orin's are reached through EGL, as pitched memory or as arrays. Thor's are CUDA memory already. Only the start
of each of NVIDIA's structs is declared, which is the same in JetPack 6 and 7, and all of it is checked.
"""

import ctypes
import functools
from ctypes import POINTER, Structure, byref, c_bool, c_int, c_uint32, c_uint64, c_void_p
from typing import Any, NamedTuple

from edge_yolo.backends.gpu.cuda.device import call
from edge_yolo.backends.gpu.cuda.memory import Pitched, allocation_of
from edge_yolo.backends.gpu.cuda.transfers import copy_nv12, frame_pool
from edge_yolo.core.colour import ColourMatrix
from edge_yolo.core.errors import SetupError
from edge_yolo.core.frame import Frame

_LIBRARY = "libnvbufsurface.so.1.0.0"
_CUDA_MEMORY, _SURFACE_ARRAY = (1, 2, 3), 4  # NvBufSurfaceMemType: pinned, device and unified; and Orin's
_PITCH_LINEAR = 0  # NvBufSurfaceLayout
# NvBufSurfaceColorFormat's 8-bit NV12s, each with whether its range is full. The caps do not say.
_NV12: dict[int, tuple[ColourMatrix, bool]] = {
    6: ("bt601", False),
    7: ("bt601", True),
    33: ("bt709", False),
    34: ("bt709", True),
    36: ("bt2020", False),
}
_LARGEST_DESCRIPTOR = 1024  # bytes; a larger buffer holds pixels
_READ_ONLY = 1  # CUgraphicsRegisterFlags
_EGL_ARRAY, _EGL_PITCH = 0, 1  # CUeglFrameType
_MOST_REGISTERED = 64  # a pool has about 11 surfaces

_PerPlane = c_uint32 * 4


class _Planes(Structure):
    """NvBufSurfacePlaneParams"""

    _fields_ = (
        ("count", c_uint32),
        *((name, _PerPlane) for name in ("width", "height", "pitch", "offset", "size", "pixel_bytes")),
        ("reserved", c_void_p * 16),
    )


class _Surface(Structure):
    """NvBufSurfaceParams"""

    _fields_ = (
        *((name, c_uint32) for name in ("width", "height", "pitch", "colour_format", "layout")),
        ("descriptor", c_uint64),
        ("size", c_uint32),
        ("address", c_void_p),
        ("planes", _Planes),
        ("cpu_addresses", c_void_p * 4),
        ("egl_image", c_void_p),
    )


class _Batch(Structure):
    """NvBufSurface. Thor's decoder leaves `filled` at zero."""

    _fields_ = (
        *((name, c_uint32) for name in ("gpu", "count", "filled")),
        ("contiguous", c_bool),
        ("memory_type", c_int),
        ("surfaces", POINTER(_Surface)),
    )


class _EglFrame(Structure):
    """CUeglFrame"""

    _fields_ = (
        ("planes", c_void_p * 3),
        *((name, c_uint32) for name in ("width", "height", "depth", "pitch", "plane_count", "channels")),
        *((name, c_int) for name in ("frame_type", "colour_format", "element")),
    )


class _Registration(NamedTuple):
    egl_image: int
    resource: c_void_p
    frame: _EglFrame


class SurfaceReader:
    """For one running pipeline. Anything unexpected in a surface raises SetupError."""

    def __init__(self) -> None:
        self._device = frame_pool().device
        # Registering takes longer than a frame lasts, and a pool's few surfaces come round again.
        self._registered: dict[int, _Registration] = {}
        self._size = (0, 0)

    def frame(self, address: int, nbytes: int, size: tuple[int, int]) -> Frame:
        """From a mapped buffer's bytes and its caps' height and width. It may then be released."""
        _require(ctypes.sizeof(_Batch) <= nbytes <= _LARGEST_DESCRIPTOR, f"a descriptor of {nbytes} bytes")
        batch = _Batch.from_address(address)
        _require(batch.count == 1 and batch.surfaces, f"a batch of {batch.count}")
        _require(batch.memory_type in (*_CUDA_MEMORY, _SURFACE_ARRAY), f"memory type {batch.memory_type}")
        surface = batch.surfaces[0]
        _check(surface, size)
        if size != self._size:  # the pool has been made anew
            self.close()
            self._size = size
        with self._device.current():
            is_orins = batch.memory_type == _SURFACE_ARRAY
            luma, chroma = self._through_egl(address, surface) if is_orins else self._in_place(surface)
        return Frame(copy_nv12(luma, chroma, size), "nv12", *_NV12[surface.colour_format])

    def close(self) -> None:
        """The EGL images are left to their pool, which may have freed the surfaces already."""
        with self._device.current():
            for descriptor in list(self._registered):
                self._unregister(descriptor)

    def _in_place(self, surface: _Surface) -> list[Pitched]:
        _require(surface.layout == _PITCH_LINEAR, "block-linear CUDA memory")
        planes, address = surface.planes, surface.address or 0
        _require(allocation_of(address).ordinal == self._device.ordinal, "an address outside the GPU")
        ends = (planes.offset[at] + planes.pitch[at] * planes.height[at] for at in range(2))
        _require(max(ends) <= surface.size, "planes that reach past its end")
        return [Pitched(address + planes.offset[at], planes.pitch[at]) for at in range(2)]

    def _through_egl(self, batch_address: int, surface: _Surface) -> list[Pitched]:
        known = self._registered.get(surface.descriptor)
        if not known or known.egl_image != surface.egl_image:  # a new surface may get an old one's descriptor
            known = self._register(batch_address, surface)
        frame = known.frame
        _require(frame.plane_count == 2 and all(frame.planes[:2]), f"{frame.plane_count} planes in EGL")
        _require(frame.frame_type in (_EGL_ARRAY, _EGL_PITCH), f"EGL frame type {frame.frame_type}")
        if frame.frame_type == _EGL_ARRAY:
            return [Pitched(array, 0, "array") for array in frame.planes[:2]]
        return [Pitched(frame.planes[at], surface.planes.pitch[at]) for at in range(2)]

    def _register(self, batch_address: int, surface: _Surface) -> _Registration:
        if surface.descriptor in self._registered:
            self._unregister(surface.descriptor)
        elif len(self._registered) == _MOST_REGISTERED:
            self._unregister(next(iter(self._registered)))
        if not surface.egl_image and _map_egl_image()(batch_address, 0):
            raise SetupError("NvBufSurfaceMapEglImage failed")
        registration = _Registration(surface.egl_image, c_void_p(), _EglFrame())
        call("cuGraphicsEGLRegisterImage", registration.resource, surface.egl_image, _READ_ONLY)
        self._registered[surface.descriptor] = registration
        call("cuGraphicsResourceGetMappedEglFrame", byref(registration.frame), registration.resource, 0, 0)
        return registration

    def _unregister(self, descriptor: int) -> None:
        call("cuGraphicsUnregisterResource", self._registered.pop(descriptor).resource)


def _check(surface: _Surface, size: tuple[int, int]) -> None:
    height, width, planes = *size, surface.planes
    _require((surface.height, surface.width) == size, f"{surface.width}x{surface.height} pixels")
    _require(surface.colour_format in _NV12, f"colour format {surface.colour_format}")
    rows, row_bytes = (height, (height + 1) // 2), (width, (width + 1) // 2 * 2)
    fits = all(planes.height[at] >= rows[at] and planes.pitch[at] >= row_bytes[at] for at in range(2))
    _require(planes.count == 2 and fits, "planes too small for its pixels")


def _require(holds: object, found: str) -> None:
    if not holds:
        raise SetupError(f"a video surface has {found}, which was not expected")


@functools.cache
def _map_egl_image() -> Any:
    try:
        function = ctypes.CDLL(_LIBRARY).NvBufSurfaceMapEglImage
    except (OSError, AttributeError) as error:
        raise SetupError(f"NVIDIA's surface library cannot be loaded: {error}") from None
    function.argtypes = c_void_p, c_int
    return function
