"""A broker that is kept connected, with its retained topics and the device's `status` kept true."""

import secrets
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from edge_yolo.core.log import log
from edge_yolo.service.health import Health
from edge_yolo.service.sinks.mqtt_broker import Broker
from edge_yolo.service.sinks.mqtt_session import Refused, Session, Terms

RETRY_S = 10.0  # between tries of what was refused
_BACK_OFF_S = (0.1, 0.5, 1.0, 2.0, 4.0)
_ANSWER_S = 5.0
_HANG_UPS = 3  # in a row, each just after one message, before that message is blamed
_GOODBYE_S = 0.15
_POLL_S = 0.1
_FIRST, _LINK, _SILENCE = "first", "link", "silence"  # keys of Health; the others are topics


class Connection:
    """Runs that share a device name tell each other so on its `runs` topic, and the last one says offline."""

    def __init__(self, broker: Broker, healths: Sequence[Health]) -> None:
        """The connection's faults go to all of `healths`, and those of retained topics to the first."""
        self._broker, self._healths = broker, healths
        self._status, self._runs = f"{broker.topic}/status", f"{broker.topic}/runs"
        self._identity = f"edgeyolo{secrets.token_hex(7)}"
        self._session: Session | None = None
        self._changed = threading.Condition()
        self._closing = threading.Event()
        self._retained = {self._status: "online"}
        self._due: dict[str, str] = {}  # the newest payload of each topic that the broker has yet to get
        self._others, self._owned = set[str](), set[str]()
        self._hears = self._failed = self._announcing = False
        self._started_s = 0.0

    @property
    def hopeful(self) -> bool:
        """Whether it is connected, or its first answer may still come."""
        return self._session is not None or (
            not self._failed and time.monotonic() - self._started_s < _ANSWER_S
        )

    @property
    def pending(self) -> bool:
        return bool(self._due) or self._announcing

    @property
    def shared(self) -> bool:
        return bool(self._others)

    def start(self) -> None:
        self._started_s = time.monotonic()
        for health in self._healths:
            health.fail(f"{self._broker} has not answered yet", _FIRST, quiet=True)
        for work in (self._keep_connected, self._keep_announcing):
            threading.Thread(target=work, name="edge-yolo-mqtt", daemon=True).start()

    def retain(self, topic: str, payload: str) -> None:
        """Never waits. It is sent again on each new connection. An empty payload clears the topic."""
        with self._changed:
            if self._retained.get(topic) != payload:
                self._retained[topic] = self._due[topic] = payload
                self._changed.notify_all()

    def own(self, pattern: str) -> None:
        """What an earlier run left retained under this pattern is cleared, unless it is retained again."""
        with self._changed:
            if pattern not in self._owned:
                self._owned.add(pattern)
                if self._session:
                    self._session.subscribe(pattern)

    def publish(self, topic: str, payload: str, qos: int) -> bool:
        """Waits through any outage. False if it is closed first. Raises Refused."""
        hang_ups = 0
        while session := self._wait_for(lambda: True):
            sent_s = time.monotonic()
            if self._deliver(session, topic, payload, qos):
                return True
            hang_ups = hang_ups + 1 if time.monotonic() - sent_s < _ANSWER_S else 0
            if hang_ups == _HANG_UPS:
                size = len(payload.encode())
                raise Refused(
                    f"the broker hangs up at a message of {size:,} bytes; check its limits and its ACL"
                )
        return False

    def close(self) -> None:
        deadline_s = time.monotonic() + _GOODBYE_S
        while self._session and self.pending and time.monotonic() < deadline_s:
            time.sleep(_POLL_S / 20)
        with self._changed:
            self._closing.set()
            session, self._session = self._session, None
            self._changed.notify_all()
        if session:
            with suppress(Refused):
                if self._others:
                    session.wait(session.send(self._runs, f"left {self._identity}", 1), _GOODBYE_S)
                else:
                    session.wait(session.send(self._status, "offline", 1, retain=True), _GOODBYE_S)
            session.disconnect(_GOODBYE_S)

    def _wait_for(self, condition: Callable[[], object], timeout_s: float | None = None) -> Session | None:
        with self._changed:
            ready = self._changed.wait_for(
                lambda: self._closing.is_set() or (self._session and not self._session.ended and condition()),
                timeout_s,
            )
            return self._session if ready else None

    def _deliver(self, session: Session, topic: str, payload: str, qos: int, retain: bool = False) -> bool:
        message_id = session.send(topic, payload, qos, retain)
        try:
            while not session.wait(message_id, _ANSWER_S):
                if session.ended:
                    return False
                self._fail(f"{self._broker} is connected, but does not answer", _SILENCE)
        finally:
            if not session.ended:
                self._recover(_SILENCE)
        return True

    def _keep_connected(self) -> None:
        terms, failures, tried = Terms(), 0, set[Terms]()
        while not self._closing.is_set():
            session = Session(self._broker, self._identity, terms, (self._status, "offline"))
            tried.add(terms)
            cause = session.run(self._on_accepted, self._on_message)
            terms = session.next_terms
            if session.accepted:
                failures, tried = 0, set()
            elif terms not in tried:
                continue
            if self._closing.is_set():
                return
            self._fail(f"{self._broker}: {cause}", _LINK)
            with self._changed:
                # A broker that hangs up at one message takes the next connection at once.
                self._session, self._failed, self._started_s = None, not session.accepted, time.monotonic()
            self._closing.wait(_BACK_OFF_S[min(failures, len(_BACK_OFF_S) - 1)])
            failures += 1

    def _on_accepted(self, session: Session) -> None:
        with self._changed:
            if self._closing.is_set():
                session.disconnect(0)
                return
            for pattern in (self._status, self._runs, *self._owned):
                session.subscribe(pattern)
            self._others.clear()
            self._due = {self._runs: f"joined {self._identity}", **self._retained}
            self._session, self._hears = session, False
            self._recover(_FIRST, _LINK, _SILENCE)
            self._changed.notify_all()
        log.info("%s is connected; topics begin with %s/", self._broker, self._broker.topic)
        if not session.terms.qos:
            log.warning("%s takes only QoS 0, so it confirms nothing that is sent.", self._broker)
        if not session.terms.retain:
            log.warning("%s retains nothing, so a new subscriber learns only of changes.", self._broker)

    def _on_message(self, message: Any) -> None:
        word, _, identity = message.payload.decode(errors="replace").partition(" ")
        with self._changed:
            self._hears |= message.topic == self._status
            if message.topic not in (self._status, self._runs):
                if message.retain and message.topic not in self._retained:
                    self.retain(message.topic, "")
            elif message.topic == self._status:
                if word == "offline" and not message.retain:  # the will of another run, or of an earlier one
                    self._others.clear()
                    self._due |= {self._status: "online", self._runs: f"joined {self._identity}"}
            elif word == "left":
                self._others.discard(identity)
            elif identity != self._identity:
                if not self._others:
                    log.warning(
                        "Another run uses %s/ too. Each board needs its own device name.", self._broker.topic
                    )
                self._others.add(identity)
                if word == "joined":
                    self._due.setdefault(self._runs, f"running {self._identity}")
            self._changed.notify_all()

    def _keep_announcing(self) -> None:
        refused, retried_s, health = set[str](), time.monotonic(), self._healths[0]
        while not self._closing.is_set():
            with self._changed:
                self._announcing = False
                if time.monotonic() - retried_s > RETRY_S:
                    # An ACL that allows no reading hides another run's "offline".
                    again = refused if self._hears else {self._status, *refused}
                    self._due |= {topic: self._retained[topic] for topic in again}
                    retried_s = time.monotonic()
                if not (session := self._wait_for(lambda: self._due, RETRY_S / 2)):
                    continue
                topic, self._announcing = next(iter(self._due)), True
                payload = self._due.pop(topic)
            try:
                if not self._deliver(session, topic, payload, 1, retain=topic != self._runs):
                    continue
            except Refused as error:
                if payload and topic != self._runs:
                    refused.add(topic)
                    health.fail(f"{topic}: {error}", topic)
                    continue
            refused.discard(topic)
            health.recover(topic)

    def _fail(self, cause: str, key: str) -> None:
        if not self._closing.is_set():
            for health in self._healths:
                health.fail(cause, key, quiet=health is not self._healths[0])
            self._recover(_FIRST)

    def _recover(self, *keys: str) -> None:
        for health in self._healths:
            for key in keys:
                health.recover(key, at_once=True)
