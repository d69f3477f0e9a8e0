import json
import re
import time
from contextlib import closing
from itertools import pairwise
from threading import Thread

import cv2
import numpy as np
import pytest
import yaml

from edge_yolo import Pipeline
from edge_yolo.service.config import read_config
from edge_yolo.service.document import Document
from edge_yolo.service.health import Fault
from edge_yolo.streaming.zones import Line, Zone
from tests.server_fixtures import Rig
from tests.servers import fetch, free_port, until
from tests.service.pages import MARKUP, Browser, Served, event, store
from tests.squares import save_model
from tests.streaming.doubles import bgr, boxes, result

pytestmark = pytest.mark.servers

RED, BLUE = (np.full((90, 160, 3), colour, np.uint8) for colour in ((0, 0, 255), (255, 0, 0)))
OLD = r"\d+ s old"
RIGHT_TO_LEFT = "שער 2"
TILL = Zone("till", ((0.1, 0.1), (0.4, 0.1), (0.4, 0.4)))


@pytest.fixture(scope="module")
def chromium():
    Rig(None, None).needs("selenium", programs=["chromium", "chromedriver"])
    with closing(Browser()) as browser:
        yield browser


@pytest.fixture
def browser(rig, chromium):
    yield chromium
    assert chromium.leave() == []


def colours(browser):
    """Each camera's name, and the strongest channel of its picture."""
    strongest = """(() => {
        const image = e.querySelector("img"), canvas = new OffscreenCanvas(1, 1).getContext("2d");
        if (image.naturalWidth) canvas.drawImage(image, 0, 0, 1, 1);
        const [red, , blue] = canvas.getImageData(0, 0, 1, 1).data;
        return [e.querySelector("h2").innerText, red > 200 ? "red" : blue > 200 ? "blue" : null];
    })()"""
    return browser.shown("article", strongest)


def running(rig, cameras, **sinks):
    """A pipeline from a file whose cameras are this YAML, and its page's address."""
    rig.needs("aiohttp", "prometheus_client")
    port = free_port()
    sinks = json.dumps({"serve": {"address": port}, **sinks})
    text = f"version: 1\nmodel: m.onnx\ndetector: {{backend: cpu}}\nsinks: {sinks}\ncameras:\n{cameras}"
    (rig.folder / "p.yaml").write_text(text)
    return rig.keep(Pipeline.from_file("p.yaml")), f"http://127.0.0.1:{port}"


def test_a_real_camera_is_live_then_down_for_a_time_and_names_are_text(rig, browser):
    save_model(rig.folder / "m.onnx", names=("<b>red</b>", "green", "blue"))
    camera = rig.camera().start()
    cameras, sinks = [{"name": MARKUP, "source": camera.url}], {"serve": {"address": 0}}
    keys = {
        "version": 1,
        "model": "m.onnx",
        "detector": {"backend": "cpu"},
        "cameras": cameras,
        "sinks": sinks,
    }
    (rig.folder / "p.yaml").write_text(json.dumps(keys))
    product = rig.product("run", "p.yaml", EDGE_YOLO_TOKEN="open-sesame")
    browser.open(product.url.replace("//", "//any:open-sesame@"))
    browser.expect("#summary, .state, .objects, .inferred", r"All well live In view 1 <b>red</b> \d+%")
    assert (browser.text("article h2"), browser.shown("img", "e.naturalWidth")) == (MARKUP, [96])
    first = browser.shown("img", "e.src")
    until(lambda: browser.shown("img", "e.src") != first)
    camera.kill()
    browser.expect("#summary, .state, .notice", rf"1 fault down for \d+ s No signal .+ This picture is {OLD}")
    browser.expect("#faults", rf"{re.escape(MARKUP)} .+ for \d+ s")
    product.stop()
    browser.expect("#summary, .state", f"Stopped {OLD}")


def test_a_picture_is_not_live_with_a_hung_detector_or_after_a_restart(rig, browser):
    served = Served(rig, "gate")
    served.play("gate", RED)
    browser.open(served.url)
    browser.expect(".state", "live")
    del served.scenes["gate"]
    browser.expect("#summary, #faults, .state", rf"1 camera late gate .*no results for \d+ s {OLD}")
    browser.driver.refresh()  # the picture that it now fetches is no newer for that
    until(lambda: colours(browser) == [["gate", "red"]])
    assert int(until(lambda: re.match(r"\d+|live", browser.text(".state")))[0]) >= 3
    served.close()
    browser.expect("#summary", "Page moved")
    again = Served(rig, "gate", port=served.port)
    until(lambda: colours(browser) == [["gate", None]])
    assert browser.text(".state") == "no picture"
    again.play("gate", BLUE)
    browser.expect("#summary, .state", "All well live")


