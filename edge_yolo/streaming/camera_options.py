"""What may be chosen for each camera beyond its thresholds, and the stages that follow from it."""

import msgspec

from edge_yolo.core.spec import ModelSpec
from edge_yolo.streaming.counting import Counting
from edge_yolo.streaming.stage import Stage
from edge_yolo.streaming.tracker.tracker import TrackOptions
from edge_yolo.streaming.tracking import Tracking
from edge_yolo.streaming.zones import Anchor, Line, Zone

Track = bool | TrackOptions


class CameraOptions(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    track: Track | None = None
    anchor: Anchor = "bottom"
    zones: tuple[Zone, ...] = ()
    lines: tuple[Line, ...] = ()

    def stages(self, spec: ModelSpec) -> list[Stage]:
        """In the order in which they run."""
        counts = bool(self.zones or self.lines)
        track = self.track if isinstance(self.track, TrackOptions) else TrackOptions()
        wanted = [
            Tracking(track) if self.track or counts else None,
            Counting(self.zones, self.lines, self.anchor, spec) if counts else None,
        ]
        return [stage for stage in wanted if stage]
