import json
import signal
import socket
import threading
from contextlib import suppress
from types import SimpleNamespace

import pytest

from edge_yolo.service import health
from edge_yolo.service.sinks.mqtt_broker import Broker
from tests.clips import save_clip
from tests.servers import fetch, until
from tests.service.brokers import broker_with, listen
from tests.squares import picture
from tests.streaming.doubles import PASSWORD_PIECES, HandFeed, bgr, boxes, result, site_of

pytestmark = pytest.mark.servers

DETECT = ("detect", "m.onnx", "--backend", "cpu")


def test_a_file_arrives_in_full_over_tls_and_ends_with_a_goodbye(rig, edge_yolo):
    broker = rig.broker(password="Zq7#/Xv9", tls=True).start()
    heard = listen(rig, broker)
    save_clip(rig.folder / "c.mp4", picture((0, 2, 1)), range(0, 6000, 100))
    url = broker.url.replace("//", "//fleet:Zq7#/Xv9@") + "/site/a?device=d1&ca=broker.pem"
    outcome = edge_yolo(*DETECT, "c.mp4", "--mqtt", url, "--json", "-")
    assert outcome.status == 0
    until(lambda: heard.get("site/a/d1/status") == ["online", "offline"])
    assert list(map(json.loads, heard["site/a/d1/files/detections"])) == outcome.lines
    assert len(outcome.lines) == 60


@pytest.mark.parametrize(
    ("password", "options", "cause"),
    [("Zq7", "?ca=broker.pem", "user name and password"), ("right", "", "certificate")],
)
def test_a_broker_that_refuses_us_or_is_not_trusted_is_a_failure(rig, edge_yolo, password, options, cause):
    url = rig.broker(password="right", tls=True).start().url.replace("//", f"//fleet:{password}@")
    outcome = edge_yolo(*DETECT, "demo://", "--duration", 0.1, "--mqtt", url + options, "--json", "-")
    assert (outcome.status, len(outcome.lines)) == (2, 3)
    assert "3 messages were not delivered" in outcome.err
    assert cause in outcome.err
    assert not any(piece in outcome.err for piece in PASSWORD_PIECES)


def test_a_service_outlasts_its_broker_and_leaves_a_will(rig):
    squares = [(0, 2, 1)]
    camera, broker = rig.camera(lambda number: bgr(*squares)).start(), rig.broker().start()
    heard = listen(rig, broker)
    (rig.folder / "p.yaml").write_text(f"""
        version: 1
        model: m.onnx
        detector: {{backend: cpu}}
        cameras:
          - name: yard/#1
            source: {camera.url}
            zones: [{{name: all, polygon: [[0, 0], [1, 0], [1, 1], [0, 1]]}}]
        sinks:
          mqtt: {{url: "{broker.url}", device: d1}}
          serve: {{address: 0}}
    """)
    product, root = rig.product("run", "p.yaml"), "edge-yolo/d1"
    event = json.loads(until(lambda: heard.get(f"{root}/yard-1/events"))[0])
    assert event.items() >= {"type": "enter", "zone": "all", "label": "red", "source": "yard/#1"}.items()
    lines = until(lambda: [line for line in heard.get(f"{root}/yard-1/detections", ()) if "enter" in line])
    entered, moment = json.loads(lines[0]), ("frame", "time_s", "timestamp")
    assert [event[key] for key in moment] == [entered[key] for key in moment]

    broker.kill()
    until(lambda: "tried again" in product.log)
    squares.append((1, 4, 2))
    until(lambda: product.cameras()["yard/#1"]["zones"] == {"all": 2})
    product.process.send_signal(signal.SIGSTOP)  # so that the listener is back first
    heard = listen(rig, broker.start())
    product.process.send_signal(signal.SIGCONT)
    until(lambda: "green" in str(heard.get(f"{root}/yard-1/events")), "The event from during the outage")
    camera.kill()
    until(lambda: "down" in [json.loads(at)["state"] for at in heard.get(f"{root}/yard-1/state", ())[-1:]])
    product.process.kill()
    until(lambda: heard[f"{root}/status"] == ["online", "offline"])


def sink_for(rig, url, feed=None, **options):
    from edge_yolo.service.sinks.mqtt import MqttSink

    sink = MqttSink(Broker.parse(url, device="d1"), **options)
    rig.keep(SimpleNamespace(close=lambda: [outlet.end() for outlet in sink.outlets]))
    rig.keep(sink).open(threading.Event())
    sink.watch(site_of(feed or HandFeed("cam")))
    return sink


def happening(label, **more):
    return result(boxes(), timestamp=1e9, camera="cam", events=[{"type": "enter", "label": label}], **more)


def labels(heard):
    return [json.loads(payload)["label"] for payload in heard.get("edge-yolo/d1/cam/events", ())]


def test_a_state_that_was_never_confirmed_does_not_replace_a_later_one(rig):
    broker, feed = rig.broker().start(), HandFeed("cam")
    feed.is_camera, feed.state = True, "connecting"
    sink = sink_for(rig, broker.url, feed)
    until(lambda: sink.outlets[0].working and not sink._has_work())
    broker.freeze()
    feed.state = "up"
    until(sink._has_work)
    broker.kill()
    until(lambda: not sink.outlets[0].working)
    feed.state = "down"
    heard = listen(rig, broker.start())
    until(lambda: sink.outlets[0].working and not sink._has_work())
    sink.add(happening("last"))
    until(lambda: labels(heard))
    assert json.loads(heard["edge-yolo/d1/cam/state"][-1])["state"] == "down"


