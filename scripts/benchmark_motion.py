"""What motion gating costs for a 1080p frame, and on each given video what it saves and changes.

Events come from a zone over the whole picture and two lines across it, with and without --motion.
"""

import argparse
import time

import numpy as np

from edge_yolo import Detector, Frame
from edge_yolo.streaming.motion import Motion
from edge_yolo.streaming.region import Region

KEYS = {
    "anchor": "centre",
    "zones": [{"name": "all", "polygon": [[0, 0], [1, 0], [1, 1], [0, 1]]}],
    "lines": [
        {"name": "across", "from": [0, 0.5], "to": [1, 0.5]},
        {"name": "down", "from": [0.8, 1], "to": [0.8, 0]},
    ],
}


def deciding(pixel_format: str) -> str:
    """On a still scene with sensor noise, from more frames than the processor's cache holds."""
    rng, chroma = np.random.default_rng(0), np.zeros((540, 960, 2), np.uint8)
    lumas = [rng.normal(100, 6, (1080, 1920)).astype(np.uint8) for _ in range(16)]
    planes = [(luma, chroma) if pixel_format == "nv12" else (np.dstack([luma] * 3),) for luma in lumas]
    frames = [Frame(planes[index % 16], pixel_format, time_s=index / 15) for index in range(900)]
    motion, started_s = Motion(Region()), time.perf_counter()
    inferred = sum(motion.before(frame) is not None for frame in frames)
    each_ms = 1000 * (time.perf_counter() - started_s) / len(frames)
    return f"{pixel_format}: {each_ms:.3f} ms a frame, and {inferred} inferences in 60 s"


def saving(detector: Detector, video: str) -> str:
    events, inferred = {}, {}
    for motion in (False, True):
        seen = [(result.held, result.events) for result in detector.stream(video, motion=motion, **KEYS)]
        inferred[motion] = sum(not held for held, _ in seen)
        events[motion] = [
            (at["type"], at.get("line"), at.get("direction")) for _, some in seen for at in some
        ]
    same = (
        "the same" if events[True] == events[False] else f"NOT the same as the {len(events[False])} without"
    )
    share = inferred[True] / inferred[False]
    return f"{video}: {share:.0%} of {inferred[False]} frames, {len(events[True])} events, {same}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("videos", nargs="*")
    parser.add_argument("--classes")
    arguments = parser.parse_args()
    print(deciding("nv12"), deciding("bgr"), sep="\n")
    with Detector(arguments.model, classes=arguments.classes) as opened:
        for path in arguments.videos:
            print(saving(opened, path), flush=True)
