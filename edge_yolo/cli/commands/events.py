"""edge-yolo events"""

import json as json_text
import re
import sys
import time
from contextlib import ExitStack, closing
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from edge_yolo.cli.options import ForceFlag, JsonFlag
from edge_yolo.cli.output import counted, printable
from edge_yolo.core.errors import InputError
from edge_yolo.core.outputs import STDOUT, LineOutput, OutputKind, check_outputs, write_output

_UNITS_S = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_TIMES = "2027-01-02, '2027-01-02 09:15', 2027-01-02T09:15Z, a Unix time, or an age such as 30m, 12h or 7d"
_KEYS = ("source", "type", "zone", "line", "direction", "label", "tracker_id", "confidence", "dwell_s")
_MORE_KEYS = ("timestamp", "frame", "time_s", "id", "snapshot", "clip")
_COLUMNS = ("time", *_KEYS, "x1", "y1", "x2", "y2", *_MORE_KEYS)


def command(
    folder: Annotated[Path, Argument(metavar="FOLDER", help="The folder of a pipeline's events sink.")],
    since: Annotated[str | None, Option(metavar="TIME", help=f"From this time on: {_TIMES}.")] = None,
    until: Annotated[str | None, Option(metavar="TIME", help="Only before this time.")] = None,
    camera: Annotated[str | None, Option(metavar="NAME", help="Only this camera's.")] = None,
    json: JsonFlag = None,
    csv: Annotated[str | None, Option(metavar="FILE|-", help="Write a row for each event.")] = None,
    force: ForceFlag = False,
) -> None:
    """List or export stored events, oldest first. The pipeline may be running.

    With no output named, a terminal gets a list, and a pipe gets JSON lines.
    """
    from edge_yolo.core.log import log
    from edge_yolo.core.outputs import csv_line
    from edge_yolo.service.events.database import FILE_NAME, EventReader, Filter
    from edge_yolo.streaming.result import THEN_COLUMNS

    store = EventReader(folder)
    which = Filter(camera, since=_unix_time("--since", since), until=_unix_time("--until", until))
    if camera not in (None, *(cameras := store.cameras())):
        log.warning(
            "No event of %r is stored. The cameras are: %s.", camera, printable(", ".join(cameras)) or "none"
        )
    if json == csv == STDOUT:
        raise InputError("--json and --csv cannot both go to stdout. Name a file for one.")
    check_outputs([(json, "lines"), (csv, "table")], folder.glob(f"{FILE_NAME}*"), force)
    listed = not (json or csv) and sys.stdout.isatty()
    with ExitStack() as outputs:

        def opened(destination: str | None, kind: OutputKind) -> LineOutput | None:
            return outputs.enter_context(closing(LineOutput(destination, kind))) if destination else None

        lines, table, count = opened(json if json or csv else STDOUT, "lines"), opened(csv, "table"), 0
        if table:
            table.write(csv_line(_COLUMNS + THEN_COLUMNS))
        for event in store.oldest(which):
            count += 1
            if lines:
                lines.write(_sentence(event) if listed else json_text.dumps(event))
            if table:
                table.write(csv_line(_row(event)))
    if json and json != STDOUT and not count:  # or an earlier export would pass for this one
        write_output(Path(json), b"", "lines")
    log.info("%s", counted(count, "event"))


def _unix_time(flag: str, text: str | None) -> float | None:
    """A time with no zone is local."""
    if text is None:
        return None
    if age := re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhd])", text):
        return time.time() - float(age[1]) * _UNITS_S[age[2]]
    if re.fullmatch(r"0|\d{9,10}(\.\d+)?", text):  # a shorter number may be a year or a date
        return float(text)
    try:
        return datetime.fromisoformat(re.sub("Z$", "+00:00", text)).timestamp()
    except (ValueError, OverflowError):
        raise InputError(f"{flag} {printable(text)}: this is not a time. Write {_TIMES}.") from None


def _local(event: dict[str, Any]) -> str:
    """In the form that spreadsheets take for a time."""
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(event["timestamp"]))


def _row(event: dict[str, Any]) -> list[object]:
    from edge_yolo.streaming.result import then_cells

    return [
        _local(event),
        *map(event.get, _KEYS),
        *event["xyxy"],
        *map(event.get, _MORE_KEYS),
        *then_cells(event),
    ]


def _sentence(event: dict[str, Any]) -> str:
    what = " ".join(event[key] for key in ("type", "zone", "line", "direction") if key in event)
    dwell = f" after {event['dwell_s']:.1f} s" if "dwell_s" in event else ""
    return printable(
        f"{_local(event)}  {event['source']}: {event['label']} #{event['tracker_id']}, {what}{dwell}"
    )
