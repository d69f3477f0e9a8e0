"""Servers on 127.0.0.1 that stand in for cameras, a media server and a broker while a service is measured."""

import itertools
import random
import re
import secrets
import socket
import socketserver
import struct
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import BinaryIO

from edge_yolo.media.bitstream import START_CODE
from edge_yolo.media.encoding.codec import TICKS_PER_SECOND
from edge_yolo.profiling.clip import Clip

THREAD = "edge-yolo-stand-in"

_PAYLOAD_TYPE, _PAYLOAD_BYTES = 96, 1400
_MOST_JITTER_S, _JITTER_SHARE = 0.03, 0.25  # of a period
_CONNECT, _PUBLISH, _SUBSCRIBE, _PING = 1, 3, 8, 12  # MQTT's packet types


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads, request_queue_size = True, 256

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), socketserver.BaseRequestHandler)
        self.host, self._closing = f"127.0.0.1:{self.server_address[1]}", threading.Event()
        threading.Thread(target=self.serve_forever, args=[0.1], name=THREAD, daemon=True).start()

    def finish_request(self, request: object, client_address: object) -> None:
        assert isinstance(request, socket.socket)
        threading.current_thread().name = THREAD
        request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with suppress(OSError, IndexError, ValueError), request.makefile("rb") as incoming:  # it hung up
            self._talk(incoming, request.sendall)

    def close(self) -> None:
        self._closing.set()
        self.shutdown()
        self.server_close()

    def _talk(self, incoming: BinaryIO, send: Callable[[bytes], None]) -> None:
        raise NotImplementedError


class RtspServer(_Server):
    """Plays a clip round and round at each `url(number)`, over TCP. It discards what is published to it."""

    def __init__(self, clip: Clip | None = None, fps: float = 1) -> None:
        """`fps` may be changed while it plays."""
        self.fps, self._clip = fps, clip
        self._secret = secrets.token_hex(16)  # other users of this machine must not see the clip
        self._payloads = [list(_payloads(at.content, clip.codec)) for at in clip.pictures] if clip else []
        super().__init__()

    def url(self, number: int) -> str:
        return f"rtsp://{self.host}/{self._secret}/{number}"

    def _talk(self, incoming: BinaryIO, send: Callable[[bytes], None]) -> None:
        sending, ended = threading.Lock(), threading.Event()

        def send_whole(data: bytes) -> None:
            with sending:
                send(data)

        try:
            for method, url, headers in _requests(incoming):
                camera = re.search(rf"/{self._secret}/(\d+)", url)
                send_whole(self._answer(method, headers, known=bool(camera)))
                if method == "PLAY" and camera:
                    work = int(camera[1]), send_whole, ended
                    threading.Thread(target=self._play, args=work, name=THREAD, daemon=True).start()
        finally:
            ended.set()

    def _answer(self, method: str, headers: dict[str, str], known: bool) -> bytes:
        status, body, lines = "200 OK", "", [f"CSeq: {headers.get('cseq')}"]
        lines += [] if method in ("OPTIONS", "DESCRIBE", "ANNOUNCE") else ["Session: 1"]
        if method in ("DESCRIBE", "PLAY") and not known:
            status = "404 Not Found"
        elif method == "OPTIONS":
            lines.append("Public: DESCRIBE, ANNOUNCE, SETUP, PLAY, RECORD, TEARDOWN")
        elif method == "DESCRIBE" and self._clip:
            name = {"h264": "H264", "hevc": "H265"}[self._clip.codec]
            body = (
                "v=0\r\no=- 0 0 IN IP4 127.0.0.1\r\ns=clip\r\nc=IN IP4 127.0.0.1\r\nt=0 0\r\n"
                f"m=video 0 RTP/AVP {_PAYLOAD_TYPE}\r\na=rtpmap:{_PAYLOAD_TYPE} {name}/{TICKS_PER_SECOND}\r\n"
                f"a=fmtp:{_PAYLOAD_TYPE} packetization-mode=1\r\na=control:video\r\n"
            )
            lines += ["Content-Type: application/sdp", f"Content-Length: {len(body)}"]
        elif method == "SETUP":
            lines.append("Transport: RTP/AVP/TCP;unicast;interleaved=0-1")
        return "\r\n".join([f"RTSP/1.0 {status}", *lines, "", body]).encode()

    def _play(self, camera: int, send: Callable[[bytes], None], ended: threading.Event) -> None:
        """Each camera has a key frame to start from, a phase and a jitter of its own."""
        assert self._clip
        pictures, chance, sequence = self._clip.pictures, random.Random(camera), itertools.count()
        first = chance.choice([number for number, picture in enumerate(pictures) if picture.key])
        began_s = due_s = time.monotonic() + (chance.random() / self.fps - time.monotonic()) % (1 / self.fps)
        for number in itertools.count(first):
            period_s, at = 1 / self.fps, number % len(pictures)
            late_s = chance.uniform(0, min(_MOST_JITTER_S, _JITTER_SHARE * period_s))
            if ended.wait(due_s + late_s - time.monotonic()) or self._closing.is_set():
                return
            tick = round((due_s - began_s + pictures[at].delay * period_s) * TICKS_PER_SECOND)
            payloads, parts = self._payloads[at], []
            for place, payload in enumerate(payloads, 1):
                kind = _PAYLOAD_TYPE | (place == len(payloads)) << 7  # the marker ends a picture
                header = len(payload) + 12, 0x80, kind, next(sequence) % 2**16, tick % 2**32, camera + 1
                parts += [b"$\0", struct.pack(">HBBHII", *header), payload]
            try:
                send(b"".join(parts))
            except OSError:
                return
            due_s += period_s


