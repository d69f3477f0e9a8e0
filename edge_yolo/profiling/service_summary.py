"""The words and tables that a profile of a service, or of played cameras, has beyond a detector's."""

from typing import NamedTuple

from edge_yolo.profiling.cpu_time import CAMERAS
from edge_yolo.profiling.figures import MOST_DROPPED, Figures, ServiceLoad, Sizing

_WORTH_A_WORD = 0.25  # of the CPU time
_LEAST_SHOWN = 0.0005  # cores


class Table(NamedTuple):
    title: str
    rows: list[list[str]]  # the heading first
    notes: list[str]


def carried(figures: Figures, sizing: Sizing) -> str:
    count = figures.cameras or 0
    cameras = f"{'at least ' * sizing.at_least}{count or 'no'} such camera{'s' * (count > 1)}"
    keys = f", fps: {sizing.fps:g}" if sizing.fps else ""
    keys += ", motion" * sizing.motion
    terms = f"with tracking{keys} and under {MOST_DROPPED:.0%} dropped"
    return f"This machine carries {cameras} at {figures.pace}, {terms}."


def verdict(figures: Figures, load: ServiceLoad) -> list[str]:
    used, (part, most) = sum(load.cpu_cores.values()), next(iter(load.cpu_cores.items()), ("nothing", 0))
    cores = f" of {figures.setup.cores}" if figures.setup else ""
    lines = [f"It keeps {used:.2f}{cores} cores busy, and the costliest part is {part}, with {most:.2f}."]
    for sink in load.sinks:
        if sink.fault or sink.missed:
            lines.append(
                f"{sink.name} missed {sink.missed} results" + (f": {sink.fault}." if sink.fault else ".")
            )
    return lines


def advice(load: ServiceLoad) -> list[str]:
    least, lines = _WORTH_A_WORD * sum(load.cpu_cores.values()), []
    if load.cpu_cores.get(CAMERAS, 0) > least:
        lines.append(
            "Decoding is costly. Use each camera's substream, or lower the rate in the camera itself."
        )
    if sum(cores for part, cores in load.cpu_cores.items() if part.startswith("sink")) > least:
        lines.append("The sinks are costly. For `video` and `stream`, set a lower `height` and `fps`.")
    return lines


def tables(figures: Figures) -> list[Table]:
    if not (load := figures.service):
        return []
    used = sum(load.cpu_cores.values())
    rows = [
        [part, f"{cores:.3f}", f"{cores / used:.1%}"]
        for part, cores in load.cpu_cores.items()
        if cores >= _LEAST_SHOWN
    ]
    cpu = Table(f"CPU time, over {load.seconds:g} s", [["part", "cores", "share"], *rows], [])
    return [cpu, *(_sizing_tables(figures, figures.sizing) if figures.sizing else [_camera_table(load)])]


def _camera_table(load: ServiceLoad) -> Table:
    rows = [
        [
            at.name,
            *(f"{count / load.seconds:.1f}" for count in (at.seen, at.skipped, at.dropped, at.inferred)),
            at.path,
        ]
        for at in load.cameras
    ]
    return Table(
        "Frames a second", [["camera", "seen", "skipped", "dropped", "inferred", "read by"], *rows], []
    )


def _sizing_tables(figures: Figures, sizing: Sizing) -> list[Table]:
    trials = [
        [str(at.cameras), f"{at.fps:g}", f"{at.seconds:.1f}", f"{at.dropped_share:.1%}"]
        for at in sizing.trials
    ]
    paths = "; ".join(dict.fromkeys(at.path for at in figures.service.cameras)) if figures.service else ""
    how = f"The clip was {'encoded as H.264, ' * sizing.recoded}sent by RTSP and read by {paths}."
    rows = [
        ["change", "cameras, estimated", "speed", "frames inferred", "tracks", "agreement"],
        ["none", str(sizing.estimated_cameras), "", f"{sizing.inferred_share:.0%}", str(sizing.tracks), ""],
    ]
    for at in sizing.alternatives:
        if not at.note:
            figures_of = at.estimated_cameras, f"{at.speed_up:.2f}x", f"{at.inferred_share:.0%}", at.tracks
            rows.append(
                [at.change, *map(str, figures_of), "" if at.agreement is None else f"{at.agreement:.2f}"]
            )
    notes = [f"{at.change}: {at.note}" for at in sizing.alternatives if at.note]
    notes.append(
        f"Speed and tracks were measured on the clip's first {sizing.frames} frames, flat out. "
        "Agreement is IDF1 against the tracks with no change, which may be wrong too. To measure a count, "
        "profile again with that flag."
    )
    return [
        Table("Trials", [["cameras", "frames a second", "seconds", "dropped"], *trials], [how]),
        Table("What each change would buy", rows, notes),
    ]
