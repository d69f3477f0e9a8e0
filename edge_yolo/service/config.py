"""A pipeline's keys: a model, its cameras and their sinks."""

from datetime import datetime, time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from edge_yolo.core.addresses import SCHEME
from edge_yolo.core.errors import InputError
from edge_yolo.core.names import BUILT_IN_NAMES
from edge_yolo.core.options import OPTIONS, THRESHOLDS
from edge_yolo.core.outputs import STDOUT
from edge_yolo.media.cameras.camera import TIMEOUT_S, is_live
from edge_yolo.service.document import Document
from edge_yolo.streaming.camera_options import CameraOptions, Track

VERSION = 1
SEGMENT_S = 600.0
TLS_FILES = ("ca", "cert", "key")  # the keys of sinks.mqtt that name files

# Python calls these spaces and joiners unprintable, but names in Japanese or Persian hold them.
_WITHOUT_JOINERS = dict.fromkeys(map(ord, "\xa0\u3000\u200c\u200d"))

Text = Annotated[str, Meta(min_length=1)]
Count = Annotated[int, Meta(ge=1)]


class _Section(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    pass


def given(section: msgspec.Struct, among: Any = None) -> dict[str, Any]:
    """The keys that have a value."""
    values = {key: getattr(section, key) for key in among or section.__struct_fields__}
    return {key: value for key, value in values.items() if value is not None}


def _with_keys(base: type, options: dict[str, Any]) -> type:
    """Any value passes here, since each option has a parser of its own."""
    fields = [(name, Any, None) for name in options]
    return msgspec.defstruct("Options", fields, bases=(base,), frozen=True, kw_only=True)


if TYPE_CHECKING:
    DetectorConfig = _Section
    _CameraKeys = CameraOptions
else:
    DetectorConfig, _CameraKeys = _with_keys(_Section, OPTIONS), _with_keys(CameraOptions, THRESHOLDS)


class CameraConfig(_CameraKeys, frozen=True, kw_only=True):
    name: Text
    source: Text | int
    username: str | None = None
    password: str | None = None
    timeout_s: Annotated[float, Meta(ge=0.5, le=3600)] = TIMEOUT_S
    transport: Literal["tcp", "udp"] | None = None
    model: Text | None = None


class Encoding(_Section, frozen=True, kw_only=True):
    height: Annotated[int, Meta(ge=16, le=8640)] | None = None
    fps: Annotated[float, Meta(gt=0, le=1000)] | None = None
    encoder: Literal["auto", "software"] = "auto"


class StreamConfig(Encoding, frozen=True, kw_only=True):
    url: Text
    username: str | None = None
    password: str | None = None


class VideoConfig(Encoding, frozen=True, kw_only=True):
    folder: Text
    segment_s: Annotated[float, Meta(ge=1, le=86400)] = SEGMENT_S
    keep: Count | None = None


class MqttConfig(_Section, frozen=True, kw_only=True):
    url: Text
    username: str | None = None
    password: str | None = None
    device: Text | None = None
    ca: Text | None = None
    cert: Text | None = None
    key: Text | None = None
    detections: bool = True
    homeassistant: bool = False


class ClipConfig(_Section, frozen=True, kw_only=True):
    before_s: Annotated[float, Meta(ge=0, le=60)] = 5.0
    after_s: Annotated[float, Meta(ge=0, le=60)] = 5.0


class EventsConfig(_Section, frozen=True, kw_only=True):
    folder: Text
    snapshot: bool = True
    clip: ClipConfig | bool = True
    keep_days: Annotated[float, Meta(gt=0, le=1e5)] | None = None
    max_gb: Annotated[float, Meta(gt=0, le=1e9)] | None = None
    reset: str | None = None

    @property
    def reset_time(self) -> time | None:
        try:
            return None if self.reset is None else datetime.strptime(self.reset, "%H:%M").time()
        except ValueError:
            raise InputError("write a time of day from 00:00 to 23:59, such as '04:30'.") from None


class ServeConfig(_Section, frozen=True, kw_only=True):
    address: Text | int
    token: Text | None = None
    hosts: tuple[str, ...] = ()


class SinksConfig(_Section, frozen=True, kw_only=True):
    json: Text | None = None
    video: VideoConfig | None = None
    stream: StreamConfig | None = None
    events: EventsConfig | None = None
    mqtt: MqttConfig | None = None
    serve: ServeConfig | None = None


class Config(_Section, frozen=True, kw_only=True):
    version: int = VERSION
    model: Text
    cameras: tuple[CameraConfig, ...] = ()
    detector: DetectorConfig = msgspec.field(default_factory=DetectorConfig)
    track: Track = False
    sinks: SinksConfig = SinksConfig()


def read_config(document: Document) -> Config:
    """Checked as far as it can be without opening anything, and with its paths resolved."""
    version = document.keys.get("version", None if document.path else VERSION)
    if str(version) != str(VERSION):
        found = "it is missing" if version is None else "this edge-yolo cannot read that version"
        raise document.error("version", f"{found}. Write 'version: {VERSION}', or upgrade edge-yolo.")
    config = document.convert(Config)
    if document.path and not config.cameras:
        raise document.error("cameras", "list at least one camera.")
    _require_options(document, "detector", given(config.detector))
    _require_distinct(document, "cameras", [camera.name for camera in config.cameras])
    for number, camera in enumerate(config.cameras):
        key = f"cameras[{number}]"
        _require_options(document, key, given(camera, THRESHOLDS))
        _require_distinct(document, f"{key}.zones", [zone.name for zone in camera.zones])
        _require_distinct(document, f"{key}.lines", [line.name for line in camera.lines])
        if camera.track is False and (camera.zones or camera.lines):
            raise document.error(f"{key}.track", "zones and lines need tracking. Leave this key out.")
    with document.at("sinks.events.reset"):
        _ = config.sinks.events and config.sinks.events.reset_time
    resolved: Config = _resolved(config, document.path.parent if document.path else Path())
    return resolved


def _require_options(document: Document, section: str, values: dict[str, Any]) -> None:
    for name, value in values.items():
        with document.at(f"{section}.{name}"):
            OPTIONS[name].parse(name, value, shown=False)


def _require_distinct(document: Document, key: str, names: list[str]) -> None:
    for number, name in enumerate(names):
        if name in names[:number]:
            raise document.error(f"{key}[{number}].name", f"{name!r} is used twice. Give each its own name.")
        if not name.translate(_WITHOUT_JOINERS).isprintable():
            raise document.error(f"{key}[{number}].name", "a name must be one line of printable text.")


_PATH_KEYS = {  # with the words that each may hold in place of a path
    "model": ("demo",),
    "names": tuple(BUILT_IN_NAMES),
    "json": (STDOUT,),
    **dict.fromkeys(("source", "spec", "folder", *TLS_FILES), ()),
}


def _resolved(value: Any, folder: Path, key: str = "") -> Any:
    """A service has no working folder to speak of, so paths start from the file's own."""
    if isinstance(value, msgspec.Struct):
        return replace(value, **{key: _resolved(inner, folder, key) for key, inner in given(value).items()})
    if isinstance(value, tuple):
        return tuple(_resolved(item, folder) for item in value)
    if not isinstance(value, str) or key not in _PATH_KEYS or value in _PATH_KEYS[key]:
        return value
    if SCHEME.match(value) or (key == "source" and is_live(value)):
        return value
    return str(folder / Path(value).expanduser())
