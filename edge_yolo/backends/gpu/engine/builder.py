"""ONNX to a TensorRT plan. Precision is the graph's own, so one recipe serves every TensorRT version."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple, TypeVar

from edge_yolo.backends.gpu.cuda.device import Device
from edge_yolo.backends.gpu.engine.bindings import (
    collected_errors,
    is_rtx,
    load_tensorrt,
    logger,
    numpy_type,
    starting,
)
from edge_yolo.backends.gpu.engine.manifest import EngineTensor, Target
from edge_yolo.backends.gpu.engine.shape_profile import Profile
from edge_yolo.backends.gpu.engine.store import NETWORK_NAME
from edge_yolo.core.cache import Entry
from edge_yolo.core.errors import ModelError, one_line
from edge_yolo.core.log import log
from edge_yolo.system.machine import listed_bytes

_LEAST_WORKSPACE_BYTES = 2**28


class BuildOptions(NamedTuple):
    weakly_typed: bool = False  # TensorRT picks each layer's precision; only TensorRT 10 can
    optimisation_level: int | None = None  # from 0, the quickest to build; TensorRT's own default is 3
    timing_cache: bool = True


class Built(NamedTuple):
    plan: bytes
    inputs: tuple[EngineTensor, ...]
    outputs: tuple[EngineTensor, ...]


def build_plan(
    onnx: bytes, profile: Profile, precision: str, device: Device | None, options: BuildOptions | None = None
) -> Built:
    """`precision` is the lowest that the graph holds. Only TensorRT-RTX builds with no `device`."""
    return watched(partial(_build, onnx, profile, precision, device, options or BuildOptions()))


class Phases:
    """TensorRT's nested build phases, written by its threads and read by ours."""

    def __init__(self) -> None:
        self.cancelled = False
        self._open: dict[str, tuple[int, int]] = {}  # steps done and in all, outermost first
        self._lock = threading.Lock()

    def start(self, name: str, steps: int) -> None:
        with self._lock:
            self._open[name] = (0, steps)

    def step(self, name: str, step: int) -> None:
        with self._lock:
            if name in self._open:
                self._open[name] = (step + 1, self._open[name][1])

    def finish(self, name: str) -> None:
        with self._lock:
            self._open.pop(name, None)

    def current(self) -> tuple[str, int, int]:
        """The open phase with most steps, as its name, steps done and steps in all: it moves most evenly."""
        with self._lock:
            phases = [(name, done, steps) for name, (done, steps) in self._open.items()]
        return max(reversed(phases), key=lambda phase: phase[2], default=("TensorRT is working", 0, 1))


def _build(
    onnx: bytes,
    profile: Profile,
    precision: str,
    device: Device | None,
    options: BuildOptions,
    phases: Phases,
) -> Built:
    trt = load_tensorrt()
    with device.current() if device else nullcontext(), collected_errors() as errors:
        with starting():
            builder = trt.Builder(logger())
        flags = 0 if options.weakly_typed else 1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
        network = builder.create_network(flags)
        parser = trt.OnnxParser(network, logger())  # it owns the weights, so it outlives the build
        if not parser.parse(onnx):
            raise _refusal("read", [parser.get_error(i).desc() for i in range(parser.num_errors)] + errors)
        network.name = NETWORK_NAME

        config = builder.create_builder_config()
        _set_profile(builder, config, network.get_input(0), profile)
        _set_precision(trt, config, precision, options.weakly_typed)
        if options.optimisation_level is not None:
            config.builder_optimization_level = options.optimisation_level
        if device and device.integrated:
            _cap_workspace(trt, config)
        monitor = config.progress_monitor = monitor_for(trt, phases)
        timings, entry = None, Entry("timings", [], maker=str(Target.here(device)))
        if is_rtx(trt):
            _set_for_rtx(trt, config, device)
        elif options.timing_cache:
            timings = _attach_timings(config, entry)
            errors.clear()  # a stale timing cache is no reason for a later failure

        plan = builder.build_serialized_network(network, config)
        del monitor  # TensorRT holds only a pointer to it
        if timings is not None:  # also after a failure or Ctrl-C: the next build resumes from them
            entry.write(bytes(timings.serialize()))
        if plan is None:
            raise _refusal("build", errors)
        inputs = (_described(network.get_input(index)) for index in range(network.num_inputs))
        outputs = (_described(network.get_output(index)) for index in range(network.num_outputs))
        return Built(bytes(plan), tuple(inputs), tuple(outputs))


