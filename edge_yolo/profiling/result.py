"""What `profile` returns."""

from dataclasses import dataclass
from typing import Any

import msgspec

from edge_yolo.profiling.figures import Figures, Times
from edge_yolo.profiling.passes import FrameTiming
from edge_yolo.profiling.sensors import Reading


@dataclass(frozen=True)
class Profile:
    figures: Figures
    plain: list[FrameTiming]  # the frames behind `total`
    marked: list[FrameTiming]  # those behind the stages; on a CPU, the same
    readings: list[tuple[float, Reading]]

    @property
    def stages(self) -> dict[str, Times]:
        return self.figures.stages

    def to_dict(self) -> dict[str, Any]:
        """What --json writes."""
        return dict(msgspec.to_builtins(self.figures))

    def to_html(self) -> str:
        from edge_yolo.profiling.html_report import html_report

        return html_report(self)

    def to_trace(self) -> dict[str, Any]:
        """What --trace writes."""
        from edge_yolo.profiling.trace import trace_of

        return trace_of(self)
