"""`demo://`: machine parts on a conveyor belt under drifting lamps. Synthetic, seeded, with exact boxes."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from edge_yolo.core.detections import Detections
from edge_yolo.core.frame import Frame
from edge_yolo.core.spec import Size

Map = NDArray[np.floating[Any]]
# From x and y in radii of the part: the distance inside its outline (negative outside), and its relief.
Relief = Callable[[Map, Map, np.random.Generator], tuple[Map, Map]]

_FINISHES_BGR = {
    "steel": (205, 198, 190),
    "zinc": (225, 200, 165),
    "brass": (90, 185, 225),
    "copper": (105, 145, 225),
    "blue anodised": (215, 140, 70),
    "red anodised": (80, 80, 210),
}


class Sprite(NamedTuple):
    """A square tile. Over a background it gives background * `clear` + `colour`."""

    colour: Map
    clear: Map  # what neither the part nor its shadow hides
    solid: NDArray[np.bool_]  # the pixels that the part covers by half or more


def _bevel(distance: Map, width: float) -> Map:
    rise: Map = np.clip(distance / width, 0, 1)
    return rise * (2 - rise) * width


def _gear(x: Map, y: Map, rng: np.random.Generator) -> tuple[Map, Map]:
    radius, angle = np.hypot(x, y), np.arctan2(y, x)
    rim = 0.9 + np.clip(0.16 * np.cos(angle * int(rng.integers(10, 17))), -0.1, 0.1)
    sector = 2 * np.pi / int(rng.integers(3, 7))
    turn = angle % sector - sector / 2
    holes = np.hypot(radius * np.cos(turn) - 0.5, radius * np.sin(turn)) - 0.12
    inside = np.minimum(np.minimum((rim - radius) * 0.7, radius - 0.15), holes)
    return inside, _bevel(inside, 0.05) - _bevel(0.2 - np.abs(radius - 0.5), 0.04)


def _nut(x: Map, y: Map, rng: np.random.Generator) -> tuple[Map, Map]:
    radius = np.hypot(x, y)
    flats = 0.866 - np.maximum(np.abs(y), 0.866 * np.abs(x) + 0.5 * np.abs(y))
    bore = radius - rng.uniform(0.38, 0.48)
    inside = np.minimum(flats, bore)
    return inside, _bevel(flats, 0.06) + _bevel(bore, 0.16) - 0.6 * np.maximum(radius - 0.8, 0)


def _bolt(x: Map, y: Map, rng: np.random.Generator) -> tuple[Map, Map]:
    half = rng.uniform(0.17, 0.24)
    thread = np.sin(38 * x + 5 * y) * (x > rng.uniform(-0.4, 0))
    shank = np.minimum(half + 0.018 * thread - np.abs(y), 0.96 - np.abs(x))
    head = np.minimum(1.8 * half - np.abs(y), 0.16 - np.abs(x + 0.8))
    round_bar = np.sqrt(np.maximum(1.3 * half**2 - y**2, 0)) + 0.016 * thread
    facets = np.minimum(2.6 * half - np.abs(y), 1.8 * half) + _bevel(head, 0.04)
    return np.maximum(shank, head), np.where(head > 0, facets, round_bar)


def _washer(x: Map, y: Map, rng: np.random.Generator) -> tuple[Map, Map]:
    radius = np.hypot(x, y)
    inside = np.minimum(1 - radius, radius - rng.uniform(0.4, 0.58))
    return inside, _bevel(inside, 0.07)


SHAPES: dict[str, Relief] = {"gear": _gear, "nut": _nut, "bolt": _bolt, "washer": _washer}


def draw_part(shape: Relief, diameter_px: float, light_angle: float, rng: np.random.Generator) -> Sprite:
    """One part at the middle of its tile, with a random rotation and finish."""
    radius_px = diameter_px / 2
    reach = int(radius_px * 1.25) + 3
    axis = np.arange(-reach, reach + 1, dtype=np.float32) / np.float32(radius_px)
    across, down = np.meshgrid(axis, axis)
    turn = rng.uniform(0, 2 * np.pi)
    cos, sin = float(np.cos(turn)), float(np.sin(turn))
    inside, relief = shape(across * cos + down * sin, down * cos - across * sin, rng)
    cover = np.clip(inside * radius_px + 0.5, 0, 1).astype(np.float32)

    light_x, light_y = float(np.cos(light_angle)), float(np.sin(light_angle))
    slope_y, slope_x = np.gradient(relief.astype(np.float32) * radius_px)
    facing = (0.7 - 0.7 * (slope_x * light_x + slope_y * light_y)) / np.sqrt(1 + slope_x**2 + slope_y**2)
    facing = np.maximum(facing, 0)
    sheen = 0.13 * np.cos(2 * (np.arctan2(down, across) - light_angle))  # of a turned surface
    grain = 0.02 * rng.standard_normal(cover.shape, np.float32)
    finish = rng.choice(list(_FINISHES_BGR.values())) * rng.uniform(0.8, 1.05)
    colour = (0.22 + 0.85 * facing + sheen + grain)[..., None] * finish.astype(np.float32)
    colour += 90 * facing[..., None] ** 12

    throw = 0.09 * radius_px + 1
    away = np.array([[1, 0, -light_x * throw], [0, 1, -light_y * throw]])
    shadow = cv2.GaussianBlur(cv2.warpAffine(cover, away, cover.shape), (0, 0), 0.55 * throw)
    clear = (1 - cover) * (1 - 0.7 * shadow)
    return Sprite(np.minimum(colour, 255) * cover[..., None], np.dstack([clear] * 3), cover >= 0.5)


NAMES = tuple(SHAPES)
FPS = 30
SIZE = (540, 960)

# Lengths are in units of one pixel at SIZE.
_SMALLEST_PART, _LARGEST_PART = 40, 160
_BELT_STEP = 5  # for each frame
_RAIL = 34
_PARTS_ACROSS = 9  # parts that the edges cut bring a frame to about ten
_BELTS_BGR = ((62, 58, 54), (72, 84, 44), (96, 68, 40), (84, 82, 80))


class _Part(NamedTuple):
    class_id: int
    left: int  # of its tile, along the belt
    top: int
    sprite: Sprite


def scene_frames(
    seed: int = 0, count: int | None = None, size: Size = SIZE
) -> Iterator[tuple[Frame, Detections]]:
    """BGR frames, without end if `count` is None, each with its true boxes.

    A box bounds the part's pixels within the frame, including any that another part lies on.
    """
    scene = _Scene(seed, size)
    for index in itertools.islice(itertools.count(), count):
        picture, truth = scene.render(index)
        yield Frame((picture,), source="demo://", index=index, time_s=index / FPS), truth


class _Scene:
    def __init__(self, seed: int, size: Size) -> None:
        rng = np.random.default_rng(seed)
        self._seed, self._size = seed, size
        self._unit = float(np.sqrt(size[0] * size[1] / (SIZE[0] * SIZE[1])))
        self._pitch = size[1] / _PARTS_ACROSS
        self._rail = int(min(_RAIL * self._unit, size[0] / 8))
        self._light_angle, self._lamp_phase = rng.uniform(0, 2 * np.pi, 2).tolist()
        self._lamp_bgr = rng.uniform(0.96, 1.04, 3) * rng.uniform(0.9, 1.2)
        self._belt = _belt(size, self._unit, rng)
        self._parts: dict[int, _Part] = {}

    def render(self, index: int) -> tuple[NDArray[np.uint8], Detections]:
        height, width = self._size
        start = -index * max(round(_BELT_STEP * self._unit), 1)  # the belt runs to the right
        picture = np.roll(self._belt, -start, axis=1)
        picture[: self._rail] = _rail(self._rail)
        picture[height - self._rail :] = _rail(self._rail)[::-1]

        margin = _LARGEST_PART * self._unit
        slots = range(int((start - margin) // self._pitch), int((start + width + margin) // self._pitch) + 1)
        self._parts = {slot: self._parts.get(slot) or self._part(slot) for slot in slots}
        boxes, class_ids = [], []
        # Small parts lie on large ones, so none is ever buried.
        for part in sorted(self._parts.values(), key=lambda part: -len(part.sprite.solid)):
            if box := _paste(picture, part.sprite, part.left - start, part.top):
                boxes.append(box)
                class_ids.append(part.class_id)
        cv2.multiply(picture, self._lighting(index / FPS), picture, scale=1 / 160)
        xyxy = np.array(boxes, np.float32).reshape(-1, 4)
        return picture, Detections(xyxy, np.ones(len(xyxy), np.float32), np.array(class_ids, np.int32), NAMES)

    def _part(self, slot: int) -> _Part:
        rng = np.random.default_rng([self._seed, 1, slot % 2**32])
        class_id = int(rng.integers(len(NAMES)))
        diameter = _SMALLEST_PART * (_LARGEST_PART / _SMALLEST_PART) ** rng.random() * self._unit
        sprite = draw_part(SHAPES[NAMES[class_id]], diameter, self._light_angle, rng)
        free = max(self._size[0] - 2 * self._rail - diameter, 0)
        x, y = (slot + rng.uniform(0.1, 0.9)) * self._pitch, self._size[0] / 2 + free * (rng.random() - 0.5)
        reach = len(sprite.solid) // 2
        return _Part(class_id, round(x) - reach, round(y) - reach, sprite)

    def _lighting(self, time_s: float) -> cv2.typing.MatLike:
        """A gain for each pixel, in 160ths: a pool of light that wanders and slowly pulses."""
        phase = self._lamp_phase + 0.9 * time_s
        across, down = np.meshgrid(np.linspace(-1, 1, 32), np.linspace(-1, 1, 18))
        pool = np.exp(-((across - 0.6 * np.sin(phase)) ** 2) - 0.6 * (down - 0.3 * np.cos(0.7 * phase)) ** 2)
        gain = (0.68 + (0.5 + 0.1 * np.sin(1.7 * phase)) * pool)[..., None] * self._lamp_bgr
        coarse: NDArray[np.uint8] = np.minimum(gain * 160, 255).astype(np.uint8)
        return cv2.resize(coarse, self._size[::-1])


def _belt(size: Size, unit: float, rng: np.random.Generator) -> NDArray[np.uint8]:
    """One frame's length of slatted rubber, whose ends meet."""
    height, width = size
    slats = max(round(width / (80 * unit)), 1)
    along = np.arange(width, dtype=np.float32) * slats / width % 1
    seams = 1 - 0.45 * np.exp(-(((along - 0.5) * 45) ** 2)) + 0.2 * np.exp(-(((along - 0.54) * 45) ** 2))
    wear = 0.035 * cv2.resize(rng.standard_normal((70, 1), np.float32), (1, height))
    shade = seams + wear + 0.14 * (rng.random(size, np.float32) - 0.5)
    colour = rng.choice(_BELTS_BGR) * rng.uniform(0.85, 1.25)
    return np.asarray(cv2.merge([cv2.convertScaleAbs(shade, alpha=level) for level in colour]), np.uint8)