def test_cameras_keep_their_own_pictures_as_others_come_and_go_and_one_opens_large(rig, browser):
    served = Served(rig, "a", "b")
    served.play("a", RED)
    served.play("b", BLUE)
    browser.open(served.url)
    until(lambda: colours(browser) == [["a", "red"], ["b", "blue"]])
    served.watch("c & d#", "a")
    assert until(lambda: (now := colours(browser))[0][0] != "a" and now) == [["c & d#", None], ["a", "red"]]
    served.play("c & d#", BLUE)
    browser.expect("#summary, .state", "All well live live")
    small = browser.box(".frame")["width"]
    browser.click(".frame")
    browser.expect("article h2", "c & d#")
    assert browser.box(".frame")["width"] > 1.4 * small
    served.watch("a")
    browser.expect("#cameras", "There is no camera c & d# now. Show all cameras")


def test_on_a_slow_link_pictures_say_their_age_and_then_shrink_until_they_are_live(rig, browser):
    served = Served(rig, "gate")
    noise = np.random.default_rng(0).integers(0, 256, (180, 320, 3), np.uint8)
    served.play("gate", cv2.resize(noise, (960, 540)))
    browser.open(served.url)
    until(lambda: browser.shown("img", "e.naturalWidth") == [960])
    assert len(fetch(f"{served.url}/cameras/0.jpg")[1]) > 5 * 128_000 / 8  # so one takes over five seconds
    browser.throttle(128)
    browser.expect(".state", OLD)
    browser.expect("#summary, .state", "Slow link live")
    assert browser.shown("img", "e.naturalWidth")[0] < 480
    browser.throttle(None)
    until(lambda: browser.shown("img", "e.naturalWidth") == [960])


def test_a_failing_sink_shows_first_with_its_cause_and_a_changed_token_is_named(rig, browser):
    fault = Fault("sink", "video", "No space left on <device>", time.time() - 300)
    served = Served(rig, "gate", token="open-sesame", faults=lambda: [fault])
    browser.open(served.url.replace("//", "//any:open-sesame@"))
    browser.expect("#summary, #faults", "1 fault video No space left on <device> for 5 min")
    assert browser.shown("#summary", "e.dataset.tone") == ["bad"]
    assert browser.box("#faults")["bottom"] <= browser.box("article")["top"]
    served.close()
    Served(rig, "gate", token="another-token", port=served.port)
    browser.expect("#summary, #faults", "Token changed .*Reload the page.*")


def test_a_service_that_does_not_answer_is_not_shown_as_well(rig, browser):
    served = Served(rig, "gate")
    served.play("gate", RED)
    browser.open(served.url)
    browser.expect(".state", "live")
    browser.tell("Network.setBlockedURLs", urls=["*"])
    try:
        browser.expect("#summary, .state", f"No answer {OLD}")
    finally:
        browser.tell("Network.setBlockedURLs", urls=[])
    browser.expect("#summary, .state", "All well live")


def test_a_video_that_ended_says_so(rig, browser):
    video = cv2.VideoWriter("v.avi", cv2.VideoWriter_fourcc(*"MJPG"), 5, (96, 64))
    for _ in range(20):
        video.write(bgr((0, 2, 1)))
    video.release()
    pipeline, url = running(rig, "  - {name: film, source: v.avi}")
    next(pipeline)
    browser.open(url)
    until(lambda: browser.shown("img", "e.naturalWidth") == [96])
    pipeline.run()
    browser.expect("#summary, #faults", "Finished Finished Every recording has been read to its end.*")


