"""Real servers on loopback, and the product as a process, for tests and for scripts/soak_cameras.py."""

import base64
import hashlib
import http.server
import itertools
import json
import os
import re
import select
import shutil
import signal
import socket
import socketserver
import ssl
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request
from contextlib import suppress
from fractions import Fraction
from functools import partial
from pathlib import Path

import av
import cv2

ROOT = Path(__file__).parents[1]
PATIENCE_S = 30  # only a failing test waits this long


def find_program(name):
    folders = [os.environ.get("PATH", ""), "/usr/sbin", str(ROOT / ".cache/mediamtx/bin")]
    return shutil.which(name, path=os.pathsep.join(folders))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def until(condition, what="the condition"):
    deadline_s = time.monotonic() + PATIENCE_S
    while not (value := condition()):
        assert time.monotonic() < deadline_s, f"{what() if callable(what) else what} never came"
        time.sleep(0.02)
    return value


def fetch(url, **headers):
    """The status and the body."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(urllib.request.Request(url, headers=headers), timeout=PATIENCE_S) as response:
            return response.status, response.read()
    except urllib.error.HTTPError as error:
        with error:
            return error.code, error.read()


def self_signed(path, host="127.0.0.1"):
    """Writes a certificate to `path`, and its key beside it. Gives both."""
    key = path.with_suffix(".key")
    request = f"openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={path.stem}"
    names = ["-addext", f"subjectAltName=IP:{host}", "-keyout", key, "-out", path]
    subprocess.run([*request.split(), *names], check=True, capture_output=True)
    return path, key


class Server:
    """A program that listens on `port` of 127.0.0.1, and can be killed, frozen and brought back."""

    def __init__(self):
        self.port, self.command, self._process = free_port(), [], None

    def start(self):
        self._process = subprocess.Popen(self.command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        until(self._listening, f"{self.command[0]}'s port")
        return self

    def kill(self):
        if self._process:
            self._process.kill()
            self._process.wait()

    def freeze(self):
        self._process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self._process.send_signal(signal.SIGCONT)

    def close(self):
        self.kill()

    def _listening(self):
        assert self._process.poll() is None, f"{self.command} has exited"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


class RtspCamera(Server):
    """A mediamtx of its own, fed with H.264 of `picture(number)`. It sends a key frame twice a second."""

    def __init__(
        self,
        folder,
        picture,
        fps=10,
        password=None,
        tls=None,
        codec="libx264",
        encoding=None,
        udp=False,
        sound=False,
    ):
        """With `tls`, a certificate and its key, it is also at `secure_url`. With `udp`, it refuses TCP."""
        super().__init__()
        self.picture, self.url = picture, f"rtsp://127.0.0.1:{self.port}/cam"
        self.sent_s = {}  # by picture number
        self._fps, self._closing = fps, threading.Event()
        self._codec, self._encoding, self._sound = codec, encoding or {}, sound
        self._transport = "udp" if udp else "tcp"
        reader = {"user": "admin", "pass": _hashed(password)} if password else {"user": "any"}
        config = {
            "rtspAddress": f"127.0.0.1:{self.port}",
            "rtspTransports": [self._transport],
            **dict.fromkeys(("rtmp", "hls", "webrtc", "srt", "api", "metrics", "pprof", "playback"), False),
            "authInternalUsers": [
                {"user": "any", "permissions": [{"action": "publish"}]},
                {**reader, "permissions": [{"action": "read"}]},
            ],
            "paths": {"cam": {}},
        }
        if udp:
            even = free_port() & ~1
            config |= {"rtpAddress": f"127.0.0.1:{even}", "rtcpAddress": f"127.0.0.1:{even + 1}"}
        if tls:
            address = f"127.0.0.1:{free_port()}"
            self.secure_url = f"rtsps://{address}/cam"
            config |= {"rtspEncryption": "optional", "rtspsAddress": address}
            config |= {"rtspServerCert": str(tls[0]), "rtspServerKey": str(tls[1])}
        path = Path(folder) / f"mediamtx-{self.port}.yml"
        path.write_text(json.dumps(config))
        self.command = [find_program("mediamtx"), str(path)]
        self._publisher = threading.Thread(target=self._keep_publishing, daemon=True)

    def start(self):
        super().start()
        if not self._publisher.ident:
            self._publisher.start()
            until(lambda: len(self.sent_s) > 1, "The camera's first frames")
        return self

    def close(self):
        self._closing.set()
        super().close()
        if self._publisher.ident:
            self._publisher.join()

    def _keep_publishing(self):
        while not self._closing.wait(0.05):
            with suppress(av.FFmpegError, OSError):
                self._publish()

    def _publish(self):
        with av.open(
            self.url,
            "w",
            "rtsp",
            container_options={"rtsp_transport": self._transport, "max_interleave_delta": "1"},
        ) as output:
            options = {"preset": "ultrafast", "tune": "zerolatency", "crf": "18", "threads": "1"}
            stream = output.add_stream(self._codec, self._fps, options | self._encoding)
            if self._sound:
                output.add_stream("pcm_mulaw", 8000, layout="mono")
            stream.codec_context.height, stream.codec_context.width = size = self.picture(0).shape[:2]
            stream.codec_context.gop_size = max(self._fps // 2, 1)
            stream.codec_context.time_base = Fraction(1, 1000)
            started_s = time.monotonic()
            while not self._closing.wait(-(time.monotonic() - started_s) % (1 / self._fps)):
                number = len(self.sent_s)
                if (pixels := self.picture(number)).shape[:2] != size:
                    return
                frame = av.VideoFrame.from_ndarray(pixels, "bgr24")
                frame.pts, frame.time_base = round((time.monotonic() - started_s) * 1000), Fraction(1, 1000)
                self.sent_s[number] = time.monotonic()
                output.mux(stream.encode(frame))


def _hashed(password):
    """mediamtx takes few punctuation marks in a password that is written out."""
    return "sha256:" + base64.b64encode(hashlib.sha256(password.encode()).digest()).decode()


class RtspRelay(socketserver.ThreadingTCPServer):
    """Stands before a camera, notes each request, and may hold back those that open a stream."""

    daemon_threads = True

    def __init__(self, camera=None, delay_s=0, challenges=()):
        """With `challenges` and no camera, it refuses every login with those WWW-Authenticate lines."""
        super().__init__(("127.0.0.1", 0), _RtspConnection)
        self.url = f"rtsp://127.0.0.1:{self.server_address[1]}/cam"
        self.camera, self.delay_s, self.challenges, self.requests = camera, delay_s, challenges, []
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def handle_error(self, request, client_address):
        """Clients hang up midway."""

    def close(self):
        self.shutdown()
        self.server_close()


class _RtspConnection(socketserver.BaseRequestHandler):
    def handle(self):
        server = self.server
        if not server.camera:
            while request := self.request.recv(2**16).decode():
                server.requests.append(request)
                lines = ["RTSP/1.0 401 Unauthorized", re.search(r"CSeq: \d+", request)[0]]
                lines += [f"WWW-Authenticate: {challenge}" for challenge in server.challenges]
                self.request.sendall("\r\n".join([*lines, "", ""]).encode())
            return
        with socket.create_connection(("127.0.0.1", server.camera.port)) as camera:
            while data := (sender := select.select([camera, self.request], [], [])[0][0]).recv(2**16):
                if sender is self.request:
                    server.requests.append(data.decode("latin-1"))
                    time.sleep(server.delay_s * data.startswith((b"OPTIONS", b"DESCRIBE", b"SETUP", b"PLAY")))
                (self.request if sender is camera else camera).sendall(data)


class WebCamera(http.server.ThreadingHTTPServer):
    """The files in `folder`, and JPEGs: fifteen at /live, no end of them at /endless, one at /snapshot.

    `tls` is a certificate and its key. /to?URL redirects. With a `login`, /snapshot asks for it.
    """

    def __init__(self, folder, bgr, tls=None, login=None, digest=False):
        super().__init__(("127.0.0.1", 0), partial(_WebRequest, directory=folder))
        self.login, self.digest, self.refusals = login, digest, 0
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.jpeg, self.requests = cv2.imencode(".jpg", bgr)[1].tobytes(), []
        if tls:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*tls)
            self.socket = context.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def handle_error(self, request, client_address):
        """Clients hang up midway."""

    def close(self):
        self.shutdown()
        self.server_close()


class _WebRequest(http.server.SimpleHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        if self.path.startswith("/to?"):
            self._answer(302, b"", Location=self.path[4:])
        elif self.path == "/snapshot" and self.server.login and not self._is_logged_in():
            self.server.refusals += "Authorization" in self.headers
            challenge = (
                'Digest realm="camera", nonce="1234"' if self.server.digest else 'Basic realm="camera"'
            )
            self._answer(401, b"", **{"WWW-Authenticate": challenge})
        elif self.path == "/snapshot":
            self._answer(200, self.server.jpeg, **{"Content-Type": "image/jpeg"})
        elif self.path in ("/live", "/endless"):
            self._stream(range(15) if self.path == "/live" else itertools.count())
        else:
            super().do_GET()

    def _is_logged_in(self):
        def md5(text):
            return hashlib.md5(text.encode()).hexdigest()

        login, given = self.server.login, self.headers.get("Authorization", "")
        if self.server.digest:  # RFC 2069
            return md5(f"{md5(login.replace(':', ':camera:'))}:1234:{md5(f'GET:{self.path}')}") in given
        return given == f"Basic {base64.b64encode(login.encode()).decode()}"

    def _answer(self, status, body, **headers):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def _stream(self, frames):
        self.send_response(200)
        self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=next")
        self.end_headers()
        header = b"--next\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n"
        for _ in frames:
            jpeg = self.server.jpeg
            self.wfile.write(header % len(jpeg) + jpeg + b"\r\n")
            time.sleep(0.02)

    def log_message(self, *arguments):
        pass


class Mosquitto(Server):
    def __init__(self, folder, password=None, tls=False):
        super().__init__()
        self.password, self.certificate = password, Path(folder) / "broker.pem" if tls else None
        self.url = f"{'mqtts' if tls else 'mqtt'}://127.0.0.1:{self.port}"
        lines = [f"listener {self.port} 127.0.0.1", f"allow_anonymous {str(not password).lower()}"]
        lines += ["persistence false", "set_tcp_nodelay true", *(["user root"] if os.geteuid() == 0 else [])]
        if password:
            users = Path(folder) / "users"
            users.write_text(f"fleet:{password}\n")
            subprocess.run([find_program("mosquitto_passwd"), "-U", users], check=True, capture_output=True)
            lines.append(f"password_file {users}")
        if tls:
            _, key = self_signed(self.certificate)
            lines += [f"certfile {self.certificate}", f"keyfile {key}"]
        path = Path(folder) / f"mosquitto-{self.port}.conf"
        path.write_text("\n".join([*lines, ""]))
        self.command = [find_program("mosquitto"), "-c", str(path)]


class Product:
    """`edge-yolo ARGUMENTS` in a process of its own, in `folder`."""

    def __init__(self, folder, *arguments, stdout=None, **environment):
        self._log = Path(folder) / f"stderr-{time.monotonic_ns()}.txt"
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "edge_yolo", *map(str, arguments)],
                cwd=folder,
                env={**os.environ, **environment},
                stdin=subprocess.DEVNULL,
                stdout=stdout or log,
                stderr=log,
            )

    @property
    def log(self):
        return self._log.read_text()

    @property
    def url(self):
        def announced():
            assert self.process.poll() is None, self.log
            return re.search(r"the page is at (\S+)/", self.log)

        return until(announced, lambda: f"The page, after {self.log!r},")[1]

    def cameras(self):
        return {camera["name"]: camera for camera in json.loads(fetch(f"{self.url}/status")[1])["cameras"]}

    def wait_for(self, name, state):
        until(lambda: self.cameras()[name]["state"] == state, lambda: f"{name} {state}, after {self.log!r},")

    def stop(self, number=signal.SIGTERM):
        self.process.send_signal(number)
        return self.process.wait(PATIENCE_S)

    def close(self):
        self.process.kill()
        self.process.communicate()
