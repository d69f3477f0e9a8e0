"""Feeds and backends that a test drives by hand."""

import json
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from edge_yolo import Detections, Frame, Result
from edge_yolo.service.config import CameraConfig
from edge_yolo.service.sinks.sink import Site, plain_names
from edge_yolo.streaming.feeds import Feed
from tests.squares import NAMES, picture

PASSWORD = "Zq7@k/#?&=+$ %'\"!,;*(w)Xv9"  # no colon: neither mediamtx nor Mosquitto takes one
PASSWORD_PIECES = ("Zq7", "Xv9")


def bgr(*squares):
    return np.ascontiguousarray(picture(*squares)[..., ::-1])


def boxes(*xyxy, ids=None, **more):
    count = len(xyxy)
    return Detections(
        np.array(xyxy, np.float32).reshape(-1, 4),
        np.full(count, 0.3, np.float32),
        np.zeros(count, np.int32),
        NAMES,
        tracker_id=None if ids is None else np.array(ids, np.int64),
        **more,
    )


def result(found, time_s=0.0, size=(100, 100), timestamp=None, **more):
    frame = Frame((np.zeros((*size, 3), np.uint8),), source="cam", time_s=time_s)
    return Result(frame, found, 1.0, timestamp=timestamp, **more)


def json_lines(path):
    """The whole lines so far."""
    return (
        [json.loads(line) for line in Path(path).read_text().split("\n")[:-1]] if Path(path).exists() else []
    )


class HandFeed(Feed):
    """A camera whose frames come when the test says."""

    def __init__(self, name, period_s=1e-9):
        super().__init__(name)
        self.state, self.period_s = "up", period_s

    def show(self, pixels=None):
        self._put(
            Frame((bgr() if pixels is None else pixels,), source=self.name, index=self.captured), live=True
        )

    def start(self, changed, ahead, on_gpu=False):
        super().start(changed, ahead)
        self.on_start(self)

    on_start = staticmethod(lambda feed: feed.show())

    def _read(self):
        self._stopping.wait()


def site_of(*feeds, outlets=list):
    cameras = {feed.name: CameraConfig(name=feed.name, source="-") for feed in feeds}
    return Site(feeds, cameras, plain_names(cameras), "m.onnx", "CPU", outlets)


class SerialBackend:
    """Like a GPU: it takes several batches, and works on one at a time. It notes when each one starts."""

    description, depth, on_gpu = "a double", 3, False
    spec = SimpleNamespace(baked=None, head=SimpleNamespace(classifier=False))

    def __init__(self, batch=1, takes_s=0.0, find=lambda frames, settings: [boxes() for _ in frames]):
        self.batch, self._takes_s, self._find = batch, takes_s, find
        self.batches, self.starts_s, self._free_s = [], [], 0.0

    def submit(self, frames, settings):
        self.batches.append(list(frames))
        self.starts_s.append(max(time.monotonic(), self._free_s))
        done_s = self._free_s = self.starts_s[-1] + self._takes_s
        found = self._find(frames, settings)
        return SimpleNamespace(collect=lambda: time.sleep(max(done_s - time.monotonic(), 0)) or found)

    def detect(self, frames, settings):
        return self.submit(frames, settings).collect()


def numbered(number):
    """A picture that says its own number, in bars."""
    bits = np.array([number >> place & 1 for place in range(12)], np.uint8)
    return np.ascontiguousarray(np.broadcast_to((255 * bits).repeat(8)[None, :, None], (64, 96, 3)))


def number_in(frame):
    return sum(int(level > 128) << place for place, level in enumerate(frame.planes[0][32, 4::8]))
