"""Each camera's picture and layout. No pixel is fetched, drawn or encoded until someone asks."""

import asyncio
import time
from concurrent.futures import Executor
from dataclasses import replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

import msgspec
from aiohttp import web

from edge_yolo.media.images import small_jpeg
from edge_yolo.service.page.dashboard import Dashboard
from edge_yolo.service.page.panel import Newest, Panel
from edge_yolo.service.page.queries import query_of
from edge_yolo.service.sinks.footage import drawn
from edge_yolo.streaming.result import Result

_PICTURE_S = 1 / 15  # however many people watch, a picture of one size is drawn no more often than this
# JPEG quality by the longest side. There are few sizes, so that viewers share pictures.
_QUALITIES = {192: 45, 256: 50, 352: 55, 480: 65, 640: 75, 960: 80, 1280: 82, 1920: 82}
_USUAL_SIDE = 1280
_LEAST_DRAWN_SIDE = 480  # on a smaller picture, the labels would hide the objects


class _Query(msgspec.Struct):
    camera: str
    side: int = _USUAL_SIDE
    plain: bool = False  # without zones and lines, which the editor draws itself
    unless: str = ""  # the tag of the picture that the client has


class _Picture(NamedTuple):
    number: int
    taken_s: float
    drawn_s: float
    jpeg: "asyncio.Future[bytes]"


class CameraRoutes:
    def __init__(self, dashboard: Dashboard, painter: Executor) -> None:
        self._dashboard, self._painter = dashboard, painter
        self._pictures: WeakKeyDictionary[Panel, dict[tuple[int, bool], _Picture]] = WeakKeyDictionary()
        self.routes = [
            web.get("/picture", self._by_name),
            web.get(r"/cameras/{number:\d{1,4}}.jpg", self._by_position),
            web.get("/layout", self._layout),
        ]

    async def _layout(self, request: web.Request) -> web.Response:
        return web.json_response(self._panel(query_of(request, _Query).camera).layout())

    async def _by_name(self, request: web.Request) -> web.Response:
        query = query_of(request, _Query)
        side = min(_QUALITIES, key=lambda side: abs(side - query.side))
        return await self._answer(self._panel(query.camera), side, query.plain, query.unless)

    async def _by_position(self, request: web.Request) -> web.Response:
        number = int(request.match_info["number"])
        panel = self._panel(dict(enumerate(self._dashboard.panels)).get(number))
        if panel.feed.state == "down":
            raise _no_picture()
        return await self._answer(panel, _USUAL_SIDE)

    def _panel(self, name: str | None) -> Panel:
        if panel := self._dashboard.panels.get(name or ""):
            return panel
        raise web.HTTPNotFound(text="There is no such camera.\n")

    async def _answer(self, panel: Panel, side: int, plain: bool = False, unless: str = "") -> web.Response:
        if (newest := panel.newest) is None:
            raise _no_picture()
        picture = self._picture(panel, newest, side, plain)
        tag = f"{panel.id}-{picture.number}-{side}-{plain:d}"
        if tag == unless:
            return web.Response(status=204)
        headers = {"Picture-Tag": tag, "Picture-Age": f"{time.monotonic() - picture.taken_s:.3f}"}
        return web.Response(
            body=await asyncio.shield(picture.jpeg), content_type="image/jpeg", headers=headers
        )

    def _picture(self, panel: Panel, newest: Newest, side: int, plain: bool) -> _Picture:
        pictures, now_s = self._pictures.setdefault(panel, {}), time.monotonic()
        kept = pictures.get((side, plain))
        if not kept or (
            kept.number != newest.number and kept.jpeg.done() and now_s - kept.drawn_s >= _PICTURE_S
        ):
            result = replace(newest.result, overlays=()) if plain else newest.result
            jpeg = asyncio.get_running_loop().run_in_executor(self._painter, _jpeg, result, side)
            kept = pictures[side, plain] = _Picture(newest.number, newest.taken_s, now_s, jpeg)
        return kept


def _no_picture() -> web.HTTPException:
    return web.HTTPServiceUnavailable(text="This camera has no picture now.\n")


def _jpeg(result: Result, side: int) -> bytes:
    scale = min(max(side, _LEAST_DRAWN_SIDE) / max(result.frame.size), 1)
    height, width = (max(round(length * scale), 1) for length in result.frame.size)
    return small_jpeg(drawn(result, (height, width)), side, _QUALITIES[side])
