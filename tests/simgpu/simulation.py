"""The simulated GPU: real pycuda and our real kernels over a stand-in driver, with a double of TensorRT.

The stand-in stays loaded once a test has used it, since a library cannot be unloaded. Between such tests it
is switched off and acts as a driver with no GPU. As a command, this runs another command in the simulation:

    python -m tests.simgpu.simulation edge-yolo demo
"""

import ctypes
import functools
import gc
import importlib
import os
import subprocess
import sys
from contextlib import contextmanager

import pytest

from edge_yolo.backends.gpu.cuda.transfers import release_idle_memory
from tests.simgpu.building import HERE, driver_folder, missing_parts

SWITCHES = ("integrated", "reverse_threads", "memory_limit_mb", "ignored_barrier_line", "driver_version")
COUNTERS = (
    *("allocations", "live_allocations", "live_bytes", "live_handles"),
    *(
        "bytes_uploaded",
        "captures",
        "graph_launches",
        "spinning_waits",
        "bytes_downloaded",
        "egl_registrations",
    ),
)


class Controls(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int) for name in ("enabled", *SWITCHES)),
        ("ignored_barrier_file", ctypes.c_char * 64),
        *((name, ctypes.c_long) for name in COUNTERS),
    )


@functools.cache
def real_driver_present():
    """A process can hold only one libcuda.so.1."""
    try:
        return not hasattr(ctypes.CDLL("libcuda.so.1"), "simgpu_controls")
    except OSError:
        return False


class DoubledGpu:
    """The machine's own GPU, with the double as `tensorrt`, so that results can be held to ONNX Runtime's."""

    def __init__(self):
        self.tensorrt = _double()

    @property
    def env(self):
        """What a new process needs to see the same."""
        return {**os.environ, **_put_first("PYTHONPATH", HERE / "site")}

    @contextmanager
    def switched_on(self):
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(sys.modules, "tensorrt", self.tensorrt)
            yield self

    def run(self, *arguments, **options):
        """Run Python with these arguments in a process of its own, with a simulated GPU."""
        command = [sys.executable, *map(str, arguments)]
        done = subprocess.run(command, env=self.env, capture_output=True, text=True, timeout=300, **options)
        assert "simulated GPU violation" not in done.stderr, done.stderr
        return done


class Simulation(DoubledGpu):
    """`controls` holds the simulated driver's switches and counters."""

    def __init__(self):
        self._driver = ctypes.CDLL(str(_folder() / "libcuda.so.1"))
        self._driver.simgpu_take_violations.restype = ctypes.c_char_p
        self.controls = Controls.in_dll(self._driver, "simgpu_controls")
        super().__init__()

    @property
    def env(self):
        return {
            **super().env,
            **_toolkit(),
            **_put_first("LD_LIBRARY_PATH", _folder()),
            "SIMGPU_ENABLED": "1",
        }

    def take_violations(self):
        """The rules broken since the last call, counting work that nobody waited for."""
        self._driver.simgpu_finish()
        return self._driver.simgpu_take_violations().decode()

    @contextmanager
    def switched_on(self):
        was_enabled, live = self.controls.enabled, self.controls.live_allocations
        self.controls.enabled = True
        try:
            with super().switched_on(), pytest.MonkeyPatch.context() as patch:
                for name, value in _toolkit().items():
                    patch.setenv(name, value)
                yield self
                if self.controls.live_allocations > live:
                    gc.collect()  # what a test left open must not be freed in the middle of a later one
                release_idle_memory()
                violations = self.take_violations()
        finally:
            self.controls.enabled = was_enabled
            for name in SWITCHES:
                setattr(self.controls, name, 0)
        assert not violations, violations


def _put_first(variable, path):
    return {variable: os.pathsep.join(filter(None, [str(path), os.environ.get(variable)]))}


@functools.cache
def _folder():
    return driver_folder()


def _toolkit():
    return {"CUDA_HOME": str(HERE / "toolkit"), "SIMGPU_FOLDER": str(_folder())}


@functools.cache
def _double():
    """Imported, and then hidden, so that other tests find the TensorRT that is really installed."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(HERE / "site")
        patch.setitem(sys.modules, "tensorrt", None)
        del sys.modules["tensorrt"]
        return importlib.import_module("tensorrt")


if __name__ == "__main__":
    if missing := missing_parts():
        sys.exit(f"The simulated GPU needs {' and '.join(missing)}.")
    os.execvpe(sys.argv[1], sys.argv[1:], Simulation().env)
