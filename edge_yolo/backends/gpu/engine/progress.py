"""Showing a TensorRT build's progress, and stopping it on Ctrl-C."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import Any, TypeVar

from edge_yolo.core.log import log

T = TypeVar("T")

_POLL_S = 0.1  # a signal that another thread took does not end a wait
_LOG_EVERY_S = 30.0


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
