"""Choosing N frames a second of a source, early enough that the rest cost as little as possible."""

import math
from collections import deque
from collections.abc import Iterable, Iterator

from edge_yolo.core.errors import InputError
from edge_yolo.core.frame import Frame

_ROUNDING_S = 0.001  # many containers keep times in milliseconds
_REORDERED = 32  # more packets than a decoder may hold back


def checked_fps(fps: float | None) -> float | None:
    if fps is not None and (isinstance(fps, bool) or not 0 < fps < math.inf):
        raise InputError(f"fps is {fps!r}; it must be a number above 0, such as 3 or 0.5.")
    return fps


class Sampler:
    """What is wanted of a source, which any thread may change, and the frames seen and skipped."""

    on_gpu = False  # whether frames are better left on the GPU; heeded from the next file or connection

    def __init__(self, fps: float | None = None) -> None:
        self.fps = fps
        self.seen = self.skipped = 0

    @property
    def fps(self) -> float | None:
        """None takes every frame."""
        return self._fps

    @fps.setter
    def fps(self, fps: float | None) -> None:
        self._fps = checked_fps(fps)

    def count(self, used: bool) -> bool:
        self.seen += 1
        self.skipped += not used
        return used

    def thin(self, frames: Iterable[Frame]) -> Iterator[Frame]:
        """For a recording whose frames are already made."""
        timeline = Timeline(self)
        return (frame for frame in frames if timeline.take(frame.time_s) is not None)


class Timeline:
    """One recording's frames. The first in each 1/fps of its own time is used, however it was encoded."""

    def __init__(self, sampler: Sampler) -> None:
        self.count = 0  # frames so far, decoded or not
        self.time_s = -math.inf  # of the last of them
        self._sampler = sampler
        self._used_s: float | None = None
        self._decoded_s: deque[float] = deque(maxlen=_REORDERED)
        self._undecoded_s: list[float] = []

    def needs(self, time_s: float, disposable: bool) -> bool:
        """Asked of each packet in decoding order. If not, its frame is counted without being decoded."""
        if disposable and time_s > self.time_s:
            earlier_s = max((at_s for at_s in self._decoded_s if at_s < time_s), default=None)
            if self._share_a_period(earlier_s, time_s):
                self._undecoded_s.append(time_s)
                return False
        self._decoded_s.append(time_s)
        return True

    def take(self, time_s: float) -> int | None:
        """Asked of each picture in display order. Gives its number in the source, if it is to be used."""
        self.pass_undecoded(time_s)
        self.count, self.time_s = self.count + 1, time_s
        if not self._sampler.count(not self._share_a_period(self._used_s, time_s)):
            return None
        self._used_s = time_s
        return self.count - 1

    def pass_undecoded(self, before_s: float = math.inf) -> None:
        for time_s in sorted(at_s for at_s in self._undecoded_s if at_s < before_s):
            self._undecoded_s.remove(time_s)
            self.count, self.time_s = self.count + 1, time_s
            self._sampler.count(used=False)

    def _share_a_period(self, earlier_s: float | None, time_s: float) -> bool:
        fps = self._sampler.fps
        if not fps or earlier_s is None:
            return False
        return math.floor((earlier_s + _ROUNDING_S) * fps) == math.floor((time_s + _ROUNDING_S) * fps)
