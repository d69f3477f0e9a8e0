"""An HTTP address that gives one picture for each request: a camera's snapshot, or a picture on a server."""

import http.client
import ssl
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Generator
from functools import cached_property
from typing import Any

from edge_yolo.core.errors import InputError
from edge_yolo.core.frame import Frame
from edge_yolo.media.cameras.camera import TLS_ADVICE, Camera, CameraLost, LoginRefused, authorities_file
from edge_yolo.media.cameras.intake import Intake
from edge_yolo.media.images import decode_image

_USUAL_FPS = 5  # cameras make snapshots slowly, and some stall if they are asked without pause
_MOST_BYTES = 64 * 2**20
_WAKE_S = 0.2


class _OneDigestTry(urllib.request.HTTPDigestAuthHandler):
    """urllib tries a wrong password six times, which locks some cameras."""

    def http_error_401(self, *arguments: Any) -> Any:
        if arguments[0].has_header("Authorization") or "digest" not in str(arguments[-1]).lower():
            return None
        try:
            return super().http_error_401(*arguments)
        except ValueError:  # an algorithm that urllib lacks
            return None


class _NoDowngrade(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *arguments: Any) -> Any:
        if arguments[0].type == "https" and not arguments[-1].startswith("https:"):
            raise CameraLost("it redirects from HTTPS to an address that cannot be verified")
        return super().redirect_request(*arguments)


class SnapshotCapture:
    path = "snapshots, fetched one by one"

    def __init__(self, camera: Camera, intake: Intake) -> None:
        assert camera.address
        self.recorded = False
        self._camera, self._address, self._intake = camera, camera.address, intake

    def frames(self, stopping: threading.Event) -> Generator[Frame, None, None]:
        intake = self._intake
        intake.connected()
        while not stopping.is_set():
            asked_s = time.monotonic()
            pixels, stored = self._fetch()
            self.recorded = stored and not intake.sampler.fps and not intake.sampler.seen
            admitted = intake.picture(None, self.recorded)
            intake.heard_s = None  # the silence between requests is ours, and each has its own time limit
            if admitted:
                yield Frame(
                    (pixels,), source=self._camera.name, index=admitted.number, time_s=admitted.time_s
                )
            if self.recorded:
                return
            while (wait_s := self._wait_s(asked_s)) > 0 and not stopping.is_set():
                stopping.wait(min(wait_s, _WAKE_S))  # fps may change meanwhile

    def _wait_s(self, asked_s: float) -> float:
        if self._intake.sampler.fps:
            return self._intake.due_in_s()
        return asked_s + 1 / _USUAL_FPS - time.monotonic()

    @cached_property
    def _opener(self) -> urllib.request.OpenerDirector:
        logins = urllib.request.HTTPPasswordMgrWithDefaultRealm()
        if self._address.username:
            url = self._address.url(credentials=False)
            logins.add_password(None, url, self._address.username, self._address.password)
        return urllib.request.build_opener(
            urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=authorities_file())),
            _OneDigestTry(logins),
            urllib.request.HTTPBasicAuthHandler(logins),
            _NoDowngrade(),
        )

    def _fetch(self) -> tuple[Any, bool]:
        """The picture, and whether the server says that it is a stored file."""
        camera = self._camera
        try:
            with self._opener.open(self._address.url(credentials=False), timeout=camera.connect_s) as answer:
                headers, pixels = answer.headers, decode_image("its answer", answer.read(_MOST_BYTES))
            fresh = any(word in headers.get("Cache-Control", "") for word in ("no-cache", "no-store"))
            return pixels, ("Last-Modified" in headers or "ETag" in headers) and not fresh
        except urllib.error.HTTPError as error:
            error.close()
            lost = LoginRefused() if error.code == 401 else CameraLost(f"the server answered {error.code}")
        except InputError as error:
            lost = CameraLost(str(error).partition(". ")[0])
        except ValueError:  # urllib's word for a kind of login that it lacks
            lost = LoginRefused()
        except (OSError, http.client.HTTPException) as error:
            cause = getattr(error, "reason", error)
            lost = CameraLost(
                f"TLS failed; {TLS_ADVICE}"
                if isinstance(cause, ssl.SSLError)
                else camera.scrubbed(str(cause))
            )
        raise lost  # out here, so that it has no context with the address in it
