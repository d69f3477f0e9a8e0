"""edge-yolo profile"""

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from edge_yolo.cli.options import ForceFlag, JsonFlag, ModelArgument, ModelFlags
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
    model: ModelArgument,
    flags: ModelFlags,
    sources: Annotated[
        list[str] | None,
        Argument(metavar="[SOURCE]...", help="Files or cameras, as for detect. Default: a 1080p scene."),
    ] = None,
    frames: Annotated[int, Option(metavar="N", min=1, help="Frames to time. Files are repeated.")] = 200,
    pace: Annotated[
        str | None,
        Option(metavar="FPS|source", help="Play recordings like a camera, at this or their own rate."),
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
    """Measure latency by stage, throughput, memory and power.

    Recordings run flat out unless --pace is given. A camera runs at its own pace.
    """
    from edge_yolo.models.references import model_inputs
    from edge_yolo.profiling.profiler import profile
    from edge_yolo.profiling.workload import Workload

    failures = Failures()
    workload = Workload(sources, failures)
    inputs = [*model_inputs(model, flags.names, flags.spec), compare]
    check_outputs(
        [(path, "report") for path in (json, html, trace)],
        [*inputs, *(file.name for file in workload.files)],
        force,
    )
    keywords = flags.keywords()
    keywords["fit"] = flags.options.for_frames(workload.sizes).fit
    with progress_bar("frames") as report:
        result = profile(
            model, workload, frames=frames, pace=_number_or_word(pace), budget_p99=budget_p99,
            compare=compare, on_progress=report, **keywords,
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


def _number_or_word(text: str | None) -> float | str | None:
    with suppress(ValueError):
        return text and float(text)
    return text


def _text(figures: "Figures") -> str:
    import textwrap

    from edge_yolo.profiling import summary

    lines = [f"{figures.model} on {figures.backend}", summary.conditions(figures), ""]
    for name, *cells in summary.stage_rows(figures):
        lines.append((f"{name:12}" + "".join(f"{cell:>11}" for cell in cells)).rstrip())
    lines += ["", *(f"{name:13}{text}" for name, text in summary.facts(figures).items())]
    if layers := summary.slowest_layers(figures, _LAYERS):
        lines += ["", f"Slowest of {len(figures.layers)} layers:"]
        lines += [f"{layer.p50_ms:9.3f} ms {share:4.0%}  {layer.name}"[:_WIDTH] for layer, share in layers]
    lines.append("")
    for line in (*summary.verdict(figures), *(f"- {advice}" for advice in figures.advice)):
        lines += textwrap.wrap(line, _WIDTH, subsequent_indent="  ", break_on_hyphens=False)
    return "\n".join(map(printable, lines))
