"""Events, their counts by hour, and their snapshots and clips."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import Executor
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import cv2
import msgspec
from aiohttp import web

from edge_yolo.core.errors import InputError
from edge_yolo.media.images import small_jpeg
from edge_yolo.service.events.database import Filter
from edge_yolo.service.page.dashboard import Dashboard
from edge_yolo.service.page.queries import UnixTime, compressed, query_of

_Answer = TypeVar("_Answer")
_Pixel = Annotated[float, msgspec.Meta(ge=0, le=1e5)]

_HOURS, _HOUR_S = 24, 3600
_THUMBNAIL_SIDE, _THUMBNAIL_QUALITY = 128, 70
_SURROUNDINGS = 1.4  # a thumbnail's side, over its object's


class _Choice(msgspec.Struct):
    camera: str | None = None
    label: str | None = None


class _ListQuery(_Choice):
    since: UnixTime | None = None
    until: UnixTime | None = None
    before: str | None = None
    limit: Annotated[int, msgspec.Meta(ge=1, le=500)] = 50


class _HoursQuery(_Choice):
    days_ago: Annotated[int, msgspec.Meta(ge=0, le=10_000)] = 0
    utc_offset_s: Annotated[int, msgspec.Meta(ge=-86400, le=86400)] = 0


class _Box(msgspec.Struct):
    left: _Pixel
    top: _Pixel
    right: _Pixel
    bottom: _Pixel


class EventRoutes:
    def __init__(self, dashboard: Dashboard, reader: Executor) -> None:
        self._dashboard, self._reader = dashboard, reader
        self.routes = [
            web.get("/events", self._list),
            web.get("/events/hours", self._hours),
            web.get("/events/{id}/snapshot.jpg", self._snapshot),
            web.get("/events/{id}/thumbnail.jpg", self._thumbnail),
            web.get("/events/{id}/clip.mp4", self._clip),
        ]

    async def _list(self, request: web.Request) -> web.Response:
        query, events = query_of(request, _ListQuery), self._dashboard.events
        which = Filter(query.camera, query.label, query.since, query.until)
        found = await self._read(lambda: events.newest(which, query.limit, query.before))
        return compressed(web.json_response({"events": found}))

    async def _hours(self, request: web.Request) -> web.Response:
        """The hours end with the board's present one, whatever the browser's clock says."""
        query, events, now = query_of(request, _HoursQuery), self._dashboard.events, int(time.time())
        until = now - (now + query.utc_offset_s) % _HOUR_S + _HOUR_S * (1 - _HOURS * query.days_ago)
        which = Filter(query.camera, query.label, until - _HOURS * _HOUR_S, until)

        def answer() -> dict[str, Any]:
            counts = [count._asdict() for count in events.counts_by_hour(which, query.utc_offset_s)]
            choices = {"cameras": events.cameras(), "labels": events.labels()}
            return {"since": which.since, "until": until, "counts": counts, **choices}

        return compressed(web.json_response(await self._read(answer)))

    async def _snapshot(self, request: web.Request) -> web.FileResponse:
        return web.FileResponse(await self._file(request, "snapshot"))

    async def _clip(self, request: web.Request) -> web.FileResponse:
        return web.FileResponse(await self._file(request, "clip"))

    async def _thumbnail(self, request: web.Request) -> web.Response:
        box, path = query_of(request, _Box), await self._file(request, "snapshot")
        return web.Response(body=await self._read(lambda: _thumbnail(path, box)), content_type="image/jpeg")

    async def _file(self, request: web.Request, kind: Literal["snapshot", "clip"]) -> Path:
        events = self._dashboard.events
        if path := await self._read(lambda: events.media(request.match_info["id"], kind)):
            return path
        raise web.HTTPNotFound(text=f"This event has no {kind}.\n")

    async def _read(self, action: Callable[[], _Answer]) -> _Answer:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._reader, action)
        except InputError as error:
            raise web.HTTPServiceUnavailable(text=f"{error}\n") from None


def _thumbnail(snapshot: Path, box: _Box) -> bytes:
    """A square around the object, since one camera's whole pictures look alike when they are small."""
    picture: Any = cv2.imread(str(snapshot))
    if picture is None:
        raise InputError("This event's snapshot cannot be read.")
    height, width = picture.shape[:2]
    wanted = _SURROUNDINGS * max(box.right - box.left, box.bottom - box.top)
    side = min(max(round(wanted), _THUMBNAIL_SIDE), height, width)
    left = min(max(round((box.left + box.right - side) / 2), 0), width - side)
    top = min(max(round((box.top + box.bottom - side) / 2), 0), height - side)
    return small_jpeg(picture[top : top + side, left : left + side], _THUMBNAIL_SIDE, _THUMBNAIL_QUALITY)
