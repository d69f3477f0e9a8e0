"""Passwords in addresses: taken from the environment, split off, and kept out of every message."""

import os
import re
from dataclasses import dataclass, field
from urllib.parse import quote, unquote

from edge_yolo.core.errors import InputError
from edge_yolo.core.masking import fingerprinted, masked, masked_path, masked_pipeline, shown

__all__ = ["SCHEME", "Address", "expanded", "masked", "pipeline_name", "shown"]

SCHEME = re.compile(r"([A-Za-z][\w+.-]*)://")

_VARIABLE = re.compile(r"\$\$(?=\{)|\$\{([A-Za-z_]\w*)\}")
_HOST = re.compile(r"(\[[0-9A-Fa-f:.]+\]|[\w.-]+)(?::(\d{1,5}))?(?=[/?]|$)")
_PAST_THE_HOST = re.compile(r"(\[.*\]|[^:@]*)[/?]")  # no user name has a slash or a question mark

# For each text that `expanded` made, the values that it put into a URL's path or query, or a pipeline.
_from_environment: dict[str, list[str]] = {}


def expanded(text: str) -> str:
    """With each ${NAME} replaced by that environment variable, quoted for where it stands. $${ is ${."""
    done, at, hidden = "", 0, []
    for found in _VARIABLE.finditer(text):
        done, at = done + text[at : found.start()], found.end()
        if not found[1]:
            done += "$"
        elif found[1] not in os.environ:
            raise InputError(f"the environment variable {found[1]} is not set.")
        else:
            value, hide = _quoted(os.environ[found[1]], done, text[at:])
            done += value
            hidden += [value] if hide and value else []
    done += text[at:]
    if hidden:
        _from_environment[done.strip()] = hidden
    return done


def _quoted(value: str, before: str, after: str) -> tuple[str, bool]:
    """The value as it must be written between these two, and whether to hide it there."""
    if before.lstrip().lower().startswith("gst://"):
        setting = re.search(r"""[\w-]\s*=\s*("[^"]*|(?:\\.|[^\s"])*)$""", before)
        if not setting:
            return value, False
        if "://" in setting[1]:
            return _quoted(value, setting[1].lstrip("\"'"), after)
        escaped = re.sub(r"""[\s"'\\!]""", r"\\\g<0>", value)
        # Outside quotes, GStreamer reads on past a final backslash, however it is escaped.
        whole = not setting[1] and not after[:1].strip() and escaped != value
        return f'"{escaped}"' if whole else escaped, "://" not in value
    if not (scheme := SCHEME.match(before.lstrip())):
        return value, False
    place = before.lstrip()[scheme.end() :]
    if re.match(r"\S*@", after) and not _PAST_THE_HOST.match(place):
        return quote(os.fsencode(value), safe=""), False
    place = place.rpartition("@")[2] if not _PAST_THE_HOST.match(place) else place
    if "?" in place:  # a value, or else whole settings
        return quote(os.fsencode(value), safe="" if "=" in re.split("[?&]", place)[-1] else "=&%"), True
    return (quote(os.fsencode(value), safe="/=,:"), True) if "/" in place else (value, False)


def pipeline_name(source: str) -> str:
    """What may be shown of gst://PIPELINE."""
    public = masked_pipeline(source[len("gst://") :].strip(), _from_environment.get(source, ()))
    return fingerprinted(f"gst://{public}", source)


@dataclass(frozen=True)
class Address:
    """A URL in parts. Only `public` may be shown."""

    scheme: str
    host: str  # an IPv6 address keeps its brackets
    port: int | None
    rest: str = field(repr=False)  # the path and query
    username: str = field(repr=False)
    password: str = field(repr=False)
    hidden: tuple[str, ...] = field(default=(), repr=False)  # parts of `rest` that came from the environment

    @classmethod
    def parse(cls, url: str, username: str | None = None, password: str | None = None) -> "Address":
        """A password in the URL may hold any punctuation; %XX in it is decoded. The arguments win over it."""
        scheme = SCHEME.match(url)
        if not scheme:
            raise InputError("This is not a URL. Write SCHEME://HOST:PORT/PATH.")
        user_part, _, place = url[scheme.end() :].rpartition("@")
        if _PAST_THE_HOST.match(user_part):  # this @ is in the path or the query
            user_part, place = "", f"{user_part}@{place}"
        host = _HOST.match(place)
        if re.match(r"[^:]*:\d+(/|\?.*=)", user_part) or (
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
            tuple(_from_environment.get(url, ())),
        )

    @property
    def public(self) -> str:
        whole = self.url(credentials=False)
        return fingerprinted(whole.removesuffix(self.rest) + masked_path(self.rest, self.hidden), whole)

    def url(self, credentials: bool) -> str:
        login = f"{quote(self.username, safe='')}:{quote(self.password, safe='')}@"
        place = f"{self.host}{f':{self.port}' if self.port else ''}{self.rest}"
        return f"{self.scheme}://{login if credentials and login != ':@' else ''}{place}"
