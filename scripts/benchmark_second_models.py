#!/usr/bin/env python3
"""Times a detector, a tracker and a classifier of people on the CPU, beside the usual Ultralytics loop.

    python -m venv peer && peer/bin/pip install ultralytics onnxruntime lap
    scripts/benchmark_second_models.py --peer-python peer/bin/python yolo11n.onnx yolo11n-cls.onnx CLIP.avi

The usual loop tracks each frame and classifies each person's crop in it. edge-yolo runs twice: looking as
often as that, and once a second, so that the gain from looking less often stands apart. Each run is a process
of its own, they take turns, and the clock starts at a run's second frame, so that loading is left out.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

PERSON = 0
OFFLINE = {
    "YOLO_OFFLINE": "1",
    "YOLO_AUTOINSTALL": "false",
    "YOLO_VERBOSE": "false",
    "ORT_DISABLE_TELEMETRY": "1",
}
RUNS = {
    "peer": "Ultralytics, every crop of every frame",
    "0": "edge-yolo, `every_s: 0`",
    "1": "edge-yolo, `every_s: 1` (the default)",
}

Counts = Iterator[tuple[int, int]]  # for each frame: people with a class, and crops classified


def usual_loop(args: argparse.Namespace) -> Counts:
    from ultralytics import YOLO

    detector, classifier = YOLO(args.detector, task="detect"), YOLO(args.classifier, task="classify")
    for result in detector.track(
        args.video, stream=True, classes=[PERSON], tracker=args.tracker, device="cpu"
    ):
        boxes = result.boxes.xyxy.round().int().tolist()
        crops = [result.orig_img[top:bottom, left:right] for left, top, right, bottom in boxes]
        labels = [classifier(crop, device="cpu")[0].probs.top1 for crop in crops if crop.size]
        yield len(labels), len(labels)


def ours(args: argparse.Namespace) -> Counts:
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    from edge_yolo import Detector
    from edge_yolo.backends.classifier import ClassifierBackend

    crops, submit = [], ClassifierBackend.submit

    def counted(backend: ClassifierBackend, frames: Any, settings: Any) -> Any:
        crops.append(len(frames))
        return submit(backend, frames, settings)

    ClassifierBackend.submit = counted
    then = {"model": args.classifier, "every_s": float(args.run)}
    with Detector(args.detector, backend="cpu", classes=[PERSON]) as detector:
        for result in detector.stream(args.video, track=True, then=then):
            yield sum(map(bool, result.detections.then)), sum(crops)
            crops.clear()


def measure(args: argparse.Namespace) -> dict[str, float]:
    frames = (usual_loop if args.run == "peer" else ours)(args)
    next(frames)
    started_s, cpu_s = time.perf_counter(), time.process_time()
    counts = list(itertools.islice(frames, args.frames))
    totals = {"ms": (time.perf_counter() - started_s) * 1000, "cpu_ms": (time.process_time() - cpu_s) * 1000}
    totals["people"], totals["crops"] = map(sum, zip(*counts, strict=True))
    frames.close()
    return {key: total / len(counts) for key, total in totals.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("detector", "classifier", "video"):
        parser.add_argument(name)
    parser.add_argument("--peer-python", required=True)
    parser.add_argument(
        "--tracker", default="bytetrack.yaml", help="Ultralytics'. The default is its fastest."
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--frames", type=int, help="Stop after this many.")
    parser.add_argument("--run", choices=RUNS, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.run:
        print(json.dumps(measure(args)))
        return

    reports: dict[str, list[dict[str, float]]] = {run: [] for run in RUNS}
    for _, run in itertools.product(range(args.rounds), RUNS):
        command = [args.peer_python if run == "peer" else sys.executable, *sys.argv, "--run", run]
        printed = subprocess.check_output(command, env=os.environ | OFFLINE, text=True)
        reports[run].append(json.loads(printed.splitlines()[-1]))
    middle = {
        run: {key: statistics.median(at[key] for at in each) for key in each[0]}
        for run, each in reports.items()
    }
    print("| For each frame | ms | CPU ms | People | Crops classified |\n|---|---|---|---|---|")
    for run, title in RUNS.items():
        print(f"| {title} | {' | '.join(f'{value:.1f}' for value in middle[run].values())} |")
    peer, always, seldom = (middle[run]["ms"] for run in RUNS)
    print(
        f"\n{peer / seldom:.1f} times as fast: {peer / always:.1f} from the same looks costing less, "
        f"times {always / seldom:.1f} from looking less often."
    )


if __name__ == "__main__":
    main()
