"""Detections, zones and lines on a frame, with labels in any script that a font on this machine covers."""

import subprocess
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from itertools import pairwise
from typing import Protocol

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from edge_yolo.core.log import log
from edge_yolo.core.masks import Crop, Masks

Colour = tuple[int, int, int]  # blue, green, red
Corners = tuple[int, int, int, int]  # left, top, right, bottom

_PALETTE = (
    "2f7bff", "ff9f1c", "19d3a2", "ff4d6d", "a66bff", "ffd60a", "22c7f2", "ff6bd6", "8be33b", "e2571e",
    "5a4ee0", "0e9f6e", "ffb3a7", "c2258f", "a8d8ff", "b58b2a", "0f7f9e", "d9c2ff", "d62839",
)  # fmt: skip


class Drawable(Protocol):
    """What is drawn of a `Detections`, which itself calls on this module."""

    @property
    def xyxy(self) -> NDArray[np.float32]: ...
    @property
    def class_id(self) -> NDArray[np.int32]: ...
    @property
    def corners(self) -> NDArray[np.float32] | None: ...
    @property
    def keypoints(self) -> NDArray[np.float32] | None: ...
    @property
    def masks(self) -> Masks | None: ...


def annotate(
    picture: NDArray[np.uint8],
    found: Drawable,
    tags: list[tuple[str, str]],
    first_colour: int = 0,
    below: bool = False,
) -> None:
    """In place, with a name and a note on each box.

    Lines and letters scale with the picture, and the best detection lies on top.
    """
    line, label_height = _pen(picture)
    colours = [class_colour(first_colour + class_id) for class_id in found.class_id.tolist()]
    rows = zip(
        _draw_shapes(picture, found, colours, line), found.class_id.tolist(), colours, tags, strict=True
    )
    for box, class_id, colour, (name, note) in list(rows)[::-1]:
        shown = name if can_draw(name) else str(class_id), note if can_draw(note) else note.partition(" ")[0]
        place = (box[0], box[3] + label_height) * 2 if below else box
        _attach(picture, _tag(*shown, colour, label_height), place)


