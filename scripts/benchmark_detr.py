"""A DETR's call, frame to boxes, beside plain ONNX Runtime on the same file.

usage: benchmark_detr.py MODEL.onnx PICTURE [ROUNDS]
"""

import statistics
import sys
import time
import timeit

import cv2
import numpy as np
import onnxruntime

from edge_yolo import Detector


def main(model: str, picture: str, rounds: str = "30") -> None:
    frame, session = cv2.imread(picture), onnxruntime.InferenceSession(model)
    names = [value.name for value in session.get_inputs()]
    with Detector(model, backend="cpu") as detector:
        size = detector.spec.input.size[::-1]

        def plain() -> None:
            tensor = cv2.dnn.blobFromImage(frame, 1 / 255, size, swapRB=True)
            session.run(None, dict(zip(names, (tensor, np.array([size])), strict=False)))

        calls = {"ONNX Runtime": plain, "edge-yolo": lambda: detector(frame)}
        times: dict[str, list[float]] = {name: [] for name in calls}
        for _ in range(int(rounds)):  # in short turns, so that a slow spell of the machine favours neither
            for name, call in calls.items():
                time.sleep(0.2)  # the other's threads stop spinning
                call()
                times[name].append(1000 * statistics.median(timeit.repeat(call, number=1, repeat=5)))
    for name, taken in times.items():
        print(f"{name}: {statistics.median(taken):.1f} ms")
    print(
        f"ratio: {statistics.median(ours / plain for plain, ours in zip(*times.values(), strict=True)):.3f}"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
