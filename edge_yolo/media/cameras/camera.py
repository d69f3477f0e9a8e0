"""What a live SOURCE means, and what every way of capturing one has in common."""

import os
import re
import threading
from collections.abc import Generator
from dataclasses import dataclass, field
from typing import Literal, Protocol

from edge_yolo.core.addresses import MASK, SCHEME, Address, masked, masked_path, pipeline_name
from edge_yolo.core.errors import InputError
from edge_yolo.core.frame import Frame
from edge_yolo.core.spec import Size, parse_size
from edge_yolo.media.sampling import checked_fps

TIMEOUT_S = 3.0
# A stream joined between key frames shows nothing until the next, which some cameras send rarely.
FIRST_PICTURE_S = 20.0
RTSP_REQUESTS = 4  # to open a stream, each of which may be answered slowly
TLS_ADVICE = (
    "its certificate must name this host and, if self-signed, be in the file that SSL_CERT_FILE names"
)

_NETWORK_SCHEMES = ("rtsp", "rtsps", "http", "https")
_LAST_SENSOR = 255  # given a higher sensor-id, nvarguscamerasrc opens sensor 0
_LOCAL = re.compile(
    r"(?:csi://(?P<csi>\d+)|(?P<v4l2>\d+|/dev/video\d+|/dev/v4l/[^?]+)|(?P<demo>demo://live))(?:\?(?P<query>.*))?"
)
_OPTIONS = {
    "csi": ("size", "fps", "mode", "flip"),
    "v4l2": ("size", "fps", "format"),
    "demo": ("size", "fps", "seed"),
}
_OPTION_VALUES = {
    "size": r"\d+x\d+",
    "fps": r"[1-9]\d{0,2}",
    "format": "mjpeg|h264|yuyv",
    "seed": r"\d{1,9}",
    "mode": r"\d{1,2}",
    "flip": "[0-7]",
}


class CameraLost(Exception):
    """Why no more frames come. The text is safe to show."""


class LoginRefused(CameraLost):
    """Cameras lock an account after a few of these."""

    def __init__(self) -> None:
        super().__init__(
            "the login was refused (401 Unauthorized). Check the user name and password. If they are right, "
            "set the camera's digest authentication to MD5 alone, with no SHA-256"
        )


class FellBehind(CameraLost):
    def __init__(self, limit_s: float) -> None:
        super().__init__(f"decoding fell {limit_s:g} s behind; use a smaller or slower stream")


class SinglePicture(CameraLost):
    """The address gives no stream, and is for SnapshotCapture."""


class Capture(Protocol):
    """One camera, through one library. Making one checks the set-up and touches no camera."""

    path: str  # the library and decoder in use, in words
    recorded: bool  # whether this turned out to be a file after all; known by the first frame

    def frames(self, stopping: threading.Event) -> Generator[Frame, None, None]:
        """One connection's frames that its Intake admits. Ends when the stream does, or raises CameraLost."""