def _rail(rows: int) -> NDArray[np.float64]:
    """Rows x 1 x 3: an aluminium guide from the frame's edge inwards, ending in the gap beside the belt."""
    shade = np.interp(
        np.linspace(0, 1, rows),
        (0, 0.25, 0.3, 0.42, 0.47, 0.72, 0.8, 0.86, 1),
        (0.6, 0.8, 0.35, 0.4, 0.9, 0.75, 1, 0.08, 0.2),
    )
    return np.multiply.outer(shade[:, None], (190.0, 184.0, 178.0))


def _paste(picture: NDArray[np.uint8], sprite: Sprite, left: int, top: int) -> tuple[int, ...] | None:
    """Draw the sprite, and give the corners of what shows of the part, if anything does."""
    side = len(sprite.solid)
    x1, y1 = max(left, 0), max(top, 0)
    x2, y2 = min(left + side, picture.shape[1]), min(top + side, picture.shape[0])
    if x1 >= x2 or y1 >= y2:
        return None
    tile, under = np.s_[y1 - top : y2 - top, x1 - left : x2 - left], picture[y1:y2, x1:x2]
    under[:] = under * sprite.clear[tile] + sprite.colour[tile]
    x, y, width, height = cv2.boundingRect(sprite.solid[tile].astype(np.uint8))
    return (x1 + x, y1 + y, x1 + x + width, y1 + y + height) if width else None
