"""Where a strided array lies."""

from collections.abc import Iterable


def strided_extent(origin: int, sides: Iterable[int], steps: Iterable[int]) -> range:
    """The positions from its lowest element to its highest. Steps may be negative."""
    spans = [(side - 1) * step for side, step in zip(sides, steps, strict=True)]
    below, above = sum(min(span, 0) for span in spans), sum(max(span, 0) for span in spans)
    return range(origin + below, origin + above + 1)
