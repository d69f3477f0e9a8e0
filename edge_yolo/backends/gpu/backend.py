"""The TensorRT backend: letterbox, network, decode and NMS all on the GPU, with several frames in flight."""

import itertools
import operator
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from edge_yolo.backends.gpu.cuda.device import refuse_fork
from edge_yolo.backends.gpu.cuda.transfers import release_idle_memory
from edge_yolo.backends.gpu.engine.execution import Engine
from edge_yolo.backends.gpu.launcher import Launcher, Slot, Ticket, at_size
from edge_yolo.core.detections import Detections
from edge_yolo.core.errors import InputError, ModelError
from edge_yolo.core.frame import Frame
from edge_yolo.core.log import log
from edge_yolo.core.settings import Settings
from edge_yolo.core.spec import ModelSpec, Size
from edge_yolo.ops.geometry import Placement, fitted_size, place


class GpuBackend:
    """Implements Backend, and owns the engine. Compiled kernels are also kept next to the file `beside`."""

    depth = 3  # one batch being uploaded, one running, one being read
    on_gpu = True

    def __init__(self, engine: Engine, spec: ModelSpec, fit: bool, beside: Path | None = None) -> None:
        self.spec, self.batch, self.description = spec, engine.input.max[0], engine.description
        self._engine, self._fit = engine, fit
        self._turns = itertools.count()
        self._closed = threading.Event()
        self.warns_of_lost_resolution = True
        resources = ExitStack()
        resources.callback(engine.close)
        self._close = engine.device.closer(self, resources.close)
        try:
            with engine.device.current():
                self._open(beside, resources)
        except BaseException:
            self.close()
            raise

    def submit(self, frames: Sequence[Frame], settings: Settings) -> "_Pending":
        if self.spec.baked:
            _require_honoured(settings, self.spec.baked)
        # A frame's result must not depend on its neighbours, so only frames of one input size share a batch.
        groups: dict[Size, list[int]] = {}
        for position, frame in enumerate(frames):
            groups.setdefault(self._network_size(frame.size), []).append(position)
        batches = []
        for size, positions in groups.items():
            for start in range(0, len(positions), self.batch):
                chosen = positions[start : start + self.batch]
                batches.append((chosen, *self._start([frames[at] for at in chosen], size, settings)))
        return _Pending(self, batches)

    def detect(self, frames: Sequence[Frame], settings: Settings) -> list[Detections]:
        return self.submit(frames, settings).collect()

    def time_layers(self, frame: Frame, settings: Settings, rounds: int) -> dict[str, list[float]]:
        self.detect([frame], settings)  # leaves the picture in the engine's input
        with self._holding(self._slots[0]):
            return self._launcher.time_layers(self._network_size(frame.size), rounds)

    def run_network(self, tensor: NDArray[Any]) -> dict[str, NDArray[Any]]:
        """The head's raw tensors for an N x 3 x H x W input, for checks."""
        with self._holding(self._slots[0]):
            return self._launcher.run_network(tensor)

    @property
    def uses_graphs(self) -> bool:
        """False once capturing has been given up."""
        return self._launcher.uses_graphs

    def close(self) -> None:
        self._close()
        release_idle_memory()

    def _open(self, beside: Path | None, resources: ExitStack) -> None:
        size, multiple = self._within_profile(self.spec.input.size), self.spec.input.multiple or 1
        if size[0] % multiple or size[1] % multiple:
            raise ModelError(
                f"The engine takes {size[0]}x{size[1]}, but its spec needs multiples of {multiple}. "
                "Correct --spec, or build the engine again."
            )
        largest = at_size(self.spec, size)
        self._launcher = Launcher(self._engine, self.spec, largest, beside, resources)
        self._launcher.check(self._network_size(self.spec.input.size))
        self._slots = [Slot(self._engine, self.spec, largest, resources) for _ in range(self.depth)]
        resources.callback(_finish_all, self._slots, self._closed)

    def _within_profile(self, size: Size) -> Size:
        low, high = self._engine.input.min, self._engine.input.max
        return min(max(size[0], low[2]), high[2]), min(max(size[1], low[3]), high[3])

    def _network_size(self, source: Size) -> Size:
        wanted = fitted_size(self.spec.input, source) if self._fit else self.spec.input.size
        return self._within_profile(wanted)

    @contextmanager
    def _holding(self, slot: Slot) -> Iterator[Slot]:
        """With the device current. close() waits for whoever holds any slot."""
        refuse_fork()
        with slot.lock:
            if self._closed.is_set():
                raise InputError("This detector is closed. Make a new one.")
            with self._engine.device.current():
                yield slot

    def _start(self, frames: Sequence[Frame], size: Size, settings: Settings) -> tuple[Slot, Ticket]:
        with self._holding(self._slots[next(self._turns) % self.depth]) as slot:
            slot.finish()
            try:
                ticket = slot.load(frames, size, settings)
                self._launcher.launch(slot, len(frames), size)
                slot.ticket = ticket
            except BaseException:
                # No ticket covers what was queued, and the next user will overwrite the slot's memory.
                slot.uploads.wait()
                self._launcher.drain()
                raise
        if self.warns_of_lost_resolution and size != self.spec.input.size:
            self._warn_of_lost_resolution(ticket.placements, size)
        return slot, ticket

    def _warn_of_lost_resolution(self, placements: Sequence[Placement], size: Size) -> None:
        for at in placements:
            full = place(self.spec.input, (at.source_height, at.source_width), self.spec.input.size)
            if at.height < full.height or at.width < full.width:
                self.warns_of_lost_resolution = False
                source = f"{at.source_width}x{at.source_height}"
                log.warning(
                    f"This engine's input is {size[1]} wide and {size[0]} high, so a {source} frame is seen "
                    f"at {at.width}x{at.height}, not {full.width}x{full.height}, and small objects may be "
                    f"missed. Build with --fit {source}, or with no --fit."
                )
                return

    def _results(self, slot: Slot, ticket: Ticket) -> list[Detections]:
        refuse_fork()
        with slot.lock:
            if slot.ticket is ticket and not self._closed.is_set():
                with self._engine.device.current():
                    slot.finish()
        if ticket.detections is None:
            raise InputError("This detector was closed after a GPU error, before its results were ready.")
        return ticket.detections


class _Pending:
    def __init__(self, backend: GpuBackend, batches: list[tuple[list[int], Slot, Ticket]]) -> None:
        self._backend, self._batches = backend, batches

    def collect(self) -> list[Detections]:
        found: dict[int, Detections] = {}
        for positions, slot, ticket in self._batches:
            found.update(zip(positions, self._backend._results(slot, ticket), strict=True))
        return [found[position] for position in range(len(found))]


def _require_honoured(wanted: Settings, baked: Settings) -> None:
    """Greedy NMS goes best first, so cutting the plugin's list short is exact. No other change would be."""
    for name in Settings.__struct_fields__:
        value, built = getattr(wanted, name), getattr(baked, name)
        if not {"conf": operator.ge, "max_det": operator.le}.get(name, operator.eq)(value, built):
            raise InputError(
                f"{name} is {value}, but this engine's plugin was built with {built}. Only a higher conf or "
                f"a lower max_det can be chosen later. Build it again with this {name}, or use --post kernel."
            )


def _finish_all(slots: Sequence[Slot], closed: threading.Event) -> None:
    """Work in flight is finished before its memory goes, so it can still be collected after close()."""
    with ExitStack() as locks:
        for slot in slots:  # only here does a thread hold more than one
            locks.enter_context(slot.lock)
        closed.set()
        for slot in slots:
            slot.finish()
