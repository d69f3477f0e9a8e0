"""Small models, pictures, and backends for them."""

import functools
import tempfile
from contextlib import closing
from pathlib import Path

import cv2
import numpy as np

from edge_yolo.backends.gpu.backend import GpuBackend
from edge_yolo.backends.gpu.engine.builder import build_plan
from edge_yolo.backends.gpu.engine.execution import Engine
from edge_yolo.backends.gpu.engine.shape_profile import Profile
from edge_yolo.building.tensorrt_graph import fixed
from edge_yolo.core.frame import Frame
from edge_yolo.core.settings import Settings
from edge_yolo.models.layouts.hints import Hints
from edge_yolo.models.onnx.session import open_session
from edge_yolo.models.prepare import prepare
from edge_yolo.ops.geometry import fitted_size
from edge_yolo.ops.letterbox import letterbox
from edge_yolo.ops.select import select
from tests.backends.gpu.cuda.kernel_bench import DeviceArray
from tests.exports import save_export
from tests.matching import rows_of, unmatched


@functools.cache
def small_model_folder():
    return tempfile.TemporaryDirectory()


@functools.cache
def small_model_path(family="yolov5"):
    return save_export(Path(small_model_folder().name, f"{family}.onnx"), family, size=(160, 160))


@functools.cache
def small_model(family="yolov5"):
    return prepare(small_model_path(family), Hints()).model()


def picture(height=120, width=160, seed=0):
    """Smooth blobs, so that no two cells score alike."""
    blobs = np.random.default_rng(seed).integers(0, 256, (12, 12, 3), np.uint8)
    return Frame.from_array(cv2.resize(blobs, (width, height), interpolation=cv2.INTER_CUBIC))


def gpu_backend(device, model, fit=True, batch=1):
    profile = Profile.choose(model.spec.input, fit, batch)
    onnx = fixed(model, 1 if batch == 1 else None, profile.only_size).SerializeToString()
    return GpuBackend(Engine(build_plan(onnx, profile, "fp32", device).plan, device), model.spec, bool(fit))


class Reference:
    """The plain route: one frame at a time, through ops and ONNX Runtime."""

    def __init__(self, model):
        self._spec, self._session = model.spec, open_session(model.to_bytes(), threads=1)

    def __call__(self, frame, settings, size=None):
        spec = self._spec
        size = size or fitted_size(spec.input, frame.size)
        tensor, placement = letterbox(frame, spec.input, size)
        head = spec.head.resized(*size) if spec.input.multiple else spec.head
        outputs = dict(zip(head.tensors, self._session.run(head.tensors, {"images": tensor}), strict=True))
        return select(head, outputs, settings).in_source(placement, spec.labels, settings)


def assert_same(found, expected, box_px=0.01, score=1e-5, borderline=0.0):
    """`borderline` is the share of boxes that may differ, for networks that round in another order."""
    new, lost = unmatched(rows_of(found), rows_of(expected), box_px, score)
    assert max(len(new), len(lost)) <= borderline * len(expected), (new, lost)
    assert (np.diff(found.confidence) <= 0).all()
    assert (found.overflowed, found.capped) == (expected.overflowed, expected.capped)


def check_graph_replay(device):
    """A graph is captured, and gives the same boxes for a frame on the host and on the device."""
    with closing(gpu_backend(device, small_model())) as backend:
        for seed in range(3 * backend.depth):
            frame = picture(seed=seed)
            on_device = Frame.from_array(DeviceArray(device, frame.planes[0]))
            assert_same(*backend.detect([frame, on_device], Settings()))
        assert backend.uses_graphs
