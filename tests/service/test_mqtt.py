import json
import signal
import threading
from types import SimpleNamespace

import pytest

from edge_yolo.service.sinks.mqtt import Broker, MqttSink
from tests.clips import save_clip
from tests.servers import until
from tests.squares import picture
from tests.streaming.doubles import PASSWORD_PIECES, bgr, site_of

pytestmark = pytest.mark.servers

DETECT = ("detect", "m.onnx", "--backend", "cpu")


def listen(rig, broker):
    """Payloads by topic, as they arrive. It follows the broker through a restart."""
    from paho.mqtt.client import CallbackAPIVersion, Client

    heard, client = {}, Client(CallbackAPIVersion.VERSION2)
    if broker.password:
        client.username_pw_set("fleet", broker.password)
    if broker.certificate:
        client.tls_set(str(broker.certificate))
    client.on_connect = lambda *_: client.subscribe("#", 1)
    client.on_subscribe = lambda *_: heard.setdefault("subscribed", [])
    client.on_message = lambda _, __, message: heard.setdefault(message.topic, []).append(
        message.payload.decode()
    )
    client.connect("127.0.0.1", broker.port)
    client.loop_start()
    rig.keep(SimpleNamespace(close=lambda: (client.disconnect(), client.loop_stop())))
    until(lambda: heard)
    return heard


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
    until(lambda: json.loads(heard[f"{root}/yard-1/state"][-1])["state"] == "down")
    product.process.kill()
    until(lambda: heard[f"{root}/status"] == ["online", "offline"])


def test_a_state_that_was_never_confirmed_does_not_replace_a_later_one(rig):
    broker = rig.broker().start()
    sink = rig.keep(MqttSink(Broker.parse(broker.url, device="d1")))
    sink.open(threading.Event())
    sink.watch(site_of(SimpleNamespace(name="yard")))
    until(sink._connected.is_set)
    broker.freeze()
    sink._announce("yard", "up", "")
    broker.kill()
    until(lambda: not sink._connected.is_set())
    sink._announce("yard", "down", "")
    heard = listen(rig, broker.start())
    until(sink._connected.is_set)
    sink._publish(("after", "", 1))
    until(lambda: "after" in heard)
    assert json.loads(heard["edge-yolo/d1/yard/state"][-1])["state"] == "down"
