"""Where results go. A camera's results never wait for a sink; a file's do, so that none is lost."""

from collections.abc import Callable, Sequence
from typing import Any

from edge_yolo.core.detections import Detections
from edge_yolo.core.frame import Frame
from edge_yolo.service.sinks.outlet import Outlet
from edge_yolo.streaming.feeds import Feed
from edge_yolo.streaming.result import Report

FRAME_BACKLOG = 4
LINE_BACKLOG = 2000
VIDEO_FINISH_S = 10.0  # a video that plays matters more than a prompt exit


class Sink:
    outlets: Sequence[Outlet[Any]] = ()

    def open(self, feeds: Sequence[Feed], outlets: Sequence[Outlet[Any]], backend: str) -> None:
        """Called once the detector is ready, before any feed starts. `outlets` are those of every sink."""

    def add(self, report: Report) -> None:
        """Called between detections, so it only hands work to an outlet."""
        raise NotImplementedError

    def drain(self) -> None:
        """Called when recordings have been read to their end, to wait until all is written."""
        for outlet in self.outlets:
            outlet.join()

    def close(self) -> None:
        """Called last, also if `open` never was."""


class LineSink(Sink):
    """A line of text for each report that has one."""

    def __init__(
        self, name: str, write: Callable[[str], None], line: Callable[[Report], str | None] = Report.json
    ) -> None:
        self._line = line
        self.outlets = [Outlet(name, write, LINE_BACKLOG)]

    def add(self, report: Report) -> None:
        if line := self._line(report):
            self.outlets[0].put(line, lambda: not report.live)


class CopySink(Sink):
    """An annotated copy of each image and video file that the feed called `camera` reads."""

    def __init__(
        self, camera: str, add: Callable[[Frame, Detections], None], finish: Callable[[], None]
    ) -> None:
        self._camera = camera
        self.outlets = [Outlet("saving", lambda found: add(*found), FRAME_BACKLOG, finish, VIDEO_FINISH_S)]

    def add(self, report: Report) -> None:
        if report.camera == self._camera:
            self.outlets[0].put((report.result.frame, report.result.detections), lambda: True)
