"""The ring's slots, and launching their work: plainly the first time, then as one CUDA graph."""

import math
import threading
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from edge_yolo.backends.gpu.cuda.device import pycuda
from edge_yolo.backends.gpu.cuda.kernels import Kernels
from edge_yolo.backends.gpu.cuda.letterbox import Letterbox
from edge_yolo.backends.gpu.cuda.selection import DeviceTensor, SelectionBuffers, Selector, check_tensors
from edge_yolo.backends.gpu.cuda.streams import Event, Graph, StageTimer, Stream
from edge_yolo.backends.gpu.engine.execution import Context, Engine, Shape
from edge_yolo.backends.gpu.engine.layer_times import time_layers
from edge_yolo.core.detections import Detections
from edge_yolo.core.errors import InputError, SetupError
from edge_yolo.core.frame import Frame
from edge_yolo.core.head import HeadSpec
from edge_yolo.core.log import log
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
        self.selection = SelectionBuffers(largest.head, batch, resources)
        # Its own stream lets this upload overlap the previous batch's network.
        self.uploads = resources.enter_context(closing(Stream()))
        # A Jetson has no core or watts to spare for spinning through a whole network.
        self.done = resources.enter_context(closing(Event(sleeps=engine.device.integrated)))
        self.timer = resources.enter_context(closing(StageTimer()))
        self._labels = spec.labels

    def load(self, frames: Sequence[Frame], size: Size, settings: Settings) -> Ticket:
        self.timer.start(self.uploads)
        self.selection.load(settings, self.uploads)
        placements = self.letterbox.load(frames, size, self.uploads)
        self.timer.passed("upload", self.uploads)
        return Ticket(frames, size, placements, settings)

    def finish(self) -> None:
        ticket = self.ticket
        if ticket is None:
            return
        self.done.wait()
        begin("download")
        ticket.detections = [
            self.selection.of_frame(index, ticket.size).in_source(placement, self._labels, ticket.settings)
            for index, placement in enumerate(ticket.placements)
        ]
        begin(None)
        if self.timer.recording:
            self.timer.report(uploaded=not all(frame.on_device for frame in ticket.frames))
        ticket.frames, self.ticket = (), None


# Each input shape in use has a TensorRT context and its graphs. There is room for every batch size at eight
# input sizes, and at least for every fitted size of a 640 model. Beyond that, the stalest is reused.
KEPT_SIZES, FEWEST_KEPT_SHAPES = 8, 40
# Another thread can spoil a capture by waiting for the whole device, as torch.cuda.synchronize() does.
_CAPTURE_TRIES = 3


def at_size(spec: ModelSpec, size: Size) -> ModelSpec:
    """The model as the engine runs it."""
    return replace(spec, input=replace(spec.input, height=size[0], width=size[1]), head=spec.head_at(size))


@dataclass
class _Execution:
    """The engine at one input shape."""

    context: Context
    head: HeadSpec
    output_shapes: dict[str, Shape]
    tensors: dict[str, DeviceTensor]
    has_run: bool = False  # TensorRT sets itself up on the first run, which a capture cannot hold
    is_set_up: bool = False  # that run is known to have finished
    # By slot, frame count, and whether the profiler's events are in it.
    graphs: dict[tuple[Slot, int, bool], Graph] = field(default_factory=dict)

    def drop_graphs(self) -> None:
        while self.graphs:
            self.graphs.popitem()[1].close()


