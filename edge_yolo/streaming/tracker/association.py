"""Which box continues which track.

A pair's cost is twice the negative logarithm of its likelihood, summed over place, size, class and colour.
The terms have heavy tails, so that no one surprise breaks a track on which the others agree.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge_yolo.streaming.tracker.matching import Reals, Rows, best_pairs, nearby, rows_where
from edge_yolo.streaming.tracker.tracks import NOISE, Boxes, Matches, Tracks

_GATE = 18.0  # a pair that costs more is no match,
_UNOPPOSED_GATE = 24.0  # unless nothing else wants its box or its track
_WEAK, _UNCONFIRMED, _MISSED, _OTHER_CLASS = 6.0, 3.0, 2.0, 3.0  # what each of these adds to the cost
_WIDE_SEARCH = 11.0  # beyond this, the width of a search counts for little: a hidden object must be findable
_WIDE_SHARE = 0.4

_REACH = 5.0  # in standard deviations
_PLACE_TAIL, _SIZE_TAIL, _COLOUR_TAIL = 20.0, 16.0, 8.0
_SIZE_NOISE, _SIZE_DRIFT = 0.12, 0.2  # of a length's logarithm: from one box to the next, and in a second
_PARTIAL = 0.2  # how far a box's centre is off, as a share of its error in size
_CUT_GROWTH, _EDGE_GROWTH = 0.1, 0.6  # the share of a change in size that counts, across an edge and along it
_COLOUR_NOISE = 13.0  # in levels
_COLOUR_USUAL = 1.0  # what colour adds to a right match, which should cost the same with a picture as without
_MOST_FOR_COLOUR = 8.0  # from one frame to the next: the light may have changed
_JOLT, _JOLT_COST = 0.35, 10.0  # of a sudden start, stop or turn: how far it leads, in lengths, and its cost
_SLOW, _FAST = 0.6, 2.0  # a walker's lengths a second, and the cost of assuming more
_SLOW_AT_MOST = 0.6  # lengths
_SHIFT_SIGNIFICANCE = 4.0

_Guess = tuple[Reals, Reals] | None  # a velocity's mean and variance, each 2 x 1


class Flow:
    """The usual velocity of what moves in the scene, which is the best guess for something seen only once."""

    _MEMORY = 200  # sightings

    def __init__(self) -> None:
        self._sums, self._count = np.zeros((2, 2, 1)), 0.0

    def learn(self, tracks: Tracks) -> None:
        square = tracks.velocity**2
        moving = (square[0] + square[1] > np.maximum(*tracks.covariance[2])) & (tracks.misses == 0)
        count = np.count_nonzero(moving)
        kept = np.exp(-count / self._MEMORY)
        self._sums = self._sums * kept + np.array([tracks.velocity, square]) @ moving[:, None]
        self._count = self._count * kept + count

    def guess(self) -> _Guess:
        if self._count < 1.5:
            return None
        mean, square = self._sums / self._count
        return mean, np.maximum(square - mean**2, 0) + (0.1 * mean) ** 2


def associate(tracks: Tracks, boxes: Boxes, weak: NDArray[np.bool_], flow: Flow, time_s: float) -> Matches:
    """If all have strayed the same way, as when the camera shakes or a belt starts, that is allowed for."""
    matches = _match(tracks, tracks.centre, boxes, weak, flow, time_s)
    count = len(matches.tracks)
    if count < 3:
        return matches
    shift = _median(matches.offset)
    scatter = _median(np.abs(matches.offset - shift)) + NOISE / 3 * tracks.length.sum() / len(tracks)
    shift *= np.abs(shift) > _SHIFT_SIGNIFICANCE / count**0.5 * scatter
    if not shift.any():
        return matches
    matches = _match(tracks, tracks.centre + shift, boxes, weak, flow, time_s)
    return matches._replace(offset=matches.offset + shift)


def _median(values: Reals) -> Reals:
    """Of each row, in a tenth of np.median's time."""
    ordered, count = np.sort(values), values.shape[1]
    return (ordered[:, (count - 1) // 2, None] + ordered[:, count // 2, None]) / 2


def _match(
    tracks: Tracks, expected: Reals, boxes: Boxes, weak: NDArray[np.bool_], flow: Flow, time_s: float
) -> Matches:
    usual, unseen_s = flow.guess(), time_s - tracks.seen_s
    # The variance of where each track is: if it has carried on, and if it has suddenly changed its speed.
    spread = tracks.covariance[0] + tracks.noise()
    jolt = (_JOLT * tracks.length) ** 2 + (tracks.velocity * unseen_s) ** 2
    rows, columns = nearby(expected, _reach(tracks, spread, jolt, usual, unseen_s), boxes.centre)
    size, cut, new_size, new_cut = *_at(rows, tracks.size, tracks.cut), *_at(columns, boxes.size, boxes.cut)
    length, unseen_s, missed, confirmed = _at(rows, tracks.length, unseen_s, tracks.misses > 0, tracks.id > 0)

    # The centre of a box that the frame's edge cuts is not the object's, so its other side is compared.
    side, change = np.sign(cut + new_cut), new_size - size
    offset = boxes.centre.take(columns, axis=-1) - expected.take(rows, axis=-1) - side * change / 2
    doubt, least = np.where(side, 0, (_PARTIAL * change) ** 2), (NOISE * length) ** 2
    distance, search = _place(offset, spread.take(rows, axis=-1) + doubt, least)
    cost = _tailed(distance, _PLACE_TAIL)
    if len(far := rows_where((cost > _JOLT_COST) & ~missed)):
        sudden = np.add(*_place(offset[:, far], jolt[:, rows[far]] + doubt[:, far], least[far]))
        cost[far] = np.minimum(cost[far], np.maximum(sudden + _JOLT_COST - search[far], _JOLT_COST))
    if len(fresh := rows_where(tracks.hits[rows] == 1)):
        fast = cost[fresh] + search[fresh] + _FAST
        cost[fresh] = np.minimum(fast, _first_step(usual, *_at(fresh, offset, doubt, least, unseen_s)))
        search[fresh] = 0

    # Where an object went out of view, what comes in may well be another, and gets no allowance.
    entering = (tracks.velocity * tracks.cut).sum(axis=0) < 0
    at_edge, growth = side.any(axis=0) & (entering[rows] | ~missed), np.log(new_size / size)
    same_part = np.exp(-2 * at_edge * np.abs(growth).sum(axis=0))  # whether their colours can be compared
    growth *= np.where(np.where(growth > 0, cut, new_cut), _CUT_GROWTH, np.where(at_edge, _EDGE_GROWTH, 1))
    loosening = 1 + (_SIZE_DRIFT / _SIZE_NOISE) ** 2 * unseen_s
    resized = (growth**2 * size).sum(axis=0) / (length * loosening * _SIZE_NOISE**2)
    search += 2 * np.log(loosening)
    cost += _tailed(resized, _SIZE_TAIL) + search - (1 - _WIDE_SHARE) * np.maximum(search - _WIDE_SEARCH, 0)

    agreement = tracks.votes[boxes.class_id[columns], rows] / tracks.votes[tracks.class_id[rows], rows]
    cost += _OTHER_CLASS * (1 - agreement) * tracks.score[rows] * boxes.score[columns]
    cost += _UNCONFIRMED * ~confirmed + _MISSED * missed + _WEAK * weak[columns]

    # An id that has been given is at stake when a track is found again, or by a weak box.
    gate = np.where(confirmed & (missed | weak[columns]), _GATE, _UNOPPOSED_GATE)
    hopeful = rows_where(cost < gate + _COLOUR_USUAL)
    rows, columns, cost, gate = _at(hopeful, rows, columns, cost, gate)
    unlike = same_part[hopeful] * _colour_cost(
        tracks.colour.take(rows, axis=-1), boxes.colour.take(columns, axis=-1)
    )
    cost += np.where(missed[hopeful], unlike, np.minimum(unlike, _MOST_FOR_COLOUR))
    possible = rows_where(cost < gate)
    gain = np.maximum(_GATE - cost, (gate - cost) / 8)
    chosen = possible[best_pairs(*_at(possible, rows, columns, gain))]
    offset, doubt, misfit = _at(hopeful[chosen], offset, doubt, (distance + resized) * ~at_edge)
    return Matches(rows[chosen], columns[chosen], offset, doubt, cost[chosen], misfit)


def _reach(tracks: Tracks, spread: Reals, jolt: Reals, usual: _Guess, unseen_s: Reals) -> Reals:
    """2 x N: how far to look for each track. Any guess at its motion would cost too much beyond that."""
    steady = _REACH * np.sqrt(spread) + tracks.size / 2 * np.abs(tracks.cut)
    reach: Reals = np.maximum(steady, _REACH / 2 * np.sqrt(jolt) * (tracks.misses == 0))
    if usual:
        reach = np.maximum(reach, 1.5 * np.abs(usual[0]) * (unseen_s * (tracks.hits == 1)))
    return reach


def _at(columns: Rows, *arrays: NDArray[Any]) -> list[NDArray[Any]]:
    return [values.take(columns, -1) for values in arrays]


def _place(offset: Reals, variance: Reals, least: Reals) -> tuple[Reals, Reals]:
    """The squared distance in standard deviations, and the cost of having searched so widely."""
    square = offset**2 / variance
    return square[0] + square[1], np.log(variance[0] * variance[1] / least**2)


def _first_step(usual: _Guess, offset: Reals, doubt: Reals, least: Reals, step_s: Reals) -> Reals:
    """The cost of a second sighting, if the object is slow or if it goes with the flow."""
    # However long the step, what has stayed near its place must be found there.
    guesses = [(offset, least * (np.minimum(_SLOW * step_s, _SLOW_AT_MOST) / NOISE) ** 2)]
    if usual:
        guesses.append((offset - usual[0] * step_s, usual[1] * step_s**2))
    places = (_place(off, 2 * least + doubt + variance, least) for off, variance in guesses)
    cost: Reals = np.minimum.reduce([_tailed(distance, _PLACE_TAIL) + search for distance, search in places])
    return cost


def _colour_cost(known: NDArray[np.float32], seen: NDArray[np.float32]) -> Reals:
    unlike = ((seen - known) ** 2).sum(axis=0) / (len(known) * _COLOUR_NOISE**2)
    return np.where(np.isnan(unlike), 0, _tailed(unlike, _COLOUR_TAIL) - _COLOUR_USUAL)


def _tailed(square: Reals, tail: float) -> Reals:
    """Student's t in place of a Gaussian: the same while `square` is well under `tail`, and then far less."""
    return tail * np.log1p(square / tail)
