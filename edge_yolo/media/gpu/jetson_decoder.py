"""A Jetson's video decoder, fed with PyAV's packets so that a file is read as on any other machine."""

import heapq
from typing import Any

import av

from edge_yolo.backends.gpu.cuda.surfaces import SurfaceReader
from edge_yolo.core.errors import SetupError
from edge_yolo.media.cameras.gst_pipelines import NVMM, gstreamer, next_error, parse_pipeline
from edge_yolo.media.decoded import GpuPicture
from edge_yolo.media.gpu.nvmm import surface_frame

# GStreamer's names for a codec, and for its MP4 form.
_FORMS = {"h264": ("h264", "avc"), "hevc": ("h265", "hvc1")}
_MOST_PENDING = 32  # packets; a decoder may hold back 16 pictures to reorder them
_PATIENCE_S, _POLLS = 5, 50
# GStreamer has no negative times, and pictures may be shown before the first packet's.
_START_NS = 3600 * 10**9
_SAME_TIME_NS = 100_000


class JetsonDecoder:
    """Implements HardwareDecoder. Every packet must come back as a picture with its timestamp."""

    name = "nvv4l2decoder"
    CODECS = tuple(_FORMS)

    def __init__(self, stream: av.VideoStream) -> None:
        self._gst = gst = gstreamer()[0]
        codec, packed = _FORMS[stream.codec_context.name]
        extradata = stream.codec_context.extradata or b""
        is_packed = extradata[:1] == b"\1"
        form = f"{packed},codec_data=(buffer){extradata.hex()}" if is_packed else "byte-stream"
        self._headers = b"" if is_packed else extradata
        self._reader = SurfaceReader()
        caps = f"video/x-{codec},alignment=au,stream-format={form}"
        line = (
            f'appsrc name=in format=time caps="{caps}" ! {codec}parse ! nvv4l2decoder ! nvvidconv ! {NVMM}'
            " ! appsink name=out sync=false max-buffers=2"
        )
        self._pipeline = parse_pipeline(line)
        self._source, self._sink = map(self._pipeline.get_by_name, ("in", "out"))
        self._tick_s = stream.time_base or 0
        self._first_pts: int | None = None
        # A heap of GStreamer's time, ours, and "not to be shown".
        self._pending: list[tuple[int, int, bool]] = []
        self._size: tuple[int, int] | None = None
        self._pipeline.set_state(gst.State.PLAYING)

    def decode(self, packet: Any) -> list[GpuPicture]:
        ended = not packet or not packet.size
        if ended:
            self._source.emit("end-of-stream")
        else:
            self._push(packet)
        pictures = []
        while self._pending and (sample := self._pull(must=ended or len(self._pending) > _MOST_PENDING)):
            pictures += self._shown(sample)
        return pictures

    def close(self) -> None:
        try:
            self._reader.close()
        finally:
            self._pipeline.set_state(self._gst.State.NULL)

    def _push(self, packet: Any) -> None:
        if packet.pts is None:
            raise SetupError("a packet has no timestamp")
        self._first_pts = packet.pts if self._first_pts is None else self._first_pts
        buffer = self._gst.Buffer.new_wrapped(self._headers + bytes(packet))
        buffer.pts = time_ns = _START_NS + round((packet.pts - self._first_pts) * self._tick_s * 10**9)
        self._headers = b""
        heapq.heappush(self._pending, (time_ns, packet.pts, packet.is_discard))
        self._source.emit("push-buffer", buffer)

    def _pull(self, must: bool) -> Any:
        for _ in range(_POLLS if must else 1):
            sample = self._sink.emit("try-pull-sample", must * _PATIENCE_S * 10**9 // _POLLS)
            if message := next_error(self._pipeline):
                raise SetupError(f"the hardware decoder failed: {message.parse_error()[0].message}")
            if sample or not must:
                return sample
        raise SetupError("the hardware decoder stopped giving pictures")

    def _shown(self, sample: Any) -> list[GpuPicture]:
        time_ns = sample.get_buffer().pts
        # A video cut at an open GOP starts with pictures that no decoder can make.
        while not self._size and len(self._pending) > 1 and self._pending[0][0] < time_ns - _SAME_TIME_NS:
            heapq.heappop(self._pending)
        expected_ns, pts, hidden = heapq.heappop(self._pending)
        if abs(time_ns - expected_ns) > _SAME_TIME_NS:
            raise SetupError("the hardware decoder left out a picture")
        frame = surface_frame(self._reader, sample)
        if frame.size != (self._size or frame.size):
            raise SetupError("the video changed its size")
        self._size = frame.size
        return [] if hidden else [GpuPicture(frame, pts)]
