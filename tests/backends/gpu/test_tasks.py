"""Keypoints, masks, rotated boxes and tiles on the GPU, against the NumPy path."""

from contextlib import closing

import pytest

from edge_yolo import Detector, Frame, InputError
from edge_yolo.backends.gpu.cuda import selection
from edge_yolo.backends.gpu.launcher import Launcher
from edge_yolo.core.settings import Settings
from edge_yolo.models.layouts.hints import Hints
from edge_yolo.models.prepare import prepare
from edge_yolo.ops.tiles import views_of
from tests.backends.backends import Reference, gpu_backend, picture
from tests.backends.gpu.cuda.kernel_bench import DeviceArray
from tests.matching import assert_same_shapes
from tests.task_exports import KINDS, save_task_export


def model_of(kind, tmp_path, **options):
    return prepare(save_task_export(tmp_path / "m.onnx", kind, **options), Hints()).model()


@pytest.mark.parametrize("kind", KINDS)
def test_every_rule_in_a_batch_as_max_det_grows(device, tmp_path, kind):
    model = model_of(kind, tmp_path)
    frames, reference = [picture(150, 300), picture(100, 200, 1), picture(200, 120, 2)], Reference(model)
    with closing(gpu_backend(device, model, batch=2)) as backend:
        runs = [
            (settings, backend.detect(frames, settings))
            for settings in (
                Settings(conf=0.1, max_det=9),
                Settings(conf=0.2, iou=0.5, multi_label=True),
                Settings(conf=0.1, max_det=9),
            )
        ]
        assert [len(found) for found in backend.detect(frames, Settings(conf=1))] == [0, 0, 0]
    for settings, results in runs:  # read only now, when the GPU's buffers have been reused and freed
        for frame, found in zip(frames, results, strict=True):
            assert_same_shapes(found, reference(frame, settings))


@pytest.mark.parametrize(("max_det", "on_host"), [(4, 0), (300, 1)])
def test_masks_are_mixed_on_the_gpu_until_the_prototypes_are_less(
    device, tmp_path, monkeypatch, max_det, on_host
):
    calls, mix = [], selection.mask_logits
    monkeypatch.setattr(selection, "mask_logits", lambda *arguments: calls.append(1) or mix(*arguments))
    model, settings = model_of("seg8", tmp_path), Settings(conf=0.05, max_det=max_det)
    with closing(gpu_backend(device, model)) as backend:
        assert_same_shapes(backend.detect([picture()], settings)[0], Reference(model)(picture(), settings))
    assert len(calls) == on_host


@pytest.mark.parametrize("kind", ["seg8", "obb8"])
def test_tiles_come_from_one_upload_in_one_batch(simulated_gpu, tmp_path, monkeypatch, kind):
    path, frames = save_task_export(tmp_path / "m.onnx", kind), [picture(181, 301, seed) for seed in range(2)]
    with Detector(path, backend="cpu", tile=128, fit=False) as cpu:
        expected = cpu(frames)
    with Detector(path, backend="tensorrt", precision="fp32", tile=128) as gpu:
        for found, wanted in zip(gpu(frames * 2), expected * 2, strict=True):
            assert_same_shapes(found, wanted)
        counts, launch = [], Launcher.launch
        monkeypatch.setattr(Launcher, "launch", lambda *args: counts.append(args[2]) or launch(*args))
        controls = simulated_gpu.controls
        uploaded, allocations = controls.bytes_uploaded, controls.allocations
        gpu(frames[0])
        assert controls.bytes_uploaded - uploaded < 1.02 * frames[0].planes[0].nbytes
        assert controls.allocations == allocations
    assert counts == [len(views_of((181, 301), 128))] == [7]


def test_tiles_of_nv12_on_the_host_and_on_the_gpu(device, tmp_path):
    planes = picture(181, 301).planes[0][..., 0].copy(), picture(91, 151, 1).planes[0][..., :2].copy()
    path = save_task_export(tmp_path / "m.onnx", "pose8")
    with Detector(path, backend="cpu", tile=128, fit=False) as cpu:
        expected = cpu(Frame(planes, "nv12"))
    with Detector(path, backend="tensorrt", precision="fp32", tile=128, batch=2) as gpu:
        for given in (planes, tuple(DeviceArray(device, plane) for plane in planes)):
            assert_same_shapes(gpu(Frame(given, "nv12")), expected)
    with pytest.raises(InputError, match="closed"):
        gpu(Frame(planes, "nv12"))