def test_names_and_figures_are_legible_on_a_phone_and_counts_are_on_a_laptops_screen(rig, browser):
    names = [f"{'north_warehouse_loading_bay_' * 2}camera_{number}" for number in (1, 2)]
    served = Served(rig, *names, keys={"zones": (TILL,)})
    for name, feed in served.feeds.items():
        feed.dropped, feed.reconnects = 123_456_789, 12_345
        lines = {RIGHT_TO_LEFT: {"in": 1234, "out": 56}}
        served.play(
            name, np.zeros((120, 160, 3), np.uint8), boxes((1, 1, 9, 9)), zones={"till": 3}, lines=lines
        )
    browser.open(served.url, phone=True)
    browser.expect(
        "article:first-of-type :is(.counts, .objects)",
        f"{RIGHT_TO_LEFT} 1,234 in · 56 out till 3 inside In view 1 red",
    )
    assert browser.shown("article h2") == names
    assert not any(browser.shown("html, article, h2, li, dd", "e.scrollWidth > e.clientWidth + 1"))
    assert browser.run("return innerWidth") == 390
    inked = "(range => (range.selectNodeContents(e), range.getBoundingClientRect()))(new Range())"
    figures = browser.shown("article:first-of-type dd", inked)
    assert all(b["left"] - a["right"] > 10 or b["top"] >= a["bottom"] for a, b in pairwise(figures))
    name, count = (browser.shown(f".counts .line {part}", inked)[0] for part in ("bdi", "b"))
    assert name["right"] < count["left"]
    served.watch(names[0])
    browser.open(served.url)
    browser.expect(".dropped", "123,456,789 frames")
    assert browser.box(".frame")["height"] > 400
    assert browser.box("article")["bottom"] <= 800


def test_stored_events_are_narrowed_paged_charted_and_opened(rig, browser):
    earlier = [event(timestamp=time.time() - 7200, source=MARKUP, label="person") for _ in range(25)]
    leaving = event(direction="out")
    visit = event(type="exit", zone="<i>till</i>", dwell_s=12.3, snapshot="a.jpg", clip="a.mp4")
    served = Served(rig, "gate", events=store(rig.folder, [*earlier, leaving, visit]))
    served.play("gate", RED)  # or a warning would appear, and move what is about to be clicked
    browser.open(served.url)
    browser.expect("#events li:first-child .text", "car left <i>till</i> after 12 s gate · clip")
    browser.expect("#legend", "25 in 1 out")
    many, one = browser.shown(".bars i", "e.getBoundingClientRect().height")
    assert many / one == pytest.approx(25, rel=0.05)
    until(lambda: browser.shown("#events img", "e.naturalWidth") == [128])
    browser.click("#events button")
    until(lambda: browser.shown("#viewer :is(img, video)", "e.naturalWidth ?? e.videoWidth") == [640, 640])
    browser.click("#viewer button")
    browser.expect("#viewer", "")

    def expect_rows(count):
        until(lambda: len(browser.shown("#events li")) == count)

    browser.click("#older")
    expect_rows(7)
    browser.choose("#by-label", "car")
    expect_rows(2)
    browser.expect("#legend", "1 out")
    browser.choose("#by-camera", MARKUP)
    browser.expect("#events, #events-note", "No events match.")
    browser.choose("#by-camera", "")
    browser.choose("#by-label", "")
    expect_rows(20)
    browser.expect("#legend", "25 in 1 out")
    browser.click(".bars button:has(.out)")
    browser.expect("#events .text b", "(car )?car")


def test_without_a_store_recent_events_are_shown(rig, browser):
    served = Served(rig, "gate", keys={"zones": (TILL,)})
    browser.open(served.url)
    browser.expect("#events-note, #unstored", "No events yet. These are lost at a restart.*")
    served.sink.add(result(boxes(), camera="gate", events=[event(type="enter", zone="till")]))
    browser.expect("#legend, #events .text", "1 entered car entered till gate")


SHAPES = """\
    zones:
      - name: 'no'
        polygon: [[0.0512, 0.1], [0.2, 0.1], [0.2, 0.4], [0.05, 0.4]]
        classes: [red, 1]
        min_s: 2
"""


