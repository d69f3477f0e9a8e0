import base64
import random
import socket
import time
from urllib.parse import urlencode

import cv2
import numpy as np
import pytest

from edge_yolo.streaming.result import Result
from tests.servers import fetch, until
from tests.service.pages import MARKUP, Served, event, store
from tests.streaming.doubles import boxes, result

pytestmark = pytest.mark.servers


@pytest.fixture
def page(rig):
    def serve(token=None, **site):
        served = Served(rig, MARKUP, token=token, **site)
        return served.sink, served.url

    return serve


def decoded(jpeg):
    return cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR)


def test_nothing_is_drawn_until_someone_watches_and_then_once_for_all(page, monkeypatch):
    drawn, draw = [], Result.draw
    monkeypatch.setattr(Result, "draw", lambda report: drawn.append(report) or draw(report))
    sink, url = page()
    for _ in range(5):
        sink.add(result(boxes((10, 40, 60, 90)), camera=MARKUP))
    assert [fetch(f"{url}/{path}")[0] for path in ("", "status", "metrics", "healthz")] == [200] * 4
    assert not drawn
    pictures = [fetch(f"{url}/cameras/0.jpg")[1] for _ in range(3)]
    assert len(drawn) == 1
    assert decoded(pictures[-1])[89, 35].max() > 100
    assert fetch(f"{url}/cameras/1.jpg")[0] == 404


def test_prometheus_reads_the_metrics_whatever_a_camera_is_called(page):
    from prometheus_client.parser import text_string_to_metric_families

    sink, url = page()
    sink.add(result(boxes(), camera=MARKUP))
    families = text_string_to_metric_families(fetch(f"{url}/metrics")[1].decode())
    values = {
        s.name: s.value for family in families for s in family.samples if s.labels == {"camera": MARKUP}
    }
    expected = {"camera_up": 1, "frames_total": 1, "dropped_frames_total": 0, "latency_seconds_sum": 0.001}
    assert {name: values[f"edge_yolo_{name}"] for name in expected} == expected


def test_every_address_refuses_a_foreign_host_and_a_wrong_token(page, rig):
    sink, url = page("sésame-1234", events=store(rig.folder, [event(id="a", snapshot="a.jpg", clip="a.mp4")]))
    sink.add(result(boxes(), camera=MARKUP))
    right, wrong = (
        f"Basic {base64.b64encode(text.encode()).decode()}" for text in ("any:sésame-1234", "any:x")
    )
    camera = urlencode({"camera": MARKUP})
    paths = f"""/ /page.js /editor.css /status /metrics /healthz /cameras/0.jpg /picture?{camera}
        /layout?{camera} /events /events/hours /events/a/snapshot.jpg /events/a/clip.mp4
        /events/a/thumbnail.jpg?left=1&top=1&right=9&bottom=9"""
    for address in (url + path for path in paths.split()):
        assert fetch(address, Authorization=right)[0] == 200
        assert fetch(address, Authorization="Bearer sésame-1234".encode(), Host="localhost:1")[0] == 200
        assert fetch(address, Authorization=right, Host="localhost.example")[0] == 403
        assert [fetch(address, Authorization=given)[0] for given in ("", wrong, "Basic ?", "Bearer")] == [
            401
        ] * 4


def test_silent_connections_are_capped_and_closed_and_the_page_still_answers(page, rig, monkeypatch, caplog):
    from edge_yolo.service.page import connections

    def closed(client):
        try:
            return not client.recv(1, socket.MSG_DONTWAIT)
        except OSError as error:
            return not isinstance(error, BlockingIOError)

    url = page()[1]
    address = "127.0.0.1", int(url.rpartition(":")[2])
    clients = [rig.keep(socket.create_connection(address)) for _ in range(connections.MAX_CONNECTIONS + 20)]
    clients[-1].sendall(b"GET / HTTP/1.1\r\nHost: loc")
    assert fetch(f"{url}/status")[0] == 200
    assert all(map(closed, clients[:20]))
    with socket.create_connection(address) as confused:
        confused.sendall(b"\x16\x03\x01 not HTTP\r\n\r\n")
        assert b" 400 " in confused.recv(100)
    monkeypatch.setattr(connections, "IDLE_S", 0.2)
    until(lambda: all(map(closed, clients)))
    assert not [record for record in caplog.records if record.exc_info]


def test_a_port_in_use_is_told_before_any_work(page, edge_yolo):
    outcome = edge_yolo("detect", "gone.onnx", "demo://", "--serve", page()[1].removeprefix("http://"))
    assert (outcome.status, "in use" in outcome.err) == (2, True)


