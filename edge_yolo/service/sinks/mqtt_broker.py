"""A broker's URL and keys."""

import socket
import ssl
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote

from edge_yolo.core.addresses import Address
from edge_yolo.core.errors import InputError

_PORTS = {"mqtt": 1883, "mqtts": 8883}
_OPTIONS = ("device", "ca", "cert", "key")


class Broker(NamedTuple):
    address: Address
    topic: str  # PREFIX/DEVICE
    tls: ssl.SSLContext | None

    def __str__(self) -> str:
        return f"{self.address.scheme}://{self.address.host}"

    @property
    def endpoint(self) -> tuple[str, int]:
        return self.address.host.strip("[]"), self.address.port or _PORTS[self.address.scheme]

    @classmethod
    def parse(
        cls, url: str, username: str | None = None, password: str | None = None, **given: str | None
    ) -> "Broker":
        """mqtt[s]://USER:PASSWORD@HOST:PORT/PREFIX?device=&ca=&cert=&key=. The arguments win over the URL."""
        if url.partition("://")[0].lower() not in _PORTS:
            raise InputError("The MQTT broker must be written mqtt://HOST[:PORT], or mqtts:// for TLS.")
        address = Address.parse(url, username, password)
        path, _, query = address.rest.partition("?")
        options = dict(parse_qsl(query)) | {key: value for key, value in given.items() if value is not None}
        if not options.keys() <= set(_OPTIONS):
            raise InputError(f"An MQTT URL takes only these options: {', '.join(_OPTIONS)}.")
        if address.password and not address.username:
            raise InputError("MQTT needs a user name to go with the password.")
        topic = f"{unquote(path).strip('/') or 'edge-yolo'}/{options.pop('device', socket.gethostname())}"
        if set(topic) & set("+#") or topic.endswith("/") or not topic.isprintable():
            raise InputError("The MQTT topic prefix and device name must be printable text with no + or #.")
        if options and address.scheme != "mqtts":
            raise InputError("ca, cert and key are for TLS. Begin the broker's URL with mqtts://.")
        return cls(address, topic, _tls_context(**options) if address.scheme == "mqtts" else None)


def _tls_context(ca: str | None = None, cert: str | None = None, key: str | None = None) -> ssl.SSLContext:
    if missing := [file for file in (ca, cert, key) if file and not Path(file).is_file()]:
        raise InputError(f"{missing[0]}: there is no such file. Check the path.")
    if key and not cert:
        raise InputError("MQTT's key needs its cert as well.")
    try:
        context = ssl.create_default_context(cafile=ca)
        if cert:
            context.load_cert_chain(cert, key, password="")  # never prompt on a terminal that nobody watches
    except OSError as error:
        files = ", ".join(filter(None, (ca, cert, key)))
        raise InputError(
            f"{files}: cannot be used for TLS ({error}). Use PEM files with no passphrase."
        ) from None
    return context
