"""The CPU backend: ONNX Runtime between the NumPy letterbox and decoder."""

import os
import tempfile
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from edge_yolo.backends.cpu.network import CpuNetwork, CpuPlan
from edge_yolo.backends.forks import after_fork, never_destroy
from edge_yolo.core.detections import Detections
from edge_yolo.core.errors import InputError
from edge_yolo.core.frame import Frame
from edge_yolo.core.settings import Settings
from edge_yolo.core.spec import ModelSpec
from edge_yolo.core.tracing import begin
from edge_yolo.models.onnx.onnx_runtime import load_onnxruntime
from edge_yolo.ops.geometry import fitted_size
from edge_yolo.ops.letterbox import letterbox
from edge_yolo.ops.select import select
from edge_yolo.system.machine import usable_cores

# Past this, more frames at once only add memory and delay; the cores are shared out among them instead.
_MAX_WORKERS = 8
_EVERY_CORE = 0  # as a thread count for ONNX Runtime


@dataclass
class _Pending:
    futures: list[Future[Detections]]
    process: int = field(default_factory=os.getpid)

    def collect(self) -> list[Detections]:
        if self.process != os.getpid():
            raise InputError("This work was started before this process was forked. Start it again here.")
        return [future.result() for future in self.futures]


class CpuBackend:
    """One frame uses every core. Frames in flight get a core each, which wastes less."""

    batch = 1
    on_gpu = False

    def __init__(self, plan: CpuPlan, spec: ModelSpec, fit: bool) -> None:
        self.spec, self._labels = spec, spec.labels
        self.description = f"CPU, ONNX Runtime {load_onnxruntime().__version__}"
        self._cores = usable_cores()
        self._workers = min(self._cores, _MAX_WORKERS)
        self.depth = self._workers + 1
        self._plan: CpuPlan | None = plan
        self._start_afresh()
        after_fork(self, CpuBackend._leave_parents_threads)
        self._only_size = self._network(_EVERY_CORE).only_size or (None if fit else spec.input.size)

    def detect(self, frames: Sequence[Frame], settings: Settings) -> list[Detections]:
        if len(frames) > 1:
            return self.submit(frames, settings).collect()
        return [self._run(self._network(_EVERY_CORE), frame, settings) for frame in frames]

    def submit(self, frames: Sequence[Frame], settings: Settings) -> _Pending:
        network = self._network(self._cores // self._workers)
        run = partial(self._run, network, settings=settings)
        # A profiler listens through the caller's context.
        return _Pending([self._pool.submit(copy_context().run, run, frame) for frame in frames])

    def time_layers(self, frame: Frame, settings: Settings, rounds: int) -> dict[str, list[float]]:
        with tempfile.TemporaryDirectory() as folder:
            network = CpuNetwork(self._open_plan(), _EVERY_CORE, Path(folder))
            try:
                for _ in range(rounds + 1):
                    self._run(network, frame, settings)
            finally:
                times = network.layer_times()
        return {name: times_ms[1:] for name, times_ms in times.items()}  # the first run allocates

    def close(self) -> None:
        with self._lock:
            self._plan = None
            self._networks.clear()
        self._pool.shutdown()

    def _start_afresh(self) -> None:
        self._networks: dict[int, CpuNetwork] = {}  # by thread count
        self._lock = threading.Lock()
        self._pool = ThreadPoolExecutor(self._workers, "edge-yolo-cpu")

    def _leave_parents_threads(self) -> None:
        """A fork copies no thread, and a session that is destroyed waits for each of its own."""
        never_destroy(self._networks)
        self._start_afresh()

    def _open_plan(self) -> CpuPlan:
        if self._plan is None:
            raise InputError("This Detector is closed. Make a new one.")
        return self._plan

    def _network(self, threads: int) -> CpuNetwork:
        with self._lock:
            if threads not in self._networks:
                self._networks[threads] = CpuNetwork(self._open_plan(), threads)
            return self._networks[threads]

    def _run(self, network: CpuNetwork, frame: Frame, settings: Settings) -> Detections:
        begin("letterbox")
        size = self._only_size or fitted_size(self.spec.input, frame.size)
        tensor, placement = letterbox(frame, self.spec.input, size)
        head = self.spec.head_at(size)
        begin("network")
        outputs = network.dense(tensor)
        selection = select(head, outputs, settings, partial(network.late, head, outputs))
        begin("rescale")
        found = selection.in_source(placement, self._labels, settings)
        begin(None)
        return found
