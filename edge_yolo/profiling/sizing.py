"""How many cameras like a clip this machine carries, found by playing them to a real Pipeline."""

import logging
import math
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from edge_yolo.core.log import log
from edge_yolo.profiling.clip import Clip
from edge_yolo.profiling.figures import MOST_DROPPED, Trial
from edge_yolo.profiling.loopback import RtspServer
from edge_yolo.profiling.service import Service, Window
from edge_yolo.service.document import Document, plain_keys
from edge_yolo.streaming.camera_options import CameraOptions

MOST_CAMERAS = 128
# A count must hold with every camera this much faster. It is for busier scenes, heat and other programs.
HEADROOM = 1.1
# A trial that drops nothing ends at the first of these. A close one goes on, so that no one stall decides it.
SHORT_TRIAL_S, LONG_TRIAL_S = 6.0, 30.0

_STRIDE, _LONGEST_STRIDE = 1.15, 4.0
_CLOSE_ENOUGH = 1.05


def most_that_hold(holds: Callable[[int], bool], guess: int, limit: int) -> int:
    """From 0 to `limit`, and within 5% of the highest. Strides grow until it lies between two trials."""
    held, failed, count, stride = 0, limit + 1, guess, _STRIDE
    while failed > max(held + 1, held * _CLOSE_ENOUGH) or (failed > limit > held):
        count = min(max(count, held + 1), failed - 1)
        held, failed = (count, failed) if holds(count) else (held, count)
        if failed > limit:
            count = math.floor(held * stride)
        else:
            count = (held + failed) // 2 if held else math.ceil(failed / stride)
        stride = min(stride**2, _LONGEST_STRIDE)
    return held


def _is_no_greeting(record: logging.LogRecord) -> bool:
    """Each camera would say that it is up, in every trial."""
    return record.levelno > logging.INFO or record.threadName != "edge-yolo-read"


class PlayedCameras:
    """A service whose cameras each get the clip by RTSP, and so are received and decoded as real ones are."""

    def __init__(
        self, model: str, keywords: dict[str, Any], clip: Clip, fps: float, each: CameraOptions, count: int
    ) -> None:
        """The first `count` sets an engine's batch, as it does under `run`."""
        self.trials: list[Trial] = []
        self._fps, self._each = fps, each
        with ExitStack() as resources:
            log.addFilter(_is_no_greeting)
            resources.callback(log.removeFilter, _is_no_greeting)
            self._server = RtspServer(clip, fps)
            resources.callback(self._server.close)
            keys = {"model": model, "detector": keywords, "cameras": list(map(self._camera, range(count)))}
            self.service = Service(Document(plain_keys(keys), blames=False))
            resources.callback(self.service.close)
            self._resources = resources.pop_all()

    def close(self) -> None:
        self._resources.close()

    def play(self, count: int, haste: float = 1) -> None:
        pipeline = self.service.pipeline
        self._server.fps = self.service.offered_fps = self._fps * haste
        while (present := len(pipeline.lanes)) != count:
            if present < count:
                pipeline.add_camera(self._camera(present))
            else:
                pipeline.remove_camera(pipeline.lanes[-1].feed.name)
        if self._each.fps:
            pipeline.update(fps=self._each.fps * haste)

    def holds(self, count: int) -> bool:
        self.play(count, HEADROOM)
        self.service.settle()
        used_fps = min(self._each.fps or self._fps, self._fps) * HEADROOM
        allowed_per_s, began_s = MOST_DROPPED * count * used_fps, time.monotonic()

        def is_over(results: int, dropped: int) -> bool:
            seconds = time.monotonic() - began_s
            has_failed = seconds >= SHORT_TRIAL_S / 3 and dropped >= allowed_per_s * LONG_TRIAL_S
            has_passed = seconds >= SHORT_TRIAL_S and dropped < allowed_per_s * seconds / 2
            return has_failed or has_passed or seconds >= LONG_TRIAL_S

        return self.judge(self.service.watch(is_over, traced=False))

    def judge(self, window: Window) -> bool:
        rate, count = window.rate, len(window.load.cameras)
        trial = Trial(
            count, round(self._server.fps, 3), window.load.seconds, round(rate.dropped / rate.captured, 4)
        )
        self.trials.append(trial)
        log.info(
            "trial of %d at %g frames a second: %.1f%% dropped", count, trial.fps, 100 * trial.dropped_share
        )
        return rate.dropped < MOST_DROPPED * rate.captured

    def _camera(self, number: int) -> dict[str, Any]:
        keys = {"track": True, "fps": self._each.fps, "motion": self._each.motion}
        return {"name": f"camera {number + 1}", "source": self._server.url(number), **keys}
