"""A step that each of a camera's frames passes on its way to the network and back."""

from typing import Any

from edge_yolo.core.frame import Frame
from edge_yolo.core.settings import Settings
from edge_yolo.streaming.result import Result

MOST_SOURCES = 256  # that a stage remembers; a folder of stills is one source for each
ROUNDING_S = 1e-6  # so that a wait which ends just at a frame ends with that frame


class Stage:
    """One camera's own, and called on the scheduler's thread alone.

    Several frames may have passed `before` by the time that the first of them reaches `after`.
    """

    def __str__(self) -> str:
        """For the list that `run --check` prints."""
        return type(self).__name__.lower()

    def loosened(self, settings: Settings) -> Settings:
        """The thresholds for the network, if this stage wants boxes that the camera does not report."""
        return settings

    def before(self, view: Frame) -> Frame | None:
        """What the network is to see of a frame. None skips it, and the last detections are held."""
        return view

    def after(self, result: Result) -> Result:
        return result

    def inherit(self, earlier: Any) -> None:
        """Take over the memory of the stage of the same class that this one replaces in a running lane."""
