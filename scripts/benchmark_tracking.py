"""Time the tracker on made-up crowds of 30, 300, 3,000 and 10,000 objects.

    python scripts/benchmark_tracking.py

Objects drift across a 1080p frame at 15 fps. Their boxes tremble, one in twenty is missed and one in ten is
weak. Each figure is the median CPU time of one `Tracker.update`, on one thread.
"""

import argparse
import statistics
import time
from collections.abc import Iterator

import cv2
import numpy as np

from edge_yolo import Detections, Frame, Tracker

HEIGHT, WIDTH, FPS = 1080, 1920, 15
WARM_UP = 10


def crowd(count: int, frames: int) -> Iterator[tuple[Detections, np.ndarray]]:
    """Each frame's boxes, which cover about a seventh of it, and which object each one shows."""
    rng = np.random.default_rng(0)
    length = np.sqrt(HEIGHT * WIDTH / count) * rng.uniform(0.4, 0.7, (count, 1))
    half, place = length * (0.25, 0.5), rng.uniform(0, (WIDTH, HEIGHT), (count, 2))
    velocity, class_id = rng.normal(0, 0.5, (count, 2)) * length, rng.integers(0, 3, count)
    for _ in range(frames):
        place += velocity / FPS
        xyxy = np.hstack([place - half, place + half]) + rng.normal(0, 0.02, (count, 4)) * length
        xyxy = xyxy.clip(0, (WIDTH, HEIGHT) * 2).astype(np.float32)
        velocity *= np.where((place < 0) | (place > (WIDTH, HEIGHT)), -1, 1)
        scores = np.where(rng.random(count) < 0.1, 0.2, rng.uniform(0.5, 1, count)).astype(np.float32)
        seen = np.argsort(-scores)[rng.random(count) > 0.05]
        yield Detections(xyxy[seen], scores[seen], class_id[seen].astype(np.int32), tuple("abc")), seen


def measure(count: int, frames: int, frame: Frame | None) -> tuple[float, float]:
    """Milliseconds, and the share of boxes whose id is not the one that their object had before."""
    tracker, times, last_id, switches, boxes = Tracker(), [], np.zeros(count, int), 0, 0
    for number, (found, objects) in enumerate(crowd(count, WARM_UP + frames)):
        started = time.process_time()
        ids = tracker.update(found, number / FPS, frame).tracker_id
        times.append(time.process_time() - started)
        objects, ids = objects[ids > 0], ids[ids > 0]
        switches += np.count_nonzero((last_id[objects] != ids) & (last_id[objects] > 0))
        last_id[objects], boxes = ids, boxes + len(ids)
    return 1000 * statistics.median(times[WARM_UP:]), switches / boxes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--objects", type=int, nargs="+", default=[30, 300, 3000, 10_000])
    cv2.setNumThreads(1)
    chroma = np.full((HEIGHT // 2, WIDTH // 2), 128, np.uint8)
    frame = Frame((np.full((HEIGHT, WIDTH), 128, np.uint8), chroma, chroma.copy()), "i420")
    print("| Objects | Boxes alone, ms | With the frame, ms | Boxes that changed id |\n|---|---|---|---|")
    for count in parser.parse_args().objects:
        frames = min(max(30_000 // count, 40), 500)
        (alone, _), (coloured, switched) = (measure(count, frames, given) for given in (None, frame))
        print(f"| {count:,} | {alone:.2f} | {coloured:.2f} | {switched:.2%} |", flush=True)


if __name__ == "__main__":
    main()
