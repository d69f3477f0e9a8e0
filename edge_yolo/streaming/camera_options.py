"""What may be chosen for each camera beyond its thresholds, and the stages that follow from it."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any

import msgspec

from edge_yolo.backends.protocol import Backend
from edge_yolo.core.errors import InputError
from edge_yolo.core.spec import ModelSpec
from edge_yolo.streaming.feeds import Feed
from edge_yolo.streaming.region import WHOLE, Polygon, Region, Roi
from edge_yolo.streaming.second_options import SecondOptions
from edge_yolo.streaming.stage import Stage
from edge_yolo.streaming.tracker.tracker import TrackOptions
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
    then: tuple[SecondOptions, ...] = ()

    def __post_init__(self) -> None:
        left, top, right, bottom = self.roi
        if left >= right or top >= bottom:
            raise ValueError("roi is left, top, right and bottom, and this one holds no part of the picture")

    @staticmethod
    def parse(keywords: Mapping[str, Any]) -> "CameraOptions":
        """From Python's keywords, or from flags."""
        given = {key: value for key, value in keywords.items() if value is not None}
        then = given.get("then", ())
        given["then"] = [
            SecondOptions.keys_of(os.fspath(entry)) if isinstance(entry, str | os.PathLike) else entry
            for entry in (then if isinstance(then, list | tuple) else [then])
        ]
        try:
            plain = msgspec.to_builtins(given, enc_hook=_plain)
            return msgspec.convert(plain, CameraOptions, strict=False)
        except (msgspec.ValidationError, AttributeError) as error:
            raise InputError(f"{str(error).replace('$.', '')}.") from None

    @property
    def region(self) -> Region:
        return Region(self.roi, self.ignore, self.anchor)

    def stages(
        self,
        spec: ModelSpec,
        feed: Feed | None = None,
        feeds: Sequence[Feed] = (),
        load: Callable[[SecondOptions], Backend] | None = None,
    ) -> list[Stage]:
        """In the order in which they run. Second models need the camera's feed, every feed, and a loader."""
        of_objects = [key for key in ("zones", "lines", "track", "ignore", "then") if getattr(self, key)]
        if spec.head.classifier and of_objects:
            raise InputError(
                f"The model is a classifier, so it finds no objects, and {of_objects[0]} needs them. Leave "
                f"{of_objects[0]} out, or run a detector first and give the classifier to then."
            )
        counts = bool(self.zones or self.lines)
        stages: list[Stage] = [self.region] if self.roi != WHOLE or self.ignore else []
        # Each is imported only if it is wanted, for a quick start.
        if self.motion:
            from edge_yolo.streaming.motion import Motion

            stages.append(Motion(self.region))
        if self.track or counts:
            from edge_yolo.streaming.tracking import Tracking

            track = self.track if isinstance(self.track, TrackOptions) else TrackOptions()
            stages.append(Tracking(track, self.roi))
        if self.then:
            from edge_yolo.streaming.second_models import SecondModel, SecondModels

            assert feed and load
            stages.append(SecondModels([SecondModel.of(each, spec, load) for each in self.then], feed, feeds))
        if counts:
            from edge_yolo.streaming.counting import Counting

            stages.append(Counting(self.zones, self.lines, self.anchor, spec))
        return stages


def _plain(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value.tolist()
