"""Results, events and camera states to an MQTT broker, under PREFIX/DEVICE/."""

import hashlib
import json
import socket
import ssl
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, unquote

from edge_yolo.core.addresses import Address
from edge_yolo.core.errors import InputError, require_extra
from edge_yolo.core.log import log
from edge_yolo.service.sinks.sink import Outlet, Sink, Site
from edge_yolo.streaming.camera_feed import CameraFeed
from edge_yolo.streaming.feeds import State
from edge_yolo.streaming.result import Result

_PORTS = {"mqtt": 1883, "mqtts": 8883}
_OPTIONS = ("device", "ca", "cert", "key")
_RESULT_BACKLOG, _EVENT_BACKLOG = 1000, 10_000
_KEEPALIVE_S = 15
_FIRST_ANSWER_S = 5.0
_POLL_S = 0.1


class Broker(NamedTuple):
    address: Address
    topic: str  # PREFIX/DEVICE
    tls: ssl.SSLContext | None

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


class MqttSink(Sink):
    """Events queue apart from results, so that a long outage's many results never push them out."""

    def __init__(self, broker: Broker) -> None:
        require_extra("mqtt", "MQTT", "paho.mqtt.client")
        self._broker, self._name = broker, f"{broker.address.scheme}://{broker.address.host}"
        self._connected, self._closing = threading.Event(), threading.Event()
        self._fault: str | None = None
        self._states: dict[str, str] = {}
        self._announcing = threading.Lock()
        self._greeting: int | None = None  # the id of the "online" message, until the broker confirms it
        self._client: Any = None
        self._feeds: list[CameraFeed] = []
        self._results = Outlet("MQTT", self._publish, _RESULT_BACKLOG)
        self._events = Outlet("MQTT events", self._publish, _EVENT_BACKLOG)
        self.outlets = [self._results, self._events]

    def watch(self, site: Site) -> None:
        self._topics = {name: f"{self._broker.topic}/{plain}" for name, plain in site.plain_names.items()}
        earlier, self._feeds = self._feeds, [feed for feed in site.feeds if isinstance(feed, CameraFeed)]
        for feed in set(earlier) - set(self._feeds):
            feed.listeners.remove(self._announce)
            self._announce(feed.name, "down", "it was taken out of the pipeline")
        for feed in (feed for feed in self._feeds if feed not in earlier):
            feed.listeners.append(self._announce)
            self._announce(feed.name, feed.state, feed.reason)
        if not self._client:
            self._connect()

    def _connect(self) -> None:
        from paho.mqtt.client import Client
        from paho.mqtt.enums import CallbackAPIVersion

        address, root = self._broker.address, self._broker.topic
        # The same after a restart, so that the broker ends the old session, and sends its will, first.
        identity = hashlib.sha256(" ".join(self._topics.values()).encode()).hexdigest()[:14]
        self._client = client = Client(CallbackAPIVersion.VERSION2, f"edgeyolo{identity}")
        if address.username:
            client.username_pw_set(address.username, address.password or None)
        if self._broker.tls:
            client.tls_set_context(self._broker.tls)
        client.will_set(f"{root}/status", "offline", qos=1, retain=True)
        client.reconnect_delay_set(1, 4)
        client.on_connect, client.on_connect_fail = self._on_connect, self._on_connect_fail
        client.on_publish = self._on_publish
        client.on_disconnect = lambda *_: self._lost("the connection was lost")
        client.connect_async(address.host.strip("[]"), address.port or _PORTS[address.scheme], _KEEPALIVE_S)
        client.loop_start()
        self._opened_s = time.monotonic()

    def add(self, result: Result) -> None:
        def patient() -> bool:
            return not result.live and self._worth_waiting()

        topic = self._topics[result.camera]
        self._results.put((f"{topic}/detections", result.to_json(), 0 if result.live else 1), patient)
        for event in result.dated_events():
            self._events.put((f"{topic}/events", json.dumps(event), 1), patient)

    def drain(self) -> None:
        while any(outlet.pending for outlet in self.outlets) and self._worth_waiting():
            time.sleep(_POLL_S / 10)
        lost = sum(outlet.pending + outlet.dropped for outlet in self.outlets)
        if lost and not self._results.stopping.is_set():
            raise InputError(
                f"{self._name}: {lost} messages were not delivered: {self._fault or 'no answer'}."
            )

    def close(self) -> None:
        self._closing.set()
        while self._feeds:
            self._feeds.pop().listeners.remove(self._announce)
        client, self._client = self._client, None
        if client:
            # A clean goodbye cancels the will.
            with suppress(RuntimeError):
                client.publish(
                    f"{self._broker.topic}/status", "offline", qos=1, retain=True
                ).wait_for_publish(0.2)
            client.disconnect()
            threading.Thread(target=client.loop_stop, daemon=True).start()  # it may be stuck connecting

    def _worth_waiting(self) -> bool:
        connecting = not self._fault and time.monotonic() - self._opened_s < _FIRST_ANSWER_S
        return (self._connected.is_set() or connecting) and not self._results.stopping.is_set()

    def _publish(self, message: tuple[str, str, int]) -> None:
        """One at a time, since paho's own queue has no bound."""
        while not self._connected.wait(_POLL_S):
            if self._closing.is_set():
                return
        if client := self._client:
            sent = client.publish(*message)
            with suppress(RuntimeError):  # the connection broke; paho sends an event again by itself
                while self._connected.is_set() and not self._closing.is_set() and not sent.is_published():
                    sent.wait_for_publish(_POLL_S)

    def _announce(self, camera: str, state: State, reason: str) -> None:
        topic = f"{self._topics[camera]}/state"
        with self._announcing:
            self._states[topic] = json.dumps({"source": camera, "state": state, "reason": reason})
            if self._connected.is_set() and (client := self._client):
                client.publish(topic, self._states[topic], qos=1, retain=True)

    def _on_connect(
        self, client: Any, userdata: object, flags: object, answer: Any, properties: object
    ) -> None:
        if answer.is_failure:
            self._lost(f"the broker refused the connection ({answer}); check the user name and password")
            return
        log.info("%s is connected; topics begin with %s/", self._name, self._broker.topic)
        self._greeting = client.publish(f"{self._broker.topic}/status", "online", qos=1, retain=True).mid

    def _on_publish(self, client: Any, userdata: object, message_id: int, *_: object) -> None:
        """paho resends unconfirmed messages after on_connect, so states sent there could lose to old ones."""
        if message_id != self._greeting:
            return
        self._greeting = None
        with self._announcing:
            for topic, payload in self._states.items():
                client.publish(topic, payload, qos=1, retain=True)
            self._fault = None
            self._connected.set()

    def _on_connect_fail(self, client: object, userdata: object) -> None:
        """paho passes no error, but calls this while it handles one."""
        self._lost(f"it cannot be reached ({sys.exc_info()[1]})")

    def _lost(self, reason: str) -> None:
        self._connected.clear()
        if not self._fault and not self._closing.is_set():
            self._fault = reason
            log.warning("%s: %s. Messages are queued, and it is tried again.", self._name, reason)
