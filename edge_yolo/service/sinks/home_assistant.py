"""The messages by which Home Assistant discovers a camera as a device, with its counts and events."""

import hashlib
import json
from collections.abc import Iterator
from typing import Any

from edge_yolo.service.config import CameraConfig

PREFIX = "homeassistant"
_EVENT_TYPES = ("enter", "exit", "loiter", "cross")

_Entity = tuple[str, tuple[str, ...], dict[str, Any]]  # its platform, what it stands for, and its settings


def discovery(camera: CameraConfig, topic: str, root: str, model: str, has_state: bool) -> dict[str, str]:
    """Payloads by topic. `topic` is the camera's own, and `root` the device's."""
    device = _device_id(camera.name, root)
    online = {"topic": f"{root}/status"}
    up = {
        "topic": f"{topic}/state",
        "value_template": "{{ 'online' if value_json.state == 'up' else 'offline' }}",
    }
    messages = {}
    for platform, subject, settings in _entities(camera, topic, has_state):
        # A total stays true while its camera is down, but what the camera sees now is unknown.
        needs_picture = has_state and subject[0] in ("objects", "zone")
        entity = _digest(*subject)
        messages[f"{PREFIX}/{platform}/{device}/{entity}/config"] = json.dumps(
            {
                **settings,
                "unique_id": f"{device}-{entity}",
                "availability": [online, up] if needs_picture else [online],
                "availability_mode": "all",
                "device": {
                    "identifiers": [device],
                    "name": camera.name,
                    "manufacturer": "edge-yolo",
                    "model": model,
                },
                "origin": {"name": "edge-yolo"},
            }
        )
    return messages


def discovery_pattern(camera: str, root: str) -> str:
    """It matches all of a camera's discovery topics."""
    return f"{PREFIX}/+/{_device_id(camera, root)}/+/config"


def _device_id(camera: str, root: str) -> str:
    return f"edge-yolo-{_digest(root, camera)}"


def _entities(camera: CameraConfig, topic: str, has_state: bool) -> Iterator[_Entity]:
    def reading(name: str, source: str, expression: str, **more: str) -> dict[str, Any]:
        return {
            "name": name,
            "state_topic": f"{topic}/{source}",
            "value_template": f"{{{{ {expression} }}}}",
            **more,
        }

    if has_state:
        state = reading("Connected", "state", _on_if("value_json.state == 'up'"), device_class="connectivity")
        yield "binary_sensor", ("state",), state | {"entity_category": "diagnostic"}
    objects = reading("Objects", "objects", "value_json.total", state_class="measurement")
    by_class = {
        "json_attributes_topic": f"{topic}/objects",
        "json_attributes_template": "{{ value_json.by_class | tojson }}",
    }
    yield "sensor", ("objects",), objects | by_class
    for zone in camera.zones:
        inside = f"value_json.zones[{_literal(zone.name)}]"
        count = reading(
            f"{zone.name} count", "counts", f"{inside} | default(None)", state_class="measurement"
        )
        yield "sensor", ("zone", zone.name), count
        occupied = reading(
            f"{zone.name} occupancy", "counts", _on_if(f"{inside} | default(0)"), device_class="occupancy"
        )
        yield "binary_sensor", ("zone", zone.name, "occupancy"), occupied
    for line in camera.lines:
        for way in ("in", "out"):
            total = f"value_json.lines.get({_literal(line.name)}, {{}}).get('{way}')"
            yield (
                "sensor",
                ("line", line.name, way),
                reading(f"{line.name} {way}", "counts", total, state_class="total_increasing"),
            )
    if camera.zones or camera.lines:
        event = reading("Event", "events", "dict(value_json, event_type=value_json.type) | tojson")
        yield "event", ("event",), event | {"event_types": _EVENT_TYPES}


def _on_if(condition: str) -> str:
    return f"'ON' if {condition} else 'OFF'"


def _literal(name: str) -> str:
    """A name as a string of Jinja's, which reads JSON's escapes but not its surrogate pairs."""
    return json.dumps(name, ensure_ascii=False)


def _digest(*parts: str) -> str:
    """Ids may hold only ASCII letters, digits, _ and -, and must outlast restarts."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:12]
