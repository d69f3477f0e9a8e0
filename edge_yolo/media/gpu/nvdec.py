"""A desktop GPU's video decoder, through PyAV."""

from typing import Any

import av
from av.codec.hwaccel import HWAccel

from edge_yolo.backends.gpu.cuda.memory import Pitched
from edge_yolo.backends.gpu.cuda.transfers import copy_nv12, frame_pool
from edge_yolo.core.errors import SetupError
from edge_yolo.core.frame import Frame
from edge_yolo.core.limits import MAX_PIXELS
from edge_yolo.core.planes import LEGACY_STREAM
from edge_yolo.media.gpu.picture import GpuPicture

# FFmpeg refuses to take the primary context for itself once pycuda has it, so it is handed the current one.
_IN_OUR_CONTEXT = {"primary_ctx": "0", "current_ctx": "1"}
_ADVICE = (
    "It needs libnvcuvid.so.1, which a container gets with NVIDIA_DRIVER_CAPABILITIES=compute,video,utility"
)


class Nvdec:
    """Implements HardwareDecoder, for 8-bit 4:2:0 video."""

    name = "NVDEC"
    CODECS = ("h264", "hevc", "vp9")

    def __init__(self, stream: av.VideoStream) -> None:
        device = frame_pool().device
        options: dict[str, Any] = {"options": _IN_OUR_CONTEXT, "is_hw_owned": True}
        try:
            with device.current():
                accelerator = HWAccel("cuda", str(device.ordinal), **options)
                self._context: Any = av.CodecContext.create(stream.codec_context.name, "r", accelerator)
        except av.FFmpegError as error:  # with no usable driver, FFmpeg says "Operation not permitted"
            raise SetupError(f"FFmpeg cannot start NVDEC (error {error.errno}). {_ADVICE}") from None
        self._context.extradata, self._context.thread_count = stream.codec_context.extradata, 1
        self._context.options = {"max_pixels": str(MAX_PIXELS)}
        self._form: tuple[int, ...] | None = None

    def decode(self, packet: Any) -> list[GpuPicture]:
        return [self._copied(picture) for picture in self._context.decode(packet)]

    def close(self) -> None:
        self._context = None

    def _copied(self, picture: Any) -> GpuPicture:
        if picture.format.name != "cuda":  # FFmpeg goes over to software without a word
            raise SetupError(f"NVDEC does not take this video. {_ADVICE}")
        luma, chroma, *more = (Pitched(plane.buffer_ptr, plane.line_size) for plane in picture.planes)
        # More bits to a sample show only in the pitch.
        form = len(more), picture.width, picture.height, luma.pitch, picture.colorspace, picture.color_range
        if form != (self._form or form):
            raise SetupError("the video changed its size or format")
        self._form = form
        # FFmpeg has only queued its own copy from the decoder, on the default stream.
        planes = copy_nv12(luma, chroma, (picture.height, picture.width), writer=LEGACY_STREAM)
        return GpuPicture(Frame(planes, "nv12"), picture.pts, picture.is_corrupt)
