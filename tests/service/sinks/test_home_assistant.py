"""Retained counts, and discovery. The templates are run by Jinja, as Home Assistant runs them."""

import json
import re
import threading

import pytest
from jinja2.sandbox import ImmutableSandboxedEnvironment

from edge_yolo import Pipeline
from tests.servers import until
from tests.service.brokers import listen
from tests.service.event_scenes import PLACES, save_walk, save_wide_model

pytestmark = pytest.mark.servers

AWKWARD = 'till "1" }} {{ 7 * 7 }} \\ 門 🚪'


@pytest.fixture(autouse=True)
def wide_model(rig):
    save_wide_model(rig.folder / "m.onnx")


def retained(rig, broker):
    """What a new subscriber is told."""
    from paho.mqtt.publish import single

    heard = listen(rig, broker)
    single("end", "end", 1, hostname="127.0.0.1", port=broker.port)
    until(lambda: "end" in heard)
    return {topic: payloads[-1] for topic, payloads in dict(heard).items() if payloads and payloads[-1]}


def entities(topics):
    configs = [json.loads(payload) for topic, payload in topics.items() if topic.startswith("homeassistant/")]
    return {config["name"]: config for config in configs}


def pipeline_of(rig, broker, source, **mqtt):
    places = PLACES | {"zones": [PLACES["zones"][0] | {"name": AWKWARD}]}
    sinks = {"mqtt": {"url": broker.url, "device": "d1", "detections": False, **mqtt}}
    cameras = [{"name": "gate", "source": source, **places}]
    return rig.keep(Pipeline("m.onnx", cameras, detector={"backend": "cpu"}, sinks=sinks))


def test_a_late_subscriber_gets_counts_and_templates_that_read_them(rig):
    broker = rig.broker().start()
    heard = listen(rig, broker)
    pipeline_of(rig, broker, save_walk(rig.folder / "walk.mp4"), homeassistant=True).run()
    topics, counts = retained(rig, broker), "edge-yolo/d1/gate/counts"
    totals = {"in": 2, "out": 0, "by_class": {"red": {"in": 2, "out": 0}}}
    assert json.loads(topics[counts]) == {"zones": {AWKWARD: 0}, "lines": {"door": totals}}
    assert not any(topic.endswith("/detections") for topic in heard)
    for topic in (topic for topic in topics if topic.startswith("homeassistant/")):
        assert re.fullmatch(r"homeassistant/\w+/[\w-]+/[\w-]+/config", topic, re.ASCII)

    def shown(name, payload=None):
        config = entities(topics)[name]
        template = ImmutableSandboxedEnvironment().from_string(config["value_template"])
        return template.render(value_json=json.loads(payload or heard[config["state_topic"]][-1]))

    assert [shown(name) for name in ("door in", "door out", f"{AWKWARD} occupancy")] == ["2", "0", "OFF"]
    busy = json.dumps({"zones": {AWKWARD: 3}, "lines": {}})
    assert [shown(name, busy) for name in (f"{AWKWARD} count", f"{AWKWARD} occupancy", "door in")] == [
        "3",
        "ON",
        "None",
    ]
    assert json.loads(shown("Event")).items() >= {"event_type": "exit", "zone": AWKWARD}.items()
    assert len({config["unique_id"] for config in entities(topics).values()}) == 6


def test_what_is_taken_out_of_the_pipeline_is_no_longer_retained(rig):
    broker = rig.broker().start()
    pipeline = pipeline_of(rig, broker, "demo://live?fps=5&size=96x64", homeassistant=True)
    threading.Thread(target=pipeline.run, daemon=True).start()
    until(lambda: len(entities(retained(rig, broker))) == 7)
    pipeline.update("gate", lines=[])
    until(lambda: len(entities(retained(rig, broker))) == 5)
    pipeline.remove_camera("gate")
    left = {"end", "edge-yolo/d1/status", "edge-yolo/d1/gate/state"}
    until(lambda: retained(rig, broker).keys() == left)


def test_what_was_taken_out_while_it_was_stopped_goes_too(rig):
    broker, video = rig.broker().start(), save_walk(rig.folder / "walk.mp4", walks=1)
    pipeline_of(rig, broker, video, homeassistant=True).run()
    assert "door in" in entities(retained(rig, broker))
    sinks = {"mqtt": {"url": broker.url, "device": "d1", "homeassistant": True}}
    cameras = [{"name": "gate", "source": "demo://live?fps=5&size=96x64"}]
    pipeline = rig.keep(Pipeline("m.onnx", cameras, detector={"backend": "cpu"}, sinks=sinks))
    threading.Thread(target=pipeline.run, daemon=True).start()
    until(lambda: entities(retained(rig, broker)).keys() == {"Connected", "Objects"})
