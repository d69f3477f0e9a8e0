"""CPU time for each frame of annotated video, by step. Usage: python scripts/benchmark_video.py VIDEO"""

import itertools
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import av
import numpy as np

from edge_yolo import Detections, Frame, Result
from edge_yolo.media.encoding.encoder import Encoder
from edge_yolo.service.sinks.footage import drawn

FRAMES, BOXES = 60, 10


def results(path: str) -> list[Result]:
    """The video's first frames, scaled to 1080p, each with the same boxes."""
    xyxy = np.array([(180 * n, 300, 180 * n + 150, 700) for n in range(BOXES)], np.float32)
    found = Detections(xyxy, np.full(BOXES, 0.9, np.float32), np.zeros(BOXES, np.int32), ("person",))
    made = []
    with av.open(path) as video:
        for picture in itertools.islice(video.decode(video=0), FRAMES):
            yuv = np.asarray(picture.to_ndarray(width=1920, height=1080, format="yuv420p"), np.uint8)
            frame = Frame((yuv[:1080], *yuv[1080:].reshape(2, 540, 960)), "i420")
            made.append(Result(replace(frame, time_s=len(made) / 30), found, 0.0))
    return made


def cpu_ms(step: Callable[[int], Any], count: int) -> float:
    step(0)
    began_s = time.process_time()
    for number in range(1, count):
        step(number)
    return (time.process_time() - began_s) * 1000 / (count - 1)


def report(each: list[Result], size: tuple[int, int]) -> None:
    drawing = cpu_ms(lambda n: drawn(each[n], size), len(each))
    pictures, encoder = [drawn(result, size) for result in each], Encoder()
    encoding = cpu_ms(lambda n: encoder.encode(pictures[n], n / 30), len(each))
    encoder.close()
    print(f"{size[0]}p: drawing {drawing:.1f} ms, encoding by {encoder.name} {encoding:.1f} ms")


if __name__ == "__main__":
    frames = results(sys.argv[1])
    print(f"1080p: Result.draw() {cpu_ms(lambda n: frames[n].draw(), len(frames)):.1f} ms")
    for height in (1080, 720, 360):
        report(frames, (height, height * 16 // 9))
