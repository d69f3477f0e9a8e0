"""Where a frame's overlapping tiles lie."""

import math

from edge_yolo.core.masks import Bounds
from edge_yolo.core.spec import Size

OVERLAP = 0.2  # the least that neighbours share, of a tile's side


def views_of(size: Size, tile: int) -> list[Bounds]:
    """The whole frame, then its tiles row by row, if it is larger than one."""
    height, width = size
    tiles = [(x, y, far, low) for y, low in _spans(height, tile) for x, far in _spans(width, tile)]
    return [(0, 0, width, height), *tiles] if len(tiles) > 1 else tiles


def _spans(length: int, tile: int) -> list[tuple[int, int]]:
    """Evenly spread. Each starts on an even pixel, where a subsampled chroma sample starts too."""
    steps = max(math.ceil((length - tile) / (tile * (1 - OVERLAP))), 0)
    starts = (2 * math.ceil(step * (length - tile) / (2 * steps)) if step else 0 for step in range(steps + 1))
    return [(start, min(start + tile, length)) for start in starts]
