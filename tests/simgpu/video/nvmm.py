"""A stand-in for nvvidconv, whose NVMM buffers hold descriptors from a pool of four surfaces.

It converts colour with FFmpeg. `Board` says which kind of surface it makes, and what is wrong with them.
"""

import ctypes
from contextlib import contextmanager
from ctypes import byref, c_size_t, c_void_p
from dataclasses import dataclass
from functools import cache

import av
import numpy as np

from edge_yolo.media.cameras.gst_pipelines import gstreamer
from tests.media.cameras.jetson_elements import jetson_elements
from tests.simgpu.building import surface_library

NVMM = "video/x-raw(memory:NVMM),format=NV12"
# NvBufSurfaceColorFormat, by matrix and whether the range is full.
COLOUR_FORMATS = {("ITU601", False): 6, ("ITU601", True): 7, ("ITU709", False): 33, ("ITU709", True): 34}
BOARDS = {
    "orin": {"layout": 1},
    "orin-pitched": {},
    "orin-jetpack-7": {"layout": 1, "jetpack": 7},
    "thor": {"memory_type": 2, "jetpack": 7},
}


@dataclass
class Board:
    memory_type: int = 4
    layout: int = 0
    jetpack: int = 6
    misreported_pitch: int = 0
    refuses_egl: bool = False
    stale_egl: bool = False
    colour_format: int | None = None  # in place of the true one
    refuses_nvmm: bool = False
    loses_picture: int | None = None
    fails_at_picture: int | None = None
    hevc: bool = False  # the decoder takes H.265 in place of H.264
    downloads: int = 0  # how many surfaces have been brought to system memory


board = Board()


@contextmanager
def jetson_board(**traits):
    global board
    board, gst = Board(**traits), gstreamer()[0]
    with jetson_elements(gst):
        kinds = {"nvvidconv": _converter()} | ({"nvv4l2decoder": _hevc_decoder()} if board.hevc else {})
        for name, kind in kinds.items():
            gst.Registry.get().remove_feature(gst.ElementFactory.find(name))
            gst.Element.register(None, name, 256, kind.__gtype__)
        yield board


@cache
def _hevc_decoder():
    return type("HevcDecoder", (type(gstreamer()[0].ElementFactory.make("avdec_h265")),), {})


@cache
def _libraries():
    surfaces, core = ctypes.CDLL(str(surface_library())), ctypes.CDLL("libgstreamer-1.0.so.0")
    for function in (surfaces.simnvmm_pool, surfaces.simnvmm_fill, core.gst_memory_new_wrapped):
        function.restype = c_void_p
    return surfaces, core


