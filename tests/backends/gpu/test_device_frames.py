"""Frames that other libraries have already put on the GPU."""

from types import SimpleNamespace

import numpy as np
import pytest

from edge_yolo import Detector
from edge_yolo.backends.gpu.cuda.device import call, pycuda
from edge_yolo.core.errors import InputError
from edge_yolo.core.frame import Frame
from edge_yolo.core.settings import Settings
from tests.backends.backends import (
    Reference,
    assert_same,
    check_graph_replay,
    gpu_backend,
    picture,
    small_model,
    small_model_path,
)
from tests.backends.gpu.cuda.kernel_bench import DeviceArray

DEFAULT = Settings()


def test_a_graph_is_captured_and_replays_host_and_device_frames_alike(device):
    check_graph_replay(device)


def test_device_frames_are_read_in_place_once_they_are_written(device):
    backend, reference = gpu_backend(device, small_model()), Reference(small_model())
    frames = [picture(seed=seed) for seed in range(8)]
    # Each array's only reference is the submitted frame's.
    pending = [
        backend.submit([Frame.from_array(DeviceArray(device, frame.planes[0]))], DEFAULT) for frame in frames
    ]
    for work, frame in zip(pending, frames, strict=True):
        assert_same(work.collect()[0], reference(frame, DEFAULT))


def test_an_interface_that_names_no_stream_waits_for_the_default_one(device):
    backend, frame = gpu_backend(device, small_model()), picture()
    array = DeviceArray(device, np.zeros_like(frame.planes[0]))
    interface = array.__cuda_array_interface__
    with device.current():
        array.stream.wait()
        pycuda().memcpy_htod_async(interface["data"][0], frame.planes[0])
    del interface["stream"]
    assert_same(
        backend.detect([Frame.from_array(array)], DEFAULT)[0], Reference(small_model())(frame, DEFAULT)
    )


def test_a_torch_tensor_is_waited_for_on_the_stream_that_writes_it(device):
    backend, frame = gpu_backend(device, small_model()), picture()
    array = DeviceArray(device, frame.planes[0])
    del array.__cuda_array_interface__["stream"]

    def export(*, stream):
        with device.current():
            call("cuEventRecord", array.stream._marker, array.stream.handle)
            call("cuStreamWaitEvent", stream, array.stream._marker, 0)

    array.__dlpack__ = export
    (found,) = backend.detect([Frame.from_array(array)], DEFAULT)
    assert_same(found, Reference(small_model())(frame, DEFAULT))


@pytest.mark.parametrize(
    "view", [lambda base: base, lambda base: base[100:9:-1, 5:, ::-1]], ids=["all", "odd"]
)
def test_a_stream_survives_a_decoder_that_reuses_its_surface(device, view):
    pictures = [picture(seed=seed).planes[0] for seed in range(12)]
    surface, reference = DeviceArray(device, pictures[0], view), Reference(small_model())

    def decoder():
        for pixels in pictures:
            surface.overwrite(pixels)
            yield surface

    with Detector(small_model_path(), precision="fp32") as detector:
        for result, pixels in zip(detector.stream(decoder()), pictures, strict=True):
            assert_same(result.detections, reference(Frame.from_array(view(pixels)), detector.settings))


def test_a_frame_from_another_context_is_refused(device):
    backend, context = gpu_backend(device, small_model()), pycuda().Device(0).make_context()
    try:
        memory = pycuda().mem_alloc(8 * 8 * 3)
        interface = {"version": 3, "shape": (8, 8, 3), "typestr": "|u1", "data": (int(memory), False)}
        with pytest.raises(InputError, match="autoprimaryctx"):
            backend.detect([Frame.from_array(SimpleNamespace(__cuda_array_interface__=interface))], DEFAULT)
        assert_same(backend.detect([picture()], DEFAULT)[0], Reference(small_model())(picture(), DEFAULT))
        memory.free()
    finally:
        context.detach()
