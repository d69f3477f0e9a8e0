"""`edge_yolo.Pipeline`: cameras through a model to sinks. `detect` and `run` each build one."""

import atexit
import os
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakSet

import msgspec
from typing_extensions import Self

from edge_yolo.core.errors import InputError
from edge_yolo.core.files import PathLike
from edge_yolo.core.log import log
from edge_yolo.core.outputs import check_outputs
from edge_yolo.media.sources import OnError
from edge_yolo.service.assembly import Assembly
from edge_yolo.service.config import SinksConfig, given, read_config
from edge_yolo.service.delivery import Delivery
from edge_yolo.service.document import Document, plain_keys
from edge_yolo.service.health import Fault
from edge_yolo.service.sinks.sink import Sink, Site, plain_names
from edge_yolo.streaming.feeds import Feed
from edge_yolo.streaming.result import Result
from edge_yolo.streaming.scheduler import Lane, Scheduler
from edge_yolo.streaming.stream import Stream

_unclosed: "WeakSet[Pipeline]" = WeakSet()


@atexit.register
def _close_all() -> None:
    """The sinks' threads end with the program, and would leave its last events and video unwritten."""
    with ExitStack() as each:
        for pipeline in list(_unclosed):
            each.callback(pipeline.close)


class Pipeline(Stream):
    """Iterating runs it. Any thread may change it: a change that fails raises, and leaves it as it was."""

    def __init__(self, model: PathLike, cameras: Iterable[Mapping[str, Any]] = (), **keys: Any) -> None:
        """Takes the keys of a pipeline file."""
        self._start(Document(plain_keys({"model": model, "cameras": list(cameras), **keys})))

    @classmethod
    def from_file(cls, path: PathLike) -> Self:
        return cls.open(Document.read(Path(path)))

    @classmethod
    def open(cls, document: Document, **how: Any) -> Self:
        """For the commands. `how` are the keywords of `_start`."""
        pipeline = cls.__new__(cls)
        pipeline._start(document, **how)
        return pipeline

    def _start(
        self,
        document: Document,
        *,
        on_error: OnError | None = None,
        duration_s: float | None = None,
        feeds: Sequence[Feed] = (),
        sinks: Iterable[Sink] = (),
        default_json: str | None = None,
        check: bool = False,
        force: bool = False,
        instrument: Callable[[Lane], Lane] = lambda lane: lane,
    ) -> None:
        """`feeds` serve the cameras of their names, `sinks` join the keyed ones, and `check` opens none.

        `instrument` gives what is to run in each lane's place, for the profiler.
        """
        self._instrument = instrument
        self._path, self._default_json, self._force = document.path, default_json, force
        self._stopping, self._pid = threading.Event(), os.getpid()
        self._changing = threading.RLock()  # held throughout a change, which may build an engine
        self._switching = threading.RLock()  # held only while a change takes effect, or everything ends
        self._assemble = partial(
            Assembly, on_error=on_error or _log_error, duration_s=duration_s, feeds=feeds
        )
        self._delivery, self._scheduler = (
            Delivery(self._stopping, sinks, opens=not check),
            Scheduler(None, ()),
        )
        self._assemblies: list[Assembly] = []  # the one that is running, then any that wait to take over
        self._names: dict[str, None] = {}  # of every camera so far, so that none takes another's files
        super().__init__(self._run(duration_s), self._stopping)
        with ExitStack() as on_failure:
            on_failure.callback(self._release)
            self._apply(document)
            on_failure.pop_all()
        _unclosed.add(self)

    @property
    def lanes(self) -> Sequence[Lane]:
        """Each camera's feed, thresholds and stages."""
        return self._assemblies[-1].lanes

    @property
    def faults(self) -> list[Fault]:
        """The cameras and sinks that are not healthy. Once it has stopped, those that it ended with."""
        return self._delivery.faults()

    def __next__(self) -> Result:
        self._refuse_fork()
        return super().__next__()

    def run(self) -> None:
        """Until the recordings end, or `stop` is called."""
        for _ in self:
            pass

    def update(self, camera: str | None = None, **keys: Any) -> None:
        """Change a camera's keys, or with no name every camera's. None takes a key out."""
        with self._editing() as config:
            for entry in config["cameras"] if camera is None else [_camera_named(config, camera)]:
                entry.update(plain_keys(keys))

    def add_camera(
        self, name: str | Mapping[str, Any], source: PathLike | int | None = None, **keys: Any
    ) -> None:
        """Takes a camera's keys, as keywords or as one mapping."""
        named = name if isinstance(name, Mapping) else {"name": name, "source": source}
        with self._editing() as config:
            config["cameras"].append(plain_keys({**named, **keys}))

    def remove_camera(self, name: str) -> None:
        with self._editing() as config:
            config["cameras"].remove(_camera_named(config, name))

    def set_model(self, model: PathLike, **detector: Any) -> None:
        """The old model serves while the new one loads. The keywords change those under `detector`."""
        with self._editing(rereads=True) as config:
            config["model"] = os.fspath(model)
            config["detector"].update(plain_keys(detector))

    def reload(self) -> None:
        """Read the file again. It replaces any changes that were made from Python."""
        if self._path is None:
            raise InputError("This pipeline has no file to reload. Change it with update() and set_model().")
        with self._change():  # or of two reloads, the one that read the file first could take effect last
            self._apply(Document.read(self._path))

    def close(self) -> None:
        """Stop, finish the sinks' files, and release the models. Repeatable."""
        if self._forked:
            return
        super().close()
        if not self.advancing:  # or the iteration does this as it ends
            self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        import asyncio

        await asyncio.to_thread(self.close)

    @property
    def _forked(self) -> bool:
        """A child has none of the threads, and the files and locks that it sees are its parent's."""
        return os.getpid() != self._pid

    def _refuse_fork(self) -> None:
        if self._forked:
            raise InputError("This pipeline was made before a fork. Make it in the process that runs it.")

    def _refuse_stopped(self) -> None:
        if self._stopping.is_set():
            raise InputError("This pipeline has stopped, so it cannot be changed. Make a new one.")

    @contextmanager
    def _change(self) -> Iterator[None]:
        self._refuse_fork()
        with self._changing:
            self._refuse_stopped()
            yield

    @contextmanager
    def _editing(self, rereads: bool = False) -> Iterator[dict[str, Any]]:
        with self._change():
            keys = msgspec.to_builtins(self._assemblies[-1].config)
            keys["cameras"] = list(keys["cameras"])
            yield keys
            self._apply(Document(keys), rereads)

    def _apply(self, document: Document, rereads: bool = True) -> None:
        """If it `rereads`, a model whose file has changed is loaded again."""
        config = read_config(document)
        if not rereads and config == self._assemblies[-1].config:
            return  # a switch would run the frames in flight again, and make motion forget its picture
        sinks = config.sinks if given(config.sinks) else SinksConfig(json=self._default_json)
        with ExitStack() as undo:
            earlier = self._assemblies[-1] if self._assemblies else None
            assembly = self._assemble(config, document, earlier, rereads)
            undo.callback(assembly.close, keeping=earlier)
            inputs = [*filter(None, [self._path]), *assembly.inputs()]
            if not earlier or sinks.json != earlier.config.sinks.json:
                with document.at("sinks.json"):
                    check_outputs([(sinks.json, "log")], inputs, self._force)
            open_sinks = partial(self._delivery.change, sinks, document, inputs, assembly.has_cameras)
            if not earlier:  # a port that is taken is told before a build that may take minutes
                open_sinks()
            assembly.load()
            with self._switching:
                self._refuse_stopped()
                open_sinks()
                undo.pop_all()
                self._assemblies.append(assembly)
                lanes = list(map(self._instrument, assembly.lanes))
                self._scheduler.change(lanes, assembly.options.batch, partial(self._switched, assembly))

    def _switched(self, assembly: Assembly) -> None:
        cameras = {camera.name: camera for camera in assembly.config.cameras}
        self._names |= dict.fromkeys(cameras)
        feeds, model = [lane.feed for lane in assembly.lanes], Path(assembly.config.model).name
        outlets = self._delivery.outlets
        self._delivery.watch(
            Site(feeds, cameras, plain_names(self._names), model, assembly.description, outlets)
        )
        if self._assemblies[0] is not assembly:
            self._assemblies.pop(0).close(keeping=assembly)

    def _run(self, duration_s: float | None) -> Generator[Result, None, None]:
        try:
            with closing(self._scheduler.results(duration_s, self._stopping)) as results:
                for _, result in results:
                    yield self._delivery.add(result)
            if not self._stopping.is_set() and any(lane.feed.period_s is None for lane in self.lanes):
                self._delivery.drain()
        finally:
            self._release()

    def _release(self) -> None:
        if self._forked:  # the iteration is being collected as a child ends
            return
        self._stopping.set()
        with self._switching, ExitStack() as each:
            each.callback(_unclosed.discard, self)
            for assembly in self._assemblies:
                each.callback(assembly.close)
            self._delivery.close()


def _camera_named(config: dict[str, Any], name: str) -> dict[str, Any]:
    cameras: dict[str, dict[str, Any]] = {camera["name"]: camera for camera in config["cameras"]}
    if name not in cameras:
        raise InputError(f"There is no camera {name!r}. The cameras are: {', '.join(cameras) or 'none'}.")
    return cameras[name]


def _log_error(error: InputError) -> None:
    log.error("%s", error)
