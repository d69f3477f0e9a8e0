import json
import random
import sqlite3
import threading
import time
from collections import Counter
from contextlib import closing
from itertools import pairwise
from pathlib import Path

import av
import cv2
import pytest

from edge_yolo import InputError, Pipeline
from edge_yolo.service import health
from edge_yolo.service.events import sink as event_sink
from edge_yolo.service.events.database import EventReader
from edge_yolo.service.events.journal import EventJournal
from edge_yolo.service.retention import Limits
from tests.clips import play
from tests.servers import until
from tests.service.brokers import listen
from tests.service.event_scenes import PLACES, crossing, number_shown, save_walk, save_wide_model, walking

CLIP = {"before_s": 0.6, "after_s": 0.4}


@pytest.fixture(autouse=True)
def wide_model(rig):
    save_wide_model(rig.folder / "m.onnx")


def keys(source, **sinks):
    cameras = [{"name": "gate/1", "source": str(source), **PLACES}]
    return {"model": "m.onnx", "detector": {"backend": "cpu"}, "cameras": cameras, "sinks": sinks}


def stored(rig):
    return list(EventReader(rig.folder / "events").oldest())


def numbers_in(path):
    return [number_shown(picture) for _, picture in play(path)]


def packets_of(path):
    with av.open(str(path)) as video:
        return {bytes(packet) for packet in video.demux(video=0) if packet.size}


def started(rig, **keys):
    pipeline = rig.keep(Pipeline(**keys))
    threading.Thread(target=pipeline.run, daemon=True).start()
    return pipeline


@pytest.mark.parametrize(("name", "codec"), [("walk.mp4", "libx264"), ("walk.avi", "mjpeg")])
def test_each_event_has_its_own_frame_and_the_seconds_around_it(rig, edge_yolo, name, codec):
    video = save_walk(rig.folder / name, codec=codec)
    with Pipeline(**keys(video, events={"folder": "events", "clip": CLIP})) as pipeline:
        results = list(pipeline)
    events = edge_yolo("events", "events", "--json", "-").lines
    assert [event["type"] for event in events] == ["cross", "enter", "exit"] * 2
    told = [event for result in results for event in result.dated_events()]
    assert [event | {"timestamp": None} for event in events] == told
    for event in events:
        assert number_shown(cv2.imread(f"events/{event['snapshot']}")) == event["frame"]
        numbers = numbers_in(f"events/{event['clip']}")
        assert all(later == earlier + 1 for earlier, later in pairwise(numbers))
        assert numbers[0] <= event["frame"] - 5 and event["frame"] + 3 <= numbers[-1] < event["frame"] + 16
        assert (packets_of(f"events/{event['clip']}") <= packets_of(video)) == (codec == "libx264")
    assert events[0]["clip"] == events[1]["clip"] != events[3]["clip"]
    with Pipeline(**keys(video, events={"folder": "events", "clip": False, "snapshot": False})) as pipeline:
        totals = [result.lines["door"]["in"] for result in pipeline]
    assert (totals[0], totals[-1], "clip" in stored(rig)[-1]) == (2, 4, False)


def test_snapshots_and_clips_stay_within_max_gb_and_events_outlive_them(rig):
    video, folder = save_walk(rig.folder / "walk.mp4", walks=6), rig.folder / "events"
    folder.mkdir()
    (folder / "mine.jpg").write_bytes(bytes(50_000))
    Pipeline(**keys(video, events={"folder": folder, "clip": CLIP, "max_gb": 20e-6})).run()
    events, files = stored(rig), list(folder.glob("*/*/*"))
    assert len(events) == 18
    assert 0 < sum(path.stat().st_size for path in files) <= 20_000
    assert (events[0]["snapshot"], bool(events[-1]["clip"]), (folder / "mine.jpg").exists()) == (
        None,
        True,
        True,
    )


@pytest.mark.parametrize(
    ("key", "said"),
    [({"reset": "24:00"}, "sinks.events.reset: write a time"), ({"clip": {"before": 1}}, "before_s")],
)
def test_a_mistake_in_its_keys_is_named(rig, key, said):
    with pytest.raises(InputError, match=said):
        Pipeline(**keys("demo://live", events={"folder": "events", **key}))


@pytest.mark.servers
def test_a_stuck_snapshot_drops_no_event_and_a_camera_that_goes_leaves_its_clip(rig, monkeypatch):
    free, camera = threading.Event(), rig.camera(walking, fps=20).start()
    rig._stack.callback(free.set)
    monkeypatch.setattr(event_sink, "_SNAPSHOT_BACKLOG", 1)
    monkeypatch.setattr(event_sink, "write_whole", lambda *_: free.wait())
    pipeline = started(rig, **keys(camera.url, events={"folder": "events", "clip": {"after_s": 60}}))
    until(lambda: len(stored(rig)) >= 4)
    assert [fault.name for fault in pipeline.faults] == ["event snapshots"]
    assert not any(event["clip"] for event in stored(rig))
    pipeline.remove_camera("gate/1")
    assert numbers_in(rig.folder / "events" / until(lambda: stored(rig)[0]["clip"]))
    free.set()


