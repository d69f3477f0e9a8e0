"""Accepting the page's connections, with a cap and a time limit, which aiohttp's own sites lack.

Without them, silent clients use up the descriptors that cameras and recordings need.
"""

import asyncio
import logging
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from aiohttp import web
from aiohttp.http import HttpProcessingError

MAX_CONNECTIONS = 100
IDLE_S = 10.0
_UNREAD_MS = 30_000  # the system ends a connection whose peer takes nothing for this long

# aiohttp logs a traceback for each request that is not HTTP, such as a port scanner's.
server_log = logging.getLogger("aiohttp.server.edge_yolo")
server_log.addFilter(
    lambda record: not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))
)


class Connections:
    def __init__(self) -> None:
        self._idle_since_s: dict[Any, float] = {}  # by transport; infinite while it is being answered

    async def accept(self, listener: socket.socket, protocol: Callable[[], asyncio.Protocol]) -> None:
        """Until it is cancelled. At the cap, the connection that has been silent longest gives way."""
        loop = asyncio.get_running_loop()
        listener.setblocking(False)
        while True:
            try:
                connection, _ = await loop.sock_accept(listener)
            except OSError:  # out of descriptors
                await asyncio.sleep(0.1)
                continue
            self._forget_closed()
            if len(self._idle_since_s) >= MAX_CONNECTIONS:
                min(self._idle_since_s, key=self._idle_since_s.__getitem__).abort()
            with suppress(OSError):
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _UNREAD_MS)
                transport, _ = await loop.connect_accepted_socket(protocol, connection)
                self._idle_since_s.setdefault(transport, time.monotonic())

    async def close_idle(self) -> None:
        """Until it is cancelled."""
        while True:
            await asyncio.sleep(IDLE_S / 10)
            self._forget_closed()
            for transport, since_s in self._idle_since_s.items():
                if time.monotonic() - since_s > IDLE_S and not transport.get_write_buffer_size():
                    transport.abort()

    def answering(self, request: web.Request) -> None:
        """Call this from the request's handler, whose task lasts until the response is written."""
        if (transport := request.transport) and (task := asyncio.current_task()):
            self._idle_since_s[transport] = float("inf")
            task.add_done_callback(lambda _: self._idle_since_s.update({transport: time.monotonic()}))

    def _forget_closed(self) -> None:
        self._idle_since_s = {
            at: since_s for at, since_s in self._idle_since_s.items() if not at.is_closing()
        }
