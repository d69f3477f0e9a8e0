"""Run in the simulation: prints, for each __syncthreads in the kernels, whether its loss is noticed.

Each mutant gets a process of its own, since it may hang or write anywhere.
"""

import json
import os
import signal

import numpy as np

from edge_yolo.backends.gpu.cuda.compiler import compiled_kernels, source_folder
from edge_yolo.backends.gpu.cuda.device import Device
from edge_yolo.core.settings import Settings
from tests.backends.gpu.cuda.heads import crowd, finished_head
from tests.backends.gpu.cuda.kernel_bench import assert_identical
from tests.simgpu.simulation import Simulation


def passes(file, line, hang_cpu_s):
    if child := os.fork():
        return os.waitpid(child, 0)[1] == 0
    status = 1
    try:
        if line:
            os.close(2)
            signal.setitimer(signal.ITIMER_PROF, hang_cpu_s)
        device, controls = Device(), Simulation().controls
        controls.ignored_barrier_file, controls.ignored_barrier_line = file.encode(), line
        for count in (100, 3000):
            scores = np.random.default_rng(0).integers(5, 16, (count, 9)) / 16
            for controls.reverse_threads in (False, True):
                assert_identical(
                    device, *finished_head(scores, crowd(count)), Settings(iou=0.5, max_det=3000)
                )
        status = 0
    finally:
        os._exit(status)


def children_cpu_s():
    return os.times().children_user + os.times().children_system


if __name__ == "__main__":
    compiled_kernels((8, 7))
    Simulation()
    barriers = [
        (path.name, number)
        for path in sorted(source_folder().iterdir())
        for number, text in enumerate(path.read_text().splitlines(), start=1)
        if "__syncthreads()" in text
    ]
    before = children_cpu_s()
    results = {"unchanged": passes("", 0, 0)}
    hang_cpu_s = 3 * (children_cpu_s() - before) + 0.1
    print(json.dumps(results | {f"{file}:{line}": passes(file, line, hang_cpu_s) for file, line in barriers}))