@pytest.mark.servers
def test_no_event_misses_the_broker_as_the_store_comes_and_goes(rig):
    camera, broker, path = rig.camera(walking, fps=20).start(), rig.broker().start(), rig.folder / "p.yaml"
    heard, told = listen(rig, broker), []

    def write(**more):
        path.write_text(
            json.dumps({"version": 1, **keys(camera.url, mqtt={"url": broker.url, "device": "d1"}, **more)})
        )

    write()
    with Pipeline.from_file(path) as pipeline:
        changes = {1: {"events": {"folder": "events"}}, 3: {}}
        for result in pipeline:
            told += result.events
            if changes and len(told) >= min(changes):
                write(**changes.pop(min(changes)))
                pipeline.reload()
            elif not changes and result.events and "clip" not in told[-1]:
                break
    assert stored(rig)
    until(
        lambda: (
            {json.loads(at)["id"] for at in heard["edge-yolo/d1/gate-1/events"]} == {at["id"] for at in told}
        )
    )


@pytest.mark.servers
def test_nothing_stored_is_lost_to_kills_or_to_a_broker_outage(rig):
    camera, broker = rig.camera(walking, fps=20).start(), rig.broker().start()
    mqtt = {"url": broker.url, "device": "d1", "detections": False}
    pipeline = keys(camera.url, events={"folder": "events", "clip": CLIP}, mqtt=mqtt)
    (rig.folder / "p.yaml").write_text(json.dumps({"version": 1, **pipeline}))
    heards, chance, count = [listen(rig, broker)], random.Random(0), 0
    for number in range(3):
        product = rig.product("run", "p.yaml")
        until(lambda product=product: " is up" in product.log)
        if number % 2 == 0:
            broker.kill()
        until(lambda count=count: len(stored(rig)) > count + 1)
        until(lambda: any(event["clip"] and event["type"] == "cross" for event in stored(rig)))
        time.sleep(chance.random())
        product.close()
        if number % 2 == 0:
            heards.append(listen(rig, broker.start()))
        count = len(stored(rig))
    camera.kill()
    product, events = rig.product("run", "p.yaml"), stored(rig)

    def arrived():
        return {
            json.loads(at)["id"] for heard in heards for at in heard.get("edge-yolo/d1/gate-1/events", ())
        }

    until(lambda: arrived() == {event["id"] for event in events})
    until(lambda: " is down" in product.log)
    assert product.stop() == 0
    with closing(sqlite3.connect("events/events.sqlite")) as database:
        totals = dict(database.execute("SELECT direction, count FROM totals"))
        assert database.execute("SELECT sum(unsent) FROM events").fetchone() == (0,)
    assert totals == Counter(event["direction"] for event in events if event["type"] == "cross") != {}
    clips = {event["clip"] for event in events} - {None}
    assert (
        clips == {str(path.relative_to("events")) for path in Path("events").glob("clips/*/*.mp4")} != set()
    )
    for event in (event for event in events if event["clip"] and event["snapshot"]):
        assert number_shown(cv2.imread(f"events/{event['snapshot']}")) in numbers_in(
            f"events/{event['clip']}"
        )
    assert not any(topic.endswith("detections") for heard in heards for topic in heard)


@pytest.mark.servers
def test_a_full_disk_loses_no_event_and_holds_up_no_broker(small_disk, rig, monkeypatch):
    monkeypatch.setattr(health, "HOLD_S", 0.1)
    camera, broker, folder = (
        rig.camera(walking, fps=20).start(),
        rig.broker().start(),
        small_disk.path / "events",
    )
    heard, sinks = listen(rig, broker), {"mqtt": {"url": broker.url, "device": "d1"}}
    pipeline = rig.keep(Pipeline(**keys(camera.url, events={"folder": folder, "clip": CLIP}, **sinks)))
    small_disk.fill()
    threading.Thread(target=pipeline.run, daemon=True).start()
    until(lambda: {fault.name for fault in pipeline.faults} == {"events", "event snapshots", "event clips"})
    sent = {json.loads(at)["id"] for at in list(until(lambda: heard.get("edge-yolo/d1/gate-1/events")))}
    small_disk.empty()
    until(lambda: not pipeline.faults)
    assert sent <= {event["id"] for event in EventReader(folder).oldest()}


@pytest.mark.servers
def test_a_backlog_of_a_camera_that_has_gone_arrives_in_order(rig):
    broker, events = rig.broker().start(), [crossing(source="gone") for _ in range(1200)]
    with closing(EventJournal(rig.folder / "events", None, Limits())) as journal:
        journal.forwarding = True
        journal.record("gone", events, [], time.time())
        journal.save()
    heard, mqtt = listen(rig, broker), {"url": broker.url, "device": "d1"}
    Pipeline(**keys(save_walk(rig.folder / "walk.mp4", 1), events={"folder": "events"}, mqtt=mqtt)).run()
    until(lambda: len(heard.get("edge-yolo/d1/gate-1/events", ())) == 3)
    assert list(map(json.loads, heard["edge-yolo/d1/gone/events"])) == events