@pytest.mark.parametrize("phone", [False, True], ids=["mouse", "touch"])
def test_shapes_that_are_drawn_pasted_and_reloaded_lie_where_they_were_drawn(rig, browser, phone):
    """A zone is drawn around the red square as the screen shows it, and must then count it alone."""
    source = rig.camera(lambda number: bgr((0, 3, 1), (1, 0, 3), (2, 5, 3))).start().url
    camera = f"  - name: gate\n    source: {source}\n    anchor: centre\n"
    pipeline, url = running(rig, camera + SHAPES)
    Thread(target=pipeline.run, daemon=True).start()
    browser.open(url, phone)
    browser.expect(".objects", "In view 1 blue 1 green 1 red")
    browser.click(".edit")
    browser.expect("#applied, .state", "live Same as the running pipeline")

    def on_screen(channel):
        """The middle of a square, as fractions of the whole stage with its black bars."""
        screen = browser.screen(".stage").astype(int)
        rows, columns = np.nonzero(screen[..., channel] - np.delete(screen, channel, 2).max(axis=2) > 110)
        return len(rows) > 100 and (np.median(columns) / screen.shape[1], np.median(rows) / screen.shape[0])

    def draw(kind, where, *strokes):
        browser.click(f"[data-kind={kind}]")
        browser.expect("[data-kind][aria-pressed=true]", ".+")
        for stroke in strokes:
            browser.drag(where, *stroke)

    (x, y), blue = until(lambda: on_screen(2)), until(lambda: on_screen(0))
    corners = [(x - 0.08, y - 0.1), (x + 0.08, y - 0.1), (x, y + 0.15)]
    draw("zone", ".stage", *([corner] for corner in [*corners, corners[0]]))
    draw("ignore", ".stage", [(blue[0] - 0.05, blue[1] - 0.08), blue, (blue[0] + 0.05, blue[1] + 0.08)])
    draw("line", ".frame", [(0.3, 0.9), (0.35, 0.5), (0.3, 0.2)])
    browser.drag(".frame", (0.3, 0.2), (0.5, 0.5), (0.35, 0.1))  # one end of it
    draw("roi", ".frame", [(0.5, 0.5), (0.6, 0.6), (0.7, 0.8)])
    browser.drag(".frame", (0.7, 0.8), (0.8, 0.9), (1.01, 1.01))
    browser.drag(".frame", (0.5, 0.5), (0.3, 0.3), (0.01, -0.01))
    browser.drag(".frame", (0.12, 0.25), (0.3, 0.3), (0.12, 0.35))  # the configured zone, as a whole
    browser.click("#undo")
    browser.type("#shapes .line input", "010")
    browser.type("#shapes .zone:nth-child(2) input", "no")
    browser.expect("#applied", "A shape needs mending")
    name = f"${{HOME}}: #1 '{MARKUP} {RIGHT_TO_LEFT} $${{"
    browser.type("#shapes .zone:nth-child(2) input", name)
    browser.click("#copy")
    browser.expect("#copy, #applied", "Copied Not in the running pipeline yet")

    file = rig.folder / "p.yaml"
    file.write_text(file.read_text().replace(SHAPES, browser.clipboard()))
    pipeline.reload()
    browser.expect("#applied", "Same as the running pipeline")
    (config,) = read_config(Document.read(file)).cameras
    assert config.zones[0] == Zone("no", ((0.0512, 0.1), (0.2, 0.1), (0.2, 0.4), (0.05, 0.4)), ("red", 1), 2)
    assert np.mean(config.zones[1].polygon, axis=0) == pytest.approx((3.5 / 6, 1.5 / 4), abs=0.04)
    (line,) = config.lines
    assert (line.name, [*line.start, *line.end]) == ("010", pytest.approx([0.3, 0.9, 0.35, 0.1], abs=0.006))
    assert config.roi == pytest.approx((0.01, 0, 1, 1), abs=0.006)
    browser.click(".edit")
    browser.expect(".counts .zone, .objects", f"no 0 inside {re.escape(name)} 1 inside In view 1 green 1 red")


def test_corners_are_added_nudged_and_removed_and_a_line_is_flipped(rig, browser):
    line = Line("door", (0.6, 0.5), (0.9, 0.5))
    served = Served(rig, "gate", keys={"zones": (TILL,), "lines": (line,)})
    served.play("gate", RED)
    browser.open(f"{served.url}/#camera=gate&edit")

    def written():
        return yaml.safe_load(browser.shown("#yaml")[0])

    browser.box(".surface")
    browser.drag(".surface", (0.35, 0.15))
    browser.drag(".surface", (0.25, 0.25), (0.2, 0.3), (0.1, 0.4))
    assert written()["zones"][0]["polygon"] == [[0.1, 0.1], [0.4, 0.1], [0.4, 0.4], [0.1, 0.4]]
    browser.drag(".surface", (0.4, 0.1))
    browser.click(".remove-corner")
    browser.drag(".surface", (0.1, 0.1))
    browser.driver.switch_to.active_element.send_keys("\ue014")  # the right arrow
    browser.click("#shapes .line button")
    assert written() == {
        "zones": [{"name": "till", "polygon": [[0.102, 0.1], [0.4, 0.4], [0.1, 0.4]]}],
        "lines": [{"name": "door", "from": [0.9, 0.5], "to": [0.6, 0.5]}],
    }
    assert browser.box(".way")["bottom"] < browser.box(".surface .line polyline.edge")["top"]
    assert Line("door", line.end, line.start).side((0.75, 0.4)) > 0  # so "in" is marked on the right side
    browser.click("#revert")
    browser.expect("#applied", "Same as the running pipeline")