@dataclass(frozen=True)
class Camera:
    kind: Literal["network", "csi", "v4l2", "gst", "demo"]
    name: str  # its frames' `source`; never holds a password
    target: str = field(default="", repr=False)  # the sensor, device or GStreamer pipeline
    address: Address | None = None
    options: dict[str, str] = field(default_factory=dict)
    timeout_s: float = TIMEOUT_S
    fps: float | None = None  # how many of its frames to use each second; None for all
    transport: Literal["tcp", "udp"] | None = None  # of RTSP; None for TCP, or UDP if TCP is refused

    def __post_init__(self) -> None:
        checked_fps(self.fps)
        if self.transport not in (None, "tcp", "udp"):
            raise InputError(f"transport is {self.transport!r}; it must be tcp or udp.")
        if self.transport and not self.over_rtsp:
            raise InputError("transport goes only with an rtsp:// source.")
        if self.transport == "udp" and self.over_tls:
            raise InputError("UDP would carry the video outside TLS. Leave transport out, or use rtsp://.")

    @property
    def connect_s(self) -> float:
        """How long it may take to answer. Some cameras wake slowly, and then keep time."""
        return 3 * self.timeout_s

    @property
    def size(self) -> Size | None:
        """Height and width, if they were asked for."""
        return parse_size(self.options["size"])[::-1] if "size" in self.options else None

    @property
    def over_http(self) -> bool:
        return self.address is not None and not self.over_rtsp

    @property
    def over_rtsp(self) -> bool:
        return self.address is not None and self.address.scheme in ("rtsp", "rtsps")

    @property
    def over_tls(self) -> bool:
        return self.address is not None and self.address.scheme in ("rtsps", "https")

    def scrubbed(self, message: str) -> str:
        """A library's message, which may repeat any piece of what it was given."""
        if self.kind == "gst" and MASK in (public := pipeline_name(f"gst://{self.target}")):
            message = re.sub(r'"(.*?)"', lambda piece: piece[0] if piece[1] in public else MASK, message)
        if address := self.address:
            message = message.replace(address.rest, masked_path(address.rest, address.hidden))
            message = message.replace(address.password, MASK) if address.password else message
        return masked(message)


def authorities_file() -> str:
    """The certificates that vouch for cameras: SSL_CERT_FILE, or the system's."""
    import ssl

    paths = ssl.get_default_verify_paths()
    return paths.cafile or f"{paths.openssl_capath}/ca-certificates.crt"  # Ubuntu 22.04 has no cert.pem


def is_live(source: object) -> bool:
    """Unknown schemes count too, so that they reach `parse_camera` and no message about a file."""
    if not isinstance(source, str | os.PathLike | int):
        return False
    text = str(source)
    if text == "demo://" or os.path.isfile(text) or os.path.isdir(text):  # noqa: PTH112, PTH113
        return False
    return bool(SCHEME.match(text.strip()) or _LOCAL.fullmatch(text))


def parse_camera(source: object, username: str | None = None, password: str | None = None) -> Camera:
    text = str(source).strip()
    scheme = found[1].lower() if (found := SCHEME.match(text)) else ""
    if scheme in _NETWORK_SCHEMES:
        address = Address.parse(text, username, password)
        return Camera("network", address.public, address=address)
    if username or password:
        raise InputError("A user name and password go only with an rtsp:// or http:// source.")
    if scheme == "gst" and (pipeline := text[len("gst://") :].strip()):
        return Camera("gst", pipeline_name(text), pipeline)
    local = _LOCAL.fullmatch(text)
    if not local:
        raise InputError(
            f"{scheme}://...: this is no source that can be read. A camera is 0, /dev/video0, csi://0, "
            "rtsp://..., http://..., gst://PIPELINE or demo://live."
        )
    name, query = text.partition("?")[0], local["query"] or ""
    if local["csi"]:
        if int(local["csi"]) > _LAST_SENSOR:
            raise InputError(f"{name}: CSI cameras are numbered from 0 to {_LAST_SENSOR}.")
        return Camera("csi", name, local["csi"], None, _options(name, "csi", query))
    if local["demo"]:
        return Camera("demo", name, options=_options(name, "demo", query))
    device = f"/dev/video{name}" if name.isdecimal() else name
    return Camera("v4l2", name, device, options=_options(name, "v4l2", query))


def _options(name: str, kind: str, query: str) -> dict[str, str]:
    options = {}
    for key, _, value in (entry.partition("=") for entry in query.split("&") if entry):
        if key not in _OPTIONS[kind] or not re.fullmatch(_OPTION_VALUES[key], value):
            raise InputError(
                f"{name}: the option {key if key.isalpha() else MASK!r} is unknown or has a wrong value. "
                "This camera takes "
                f"{', '.join(_OPTIONS[kind])}, as in {name}?size=1280x720&fps=30."
            )
        if key == "size":
            parse_size(value)
        options[key] = value
    return options
