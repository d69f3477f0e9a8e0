"""A page whose cameras a test drives by hand, and Chromium to look at it."""

import json
import os
import re
import threading
import time
import uuid
from urllib.parse import urlsplit

import av
import cv2
import numpy as np

from edge_yolo import Frame, Result
from edge_yolo.service.config import CameraConfig
from edge_yolo.service.events.database import EventReader
from edge_yolo.service.events.journal import EventJournal
from edge_yolo.service.page.access import Access
from edge_yolo.service.retention import Limits
from tests.servers import fetch, find_program, free_port, until
from tests.streaming.doubles import HandFeed, boxes, site_of

MARKUP = '<img src=x onerror="document.title=1"> & "{a}\\'


class Served:
    """`keys` are every camera's, and `site` replaces the Site's fields."""

    def __init__(self, rig, *names, token=None, port=None, keys=None, **site):
        rig.needs("aiohttp", "prometheus_client")
        from edge_yolo.service.page.server import PageSink

        self.port, self.feeds, self._keys, self._site = port or free_port(), {}, keys or {}, site
        self.url, self.stopping = f"http://127.0.0.1:{self.port}", threading.Event()
        self.scenes, self._turn = {}, threading.Lock()
        self.sink = PageSink(Access.parse(str(self.port), token))
        self.sink.open(self.stopping)
        self.watch(*names)
        self._closed, self._player = threading.Event(), threading.Thread(target=self._play)
        self._player.start()
        rig.keep(self)

    def watch(self, *names):
        with self._turn:
            self.feeds = {name: self.feeds.get(name) or HandFeed(name) for name in names}
            cameras = {name: CameraConfig(name=name, source="-", **self._keys) for name in names}
            self.sink.watch(site_of(*self.feeds.values())._replace(cameras=cameras, **self._site))

    def play(self, name, pixels, found=None, **more):
        """The camera gives this result five times a second, until it is taken out of `scenes`."""
        self.scenes[name] = Result(
            Frame((pixels,)), boxes() if found is None else found, 1.0, camera=name, **more
        )

    def json(self, path):
        return json.loads(fetch(f"{self.url}/{path}")[1])

    def close(self):
        self._closed.set()
        self._player.join()
        self.sink.close()

    def _play(self):
        while not self._closed.wait(0.2):
            with self._turn:
                for name in self.feeds:
                    if scene := self.scenes.get(name):
                        self.sink.add(scene)


def event(**keys):
    crossing = {} if "type" in keys else {"type": "cross", "line": "door", "direction": "in"}
    moment = {"source": "gate", "frame": 0, "time_s": 0.0, "timestamp": time.time()}
    seen = {"label": "car", "tracker_id": 1, "xyxy": [400, 100, 600, 300]}
    return {"id": uuid.uuid4().hex, **crossing, **moment, **seen, **keys}


def store(folder, events):
    """Each snapshot is 640x360, and white in the event's box. Each clip lasts for a second."""
    journal = EventJournal(folder, None, Limits())
    picture = cv2.rectangle(np.zeros((360, 640, 3), np.uint8), (400, 100), (600, 300), (255, 255, 255), -1)
    for each in events:
        journal.record(each["source"], [each], [], time.time())
        if "snapshot" in each:
            cv2.imwrite(str(folder / each["snapshot"]), picture)
        if "clip" in each:
            with av.open(folder / each["clip"], "w") as clip:
                stream = clip.add_stream("h264", 5, width=640, height=360)
                for frame in [av.VideoFrame.from_ndarray(picture, "bgr24") for _ in range(5)] + [None]:
                    clip.mux(stream.encode(frame))
    journal.save()
    journal.close()
    return EventReader(folder)