def _described(tensor: Any) -> EngineTensor:
    return EngineTensor(tensor.name, numpy_type(tensor.dtype).name, tuple(tensor.shape))


def _cap_workspace(trt: Any, config: Any) -> None:
    """TensorRT would try kernels that need all of the GPU's memory, which on a Jetson is all of the RAM."""
    limit = max(listed_bytes("proc/meminfo", "MemAvailable") // 4, _LEAST_WORKSPACE_BYTES)
    config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, limit)


def _set_profile(builder: Any, config: Any, network_input: Any, profile: Profile) -> None:
    if -1 in tuple(network_input.shape):
        shapes = builder.create_optimization_profile()
        shapes.set_shape(network_input.name, *profile.shapes)
        config.add_optimization_profile(shapes)


def _set_precision(trt: Any, config: Any, precision: str, weakly_typed: bool) -> None:
    if precision == "fp32":
        config.clear_flag(trt.BuilderFlag.TF32)  # on by default, and no more exact than FP16
    if weakly_typed:
        config.set_flag(trt.BuilderFlag.FP16)
        if precision == "int8":
            config.set_flag(trt.BuilderFlag.INT8)


def _set_for_rtx(trt: Any, config: Any, device: Device | None) -> None:
    # Otherwise an engine may allocate as it runs, and then cannot be captured as a CUDA graph.
    config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)
    if device:  # by default, RTX builds for several GPUs and leaves out the oldest
        config.num_compute_capabilities = 1
        config.set_compute_capability(trt.ComputeCapability.CURRENT, 0)


def _attach_timings(config: Any, entry: Entry) -> Any:
    """Kernel timings from earlier builds on this GPU and TensorRT, or an empty cache if they are unusable."""
    if earlier := entry.read():
        timings = config.create_timing_cache(bytes(earlier))
        if timings is not None and config.set_timing_cache(timings, ignore_mismatch=False):
            return timings
    timings = config.create_timing_cache(b"")
    config.set_timing_cache(timings, ignore_mismatch=False)
    return timings


def _refusal(stage: str, errors: list[str]) -> ModelError:
    cause = one_line(errors[0]).rstrip(".") if errors else "it gave no reason"
    return ModelError(f"TensorRT could not {stage} the network: {cause}.")


T = TypeVar("T")

_POLL_S = 0.1  # a signal that another thread took does not end a wait
_LOG_EVERY_S = 30.0


def monitor_for(trt: Any, phases: Phases) -> Any:
    class Monitor(trt.IProgressMonitor):  # type: ignore[misc]
        def __init__(self) -> None:
            trt.IProgressMonitor.__init__(self)

        def phase_start(self, phase_name: str, parent_phase: str | None, num_steps: int) -> None:
            phases.start(phase_name, num_steps)

        def step_complete(self, phase_name: str, step: int) -> bool:
            phases.step(phase_name, step)
            return not phases.cancelled

        def phase_finish(self, phase_name: str) -> None:
            phases.finish(phase_name)

    return Monitor()


def watched(work: Callable[[Phases], T]) -> T:
    """Run `work` on a thread of its own, since TensorRT swallows a KeyboardInterrupt in its callbacks."""
    phases = Phases()
    # The display comes first: Python drops a Ctrl-C that lands in one of its imports' callbacks.
    with _display(phases) as show, ThreadPoolExecutor(1, "edge-yolo-build") as pool:
        try:
            result = pool.submit(work, phases)
            while not wait([result], _POLL_S).done:
                show()
        finally:
            phases.cancelled = True
    return result.result()


@contextmanager
def _display(phases: Phases) -> Iterator[Callable[[], None]]:
    """Yields what brings it up to date: a bar on a terminal, and otherwise a line now and then."""
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    console = Console(stderr=True)
    started_s = logged_s = time.monotonic()

    def log_line() -> None:
        nonlocal logged_s
        if time.monotonic() - logged_s >= _LOG_EVERY_S:
            logged_s = time.monotonic()
            log.info("building for %.0f s. %s: %d of %d", logged_s - started_s, *phases.current())

    def redraw() -> None:
        name, done, steps = phases.current()
        # A task that reaches its total stops its clock, and one phase's end is not the build's.
        bar.update(task, description=name, completed=min(done, steps - 1), total=steps)

    if not console.is_terminal:
        yield log_line
        return
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
    with Progress(
        *columns, TimeElapsedColumn(), console=console, transient=True, redirect_stdout=False
    ) as bar:
        task = bar.add_task(phases.current()[0], total=1)
        yield redraw
