"""Results as an iterator, plain or asynchronous, that any thread may end."""

import inspect
import threading
from collections.abc import Generator
from concurrent.futures import Future
from typing import TYPE_CHECKING

from typing_extensions import Self

from edge_yolo.streaming.result import Result

if TYPE_CHECKING:
    import asyncio


class Stream:
    def __init__(self, results: Generator[Result, None, None], stopping: threading.Event) -> None:
        """`results` ends soon after `stopping` is set, even while it waits for a camera."""
        self._results, self._stopping = results, stopping
        self._advancing = threading.RLock()
        self._awaited: Future[Result | None] | None = None
        self._in_loop: asyncio.Future[Result | None] | None = None  # stands for that one

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Result:
        with self._advancing:
            return next(self._results)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Result:
        """A wait that is cancelled, as by a timeout, leaves its result for the next."""
        import asyncio

        if self._awaited is None:
            self._awaited, self._in_loop = Future(), None
            # Not a pool's thread, which would keep the program from ending while a camera is down.
            threading.Thread(target=self._fetch, args=[self._awaited], daemon=True).start()
        # One for all the waits, or each timeout would leave its own behind while a camera is down.
        if self._in_loop is None or self._in_loop.get_loop() is not asyncio.get_running_loop():
            self._in_loop = asyncio.wrap_future(self._awaited)
        await asyncio.wait([self._in_loop])
        done, self._awaited = self._in_loop, None
        if (result := done.result()) is None:
            raise StopAsyncIteration
        return result

    def _fetch(self, future: "Future[Result | None]") -> None:
        try:
            future.set_result(next(self, None))
        except BaseException as error:
            future.set_exception(error)

    def stop(self) -> None:
        """End the iteration within a moment. It only asks, so a signal handler may call it."""
        if not self._stopping.is_set():  # a handler that interrupted `set` must not wait for its lock
            self._stopping.set()

    def close(self) -> None:
        """Stop, and wait until the sources are let go. Repeatable."""
        self.stop()
        with self._advancing:
            if not self.advancing:
                self._results.close()

    @property
    def advancing(self) -> bool:
        """True within the iteration itself, as in a signal handler that has interrupted it."""
        return inspect.getgeneratorstate(self._results) == inspect.GEN_RUNNING
