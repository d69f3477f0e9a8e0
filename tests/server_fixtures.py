import importlib.util
import signal
import threading
import time
from contextlib import ExitStack, closing
from dataclasses import replace

import pytest

from edge_yolo import Detector, SetupError
from edge_yolo.media.cameras.camera import parse_camera
from edge_yolo.media.cameras.gst_pipelines import gstreamer
from edge_yolo.streaming import camera_feed
from tests.media.cameras.jetson_elements import jetson_elements
from tests.servers import (
    PATIENCE_S,
    Mosquitto,
    Product,
    RtspCamera,
    RtspRelay,
    WebCamera,
    find_program,
    until,
)
from tests.simgpu.fixtures import unavailable
from tests.squares import save_model
from tests.streaming.doubles import bgr


def take(feed, count=1):
    """A running feed's next frames."""
    frames = []
    while len(frames) < count:
        until(lambda: feed.waiting, lambda: f"A frame, after {feed.reason or feed.failure!r},")
        with feed._changed:
            frames += [feed.waiting.popleft().frame] if feed.waiting else []
            feed._changed.notify_all()
    return frames


class Rig:
    """Starts servers and the product in the test's folder, and ends them with the test."""

    def __init__(self, folder, stack):
        self.folder, self._stack = folder, stack

    def needs(self, *modules, programs=()):
        missing = [name for name in modules if not importlib.util.find_spec(name)]
        if missing := missing + [name for name in programs if not find_program(name)]:
            unavailable(
                f"needs {', '.join(missing)}: run .ci/install-servers and install the test-servers extra"
            )

    def keep(self, thing):
        return self._stack.enter_context(closing(thing))

    def camera(self, picture=lambda number: bgr((0, 2, 1)), **options):
        self.needs(programs=["mediamtx"])
        return self.keep(RtspCamera(self.folder, picture, **options))

    def web_camera(self, picture, **options):
        return self.keep(WebCamera(self.folder, picture, **options))

    def relay(self, *camera, **options):
        return self.keep(RtspRelay(*camera, **options))

    def feed(self, source, keep_s=None, on_gpu=False, **changes):
        """A started feed, whose frames the test takes with `take`."""
        feed = camera_feed.CameraFeed(replace(parse_camera(source), **changes))
        if keep_s:
            feed.clips(keep_s)
        self._stack.callback(lambda: (feed.stop(), feed.join(time.monotonic() + 1)))
        feed.start(threading.Condition(), ahead=2, on_gpu=on_gpu)
        return feed

    def broker(self, **options):
        self.needs("paho", programs=["mosquitto", "openssl"])
        return self.keep(Mosquitto(self.folder, **options))

    def product(self, *arguments, **options):
        self.needs("aiohttp", "prometheus_client")
        return self.keep(Product(self.folder, *arguments, **options))

    def gstreamer(self):
        try:
            return gstreamer()[0]
        except SetupError as error:
            unavailable(str(error))


@pytest.fixture
def rig(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("EDGE_YOLO_TOKEN", raising=False)
    save_model(tmp_path / "m.onnx")
    with ExitStack() as stack:
        # A stream waits for its camera for ever, and a test must not.
        stack.callback(
            signal.signal, signal.SIGALRM, signal.signal(signal.SIGALRM, lambda *_: pytest.fail("it hangs"))
        )
        stack.callback(signal.alarm, 0)
        signal.alarm(5 * PATIENCE_S)
        yield Rig(tmp_path, stack)


@pytest.fixture
def gst(rig):
    return rig.gstreamer()


@pytest.fixture
def jetson(gst, monkeypatch):
    monkeypatch.setattr(camera_feed, "is_jetson", lambda: True)
    with jetson_elements(gst):
        yield


@pytest.fixture(params=["desktop", "jetson"])
def either_machine(request):
    """So that a network camera is read through PyAV, and then through GStreamer."""
    if request.param == "jetson":
        request.getfixturevalue("jetson")


@pytest.fixture
def detector(rig):
    return rig.keep(Detector("m.onnx", backend="cpu"))
