"""A profile's figures, which are also its stored JSON format."""

import statistics
from collections.abc import Iterable, Sequence
from typing import Annotated, get_args

import msgspec
import numpy as np
from msgspec import Struct

from edge_yolo.core.errors import InputError
from edge_yolo.core.files import PathLike, read_text
from edge_yolo.core.settings import Settings
from edge_yolo.core.spec import Versioned
from edge_yolo.core.tracing import Stage
from edge_yolo.profiling.passes import FrameTiming, Rate
from edge_yolo.profiling.sensors import Reading, Sensors, Throttling

VERSION = 2
MOST_DROPPED = 0.01  # cameras are carried while less than this share of their frames is dropped
STAGES: tuple[str, ...] = (*get_args(Stage), "total")

_Amount = Annotated[float, msgspec.Meta(ge=0)]


class Times(Struct):
    """Percentiles by nearest rank, so each is a time that some frame took."""

    p50_ms: _Amount
    p95_ms: _Amount
    p99_ms: _Amount
    max_ms: _Amount

    @classmethod
    def of(cls, times_ms: Sequence[float]) -> "Times":
        return cls(*np.percentile(times_ms, [50, 95, 99, 100], method="inverted_cdf").round(4).tolist())


class Layer(Struct):
    name: str
    p50_ms: float


class Hardware(Struct):
    name: str
    is_jetson: bool
    power_mode: str | None
    power_source: str
    watts: float | None
    joules_per_frame: float | None
    gpu_mhz: float | None  # medians, while latency was measured
    gpu_max_mhz: float | None
    cpu_mhz: float | None
    temperature_c: float | None  # the highest
    peak_memory_mb: float | None
    throttling: list[Throttling]

    @classmethod
    def of(
        cls, sensors: Sensors, readings: Sequence[tuple[float, Reading]], latency: Rate, throughput: Rate
    ) -> "Hardware":
        # The sensors average over up to a second, so at first they still tell of what came before.
        settled_s = throughput.start_s + (throughput.end_s - throughput.start_s) / 3
        loaded = _known(at.watts for at_s, at in readings if settled_s <= at_s <= throughput.end_s)
        watts = statistics.fmean(loaded) if loaded else None
        every = [at for _, at in readings]
        timed = [at for at_s, at in readings if latency.start_s <= at_s <= latency.end_s] or every
        return cls(
            sensors.name,
            sensors.is_jetson,
            sensors.power_mode,
            sensors.power_source,
            watts and round(watts, 3),
            watts and round(watts / throughput.fps, 6),
            _median(at.gpu_mhz for at in timed),
            sensors.gpu_max_mhz,
            _median(at.cpu_mhz for at in timed),
            max(_known(at.temperature_c for at in every), default=None),
            max(_known(at.memory_mb for at in every), default=None),
            sorted({cause for at in every for cause in at.throttling}),
        )


class Setup(Struct):
    """What else decides the speed."""

    model_sha256: str
    imgsz: str  # the network's full input, as HxW
    resize: str
    fit: bool | str  # a frame size, where a static engine was built for it
    precision: str | None  # None: as the model's file has it
    post: str
    batch: int
    tile: int | None
    processor: str
    cores: int


class Conditions(Struct, kw_only=True):
    """What a comparison needs of a profile."""

    version: int
    model: str
    backend: str
    sources: list[str]
    frame_size: str  # the commonest, as WxH
    pace: str
    stages: dict[str, Times]
    throughput_fps: _Amount
    settings: Settings | None = None
    hardware: Hardware | None = None
    # Format 1 has neither of these.
    camera_count: int | None = None  # real or played, each at `pace`; 0 when flat out
    setup: Setup | None = None

    def to_compare(self) -> dict[str, object]:
        """Those that were recorded, by name."""
        found = {name: getattr(self, name) for name in ("model", "backend", "sources", "frame_size", "pace")}
        found["power_mode"] = self.hardware and self.hardware.power_mode
        found |= {} if self.camera_count is None else {"camera_count": self.camera_count}
        for part in filter(None, (self.settings, self.setup)):
            found |= msgspec.structs.asdict(part)
        return found


