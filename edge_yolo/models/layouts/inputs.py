"""What a network's input must be. Its graph proves some of that, its weights suggest more, and the rest is
its family's habit. The evidence says which is which."""

from contextlib import suppress
from enum import Enum
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from edge_yolo.core.errors import ModelError
from edge_yolo.core.spec import Channels, InputSpec, ModelSpec
from edge_yolo.models.layouts.families import FAMILIES, IMAGENET_MEAN, IMAGENET_STD
from edge_yolo.models.layouts.hints import Hints

_OTHER_ORDER: dict[Channels, Channels] = {"rgb": "bgr", "bgr": "rgb"}


class Range(Enum):
    UNIT = "pixels from 0 to 1"
    BYTES = "pixels from 0 to 255"
    STANDARD = "pixels less a mean, over a standard deviation"


class InputFacts(NamedTuple):
    """What a file shows of its own input."""

    uint8: bool = False
    gray: bool = False
    gain: float = 1.0  # the first layer gets about gain x input + shift
    shift: float = 0.0
    swaps: bool = False  # the graph exchanges red and blue
    order: Channels | None = None  # where its mean or its grey weights tell red from blue
    resize: dict[str, Any] = {}  # noqa: RUF012 - the InputSpec fields that its own resizing sets
    ranges: tuple[Range, ...] = tuple(Range)  # what the first layer's weights allow, the likeliest first

    @property
    def scale(self) -> float | None:
        """None unless the graph settles it."""
        if self.uint8 or self.gain < 0.05 or abs(self.shift) > 10:
            return 1.0
        return 1 / 255 if abs(self.gain - 1) > 0.01 or abs(self.shift) > 0.01 else None


def trained_ranges(filters: NDArray[Any], biases: NDArray[Any]) -> tuple[Range, ...]:
    """From the first convolution, with its batch norm folded in. docs/models.md has the measurements.

    Batch norm brings each filter's response to a spread of about 1 around 0. So the filters' size is about 1
    over the input's spread, and their biases cancel the input's mean.
    """
    flat = filters.reshape(len(filters), -1).astype(np.float64)
    norms, sums = np.linalg.norm(flat, axis=1), flat.sum(axis=1)
    alive = norms > 1e-3 * norms.max(initial=0)
    norms, sums, biases = norms[alive], sums[alive], biases[alive]
    if len(norms) < 8 or not biases.any() or np.linalg.norm(sums) < 1e-3 * np.linalg.norm(norms):
        return tuple(Range)
    spread, centre = 1 / np.median(norms), -(sums @ biases) / (sums @ sums)
    # Random filters have nearly one size, and say nothing unless a batch norm has been fitted to them.
    uneven = np.log(norms).std() > 2 / np.sqrt(2 * flat.shape[1])
    if not uneven and np.linalg.norm(biases + centre * sums) > 0.3 * np.linalg.norm(biases):
        return tuple(Range)
    if spread > 8:
        return (Range.BYTES,)
    if 0.05 <= centre <= 0.9 or (centre > 0.9 and spread < 0.4):
        return Range.UNIT, Range.STANDARD
    return (Range.STANDARD,) if spread > 0.75 else (Range.STANDARD, Range.UNIT)


def with_input(spec: ModelSpec, facts: InputFacts, hints: Hints, origin: object) -> ModelSpec:
    """`spec` has its family's input. The result describes what the file itself takes."""
    hinted = _with_input(spec, facts, hints, origin)
    # A spec that repeats the file, as `inspect` does, leaves the evidence as it is.
    with suppress(ModelError):
        unaided = _with_input(spec, facts, Hints(), origin)
        if unaided.input == hinted.input and hints.resize in (None, hinted.input.resize):
            return replace(unaided, notices=hinted.notices)
    return hinted


def _with_input(spec: ModelSpec, facts: InputFacts, hints: Hints, origin: object) -> ModelSpec:
    usual, trust, proven, assumed = spec.input, FAMILIES[spec.family].input_range, [], []
    if trust == "always":
        facts = facts._replace(ranges=tuple(Range))
    if facts.uint8 and (hints.scale not in (None, 1) or hints.mean or hints.std):
        raise ModelError(f"{origin}: it takes uint8 pixels as they are. Drop 'scale:', 'mean:' and 'std:'.")
    if facts.gray and hints.channels not in (None, "gray"):
        raise ModelError(f"{origin}: it takes one channel, so it is not {hints.channels}. Drop 'channels:'.")

    stated = bool(hints.scale or hints.mean or hints.std)
    wanted = _range_of(usual) if stated else _chosen_range(usual, trust == "usual", facts, origin)
    # A family's BGR goes with its range: YOLOX took RGB for as long as it took a mean.
    channels: Channels = usual.channels if wanted is _range_of(usual) else "rgb"
    order = "gray" if facts.gray else facts.order
    channels = hints.channels or order or _order_of(hints.mean) or _swapped(channels, facts.swaps)
    if order:
        proven.append("one channel" if facts.gray else f"{order.upper()} order")
    elif facts.swaps:
        proven.append("red and blue are exchanged inside")
    if not (order or hints.channels):
        assumed.append(f"{channels.upper()} order")

    scale, mean, std = facts.scale or (1.0 if wanted is Range.BYTES else 1 / 255), None, None
    if stated:
        given = with_stated_normalisation(replace(usual, channels=channels), hints, origin)
        scale, mean, std = given.scale, given.mean, given.std
    elif wanted is Range.STANDARD and not (facts.shift or facts.uint8):
        mean, std = (_imagenet(values, channels, scale) for values in (IMAGENET_MEAN, IMAGENET_STD))
        assumed.append("ImageNet's mean and std")
    taken = (Range.BYTES if scale > 0.1 else Range.UNIT).value
    if facts.scale == scale:
        proven.append(f"uint8 {taken}" if facts.uint8 else taken)
    elif not stated:
        agree = len(facts.ranges) < len(Range) and wanted is facts.ranges[0]
        assumed.append(f"{taken} (the weights agree)" if agree else taken)

    chosen = replace(usual, channels=channels, scale=scale, mean=mean, std=std, **facts.resize)
    if facts.resize:
        proven.append(f"{chosen.resize} to {chosen.height}x{chosen.width}")
    elif not hints.resize:
        assumed.append(chosen.resize)
    spec = replace(spec, input=chosen)
    for kind, parts in (("proven by the graph", proven), ("assumed", assumed)):
        if parts:
            spec = spec.noting(f"Input, {kind}: {'; '.join(parts)}.")
    return spec.noting(*_doubts(usual, chosen, facts, stated), notice=True)


