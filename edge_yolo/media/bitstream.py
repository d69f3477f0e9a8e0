"""What the headers of H.264 and H.265 packets tell, with no decoding."""

from collections.abc import Iterator
from typing import Any

CODECS = ("h264", "hevc")
START_CODE = b"\0\0\0\1"

_SLICES = {"h264": range(1, 6), "hevc": range(32)}
_PARAMETER_SETS = {"h264": (7, 8), "hevc": (32, 33, 34)}
_SEQUENCE_SET = {"h264": 7, "hevc": 33}
_SEI = {"h264": 6, "hevc": 39}
_RECOVERY_POINT = 6


class Bitstream:
    """One stream, in Annex B form or with lengths before its NAL units, as `extradata` says."""

    def __init__(self, codec: str, extradata: bytes | None) -> None:
        self.codec, self._length_bytes, self._top_layer = codec, 0, 0
        if extradata and extradata[0] == 1:
            self._length_bytes, units = _read_configuration(codec, extradata)
        else:
            units = list(self._units(extradata or b""))
        self._sets: dict[int, list[bytes]] = {}
        self._note_sets(units)

    @property
    def sequence_sets(self) -> list[bytes]:
        """As of the last `annex_b` of a key frame. They change when the picture's size does."""
        return self._sets.get(_SEQUENCE_SET[self.codec], [])

    def is_disposable(self, packet: Any) -> bool:
        """Whether no other picture needs this packet."""
        for unit in self._units(bytes(packet)):
            kind = self._kind(unit)
            if kind in _PARAMETER_SETS[self.codec]:
                return False
            if kind not in _SLICES[self.codec]:
                continue
            if self.codec == "h264":
                return not unit[0] & 0x60
            # H.265 promises only that no picture of the same temporal layer refers to it.
            self._top_layer = max(self._top_layer, layer := unit[1] & 7)
            return kind < 16 and kind % 2 == 0 and layer == self._top_layer
        return False

    def starts_refresh(self, packet: Any) -> bool:
        """Whether it begins a gradual refresh of the picture, which some streams have for key frames."""
        header = 1 if self.codec == "h264" else 2
        messages = (
            unit[header:] for unit in self._units(bytes(packet)) if self._kind(unit) == _SEI[self.codec]
        )
        # After its type and size comes the count of frames until recovery, whose first bit is set for 0.
        return any(
            len(message) > 2 and message[0] == _RECOVERY_POINT and message[2] < 0x80 for message in messages
        )

    def annex_b(self, packet: Any, key: bool) -> bytes:
        """A key frame gains the parameter sets, which many cameras send only once."""
        if not key and not self._length_bytes:
            return bytes(packet)
        units = list(self._units(bytes(packet)))
        if key:
            self._note_sets(units)
            rest = [unit for unit in units if self._kind(unit) not in self._sets]
            units = [unit for kind in sorted(self._sets) for unit in self._sets[kind]] + rest
        return b"".join(START_CODE + unit for unit in units)

    def _note_sets(self, units: list[bytes]) -> None:
        for kind in _PARAMETER_SETS[self.codec]:
            if found := list(dict.fromkeys(unit for unit in units if self._kind(unit) == kind)):
                self._sets[kind] = found

    def _kind(self, unit: bytes) -> int:
        return unit[0] & 0x1F if self.codec == "h264" else unit[0] >> 1 & 0x3F

    def _units(self, data: bytes) -> Iterator[bytes]:
        at = 0 if self._length_bytes else data.find(START_CODE[1:])
        while 0 <= at < len(data):
            if self._length_bytes:
                start = at + self._length_bytes
                at = start + int.from_bytes(data[at:start], "big")
                unit = data[start:at]
            else:
                start, at = at + 3, data.find(START_CODE[1:], at + 3)
                unit = data[start : at if at > 0 else None].rstrip(b"\0")
            if len(unit) > 1:
                yield unit


def _read_configuration(codec: str, record: bytes) -> tuple[int, list[bytes]]:
    """The size of a length, and the parameter sets, of an avcC or hvcC record (ISO 14496-15)."""
    units, at = [], 4 if codec == "h264" else 21

    def number(size: int) -> int:
        nonlocal at
        at += size
        return int.from_bytes(record[at - size : at], "big")

    length_bytes = (number(1) & 3) + 1
    for array in range(2 if codec == "h264" else number(1)):
        count = number(1) & (0xFF if array else 0x1F) if codec == "h264" else number(3) & 0xFFFF
        for _ in range(count):
            size = number(2)
            units.append(record[at : at + size])
            at += size
    return length_bytes, [unit for unit in units if len(unit) > 1]