class Comparison(Struct):
    """Changes are shares of the earlier figure: 0.1 is a tenth more."""

    earlier: Conditions
    differences: list[str]  # in the conditions, in words
    unrecorded: list[str]  # conditions that the earlier profile does not give
    stages: dict[str, dict[str, float | None]]
    throughput_fps: float | None

    @classmethod
    def of(cls, earlier: Conditions, now: Conditions) -> "Comparison":
        def words(value: object) -> str:
            if not isinstance(value, list | tuple):
                return str(value)
            return ", ".join(map(str, value[:2])) + (f" and {len(value) - 2} more" if value[2:] else "")

        before, after = earlier.to_compare(), now.to_compare()
        differences = [
            f"earlier {name.replace('_', ' ')}: {words(before[name])} (now {words(value)})"
            for name, value in after.items()
            if before.get(name, value) != value
        ]
        unrecorded = [name.replace("_", " ") for name in after if name not in before]
        stages = {
            stage: {
                key: _change(getattr(earlier.stages[stage], key), getattr(times, key))
                for key in Times.__struct_fields__
            }
            for stage, times in now.stages.items()
            if stage in earlier.stages
        }
        return cls(
            earlier, differences, unrecorded, stages, _change(earlier.throughput_fps, now.throughput_fps)
        )


class Budget(Struct):
    p99_ms: float
    met: bool


class CameraLoad(Struct):
    name: str
    path: str  # how it is read
    seen: int
    skipped: int  # for `fps`
    dropped: int
    inferred: int


class SinkLoad(Struct):
    name: str
    missed: int
    fault: str | None


class ServiceLoad(Struct):
    seconds: float
    cpu_cores: dict[str, float]  # that each part kept busy, the costliest first
    cameras: list[CameraLoad]
    sinks: list[SinkLoad]


class Trial(Struct):
    cameras: int
    fps: float
    seconds: float
    dropped_share: float


class Alternative(Struct):
    """All but the estimate are measured, on the clip played flat out."""

    option: str
    change: str  # as a user would write it
    speed_up: float | None = None
    estimated_cameras: int | None = None
    inferred_share: float | None = None
    tracks: int | None = None
    agreement: float | None = None  # IDF1, with the tracks as they are for the truth
    note: str | None = None  # why there are no figures


class Sizing(Struct):
    at_least: bool  # whether no higher count was tried
    estimated_cameras: int  # with no change, as the alternatives' are reckoned
    fps: float | None
    motion: bool
    recoded: bool  # whether the clip had to be made H.264
    trials: list[Trial]
    frames: int  # of the clip, on which the alternatives were tried
    inferred_share: float
    tracks: int
    alternatives: list[Alternative]


class Figures(Conditions, kw_only=True):
    settings: Settings
    frames: int
    detections_per_frame: float
    captured: int
    dropped: int
    peak_memory_mb: float | None
    layers: list[Layer]  # in the order in which they run
    bottleneck: str
    advice: list[str] = []
    budget: Budget | None = None
    comparison: Comparison | None = None
    cameras: int | None = None  # how many this machine carries, if that was asked
    sizing: Sizing | None = None
    service: ServiceLoad | None = None

    @property
    def falls_behind(self) -> bool:
        return self.dropped >= MOST_DROPPED * self.captured if self.service else self.dropped > 0

    def share(self, stage: str) -> float:
        """Of the stages' medians together."""
        parts = sum(times.p50_ms for name, times in self.stages.items() if name != "total")
        return self.stages[stage].p50_ms / parts


def stage_times(untraced: Sequence[FrameTiming], traced: Sequence[FrameTiming]) -> dict[str, Times]:
    """What both passes saw is taken from the untraced one. A stage counts only the frames that had it."""
    found = {
        stage: _known(at.ms(stage) for at in untraced) or _known(at.ms(stage) for at in traced)
        for stage in STAGES
    }
    return {stage: Times.of(times_ms) for stage, times_ms in found.items() if times_ms}


def read_earlier(path: PathLike) -> Conditions:
    text = read_text(path)
    try:
        version = msgspec.json.decode(text, type=Versioned).version
        if not 1 <= version <= VERSION:
            raise InputError(
                f"{path}: this is format {version}, and this edge-yolo reads formats 1 to {VERSION}. "
                "Profile again, or use the edge-yolo that wrote it."
            )
        return msgspec.json.decode(text, type=Conditions)
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(
            f"{path}: this is not a profile: {error}. Pass a file that `edge-yolo profile --json` wrote."
        ) from None


def _change(before: float, now: float) -> float | None:
    return round(now / before - 1, 4) if before else None


def _known(values: Iterable[float | None]) -> list[float]:
    return [value for value in values if value is not None]


def _median(values: Iterable[float | None]) -> float | None:
    return statistics.median(known) if (known := _known(values)) else None
