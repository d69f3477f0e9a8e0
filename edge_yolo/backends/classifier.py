"""A backend whose one box stands for the whole picture, so that its labels are the picture's classes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from edge_yolo.backends.protocol import Backend, Pending
from edge_yolo.core.detections import ClassScore, Detections
from edge_yolo.core.frame import Frame
from edge_yolo.core.settings import Settings


@dataclass
class _Pending:
    inner: Pending

    def collect(self) -> list[Detections]:
        return list(map(_as_classes, self.inner.collect()))


class ClassifierBackend:
    """Implements Backend, and owns `inner`."""

    def __init__(self, inner: Backend) -> None:
        self._inner, self.spec, self.description = inner, inner.spec, inner.description
        self.on_gpu, self.depth, self.batch = inner.on_gpu, inner.depth, inner.batch

    def submit(self, frames: Sequence[Frame], settings: Settings) -> _Pending:
        return _Pending(self._inner.submit(frames, settings))

    def detect(self, frames: Sequence[Frame], settings: Settings) -> list[Detections]:
        return list(map(_as_classes, self._inner.detect(frames, settings)))

    def time_layers(self, frame: Frame, settings: Settings, rounds: int) -> dict[str, list[float]]:
        return self._inner.time_layers(frame, settings, rounds)

    def close(self) -> None:
        self._inner.close()


def _as_classes(found: Detections) -> Detections:
    classes = tuple(map(ClassScore, found.labels, found.class_id.tolist(), found.confidence.tolist()))
    return replace(found[:0], classes=classes, capped=False, overflowed=False)
