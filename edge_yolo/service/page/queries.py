"""Reading a request's parameters, and answering with JSON."""

from typing import Annotated, TypeVar

import msgspec
from aiohttp import web

_Query = TypeVar("_Query", bound=msgspec.Struct)

UnixTime = Annotated[float, msgspec.Meta(ge=0, le=1e11)]


def query_of(request: web.Request, kind: type[_Query]) -> _Query:
    try:
        return msgspec.convert(dict(request.query), kind, strict=False)
    except msgspec.ValidationError as error:
        raise web.HTTPBadRequest(text=f"{error}\n") from None


def compressed(response: web.Response) -> web.Response:
    """For the clients that ask for it. On a slow link, text would otherwise crowd out the pictures."""
    response.enable_compression()
    return response
