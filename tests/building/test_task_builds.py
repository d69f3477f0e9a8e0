"""Engines for pose, masks and rotated boxes: real builds, the self-check, and other tools' engines."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import edge_yolo
from edge_yolo import CheckError, Detector, InputError
from edge_yolo.backends.gpu.cuda import selection
from edge_yolo.backends.gpu.cuda.selection import ExtraResults
from edge_yolo.backends.gpu.engine.shape_profile import Profile
from edge_yolo.building.precision import convert
from edge_yolo.building.recipe import Recipe
from edge_yolo.media.images import write_image
from edge_yolo.models.layouts.hints import Hints
from edge_yolo.models.model import Model
from edge_yolo.models.onnx.network import Network
from edge_yolo.models.prepare import prepare
from tests.backends.backends import picture
from tests.building.builds import assert_real_engine, manifest_of, trtexec
from tests.matching import assert_same_shapes
from tests.real_data import real
from tests.task_exports import SIZE, save_task_export

TASKS = {"pose8": "pose", "seg8": "segment", "obb8": "obb"}


@pytest.fixture
def photos(tmp_path):
    for seed in range(4):
        write_image(tmp_path / "photos" / f"{seed}.png", picture(*SIZE, seed).planes[0])
    return tmp_path / "photos"


@pytest.mark.parametrize("task", ["pose", "seg", "obb"])
def test_real_exports_build_into_real_engines(rtx, tmp_path, task):
    engine = edge_yolo.build(real(f"models/untrained_yolo11_{task}.onnx"), tmp_path)
    assert_real_engine(engine, "fp16")


@pytest.mark.parametrize("precision", ["fp16", "int8"])
@pytest.mark.parametrize("kind", TASKS)
def test_a_checked_engine_gives_what_its_onnx_does(simulated_gpu, tmp_path, photos, kind, precision):
    path, frame = save_task_export(tmp_path / "m.onnx", kind), picture(128, 256)
    options = {"precision": precision, "calib" if precision == "int8" else "check": photos}
    written = edge_yolo.build(path, onnx_only=True, **options)
    engine = edge_yolo.build(written, check=photos)
    assert manifest_of(engine)["precision"] == precision
    with Detector(engine, max_det=12) as gpu, Detector(written, backend="cpu", max_det=12) as cpu:
        assert_same_shapes(gpu(frame), cpu(frame), px=0.2, mask_iou=0.98, score=0.005)


@pytest.mark.parametrize(("kind", "part"), [*((kind, "extra") for kind in TASKS), ("seg8", "prototypes")])
def test_the_check_sees_a_fault_in_the_extra_channels_alone(tmp_path, photos, kind, part):
    prepared = prepare(save_task_export(tmp_path / "m.onnx", kind), Hints())
    profile = Profile.choose(prepared.spec.input, True, 1)
    model, check = convert.converted(prepared, Recipe("fp32", check=photos), profile)
    check.check_onnx(model, "fp32")
    head, broken = model.spec.head, Network(model.copy_proto())
    node = broken.producer[head.prototypes.tensor if part == "prototypes" else head.levels[0].extra.tensor]
    weights = broken.initializers[
        (node if node.op_type == "Conv" else broken.producer[node.input[0]]).input[1]
    ]
    weights.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(weights) * np.float32(1.5), weights.name))
    with pytest.raises(CheckError, match="raw heads are off"):
        check.check_onnx(Model(broken.proto, model.spec), "fp32")


@pytest.mark.parametrize(("kind", "shapes"), [("pose8", "keypoints"), ("seg8", "masks"), ("obb8", "angles")])
def test_the_check_sees_a_faulty_kernel(simulated_gpu, tmp_path, photos, monkeypatch, kind, shapes):
    def added_to(self, *arguments):
        self._values.array[:] = self._values.array + np.pi if kind != "seg8" else -self._values.array
        return ExtraResults.added_to(self, *arguments)

    monkeypatch.setattr(selection, "ExtraResults", type("Faulty", (ExtraResults,), {"added_to": added_to}))
    with pytest.raises(CheckError, match=f"other {shapes}"):
        edge_yolo.build(save_task_export(tmp_path / "m.onnx", kind), precision="fp32", check=photos)
    assert not (tmp_path / "m.engine").exists()


@pytest.mark.parametrize("kind", TASKS)
def test_the_plugin_is_refused_by_name(simulated_gpu, tmp_path, kind):
    path = save_task_export(tmp_path / "m.onnx", kind)
    for attempt in (edge_yolo.build, Detector):
        with pytest.raises(InputError, match=f"m.onnx: --post plugin .* '{TASKS[kind]}' model"):
            attempt(path, post="plugin")


@pytest.mark.parametrize("ending", ["decoded", "rows"])
@pytest.mark.parametrize("kind", TASKS)
def test_ultralytics_engines_run_with_their_metadata(simulated_gpu, tmp_path, kind, ending):
    path, frame = save_task_export(tmp_path / "m.onnx", kind, ending=ending), picture(150, 300)
    metadata = {
        "task": TASKS[kind],
        "names": {"0": "a", "1": "b"},
        "kpt_shape": [5, 3],
        "end2end": ending == "rows",
    }
    with (
        Detector(trtexec(simulated_gpu.tensorrt, path, metadata)) as engine,
        Detector(path, backend="cpu", fit=False) as cpu,
    ):
        assert_same_shapes(engine(frame), cpu(frame))


@pytest.mark.parametrize(
    ("kind", "spec"), [("pose8", "kpt_shape: [5, 3]"), ("pose7", "kpt_shape: [5, 3]"), ("obb8", "task: obb")]
)
def test_an_engine_with_no_metadata_needs_its_task_stated(simulated_gpu, tmp_path, kind, spec):
    path, frame = save_task_export(tmp_path / "m.onnx", kind), picture(150, 300)
    plain = trtexec(simulated_gpu.tensorrt, path)
    with pytest.raises(InputError, match=r"m\.engine.*'task:' and 'kpt_shape:'"):
        Detector(plain)
    (tmp_path / "spec.yaml").write_text(spec)
    with (
        Detector(plain, spec=tmp_path / "spec.yaml") as engine,
        Detector(path, backend="cpu", fit=False) as cpu,
    ):
        assert_same_shapes(engine(frame), cpu(frame))


def test_an_angle_that_stays_between_0_and_1_is_no_class(simulated_gpu, model, tmp_path):
    proto = onnx.load(model)
    table = proto.graph.output[0]
    proto.graph.initializer.append(numpy_helper.from_array(np.full((1, 1, 252), 0.7, np.float32), "angle"))
    proto.graph.node.append(onnx.helper.make_node("Concat", [table.name, "angle"], ["turned"], axis=1))
    table.name = "turned"
    onnx.save(proto, model)
    plain = trtexec(simulated_gpu.tensorrt, model)
    with pytest.raises(InputError, match="'task:'"):
        Detector(plain)
    (tmp_path / "spec.yaml").write_text("task: detect")
    for said in ({"names": list("abcd")}, {"spec": tmp_path / "spec.yaml"}):
        with Detector(plain, **said) as detector:
            assert detector.spec.head.label_count == 4
