"""Each camera's annotated video, published to an RTSP server."""

import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from urllib.parse import quote

from edge_yolo.core.addresses import Address
from edge_yolo.core.errors import InputError
from edge_yolo.core.log import log
from edge_yolo.media.cameras.camera import authorities_file
from edge_yolo.media.encoding.encoder import Encoder
from edge_yolo.media.encoding.rtsp import NotPublished, Publisher, PublisherRefused
from edge_yolo.service.config import CameraConfig, Encoding
from edge_yolo.service.sinks.footage import Footage, drawn
from edge_yolo.service.sinks.sink import FRAME_BACKLOG, Outlet, Sink, Site
from edge_yolo.streaming.result import Result

FIRST_WAIT_S, LONGEST_WAIT_S, REFUSED_WAIT_S = 0.5, 10.0, 30.0
IDLE_S = 5.0  # servers hang up on a publisher that is silent for long

_CAMERA = "{camera}"
_PORTS = {"rtsp": 554, "rtsps": 322}
_THIS_MACHINE = ("localhost", "127.0.0.1", "[::1]")


class StreamSink(Sink):
    def __init__(
        self,
        url: str,
        username: str | None = None,
        password: str | None = None,
        encoding: Encoding | None = None,
    ) -> None:
        self._address, self._encoding = Address.parse(url.strip(), username, password), encoding or Encoding()
        if self._address.scheme not in _PORTS or not self._address.rest.partition("?")[0].strip("/"):
            raise InputError(f"write rtsp://HOST:PORT/{_CAMERA}, or rtsps:// for TLS.")
        if set("{} \r\n") & set(self._address.rest.replace(_CAMERA, "")):
            raise InputError(f"its path may hold {_CAMERA}, but no space and nothing else in braces.")
        self._by_camera: dict[str, _Channel] = {}
        self._only_files = False

    def watch(self, site: Site) -> None:
        for camera in self._by_camera.keys() - site.cameras.keys():
            self._by_camera[camera].outlet.end(hurry=True)
            self._by_camera.pop(camera).outlet.join()
        for camera in (name for name in site.cameras if name not in self._by_camera):
            address = self._address_of(site.plain_names[camera])
            self._by_camera[camera] = channel = _Channel(f"the stream of {camera}", address, self._encoding)
            channel.outlet.start(self._stopping)
        self._only_files = all(feed.period_s is None for feed in site.feeds)
        taken = _sources(site.cameras.values())
        for camera, channel in self._by_camera.items():
            channel.clash, channel.paced = taken.get(place := _place(channel.address)), self._only_files
            taken.setdefault(place, f"the stream of {camera}. Put {_CAMERA} in the url")
        self.outlets = [channel.outlet for channel in self._by_camera.values()]

    def add(self, result: Result) -> None:
        channel, patient = self._by_camera.get(result.camera), self._only_files and not result.live
        if channel and (patient or not channel.connecting):
            channel.footage.offer(result, channel.outlet, patient)

    def _address_of(self, plain_name: str) -> Address:
        """mediamtx takes only ASCII in a path. No plain name has two hyphens in a row, so none can clash."""
        name = quote(plain_name).replace("%", "--")
        return replace(self._address, rest=self._address.rest.replace(_CAMERA, name))


def _place(address: Address) -> tuple[str, int | None, str]:
    host = "localhost" if address.host.lower() in _THIS_MACHINE else address.host.lower()
    return host, address.port or _PORTS.get(address.scheme), address.rest.partition("?")[0].rstrip("/")


def _sources(cameras: Iterable[CameraConfig]) -> dict[object, str]:
    """A server gives a path to its newest publisher, so a stream sent to a camera's own would displace it."""
    places: dict[object, str] = {}
    for camera in cameras:
        with suppress(InputError):
            advice = f"the source of {camera.name}. Use another path, such as /detected/{_CAMERA}"
            places[_place(Address.parse(str(camera.source)))] = advice
    return places


class _Channel:
    def __init__(self, name: str, address: Address, encoding: Encoding) -> None:
        self.address, self.footage = address, Footage(name, encoding)
        self.outlet = Outlet(name, self._write, FRAME_BACKLOG, self._close, thinning=True)
        self.clash: str | None = None  # what else is at this address
        self.paced = False  # files are played at their own speed
        self.connecting = False  # frames that came meanwhile would only be late
        self._publisher = Publisher()
        self._encoder: Encoder | None = None
        self._size, self._cause, self._announced = (0, 0), "", False
        self._wait_s, self._retry_s = FIRST_WAIT_S, 0.0
        self._opened_s = self._sent_s = self._frame_s = self._played_s = 0.0

    def _write(self, result: Result) -> None:
        if self.clash:
            self._close()
            raise InputError(f"{self.address.public} is {self.clash}.")
        if time.monotonic() < self._retry_s:
            raise InputError(self._cause)
        idle = self._encoder is not None and time.monotonic() - self._sent_s > IDLE_S
        try:
            self._send(result)
        except NotPublished as error:
            self._drop_encoder()
            if idle:
                return self._write(result)
            self._cause, now_s = f"{self.address.public}: {error}.", time.monotonic()
            self._retry_s = now_s + (REFUSED_WAIT_S if isinstance(error, PublisherRefused) else self._wait_s)
            self._wait_s = min(2 * self._wait_s, LONGEST_WAIT_S)
            raise InputError(self._cause) from None

    def _send(self, result: Result) -> None:
        size, time_s = self.footage.size_for(result.frame), result.frame.time_s
        if self._encoder is None or size != self._size:
            self._connect(size)
        else:  # a camera that is replaced starts its time again, and the stream's must go on
            elapsed_s = time_s - self._frame_s
            self._played_s += elapsed_s if elapsed_s > 0 else time.monotonic() - self._sent_s
        self._frame_s = time_s
        if self.paced and not result.live:
            self.outlet.stopping.wait(self._opened_s + self._played_s - time.monotonic())
        assert self._encoder
        for packet in self._encoder.encode(drawn(result, size), self._played_s):
            self._publisher.send(packet)
        self._sent_s = time.monotonic()
        if self._sent_s - self._opened_s > LONGEST_WAIT_S:
            self._wait_s = FIRST_WAIT_S

    def _connect(self, size: tuple[int, int]) -> None:
        self._drop_encoder()
        self.connecting = True
        try:
            self._publisher.connect(self.address.url(credentials=True), size, authorities_file())
        finally:
            self.connecting = False
        encoding = self.footage.encoding
        self._encoder = Encoder(encoding.encoder == "auto", live=True, fps=encoding.fps)
        self._size, self._opened_s, self._played_s = size, time.monotonic(), 0.0
        if self._cause or not self._announced:
            log.info("%s is at %s", self.outlet.name, self.address.public)
        self._cause, self._announced = "", True

    def _drop_encoder(self) -> None:
        encoder, self._encoder = self._encoder, None
        if encoder:
            encoder.close()

    def _close(self) -> None:
        self._publisher.close()
        self._drop_encoder()
