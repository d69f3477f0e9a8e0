"""The pictures that a build is checked and calibrated on."""

import itertools
import math
from collections.abc import Iterator

from edge_yolo.core.detections import Detections
from edge_yolo.core.errors import InputError
from edge_yolo.core.files import PathLike
from edge_yolo.core.frame import Frame
from edge_yolo.core.spec import InputSpec
from edge_yolo.media.scene import scene_frames
from edge_yolo.ops.geometry import place

MOST_CHECKED = 32
_MOST_READ = 1024
# Wide, tall and square, so that an engine for every shape is tried at several.
_BUILT_IN_SIZES = ((360, 640), (640, 480), (640, 640), (480, 640))


def built_in_scenes(count: int) -> Iterator[tuple[Frame, Detections]]:
    """Pictures of the demo's world, each with its true boxes."""
    for seed, size in zip(range(count), itertools.cycle(_BUILT_IN_SIZES)):
        yield next(scene_frames(seed=seed, count=1, size=size))


def built_in_frames(count: int = len(_BUILT_IN_SIZES)) -> Iterator[Frame]:
    return (frame for frame, _ in built_in_scenes(count))


def frames_in(source: PathLike) -> Iterator[Frame]:
    from edge_yolo.media.sources import frames

    return frames([source])


def check_frames(source: PathLike | None, spec: InputSpec) -> list[Frame]:
    """Up to MOST_CHECKED pictures, spread evenly over the source, and no larger than the network."""
    kept: list[Frame] = []
    step = 1
    everything = built_in_frames() if source is None else frames_in(source)
    for index, frame in enumerate(itertools.islice(everything, _MOST_READ)):
        if index % step == 0 and len(kept) == MOST_CHECKED:
            kept, step = kept[::2], step * 2
        if index % step == 0:
            kept.append(_shrunk(frame, spec))
    if not kept:
        raise InputError(f"{source}: it holds no pictures. Name an image, a folder of images or a video.")
    return kept


def _shrunk(frame: Frame, spec: InputSpec) -> Frame:
    at = place(spec, frame.size, spec.size)
    return Frame((frame.bgr(min(frame.size, (at.height, at.width), key=math.prod)),))
