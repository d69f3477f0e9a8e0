"""A backend that shows another each frame whole and in overlapping tiles, so that small objects are seen."""

from collections.abc import Sequence
from dataclasses import dataclass

from edge_yolo.backends.protocol import Backend, Pending
from edge_yolo.core.detections import Detections
from edge_yolo.core.frame import Frame
from edge_yolo.core.masks import Bounds
from edge_yolo.core.settings import Settings
from edge_yolo.core.tracing import begin
from edge_yolo.ops.tiles import merged, views_of


@dataclass
class _Pending:
    frames: list[tuple[list[Bounds], Pending]]
    settings: Settings

    def collect(self) -> list[Detections]:
        return [self._merged(views, pending.collect()) for views, pending in self.frames]

    def _merged(self, views: list[Bounds], found: list[Detections]) -> Detections:
        if len(views) == 1:
            return found[0]
        begin("merge")
        whole = merged(views, found, self.settings)
        begin(None)
        return whole


class TiledBackend:
    """Implements Backend, and owns `inner`."""

    batch = 1  # one frame's tiles fill the inner backend's batches
    depth = 2

    def __init__(self, inner: Backend, tile: int) -> None:
        self._inner, self._tile, self.on_gpu = inner, int(tile), inner.on_gpu
        self.spec, self.description = inner.spec, f"{inner.description}, in tiles of {tile}"

    def submit(self, frames: Sequence[Frame], settings: Settings) -> _Pending:
        started = []
        for frame in frames:
            views = views_of(frame.size, self._tile)
            if self.on_gpu and len(views) > 1 and not frame.on_device:  # one upload serves every tile
                begin("upload")
                frame = frame.to_gpu()
                begin(None)
            started.append((views, self._inner.submit([frame.crop(*view) for view in views], settings)))
        return _Pending(started, settings)

    def detect(self, frames: Sequence[Frame], settings: Settings) -> list[Detections]:
        return self.submit(frames, settings).collect()

    def time_layers(self, frame: Frame, settings: Settings, rounds: int) -> dict[str, list[float]]:
        """For one tile."""
        return self._inner.time_layers(frame.crop(*views_of(frame.size, self._tile)[-1]), settings, rounds)

    def close(self) -> None:
        self._inner.close()