def test_a_broker_that_is_away_is_the_same_fault_everywhere(rig):
    broker = rig.broker()
    product = rig.product(
        "detect", "m.onnx", "--backend", "cpu", "demo://live?fps=2", "--mqtt", broker.url, "--serve", 0
    )

    def verdicts():
        status, metrics = json.loads(fetch(f"{product.url}/status")[1]), fetch(f"{product.url}/metrics")[1]
        code, body = fetch(f"{product.url}/healthz")
        row = status["sinks"][0]
        flags = [row["working"], status["ok"], code == 200, b"edge_yolo_healthy 1.0" in metrics]
        return {*flags, b'sink_up{sink="MQTT"} 1' in metrics, "MQTT" not in json.loads(body)["faults"]}, row[
            "cause"
        ]

    until(lambda: "cannot be reached" in verdicts()[1])
    assert verdicts()[0] == {False}
    broker.start()
    until(lambda: verdicts() == ({True}, None))
    broker.kill()
    until(lambda: verdicts()[0] == {False})
    assert product.stop() == 2
    assert "MQTT was failing at the end" in product.log


def test_another_run_on_the_device_does_not_mark_it_offline(rig, edge_yolo):
    broker, status = rig.broker().start(), "edge-yolo/d1/status"
    heard, url = listen(rig, broker), f"{broker.url}?device=d1"
    running = sink_for(rig, broker.url)
    until(lambda: heard.get(status))
    assert edge_yolo(*DETECT, "demo://", "--duration", 0.3, "--mqtt", url).status == 0
    running.add(happening("later"))
    until(lambda: labels(heard))
    assert heard[status] == ["online", "online"]

    killed = rig.product(*DETECT, "demo://live?fps=1", "--mqtt", url)
    until(lambda: len(heard[status]) == 3)
    killed.process.kill()
    until(lambda: heard[status][3:] == ["offline", "online"])
    running.close()
    until(lambda: heard[status][5:] == ["offline"])


@pytest.mark.parametrize("limit", ["max_packet_size 1000", "message_size_limit 1000"])
def test_a_message_over_the_limit_is_named_and_blocks_no_other(rig, limit):
    broker = broker_with(rig, limit)
    heard, sink = listen(rig, broker), sink_for(rig, broker.url, detections=False)
    for label in ("first", "x" * 2000, "last"):
        sink.add(happening(label))
    until(lambda: labels(heard) == ["first", "last"])
    outlet = sink.outlets[1]
    assert outlet.dropped == 1
    assert all(word in outlet.fault.cause for word in ("cam/events", "bytes", "limit"))


@pytest.mark.parametrize("limit", ["retain_available false", "max_qos 0"])
def test_a_broker_without_retain_or_qos_gets_everything(rig, edge_yolo, limit):
    broker = broker_with(rig, limit)
    heard = listen(rig, broker)
    assert edge_yolo(*DETECT, "demo://", "--duration", 0.1, "--mqtt", f"{broker.url}?device=d1").status == 0
    until(lambda: heard.get("edge-yolo/d1/status") == ["online", "offline"])
    assert len(heard["edge-yolo/d1/files/detections"]) == 3


def test_what_an_acl_denies_is_a_fault_until_it_is_allowed(rig, monkeypatch):
    monkeypatch.setattr(health, "HOLD_S", 0)
    acl = rig.folder / "acl"
    acl.write_text("topic edge-yolo/d1/status\ntopic edge-yolo/d1/cam/events\n")
    broker = broker_with(rig, f"acl_file {acl}")
    heard, sink = listen(rig, broker), sink_for(rig, broker.url)
    results, events = sink.outlets
    for count in (1, 2):
        sink.add(happening("allowed"))
        until(lambda count=count: results.dropped == count == len(labels(heard)))
    assert "cam/detections: the broker refused it (Not authorized)" in results.fault.cause
    assert events.working
    acl.write_text("topic #\n")
    broker._process.send_signal(signal.SIGHUP)
    until(lambda: sink.add(happening("allowed")) or results.working)


@pytest.mark.parametrize("answer", [b"\x20\x02\x00\x01", b""], ids=["refuses", "hangs up"])
def test_a_broker_that_lacks_mqtt_5_is_spoken_to_in_3(rig, answer):
    """Mosquitto speaks both, so a relay in front of it turns version 5 away as an old broker would."""
    broker, relay = broker_with(rig, "max_packet_size 1000"), rig.keep(socket.create_server(("127.0.0.1", 0)))

    def copy(source, target):
        with suppress(OSError), source:
            while piece := source.recv(4096):
                target.sendall(piece)
        with suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)

    def serve():
        with suppress(OSError):
            while client := relay.accept()[0]:
                if b"MQTT\x05" in client.recv(64, socket.MSG_PEEK):
                    with client:
                        client.recv(4096)
                        client.sendall(answer)
                    continue
                inner = socket.create_connection(("127.0.0.1", broker.port))
                for ends in ((client, inner), (inner, client)):
                    threading.Thread(target=copy, args=ends, daemon=True).start()

    threading.Thread(target=serve, daemon=True).start()
    heard, sink = (
        listen(rig, broker),
        sink_for(rig, f"mqtt://127.0.0.1:{relay.getsockname()[1]}", detections=False),
    )
    for label in ("first", "x" * 2000, "last"):
        sink.add(happening(label))
    until(lambda: labels(heard) == ["first", "last"])
    assert "hangs up at a message of 2," in sink.outlets[1].fault.cause
