import base64
import json
import os
import socket
import threading
from types import SimpleNamespace

import cv2
import numpy as np
import pytest

from edge_yolo.service.page.access import Access
from edge_yolo.streaming.result import Result
from tests.servers import fetch, find_program, free_port, until
from tests.squares import save_model
from tests.streaming.doubles import HandFeed, boxes, result, site_of

pytestmark = pytest.mark.servers

MARKUP = '<img src=x onerror="document.title=1"> & "{a}\\'


@pytest.fixture
def page(rig):
    rig.needs("aiohttp", "prometheus_client")
    from edge_yolo.service.page.server import PageSink

    def serve(token=None):
        port = free_port()
        sink = rig.keep(PageSink(Access.parse(str(port), token)))
        sink.open(threading.Event())
        sink.watch(site_of(HandFeed(MARKUP)))
        return sink, f"http://127.0.0.1:{port}"

    return serve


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
    assert cv2.imdecode(np.frombuffer(pictures[-1], np.uint8), cv2.IMREAD_COLOR)[89, 35].max() > 100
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


def test_every_address_refuses_a_foreign_host_and_a_wrong_token(page):
    sink, url = page("sésame-1234")
    sink.add(result(boxes(), camera=MARKUP))
    right, wrong = (
        f"Basic {base64.b64encode(text.encode()).decode()}" for text in ("any:sésame-1234", "any:x")
    )
    for address in (
        f"{url}/{path}" for path in ("", "page.js", "status", "metrics", "healthz", "cameras/0.jpg")
    ):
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


def open_browser(rig):
    rig.needs("selenium", programs=["chromium", "chromedriver"])
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = find_program("chromium")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-sync"
    for flag in [*flags.split(), "disable-component-update", *(["no-sandbox"] if os.geteuid() == 0 else [])]:
        options.add_argument(f"--{flag}")
    options.add_argument("--no-proxy-server")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    browser = webdriver.Chrome(options, webdriver.ChromeService(find_program("chromedriver")))
    rig.keep(SimpleNamespace(close=browser.quit))
    return browser


def test_a_browser_shows_pictures_states_and_names_as_text(rig):
    save_model(rig.folder / "m.onnx", names=("<b>red</b>", "green", "blue"))
    camera, browser = rig.camera().start(), open_browser(rig)
    cameras = [{"name": MARKUP, "source": camera.url}]
    sinks = {"serve": {"address": 0}}
    pipeline = {
        "version": 1,
        "model": "m.onnx",
        "detector": {"backend": "cpu"},
        "cameras": cameras,
        "sinks": sinks,
    }
    (rig.folder / "p.yaml").write_text(json.dumps(pipeline))
    product = rig.product("run", "p.yaml", EDGE_YOLO_TOKEN="open-sesame")
    browser.get(product.url.replace("//", "//any:open-sesame@"))

    def shown(selector, attribute="innerText"):
        return browser.execute_script(
            f"return [...document.querySelectorAll('{selector}')].map(e => e.{attribute})"
        )

    until(lambda: shown("img", "naturalWidth") == [96] and shown(".counts li") == ["<b>red</b>1"])
    assert (shown("h2"), shown(".state")) == ([MARKUP], ["live"])
    first = shown("img", "src")
    until(lambda: shown("img", "src") != first)
    camera.kill()
    until(lambda: shown(".state") == ["down"] and "No signal" in shown(".notice")[0])
    assert product.stop() == 0
    until(lambda: shown("#summary") == ["board unreachable"])
