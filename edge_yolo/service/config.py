"""The pipeline file: a model, its cameras and their sinks."""

from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from edge_yolo.core.settings import MAX_CANDIDATES
from edge_yolo.media.cameras.camera import TIMEOUT_S
from edge_yolo.service.located_yaml import LocatedYaml
from edge_yolo.service.sinks.video import SEGMENT_S
from edge_yolo.streaming.zones import Anchor, Fraction, Line, Zone

VERSION = 1

# Python calls these spaces and joiners unprintable, but names in Japanese or Persian hold them.
_WITHOUT_JOINERS = dict.fromkeys(map(ord, "\xa0\u3000\u200c\u200d"))

Text = Annotated[str, Meta(min_length=1)]
Count = Annotated[int, Meta(ge=1)]


class _Section(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    def given(self, kind: type[msgspec.Struct] | None = None) -> dict[str, Any]:
        """The keys that have a value, among those of `kind` or among all."""
        values = {name: getattr(self, name) for name in (kind or self).__struct_fields__}
        return {name: value for name, value in values.items() if value is not None}


class Thresholds(_Section, frozen=True, kw_only=True):
    conf: Fraction | None = None
    iou: Fraction | None = None
    max_det: Annotated[int, Meta(ge=1, le=MAX_CANDIDATES)] | None = None
    classes: Text | Annotated[tuple[str, ...], Meta(min_length=1)] | None = None
    multi_label: bool | None = None
    agnostic: bool | None = None
    hier: Fraction | None = None


class DetectorSection(Thresholds, frozen=True, kw_only=True):
    """The Detector's keywords."""

    backend: Literal["auto", "tensorrt", "cpu"] | None = None
    precision: Literal["fp16", "fp32", "int8"] | None = None
    post: Literal["kernel", "plugin"] | None = None
    batch: Count | None = None
    tile: Count | None = None
    fit: Annotated[str, Meta(pattern=r"^(\d+x\d+|true|false)$")] | None = None
    imgsz: Annotated[str, Meta(pattern=r"^\d+(x\d+)?$")] | None = None
    resize: Literal["letterbox", "stretch"] | None = None
    names: Text | tuple[str, ...] | None = None
    spec: Text | None = None


class CameraSection(Thresholds, frozen=True, kw_only=True):
    name: Text
    source: Text
    username: str | None = None
    password: str | None = None
    timeout_s: Annotated[float, Meta(ge=0.5, le=3600)] = TIMEOUT_S
    track: bool | None = None
    anchor: Anchor = "bottom"
    zones: tuple[Zone, ...] = ()
    lines: tuple[Line, ...] = ()


class VideoSection(_Section, frozen=True, kw_only=True):
    folder: Text
    segment_s: Annotated[float, Meta(ge=1, le=86400)] = SEGMENT_S
    keep: Count | None = None


class MqttSection(_Section, frozen=True, kw_only=True):
    url: Text
    username: str | None = None
    password: str | None = None
    device: Text | None = None
    ca: Text | None = None
    cert: Text | None = None
    key: Text | None = None


class ServeSection(_Section, frozen=True, kw_only=True):
    address: Text
    token: Text | None = None
    hosts: tuple[str, ...] = ()


class SinksSection(_Section, frozen=True, kw_only=True):
    json: Text | None = None
    video: VideoSection | None = None
    mqtt: MqttSection | None = None
    serve: ServeSection | None = None


class Pipeline(_Section, frozen=True, kw_only=True):
    version: int
    model: Text
    cameras: Annotated[tuple[CameraSection, ...], Meta(min_length=1)]
    detector: DetectorSection = DetectorSection()
    track: bool = False
    sinks: SinksSection = SinksSection()


def read_pipeline(path: Path) -> tuple[Pipeline, LocatedYaml]:
    """The second result names the line of any key, for faults that show only when the key is used."""
    file = LocatedYaml(path, flags=("track", "multi_label", "agnostic", "fit"))
    version = file.document.get("version")
    if version != str(VERSION):
        found = "it is missing" if version is None else "this edge-yolo cannot read that version"
        raise file.error("version", f"{found}. Write 'version: {VERSION}', or upgrade edge-yolo.")
    pipeline = file.convert(Pipeline)
    _require_distinct(file, "cameras", [camera.name for camera in pipeline.cameras])
    for number, camera in enumerate(pipeline.cameras):
        _require_distinct(file, f"cameras[{number}].zones", [zone.name for zone in camera.zones])
        _require_distinct(file, f"cameras[{number}].lines", [line.name for line in camera.lines])
        if camera.track is False and (camera.zones or camera.lines):
            raise file.error(f"cameras[{number}].track", "zones and lines need tracking. Leave this key out.")
    return pipeline, file


def _require_distinct(file: LocatedYaml, key: str, names: list[str]) -> None:
    for number, name in enumerate(names):
        if name in names[:number]:
            raise file.error(f"{key}[{number}].name", f"{name!r} is used twice. Give each its own name.")
        if not name.translate(_WITHOUT_JOINERS).isprintable():
            raise file.error(f"{key}[{number}].name", "a name must be one line of printable text.")
