"""Polygons that objects enter and leave, and lines that they cross.

Points are fractions of the frame's width and height, so they hold when a camera comes back at another size.
"""

from typing import Annotated, Literal

import cv2
import msgspec
import numpy as np
from numpy.typing import NDArray

Fraction = Annotated[float, msgspec.Meta(ge=0, le=1)]
Point = tuple[Fraction, Fraction]
Anchor = Literal["bottom", "centre"]
Seconds = Annotated[float, msgspec.Meta(ge=0)]
Classes = str | int | Annotated[tuple[int | str, ...], msgspec.Meta(min_length=1)] | None


class Zone(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    name: str
    polygon: Annotated[tuple[Point, ...], msgspec.Meta(min_length=3)]
    classes: Classes = None
    min_s: Seconds = 0  # how long an object must stay before it counts
    loiter_s: Seconds | None = None

    def __post_init__(self) -> None:
        if not cv2.contourArea(np.array(self.polygon, np.float32)):
            raise ValueError("this polygon has no area. List its corners in order around it")


class Line(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """On a line drawn from left to right, "in" is downwards."""

    name: str
    start: Point = msgspec.field(name="from")
    end: Point = msgspec.field(name="to")
    classes: Classes = None

    def __post_init__(self) -> None:
        if self.start == self.end:
            raise ValueError("from and to are the same point")

    def side(self, point: Point) -> float:
        """The point's distance from the line, were it endless; above 0 on the side that counts as in."""
        return _offset(self.start, self.end, point)

    def lies_between(self, before: Point, after: Point) -> bool:
        """Whether the straight way from one to the other crosses the line, between its ends."""
        if self.side(before) * self.side(after) >= 0:
            return False
        return _offset(before, after, self.start) * _offset(before, after, self.end) <= 0


def anchor_points(xyxy: NDArray[np.float32], size: tuple[int, int], anchor: Anchor) -> list[Point]:
    """The point of each box that is tested, as fractions of a frame of this height and width.

    It is kept just inside the frame, so that a box cut by an edge is inside a zone drawn to that edge.
    """
    y = xyxy[:, 3] if anchor == "bottom" else (xyxy[:, 1] + xyxy[:, 3]) / 2
    points = np.array([(xyxy[:, 0] + xyxy[:, 2]) / 2 / size[1], y / size[0]]).clip(1e-4, 1 - 1e-4)
    return list(zip(*points.tolist(), strict=True))


def _offset(start: Point, end: Point, point: Point) -> float:
    """The point's distance from the line through start and end; above 0 on its right in the picture."""
    along = complex(*end) - complex(*start)
    return ((complex(*point) - complex(*start)) / along).imag * abs(along)
