"""Which things lie near which, and the best way to pair them, in time that grows with their number."""

import numpy as np
from numpy.typing import NDArray

Reals = NDArray[np.float64]
Rows = NDArray[np.intp]

_FEW_PAIRS = 10_000  # up to here, trying every pair is quicker than sorting
_MOST_IN_STRIP = 32  # bounds the work on a heap of boxes
_FEW_CELLS = 40_000  # up to here, the dense solver is the quicker


def rows_where(flags: NDArray[np.bool_]) -> Rows:
    """np.flatnonzero in a fraction of the time: with few objects, NumPy's overhead is the whole cost."""
    return flags.nonzero()[0]


def nearby(centres: Reals, reach: Reals, points: Reals) -> tuple[Rows, Rows]:
    """Every (centre, point) within that centre's reach on both axes, sorted by centre. Arrays are 2 x N.

    Where more than _MOST_IN_STRIP points of one strip are in reach, only those nearest in x are given.
    """
    if centres.shape[1] * points.shape[1] <= _FEW_PAIRS:
        within = np.abs(points[:, None, :] - centres[:, :, None]) <= reach[:, :, None]
        return np.divmod(rows_where((within[0] & within[1]).ravel()), max(points.shape[1], 1))
    # The points are sorted by horizontal strip and then by x, so each strip in reach is one run of them.
    origin = points.min(axis=1, keepdims=True)
    (x, y), (at_x, at_y) = points - origin, centres - origin
    width, height = x.max() + 1, max(float(np.median(reach[1])), y.max() / 256, 1e-6)
    keys = np.floor(y / height) * width + x
    order = np.argsort(keys, kind="stable")
    keys = keys[order]
    top = np.floor((at_y - reach[1]).clip(0, y.max()) / height).astype(np.intp)
    bottom = np.floor((at_y + reach[1]).clip(0, y.max()) / height).astype(np.intp)
    asker, strip = _runs(top, bottom + 1)
    left, centre, right = (
        strip * width + (at_x + side * reach[0]).clip(-0.5, width - 0.5)[asker] for side in (-1, 0, 1)
    )
    first, last = keys.searchsorted(left), keys.searchsorted(right, "right")
    middle, half = keys.searchsorted(centre), _MOST_IN_STRIP // 2
    run, found = _runs(np.maximum(first, middle - half), np.minimum(last, middle + half))
    rows, columns = asker[run], order[found]
    close = np.abs(y[columns] - at_y[rows]) <= reach[1][rows]
    return rows[close], columns[close]


def _runs(starts: Rows, stops: Rows) -> tuple[Rows, Rows]:
    """The ranges laid end to end: which range each value is from, and the value."""
    lengths = stops - starts
    which = np.repeat(np.arange(len(starts)), lengths)
    return which, np.arange(len(which)) + (stops - lengths.cumsum())[which]


def best_pairs(rows: Rows, columns: Rows, gain: Reals) -> Rows:
    """Positions of the pairs of greatest total gain that use no row or column twice. Gains are above 0."""
    import lap  # here, since a run that tracks nothing imports this file too

    if not len(gain):
        return rows
    height, width = int(rows.max()) + 1, int(columns.max()) + 1
    if max(height, width) ** 2 <= _FEW_CELLS:
        cost = np.zeros((max(height, width),) * 2)
        cost[rows, columns] = -gain
        column_of = lap.lapjv(cost, return_cost=False)[0]
    else:
        # The sparse solver pairs everything, so each row and column gets a stand-in to pair with at no gain.
        # The stand-ins of a chosen pair take each other.
        size, own_rows, own_columns = height + width, np.arange(height), np.arange(width)
        down = np.concatenate([rows, own_rows, height + own_columns, height + columns])
        across = np.concatenate([columns, width + own_rows, own_columns, width + rows])
        cost = gain.max() - np.concatenate([gain, np.zeros(size + len(gain))])
        order = np.argsort(down * size + across)
        starts = np.searchsorted(down[order], np.arange(size + 1))
        # Whole numbers, since the solver can circle for ever among costs that differ by a rounding error.
        column_of = lap.lapmod(size, np.round(cost[order] * 64), starts, across[order], return_cost=False)[0]
    return rows_where(column_of[rows] == columns)