class Launcher:
    """Safe on any thread where the device is current. Its memory is released with `resources`."""

    def __init__(
        self, engine: Engine, spec: ModelSpec, largest: ModelSpec, beside: Path | None, resources: ExitStack
    ) -> None:
        self._engine, self._spec = engine, spec
        self._lock = threading.Lock()
        self._kernels = resources.enter_context(closing(Kernels(engine.device, beside)))
        self._selector = Selector(largest.head, engine.input.max[0], engine.stream, resources)
        self._executions: OrderedDict[Shape, _Execution] = OrderedDict()
        self._most_shapes = max(KEPT_SIZES * engine.input.max[0], FEWEST_KEPT_SHAPES)
        self._idle: list[Context] = []
        self._failed_captures = 0  # in a row
        resources.callback(self._drop_graphs)

    @property
    def uses_graphs(self) -> bool:
        return self._failed_captures < _CAPTURE_TRIES

    def check(self, size: Size) -> None:
        """Refuse now, and not at the first frame, a spec that does not describe the engine."""
        with self._lock:
            execution = self._execution(1, size)
        check_tensors(execution.head, execution.tensors)

    def launch(self, slot: Slot, count: int, size: Size) -> None:
        stream = self._engine.stream
        with self._lock:
            execution = self._execution(count, size)
            stream.follow(slot.uploads.handle)
            graph = execution.graphs.get((slot, count, slot.timer.recording))
            if graph is None and execution.has_run and self.uses_graphs:
                graph = self._capture(execution, slot, count, size)
            if graph:
                graph.launch()
            else:
                self._enqueue(execution, slot, count, size)
            slot.done.record(stream)

    def drain(self) -> None:
        with self._lock:
            self._engine.stream.wait()

    def time_layers(self, size: Size, rounds: int) -> dict[str, list[float]]:
        with self._lock:
            return time_layers(self._engine, (self._engine.input.min[0], 3, *size), rounds)

    def run_network(self, tensor: NDArray[Any]) -> dict[str, NDArray[Any]]:
        engine, source = self._engine, self._engine.input
        if tensor.ndim != 4 or tensor.shape[1] != 3 or not len(tensor):
            raise InputError(f"The network takes N x 3 x H x W, not {tensor.shape}.")
        tensor, count = np.ascontiguousarray(tensor, source.dtype), len(tensor)
        with self._lock:
            execution = self._execution(count, (tensor.shape[2], tensor.shape[3]))
            engine.buffers[source.name].write(tensor, engine.stream)
            execution.context.enqueue(engine.stream)
            return {
                name: engine.buffers[name].read(shape, execution.tensors[name].dtype, engine.stream)[:count]
                for name, shape in execution.output_shapes.items()
                if name in execution.head.tensors
            }

    def _execution(self, count: int, size: Size) -> _Execution:
        shape = (max(count, self._engine.input.min[0]), 3, *size)
        if shape not in self._executions:
            if len(self._executions) == self._most_shapes:
                self._engine.stream.wait()  # the context and graphs that are about to change may be running
                stalest = self._executions.popitem(last=False)[1]
                stalest.drop_graphs()
                self._idle.append(stalest.context)
            self._executions[shape] = self._new_execution(shape)
        self._executions.move_to_end(shape)
        return self._executions[shape]

    def _new_execution(self, shape: Shape) -> _Execution:
        engine = self._engine
        self._idle = self._idle or [engine.new_context()]
        shapes = self._idle[-1].set_shape(shape)
        tensors = {
            output.name: DeviceTensor(
                engine.buffers[output.name].address, math.prod(shapes[output.name]) // shape[0], output.dtype
            )
            for output in engine.outputs
            if output.name in shapes
        }
        return _Execution(self._idle.pop(), self._spec.head_at((shape[2], shape[3])), shapes, tensors)

    def _enqueue(self, execution: _Execution, slot: Slot, count: int, size: Size) -> None:
        engine, source = self._engine, self._engine.input
        job = self._selector.job(execution.head, execution.tensors, slot.selection)
        address = engine.buffers[source.name].address
        passed = partial(slot.timer.passed, stream=engine.stream)
        passed("wait")
        slot.letterbox.launch(self._kernels, count, size, address, source.dtype, engine.stream)
        passed("letterbox")
        execution.context.enqueue(engine.stream)
        passed("network")
        self._selector.decode(self._kernels, job, count)
        if execution.head.nms:  # otherwise the next kernel only ranks, which counts as decoding
            passed("box_decode")
        self._selector.suppress(self._kernels, job, count)
        passed("nms" if execution.head.nms else "box_decode")
        if self._selector.gather_extras(self._kernels, job, count):
            passed("extras")
        execution.has_run = True

    def _capture(self, execution: _Execution, slot: Slot, count: int, size: Size) -> Graph | None:
        if not execution.is_set_up:
            self._engine.stream.wait()
            execution.is_set_up = True
        try:
            graph = Graph(self._engine.stream, lambda: self._enqueue(execution, slot, count, size))
        except (SetupError, pycuda().Error) as error:
            self._failed_captures += 1
            if not self.uses_graphs:
                log.warning(
                    "This engine cannot be captured as a CUDA graph (%s), so its steps are launched one by "
                    "one. The results are the same, with a little more latency.",
                    error,
                )
            return None
        self._failed_captures = 0
        execution.graphs[slot, count, slot.timer.recording] = graph
        return graph

    def _drop_graphs(self) -> None:
        for execution in self._executions.values():
            execution.drop_graphs()