def _requests(incoming: BinaryIO) -> Iterator[tuple[str, str, dict[str, str]]]:
    """Each one's method, URL and headers. The media between them is passed over."""
    while first := incoming.read(1):
        if first == b"$":
            incoming.read(int.from_bytes(incoming.read(3)[1:], "big"))
            continue
        method, url, _ = (first + incoming.readline()).decode().split()
        lines = iter(lambda: incoming.readline().decode().strip(), "")
        headers = {name.lower(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
        incoming.read(int(headers.get("content-length", 0)))
        yield method, url, headers


def _payloads(picture: bytes, codec: str) -> Iterator[bytes]:
    """Each NAL unit whole, or in the fragments of RFC 6184 and RFC 7798."""
    for unit in filter(None, (unit.rstrip(b"\0") for unit in picture.split(START_CODE[1:]))):
        if len(unit) <= _PAYLOAD_BYTES:
            yield unit
            continue
        if codec == "h264":
            header, kind = bytes([unit[0] & 0xE0 | 28]), unit[0] & 0x1F
        else:
            header, kind = bytes([unit[0] & 0x81 | 49 << 1, unit[1]]), unit[0] >> 1 & 0x3F
        starts = range(len(header), len(unit), _PAYLOAD_BYTES)
        for start in starts:
            ends = (start == starts[0]) << 7 | (start == starts[-1]) << 6
            yield header + bytes([ends | kind]) + unit[start : start + _PAYLOAD_BYTES]


class Broker(_Server):
    """Acknowledges whatever an MQTT 5 client sends, and passes nothing on."""

    def _talk(self, incoming: BinaryIO, send: Callable[[bytes], None]) -> None:
        while True:
            head, size = incoming.read(1)[0], 0
            for shift in (0, 7, 14, 21):
                size |= ((byte := incoming.read(1)[0]) & 0x7F) << shift
                if byte < 0x80:
                    break
            kind, has_qos, body = head >> 4, head & 6, incoming.read(size)
            if kind == _CONNECT:
                send(b"\x20\3\0\0\0")
            elif kind == _PUBLISH and has_qos:
                send(b"\x40\2" + body[2 + int.from_bytes(body[:2], "big") :][:2])
            elif kind == _SUBSCRIBE:
                send(b"\x90\4" + body[:2] + b"\0\1")
            elif kind == _PING:
                send(b"\xd0\0")
