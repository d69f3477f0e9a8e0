"""One tool's side of benchmark.py. It runs in that tool's own environment, and uses it as its docs do."""

import argparse
import json
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

PASSES = 4


class Tool(NamedTuple):
    detect: Callable[[Any], Any]
    rows: Callable[[Any], list[list[float]]]  # x1, y1, x2, y2, score, class
    json_lines: Callable[[str], Iterator[str]]


def ours(model: str, conf: float, fit: bool) -> Tool:
    from edge_yolo import Detector

    detector = Detector(model, backend="cpu", conf=conf, fit=fit)

    def json_lines(video: str) -> Iterator[str]:

        return (result.to_json() for result in detector.stream(video))

    def rows(found: Any) -> list[list[float]]:
        columns = found.xyxy.tolist(), found.confidence.tolist(), found.class_id.tolist()
        return [[*box, score, label] for box, score, label in zip(*columns, strict=True)]

    return Tool(detector, rows, json_lines)


def peer(model: str, conf: float, fit: bool) -> Tool:
    from ultralytics import YOLO

    yolo = YOLO(model, task="detect")
    return Tool(
        lambda frame: yolo.predict(frame, conf=conf, verbose=False)[0],
        lambda found: found.boxes.data.tolist(),
        lambda video: (
            found.to_json() for found in yolo.predict(video, conf=conf, stream=True, verbose=False)
        ),
    )


def frames(tool: Tool, source: str) -> dict[str, Any]:
    import numpy as np

    pictures = np.load(source)
    boxes = [tool.rows(tool.detect(picture)) for picture in pictures]  # and warms it up
    times = []
    for picture in list(pictures) * PASSES:
        start = time.perf_counter()
        tool.detect(picture)
        times.append((time.perf_counter() - start) * 1000)
    return {"boxes": boxes, "ms": times}


def video(tool: Tool, source: str) -> dict[str, Any]:
    moments = [time.perf_counter() for _ in tool.json_lines(source)]
    return {"ms_a_frame": (moments[-1] - moments[0]) * 1000 / (len(moments) - 1)}


def start(tool: Tool, source: str) -> dict[str, Any]:
    return {"boxes": [tool.rows(tool.detect(source))]}


def peak_mib() -> float:
    """getrusage would count the parent's memory from before the exec."""
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    for name in ("tool", "job", "model", "source", "report"):
        parser.add_argument(name)
    parser.add_argument("--conf", type=float, default=0.25)
    parser.add_argument("--no-fit", action="store_true")
    given = parser.parse_args()
    chosen = {"ours": ours, "peer": peer}[given.tool](given.model, given.conf, not given.no_fit)
    report = {"frames": frames, "video": video, "start": start}[given.job](chosen, given.source)
    Path(given.report).write_text(json.dumps(report | {"peak_mib": peak_mib()}))
