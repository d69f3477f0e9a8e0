"""Where the page listens, and who may see it."""

import base64
import hmac
import ipaddress
import os
import re
import socket
from collections.abc import Sequence
from dataclasses import dataclass, field

from edge_yolo.core.errors import InputError

TOKEN_VARIABLE = "EDGE_YOLO_TOKEN"

_SHORTEST_TOKEN = 8


@dataclass(frozen=True)
class Access:
    host: str
    port: int
    token: str | None = field(repr=False)
    names: frozenset[str]

    @classmethod
    def parse(cls, address: str, token: str | None = None, hosts: Sequence[str] = ()) -> "Access":
        """`address` is [HOST:]PORT. `hosts` are more names by which browsers reach this machine."""
        found = re.fullmatch(r"(?:(\[[\da-fA-F:.]+\]|[\w.-]+):)?(\d{1,5})", address.strip())
        if not found or int(found[2]) >= 2**16:
            raise InputError(f"{address!r} is no address to serve on. Write PORT or HOST:PORT, as in 8080.")
        host, token = (found[1] or "127.0.0.1").strip("[]"), token or os.environ.get(TOKEN_VARIABLE) or None
        if not _is_loopback(host) and not token:
            raise InputError(
                f"Serving on {host} would show the cameras to the network, so it needs a token. "
                f"Set {TOKEN_VARIABLE}, for example to the output of: openssl rand -hex 16"
            )
        if token and len(token) < _SHORTEST_TOKEN:
            raise InputError(
                f"The page's token is easy to guess. Give it {_SHORTEST_TOKEN} characters or more."
            )
        own = () if _is_loopback(host) else (socket.gethostname(), f"{socket.gethostname()}.local")
        return cls(host, int(found[2]), token, frozenset(map(str.lower, (host, *own, *hosts))))

    def knows_host(self, header: str) -> bool:
        """Another site can point a name of its own at this machine, and read the page through a browser."""
        name = re.sub(r":\d+$", "", header).strip("[]").lower()
        # Behind NAT, the number that browsers use is not one of ours; no site can pose as a number.
        by_number = not _is_loopback(self.host) and _as_number(name) is not None
        return by_number or _is_loopback(name) or name in self.names

    def admits(self, authorization: str) -> bool:
        """The token as a bearer token, or as the password that a browser asks for."""
        if not self.token:
            return True
        scheme, _, given = authorization.partition(" ")
        try:
            basic = scheme.lower() == "basic"
            offered = base64.b64decode(given).partition(b":")[2] if basic else os.fsencode(given)
        except ValueError:
            return False
        return hmac.compare_digest(offered, os.fsencode(self.token))


def _as_number(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def _is_loopback(host: str) -> bool:
    number = _as_number(host)
    return number.is_loopback if number else host == "localhost"
