"""edge-yolo run"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from edge_yolo.cli.options import DurationFlag, ForceFlag
from edge_yolo.cli.output import Failures, print_result
from edge_yolo.core.outputs import STDOUT

if TYPE_CHECKING:
    from edge_yolo.streaming.scheduler import Lane


def command(
    pipeline: Annotated[
        Path, Argument(metavar="PIPELINE.yaml", help="The model, the cameras and the sinks.")
    ],
    duration: DurationFlag = None,
    check: Annotated[
        bool, Option("--check", help="Load the file and its model, list the cameras, and stop.")
    ] = False,
    force: ForceFlag = False,
) -> None:
    """Run cameras as a long-lived service, until SIGTERM or Ctrl-C. SIGHUP reloads the file."""
    from edge_yolo.cli.running import reloaded_on_hangup, run_to_end
    from edge_yolo.core.log import log
    from edge_yolo.service.document import Document
    from edge_yolo.service.pipeline import Pipeline

    failures = Failures()
    how = {
        "on_error": failures,
        "duration_s": duration,
        "default_json": STDOUT,
        "check": check,
        "force": force,
    }
    with reloaded_on_hangup(lambda: Pipeline.open(Document.read(pipeline), **how)) as opened, opened:
        if check:
            print_result("\n".join(map(_describe, opened.lanes)))
        else:
            log.info("%s", run_to_end(opened, on_fault=failures).summary)
    failures.exit_if_any()


def _describe(lane: "Lane") -> str:
    settings = lane.settings
    parts = [lane.feed.path, f"conf {settings.conf:g}", f"iou {settings.iou:g}"]
    parts += [] if settings.classes is None else [f"classes {' '.join(map(str, settings.classes))}"]
    return f"{lane.feed.name}: {', '.join([*parts, *map(str, lane.stages)])}"
