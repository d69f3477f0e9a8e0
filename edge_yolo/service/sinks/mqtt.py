"""Results, events, counts and camera states to an MQTT broker, under PREFIX/DEVICE/."""

import json
import threading
import time
from collections import Counter, deque
from typing import TYPE_CHECKING

from edge_yolo.core.errors import InputError
from edge_yolo.service.sinks import mqtt_connection
from edge_yolo.service.sinks.home_assistant import discovery, discovery_pattern
from edge_yolo.service.sinks.mqtt_broker import Broker
from edge_yolo.service.sinks.mqtt_session import Refused
from edge_yolo.service.sinks.sink import Outlet, Sink, Site, plain_names
from edge_yolo.streaming.feeds import Feed, State
from edge_yolo.streaming.result import Result

if TYPE_CHECKING:
    from edge_yolo.service.events.journal import EventJournal

_RESULT_BACKLOG, _EVENT_BACKLOG = 1000, 10_000
_CONFIRM_S = 5.0
_OBJECTS_S = 1.0  # boxes come and go from frame to frame, and Home Assistant stores every change
_GRACE_S = 0.2
_POLL_S = 0.05

_Message = tuple[str, str, int]  # topic, payload and QoS


class MqttSink(Sink):
    """Events queue apart from results, so that a long outage's many results never push them out."""

    def __init__(self, broker: Broker, detections: bool = True, home_assistant: bool = False) -> None:
        self._broker, self._detections, self._home_assistant = broker, detections, home_assistant
        self._results: Outlet[_Message] = Outlet("MQTT", self._publish_result, _RESULT_BACKLOG)
        self._events: Outlet[_Message] = Outlet("MQTT events", self._publish_event, _EVENT_BACKLOG)
        self.outlets = [self._results, self._events]
        self._connection = mqtt_connection.Connection(broker, [outlet.health for outlet in self.outlets])
        self._topics: dict[str, str] = {}
        self._feeds: list[Feed] = []
        self._described: dict[str, str] = {}  # the retained topics that belong to today's cameras
        self._confirmed: dict[str, tuple[float, int]] = {}  # when each topic last was, and its largest size
        self._objects_s: dict[str, float] = {}
        self._outbox: EventJournal | None = None
        self._outboxes: deque[EventJournal] = deque()  # those that have left, and then that one
        self._announcing, self._closing = threading.Lock(), threading.Event()
        self._started = False
        self._forwarded = 0  # the number of the last stored event that was tried

    def watch(self, site: Site) -> None:
        self._topics = {name: f"{self._broker.topic}/{plain}" for name, plain in site.plain_names.items()}
        with self._announcing:
            earlier, self._feeds = self._feeds, [feed for feed in site.feeds if feed.is_camera]
            for name in {feed.name for feed in earlier} - {feed.name for feed in self._feeds}:
                self._retain_state(name, "down", "it was taken out of the pipeline")
        self._describe(site)
        for name in self._topics.keys() - site.cameras.keys():
            self._results.health.recover(f"{self._topics[name]}/detections", at_once=True)
            self._events.health.recover(f"{self._topics[name]}/events", at_once=True)
        is_new, self._outbox = site.outbox is not self._outbox, site.outbox
        if site.outbox and is_new:
            site.outbox.forwarding = True
            self._outboxes.append(site.outbox)
        if not self._started:
            self._started = True
            self._connection.start()
            for work in (self._follow_cameras, self._forward_stored):
                threading.Thread(target=work, name="edge-yolo-mqtt", daemon=True).start()

    def add(self, result: Result) -> None:
        def patient() -> bool:
            return not result.live and self._worth_waiting()

        topic, now_s = self._topics[result.camera], time.monotonic()
        if self._detections:
            self._results.put((f"{topic}/detections", result.to_json(), 0 if result.live else 1), patient)
        for event in () if self._outbox else result.dated_events():
            self._events.put((f"{topic}/events", json.dumps(event), 1), patient)
        if result.zones or result.lines:
            self._connection.retain(
                f"{topic}/counts", json.dumps({"zones": result.zones, "lines": result.lines})
            )
        if self._home_assistant and now_s >= self._objects_s.get(topic, 0):
            self._objects_s[topic], labels = now_s + _OBJECTS_S, sorted(result.detections.labels)
            objects = {"total": len(labels), "by_class": Counter(labels)}
            self._connection.retain(f"{topic}/objects", json.dumps(objects))

    def drain(self) -> None:
        while self._has_work() and self._worth_waiting():
            time.sleep(_POLL_S)
        lost = sum(outlet.pending + outlet.dropped for outlet in self.outlets)
        if lost and not self._results.stopping.is_set():
            cause = next((fault.cause for at in self.outlets if (fault := at.fault)), "it fell behind")
            raise InputError(f"MQTT: {lost} messages were not delivered: {cause}.")

    def close(self) -> None:
        deadline_s = time.monotonic() + _GRACE_S
        while self._has_work() and self._connection.hopeful and time.monotonic() < deadline_s:
            time.sleep(_POLL_S)
        self._closing.set()
        with self._announcing:  # while another run keeps the device online, an old state would pass as true
            for feed in self._feeds if self._connection.shared else ():
                self._retain_state(feed.name, "down", "its pipeline stopped")
            self._feeds = []
        if self._outbox:
            self._outbox.forwarding = False
        self._connection.close()

    def _worth_waiting(self) -> bool:
        return self._connection.hopeful and not self._results.stopping.is_set()

    def _has_work(self) -> bool:
        stored = any(
            at is not self._outbox or at.newest_unsent > self._forwarded for at in self._outboxes.copy()
        )
        return stored or self._connection.pending or any(outlet.pending for outlet in self.outlets)

    def _describe(self, site: Site) -> None:
        """Sends the discovery messages, and clears what is retained of cameras, zones and lines that went."""
        described = {}
        for feed in site.feeds:
            camera, topic = site.cameras[feed.name], self._topics[feed.name]
            if camera.zones or camera.lines:
                described[f"{topic}/counts"] = ""
            if self._home_assistant:
                described[f"{topic}/objects"] = ""
                described |= discovery(camera, topic, self._broker.topic, site.model, feed in self._feeds)
        for topic in self._described.keys() - described.keys():
            self._connection.retain(topic, "")
        for topic, payload in described.items():
            if payload:
                self._connection.retain(topic, payload)
        self._described = described
        for name in site.cameras if self._home_assistant else ():
            self._connection.own(discovery_pattern(name, self._broker.topic))

    def _follow_cameras(self) -> None:
        while not self._closing.is_set():
            with self._announcing:
                for feed in self._feeds:
                    if (state := feed.state) != "ended":
                        self._retain_state(feed.name, state, feed.reason)
            self._closing.wait(_POLL_S)

    def _retain_state(self, camera: str, state: State, reason: str) -> None:
        payload = json.dumps({"source": camera, "state": state, "reason": reason})
        self._connection.retain(f"{self._topics[camera]}/state", payload)

    def _publish_result(self, message: _Message) -> None:
        """A broker drops what it refuses at QoS 0 in silence, so some results ask for its answer."""
        topic, payload, qos = message
        confirmed_s, largest = self._confirmed.get(topic, (0.0, 0))
        qos = qos or int(len(payload) > largest or time.monotonic() - confirmed_s > _CONFIRM_S)
        if not self._publish(self._results, topic, payload, qos):
            self._results.dropped += not self._closing.is_set()
            self._confirmed.pop(topic, None)
        elif qos:
            self._confirmed[topic] = time.monotonic(), max(len(payload), largest)

    def _publish_event(self, message: _Message) -> None:
        if not self._publish(self._events, *message):
            self._events.dropped += not self._closing.is_set()

    def _publish(self, outlet: Outlet[_Message], topic: str, payload: str, qos: int) -> bool:
        """One at a time, since paho's own queue has no bound."""
        try:
            delivered = self._connection.publish(topic, payload, qos)
        except Refused as error:
            outlet.health.fail(f"{topic}: {error}", topic)
            return False
        if delivered:
            outlet.health.recover(topic)
        return delivered

    def _forward_stored(self) -> None:
        """A store that has left the pipeline is emptied first."""
        retry_s = float("inf")
        while not self._closing.wait(_POLL_S):
            if not self._outboxes:
                continue
            outbox, is_left = self._outboxes[0], self._outboxes[0] is not self._outbox
            if time.monotonic() > retry_s:
                self._forwarded, retry_s = 0, float("inf")
            if not self._forward(outbox):
                retry_s = time.monotonic() + mqtt_connection.RETRY_S
            if is_left:
                self._outboxes.popleft()
                self._forwarded = 0

    def _forward(self, outbox: "EventJournal") -> bool:
        """Oldest first. False if one was refused: it stays in the store, and holds up no other."""
        all_taken = True
        while waiting := outbox.unsent(after=self._forwarded):
            for number, event in waiting:
                current, name = self._outbox, event["source"]
                if self._closing.is_set() or (
                    current and current is not outbox and current.folder == outbox.folder
                ):
                    return all_taken  # its successor has the same events
                topic = self._topics.get(name) or f"{self._broker.topic}/{plain_names([name])[name]}"
                if self._publish(self._events, f"{topic}/events", json.dumps(event), 1):
                    outbox.mark_sent(number)
                else:
                    all_taken = False
                self._forwarded = number
        return all_taken
