"""Score edge-yolo's tracker and Ultralytics' against true tracks of people, on all frames and on fewer.

    pip install . ultralytics trackeval
    python scripts/compare_trackers.py TRUTH.csv --video CLIP.avi --model yolo11n.onnx --every 1 3 5
    python scripts/compare_trackers.py TRUTH.csv --boxes BOXES.csv --fps 30 --size 1920x1080 --every 2 10

TRUTH.csv has a header and the columns frame, id, x1, y1, x2, y2, with frames from 0. BOXES.csv, for a
sequence with no pictures, has frame, score, x1, y1, x2, y2. Every tracker has its default settings and is
given the same boxes, down to a score of 0.1. One frame in N can start at any of N frames, and each cell is
the mean over those starts. The video is held in memory.
"""

import argparse
import importlib
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator

import numpy as np
from trackeval.metrics import CLEAR, Identity

from edge_yolo import Detections, Detector, Frame, Tracker
from edge_yolo.ops.nms import pairwise_iou

PEERS = ("bytetrack", "botsort", "ocsort", "deepocsort", "fasttrack", "tracktrack")
# Counting lines, as an axis and a fraction of the frame: eight upright, and four level where people walk.
LINES = [*((0, 0.15 + at / 10) for at in range(8)), *((1, 0.4 + 0.07 * at) for at in range(4))]
MARGIN = 0.01

People = np.ndarray  # N x 5: id, x1, y1, x2, y2
Update = Callable[[Detections, float, Frame | None], People]


def ours(with_frames: bool) -> Update:
    tracker = Tracker()

    def update(found: Detections, time_s: float, frame: Frame | None) -> People:
        found = tracker.update(found, time_s, frame if with_frames else None)
        found = found[(found.tracker_id > 0) & (found.class_id == 0)]
        return np.column_stack([found.tracker_id, found.xyxy])

    return update


def peer(name: str, size: tuple[int, int]) -> Update:
    from ultralytics.engine.results import Boxes
    from ultralytics.trackers.track import TRACKER_MAP
    from ultralytics.utils import YAML, IterableSimpleNamespace
    from ultralytics.utils.checks import check_yaml

    tracker = TRACKER_MAP[name](args=IterableSimpleNamespace(**YAML.load(check_yaml(f"{name}.yaml"))))

    def update(found: Detections, time_s: float, frame: Frame | None) -> People:
        boxes = Boxes(
            np.column_stack([found.xyxy, found.confidence, found.class_id]).astype(np.float32), size
        )
        rows = np.reshape(tracker.update(boxes, frame.planes[0] if frame else None), (-1, 8))
        return rows[rows[:, 6] == 0][:, [4, 0, 1, 2, 3]]

    return update


def by_frame(path: str) -> list[np.ndarray]:
    table = np.loadtxt(path, delimiter=",", skiprows=1, ndmin=2)
    return [table[table[:, 0] == number, 1:] for number in range(int(table[:, 0].max()) + 1)]


def detected(args: argparse.Namespace) -> Iterator[tuple[Detections, float, Frame | None]]:
    if args.boxes:
        for number, rows in enumerate(by_frame(args.boxes)):
            yield (
                Detections(rows[:, 1:], rows[:, 0], np.zeros(len(rows), int), ("person",)),
                number / args.fps,
                None,
            )
        return
    with Detector(args.model, conf=0.1) as detector:
        for result in detector.stream(args.video):
            yield result.detections, result.frame.time_s, Frame((result.frame.bgr(),))


def crossings(frames: list[People], size: tuple[int, int]) -> Counter:
    """By line and direction, for the middle of each box's foot."""
    paths = defaultdict(list)
    for number, x1, _, x2, y2 in np.concatenate(frames).tolist():
        paths[number].append(((x1 + x2) / 2 / size[1], y2 / size[0]))
    counts = Counter()
    for path in map(np.array, paths.values()):
        for axis, place in LINES:
            beyond = path[:, axis] - place
            sides = np.sign(beyond[np.abs(beyond) > MARGIN])
            counts.update((axis, place, turn) for turn in np.diff(sides).tolist() if turn)
    return counts


def scored(
    found: dict[int, People], truth: list[People], size: tuple[int, int]
) -> tuple[float, float, float]:
    """IDF1 and switches on the frames used, and the counting error against the truth of every frame."""
    sides = {"gt": [truth[number] for number in found], "tracker": list(found.values())}
    data = {"num_timesteps": len(found)}
    for side, frames in sides.items():
        known, ids = np.unique(np.concatenate(frames)[:, 0], return_inverse=True)
        data[f"{side}_ids"] = np.split(ids, np.cumsum([len(rows) for rows in frames])[:-1])
        data |= {f"num_{side}_ids": len(known), f"num_{side}_dets": len(ids)}
    data["similarity_scores"] = [
        pairwise_iou(a[:, 1:], b[:, 1:]) for a, b in zip(*sides.values(), strict=True)
    ]
    quiet = {"PRINT_CONFIG": False}
    counted, true = crossings(sides["tracker"], size), crossings(truth, size)
    wrong = ((counted - true) + (true - counted)).total() / true.total()
    return Identity(quiet).eval_sequence(data)["IDF1"], CLEAR(quiet).eval_sequence(data)["IDSW"], wrong


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("truth")
    for flag in ("--video", "--model", "--boxes", "--size"):
        parser.add_argument(flag)
    parser.add_argument("--fps", type=float)
    parser.add_argument("--every", type=int, nargs="+", default=[1, 3, 5])
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    args = parser.parse_args()
    if not (args.boxes and args.fps and args.size if args.boxes else args.video and args.model):
        parser.error("give --video and --model, or --boxes, --fps and --size")
    os.environ |= {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "YOLO_VERBOSE": "false"}

    truth, sequence = by_frame(args.truth), list(detected(args))
    size = sequence[0][2].size if args.video else tuple(map(int, args.size.split("x")))[::-1]
    makers = {"edge-yolo": lambda: ours(True)} | (
        {"edge-yolo, boxes alone": lambda: ours(False)} if args.video else {}
    )
    makers |= {name: lambda name=name: peer(name, size) for name in args.peers}
    if args.peers:
        print("Ultralytics", importlib.import_module("ultralytics").__version__)
    print("IDF1, id switches and counting error\n")
    print("| Tracker |", " | ".join(f"1 frame in {every}" for every in args.every), "|")
    print("|---" * (len(args.every) + 1) + "|")
    for name, make in makers.items():
        cells = []
        for every in args.every:
            scores = []
            for first in range(every):
                update, numbers = make(), range(first, min(len(sequence), len(truth)), every)
                scores.append(scored({number: update(*sequence[number]) for number in numbers}, truth, size))
            cells.append("{:.3f}, {:.0f}, {:.1%}".format(*np.mean(scores, axis=0)))
        print(f"| {name} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
