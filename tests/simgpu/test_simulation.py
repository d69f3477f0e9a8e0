"""The simulation catches what it is there to catch, and keeps out of other tests' way."""

import gc
import inspect
import sys
from contextlib import ExitStack, closing

import numpy as np
import pytest

from edge_yolo.backends.gpu.cuda import streams
from edge_yolo.backends.gpu.cuda.device import Device, pycuda
from edge_yolo.backends.gpu.cuda.kernels import Kernels
from edge_yolo.backends.gpu.cuda.letterbox import Letterbox
from edge_yolo.backends.gpu.cuda.memory import DeviceBuffer, Mirror
from edge_yolo.backends.gpu.cuda.streams import Graph, Stream
from edge_yolo.backends.gpu.engine.builder import build_plan
from edge_yolo.backends.gpu.engine.execution import Engine
from edge_yolo.backends.gpu.engine.shape_profile import Profile
from edge_yolo.building.tensorrt_graph import fixed
from edge_yolo.core.errors import SetupError
from edge_yolo.core.settings import Settings
from edge_yolo.core.spec import InputSpec
from edge_yolo.system.machine import gpu_present
from tests.backends.backends import Reference, assert_same, gpu_backend, picture, small_model
from tests.backends.gpu.engine.test_api_surface import api_of


@pytest.fixture
def own(simulated_gpu):
    """With the device current: a function that takes charge of closing a resource."""
    with closing(Device()) as device, device.current(), ExitStack() as resources:
        yield lambda resource: resources.enter_context(closing(resource))


def test_memory_is_poisoned_and_work_waits_for_a_wait(own):
    stream, other, mirror = own(Stream()), own(Stream()), own(Mirror((4,), np.uint8))
    buffer = own(DeviceBuffer(4))
    buffer.write(mirror.array, stream)
    mirror.array[:] = 7
    assert buffer.read((4,), np.uint8, other).tolist() == [0xCD] * 4
    other.follow(stream.handle)
    assert buffer.read((4,), np.uint8, other).tolist() == [7] * 4


@pytest.mark.parametrize(("missing", "message"), [(4, "just outside"), (400, "outside live memory")])
def test_a_kernel_that_overruns_its_buffer(simulated_gpu, own, missing, message):
    stream, device, size = own(Stream()), Device(), (16, 16)
    tensor = DeviceBuffer(3 * 16 * 16 * 4 - missing)
    with ExitStack() as resources:
        stage = Letterbox(device, InputSpec(*size), 1, size, resources)
        stage.load([picture()], size, stream)
        stage.launch(own(Kernels(device)), 1, size, tensor.address, np.float32, stream)
        violations = simulated_gpu.take_violations()
    tensor.close()
    assert message in violations + simulated_gpu.take_violations()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda stream: DeviceBuffer(4), "allocate on a stream that is being captured"),
        (lambda stream: stream.wait(), "cuStreamSynchronize on a stream that is being captured"),
    ],
)
def test_what_a_capture_forbids(simulated_gpu, own, mistake, message):
    stream = own(Stream())
    with pytest.raises(SetupError, match="cuStreamEndCapture failed"):
        Graph(stream, lambda: mistake(stream))
    assert message in simulated_gpu.take_violations()


@pytest.mark.parametrize("setting", ["_THREAD_LOCAL", "_NON_BLOCKING"])
def test_a_capture_that_other_threads_could_spoil(simulated_gpu, own, monkeypatch, setting):
    monkeypatch.setattr(streams, setting, 0)
    with pytest.raises(SetupError):
        Graph(own(Stream()), lambda: None)
    assert "thread-local and on a non-blocking stream" in simulated_gpu.take_violations()


def test_a_call_with_no_context(simulated_gpu):
    Device()
    with pytest.raises(pycuda().Error):
        DeviceBuffer(4)
    assert "no current context" in simulated_gpu.take_violations()


def test_tensorrts_rules_for_contexts(simulated_gpu, own):
    model, device = small_model(), Device()
    onnx, profile = fixed(model, 1, None).SerializeToString(), Profile.choose(model.spec.input, True, 1)
    engine = own(Engine(build_plan(onnx, profile, "fp32", device).plan, device))
    context, stream = engine.new_context(), engine.stream

    def breaks(rule, action):
        with pytest.raises(SetupError):
            action()
        assert rule in simulated_gpu.take_violations()

    breaks("before it has run once", lambda: Graph(stream, lambda: context.enqueue(stream)))
    context.enqueue(stream)
    breaks("two streams at once", lambda: context.enqueue(own(Stream())))
    breaks("garbage collector", lambda: Graph(stream, lambda: gc.enable() or context.enqueue(stream)))
    graph = own(Graph(stream, lambda: context.enqueue(stream)))
    context.set_shape((1, 3, 32, 32))
    graph.launch()
    assert "reshaped" in simulated_gpu.take_violations()


def test_the_relay_that_serves_a_real_gpu_is_replayed_by_graphs(simulated_gpu, device, monkeypatch):
    monkeypatch.setattr(simulated_gpu.tensorrt.IExecutionContext, "_relayed", True)
    monkeypatch.setenv("LD_LIBRARY_PATH", simulated_gpu.env["LD_LIBRARY_PATH"])  # for its worker
    backend, frames = gpu_backend(device, small_model()), [picture(seed=seed) for seed in range(8)]
    for found, frame in zip(backend.detect(frames, Settings()), frames, strict=True):
        assert_same(found, Reference(small_model())(frame, Settings()))
    assert backend.uses_graphs


def test_switched_off_it_is_a_machine_with_no_gpu(simulated_gpu):
    assert gpu_present()
    assert sys.modules["tensorrt"] is simulated_gpu.tensorrt
    simulated_gpu.controls.enabled = False
    assert not gpu_present()
    with pytest.raises(SetupError, match="no CUDA-capable device"):
        Device()


def test_the_double_has_only_the_real_apis_names_and_keywords(simulated_gpu):
    api, trt, invented = api_of("10.3"), simulated_gpu.tensorrt, []
    for name in trt.__all__:
        owner = getattr(trt, name)
        members = {f"{name}.{key}": value for key, value in vars(owner).items() if not key.startswith("_")}
        for dotted, value in {name: owner, **members}.items():
            if dotted not in api:
                invented.append(dotted)
            elif inspect.isfunction(value):
                keywords = set(inspect.signature(value).parameters)
                invented += [f"{dotted}({key})" for key in keywords if f"{key}:" not in "".join(api[dotted])]
    assert not invented
