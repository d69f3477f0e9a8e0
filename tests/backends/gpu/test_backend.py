"""What the GPU backend does beyond the contract, seen through the simulated driver's counters."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from msgspec.structs import replace
from onnx import TensorProto, helper

from edge_yolo import Detector
from edge_yolo.backends.gpu import launcher
from edge_yolo.backends.gpu.backend import GpuBackend
from edge_yolo.backends.gpu.cuda.device import Device
from edge_yolo.backends.gpu.engine.builder import build_plan
from edge_yolo.backends.gpu.engine.execution import Context, Engine
from edge_yolo.backends.gpu.engine.shape_profile import Profile
from edge_yolo.building.tensorrt_graph import fixed
from edge_yolo.core.errors import InputError, ModelError, SetupError
from edge_yolo.core.settings import Settings
from edge_yolo.models.onnx.session import open_session
from tests.backends.backends import (
    Reference,
    assert_same,
    gpu_backend,
    picture,
    small_model,
    small_model_path,
)
from tests.simgpu.rtx import RuntimeCache, become_rtx

DEFAULT = Settings()


def check(backend, frames, size=None, **tolerance):
    reference = Reference(small_model())
    for found, frame in zip(backend.detect(frames, DEFAULT), frames, strict=True):
        assert_same(found, reference(frame, DEFAULT, size), **tolerance)


def engine_of(proto, device, batch=1):
    profile = Profile.choose(small_model().spec.input, False, batch)
    return Engine(build_plan(proto.SerializeToString(), profile, "fp32", device).plan, device)


def live(simulation):
    gc.collect()
    return simulation.controls.live_allocations, simulation.controls.live_handles


@pytest.mark.parametrize("integrated", [False, True])
def test_steady_state_is_one_graph_no_allocation_and_only_the_rows_needed(simulated_gpu, integrated):
    counters = simulated_gpu.controls
    counters.integrated = integrated
    backend, frame = gpu_backend(Device(), small_model()), picture(270, 480)

    def after(calls):
        for _ in range(calls):
            check(backend, [frame])
        names = "allocations", "captures", "graph_launches", "bytes_uploaded", "spinning_waits"
        return np.array([getattr(counters, name) for name in names])

    warm = after(2 * backend.depth)
    assert (after(5) - warm).tolist() == [0, 0, 5, 5 * 90 * 480 * 3, 0 if integrated else 5]


def test_tensorrt_rtx_is_captured_with_its_fast_kernels(simulated_gpu, device, monkeypatch):
    become_rtx(simulated_gpu.tensorrt, monkeypatch)
    backend, launches = gpu_backend(device, small_model()), simulated_gpu.controls.graph_launches
    for seed in range(3):
        check(backend, [picture(seed=seed)])
    assert "TensorRT-RTX" in backend.description
    assert simulated_gpu.controls.graph_launches == launches + 2


def test_tensorrt_rtx_compiles_each_shape_once_over_restarts(simulated_gpu, device, monkeypatch, tmp_path):
    monkeypatch.setenv("EDGE_YOLO_CACHE", str(tmp_path))
    compiled = become_rtx(simulated_gpu.tensorrt, monkeypatch)
    profile = Profile.choose(small_model().spec.input, True, 1)
    plan = build_plan(fixed(small_model(), 1, None).SerializeToString(), profile, "fp32", device).plan
    running = []  # none is closed, as when a service is killed

    def compiled_at_start(*widths):
        compiled.clear()
        running.append(GpuBackend(Engine(plan, device), small_model().spec, True))
        check(running[-1], [picture(160, width) for width in widths])
        return [shape[3] for shape in compiled]

    assert compiled_at_start(32, 64) == [32, 64]
    assert compiled_at_start(32, 64, 96) == [96]
    assert compiled_at_start(96, 32) == []
    monkeypatch.setattr(RuntimeCache, "driver", "590")
    assert compiled_at_start(32) == [32]
    assert compiled_at_start(32) == []
    (entry,) = (tmp_path / "runtime").iterdir()
    entry.write_bytes(entry.read_bytes()[3:])
    assert compiled_at_start(32) == [32]


def test_no_batch_size_up_to_16_is_captured_again(simulated_gpu, device, monkeypatch):
    for step in ("decode", "suppress"):  # which take most of the simulation's time, and no part in this
        monkeypatch.setattr(launcher.Selector, step, lambda *_: None)
    monkeypatch.setattr(launcher.Slot, "finish", lambda slot: slot.done.wait())
    backend, controls = gpu_backend(device, small_model(), batch=16), simulated_gpu.controls
    batches = [[picture(*size)] * count for size in ((32, 160), (160, 32)) for count in range(1, 17)]

    def captures_over(rounds):
        before = controls.captures, controls.graph_launches
        for frames in batches * rounds:
            backend.submit(frames, DEFAULT)
        return controls.captures - before[0], controls.graph_launches - before[1]

    assert captures_over(1 + backend.depth)[0] == len(batches) * backend.depth
    assert captures_over(1) == (0, len(batches))


def test_copies_take_no_turn_of_the_slots(simulated_gpu, device):
    """With two copies to each submission, every frame would get the same slot, and wait for the last."""
    backend, frame = gpu_backend(device, small_model()), picture().to_gpu()
    for _ in range(backend.depth):
        backend.submit([frame.copy().copy()], DEFAULT)
    assert all(slot.ticket for slot in backend._slots)


def test_a_failed_capture_falls_back_and_says_so_once(gpu, device, monkeypatch, caplog):
    monkeypatch.setattr(gpu.tensorrt.ICudaEngine, "_capturable", False)
    backend = gpu_backend(device, small_model())
    for seed in range(5):
        check(backend, [picture(seed=seed)])
    assert caplog.text.count("cannot be captured as a CUDA graph") == 1
    assert not backend.uses_graphs
    assert gc.isenabled()


def test_one_spoiled_capture_does_not_end_the_use_of_graphs(simulated_gpu, device, monkeypatch, caplog):
    backend, launches = gpu_backend(device, small_model()), simulated_gpu.controls.graph_launches
    for seed in range(4):
        monkeypatch.setattr(simulated_gpu.tensorrt.ICudaEngine, "_capturable", seed != 1)
        check(backend, [picture(seed=seed)])
    assert simulated_gpu.controls.graph_launches == launches + 2
    assert "cannot be captured" not in caplog.text


def test_graphs_and_contexts_are_bounded_over_many_shapes(simulated_gpu, device, monkeypatch):
    monkeypatch.setattr(launcher, "KEPT_SIZES", 2)
    monkeypatch.setattr(launcher, "FEWEST_KEPT_SHAPES", 0)
    made, new_context = [], Engine.new_context
    monkeypatch.setattr(Engine, "new_context", lambda engine: made.append(1) or new_context(engine))
    backend = gpu_backend(device, small_model())
    before = simulated_gpu.controls.live_handles
    check(backend, [picture(160, width, seed) for width in (30, 60, 90, 120, 30, 160) for seed in range(4)])
    assert simulated_gpu.controls.live_handles - before == 2 * backend.depth
    assert len(made) == 2


def test_a_static_batch_serves_fewer_frames(device):
    engine = engine_of(fixed(small_model(), 4, (160, 160)), device)
    backend = GpuBackend(engine, small_model().spec, True)
    assert backend.batch == 4
    for count in (1, 4, 3, 9, 1):
        check(backend, [picture(seed=seed + count) for seed in range(count)], (160, 160))


def test_a_fitted_builds_own_check_does_not_warn_of_lost_resolution(gpu, caplog):
    with Detector(small_model_path("yolov8"), fit="160x60", precision="fp32") as detector:
        assert "passes its check" in caplog.text
        assert "is seen at" not in caplog.text
        detector(picture(160, 90))
    assert "is seen at" in caplog.text


def test_a_fitted_engine_says_once_when_a_frame_loses_resolution(device, caplog):
    backend = gpu_backend(device, small_model(), fit=(1080, 1920))
    check(backend, [picture(90, 160), picture(30, 160)], (96, 160))
    assert "small objects" not in caplog.text
    check(backend, [picture(320, 180), picture(200, 200)], (96, 160))
    assert caplog.text.count("small objects") == 1
    assert "seen at 54x96, not 90x160" in caplog.text


def test_a_foreign_engine_with_a_half_input_and_outputs_that_are_not_read(device):
    proto = fixed(small_model(), 1, (160, 160))
    graph = proto.graph
    graph.input[0].name, graph.input[0].type.tensor_type.elem_type = "input.1", TensorProto.FLOAT16
    graph.node.insert(0, helper.make_node("Cast", ["input.1"], ["images"], to=TensorProto.FLOAT))
    graph.node.append(helper.make_node("NonZero", ["images"], ["varying"]))
    graph.node.append(helper.make_node("IsNaN", ["images"], ["flags"]))
    graph.output.insert(0, helper.make_tensor_value_info("flags", TensorProto.BOOL, None))
    graph.output.append(helper.make_tensor_value_info("varying", TensorProto.INT64, None))
    backend = GpuBackend(engine_of(proto, device), small_model().spec, True)
    check(backend, [picture(160, 160)], box_px=0.5, score=0.005, borderline=0.05)


def test_run_network_gives_the_raw_heads(device):
    model = small_model()
    backend = gpu_backend(device, model, batch=3)
    tensor = np.random.default_rng(0).random((2, 3, 64, 160), np.float32)
    expected = open_session(model.to_bytes()).run(model.spec.head.tensors, {"images": tensor})
    outputs = backend.run_network(tensor)
    for name, values in zip(model.spec.head.tensors, expected, strict=True):
        np.testing.assert_allclose(outputs[name], values, atol=1e-5)
    with pytest.raises(ModelError, match=r"takes inputs from \(1, 3, 32, 32\) to \(3, 3, 160, 160\)"):
        backend.run_network(np.zeros((4, 3, 64, 64)))
    check(backend, [picture()])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda head: head.renamed({name: f"no {name}" for name in head.tensors}), "reads the output 'no "),
        (lambda head: replace(head, class_channels=4), "which has only"),
    ],
)
def test_a_spec_of_another_model_is_refused_and_nothing_leaks(simulated_gpu, device, change, message):
    before, spec = live(simulated_gpu), small_model().spec
    engine = engine_of(fixed(small_model(), 1, (160, 160)), device)
    with pytest.raises(ModelError, match=message):
        GpuBackend(engine, replace(spec, head=change(spec.head)), True)
    assert live(simulated_gpu) == before


def test_engines_that_cannot_run_are_refused(simulated_gpu, device, monkeypatch):
    with pytest.raises(ModelError, match=r"TensorRT refused the engine.*Magic tag"):
        Engine(b"not a plan", device)
    proto = fixed(small_model(), 1, (160, 160))
    with monkeypatch.context() as patch:
        packed = simulated_gpu.tensorrt.TensorFormat.CHW4
        patch.setattr(simulated_gpu.tensorrt.ICudaEngine, "get_tensor_format", lambda *_: packed)
        with pytest.raises(ModelError, match="packed format"):
            engine_of(proto, device)
    proto.graph.input.append(helper.make_tensor_value_info("scale", TensorProto.FLOAT, [1, 2]))
    with pytest.raises(ModelError, match=r"scale float32 \(1, 2\); a detector takes one"):
        engine_of(proto, device)


def test_running_out_of_memory_is_explained_and_survived(simulated_gpu, device):
    counters, before = simulated_gpu.controls, live(simulated_gpu)
    counters.memory_limit_mb = counters.live_bytes // 2**20 + 2
    with pytest.raises(SetupError, match="out of memory"):
        gpu_backend(device, small_model(), batch=4)
    assert live(simulated_gpu) == before
    counters.memory_limit_mb = 0
    backend = gpu_backend(device, small_model())
    counters.memory_limit_mb = counters.live_bytes // 2**20 + 1
    with pytest.raises(SetupError, match="out of memory"):
        backend.detect([picture(4000, 6000)], DEFAULT)
    counters.memory_limit_mb = 0
    check(backend, [picture(seed=seed) for seed in range(4)])


def test_an_interrupted_submission_leaves_the_backend_usable(device, monkeypatch):
    backend = gpu_backend(device, small_model())

    def interrupt(*_):
        raise KeyboardInterrupt

    for owner, step in ((Context, "enqueue"), (launcher.Launcher, "launch")):
        with monkeypatch.context() as patch:
            patch.setattr(owner, step, interrupt)
            for _ in range(backend.depth):
                with pytest.raises(KeyboardInterrupt):
                    backend.detect([picture(50, 160)], DEFAULT)
        # Larger frames replace the buffers that the interrupted work was to read.
        height = 300 if step == "enqueue" else 1000
        check(backend, [picture(height, height, seed) for seed in range(4)])
        backend = gpu_backend(device, small_model())


@pytest.mark.parametrize("ending", ["close", "device", "garbage"])
def test_everything_is_released(simulated_gpu, ending):
    before, device = live(simulated_gpu), Device()
    backends = [gpu_backend(device, small_model())]
    backends[0].submit([picture(seed=seed) for seed in range(8)], DEFAULT)
    assert live(simulated_gpu) > before
    release = {"close": lambda: backends[0].close(), "device": device.close, "garbage": backends.clear}[
        ending
    ]
    with ThreadPoolExecutor(1) as pool:
        pool.submit(release).result()
    assert live(simulated_gpu) == before


def test_an_engine_closed_at_once_leaves_no_work_behind(simulated_gpu, device):
    engine_of(fixed(small_model(), 1, (160, 160)), device).close()
    assert not simulated_gpu.take_violations()


def test_eight_threads_on_one_detector_while_it_is_closed(device):
    detector = Detector(small_model_path(), precision="fp32")
    assert device.name in detector.backend
    frames = [picture(100 + 20 * number, 160, number) for number in range(8)]
    expected = [Reference(small_model())(frame, detector.settings) for frame in frames]
    warmed = threading.Barrier(9, timeout=120)

    def camera(number):
        assert_same(detector(frames[number]), expected[number])
        warmed.wait()
        with pytest.raises(InputError, match="closed"):
            while True:
                assert_same(detector(frames[number]), expected[number])

    with ThreadPoolExecutor(8) as pool:
        cameras = pool.map(camera, range(8))
        try:
            warmed.wait()
        finally:
            detector.close()
        assert len(list(cameras)) == 8
