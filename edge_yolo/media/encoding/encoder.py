"""H.264 from the machine's hardware encoder if a trial shows that it works, and otherwise from libx264."""

import threading
from collections import deque
from collections.abc import Callable
from contextlib import closing
from fractions import Fraction
from functools import cache, partial

import av
import cv2
import numpy as np
from numpy.typing import NDArray

from edge_yolo.core.errors import InputError
from edge_yolo.core.log import log
from edge_yolo.media.encoding.codec import (
    TICKS_PER_SECOND,
    AvCodec,
    Codec,
    EncoderFault,
    Format,
    Packet,
    Picture,
)
from edge_yolo.system import machine

SOFTWARE = "libx264"

_LIVE_KEY_TICKS = TICKS_PER_SECOND  # a viewer who joins waits for the next key frame
_TRIAL_FRAMES, _TRIAL_LEVELS = 3, 8  # and how far off they may be, on average
_trying = threading.Lock()


class Encoder:
    """The first picture sets the size. An odd side gains one pixel, as 4:2:0 needs.

    If the hardware fails midway, libx264 takes over from the first picture that it did not give back.
    """

    def __init__(self, hardware: bool = True, live: bool = False, fps: float | None = None) -> None:
        self.name, self.size = SOFTWARE, (0, 0)
        self.interval = round(TICKS_PER_SECOND / (fps or 30))  # between the last two pictures
        self._hardware, self._live = hardware, live
        self._codec: Codec | None = None
        self._held: deque[Picture] = deque()  # until their packets come
        self._tick, self._key_tick = -1, 0

    def encode(self, bgr: NDArray[np.uint8], time_s: float) -> list[Packet]:
        tick = max(round(time_s * TICKS_PER_SECOND), self._tick + 1)
        first = self._tick < 0
        if first:
            self.size = bgr.shape[0] + bgr.shape[0] % 2, bgr.shape[1] + bgr.shape[1] % 2
        else:
            self.interval = tick - self._tick
        key = self._live and tick - self._key_tick >= _LIVE_KEY_TICKS
        self._tick, self._key_tick = tick, tick if key or first else self._key_tick
        self._held.append(Picture(_as_i420(bgr, self.size), tick, key))
        return [] if first and not self._live else self._run([self._held[-1]])  # the second tells the rate

    def finish(self) -> list[Packet]:
        try:
            return self._run([None]) if self._held else []
        finally:
            self.close()

    def close(self) -> None:
        self._held.clear()
        self._drop_codec()

    def _run(self, pictures: list[Picture | None]) -> list[Packet]:
        packets: list[Packet] = []
        while True:
            try:
                if not self._codec:
                    pictures = [*self._held, *([] if pictures[-1] else [None])]
                    self._codec = self._open()
                for picture in pictures:
                    for packet in self._codec.encode(picture):
                        packets.append(packet)
                        self._held.popleft()
                return packets
            except EncoderFault as fault:
                if self.name == SOFTWARE:
                    self.close()
                    raise InputError(f"{SOFTWARE} cannot encode this video: {fault}.") from None
                _fall_back(self.name, str(fault))
                self._hardware = False
                self._drop_codec()

    def _open(self) -> Codec:
        found = _hardware() if self._hardware else None
        with _trying:
            self.name = found if found and _passes_trial(found, self.size) else SOFTWARE
        rate = Fraction(TICKS_PER_SECOND, min(max(self.interval, TICKS_PER_SECOND // 240), 2**30))
        return _maker(self.name)(Format(self.size, rate, self._live))

    def _drop_codec(self) -> None:
        codec, self._codec = self._codec, None
        if codec:
            codec.close()


def _hardware() -> str | None:
    """Only files are looked at, so a machine with no GPU loads and tries nothing."""
    if machine.is_jetson():
        return "nvv4l2h264enc"
    drivers = "dev/nvidiactl", "usr/lib/wsl/lib/libnvidia-encode.so.1"
    return "h264_nvenc" if any((machine.ROOT / path).exists() for path in drivers) else None


def _maker(name: str) -> Callable[[Format], Codec]:
    if name == "nvv4l2h264enc":
        from edge_yolo.media.encoding.jetson import JetsonCodec

        return JetsonCodec
    return partial(AvCodec, name)


@cache
def _passes_trial(name: str, size: tuple[int, int]) -> bool:
    """At the size that is wanted, as hardware has limits. The frames must decode to themselves."""
    corners = np.array([[[0, 0, 255], [0, 255, 0]], [[255, 0, 0], [255, 255, 255]]], np.uint8)
    turned = (cv2.resize(np.rot90(corners, n).copy(), size[::-1]) for n in range(_TRIAL_FRAMES))
    pictures = [Picture(_as_i420(np.asarray(bgr, np.uint8), size), n * 3000) for n, bgr in enumerate(turned)]
    try:
        with closing(_maker(name)(Format(size))) as codec:
            packets = [packet for picture in (*pictures, None) for packet in codec.encode(picture)]
        if not _decode_to(packets, pictures):
            raise EncoderFault("trial frames came out wrong")
    except EncoderFault as fault:
        _fall_back(name, str(fault))
        return False
    log.info("video of %dx%d is encoded by %s.", size[1], size[0], name)
    return True


def _decode_to(packets: list[Packet], pictures: list[Picture]) -> bool:
    decoder, shown = av.CodecContext.create("h264", "r"), []
    try:
        for number, packet in enumerate(packets):
            given = av.Packet(packet.content)
            given.pts = number
            shown += decoder.decode(given)
        shown += decoder.decode(None)
    except av.FFmpegError:
        return False
    if [frame.pts for frame in shown] != list(range(len(pictures))) or not packets[0].key:
        return False
    pairs = [(frame.to_ndarray(format="yuv420p"), at.i420) for frame, at in zip(shown, pictures, strict=True)]
    return all(
        got.shape == sent.shape and cv2.absdiff(got, sent).mean() < _TRIAL_LEVELS for got, sent in pairs
    )


@cache
def _fall_back(name: str, cause: str) -> None:
    """Said once for each cause."""
    log.warning("%s does not work (%s), so video is encoded on the CPU.", name, cause.rstrip("."))


def _as_i420(bgr: NDArray[np.uint8], size: tuple[int, int]) -> NDArray[np.uint8]:
    height, width = bgr.shape[:2]
    odd = (height | width) & 1
    even = cv2.copyMakeBorder(bgr, 0, height % 2, 0, width % 2, cv2.BORDER_REPLICATE) if odd else bgr
    if even.shape[:2] != size:
        even = cv2.resize(even, size[::-1], interpolation=cv2.INTER_AREA)
    return np.asarray(cv2.cvtColor(even, cv2.COLOR_BGR2YUV_I420), np.uint8)
