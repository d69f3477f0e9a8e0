"""One GPU: its primary context, and the lifetime of everything that is made on it."""

import atexit
import functools
import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from edge_yolo.backends.forks import never_destroy
from edge_yolo.backends.gpu.cuda.driver import DriverError, pycuda
from edge_yolo.core.errors import SetupError

FORKED = (
    "CUDA was started before this process was forked, and cannot be used in the child. Use "
    "multiprocessing.get_context('spawn'), or make the first Detector after the fork."
)


class Device:
    """Uses the primary context, so memory and streams can be shared with TensorRT, torch and CuPy."""

    def __init__(self, ordinal: int = 0) -> None:
        cuda = pycuda()
        refuse_fork()
        try:
            cuda.init()
            gpu = cuda.Device(ordinal)
            self.name: str = gpu.name()
            self.compute_capability: tuple[int, int] = gpu.compute_capability()
            self.integrated = bool(gpu.get_attribute(cuda.device_attribute.INTEGRATED))
            self.multiprocessors: int = gpu.get_attribute(cuda.device_attribute.MULTIPROCESSOR_COUNT)
            self.memory_bytes: int = gpu.total_memory()
            self._context = _primary_context(ordinal)
        except cuda.Error as error:
            raise SetupError(
                f"GPU {ordinal} cannot be opened: {error}. `edge-yolo doctor` shows what is missing."
            ) from None
        self.ordinal = ordinal
        self.context_handle: int = self._context.handle
        self._releases: list[Callable[[], object]] = []

    @contextmanager
    def current(self) -> Iterator[None]:
        """Make the context current on this thread, whichever it is. Driver errors become SetupError."""
        refuse_fork()
        cuda = pycuda()
        self._context.push()
        try:
            yield
        except cuda.MemoryError:
            raise DriverError(
                f"{self.name} is out of memory. Close other GPU programs, or lower --batch or --imgsz."
            ) from None
        except cuda.Error as error:
            raise DriverError(
                f"{self.name}: {error}. Check the installation with `edge-yolo doctor`."
            ) from None
        finally:
            self._context.pop()

    def closer(self, owner: object, release: Callable[[], object]) -> Callable[[], object]:
        """A repeatable close() for `owner`, to which `release` must not refer.

        `release` runs once, with the context current: at that call, when the owner is collected, when this
        device closes, or at exit. A forked child leaves its parent's resources alone.
        """

        def release_here() -> None:
            if os.getpid() == _started_in():
                with self.current():
                    release()
            else:
                never_destroy(release)

        close = weakref.finalize(owner, release_here)
        self._releases.append(close)
        return close

    def close(self) -> None:
        """Close whatever is still open on this device, newest first. Repeatable."""
        while self._releases:
            self._releases.pop()()


@functools.cache
def _started_in() -> int:
    return os.getpid()


def refuse_fork() -> None:
    """Call before taking a lock too, which a fork may have copied while it was held."""
    if os.getpid() != _started_in():
        raise SetupError(FORKED)


@functools.cache
def _primary_context(ordinal: int) -> Any:
    """Kept until exit, as TensorRT keeps it too. pycuda can release one only on the thread that took it."""
    cuda = pycuda()
    context = cuda.Device(ordinal).retain_primary_context()

    @atexit.register
    def leave_cleanly() -> None:
        if os.getpid() != _started_in():
            never_destroy(context)
            return
        # Ctrl-C can land between a push and its `try`, and pycuda aborts at exit on a context left pushed.
        while cuda.Context.get_current() is context:
            context.pop()

    return context
