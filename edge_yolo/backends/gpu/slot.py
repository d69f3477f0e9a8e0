"""One place in the ring of submissions in flight."""

import threading
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field

from edge_yolo.backends.gpu.cuda.letterbox import Letterbox
from edge_yolo.backends.gpu.cuda.selection import Exchange
from edge_yolo.backends.gpu.cuda.streams import Event, Stream
from edge_yolo.backends.gpu.cuda.timeline import Timeline
from edge_yolo.backends.gpu.engine.execution import Engine
from edge_yolo.core.detections import Detections
from edge_yolo.core.frame import Frame
from edge_yolo.core.settings import Settings
from edge_yolo.core.spec import ModelSpec, Size
from edge_yolo.core.tracing import begin
from edge_yolo.ops.geometry import Placement


@dataclass(eq=False)
class Ticket:
    """One batch. Until it is finished it keeps its frames alive, as the GPU may be reading them in place."""

    frames: Sequence[Frame]
    size: Size
    placements: list[Placement]
    settings: Settings
    detections: list[Detections] | None = field(default=None, init=False)


class Slot:
    """Whoever needs the slot next finishes its last batch and leaves the results on that batch's ticket.

    So nobody ever waits for another caller to collect. Hold `lock`, and no other slot's, around every use.
    """

    def __init__(self, engine: Engine, spec: ModelSpec, largest: ModelSpec, resources: ExitStack) -> None:
        batch = engine.input.max[0]
        self.lock = threading.Lock()
        self.ticket: Ticket | None = None
        self.letterbox = Letterbox(engine.device, spec.input, batch, largest.input.size, resources)
        self.exchange = Exchange(largest.head, batch, resources)
        # Its own stream lets this upload overlap the previous batch's network.
        self.uploads = resources.enter_context(closing(Stream()))
        # A Jetson has no core or watts to spare for spinning through a whole network.
        self.done = resources.enter_context(closing(Event(sleeps=engine.device.integrated)))
        self.timeline = resources.enter_context(closing(Timeline()))
        self._labels = spec.labels

    def load(self, frames: Sequence[Frame], size: Size, settings: Settings) -> Ticket:
        self.timeline.start(self.uploads)
        self.exchange.load(settings, self.uploads)
        placements = self.letterbox.load(frames, size, self.uploads)
        self.timeline.passed("upload", self.uploads)
        return Ticket(frames, size, placements, settings)

    def finish(self) -> None:
        ticket = self.ticket
        if ticket is None:
            return
        self.done.wait()
        begin("download")
        ticket.detections = [
            self.exchange.selection(index, ticket.size).in_source(placement, self._labels, ticket.settings)
            for index, placement in enumerate(ticket.placements)
        ]
        begin(None)
        if self.timeline.recording:
            self.timeline.report(uploaded=not all(frame.on_device for frame in ticket.frames))
        ticket.frames, self.ticket = (), None
