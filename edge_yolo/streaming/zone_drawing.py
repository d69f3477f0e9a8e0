"""Zones, lines and their counts on a picture."""

import cv2
import numpy as np
from numpy.typing import NDArray

from edge_yolo.media.drawing import caption
from edge_yolo.streaming.zones import Point, Survey, Surveyor

_INK = (255, 255, 255)
_ZONE_WASH = 0.14


def draw_survey(picture: NDArray[np.uint8], surveyor: Surveyor, survey: Survey) -> None:
    """In place. A line's arrow points the way that counts as in."""
    height, width = picture.shape[:2]
    thickness = max(round((height + width) / 800), 1)

    def pixels(*points: Point) -> NDArray[np.int32]:
        return np.array(np.multiply(points, (width - 1, height - 1)).round(), np.int32)

    for zone in surveyor.zones:
        corners = pixels(*zone.polygon)
        washed = cv2.fillPoly(picture.copy(), [corners], _INK)
        cv2.addWeighted(washed, _ZONE_WASH, picture, 1 - _ZONE_WASH, 0, picture)
        cv2.polylines(picture, [corners], True, _INK, thickness, cv2.LINE_AA)
        caption(picture, zone.name, str(survey.zones[zone.name]), min(corners.tolist(), key=sum))
    for line in surveyor.lines:
        start, end = ends = pixels(line.start, line.end)
        middle, along = ends.mean(axis=0), end - start
        inwards = middle + np.array([-along[1], along[0]]) / max(np.hypot(*along), 1) * (height + width) / 45
        cv2.line(picture, start.tolist(), end.tolist(), _INK, thickness, cv2.LINE_AA)
        tail, tip = (point.round().astype(int).tolist() for point in (middle, inwards))
        cv2.arrowedLine(picture, tail, tip, _INK, thickness, cv2.LINE_AA, tipLength=0.35)
        totals = survey.lines[line.name]
        caption(picture, line.name, f"{totals['in']} in, {totals['out']} out", start.tolist())