class Browser:
    def __init__(self):
        from selenium import webdriver

        options = webdriver.ChromeOptions()
        options.binary_location = find_program("chromium")
        flags = """headless disable-gpu disable-quic no-first-run disable-background-networking disable-sync
            disable-component-update no-proxy-server lang=en-US"""
        for flag in [*flags.split(), *(["no-sandbox"] if os.geteuid() == 0 else [])]:
            options.add_argument(f"--{flag}")
        options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
        options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
        self.driver = webdriver.Chrome(options, webdriver.ChromeService(find_program("chromedriver")))
        self.run = self.driver.execute_script
        self.tell("Network.enable")

    def close(self):
        self.driver.quit()

    def tell(self, command, **parameters):
        self.driver.execute_cdp_cmd(command, parameters)

    def open(self, url, phone=False):
        width, height = (390, 844) if phone else (1280, 800)
        self.tell(
            "Emulation.setDeviceMetricsOverride",
            width=width,
            height=height,
            deviceScaleFactor=1,
            mobile=phone,
        )
        self.tell("Emulation.setTouchEmulationEnabled", enabled=phone)
        self._phone, self._origin = phone, "http://" + urlsplit(url).netloc.rpartition("@")[2]
        self.driver.get(url)

    def leave(self):
        """Gives the page's own errors, but for requests that failed."""
        self.driver.get("about:blank")
        self.throttle(None)
        return [entry["message"] for entry in self.driver.get_log("browser") if entry["source"] != "network"]

    def throttle(self, kbit_s):
        rate = kbit_s * 1000 / 8 if kbit_s else -1
        self.tell(
            "Network.emulateNetworkConditions",
            offline=False,
            latency=0,
            downloadThroughput=rate,
            uploadThroughput=rate,
        )

    def shown(self, selector, value="e.innerText"):
        """A value for each visible element."""
        visible = "[...document.querySelectorAll(arguments[0])].filter(e => e.checkVisibility())"
        return self.run(f"return {visible}.map(e => {value})", selector)

    def text(self, selector):
        """Of all such elements, with single spaces."""
        return " ".join(" ".join(self.shown(selector)).split())

    def expect(self, selector, pattern):
        until(
            lambda: re.fullmatch(pattern, self.text(selector)),
            lambda: f"{pattern!r}, after {self.text(selector)!r},",
        )

    def box(self, selector):
        return until(lambda: self.shown(selector, "e.getBoundingClientRect()"), selector)[0]

    def click(self, selector):
        self.box(selector)
        self.run("document.querySelector(arguments[0]).scrollIntoView({block: 'nearest'})", selector)
        self.drag(selector, (0.5, 0.5))

    def drag(self, selector, *points):
        """With the mouse, or on a phone a finger, through fractions of an element. One point is a tap."""
        box = self.box(selector)
        places = [{"x": box["x"] + x * box["width"], "y": box["y"] + y * box["height"]} for x, y in points]
        for step, place in [(0, places[0]), *((1, place) for place in places[1:]), (2, places[-1])]:
            if self._phone:
                kind = ("touchStart", "touchMove", "touchEnd")[step]
                self.tell("Input.dispatchTouchEvent", type=kind, touchPoints=[place] * (step < 2))
            else:
                kind = ("mousePressed", "mouseMoved", "mouseReleased")[step]
                buttons = {"button": "left", "buttons": int(step < 2), "clickCount": int(step != 1)}
                self.tell("Input.dispatchMouseEvent", type=kind, **buttons, **place)

    def type(self, selector, text):
        self.click(selector)
        until(lambda: self.run("return document.activeElement.matches(arguments[0])", selector))
        self.run("document.activeElement.select()")
        self.tell("Input.insertText", text=text)

    def choose(self, selector, text):
        from selenium.webdriver.support.select import Select

        def values():
            return self.shown(selector, "[...e.options].map(option => option.value)")[0]

        until(lambda: text in values())
        Select(self.driver.find_element("css selector", selector)).select_by_index(values().index(text))

    def clipboard(self):
        self.tell("Browser.grantPermissions", origin=self._origin, permissions=["clipboardReadWrite"])
        return self.run("return navigator.clipboard.readText()")

    def screen(self, selector):
        """The element as it is on the screen, in BGR, once it has faded in."""
        box = self.box(selector)
        until(lambda: not self.run("return document.getAnimations().length"))
        whole = cv2.imdecode(np.frombuffer(self.driver.get_screenshot_as_png(), np.uint8), cv2.IMREAD_COLOR)
        return whole[round(box["top"]) : round(box["bottom"]), round(box["left"]) : round(box["right"])]
