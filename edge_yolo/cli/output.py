"""Where results go: stdout or a file, in whole lines, and never over an input."""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from typer import Exit

from edge_yolo.core.errors import InputError
from edge_yolo.core.files import PathLike
from edge_yolo.core.outputs import STDOUT, LineOutput, write_output


def print_result(text: str) -> None:
    """Text on stdout. A full disk or a closed pipe gets its message."""
    LineOutput(STDOUT).write(text)


def json_text(document: Any) -> str:
    return json.dumps(document, indent=2)


def write_reports(*reports: tuple[PathLike | None, Callable[[], str | bytes]]) -> None:
    """Each destination, with what makes its content. One that cannot be written does not cost the others."""
    failures = Failures()
    for destination, content in reports:
        try:
            if destination == STDOUT:
                print_result(str(content()))
            elif destination is not None:
                write_output(Path(destination), content(), "report")
        except InputError as error:
            failures(error)
    failures.exit_if_any()


def stdout_unless_taken(json_destination: str | None) -> str | None:
    """Where the text for people goes: --json - leaves no room for it."""
    return None if json_destination == STDOUT else STDOUT


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def printable(text: str) -> str:
    """Users' text for a terminal, with its control characters spelled out."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


class Failures:
    """An `on_error` for commands that report a bad file, go on with the rest, and then exit with 2."""

    def __init__(self) -> None:
        self.count = 0

    def __call__(self, error: InputError) -> None:
        from edge_yolo.core.log import log

        self.count += 1
        log.error("%s", printable(str(error)))

    def exit_if_any(self) -> None:
        if self.count:
            raise Exit(InputError.exit_status)


@contextmanager
def progress_bar(unit: str, shown: bool = True) -> Iterator[Callable[[int, int | None], None]]:
    """Yields `report(done, total)`. The bar appears at the first report, and is gone afterwards."""
    if not (shown and sys.stderr.isatty()):
        yield lambda done, total: None
        return
    from rich import progress as rich
    from rich.console import Console

    bar = rich.Progress(
        rich.BarColumn(),
        rich.MofNCompleteColumn(),
        rich.TextColumn(unit),
        rich.TimeElapsedColumn(),
        rich.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        refresh_per_second=4,
    )

    def report(done: int, total: int | None) -> None:
        if not bar.task_ids:
            bar.add_task(unit, total=total)
            bar.start()
        bar.update(bar.task_ids[0], completed=done, total=total and max(total, done))

    try:
        yield report
    finally:
        if bar.task_ids:
            bar.stop()
