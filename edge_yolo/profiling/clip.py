"""The start of a clip, in the form in which a network camera would send it."""

import itertools
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import av

from edge_yolo.core.spec import Size
from edge_yolo.media.bitstream import CODECS, Bitstream
from edge_yolo.media.decoded import is_plain, open_input
from edge_yolo.media.encoding.codec import TICKS_PER_SECOND, Packet, add_track, mux
from edge_yolo.media.encoding.encoder import Encoder
from edge_yolo.media.sources import Source, frames

MOST_FRAMES = 400


class Picture(NamedTuple):
    content: bytes  # in Annex B
    delay: int  # how many frames later it is shown than decoded
    key: bool


class Clip(NamedTuple):
    codec: str
    size: Size
    pictures: list[Picture]  # in decoding order, from a key frame
    own_fps: float
    recoded: bool

    @classmethod
    def read(cls, source: Source) -> "Clip":
        """H.264 and H.265 stay as they are, since their cost to decode depends on how they were encoded."""
        with closing(frames([source])) as read:
            start = list(itertools.islice(read, 10))
            own_fps = (len(start) - 1) / start[-1].time_s if start[-1].time_s else 30
            if source.kind == "video" and (found := _as_stored(source)):
                return cls(found[0], start[0].size, found[1], own_fps, recoded=False)
            with closing(Encoder(hardware=False, fps=own_fps)) as encoder:
                every = enumerate(itertools.islice(itertools.chain(start, read), MOST_FRAMES))
                packets = [
                    at for number, frame in every for at in encoder.encode(frame.bgr(), number / own_fps)
                ]
                pictures = [Picture(at.content, 0, at.key) for at in packets + encoder.finish()]
            return cls("h264", encoder.size, pictures, own_fps, recoded=True)

    def save(self, path: Path, fps: float) -> Path:
        """As a file whose own rate is `fps`."""
        with av.open(f"file:{path}", "w", "mpegts") as file:
            stream, ticks = add_track(file, self.size, self.codec), TICKS_PER_SECOND / fps
            for number, picture in enumerate(self.pictures):
                packet = Packet(picture.content, round((number + picture.delay) * ticks), picture.key)
                mux(stream, packet, dts=round(number * ticks))
        return path


def _as_stored(source: Source) -> tuple[str, list[Picture]] | None:
    """None for a video that no camera would send, or that does not say in which order it is shown."""
    with open_input(Path(source.name)) as file:
        stream = file.streams.best("video")
        assert isinstance(stream, av.VideoStream)
        codec, extradata = stream.codec_context.name, stream.codec_context.extradata
        if codec not in CODECS or file.format.name == "avi":
            return None
        whole = (packet for packet in file.demux(stream) if packet.size and not packet.is_corrupt)
        packets = list(
            itertools.islice(itertools.dropwhile(lambda at: not at.is_keyframe, whole), MOST_FRAMES)
        )
        first = next((picture for packet in [*packets, None] for picture in stream.decode(packet)), None)
        if not first or not is_plain(first, stream) or any(packet.pts is None for packet in packets):
            return None
        shown = {pts: place for place, pts in enumerate(sorted(packet.pts or 0 for packet in packets))}
        delays = [shown[packet.pts or 0] - place for place, packet in enumerate(packets)]
        bitstream, least = Bitstream(codec, extradata), min(delays)
        return codec, [
            Picture(bitstream.annex_b(packet, packet.is_keyframe), delay - least, packet.is_keyframe)
            for packet, delay in zip(packets, delays, strict=True)
        ]
