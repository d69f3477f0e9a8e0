#!/usr/bin/env python3
"""Times the CUDA kernels and the whole call on this machine's GPU, and prints Markdown tables.

Each result is first checked against NumPy. Without TensorRT, all but the network is still timed.
Where torch, torchvision and Ultralytics are installed, they get the same data, must find the same boxes, and
are timed in turn with us. A missed target is reported, and does not fail the script.
"""

import argparse
import importlib.util
import itertools
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from importlib.metadata import version
from typing import TYPE_CHECKING

import cv2
import numpy as np
from benchmark_gpu_rig import (
    BOX_PX,
    CLASSES,
    SPEC,
    STEPS,
    Bench,
    FixedEngine,
    require_same_boxes,
    require_same_picture,
)

from edge_yolo import Detections, Detector
from edge_yolo.backends.gpu.backend import GpuBackend
from edge_yolo.backends.gpu.cuda.device import Device, pycuda
from edge_yolo.backends.gpu.cuda.streams import Graph, Stream
from edge_yolo.backends.gpu.engine.bindings import installed_module
from edge_yolo.core.errors import EdgeYoloError
from edge_yolo.core.frame import Frame
from edge_yolo.core.settings import Settings
from edge_yolo.core.spec import Size
from edge_yolo.media.scene import scene_frames
from edge_yolo.ops.scores import find_candidates

if TYPE_CHECKING:
    from benchmark_gpu_peers import Torch

FRAME_SIZE = 1080, 1920
SETTINGS = {"conf 0.25": Settings(), "conf 0.001, multi-label": Settings(conf=0.001, multi_label=True)}
# Launching from Python takes longer than these kernels, so several go into one graph.
LAUNCHES_PER_GRAPH = 10
FRAMES_IN_TURN = 16  # one frame, used again and again, would stay in the CPU's cache
AROUND_NETWORK_RATIO, SELECT_RATIOS, H100_US = 5, (10, 2), 60  # the targets
UNMEASURED = "not measured"

Row = tuple[str, float]  # what was timed, and its median in microseconds
Race = tuple[str, list[float] | None, float | None]  # the work, our time and the peer's, and the ratio wanted


def gpu_us(stream: Stream, enqueue: Callable[[], None], rounds: int) -> float:
    """By CUDA events around a graph. The caches are warm, as they are right after the network."""
    start, stop, times = pycuda().Event(), pycuda().Event(), []
    with closing(Graph(stream, lambda: [enqueue() for _ in range(LAUNCHES_PER_GRAPH)])) as graph:
        for _ in range(rounds):
            graph.launch()  # keeps the GPU busy while the timed one is queued
            start.record(stream.raw)
            graph.launch()
            stop.record(stream.raw).synchronize()
            times.append(stop.time_since(start) * 1000 / LAUNCHES_PER_GRAPH)
    return statistics.median(times)


