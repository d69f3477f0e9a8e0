"""Passwords in addresses: taken from the environment, split off, and kept out of every message.

What may be shown of an address is the parts that are known to be harmless, and *** for the rest.
"""

import hmac
import os
import re
import secrets
import tempfile
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from urllib.parse import quote, unquote

import platformdirs

from edge_yolo.core.errors import InputError
from edge_yolo.core.log import log

MASK = "***"

_MASKED = re.compile(r"\*\*\*(?:[0-9a-f]{8})?")
# Settings, of a URL or of a GStreamer element, that choose a stream or shape it.
_HARMLESS_SETTINGS = re.compile(
    r"action|bitrate|cam(era)?|ch(annel|n)?|codec|compression|flip|format|fps|framerate|height|mode|profile|"
    r"proto(cols)?|quality|rate|res(olution)?|seed|size|src|stream(type)?|subtype|transport|type|unicast|"
    r"videocodec|width|bl-output|caps|device|disable-dpb|do-timestamp|drop|dump|flip-method|io-mode|is-live|"
    r"latency|leaky|loop|max(-size)?-buffers|mjpeg|name|num-buffers|pattern|port|sensor-(id|mode)|sync",
    re.IGNORECASE,
)
_TOKEN = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[0-9]+|.", re.DOTALL)
_WORD = re.compile(r"[0-9]{1,4}|[a-z]{1,2}|(?=.*[aeiouy])(?!.*[^aeiouy]{5})[A-Za-z][a-z]{1,11}")
_ABBREVIATION = re.compile(
    r"avc|cctv|dvr|h|hd|hls|html?|id|isapi|m?jpe?g|mkv|mpg|nph|nvidia|nvr|onvif|path|php|png|psia|ptz|rt(s?p)?|"
    r"sdp",
    re.IGNORECASE,
)
_MOST_TOKENS, _MOST_TOKENS_IN_A_ROW = 7, 3

# Up to the last @, so that no punctuation in a password can end it early.
_LOGIN = re.compile(
    r"(?:(?<=//)|(?<=:/)(?!/))[^/:\n]*:(?!//| ).*@"
    r"|(?<![\w.-])(?=[\w.-]+:[^/\s]\S*@).*@"
    r"|(?<=//)[^/?\s]*@"
)
_URL = re.compile(
    r"""\b((?:https?|mqtts?|rt[ms]ps?|srt|wss?)[:;]?//?[^\s/?#]+)(\S*?)(?=[.,:;)'"]*(?:\s|$))""", re.I
)
_QUERY = re.compile(r"""\?[^\s=]*=\S*?(?=[.,:;)'"]*(?:\s|$))""")
_VALUE = r"""(?:"(?:\\.|[^"\\])*"?|'[^']*'?|\\.|\S)*"""
_PROPERTY = re.compile(rf"(?<=\s)([\w:-]+)\s*=\s*({_VALUE})")
_PIPELINE_WORD = re.compile(rf"!|([\w:-]+)\s*=\s*({_VALUE})|[\w-]+/[^\s!]*|[^\s!]+")


def masked(text: str) -> str:
    """Free text, such as a library's message or a traceback, with each address in it masked."""
    text = _URL.sub(lambda url: url[1] + masked_path(url[2]), _LOGIN.sub("", text))
    text = _QUERY.sub(lambda query: masked_path(query[0]), text)
    return re.sub(
        r"gst://.*|.* ! .*", lambda line: _PROPERTY.sub(lambda p: _property(p[1], p[2]), line[0]), text
    )


def shown(word: str) -> str:
    """One source as the user wrote it, which may be a path, or a URL however mistyped."""
    word = re.sub(r"(?s)[^/:]*:(?!/).*@", "", _LOGIN.sub("", word))
    if url := re.fullmatch(r"(?s)(\s*\w+(?:[:;]/+|//+)[^/?#]*|\d+(?:\.\d+){3}(?::\d+)?(?=/))(.*)", word):
        return url[1] + masked_path(url[2])
    return re.sub(r"(?s)\?.*=.*", lambda query: masked_path(query[0]), word)


