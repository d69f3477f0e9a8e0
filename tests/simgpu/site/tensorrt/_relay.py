"""A network on ONNX Runtime as a step in a real GPU's stream, where it can be captured like any other.

The stream copies the input out, wakes a worker, waits for it, and copies the outputs in. The worker is a
process, since a Python callback would deadlock with pycuda, which holds the GIL while it frees memory.
"""

import ctypes
import math
import mmap
import os
import pickle
import subprocess
import sys
import threading
from ctypes import c_size_t, c_void_p
from pathlib import Path

import numpy as np

from ._driver import libcuda
from ._network import Network

_libc = ctypes.CDLL(None)
_ASKED, _ANSWERED, _FIRST_TENSOR = 0, 64, 128  # offsets in the shared memory; the first two are semaphores


class _Shared:
    def __init__(self, file, tensors):
        sizes = [math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in tensors.values()]
        *offsets, end = np.cumsum([_FIRST_TENSOR, *(size + -size % 64 for size in sizes)]).tolist()
        os.ftruncate(file, end)
        self.memory = np.frombuffer(mmap.mmap(file, end), np.uint8)
        self.arrays = {
            name: np.ndarray(*tensors[name], self.memory, offset)
            for name, offset in zip(tensors, offsets, strict=True)
        }

    def at(self, offset):
        return c_void_p(self.memory.ctypes.data + offset)


class Relay:
    """For one set of input shapes. An output whose shape depends on the data is not written."""

    def __init__(self, network, input_shapes):
        shapes, described = (
            input_shapes | network.output_shapes(input_shapes),
            network.inputs | network.outputs,
        )
        tensors = {name: (shape, described[name][1]) for name, shape in shapes.items() if -1 not in shape}
        file = os.memfd_create("relay")
        self._inputs, self._shared = list(input_shapes), _Shared(file, tensors)
        for semaphore in (_ASKED, _ANSWERED):
            _libc.sem_init(self._shared.at(semaphore), 1, 0)
        self._worker = subprocess.Popen(
            [sys.executable, "-c", "from tensorrt._relay import serve; serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=[file],
            start_new_session=True,  # Ctrl-C is for the parent, which may still be waiting for an answer
            env=os.environ | {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])},
        )
        pickle.dump((network.onnx, file, tensors), self._worker.stdin)
        self._worker.stdin.flush()
        os.close(file)
        assert self._worker.stdout.readline(), "the worker did not start"
        assert not libcuda.cuMemHostRegister_v2(self._shared.at(0), c_size_t(self._shared.memory.nbytes), 0)

    def enqueue(self, addresses, stream_handle):
        shared, stream = self._shared, c_void_p(stream_handle)

        def copy(name):
            host, device = c_void_p(shared.arrays[name].ctypes.data), c_void_p(addresses[name])
            size = c_size_t(shared.arrays[name].nbytes)
            if name in self._inputs:
                return libcuda.cuMemcpyDtoHAsync_v2(host, device, size, stream)
            return libcuda.cuMemcpyHtoDAsync_v2(device, host, size, stream)

        return not (
            any(map(copy, self._inputs))
            or libcuda.cuLaunchHostFunc(stream, _libc.sem_post, shared.at(_ASKED))
            or libcuda.cuLaunchHostFunc(stream, _libc.sem_wait, shared.at(_ANSWERED))
            or any(copy(name) for name in shared.arrays if name not in self._inputs)
        )

    def __del__(self):
        libcuda.cuMemHostUnregister(self._shared.at(0))
        self._worker.kill()
        self._worker.communicate()


def serve():
    onnx, file, tensors = pickle.load(sys.stdin.buffer)
    network, shared = Network(onnx), _Shared(file, tensors)

    def answer():
        while not _libc.sem_wait(shared.at(_ASKED)):
            try:
                for name, values in network.run(
                    {name: shared.arrays[name] for name in network.inputs}
                ).items():
                    if name in shared.arrays:
                        shared.arrays[name][...] = values
            finally:
                _libc.sem_post(shared.at(_ANSWERED))

    threading.Thread(target=answer, daemon=True).start()
    print("ready", flush=True)
    sys.stdin.read()  # ends with the parent, however that ends
