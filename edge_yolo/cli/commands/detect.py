"""edge-yolo detect"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from edge_yolo.cli.options import DurationFlag, JsonFlag, ModelArgument, ModelFlags


def command(
    model: ModelArgument,
    sources: Annotated[
        list[str],
        Argument(
            metavar="SOURCE",
            help="Images, folders, quoted globs, videos, demo://, or cameras: "
            "0, /dev/video0, csi://0, rtsp://, http://, gst://PIPELINE, demo://live.",
        ),
    ],
    flags: ModelFlags,
    json: JsonFlag = None,
    save: Annotated[
        Path | None, Option(metavar="DIR", help="Write annotated pictures and videos here.")
    ] = None,
    track: Annotated[bool, Option("--track", help="Give each object an id that follows it.")] = False,
    mqtt: Annotated[
        str | None, Option(metavar="URL", help="Publish to mqtt[s]://USER:PASSWORD@HOST[:PORT][/PREFIX].")
    ] = None,
    serve: Annotated[
        str | None, Option(metavar="[HOST:]PORT", help="Show a live page, with /metrics and /healthz.")
    ] = None,
    duration: DurationFlag = None,
) -> None:
    """Find objects in images, videos and cameras.

    With no output named, a terminal gets a list of what was found, and a pipe gets JSON lines.
    In a camera's or broker's URL, ${NAME} stands for that environment variable.
    """
    from edge_yolo.cli.detect_run import DetectRun

    run = DetectRun(model, sources, flags, duration)
    run.detect(json, save, mqtt, serve, track)
    run.failures.exit_if_any()
