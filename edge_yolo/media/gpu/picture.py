"""What a hardware decoder gives in place of PyAV's VideoFrame."""

from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Protocol

from edge_yolo.core.frame import Frame


@dataclass
class GpuPicture:
    """With the fields that the readers use, under PyAV's names."""

    frame: Frame
    pts: int | None
    is_corrupt: bool = False
    time_base: Fraction | None = None
    interlaced_frame = False

    @property
    def time(self) -> float | None:
        return None if self.pts is None or not self.time_base else float(self.pts * self.time_base)


class HardwareDecoder(Protocol):
    name: str

    def decode(self, packet: Any) -> list[GpuPicture]:
        """The pictures that are ready, in display order. An empty packet, or None, ends the stream."""

    def close(self) -> None: ...
