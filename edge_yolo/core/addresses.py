"""Passwords in addresses: taken from the environment, split off, and kept out of every message."""

import os
import re
from dataclasses import dataclass, field
from urllib.parse import quote, unquote

from edge_yolo.core.errors import InputError

SCHEME = re.compile(r"([A-Za-z][\w+.-]*)://")

_VARIABLE = re.compile(r"\$\$(?=\{)|\$\{([A-Za-z_]\w*)\}")
_HOST = re.compile(r"(\[[0-9A-Fa-f:.]+\]|[\w.-]+)(?::(\d{1,5}))?(?=[/?]|$)")
# Up to the last @, so that no punctuation in a password can end it early.
_USER_PART = re.compile(r"((?<!\S)(?=[\w.-]+:[^/\s]\S*@)|(?<=:/)/?)[^/:\n]*:(?!//| ).*@")
# As in ?pwd=x, /user=admin_password=x and GStreamer's user-pw="x".
_SECRET_SETTING = re.compile(
    r"""((?:pass(?:word|wd|phrase)?|loginpas|pwd?|token|secret|key|auth)\s*=\s*)"""
    r"""("(?:\\.|[^"\\])*"?|'[^']*'?|\S+?(?=&\w+=|\s|$))""",
    re.IGNORECASE,
)


def masked(text: str) -> str:
    """Any text, even a malformed URL, without what looks like a password."""
    return _SECRET_SETTING.sub(r"\1***", _USER_PART.sub(r"\1", text))


def expanded(text: str) -> str:
    """With each ${NAME} replaced by that environment variable. $${ stands for ${ itself."""
    user_parts = [found.span() for found in re.finditer(r"://\S*@", text)]

    def value(found: re.Match[str]) -> str:
        if not found[1]:
            return "$"
        if found[1] not in os.environ:
            raise InputError(f"the environment variable {found[1]} is not set.")
        in_user_part = any(start < found.start() < end for start, end in user_parts)
        return quote(os.environ[found[1]], safe="") if in_user_part else os.environ[found[1]]

    return _VARIABLE.sub(value, text)


@dataclass(frozen=True)
class Address:
    """A URL in parts. Only `public` may be shown."""

    scheme: str
    host: str  # an IPv6 address keeps its brackets
    port: int | None
    rest: str = field(repr=False)  # the path and query
    username: str = field(repr=False)
    password: str = field(repr=False)

    @classmethod
    def parse(cls, url: str, username: str | None = None, password: str | None = None) -> "Address":
        """A password in the URL may hold any punctuation; %XX in it is decoded. The arguments win over it."""
        scheme = SCHEME.match(url)
        if not scheme:
            raise InputError("This is not a URL. Write SCHEME://HOST:PORT/PATH.")
        user_part, _, place = url[scheme.end() :].rpartition("@")
        if re.match(r"[^:]*/", user_part):  # no user name has a slash, so this @ is in the path
            user_part, place = "", f"{user_part}@{place}"
        host = _HOST.match(place)
        if re.match(r"[^:]*:\d+/", user_part) or (
            re.search(r"@.*/", user_part) and not re.search("[:/]", place)
        ):
            raise InputError(
                f"{scheme[0]}...: it is unclear where the password ends. "
                "Write a / in the password as %2F, and an @ in the path as %40."
            )
        if not host or not 0 < int(host[2] or 1) < 2**16:
            raise InputError(
                f"{scheme[0]}...: the host or port cannot be read. Write {scheme[0]}HOST:PORT/PATH."
            )
        name, _, secret = user_part.partition(":")
        return cls(
            scheme[1].lower(),
            host[1],
            int(host[2]) if host[2] else None,
            place[host.end() :],
            unquote(name) if username is None else username,
            unquote(secret) if password is None else password,
        )

    @property
    def public(self) -> str:
        return masked(self.url(credentials=False))

    def url(self, credentials: bool) -> str:
        login = f"{quote(self.username, safe='')}:{quote(self.password, safe='')}@"
        place = f"{self.host}{f':{self.port}' if self.port else ''}{self.rest}"
        return f"{self.scheme}://{login if credentials and login != ':@' else ''}{place}"
