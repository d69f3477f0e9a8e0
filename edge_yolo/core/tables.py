"""CSV for spreadsheets."""

import csv
import io
from collections.abc import Iterable

_FORMULA_STARTS = tuple("=+-@")


def csv_line(values: Iterable[object]) -> str:
    """With no line end. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    line = io.StringIO()
    csv.writer(line).writerow(
        f"'{value}" if isinstance(value, str) and value.lstrip().startswith(_FORMULA_STARTS) else value
        for value in values
    )
    return line.getvalue().removesuffix("\r\n")
