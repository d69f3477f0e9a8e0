"""edge-yolo profile"""

import os
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from edge_yolo.cli.options import ForceFlag, JsonFlag, ModelFlags
from edge_yolo.cli.output import (
    Failures,
    json_text,
    printable,
    progress_bar,
    stdout_unless_taken,
    write_reports,
)
from edge_yolo.core.errors import CheckError
from edge_yolo.core.outputs import check_outputs

if TYPE_CHECKING:
    from edge_yolo.profiling.figures import Figures

_LAYERS = 5
_WIDTH = 100


def command(
    model: Annotated[
        str, Argument(metavar="MODEL|PIPELINE.yaml", help="A model, as for detect, or a whole service.")
    ],
    flags: ModelFlags,
    sources: Annotated[
        list[str] | None,
        Argument(metavar="[SOURCE]...", help="Files or cameras, as for detect. Default: a 1080p scene."),
    ] = None,
    frames: Annotated[
        int | None, Option(metavar="N", min=1, help="Frames to time. Default: 200. Files are repeated.")
    ] = None,
    pace: Annotated[
        str | None,
        Option(metavar="FPS|source", help="Play recordings like a camera, at this or their own rate."),
    ] = None,
    cameras: Annotated[
        str | None,
        Option(metavar="N|auto", help="Play one clip as N tracked cameras, or find how many are carried."),
    ] = None,
    fps: Annotated[
        float | None, Option(metavar="N", help="With --cameras: detect on N frames a second of each.")
    ] = None,
    motion: Annotated[
        bool, Option("--motion", help="With --cameras: skip the network while nothing changes.")
    ] = False,
    duration: Annotated[
        float | None,
        Option(metavar="SECONDS", help="How long to measure a pipeline, or --cameras. Default: 20."),
    ] = None,
    json: JsonFlag = None,
    html: Annotated[Path | None, Option(metavar="FILE", help="Write a report with plots.")] = None,
    trace: Annotated[Path | None, Option(metavar="FILE", help="Write a trace for Perfetto.")] = None,
    budget_p99: Annotated[
        float | None,
        Option("--budget-p99", metavar="MS", help="Exit with 1 if the total's p99 is over this."),
    ] = None,
    compare: Annotated[
        Path | None, Option(metavar="FILE", help="Show the change from an earlier --json.")
    ] = None,
    force: ForceFlag = False,
) -> None:
    """Measure latency, throughput, memory and power, and how many cameras this machine carries.

    Recordings run flat out unless --pace is given. A camera runs at its own pace.
    A pipeline runs as under `run`, but leaves its files, port and broker alone.
    """
    from edge_yolo.models.references import model_inputs
    from edge_yolo.profiling.profiler import names_a_pipeline, profile
    from edge_yolo.profiling.workload import Workload

    failures = Failures()
    keywords = flags.keywords()
    if names_a_pipeline(model):
        workload, inputs = None, _pipeline_files(Path(model))
    else:
        workload = Workload(sources, failures)
        inputs = [
            *model_inputs(model, flags.names, flags.spec),
            *(Path(file.name) for file in workload.files),
        ]
        if cameras is None:  # a camera's size is not known beforehand, so `run` builds for every shape
            keywords["fit"] = flags.options.for_frames(workload.sizes).fit
    check_outputs([(path, "report") for path in (json, html, trace)], [*inputs, compare], force)
    with progress_bar("frames") as report:
        result = profile(
            model, workload or sources or None, frames=frames, pace=_number_or_word(pace),
            cameras=int(cameras) if cameras and cameras.isdecimal() else cameras, fps=fps, motion=motion,
            duration=duration, budget_p99=budget_p99, compare=compare, on_error=failures,
            on_progress=report, **keywords,
        )  # fmt: skip
    figures = result.figures
    write_reports(
        (stdout_unless_taken(json), lambda: _text(figures)),
        (json, lambda: json_text(result.to_dict())),
        (html, result.to_html),
        (trace, lambda: json_text(result.to_trace())),
    )
    failures.exit_if_any()
    if figures.budget and not figures.budget.met:
        p99_ms = figures.stages["total"].p99_ms
        raise CheckError(f"p99 is {p99_ms:.3f} ms, over the budget of {figures.budget.p99_ms:g} ms.")


def _pipeline_files(path: Path) -> list[Path]:
    """What the service reads and writes, which no report may replace."""
    from edge_yolo.service.config import read_config
    from edge_yolo.service.document import Document

    config = read_config(Document.read(path))
    named = [
        config.model,
        config.sinks.json,
        *(at for camera in config.cameras for at in (camera.model, camera.source)),
    ]
    return [path, *(Path(name) for name in named if isinstance(name, str) and os.path.isfile(name))]  # noqa: PTH113


def _number_or_word(text: str | None) -> float | str | None:
    with suppress(ValueError):
        return text and float(text)
    return text


def _text(figures: "Figures") -> str:
    import textwrap

    from edge_yolo.profiling import service_summary, summary

    lines = [f"{figures.model} on {figures.backend}", summary.conditions(figures), ""]
    for name, *cells in summary.stage_rows(figures):
        lines.append((f"{name:12}" + "".join(f"{cell:>11}" for cell in cells)).rstrip())
    lines += ["", *(f"{name:13}{text}" for name, text in summary.facts(figures).items())]
    if layers := summary.slowest_layers(figures, _LAYERS):
        lines += ["", f"Slowest of {len(figures.layers)} layers:"]
        lines += [f"{layer.p50_ms:9.3f} ms {share:4.0%}  {layer.name}"[:_WIDTH] for layer, share in layers]
    for title, rows, notes in service_summary.tables(figures):
        rows = [list(map(printable, row)) for row in rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines += ["", f"{title}:"]
        for name, *cells in rows:
            aligned = (cell.rjust(width) for cell, width in zip(cells, widths[1:], strict=True))
            lines.append("  " + "   ".join([name.ljust(widths[0]), *aligned]).rstrip())
        for note in notes:
            lines += textwrap.wrap(
                note, _WIDTH, initial_indent="  ", subsequent_indent="  ", break_on_hyphens=False
            )
    lines.append("")
    for line in (*summary.verdict(figures), *(f"- {advice}" for advice in figures.advice)):
        lines += textwrap.wrap(line, _WIDTH, subsequent_indent="  ", break_on_hyphens=False)
    return "\n".join(map(printable, lines))
