"""What healthy means, for the page, /healthz, /metrics, the exit status and `Pipeline.faults`.

A camera is healthy while it gives results, and a sink while it delivers what it is given.
"""

import threading
import time
from collections.abc import Hashable, Mapping, Sequence
from typing import Literal, NamedTuple

from edge_yolo.core.log import log
from edge_yolo.service.config import CameraConfig
from edge_yolo.streaming.feeds import Feed

HOLD_S = 10.0  # a nearly full disk takes some writes and not others, and must not look well in between
STUCK_S = 30.0


class Fault(NamedTuple):
    kind: Literal["camera", "sink"]
    name: str
    cause: str
    since: float  # Unix time

    def __str__(self) -> str:
        return f"{self.name}: {self.cause}"

    @classmethod
    def dated(cls, kind: Literal["camera", "sink"], name: str, cause: str, since_s: float) -> "Fault":
        """From the monotonic clock, so that it stays right when a board's clock is set."""
        return cls(kind, name, cause, round(time.time() - (time.monotonic() - since_s), 1))


class _Trouble(NamedTuple):
    cause: str
    since_s: float
    over_s: float = float("inf")


class Health:
    """Of one sink's output. Safe on any thread. Troubles with different keys begin and end apart."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._troubles: dict[Hashable, _Trouble] = {}
        self._lock = threading.Lock()

    @property
    def fault(self) -> Fault | None:
        """The oldest trouble."""
        with self._lock:
            first = next(iter(self._current().values()), None)
        return first and Fault.dated("sink", self.name, first.cause, first.since_s)

    def fail(self, cause: str, key: Hashable = None, quiet: bool = False) -> None:
        """Logged when the trouble begins, however often it is told."""
        with self._lock:
            earlier = self._current().get(key)
            since_s = earlier.since_s if earlier else time.monotonic()
            self._troubles[key] = _Trouble(cause.rstrip("."), since_s)
        if not earlier and not quiet:
            log.error(
                "%s is failing: %s. Detection goes on, and it is tried again.", self.name, cause.rstrip(".")
            )

    def recover(self, key: Hashable = None, at_once: bool = False) -> None:
        """The trouble ends if HOLD_S passes with no new failure. `at_once` is for a connection."""
        with self._lock:
            if trouble := self._troubles.get(key):
                over_s = min(trouble.over_s, time.monotonic() + (0 if at_once else HOLD_S))
                self._troubles[key] = trouble._replace(over_s=over_s)

    def _current(self) -> dict[Hashable, _Trouble]:
        now_s = time.monotonic()
        self._troubles = {key: at for key, at in self._troubles.items() if at.over_s > now_s}
        return self._troubles


class CameraHealth:
    """Of all of a pipeline's cameras."""

    def __init__(self) -> None:
        self._cameras: dict[str, tuple[Feed, float]] = {}  # with the longest silence that is normal
        self._heard_s: dict[str, float] = {}

    def watch(self, feeds: Sequence[Feed], cameras: Mapping[str, CameraConfig]) -> None:
        for feed in feeds:
            if self._cameras.get(feed.name, [None])[0] is not feed:
                self.heard(feed.name)
        self._cameras = {feed.name: (feed, _longest_silence_s(cameras[feed.name])) for feed in feeds}

    def heard(self, camera: str) -> None:
        self._heard_s[camera] = time.monotonic()

    def faults(self) -> list[Fault]:
        faults = []
        for name, (feed, limit_s) in self._cameras.items():
            heard_s, state = self._heard_s[name], feed.state
            # A camera that was stopped counts as ended, and keeps the reason for which it was down.
            stopped_while_down = (
                state == "ended" and feed.period_s is not None and (feed.reason or not feed.captured)
            )
            if state in ("connecting", "down") or stopped_while_down:
                faults.append(Fault.dated("camera", name, feed.reason or "no answer yet", heard_s))
            elif state == "up" and time.monotonic() - heard_s > limit_s:
                faults.append(
                    Fault.dated("camera", name, "frames arrive, but detection gives no results", heard_s)
                )
        return faults


def _longest_silence_s(camera: CameraConfig) -> float:
    return max(STUCK_S, 2 * camera.timeout_s, 2 / (camera.fps or 1))
