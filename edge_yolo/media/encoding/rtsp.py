"""H.264 packets to an RTSP server.

PyAV holds Python's global lock while it opens and closes an output, so a server that is slow to answer would
freeze every camera. A helper process does the talking. It gets the address by a pipe, as that has a password.
"""

import errno
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path

import av

from edge_yolo.media.encoding.codec import Packet, add_track, mux

TIMEOUT_S = 5.0

_START_S = 20.0  # for the helper itself, on a busy board


class NotPublished(Exception):
    """Its text is the cause, and has nothing of the address."""


class PublisherRefused(NotPublished):
    pass


class Publisher:
    """For one thread. After NotPublished, `connect` again."""

    def __init__(self) -> None:
        self._helper: tuple[subprocess.Popen[bytes], Connection] | None = None

    def connect(self, url: str, size: tuple[int, int], authorities: str) -> None:
        options = {"rtsp_transport": "tcp", "timeout": str(round(TIMEOUT_S * 1e6))}
        options |= {"tls_verify": "1", "ca_file": str(Path(authorities).absolute())}
        self._ask((url, size, options), _START_S + TIMEOUT_S)

    def send(self, packet: Packet) -> None:
        self._ask(packet, 2 * TIMEOUT_S)

    def close(self) -> None:
        """The server takes a closed connection for the stream's end."""
        helper, self._helper = self._helper, None
        if helper:
            helper[0].kill()
            helper[0].wait()
            helper[1].close()

    def _ask(self, request: object, limit_s: float) -> None:
        try:
            self._helper = self._helper or _start_helper()
            pipe = self._helper[1]
            pipe.send(request)
            if not pipe.poll(limit_s):
                raise TimeoutError
            failure = pipe.recv()
        except (OSError, EOFError) as error:
            self.close()
            cause = "no answer" if isinstance(error, TimeoutError) else "the process that publishes it ended"
            raise NotPublished(cause) from None
        if failure:
            raise failure


def _start_helper() -> tuple["subprocess.Popen[bytes]", Connection]:
    ours, theirs = Pipe()
    with theirs:
        helper = subprocess.Popen(
            [sys.executable, "-c", f"import {__name__} as it; it.serve()"],
            stdin=theirs.fileno(),
            stdout=subprocess.DEVNULL,
            cwd="/",
            env=os.environ
            | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), "OPENBLAS_NUM_THREADS": "1"},
            start_new_session=True,  # out of Ctrl-C's reach
        )
    return helper, ours


def serve() -> None:
    """The helper's work, until the pipe closes."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # systemd signals it together with the program
    pipe, output = Connection(0), None
    with suppress(EOFError, OSError):
        while True:
            request, failure, began_s = pipe.recv(), None, time.monotonic()
            try:
                if isinstance(request, Packet):
                    assert output
                    mux(output.streams[0], request)
                else:
                    if output:
                        with suppress(av.FFmpegError):
                            output.close()
                    url, size, options = request
                    output = av.open(url, "w", "rtsp", container_options=options)
                    add_track(output, size)
                    output.start_encoding()
            except av.FFmpegError as error:
                failure = _explain(error, not isinstance(request, Packet) and url.startswith("rtsps"))
                if time.monotonic() - began_s >= float(options["timeout"]) / 1e6:
                    failure = NotPublished("no answer")  # which FFmpeg calls invalid data
            pipe.send(failure)


def _explain(error: av.FFmpegError, in_handshake: bool) -> NotPublished:
    """PyAV's own text repeats the URL."""
    if isinstance(error, av.HTTPUnauthorizedError | av.HTTPForbiddenError):
        return PublisherRefused("the server refused the login. Check it, and that this user may publish")
    if isinstance(error, av.HTTPBadRequestError | av.HTTPNotFoundError):
        return NotPublished("the server does not take this path. In mediamtx, add it under 'paths'")
    if in_handshake and error.errno == errno.EIO:
        return NotPublished("TLS failed. If the server signed its own certificate, name it in SSL_CERT_FILE")
    return NotPublished(str(error.strerror))