def wall_us(calls: Sequence[Callable[[], object]], rounds: int) -> list[float]:
    """Each returns only when its result is ready. They take turns, so that rising clocks favour none."""
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(rounds + rounds // 10 + 1):  # the first tenth is warm-up
        for call, taken in zip(calls, times, strict=True):
            started = time.perf_counter()
            call()
            taken.append((time.perf_counter() - started) * 1e6)
    return [statistics.median(taken[-rounds:]) for taken in times]


def scene(size: Size) -> Frame:
    return next(scene_frames(seed=0, count=1, size=size))[0]


def as_nv12(frame: Frame) -> Frame:
    height, width = frame.size
    planar = cv2.cvtColor(frame.planes[0], cv2.COLOR_BGR2YUV_I420)
    return Frame((planar[:height], np.dstack(planar[height:].reshape(2, height // 2, width // 2))), "nv12")


def kernel_rows(bench: Bench, frame: Frame, rounds: int) -> Iterator[Row]:
    for label, given in (("BGR", frame), ("NV12", as_nv12(frame))):
        bench.load_checked(given, Settings())
        yield f"letterbox, 1080p {label} to 640x640", gpu_us(bench.stream, bench.steps("letterbox"), rounds)
    label = f"letterbox + decode + NMS, 1080p BGR, conf 0.25 (target: under {H100_US} on an H100)"
    bench.load_checked(frame, Settings())
    yield label, gpu_us(bench.stream, bench.steps(*STEPS), rounds)
    for label, settings in SETTINGS.items():
        bench.load_checked(frame, settings)
        label += (
            f", {len(find_candidates(bench.engine.head, bench.engine.values, settings).scores)} candidates"
        )
        for name in STEPS[1:]:
            yield f"{name}, {label}", gpu_us(bench.stream, bench.steps(name), rounds)


def select_races(bench: Bench, peer: "Torch | None", frame: Frame, rounds: int) -> Iterator[Race]:
    """Both by the wall clock, since torch waits for the GPU part-way."""

    def race(settings: Settings) -> list[float]:
        bench.load_checked(frame, settings)
        require_same_boxes(bench.rows(), peer.select(settings).cpu().numpy(), "torch")
        with closing(Graph(bench.stream, bench.steps("decode", "NMS"))) as graph:
            calls = (
                lambda: (graph.launch(), bench.stream.wait()),
                lambda: (peer.select(settings), peer.wait()),
            )
            return wall_us(calls, rounds)

    for (label, settings), least in zip(SETTINGS.items(), SELECT_RATIOS, strict=True):
        yield f"decode + NMS, {label}", peer and race(settings), least


def around_network_us(device: Device, size: Size, batch: int, decodes: bool, rounds: int) -> list[float]:
    """From NumPy frames to boxes on the host, in the frames' pixels, through the backend that users get."""
    from benchmark_gpu_peers import Ultralytics

    engine, settings, pixels = FixedEngine(device, batch), Settings(), scene(size).planes[0]
    peer = Ultralytics(engine.head, engine.values, SPEC.width, torch_device(device), batch, decodes)
    turns = itertools.cycle([[pixels.copy() for _ in range(batch)] for _ in range(FRAMES_IN_TURN // batch)])
    with closing(GpuBackend(engine, engine.spec, fit=False)) as backend:

        def ours() -> list[Detections]:
            return backend.detect([Frame.from_array(array) for array in next(turns)], settings)

        results, (tensor, their_rows) = ours(), peer.around_network(next(turns))
        require_same_picture(engine.pictures(), tensor.cpu().numpy(), peer.name)
        for found, rows in zip(results, their_rows, strict=True):
            require_same_boxes(
                np.column_stack([found.xyxy, found.confidence, found.class_id]), rows, peer.name
            )
        return wall_us([ours, lambda: peer.around_network(next(turns))], rounds)


def around_network_races(device: Device, has_peer: bool, rounds: int) -> Iterator[Race]:
    for label, size, batch, decodes, least in (
        ("1080p", FRAME_SIZE, 1, True, AROUND_NETWORK_RATIO),
        ("1080p, the peer's decode not counted", FRAME_SIZE, 1, False, None),
        ("VGA, likewise", (480, 640), 1, False, None),
        ("720p, likewise", (720, 1280), 1, False, None),
        ("4K, likewise", (2160, 3840), 1, False, None),
        ("eight 1080p frames at once, likewise", FRAME_SIZE, 8, False, None),
    ):
        yield label, around_network_us(device, size, batch, decodes, rounds) if has_peer else None, least


def call_rows(model: str, frame: Frame, rounds: int) -> Iterator[Row]:
    with Detector(model, backend="tensorrt", fit=FRAME_SIZE[::-1]) as detector:
        (single,) = wall_us([lambda: detector(frame)], rounds)
        yield f"{model}, FP16, 1080p frame in host memory to boxes", single
        (streamed,) = wall_us([lambda: list(detector.stream([frame] * rounds))], 1)
        yield f"{model}, FP16, time for each frame of a stream", streamed / rounds


def print_table(title: str, heading: list[str], rows: Iterable[list[str]]) -> None:
    print(f"### {title}\n\n| {' | '.join(heading)} |\n{'|---' * len(heading)}|")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)
    print()


def print_times(title: str, rows: Iterator[Row], gpu: str) -> None:
    shown = ([what, UNMEASURED if is_simulated(gpu) else f"{took_us:.1f}"] for what, took_us in rows)
    print_table(title, ["What", "Median, microseconds"], shown)


def print_races(title: str, races: Iterator[Race], gpu: str) -> None:
    def shown(what: str, times_us: list[float] | None, least: float | None) -> list[str]:
        target = f"{least:g}x" if least else ""
        if times_us is None or is_simulated(gpu):
            return [what, "", "", UNMEASURED, target]
        ours, theirs = times_us
        verdict = "" if least is None else ", met" if theirs / ours >= least else ", MISSED"
        return [what, f"{ours:.1f}", f"{theirs:.1f}", f"{theirs / ours:.2f}x", target + verdict]

    heading = ["Work", "Ours, microseconds", "Peer, microseconds", "Ratio", "Target"]
    print_table(title, heading, itertools.starmap(shown, races))


def is_simulated(gpu: str) -> bool:
    return gpu.startswith("Simulated")


def torch_device(device: Device) -> str | None:
    """Beside the simulation torch runs on the CPU, which still shows whether the boxes agree."""
    if not all(importlib.util.find_spec(name) for name in ("torch", "torchvision")):
        return None
    import torch

    return "cpu" if is_simulated(device.name) else "cuda" if torch.cuda.is_available() else None


def print_all_but_the_network(device: Device, frame: Frame, rounds: int) -> None:
    gpu, peer = device.name, None
    with device.current(), ExitStack() as resources:
        bench = Bench(device, resources)
        print("No network runs in the next three tables. A synthetic YOLOv8 head stands in for its output:")
        print(f"FP32, {bench.engine.head.box_count} boxes, {CLASSES} classes.\n")
        print_times(
            "Kernels, by CUDA events, with the frame on the device", kernel_rows(bench, frame, rounds), gpu
        )
        if place := torch_device(device):
            from benchmark_gpu_peers import Torch

            peer = Torch(bench.engine.head, bench.engine.values, SPEC.width, place)
        print_races("Against torch's decode and batched_nms", select_races(bench, peer, frame, rounds), gpu)
    has_ultralytics = bool(peer and importlib.util.find_spec("ultralytics"))
    title = "All time outside the network, from NumPy frames, against Ultralytics"
    print_races(title, around_network_races(device, has_ultralytics, rounds), gpu)
    if peer:
        names = ["torch", "torchvision", *["ultralytics"] * has_ultralytics]
        print(
            f"The boxes agree to {BOX_PX} px with {', '.join(f'{name} {version(name)}' for name in names)}.\n"
        )
    else:
        print("Nothing was compared: torch and torchvision are missing, or see no GPU.\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="demo", help="for the whole call (default: demo)")
    parser.add_argument("--rounds", type=int, default=200)
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    frame = scene(FRAME_SIZE)
    with closing(Device()) as device:
        print(f"{device.name}, compute capability {'.'.join(map(str, device.compute_capability))}.\n")
        if is_simulated(device.name):
            print("This GPU is a simulation. Its times would mean nothing, so none is shown.\n")
        print_all_but_the_network(device, frame, arguments.rounds)
    if installed_module():
        title = "The whole call, by the wall clock"
        print_times(title, call_rows(arguments.model, frame, arguments.rounds), device.name)
    else:
        print("The whole call was not timed: TensorRT is not installed.\n")


if __name__ == "__main__":
    try:
        main()
    except EdgeYoloError as error:
        raise SystemExit(f"benchmark_gpu: {error}") from None