def with_stated_normalisation(given: InputSpec, hints: Hints, origin: object) -> InputSpec:
    """The size of a mean or std shows the scale that it goes with."""
    channels, numbers = hints.channels or given.channels, (*(hints.mean or ()), *(hints.std or ()))
    scale = hints.scale or (given.scale if not numbers else 1.0 if max(map(abs, numbers)) > 2 else 1 / 255)
    mean, std = (_per_channel(values, channels, origin) for values in (hints.mean, hints.std))
    return replace(given, channels=channels, scale=scale, mean=mean, std=std)


def _per_channel(
    values: tuple[float, ...] | None, channels: Channels, origin: object
) -> tuple[float, ...] | None:
    """One number serves every channel."""
    count = 1 if channels == "gray" else 3
    if values and len(values) not in (1, count):
        raise ModelError(f"{origin}: its input is {channels}, so 'mean:' and 'std:' take {count} each.")
    return values and values * (count // len(values))


def _range_of(given: InputSpec) -> Range:
    return Range.STANDARD if given.mean or given.std else Range.BYTES if given.scale > 0.1 else Range.UNIT


def _chosen_range(usual: InputSpec, is_usual: bool, facts: InputFacts, origin: object) -> Range:
    """What the first layer is to get."""
    habit = _range_of(usual)
    if facts.scale:
        if facts.scale * facts.gain > 0.1:
            return Range.BYTES
        return Range.STANDARD if facts.ranges == (Range.STANDARD,) else Range.UNIT
    if len(facts.ranges) == 1:
        return facts.ranges[0]
    # Weights that were trained on dark pictures from 0 to 1 look much like those of pictures less a mean.
    if habit is facts.ranges[0] or (is_usual and habit in facts.ranges) or len(facts.ranges) == len(Range):
        return habit
    raise ModelError(
        f"{origin}: it was expected to take {habit.value}, but its first layer's weights do not suit that, "
        "and leave the rest open. Say in a --spec file how it was trained: 'scale: 0.00392157' for 0 to 1, "
        "'scale: 1' for 0 to 255, and any 'mean:' and 'std:'. ImageNet's, with 'channels: rgb', are "
        f"'mean: {list(IMAGENET_MEAN)}' and 'std: {list(IMAGENET_STD)}'."
    )


def _doubts(usual: InputSpec, chosen: InputSpec, facts: InputFacts, stated: bool) -> list[str]:
    given = _range_of(chosen)
    if facts.scale and not 0.1 < chosen.scale / facts.scale < 10:
        return [f"Input: the spec's scale is used, but the graph itself calls for {facts.scale:.6g}."]
    if stated:
        fits = facts.scale or given in facts.ranges
        return [] if fits else [f"Input: the spec is followed, but the weights suit {facts.ranges[0].value}."]
    if given is Range.UNIT and facts.ranges[0] is Range.STANDARD and not facts.scale:
        return [
            "Input: it gets pixels from 0 to 1. If it was trained with a mean and std, give them in --spec."
        ]
    if given is _range_of(usual) or (facts.scale and not chosen.mean):
        return []
    what = "ImageNet's mean and std" if chosen.mean else given.value
    return [
        f"Input: the weights call for {what}, taken here in {chosen.channels.upper()} order. "
        "'channels:', 'scale:', 'mean:' and 'std:' in --spec override this."
    ]


def _swapped(channels: Channels, swaps: bool) -> Channels:
    return _OTHER_ORDER[channels] if swaps else channels


def _order_of(mean: Any) -> Channels | None:
    """Photos are redder than they are blue, so ImageNet's mean, at any scale, shows the order."""
    if mean is None or len(mean) != 3 or not mean[1]:
        return None
    ratios, known = np.divide(mean, mean[1]), np.divide(IMAGENET_MEAN, IMAGENET_MEAN[1])
    if np.allclose(ratios, known, atol=0.03):
        return "rgb"
    return "bgr" if np.allclose(ratios[::-1], known, atol=0.03) else None


def proven_order(matrix: NDArray[Any], shift: NDArray[Any]) -> Channels | None:
    """Of the input to matrix x + shift, if that is a conversion to grey or takes off ImageNet's mean."""
    if matrix.shape == (1, 3):
        red, _, blue = matrix[0]
        return "rgb" if red > 2 * blue else "bgr" if blue > 2 * red else None
    return _order_of(np.linalg.lstsq(matrix, -shift, rcond=None)[0])


def _imagenet(values: tuple[float, ...], channels: Channels, scale: float) -> tuple[float, ...]:
    ordered = {"rgb": values, "bgr": values[::-1], "gray": (sum(values) / 3,)}[channels]
    return tuple(round(value * 255 * scale, 4) for value in ordered)
