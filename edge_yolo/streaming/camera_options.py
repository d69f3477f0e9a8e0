"""What may be chosen for each camera beyond its thresholds, and the stages that follow from it."""

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

from edge_yolo.core.errors import InputError
from edge_yolo.core.spec import ModelSpec
from edge_yolo.streaming.counting import Counting
from edge_yolo.streaming.motion import Motion
from edge_yolo.streaming.region import WHOLE, Polygon, Region, Roi
from edge_yolo.streaming.stage import Stage
from edge_yolo.streaming.tracker.tracker import TrackOptions
from edge_yolo.streaming.tracking import Tracking
from edge_yolo.streaming.zones import Anchor, Line, Zone

Track = bool | TrackOptions


class CameraOptions(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    fps: Annotated[float, msgspec.Meta(gt=0, le=1000)] | None = None
    motion: bool = False
    roi: Roi = WHOLE
    ignore: tuple[Polygon, ...] = ()
    track: Track | None = None
    anchor: Anchor = "bottom"
    zones: tuple[Zone, ...] = ()
    lines: tuple[Line, ...] = ()

    def __post_init__(self) -> None:
        left, top, right, bottom = self.roi
        if left >= right or top >= bottom:
            raise ValueError("roi is left, top, right and bottom, and this one holds no part of the picture")

    @staticmethod
    def parse(keywords: Mapping[str, Any]) -> "CameraOptions":
        """From Python's keywords, or from flags."""
        given = {key: value for key, value in keywords.items() if value is not None}
        try:
            plain = msgspec.to_builtins(given, enc_hook=lambda array: array.tolist())
            return msgspec.convert(plain, CameraOptions, strict=False)
        except (msgspec.ValidationError, AttributeError) as error:
            raise InputError(f"{str(error).replace('$.', '')}.") from None

    @property
    def region(self) -> Region:
        return Region(self.roi, self.ignore, self.anchor)

    def stages(self, spec: ModelSpec) -> list[Stage]:
        """In the order in which they run."""
        counts = bool(self.zones or self.lines)
        track = self.track if isinstance(self.track, TrackOptions) else TrackOptions()
        wanted = [
            self.region if self.roi != WHOLE or self.ignore else None,
            Motion(self.region) if self.motion else None,
            Tracking(track) if self.track or counts else None,
            Counting(self.zones, self.lines, self.anchor, spec) if counts else None,
        ]
        return [stage for stage in wanted if stage]
