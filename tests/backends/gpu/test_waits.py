"""Every wait in the GPU path is needed: with any one of them skipped, the simulation notices."""

import ast
import ctypes
import sys
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import edge_yolo
from edge_yolo.backends.gpu import launcher
from edge_yolo.backends.gpu.cuda.device import Device, pycuda
from edge_yolo.backends.gpu.cuda.memory import Pitched
from edge_yolo.backends.gpu.cuda.streams import Event, Stream
from edge_yolo.backends.gpu.cuda.transfers import copy_nv12
from edge_yolo.backends.gpu.engine.builder import build_plan
from edge_yolo.backends.gpu.engine.execution import Context, Engine
from edge_yolo.backends.gpu.engine.shape_profile import Profile
from edge_yolo.building.tensorrt_graph import fixed
from edge_yolo.core.frame import Frame
from edge_yolo.core.settings import Settings
from edge_yolo.models.onnx.session import open_session
from tests.backends.backends import Reference, assert_same, gpu_backend, picture, small_model
from tests.backends.gpu.cuda.kernel_bench import DeviceArray

PACKAGE = Path(edge_yolo.__file__).parent
WAITS = [
    f"{path.name}:{node.lineno}"
    for pattern in ("backends/gpu/cuda/*.py", "backends/gpu/*.py", "backends/gpu/engine/execution.py")
    for path in sorted(PACKAGE.glob(pattern))
    for node in ast.walk(ast.parse(path.read_text()))
    if isinstance(node, ast.Attribute) and node.attr in ("wait", "follow")
]
assert WAITS


def exercise(device, patch):
    model, settings = small_model(), Settings()
    patch.setattr(launcher, "KEPT_SIZES", 2)
    patch.setattr(launcher, "FEWEST_KEPT_SHAPES", 0)
    frames = [picture(160, width) for width in (30, 60, 90)]
    onnx, profile = fixed(model, 1, None).SerializeToString(), Profile.choose(model.spec.input, True, 1)
    Engine(build_plan(onnx, profile, "fp32", device).plan, device).close()
    gpu_backend(device, model).close()
    with closing(gpu_backend(device, model)) as backend:
        on_device = Frame.from_array(DeviceArray(device, frames[2].planes[0]))
        for found, frame in zip(backend.detect([*frames[:2], on_device], settings), frames, strict=True):
            assert_same(found, Reference(model)(frame, settings))
    with closing(gpu_backend(device, model)) as backend:  # the second is captured
        backend.detect(frames[:1] * 2, settings)
    with closing(gpu_backend(device, model)) as backend:
        tensor, name = np.random.default_rng(0).random((1, 3, 32, 32), np.float32), model.spec.head.tensors[0]
        (expected,) = open_session(model.to_bytes()).run([name], {"images": tensor})
        np.testing.assert_allclose(backend.run_network(tensor)[name], expected, atol=1e-5)
    surface = DeviceArray(device, frames[0].planes[0])
    copy = Frame.from_array(surface).copy()
    surface.overwrite(np.zeros_like(frames[0].planes[0]))
    (plane,) = copy.planes
    assert ctypes.string_at(plane.address, len(plane.extent)) == frames[0].planes[0].tobytes()
    luma = DeviceArray(device, frames[0].planes[0][..., 0].copy())
    rows = Pitched(luma.__cuda_array_interface__["data"][0], 30)
    copied = Frame(copy_nv12(rows, rows, (160, 30), writer=luma.stream.handle), "nv12")
    np.testing.assert_array_equal(copied.on_host().planes[0], frames[0].planes[0][..., 0])
    for owner, step in ((launcher.Launcher, "launch"), (Context, "enqueue")):
        with closing(gpu_backend(device, model)) as backend, patch.context() as failing:
            failing.setattr(owner, step, lambda *_: 1 / 0)
            with pytest.raises(ZeroDivisionError):
                backend.detect(frames[:1], settings)


@pytest.mark.parametrize("skipped", ["none", *WAITS])
def test_skipping_a_wait_is_noticed(simulated_gpu, monkeypatch, skipped):
    def unless_skipped(wait):
        def look_up(instance):  # by where it is named, since some waits are handed on as callbacks
            caller = sys._getframe(1)
            is_skipped = f"{Path(caller.f_code.co_filename).name}:{caller.f_lineno}" == skipped
            return (lambda *_: None) if is_skipped else partial(wait, instance)

        return property(look_up)

    for owner, name in ((Stream, "wait"), (Stream, "follow"), (Event, "wait")):
        monkeypatch.setattr(owner, name, unless_skipped(getattr(owner, name)))
    # A copy that nobody waited for must not land in memory that Python has reused.
    targets, copy = [], pycuda().memcpy_dtoh_async

    def copy_to_blank(target, *rest):
        target.fill(0)
        targets.append(target)
        copy(target, *rest)

    monkeypatch.setattr(pycuda(), "memcpy_dtoh_async", copy_to_blank)
    failure = None
    with closing(Device()) as device:
        try:
            exercise(device, monkeypatch)
        except (AssertionError, edge_yolo.core.errors.SetupError) as error:
            failure = repr(error)
    failure = simulated_gpu.take_violations() or failure
    assert bool(failure) == (skipped != "none"), failure