def masked_path(rest: str, hidden: Collection[str] = ()) -> str:
    """All that follows a URL's host. A part that holds any of `hidden` is masked however it looks."""
    for value in sorted(hidden, key=len, reverse=True):
        rest = rest.replace(value, "\0")
    path, mark, query = rest.partition("?")
    parts = path.split("/")
    # A setting in the path may hold a slash, so nothing after it is trusted.
    end = next((at for at, part in enumerate(parts) if "=" in part and not _is_harmless(part)), len(parts))
    kept = [part if _is_plain(part) or _is_harmless(part) else MASK for part in parts[:end]]
    entries = query.split("&") if query else []
    settings = [entry for entry in entries if _is_harmless(entry)]
    settings += [MASK] * (len(settings) < len(entries))
    return "/".join(kept + [MASK] * (end < len(parts))) + mark + "&".join(settings)


def _masked_pipeline(pipeline: str, hidden: Collection[str] = ()) -> str:
    """A GStreamer pipeline's elements, caps and harmless properties."""
    for value in sorted(hidden, key=len, reverse=True):
        pipeline = pipeline.replace(value, MASK)
    at_element = True

    def public(word: re.Match[str]) -> str:
        nonlocal at_element
        named, at_element = at_element, word[0] == "!" or (at_element and word[0].endswith(","))
        if word[1] and not named:
            return _property(word[1], word[2])
        return masked(word[0]) if named or at_element or word[0].endswith(".") else MASK

    return _PIPELINE_WORD.sub(public, pipeline)


def _fingerprinted(public: str, whole: str) -> str:
    """`public` with a tag at its first mask, so that two addresses that it stands for are told apart.

    The tag is keyed with a secret of this machine's, so a guess at the address cannot be tested against it.
    """
    if MASK not in public:
        return public
    tag = hmac.digest(_fingerprint_key(), os.fsencode(whole), "sha256")[:4].hex()
    return public.replace(MASK, MASK + tag, 1)


def _is_plain(text: str) -> bool:
    """A few words and short numbers, as in h264Preview_01_main. Keys and signatures do not look so."""
    rows = [_TOKEN.findall(part) for part in re.split(r"[-_.]", text.removesuffix(".m3u8"))]
    tokens = [token for row in rows for token in row]
    return (
        len(tokens) <= _MOST_TOKENS
        and max(map(len, rows)) <= _MOST_TOKENS_IN_A_ROW
        and all(_WORD.fullmatch(token) or _ABBREVIATION.fullmatch(token) for token in tokens)
    )


def _is_harmless(setting: str) -> bool:
    key, equals, value = setting.partition("=")
    return bool(
        _MASKED.fullmatch(setting) or (equals and _HARMLESS_SETTINGS.fullmatch(key) and _is_plain(value))
    )


def _property(key: str, value: str) -> str:
    if key in ("location", "uri"):
        quote = value[0] if value[:1] in ("'", '"') else ""
        return f"{key}={quote}{shown(value.strip(quote))}{quote}"
    return f"{key}={value if _HARMLESS_SETTINGS.fullmatch(key) or _MASKED.match(value) else MASK}"


@cache
def _fingerprint_key() -> bytes:
    # systemd names a service's own folders in STATE_DIRECTORY.
    own = os.environ.get("STATE_DIRECTORY", "").partition(":")[0]
    folder = own or platformdirs.user_state_dir("edge-yolo")
    path, key = Path(folder, "camera-names.key"), secrets.token_bytes(32)
    try:
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=folder, buffering=0) as scratch, suppress(FileExistsError):
                scratch.write(key)
                os.fsync(scratch.fileno())
                os.link(scratch.name, path)  # of two processes, the first wins
        if len(stored := path.read_bytes()) == len(key):
            return stored
        cause = "it is damaged, so delete it"
    except OSError as error:
        cause = str(error.strerror)
    log.warning("%s: %s. Until that is mended, masked camera names change with each run.", path, cause)
    return key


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
    public = _masked_pipeline(source[len("gst://") :].strip(), _from_environment.get(source, ()))
    return _fingerprinted(f"gst://{public}", source)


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
        return _fingerprinted(whole.removesuffix(self.rest) + masked_path(self.rest, self.hidden), whole)

    def url(self, credentials: bool) -> str:
        login = f"{quote(self.username, safe='')}:{quote(self.password, safe='')}@"
        place = f"{self.host}{f':{self.port}' if self.port else ''}{self.rest}"
        return f"{self.scheme}://{login if credentials and login != ':@' else ''}{place}"
