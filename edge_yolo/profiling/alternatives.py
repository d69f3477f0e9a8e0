"""What each way of saving work would buy on a clip, and what it would change in the tracks."""

import math
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from edge_yolo.core.detections import Detections
from edge_yolo.core.errors import InputError, ModelError
from edge_yolo.detector import Detector
from edge_yolo.media.sources import Source
from edge_yolo.models.references import names_an_engine
from edge_yolo.ops.nms import pairwise_iou
from edge_yolo.profiling.figures import Alternative
from edge_yolo.streaming.camera_options import CameraOptions
from edge_yolo.streaming.scheduler import Lane, Scheduler
from edge_yolo.streaming.sources import FileFeed
from edge_yolo.streaming.tracker.matching import best_pairs

_LONGEST_PASS_S = 12.0
_WARM_UP_FRAMES = 6
_SAME_BOX_IOU = 0.5
_BATCH = 8

Tracks = dict[int, Detections]  # the boxes with an id, by the frame's number


class Pass(NamedTuple):
    """The clip, flat out, with decoding and tracking."""

    frames: int  # of the clip, used or not
    inferred: int
    wall_s: float
    cost_s: float  # of what runs out first: CPU time, or with a GPU the time that passed
    tracks: Tracks


class Alternatives:
    """Each pass is over the same frames: the clip's first, as many as the first pass gets through in time."""

    def __init__(self, model: str, detector: Detector, clip: Path, fps: float, each: CameraOptions) -> None:
        self._model, self._detector, self._clip, self._fps, self._each = model, detector, clip, fps, each
        self._frames = math.inf
        self.base = self._run(detector, each)
        self._frames = self.base.frames

    def compare(self, capacity: float) -> Iterator[Alternative]:
        """`capacity` is the cameras carried as things are, with any fraction."""
        for name, change, outcome in self._outcomes():
            if isinstance(outcome, str):
                yield Alternative(name, change, note=outcome)
                continue
            speed_up = self.base.cost_s / outcome.cost_s
            yield Alternative(
                name,
                change,
                speed_up=round(speed_up, 2),
                estimated_cameras=int(capacity * speed_up),
                inferred_share=round(outcome.inferred / self.base.frames, 3),
                tracks=count_tracks(outcome.tracks),
                agreement=agreement(self.base.tracks, outcome.tracks),
            )

    def _outcomes(self) -> Iterator[tuple[str, str, Pass | str]]:
        detector, each, replace = self._detector, self._each, msgspec.structs.replace
        rate = min(each.fps or self._fps, self._fps)
        fps = round(rate / 3) or round(rate / 2, 3)
        yield "fps", f"fps: {fps:g}", self._run(detector, replace(each, fps=fps))
        motion = replace(each, motion=not each.motion)
        yield "motion", f"motion: {str(motion.motion).lower()}", self._run(detector, motion)

        backend, network_input, is_built = detector.runtime, detector.spec.input, names_an_engine(self._model)
        if not backend.on_gpu:
            yield "batch", "--batch", "Nothing: on a CPU, each frame has a core to itself."
        elif min(backend.batch, detector.options.batch or backend.batch) > 1:
            yield "batch", "--batch 1", self._run(detector, each, batch=1)
        elif is_built or not network_input.batchable:
            yield "batch", "--batch", "This file takes one frame at a time."
        else:
            yield "batch", f"--batch {_BATCH}", self._rebuilt(batch=_BATCH)

        if is_built or not (step := network_input.multiple):
            yield "imgsz", "--imgsz", "This file runs at one size only."
        else:
            height, width = (max(round(0.75 * side / step), 1) * step for side in network_input.size)
            size = height if height == width else f"{height}x{width}"
            yield "imgsz", f"--imgsz {size}", self._rebuilt(imgsz=(height, width))

    def _rebuilt(self, **changes: object) -> Pass | str:
        try:
            with Detector.open(
                self._model, msgspec.structs.replace(self._detector.options, **changes)
            ) as other:
                return self._run(other, self._each)
        except (InputError, ModelError) as error:
            return str(error)

    def _run(self, detector: Detector, each: CameraOptions, batch: int | None = None) -> Pass:
        self._pass(detector, each, batch, _WARM_UP_FRAMES)
        return self._pass(detector, each, batch, self._frames)

    def _pass(self, detector: Detector, each: CameraOptions, batch: int | None, frames: float) -> Pass:
        end_s = None if math.isinf(frames) else (frames - 0.5) / self._fps
        limit_s = _LONGEST_PASS_S if math.isinf(frames) else math.inf
        feed = FileFeed([Source(str(self._clip), "video")], lambda damage: None, end_s)
        lane = Lane(feed, detector.settings, each.stages(detector.spec), fps=each.fps)
        scheduler = Scheduler(detector.runtime, [lane], batch or detector.options.batch)
        tracks, inferred, began_s, began_cpu_s, count = {}, 0, time.monotonic(), time.process_time(), 0
        with closing(scheduler.results()) as results:
            for _, result in results:
                found, inferred = result.detections, inferred + (not result.held)
                assert found.tracker_id is not None
                tracks[result.frame.index] = found[found.tracker_id > 0]
                if time.monotonic() - began_s > limit_s:
                    count = result.frame.index + 1
                    break
        wall_s, cpu_s = time.monotonic() - began_s, time.process_time() - began_cpu_s
        if not tracks:
            raise InputError("No frame of the clip's start can be decoded. Try another clip.")
        return Pass(
            count or feed.seen, inferred, wall_s, wall_s if detector.runtime.on_gpu else cpu_s, tracks
        )


def count_tracks(tracks: Tracks) -> int:
    return len({number for found in tracks.values() for number in _ids(found)})


def agreement(reference: Tracks, other: Tracks) -> float | None:
    """IDF1 of `other` with `reference` as the truth, on the frames that both used. None with no boxes."""
    together, boxes = Counter[tuple[int, int]](), 0
    for frame in reference.keys() & other.keys():
        first, second = reference[frame], other[frame]
        boxes += len(first) + len(second)
        same = (pairwise_iou(first.xyxy, second.xyxy) >= _SAME_BOX_IOU) & (
            first.class_id[:, None] == second.class_id
        )
        rows, columns = _ids(first), _ids(second)
        together.update((rows[row], columns[column]) for row, column in np.argwhere(same))
    pairs, frames = np.array([*together], np.intp).reshape(-1, 2), np.array([*together.values()], np.float64)
    return (
        round(2 * float(frames[best_pairs(pairs[:, 0], pairs[:, 1], frames)].sum()) / boxes, 3)
        if boxes
        else None
    )


def _ids(found: Detections) -> list[int]:
    return [] if found.tracker_id is None else list(found.tracker_id.tolist())
