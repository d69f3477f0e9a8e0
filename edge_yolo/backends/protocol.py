"""The seam between the Detector and the hardware: frames in, detections out."""

from collections.abc import Sequence
from typing import Protocol

from edge_yolo.core.detections import Detections
from edge_yolo.core.frame import Frame
from edge_yolo.core.settings import Settings
from edge_yolo.core.spec import ModelSpec


class Pending(Protocol):
    def collect(self) -> list[Detections]:
        """Wait, and give one result for each frame submitted, in order."""


class Backend(Protocol):
    """Every method is safe on any thread. Work that nobody collects blocks no one and leaks nothing."""

    @property
    def spec(self) -> ModelSpec: ...

    @property
    def description(self) -> str:
        """What runs the network, for the line that states the backend."""

    @property
    def on_gpu(self) -> bool: ...

    @property
    def depth(self) -> int:
        """How many submissions in flight keep the hardware busy."""

    @property
    def batch(self) -> int:
        """How many frames one submission handles at once. Longer lists are still accepted."""

    def submit(self, frames: Sequence[Frame], settings: Settings) -> Pending:
        """Start work on frames of any sizes. The caller leaves their pixels alone until it has collected."""

    def detect(self, frames: Sequence[Frame], settings: Settings) -> list[Detections]:
        """Submit and collect, by whichever way gives the least latency."""

    def time_layers(self, frame: Frame, settings: Settings, rounds: int) -> dict[str, list[float]]:
        """Each layer's milliseconds in each round, for the profiler."""

    def close(self) -> None:
        """Release everything. Repeatable."""
