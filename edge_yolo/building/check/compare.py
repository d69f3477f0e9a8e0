"""Whether a build sees what the original model sees. It needs no labels."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from edge_yolo.backends.gpu.engine.manifest import CheckReport, Observation
from edge_yolo.building.check.observe import boxes_of
from edge_yolo.ops.fields import Floats
from edge_yolo.ops.nms import pairwise_iou

_FEWEST_BOXES = 20  # with fewer detections than this, the best candidates make up the number
_MOST_BOXES_PER_IMAGE = 50
_TELLING_CLASS_SCORE = 0.1  # a classifier's many scores near 0 would hide a shift in its best
_MATCH_IOU = 0.5
_MATCH_SCORE_RATIO = 0.25  # a counterpart that scores less than this share of a box is none
_GROW_PX = np.array((-2, -2, 2, 2), np.float32)  # clipping leaves slivers, whose IoU means nothing
_LEAST_SPREAD = 0.05  # finished scores are nearly all 0, and their spread is no yardstick
_MOST_CHANGED, _MOST_SHIFT = 0.7, 0.2  # however unsteady the original is
_UNUSABLE = 1e6  # stands for NaN and infinity, which JSON cannot hold


class Tolerances(NamedTuple):
    changed: float  # lost and new boxes, as a share of all that were compared
    score_shift: float
    overlap: float
    head_error: float


# docs/building.md sets these beside what honest and broken builds measure.
_FLOAT_LIMITS = Tolerances(changed=0.05, score_shift=0.02, overlap=0.93, head_error=0.05)
_INT8_LIMITS = Tolerances(changed=0.15, score_shift=0.06, overlap=0.85, head_error=0.25)


def _are_classes(expected: Sequence[Observation]) -> bool:
    """A classifier's results are labels on a box of no size."""
    rows = np.concatenate([boxes_of(observation) for observation in expected])
    return bool(len(rows) and (rows[:, :2] == rows[:, 2:4]).all())


def threshold_for(expected: Sequence[Observation], conf: float) -> float:
    """The score from which boxes are compared: `conf`, or less where the original finds too few."""
    conf = _TELLING_CLASS_SCORE if _are_classes(expected) else conf
    scores = np.sort(np.concatenate([boxes_of(observation)[:, 4] for observation in expected]))
    return min(conf, float(scores[-_FEWEST_BOXES:][0])) if len(scores) else conf


def floor_for(expected: Sequence[Observation], conf: float) -> float:
    """How low a build must list its boxes, so that one just under the threshold is not called lost."""
    return threshold_for(expected, conf) * _MATCH_SCORE_RATIO


def compare(
    expected: Sequence[Observation],
    seen: Sequence[Observation],
    conf: float,
    subject: Literal["engine", "onnx"],
) -> CheckReport:
    threshold = threshold_for(expected, conf)
    lost = new = 0
    shifts, overlaps = [], []
    for original, built in zip(expected, seen, strict=True):
        forward, backward = _pair_up(original, built, threshold), _pair_up(built, original, threshold)
        # Duplicates from a failed NMS all have a counterpart, so only their number gives them away.
        strong = int((boxes_of(built)[:, 4] >= threshold).sum())
        surplus = strong - int((boxes_of(original)[:, 4] >= threshold * _MATCH_SCORE_RATIO).sum())
        lost, new = lost + forward.unmatched, new + max(backward.unmatched, surplus)
        shifts += forward.shifts.tolist()
        overlaps += forward.overlaps.tolist()
    return CheckReport(
        subject=subject,
        images=len(expected),
        found=sum(int((boxes_of(observation)[:, 4] > conf).sum()) for observation in expected),
        threshold=threshold,
        matched=len(shifts),
        lost=lost,
        new=new,
        score_shift=float(np.mean(shifts or [0])),
        overlap=float(np.mean(overlaps or [0])),
        head_error=_head_error(expected, seen),
        classifier=_are_classes(expected),
    )


def changed_share(report: CheckReport) -> float:
    changed = report.lost + report.new
    return changed / (changed + report.matched) if report.matched else 1.0


def faults_in(report: CheckReport, precision: str, noise: CheckReport | None = None) -> list[str]:
    """Empty for a pass. A build may differ from the original by twice as much more as `noise` does."""
    limits = _INT8_LIMITS if precision == "int8" else _FLOAT_LIMITS
    if noise:
        limits = limits._replace(
            changed=min(limits.changed + 2 * changed_share(noise), _MOST_CHANGED),
            score_shift=round(min(limits.score_shift + 2 * noise.score_shift, _MOST_SHIFT), 3),
            overlap=round(max(limits.overlap - 2 * (1 - noise.overlap), _INT8_LIMITS.overlap), 2),
        )
    faults = []
    if not report.matched:
        faults.append(f"not one {'class' if report.classifier else 'box'} matches")
    else:
        if changed_share(report) > limits.changed:
            faults.append(
                f"{changed_share(report):.0%} of {report.things} are lost or new (limit {limits.changed:.0%})"
            )
        if report.score_shift > limits.score_shift:
            faults.append(f"scores shift by {report.score_shift:.3f} (limit {limits.score_shift})")
        if report.overlap < limits.overlap:
            faults.append(f"boxes overlap the original's by {report.overlap:.2f} (least {limits.overlap})")
    if report.head_error == _UNUSABLE:
        faults.append("its raw heads hold NaN, infinite or wild values")
    elif report.head_error and report.head_error > limits.head_error:
        faults.append(f"its raw heads are off by {report.head_error:.0%} (limit {limits.head_error:.0%})")
    return faults


class _Pairs(NamedTuple):
    unmatched: int
    shifts: Floats
    overlaps: Floats


def _pair_up(first: Observation, second: Observation, threshold: float) -> _Pairs:
    """Find each strong box of `first` in `second`.

    Several may share a counterpart, since rounding decides which of two near-equal boxes survives NMS.
    """
    boxes, others = boxes_of(first)[:_MOST_BOXES_PER_IMAGE], boxes_of(second)
    boxes = boxes[boxes[:, 4] >= threshold]
    overlaps = np.nan_to_num(pairwise_iou(boxes[:, :4] + _GROW_PX, others[:, :4] + _GROW_PX))
    overlaps *= (boxes[:, 5, None] == others[:, 5]) & (others[:, 4] >= boxes[:, 4, None] * _MATCH_SCORE_RATIO)
    best = overlaps.max(axis=1, initial=0)
    matched = best >= _MATCH_IOU
    counterparts = overlaps[matched].argmax(axis=1) if matched.any() else []
    # A box about as weak as the end of the other's list may lie just beyond that end.
    decidable = boxes[:, 4] > second.floor * 1.5
    shifts = np.abs(boxes[matched, 4] - others[counterparts, 4])
    return _Pairs(int((~matched & decidable).sum()), shifts, best[matched])


@np.errstate(all="ignore")
def _head_error(expected: Sequence[Observation], seen: Sequence[Observation]) -> float | None:
    errors = []
    for kind in expected[0].heads.keys() & seen[0].heads.keys():
        sides = (b"".join(observation.heads[kind] for observation in side) for side in (expected, seen))
        original, built = (np.frombuffer(content, "<f4").astype(np.float64) for content in sides)
        error = math.sqrt(np.mean(np.square(built - original))) / max(float(original.std()), _LEAST_SPREAD)
        errors.append(error if error < _UNUSABLE else _UNUSABLE)
    return max(errors, default=None)
