"""The package's logger."""

import logging
import sys
from contextlib import suppress


class _StderrUnlessConfigured(logging.Handler):
    """The backend in use must be stated even in a program that never set up logging."""

    def emit(self, record: logging.LogRecord) -> None:
        if log.handlers != [self] or logging.getLogger().handlers or sys.stderr is None:
            return
        level = "" if record.levelno <= logging.INFO else f"{record.levelname.lower()}: "
        with suppress(OSError):  # a log on a full disk must not stop the cameras
            print(f"edge-yolo: {level}{record.getMessage()}", file=sys.stderr)


log = logging.getLogger("edge_yolo")
log.addHandler(_StderrUnlessConfigured())
if log.level == logging.NOTSET:
    log.setLevel(logging.INFO)