@cache
def _converter():
    gst, video, _ = gstreamer()
    surfaces, core = _libraries()
    formats = gst.Caps.from_string(f"{NVMM}; video/x-raw,format={{NV12,I420,YUY2,BGRx}}")

    class Converter(gst.Element):
        def __init__(self):
            super().__init__()
            self.pool, self.count = None, 0
            self.inlet, self.outlet = (
                gst.Pad.new_from_template(self.get_pad_template(name), name) for name in ("sink", "src")
            )
            self.inlet.set_chain_function_full(lambda pad, own, buffer: own.convert(buffer))
            self.inlet.set_event_function_full(lambda pad, own, event: own.pass_on(event))
            self.add_pad(self.inlet)
            self.add_pad(self.outlet)

        def do_change_state(self, transition):
            if transition == gst.StateChange.PAUSED_TO_READY and self.pool:
                surfaces.simnvmm_stop(self.pool)
            return gst.Element.do_change_state(self, transition)

        def pass_on(self, event):
            if event.type != gst.EventType.CAPS:
                return self.outlet.push_event(event.copy() if hasattr(event, "copy") else event)
            self.given = video.VideoInfo.new_from_caps(event.parse_caps())
            self.from_nvmm = event.parse_caps().get_features(0).contains("memory:NVMM")
            self.to_nvmm = self.outlet.peer_query_caps(None).can_intersect(gst.Caps.from_string(NVMM))
            if self.to_nvmm and board.refuses_nvmm:
                return False
            info = self.given
            sizes = f"width={info.width},height={info.height},framerate={info.fps_n}/{info.fps_d}"
            sizes += f",pixel-aspect-ratio={info.par_n}/{info.par_d}"
            made = gst.Caps.from_string(f"{NVMM if self.to_nvmm else 'video/x-raw,format=BGRx'},{sizes}")
            return self.outlet.push_event(gst.Event.new_caps(made))

        def convert(self, buffer):
            number, self.count = self.count, self.count + 1
            if self.to_nvmm and number == board.loses_picture:
                return gst.FlowReturn.OK
            if self.to_nvmm and number == board.fails_at_picture:
                return gst.FlowReturn.ERROR
            nv12, colours = self.read_surface(buffer) if self.from_nvmm else self.read_pixels(buffer)
            made = self.in_surface(nv12, colours) if self.to_nvmm else self.in_bgrx(nv12, *colours)
            if not made:
                return gst.FlowReturn.FLUSHING
            made.pts = buffer.pts
            return self.outlet.push(made)

        def read_surface(self, buffer):
            nv12, mapped = (
                np.empty((self.given.height * 3 // 2, self.given.width), np.uint8),
                (c_void_p * 13)(),
            )
            core.gst_buffer_map(c_void_p(hash(buffer)), mapped, 1)
            number = surfaces.simnvmm_read(c_void_p(mapped[2]), c_void_p(nv12.ctypes.data))
            core.gst_buffer_unmap(c_void_p(hash(buffer)), mapped)
            board.downloads += not self.to_nvmm
            known = (colours for colours, its_number in COLOUR_FORMATS.items() if its_number == number)
            return nv12, next(known, ("ITU601", False))

        def read_pixels(self, buffer):
            info, content = self.given, buffer.extract_dup(0, buffer.get_size())
            name = {"NV12": "nv12", "I420": "yuv420p", "YUY2": "yuyv422"}[info.finfo.name]
            picture, layout = (
                av.VideoFrame(info.width, info.height, name),
                video.buffer_get_video_meta(buffer),
            )
            for plane, offset, stride in zip(
                picture.planes, (layout or info).offset, (layout or info).stride, strict=False
            ):
                rows, width = (
                    np.frombuffer(plane, np.uint8).reshape(plane.height, -1),
                    min(stride, plane.line_size),
                )
                rows[:, :width] = np.ndarray((plane.height, width), np.uint8, content, offset, (stride, 1))
            matrix = "ITU709" if info.colorimetry.matrix.value_nick == "bt709" else "ITU601"
            nv12 = picture.reformat(format="nv12").to_ndarray()
            return np.ascontiguousarray(nv12), (matrix, info.colorimetry.range.value_nick == "0-255")

        def in_surface(self, nv12, colours):
            if not self.pool:
                shape = self.given.width, self.given.height, board.colour_format or COLOUR_FORMATS[colours]
                faults = board.misreported_pitch, board.refuses_egl, board.stale_egl
                options = (ctypes.c_int * 10)(
                    4, *shape, board.memory_type, board.layout, board.jetpack, *faults
                )
                self.pool = c_void_p(surfaces.simnvmm_pool(byref(options)))
            descriptor = c_void_p(surfaces.simnvmm_fill(self.pool, c_void_p(nv12.ctypes.data)))
            if not descriptor:
                return None
            size, buffer = c_size_t(72 if board.jetpack == 7 else 64), gst.Buffer.new()
            memory = core.gst_memory_new_wrapped(
                0, descriptor, size, c_size_t(0), size, descriptor, surfaces.simnvmm_release
            )
            core.gst_buffer_append_memory(c_void_p(hash(buffer)), c_void_p(memory))
            return buffer

        def in_bgrx(self, nv12, matrix, full_range):
            levels = "JPEG" if full_range else "MPEG"
            picture = av.VideoFrame.from_ndarray(nv12, "nv12").reformat(
                format="bgra", src_colorspace=matrix, src_color_range=levels, dst_color_range="JPEG"
            )
            return gst.Buffer.new_wrapped(picture.to_ndarray().tobytes())

    Converter.set_metadata(
        "nvvidconv", "Filter/Converter/Video/Scaler", "Stands in for nvvidconv", "edge-yolo"
    )
    for name, direction in (("sink", gst.PadDirection.SINK), ("src", gst.PadDirection.SRC)):
        Converter.add_pad_template(gst.PadTemplate.new(name, direction, gst.PadPresence.ALWAYS, formats))
    return Converter