def test_a_picture_is_found_by_name_at_the_size_asked_for(rig):
    served = Served(rig, "..", "a/b?c")
    for name, size in (("..", (1080, 1920)), ("a/b?c", (800, 400))):
        served.sink.add(result(boxes((0, 0, size[1] / 2, size[0] / 2)), size=size, camera=name))

    def picture(**query):
        return fetch(f"{served.url}/picture?{urlencode(query)}")

    small = decoded(picture(camera="..", side=500)[1])
    assert (small.shape, small[134, 120].max() > 60, small[150, 120].max() < 30) == (
        (270, 480, 3),
        True,
        True,
    )
    assert decoded(picture(camera="a/b?c", side=9999)[1]).shape == (800, 400, 3)
    assert decoded(fetch(f"{served.url}/cameras/0.jpg")[1]).shape == (720, 1280, 3)
    assert [picture(**query)[0] for query in ({"camera": "x"}, {}, {"camera": "..", "side": "x"})] == [
        404,
        400,
        400,
    ]


def test_the_layout_has_none_of_a_cameras_secrets(rig):
    served = Served(rig, "gate", keys={"password": "hunter22", "roi": (0, 0.5, 1, 1)})
    layout = {"anchor": "bottom", "zones": [], "lines": [], "roi": [0, 0.5, 1, 1], "ignore": []}
    assert served.json("layout?camera=gate") == layout


def test_the_share_inferred_leaves_out_frames_that_are_skipped_dropped_or_held(rig):
    served = Served(rig, "gate")
    feed = served.feeds["gate"]
    for held in (False, True, False, True, False):  # of each ten frames, the network runs on one
        feed.captured, feed.dropped, feed._sampler.skipped = (
            feed.captured + 2,
            feed.dropped + 1,
            feed.skipped + 3,
        )
        served.sink.add(result(boxes(), camera="gate", held=held))
    (camera,) = served.json("status")["cameras"]
    expected = {"seen": 25, "skipped": 15, "dropped": 5, "processed": 5, "inferred": 3, "inferred_share": 0.1}
    assert {key: camera[key] for key in expected} == expected
    lines = fetch(f"{served.url}/metrics")[1].decode().splitlines()
    wanted = {"seen_frames_total": 25.0, "inferred_frames_total": 3.0, "inferred_ratio": 0.1}
    assert {f'edge_yolo_{name}{{camera="gate"}} {value}' for name, value in wanted.items()} <= set(lines)


def test_events_from_memory_are_listed_and_counted_as_stored_ones_are(rig, monkeypatch):
    now, chance = int(time.time()), random.Random(0)
    monkeypatch.setattr(time, "time", lambda: now)
    kinds = [{"type": "cross", "line": "door", "direction": "out"}, {"type": "enter", "zone": "till"}]
    events = [
        event(
            timestamp=now - 1000 * ago,
            source=chance.choice("ab"),
            label=chance.choice("xy"),
            **chance.choice(kinds),
        )
        for ago in range(150, 0, -1)
    ]
    stored, remembered = Served(rig, "a", "b", events=store(rig.folder, events)), Served(rig, "a", "b")
    for each in events:
        remembered.sink.add(result(boxes(), camera=each["source"], events=[each]))
    for query in (
        "",
        "camera=a&label=y&limit=7",
        f"before={events[70]['id']}",
        f"since={now - 5000}&until={now - 2000}",
    ):
        assert remembered.json(f"events?{query}")["events"] == stored.json(f"events?{query}")["events"] != []
    for query in ("", "utc_offset_s=20700&label=x", "days_ago=1&camera=b&utc_offset_s=-12600"):
        ours, theirs = (served.json(f"events/hours?{query}") for served in (remembered, stored))
        assert sorted(map(str, ours.pop("counts"))) == sorted(map(str, theirs.pop("counts"))) != []
        assert ours == theirs


def test_an_events_files_are_served_and_a_damaged_store_says_so(rig):
    served = Served(
        rig, "a", events=store(rig.folder, [event(id="a", snapshot="a.jpg", clip="a.mp4"), event(id="b")])
    )
    assert fetch(f"{served.url}/events/a/clip.mp4", Range="bytes=4-7") == (206, b"ftyp")
    thumbnail = decoded(
        fetch(f"{served.url}/events/a/thumbnail.jpg?left=400&top=100&right=600&bottom=300")[1]
    )
    assert (thumbnail.shape, thumbnail[64, 64].min() > 200, thumbnail[4, 4].max() < 50) == (
        (128, 128, 3),
        True,
        True,
    )
    assert [fetch(f"{served.url}/events/{name}/snapshot.jpg")[0] for name in "abc"] == [200, 404, 404]
    assert [fetch(f"{served.url}/events?{query}")[0] for query in ("limit=0", "since=nan")] == [400, 400]
    (rig.folder / "events.sqlite").write_text("not a database" * 100)
    status, text = fetch(f"{served.url}/events")
    assert (status, b"cannot be read" in text) == (503, True)
