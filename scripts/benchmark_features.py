#!/usr/bin/env python3
"""Times each feature on the CPU, small and large, through the API and the command line.

    scripts/benchmark_features.py yolo11n.onnx --coco annotations.json --images FOLDER --darknet x.cfg

It is for finding the worst gap. benchmark.py is the comparison with Ultralytics.
"""

import argparse
import itertools
import logging
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import cv2
import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from edge_yolo import Detector, Frame
from edge_yolo.media.video_writer import VideoWriter
from tests.exports import save_export

SIZES = {"VGA": (640, 480), "1080p": (1920, 1080), "4K": (3840, 2160)}
CLIP_FRAMES = 60
CAMERA = "gst://videotestsrc is-live=true pattern=black name=c{} ! video/x-raw,width=640,height=360"


def median_ms(call: Callable[[], object], rounds: int = 21) -> float:
    times = []
    for _ in range(rounds):
        start = time.perf_counter()
        call()
        times.append((time.perf_counter() - start) * 1000)
    return statistics.median(times)


def command_s(*arguments: object) -> float:
    """The middle of three runs, so caches are warm."""
    line = [sys.executable, "-m", "edge_yolo", *map(str, arguments)]
    return median_ms(partial(subprocess.run, line, check=True, capture_output=True), 3) / 1000


def row(title: str, *cells: str) -> None:
    print(f"| {' | '.join([title, *cells])} |", flush=True)


def header(title: str, columns: Iterable[str]) -> None:
    cells = list(columns)
    print()
    row(title, *cells)
    print("|---" * (len(cells) + 1) + "|")


def as_i420(picture: np.ndarray) -> Frame:
    height, width = picture.shape[:2]
    packed = cv2.cvtColor(picture, cv2.COLOR_BGR2YUV_I420)
    return Frame((packed[:height], *packed[height:].reshape(2, height // 2, width // 2)), "i420")


def by_frame_size(model: Path, detector: Detector, photo: np.ndarray, scratch: Path) -> None:
    pictures = [cv2.resize(photo, size) for size in SIZES.values()]
    header(model.stem, SIZES)
    calls: dict[str, Callable[[np.ndarray], Callable[[], object]]] = {
        "A BGR array to boxes": lambda picture: partial(detector, picture),
        "The same from I420": lambda picture: partial(detector, as_i420(picture)),
        "At conf 0.001, multi-label": lambda picture: partial(
            detector, picture, conf=0.001, multi_label=True
        ),
        "Drawing": lambda picture: partial(detector(picture).draw, picture),
    }
    for title, call in calls.items():
        row(title, *(f"{median_ms(call(picture)):.1f} ms" for picture in pictures))

    clips = [scratch / f"{name}.mp4" for name in SIZES]
    for clip, picture in zip(clips, pictures, strict=True):
        cv2.imwrite(str(clip.with_suffix(".jpg")), picture)
        with VideoWriter(clip) as writer:
            for index in range(CLIP_FRAMES):
                writer.write(np.roll(picture, 4 * index, axis=1), index / 30)
    for title, suffix, output in (
        ("`detect`, one JPEG, start to exit", ".jpg", ("--json", "-")),
        (f"`detect --json`, {CLIP_FRAMES} frames of H.264", ".mp4", ("--json", "-")),
        ("`detect --save`, the same", ".mp4", ("--save", scratch / "out")),
    ):
        row(
            title,
            *(f"{command_s('detect', model, clip.with_suffix(suffix), *output):.2f} s" for clip in clips),
        )


def by_class_count(photo: np.ndarray, scratch: Path) -> None:
    """The network is tiny, and its scores are far more crowded than a trained one's: a worst case."""
    counts = 1, 80, 1200
    header("A random YOLOv8 head at 640, by classes", map(str, counts))
    paths = (save_export(scratch / f"{count}.onnx", classes=count, size=(640, 640)) for count in counts)
    detectors = [Detector(path, backend="cpu") for path in paths]
    for title, keywords in (
        ("conf 0.25", {}),
        ("conf 0.001, multi-label", {"conf": 0.001, "multi_label": True}),
    ):
        row(
            title, *(f"{median_ms(partial(detector, photo, **keywords), 7):.1f} ms" for detector in detectors)
        )


def by_camera_count(model: Path, detector: Detector) -> None:
    counts = 1, 4, 16
    header(f"{model.stem}, by cameras at 30 fps", map(str, counts))
    cells = []
    for count in counts:
        results = itertools.islice(detector.stream([CAMERA.format(n) for n in range(count)]), 30, 150)
        moments, ages = zip(*((time.perf_counter(), result.age_ms) for result in results), strict=True)
        rate = (len(moments) - 1) / (moments[-1] - moments[0])
        cells.append(f"{rate:.0f} a second, {statistics.median(ages):.0f} ms")
    row("Results in all, and their median age", *cells)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", type=Path)
    parser.add_argument("--coco", required=True, type=Path, help="COCO annotations")
    parser.add_argument("--images", required=True, type=Path, help="their photos; the first is the frame")
    parser.add_argument("--darknet", type=Path, help="a cfg with its weights beside it")
    parser.add_argument("--cameras", action="store_true", help="also time live sources; needs GStreamer")
    given = parser.parse_args()
    logging.getLogger("edge_yolo").setLevel("WARNING")
    photo = cv2.imread(str(min(given.images.iterdir())))
    with tempfile.TemporaryDirectory() as folder, Detector(given.model, backend="cpu") as detector:
        scratch = Path(folder)
        by_frame_size(given.model, detector, photo, scratch)
        by_class_count(photo, scratch)
        if given.cameras:
            by_camera_count(given.model, detector)
        header("Command", ["Start to exit"])
        row("`--help`", f"{command_s('--help'):.2f} s")
        row("`eval`", f"{command_s('eval', given.model, given.coco, '--images', given.images):.1f} s")
        if cfg := given.darknet:
            seconds = command_s("convert", cfg, cfg.with_suffix(".weights"), "-o", scratch / "converted.onnx")
            row(f"`convert`, {cfg.stem}", f"{seconds:.1f} s")


if __name__ == "__main__":
    main()
