"""`doctor --self-test`: the demo model in every precision and post stage, on this machine's own hardware."""

import tempfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from edge_yolo.backends.gpu.availability import gpu_is_expected, open_device
from edge_yolo.backends.gpu.engine.plugin import find_headers
from edge_yolo.building.check.images import built_in_scenes
from edge_yolo.building.engine import make_engine, make_onnx
from edge_yolo.building.recipe import POST_STAGES, PRECISIONS, Recipe
from edge_yolo.core.errors import CheckError, EdgeYoloError, SetupError, one_line
from edge_yolo.detector import open_backend
from edge_yolo.doctor.installation import Finding
from edge_yolo.models.layouts.hints import Hints
from edge_yolo.models.prepare import prepare
from edge_yolo.ops.nms import pairwise_iou

_SCENES = 4
_LEAST_RECALL = 0.8


def self_test() -> Iterator[Finding]:
    """With no GPU, each precision runs on the CPU instead, and the finding's name says so."""
    on_gpu = gpu_is_expected()
    for post in POST_STAGES if on_gpu else ("kernel",):
        if post == "plugin":
            try:
                find_headers()
            except SetupError as error:  # pip's TensorRT has none, and the default needs none
                yield Finding("plugin", "absent", str(error))
                continue
        for precision in PRECISIONS:
            name = f"{precision} {post if on_gpu else 'on the CPU'}"
            try:
                yield Finding(name, "ok", _build_and_run(Recipe(precision, post), on_gpu))
            except EdgeYoloError as error:
                yield Finding(name, "problem", one_line(error))


def _build_and_run(recipe: Recipe, on_gpu: bool) -> str:
    prepared = prepare("demo", Hints())
    with tempfile.TemporaryDirectory() as folder:
        if on_gpu:
            path = Path(folder, "demo.engine")
            report = make_engine(prepared, "demo", recipe, open_device(), path).check
        else:
            path = Path(folder, "demo.onnx")
            report = make_onnx(prepared, "demo", recipe, path)
        found = total = 0
        with closing(open_backend(path, Hints(), backend="tensorrt" if on_gpu else "cpu")) as backend:
            for frame, truth in built_in_scenes(_SCENES):
                (seen,) = backend.detect([frame], backend.spec.defaults)
                hits = (pairwise_iou(truth.xyxy, seen.xyxy) > 0.5) & (
                    truth.class_id[:, None] == seen.class_id
                )
                found, total = found + int(hits.any(axis=1).sum()), total + len(truth)
    outcome = f"found {found} of {total} known objects; {report}"
    if found < total * _LEAST_RECALL:
        raise CheckError(outcome)
    return outcome
