"""The live page, /status, /metrics and /healthz, served by aiohttp on a thread of its own."""

import asyncio
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.resources import files

from aiohttp import web
from aiohttp.typedefs import Handler

from edge_yolo.core.errors import InputError
from edge_yolo.core.log import log
from edge_yolo.service.page.access import Access
from edge_yolo.service.page.connections import Connections, server_log
from edge_yolo.service.page.dashboard import Dashboard
from edge_yolo.service.pictures import small_jpeg
from edge_yolo.service.sinks.sink import Sink, Site
from edge_yolo.streaming.result import Result

_FILES = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' blob: data:; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
_PICTURE_S = 1 / 15  # however many people watch, a camera's picture is drawn no more often than this


class PageSink(Sink):
    def __init__(self, access: Access) -> None:
        self._access, self._dashboard = access, Dashboard()
        self._thread: threading.Thread | None = None
        self._pictures: dict[int, tuple[Result, float, asyncio.Future[bytes]]] = {}

    def open(self, stopping: threading.Event) -> None:
        access = self._access
        family = socket.AF_INET6 if ":" in access.host else socket.AF_INET
        try:
            self._socket = socket.create_server((access.host, access.port), family=family)
        except OSError as error:
            raise InputError(
                f"The page cannot be served: {error.strerror}. Choose another address or port."
            ) from None

    def watch(self, site: Site) -> None:
        self._dashboard.watch(site)
        self._pictures = {}
        if self._thread:
            return
        self._loop, self._closing = asyncio.new_event_loop(), asyncio.Event()
        self._painter = ThreadPoolExecutor(1, "edge-yolo-draw")
        self._thread = threading.Thread(target=self._run, name="edge-yolo-page", daemon=True)
        self._thread.start()
        host = f"[{self._access.host}]" if ":" in self._access.host else self._access.host
        log.info("the page is at http://%s:%d/", host, self._socket.getsockname()[1])

    def add(self, result: Result) -> None:
        self._dashboard.add(result)

    def close(self) -> None:
        thread, self._thread = self._thread, None
        if thread:
            self._loop.call_soon_threadsafe(self._closing.set)
            thread.join(0.3)
            self._painter.shutdown(wait=False, cancel_futures=True)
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
            response = refusal if (refusal := self._refusal(request)) is not None else await handler(request)
            response.headers.update(_HEADERS)
            return response

        app = web.Application(middlewares=[guard])
        app.add_routes([web.get(route, self._file) for route in _FILES])
        app.add_routes([web.get("/status", self._status), web.get("/metrics", self._metrics)])
        app.add_routes(
            [web.get("/healthz", self._health), web.get(r"/cameras/{number:\d{1,4}}.jpg", self._picture)]
        )
        runner = web.AppRunner(app, access_log=None, logger=server_log, shutdown_timeout=0.1)
        await runner.setup()
        assert runner.server
        serving = asyncio.gather(connections.accept(self._socket, runner.server), connections.close_idle())
        await self._closing.wait()
        serving.cancel()
        with suppress(asyncio.CancelledError):
            await serving
        self._socket.close()
        await runner.cleanup()

    def _refusal(self, request: web.Request) -> web.Response | None:
        if not self._access.knows_host(request.headers.get("Host", "")):
            return web.Response(
                status=403, text="Unknown host name. Add it to serve's hosts in the pipeline file.\n"
            )
        if not self._access.admits(request.headers.get("Authorization", "")):
            challenge = {"WWW-Authenticate": 'Basic realm="edge-yolo", charset="UTF-8"'}
            return web.Response(status=401, headers=challenge, text="Give the token as the password.\n")
        return None

    async def _file(self, request: web.Request) -> web.Response:
        name, kind = _FILES[request.path]
        return web.Response(
            text=(files("edge_yolo.service.page") / name).read_text("utf-8"), content_type=kind
        )

    async def _status(self, request: web.Request) -> web.Response:
        return web.json_response(self._dashboard.status())

    async def _metrics(self, request: web.Request) -> web.Response:
        return web.Response(
            body=self._dashboard.metrics(),
            headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"},
        )

    async def _health(self, request: web.Request) -> web.Response:
        health = self._dashboard.health()
        return web.json_response(health, status=200 if health["ok"] else 503)

    async def _picture(self, request: web.Request) -> web.Response:
        """Nothing is drawn or encoded until someone asks."""
        number = int(request.match_info["number"])
        if number >= len(self._dashboard.panels):
            return web.Response(status=404, text="There is no such camera.\n")
        panel, now_s = self._dashboard.panels[number], time.monotonic()
        result, kept = panel.newest, self._pictures.get(number)
        if result is None or panel.feed.state == "down":
            return web.Response(status=503, text="This camera has no picture now.\n")
        if not kept or (kept[0] is not result and kept[2].done() and now_s - kept[1] >= _PICTURE_S):
            kept = self._pictures[number] = (
                result,
                now_s,
                self._loop.run_in_executor(self._painter, _jpeg, result),
            )
        return web.Response(body=await asyncio.shield(kept[2]), content_type="image/jpeg")


def _jpeg(result: Result) -> bytes:
    return small_jpeg(result.draw())
