"""The live page, /status, /metrics and /healthz, served by aiohttp on a thread of its own."""

import asyncio
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.resources import files
from pathlib import PurePath

from aiohttp import web
from aiohttp.typedefs import Handler

from edge_yolo.core.errors import InputError
from edge_yolo.core.log import log
from edge_yolo.service.page.access import Access
from edge_yolo.service.page.camera_routes import CameraRoutes
from edge_yolo.service.page.connections import Connections, server_log
from edge_yolo.service.page.dashboard import Dashboard
from edge_yolo.service.page.event_routes import EventRoutes
from edge_yolo.service.page.metrics import Metrics
from edge_yolo.service.page.queries import compressed
from edge_yolo.service.sinks.sink import Sink, Site
from edge_yolo.streaming.result import Result

_FILES = {f"/{file.name}": file for file in (files("edge_yolo.service.page") / "static").iterdir()}
_FILES["/"] = _FILES.pop("/index.html")
_FILE_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' blob: data:; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
_FOLLOW_S = 1.0
_FAREWELL_S = 0.15  # for a page that is between two requests when the run ends


class PageSink(Sink):
    def __init__(self, access: Access) -> None:
        self._access, self._dashboard = access, Dashboard()
        self._thread: threading.Thread | None = None
        self._metrics = Metrics(self._dashboard.status)
        self._ending: str | None = None
        self._followed_s = float("-inf")

    def open(self, stopping: threading.Event) -> None:
        access, self._stopping = self._access, stopping
        family = socket.AF_INET6 if ":" in access.host else socket.AF_INET
        try:
            self._socket = socket.create_server((access.host, access.port), family=family)
        except OSError as error:
            raise InputError(
                f"The page cannot be served: {error.strerror}. Choose another address or port."
            ) from None

    def watch(self, site: Site) -> None:
        self._dashboard.watch(site)
        self._metrics.watch(self._dashboard.panels)
        if self._thread:
            return
        self._loop, self._closing = asyncio.new_event_loop(), asyncio.Event()
        self._painter = ThreadPoolExecutor(1, "edge-yolo-draw")
        self._reader = ThreadPoolExecutor(1, "edge-yolo-history")
        self._thread = threading.Thread(target=self._run, name="edge-yolo-page", daemon=True)
        self._thread.start()
        host = f"[{self._access.host}]" if ":" in self._access.host else self._access.host
        log.info("the page is at http://%s:%d/", host, self._socket.getsockname()[1])

    def add(self, result: Result) -> None:
        self._dashboard.add(result)
        self._metrics.add(result)

    def drain(self) -> None:
        self._ending = "finished"

    def close(self) -> None:
        thread, self._thread = self._thread, None
        if thread:
            self._ending = self._ending or ("stopped" if self._stopping.is_set() else "changed")
            self._loop.call_soon_threadsafe(self._closing.set)
            thread.join(0.3 + _FAREWELL_S)
            for workers in (self._painter, self._reader):
                workers.shutdown(wait=False, cancel_futures=True)
        else:
            self._socket.close()

    def _run(self) -> None:
        self._loop.run_until_complete(self._serve())
        self._loop.close()

    async def _serve(self) -> None:
        connections = Connections()

        @web.middleware
        async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
            connections.answering(request)
            return refusal if (refusal := self._refusal(request)) is not None else await handler(request)

        async def add_headers(request: web.Request, response: web.StreamResponse) -> None:
            response.headers.update(_HEADERS)

        app = web.Application(middlewares=[guard])
        app.on_response_prepare.append(add_headers)
        app.add_routes([web.get(route, self._file) for route in _FILES])
        app.add_routes([web.get("/status", self._status), web.get("/healthz", self._health)])
        app.add_routes([web.get("/metrics", self._prometheus)])
        app.add_routes(CameraRoutes(self._dashboard, self._painter).routes)
        app.add_routes(EventRoutes(self._dashboard, self._reader).routes)
        runner = web.AppRunner(app, access_log=None, logger=server_log, shutdown_timeout=0.1)
        await runner.setup()
        assert runner.server
        serving = asyncio.gather(connections.accept(self._socket, runner.server), connections.close_idle())
        await self._closing.wait()
        serving.cancel()
        with suppress(asyncio.CancelledError):
            await serving
        self._socket.close()
        if self._loop.time() - self._followed_s < 2 * _FOLLOW_S:
            await asyncio.sleep(_FAREWELL_S)
        await runner.cleanup()

    def _refusal(self, request: web.Request) -> web.Response | None:
        if not self._access.knows_host(request.headers.get("Host", "")):
            return web.Response(
                status=403, text="Unknown host name. Add it to serve's hosts in the pipeline file.\n"
            )
        if not self._access.admits(given := request.headers.get("Authorization", "")):
            # A challenge would hold up the page's script, which is to say that the token has changed.
            outdated = given and "X-Requested-With" in request.headers
            challenge = {} if outdated else {"WWW-Authenticate": 'Basic realm="edge-yolo", charset="UTF-8"'}
            return web.Response(status=401, headers=challenge, text="Give the token as the password.\n")
        return None

    async def _file(self, request: web.Request) -> web.Response:
        file = _FILES[request.path]
        kind = _FILE_TYPES[PurePath(file.name).suffix]
        return compressed(web.Response(text=file.read_text("utf-8"), content_type=kind))

    async def _status(self, request: web.Request) -> web.Response:
        """With `follow`, it answers in a second, or as the run ends. So a page hears why it is left alone."""
        if "follow" in request.query:
            self._followed_s = self._loop.time()
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._closing.wait(), _FOLLOW_S)
        return compressed(web.json_response(self._dashboard.status() | {"ending": self._ending}))

    async def _prometheus(self, request: web.Request) -> web.Response:
        return web.Response(
            body=self._metrics.text(), headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
        )

    async def _health(self, request: web.Request) -> web.Response:
        health = self._dashboard.health()
        return web.json_response(health, status=200 if health["ok"] else 503)
