"""Software under the names of nvvidconv and nvv4l2h264enc, with their caps, properties, delay and faults."""

from contextlib import contextmanager
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cache

import av
import numpy as np

NVMM = "video/x-raw(memory:NVMM),format=NV12"


@dataclass
class Board:
    fault: str | None = None  # no device, garbled, stall, error or reordering
    after: int = 0  # frames in one session before a stall or an error
    most_sessions: int = 99
    least_side: int = 48
    open_sessions: int = 0
    frames: int = 0
    sessions: list = field(default_factory=list)  # each one's properties


_boards = []


@contextmanager
def jetson_encoder(gst):
    kinds = _elements(gst)
    for name, kind in kinds.items():
        gst.Element.register(None, name, 256, kind.__gtype__)
    _boards.append(Board())
    try:
        yield _boards[-1]
    finally:
        for name in kinds:
            if factory := gst.ElementFactory.find(name):
                gst.Registry.get().remove_feature(factory)


@cache
def _elements(gst):
    from gi.repository import GLib, GObject, GstVideo

    def content_of(buffer):
        return np.frombuffer(buffer.extract_dup(0, buffer.get_size()), np.uint8)

    class Filter(gst.Element):
        def __init__(self):
            super().__init__()
            self.ends = [
                gst.Pad.new_from_template(
                    gst.PadTemplate.new(name, way, gst.PadPresence.ALWAYS, gst.Caps.from_string(caps)), name
                )
                for name, way, caps in (
                    ("sink", gst.PadDirection.SINK, self.takes),
                    ("src", gst.PadDirection.SRC, self.gives),
                )
            ]
            self.ends[0].set_chain_function_full(lambda pad, _, buffer: self.chain(buffer))
            self.ends[0].set_event_function_full(lambda pad, _, event: self.event(event))
            for pad in self.ends:
                self.add_pad(pad)

        def event(self, event):
            if event.type == gst.EventType.CAPS:
                self.info = info = GstVideo.VideoInfo.new_from_caps(event.parse_caps())
                caps = f"{self.gives},width={info.width},height={info.height},framerate={info.fps_n}/1"
                event = gst.Event.new_caps(gst.Caps.from_string(caps))
            elif event.type == gst.EventType.EOS and not self.drain():
                return True
            return self.ends[1].push_event(event)

        def drain(self):
            return True

        def push(self, content, pts):
            buffer = gst.Buffer.new_wrapped(content)
            buffer.pts = pts
            return self.ends[1].push(buffer)

    class Converter(Filter):
        takes, gives = "video/x-raw,format={I420,NV12,BGRx}", NVMM

        def chain(self, buffer):
            info, content = self.info, content_of(buffer)
            assert (info.finfo.name, content.size) == ("I420", info.size)
            y, u, v = (
                np.ndarray((info.height // by, info.width // by), np.uint8, content, offset, (stride, 1))
                for by, offset, stride in zip((1, 2, 2), info.offset, info.stride, strict=False)
            )
            return self.push(y.tobytes() + np.dstack([u, v]).tobytes(), buffer.pts)

    class Encoder(Filter):
        takes, gives = NVMM, "video/x-h264,stream-format=byte-stream,alignment=au"
        bitrate = GObject.Property(type=GObject.TYPE_UINT, default=4_000_000)
        idrinterval = GObject.Property(type=GObject.TYPE_UINT, default=256)
        iframeinterval = GObject.Property(type=GObject.TYPE_UINT, default=30)
        __gsignals__ = {"force-IDR": (GObject.SignalFlags.ACTION | GObject.SignalFlags.RUN_LAST, None, ())}  # noqa: RUF012

        def __init__(self):
            super().__init__()
            self.board, self.codec, self.held, self.count, self.forced = _boards[-1], None, [], 0, False
            self.connect("force-IDR", lambda element: setattr(element, "forced", True))

        def do_change_state(self, change):
            board = self.board
            if change == gst.StateChange.NULL_TO_READY:
                if board.fault == "no device" or board.open_sessions >= board.most_sessions:
                    self.fail("Cannot identify device '/dev/v4l2-nvenc'.")
                    return gst.StateChangeReturn.FAILURE
                board.open_sessions += 1
                board.sessions.append({"bitrate": self.bitrate, "idrinterval": self.idrinterval})
            board.open_sessions -= change == gst.StateChange.READY_TO_NULL
            return gst.Element.do_change_state(self, change)

        def fail(self, text):
            error = GLib.Error.new_literal(gst.ResourceError.quark(), text, gst.ResourceError.FAILED)
            self.post_message(gst.Message.new_error(self, error, ""))
            return gst.FlowReturn.ERROR

        def faulty(self, fault):
            return self.board.fault == fault and self.count > self.board.after

        def chain(self, buffer):
            info, self.count = self.info, self.count + 1
            if self.faulty("error") or min(info.height, info.width) < self.board.least_side:
                return self.fail("Failed to process frame.")
            if self.faulty("stall"):
                return gst.FlowReturn.OK
            if not self.codec:
                self.codec = codec = av.CodecContext.create("libx264", "w")
                codec.width, codec.height, codec.pix_fmt = info.width, info.height, "nv12"
                codec.time_base, codec.gop_size = Fraction(1, gst.SECOND), self.idrinterval
                codec.framerate = Fraction(info.fps_n)
                settings = "bframes=1:b-adapt=0" if self.faulty("reordering") else "bframes=0"
                codec.options = {"preset": "ultrafast", "qp": "15", "x264-params": settings}
            pixels = content_of(buffer).reshape(-1, info.width)
            frame = av.VideoFrame.from_ndarray(pixels * (not self.faulty("garbled")), "nv12")
            frame.pts, frame.pict_type, self.forced = buffer.pts, int(self.forced), False
            self.board.frames += 1
            self.held += self.codec.encode(frame)
            return self.release(leaving=2)

        def drain(self):
            if self.faulty("stall"):
                return False
            self.held += self.codec.encode(None) if self.codec else []
            self.release(leaving=0)
            return True

        def release(self, leaving):
            while len(self.held) > leaving:
                packet = self.held.pop(0)
                self.push(bytes(packet), packet.pts)
            return gst.FlowReturn.OK

    kinds = {"nvvidconv": Converter, "nvv4l2h264enc": Encoder}
    for name, kind in kinds.items():
        kind.set_metadata(name, "Filter/Video", f"Stands in for {name}", "edge-yolo")
    return kinds
