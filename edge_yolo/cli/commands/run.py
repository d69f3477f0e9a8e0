"""edge-yolo run"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from edge_yolo.cli.options import DurationFlag


def command(
    pipeline: Annotated[
        Path, Argument(metavar="PIPELINE.yaml", help="The model, the cameras and the sinks.")
    ],
    duration: DurationFlag = None,
    check: Annotated[
        bool, Option("--check", help="Load the file and its model, list the cameras, and stop.")
    ] = False,
) -> None:
    """Run cameras as a long-lived service, until SIGTERM or Ctrl-C."""
    from edge_yolo.cli.pipeline_run import PipelineRun

    PipelineRun(pipeline, duration).run(check)
