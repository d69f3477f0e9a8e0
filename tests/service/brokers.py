"""Hearing what a real Mosquitto is sent, and giving it limits."""

from pathlib import Path
from types import SimpleNamespace

from tests.servers import until


def listen(rig, broker):
    """Payloads by topic, as they arrive. It follows the broker through a restart."""
    from paho.mqtt.client import CallbackAPIVersion, Client

    heard, client = {}, Client(CallbackAPIVersion.VERSION2)
    client.reconnect_delay_set(0.1, 0.1)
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


def broker_with(rig, *lines):
    """Started, with these lines in its configuration."""
    broker = rig.broker()
    with Path(broker.command[-1]).open("a") as config:
        config.write("".join(f"{line}\n" for line in lines))
    return broker.start()