def list_classes(picture: NDArray[np.uint8], classes: Sequence[tuple[str, int, float]]) -> None:
    """In place, down from the top left: a classifier's labels, ids and scores."""
    height = _pen(picture)[1]
    for row, (name, class_id, score) in enumerate(classes[: len(picture) // height], 1):
        tag = _tag(name if can_draw(name) else str(class_id), f"{score:.2f}", class_colour(class_id), height)
        _attach(picture, tag, (0, row * height, 0, row * height))


def _caption(picture: NDArray[np.uint8], name: str, note: str, point: list[int]) -> None:
    """In place: a white label at a point, for something that is no detection."""
    tag = _tag(name if can_draw(name) else "", note, (255, 255, 255), _pen(picture)[1])
    _attach(picture, tag, (point[0], point[1], point[0], point[1]))


def _pen(picture: NDArray[np.uint8]) -> tuple[int, int]:
    """The width of lines and the height of labels."""
    extent = sum(picture.shape[:2]) / 2
    return max(round(extent / 320), 1), max(round(extent / 32), 13)


def _draw_shapes(
    picture: NDArray[np.uint8], found: Drawable, by_row: list[Colour], line: int
) -> list[Corners]:
    """Masks, then boxes and keypoints over them. Gives the boxes that the labels attach to."""
    colours = list(enumerate(by_row))[::-1]
    boxes: list[Corners] = found.xyxy.round().astype(int).tolist()
    corners = found.corners
    if found.masks:
        for row, colour in colours:
            tint(picture, found.masks.crop(row), colour)
    for row, colour in colours:
        if corners is None:
            outline(picture, boxes[row], colour, line)
        else:
            polygon(picture, corners[row], colour, line)
            x, y = map(round, corners[row, corners[row, :, 1].argmin()].tolist())
            boxes[row] = x, y, x, y
        if found.keypoints is not None:
            skeleton(picture, found.keypoints[row], colour, line)
    return boxes


def class_colour(class_id: int) -> Colour:
    red, green, blue = bytes.fromhex(_PALETTE[class_id % len(_PALETTE)])
    return blue, green, red


def outline(picture: NDArray[np.uint8], box: Corners, colour: Colour, line: int) -> None:
    """In place. The line lies inside the box, so it shows in full at the picture's edge."""
    left, top, right, bottom = box[0], box[1], max(box[2] - 1, box[0]), max(box[3] - 1, box[1])
    for inset in range(min(line, (right - left) // 2 + 1, (bottom - top) // 2 + 1)):
        cv2.rectangle(picture, (left + inset, top + inset), (right - inset, bottom - inset), colour)


@lru_cache(maxsize=512)
def _tag(name: str, score: str, colour: Colour, height: int) -> NDArray[np.uint8]:
    """The name and score on the class's colour, in black or white, whichever reads better."""
    paper = np.array(colour)
    ink = 16 if paper @ (0.114, 0.587, 0.299) > 140 else 255
    gap = np.zeros((height, height // 5), np.uint8)
    coverage = np.hstack([gap, text_coverage(name, height), gap, text_coverage(score, height), gap])
    shades = np.linspace(paper, (ink,) * 3, 256).round().astype(np.uint8)
    return shades.take(coverage, axis=0)


def _attach(picture: NDArray[np.uint8], tag: NDArray[np.uint8], box: Corners) -> None:
    """Above the box where there is room, else inside it; never beyond the picture."""
    height, width = min(tag.shape[0], picture.shape[0]), min(tag.shape[1], picture.shape[1])
    top = max(min(box[1] - height if box[1] >= height else box[1], picture.shape[0] - height), 0)
    left = max(min(box[0], picture.shape[1] - width), 0)
    picture[top : top + height, left : left + width] = tag[:height, :width]


_MASK_OPACITY = 0.45
_LEAST_POINT_CONFIDENCE = 0.5
_FRACTION_BITS = 4
# Seventeen keypoints are taken for COCO's: the face, then each arm and leg, then the trunk.
_PERSON_POINTS = 17
_PERSON_CHAINS = ((3, 1, 0, 2, 4), (9, 7, 5, 6, 8, 10), (15, 13, 11, 12, 14, 16), (5, 11), (6, 12))
_BONES = np.array([pair for chain in _PERSON_CHAINS for pair in pairwise(chain)])


def tint(picture: NDArray[np.uint8], crop: Crop, colour: Colour) -> None:
    region = picture[crop.place]
    if region.size and region.shape[:2] == crop.pixels.shape:
        blend = np.column_stack([np.eye(3) * (1 - _MASK_OPACITY), np.array(colour) * _MASK_OPACITY])
        cv2.copyTo(cv2.transform(region, blend), crop.pixels.view(np.uint8), region)


def polygon(picture: NDArray[np.uint8], corners: NDArray[np.float32], colour: Colour, line: int) -> None:
    cv2.polylines(picture, [_fixed_point(corners)], True, colour, line, cv2.LINE_AA, _FRACTION_BITS)


def skeleton(picture: NDArray[np.uint8], keypoints: NDArray[np.float32], colour: Colour, line: int) -> None:
    """Only the points that the model is fairly sure of."""
    places, sure = _fixed_point(keypoints[:, :2]), keypoints[:, 2] >= _LEAST_POINT_CONFIDENCE
    if len(keypoints) == _PERSON_POINTS:
        bones = list(places[_BONES[sure[_BONES].all(axis=1)]])
        cv2.polylines(picture, bones, False, colour, line, cv2.LINE_AA, _FRACTION_BITS)
    for centre in places[sure].tolist():
        for radius, fill in ((line + 2, colour), (line, (255, 255, 255))):
            cv2.circle(picture, centre, radius << _FRACTION_BITS, fill, -1, cv2.LINE_AA, _FRACTION_BITS)


def _fixed_point(points: NDArray[np.float32]) -> NDArray[np.int32]:
    """OpenCV puts whole numbers at pixels' centres."""
    return np.array(np.rint((points - 0.5).clip(-1e6, 1e6) * (1 << _FRACTION_BITS)), np.int32)


_MAX_CHARACTERS = 80


def can_draw(text: str) -> bool:
    return text.isascii() or _covering_font(text) is not None


@lru_cache(maxsize=2048)
def text_coverage(text: str, height: int) -> NDArray[np.uint8]:
    """height x width, 255 where the ink is solid. `can_draw(text)` must hold. Shared, so never changed."""
    font = _font(None if text.isascii() else _covering_font(text), round(height * 0.72))
    # The built-in face is light and its space is narrow, so both are doubled.
    space, strikes = ("  ", (0, min(height / 45, 1))) if text.isascii() else (" ", (0,))
    line = space.join(text.split())[:_MAX_CHARACTERS]
    image = Image.new("L", (int(font.getlength(line)) + 2, height))
    for left in strikes:
        ImageDraw.Draw(image).text((left, round(height * 0.75)), line, 255, font, anchor="ls")
    return np.asarray(image)


@lru_cache(maxsize=64)
def _font(found: tuple[str, int] | None, size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.truetype(found[0], size, found[1]) if found else ImageFont.load_default(size)


@cache
def _covering_font(text: str) -> tuple[str, int] | None:
    """The file and face that fontconfig prefers among those with every character of the text."""
    wanted = ":outline=true:color=false:charset=" + " ".join(f"{ord(c):x}" for c in text if c.isprintable())
    # fc-match always answers, even with a font that lacks the characters; fc-list does not.
    covering = set(_ask_fontconfig("fc-list", wanted))
    for line in _ask_fontconfig("fc-match", "--sort", f"sans{wanted}") + sorted(covering) if covering else ():
        if line in covering:
            face, file = line.split(" ", 1)
            return file, int(face)
    _warn_of_missing_font()
    return None


def _ask_fontconfig(*command: str) -> list[str]:
    try:
        answer = subprocess.run([*command, "--format=%{index} %{file}\n"], capture_output=True, text=True)
    except OSError:
        return []
    return answer.stdout.splitlines()


@cache
def _warn_of_missing_font() -> None:
    log.warning(
        "no installed font can write some class names, so pictures show their ids instead. "
        "To get the names: sudo apt install fontconfig fonts-noto-core fonts-noto-cjk"
    )


_ZONE_INK = (255, 255, 255)
_ZONE_WASH = 0.14

_Points = Sequence[tuple[float, float]]


def draw_zone(picture: NDArray[np.uint8], name: str, polygon: _Points, count: int) -> None:
    corners, thickness = _in_pixels(picture, polygon)
    washed = cv2.fillPoly(picture.copy(), [corners], _ZONE_INK)
    cv2.addWeighted(washed, _ZONE_WASH, picture, 1 - _ZONE_WASH, 0, picture)
    cv2.polylines(picture, [corners], True, _ZONE_INK, thickness, cv2.LINE_AA)
    _caption(picture, name, str(count), min(corners.tolist(), key=sum))


def draw_line(picture: NDArray[np.uint8], name: str, ends: _Points, totals: Mapping[str, int]) -> None:
    """Its arrow points the way that counts as in."""
    (start, end), thickness = _in_pixels(picture, ends)
    middle, along = (start + end) / 2, end - start
    across = np.array([-along[1], along[0]]) / max(np.hypot(*along), 1) * sum(picture.shape[:2]) / 45
    cv2.line(picture, start.tolist(), end.tolist(), _ZONE_INK, thickness, cv2.LINE_AA)
    tail, tip = (point.round().astype(int).tolist() for point in (middle, middle + across))
    cv2.arrowedLine(picture, tail, tip, _ZONE_INK, thickness, cv2.LINE_AA, tipLength=0.35)
    _caption(picture, name, f"{totals['in']} in, {totals['out']} out", start.tolist())


def _in_pixels(picture: NDArray[np.uint8], points: _Points) -> tuple[NDArray[np.int32], int]:
    """The points, and a thickness of line that suits the picture."""
    height, width = picture.shape[:2]
    pixels = np.array(np.multiply(points, (width - 1, height - 1)).round(), np.int32)
    return pixels, max(round((height + width) / 800), 1)
