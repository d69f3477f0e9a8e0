"""One connection to an MQTT broker, within the limits that the broker states.

Each has a paho client of its own. One that reconnected would resend whatever made the broker hang up.
"""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion, MQTTErrorCode, MQTTProtocolVersion

from edge_yolo.core.errors import EdgeYoloError, one_line
from edge_yolo.service.sinks.mqtt_broker import Broker

_KEEPALIVE_S = 15
_HEADER_BYTES = 10  # the most that a PUBLISH adds to its topic and payload
_OLD_PROTOCOL, _BAD_LOGIN, _NOT_AUTHORISED, _NO_RETAIN, _NO_QOS = 0x84, 0x86, 0x87, 0x9A, 0x9B  # reason codes


class Refused(EdgeYoloError):
    """The broker will not take this message, though it may take others."""


class Terms(NamedTuple):
    """What is asked of the broker. One that cannot meet them refuses the connection, for its will."""

    protocol: MQTTProtocolVersion = MQTTProtocolVersion.MQTTv5
    qos: int = 1
    retain: bool = True


class Session:
    def __init__(self, broker: Broker, identity: str, terms: Terms, will: tuple[str, str]) -> None:
        self.terms, self.accepted, self.ended = terms, False, False
        self.next_terms = terms  # worth trying if these were not accepted
        self._broker, self._cause, self._max_bytes = broker, "", float("inf")
        self._answers: dict[int, Any] = {}  # reason codes, by message id
        self._answered = threading.Condition()
        self._client = client = Client(CallbackAPIVersion.VERSION2, identity, protocol=terms.protocol)
        if broker.address.username:
            client.username_pw_set(broker.address.username, broker.address.password or None)
        if broker.tls:
            client.tls_set_context(broker.tls)
        client.will_set(*will, terms.qos, terms.retain)
        client.on_connect, client.on_publish = self._on_connect, self._on_publish
        client.on_disconnect = self._on_disconnect
        client.on_socket_register_write = lambda *_: None  # so that only the thread in `run` writes

    def run(self, on_accepted: Callable[["Session"], None], on_message: Callable[[Any], None]) -> str:
        """Until the connection ends. Gives the cause."""
        self._on_accepted, reached = on_accepted, False
        self._client.on_message = lambda _, __, message: on_message(message)
        try:
            self._client.connect(*self._broker.endpoint, _KEEPALIVE_S)
            reached = True
            while (
                not self.ended
                and self._client.socket()
                and self._client.loop(0.5) == MQTTErrorCode.MQTT_ERR_SUCCESS
            ):
                pass
        except Exception as error:  # paho raises on an answer that the standard does not allow
            self._cause = (
                f"{'its answer cannot be read' if reached else 'it cannot be reached'} ({one_line(error)})"
            )
        finally:
            if connection := self._client.socket():
                connection.close()
            with self._answered:
                self.ended = True
                self._answered.notify_all()
        if reached and not self.accepted and not self._cause:  # as some brokers that lack MQTT 5 do
            is_new = self.terms.protocol == MQTTProtocolVersion.MQTTv5
            self.next_terms = Terms(MQTTProtocolVersion.MQTTv311) if is_new else Terms()
            return "the broker hung up; check the port, whether it wants mqtts://, and any client certificate"
        return self._cause or "the connection was lost"

    def subscribe(self, topic: str) -> None:
        self._client.subscribe(topic)

    def send(self, topic: str, payload: str, qos: int, retain: bool = False) -> int:
        """Gives the id to `wait` for."""
        content = payload.encode()
        if (size := len(content) + len(topic.encode()) + _HEADER_BYTES) > self._max_bytes:
            raise Refused(f"a message of {size:,} bytes is over the broker's limit of {self._max_bytes:,}")
        return self._client.publish(
            topic, content, min(qos, self.terms.qos), retain and self.terms.retain
        ).mid

    def wait(self, message_id: int, timeout_s: float) -> bool:
        """Whether the broker has the message. At QoS 0, whether it has left."""
        with self._answered:
            self._answered.wait_for(lambda: message_id in self._answers or self.ended, timeout_s)
            answer = self._answers.pop(message_id, None)
        if answer is not None and answer.is_failure:
            advice = "; check its ACL" if answer.value == _NOT_AUTHORISED else ""
            raise Refused(f"the broker refused it ({answer}){advice}")
        return answer is not None

    def disconnect(self, timeout_s: float) -> None:
        """This cancels the will."""
        self._client.disconnect()
        with self._answered:
            self._answered.wait_for(lambda: self.ended, timeout_s)
            self.ended = True
            self._answered.notify_all()

    def _on_connect(self, client: object, data: object, flags: object, answer: Any, limits: Any) -> None:
        terms = self.terms
        if answer.is_failure:
            advice = "; check the user name and password" * (answer.value in (_BAD_LOGIN, _NOT_AUTHORISED))
            self._cause = f"the broker refused the connection ({answer}){advice}"
            self.next_terms = {
                _OLD_PROTOCOL: terms._replace(protocol=MQTTProtocolVersion.MQTTv311),
                _NO_RETAIN: terms._replace(retain=False),
                _NO_QOS: terms._replace(qos=0),
            }.get(answer.value, terms)
            return
        self._max_bytes = getattr(limits, "MaximumPacketSize", self._max_bytes)
        self.terms = terms._replace(
            qos=min(terms.qos, getattr(limits, "MaximumQoS", 1)),
            retain=terms.retain and bool(getattr(limits, "RetainAvailable", True)),
        )
        self.accepted, self.next_terms = True, Terms()
        self._on_accepted(self)

    def _on_publish(self, client: object, data: object, message_id: int, answer: Any, _: object) -> None:
        with self._answered:
            self._answers[message_id] = answer
            self._answered.notify_all()

    def _on_disconnect(self, client: object, data: object, flags: Any, answer: Any, _: object) -> None:
        if flags.is_disconnect_packet_from_server:
            self._cause = f"the broker ended the connection ({answer})"
