"""What becomes of each packet and picture of a camera, whichever library reads it."""

import math
import time
from typing import TYPE_CHECKING, Any, NamedTuple

from edge_yolo.media.bitstream import CODECS, Bitstream
from edge_yolo.media.sampling import Sampler, Timeline

if TYPE_CHECKING:
    from edge_yolo.media.clips import PacketRing

# With no key frame for this long, the stream is taken to use intra refresh. Decoding begins, and its
# pictures are trusted after as long again.
KEY_FRAME_WAIT_S = 10.0
_LONGEST_PAUSE_S = 1.0  # between two paced pictures; a longer one is a jump in the timestamps


class Admitted(NamedTuple):
    """A picture that is to become a frame."""

    number: int
    time_s: float


class Intake:
    """A capture calls `connected`, then `packet` before it decodes and `picture` before it converts."""

    def __init__(self, sampler: Sampler) -> None:
        self.sampler, self.started_s = sampler, time.monotonic()
        self.ring: PacketRing | None = None
        self.heard_s: float | None = None  # when the camera last showed life, by a frame used or not
        self.overtaken = 0  # admitted pictures that newer ones replaced inside the capture
        self.connected()

    def clock(self) -> float:
        """That of a live frame's `time_s`."""
        return time.monotonic() - self.started_s

    def connected(self) -> None:
        self.paced = False  # for a playlist, whose frames come a segment at a time
        self._stream: Bitstream | None = None
        self._whole_from_s: float | None = None  # the decoder may still hold earlier pictures
        self._independent = self._pictured = False
        self._decoding = self._whole = True
        self._timeline, self._origin_s = Timeline(self.sampler), math.nan
        self.take_next()
        if self.ring:
            self.ring.available = False

    def encoded_as(self, codec: str, extradata: bytes | None) -> None:
        """By FFmpeg's name. A raw camera never calls this."""
        self._stream = Bitstream(codec, extradata) if codec in CODECS else None
        self._independent = codec in ("mjpeg", "rawvideo")
        self._decoding = self._whole = self._independent
        self._waiting_since_s: float | None = None
        self._pictured = False

    def take_next(self) -> None:
        """Use the next picture whatever `fps` is, so that a camera's return is seen at once."""
        self._used_s = -math.inf

    def due_in_s(self) -> float:
        fps = self.sampler.fps
        return max(self._used_s + 1 / fps - self.clock(), 0) if fps else 0

    def reads_packets(self) -> bool:
        """Whether `packet` will look at the data, for a capture that must copy it to pass it."""
        return self._stream is not None and bool(self.ring or self.sampler.fps or not self._whole)

    def packet(self, data: Any, pts_s: float | None, key: bool, recorded: bool) -> bool:
        """Whether to decode it."""
        if self.ring and self._stream and data and not recorded:
            self.ring.add(self._stream, data, pts_s, key)
        if not self._whole:
            self._join(data, pts_s, key)
            return self._decoding
        if recorded or not self._pictured or not self.sampler.fps:
            return True
        disposable = self._independent or (self._stream and data and self._stream.is_disposable(data))
        if disposable and self.due_in_s():
            self.heard_s = time.monotonic()
            return self.sampler.count(used=False)
        return True

    def picture(self, pts_s: float | None, recorded: bool) -> Admitted | None:
        """None for one that is not to be used."""
        if not self._whole or (pts_s and self._whole_from_s and pts_s < self._whole_from_s):
            return None
        self._whole_from_s = None
        if self.paced and not recorded and pts_s is not None:
            self._pace(pts_s)
        self.heard_s, self._pictured = time.monotonic(), True
        if recorded:
            if math.isnan(self._origin_s):
                self._origin_s = pts_s or 0
            time_s = (pts_s or 0) - self._origin_s
            number = self._timeline.take(time_s)
            return None if number is None else Admitted(number, time_s)
        if not self.sampler.count(used=not self.due_in_s()):
            return None
        now_s, period_s = self.clock(), 1 / (self.sampler.fps or math.inf)
        # A late frame does not delay the next, so the average holds; but a long gap is not made up for.
        self._used_s = max(self._used_s + period_s, now_s - 0.75 * period_s) if self._used_s > -1e9 else now_s
        return Admitted(self.sampler.seen - 1, now_s)

    def _pace(self, pts_s: float) -> None:
        early_s = pts_s - self._origin_s - self.clock()
        if abs(early_s) <= _LONGEST_PAUSE_S:
            time.sleep(max(early_s, 0))
        else:
            self._origin_s = pts_s - self.clock()

    def _join(self, data: Any, pts_s: float | None, key: bool) -> None:
        """A decoder that joins a stream midway makes up grey pictures until all of it has been refreshed."""
        now_s = time.monotonic()
        self._waiting_since_s = self._waiting_since_s or now_s
        refresh = self._stream is not None and data and self._stream.starts_refresh(data)
        if key or refresh or now_s - self._waiting_since_s > KEY_FRAME_WAIT_S:
            self._whole_from_s = pts_s if self._decoding else None
            self._whole = self._decoding or (key and not refresh)
            self._decoding, self._waiting_since_s = True, now_s
