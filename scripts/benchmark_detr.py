"""A DETR's call, frame to boxes, beside plain ONNX Runtime on the same file.

usage: benchmark_detr.py MODEL.onnx PICTURE [ROUNDS]
"""

import statistics
import sys
import time

import cv2
import numpy as np
import onnxruntime

from edge_yolo import Detector


def main(model: str, picture: str, rounds: str = "100") -> None:
    frame, session = cv2.imread(picture), onnxruntime.InferenceSession(model)
    names = [value.name for value in session.get_inputs()]
    with Detector(model, backend="cpu") as detector:
        size = detector.spec.input.size[::-1]

        def plain() -> None:
            tensor = cv2.dnn.blobFromImage(frame, 1 / 255, size, swapRB=True)
            session.run(None, dict(zip(names, (tensor, np.array([size])), strict=False)))

        calls = {"ONNX Runtime": plain, "edge-yolo": lambda: detector(frame)}
        times: dict[str, list[float]] = {name: [] for name in calls}
        for _ in range(5):  # in turns, so that heat favours neither
            for name, call in calls.items():
                time.sleep(0.5)  # the other's threads stop spinning
                call()
                for _ in range(max(int(rounds) // 5, 1)):
                    started = time.perf_counter()
                    call()
                    times[name].append((time.perf_counter() - started) * 1000)
    for name, taken in times.items():
        print(f"{name}: {statistics.median(taken):.1f} ms")


if __name__ == "__main__":
    main(*sys.argv[1:])
