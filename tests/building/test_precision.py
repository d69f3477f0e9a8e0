import weakref

import cv2
import numpy as np
import onnx
import pytest

import edge_yolo
from edge_yolo.backends.gpu.engine.builder import build_plan
from edge_yolo.backends.gpu.engine.shape_profile import Profile
from edge_yolo.building.check import compare
from edge_yolo.building.check.verdict import SelfCheck
from edge_yolo.building.precision import convert
from edge_yolo.building.precision.convert import precision_of
from edge_yolo.core.errors import CheckError, InputError
from edge_yolo.core.frame import Frame
from edge_yolo.models.onnx.network import Network, float_tensor
from tests.building.builds import manifest_of
from tests.building.precision.precisions import (
    QUANTISERS,
    amplify,
    in_int8,
    model_in,
    nodes_of,
    quantise_with_onnxruntime,
)
from tests.exports import WIDTH, Graph, save_export, save_graph
from tests.real_data import real


@pytest.fixture
def calib(tmp_path):
    folder, random = tmp_path / "calib", np.random.default_rng(0)
    folder.mkdir()
    for index in range(6):
        cv2.imwrite(str(folder / f"{index}.png"), random.integers(0, 256, (96, 128, 3), np.uint8))
    return folder


def shallow(folder):
    """Random layers amplify rounding, so it takes few of them to bear INT8 as a trained network does."""
    g = Graph(17)
    x = g.block(g.block(g.block("0", 3, 2, gain=4), stride=2), stride=2)
    rows = g.turn(g.op("Reshape", g.conv(x, WIDTH, 7, gain=0.5), [1, 1, 7, 12, 16]), 0, 1, 3, 4, 2)
    (folder / "spec.yaml").write_text("family: yolov5\nanchors: [[4, 4]]\n")
    path = save_graph(folder / "raw.onnx", g, float_tensor("0", [1, 3, 96, 128]), [rows])
    return edge_yolo.build(path, precision="fp32", onnx_only=True, spec=folder / "spec.yaml")


def built(path, **options):
    return model_in(edge_yolo.build(path, onnx_only=True, **options))


def test_int8_leaves_nothing_out_where_nothing_falls_short(tmp_path, calib):
    model = shallow(tmp_path)
    small = built(model, precision="int8", calib=calib)
    assert "3 of 4 convolutions" in " ".join(small.spec.evidence)
    assert "sensitive" not in " ".join(small.spec.evidence)
    assert small.spec.input == model_in(model).spec.input


@pytest.mark.parametrize("own_qdq", [False, True])
def test_int8_builds_from_an_export_that_leaves_kernel_shape_out(simulated_gpu, tmp_path, calib, own_qdq):
    """As torch's dynamo exporter does."""
    path = quantise_with_onnxruntime(shallow(tmp_path), "symmetric") if own_qdq else shallow(tmp_path)
    proto = onnx.load(path)
    for node in proto.graph.node:
        kept = [item for item in node.attribute if (node.op_type, item.name) != ("Conv", "kernel_shape")]
        node.ClearField("attribute")
        node.attribute.extend(kept)
    onnx.save(proto, path)
    options = {} if own_qdq else {"precision": "int8", "calib": calib}
    assert manifest_of(edge_yolo.build(path, **options))["precision"] == "int8"


def test_the_sensitive_layer_is_found_left_in_float_and_named(tmp_path, calib, caplog):
    small = built(amplify(shallow(tmp_path), 2, [300] + [1] * (WIDTH - 1)), precision="int8", calib=calib)
    note = "The most sensitive layers stay float, worst first: attenuator."
    assert note in small.spec.evidence and note in caplog.text
    layer = next(node for node in nodes_of(small, "Conv") if node.name == "attenuator")
    assert Network(small.proto).constant(layer.input[1]).dtype == np.float16


def test_calibration_on_the_wrong_pictures_fails_and_writes_nothing(model, calib, tmp_path):
    cv2.imwrite(str(tmp_path / "black.png"), np.zeros((96, 128, 3), np.uint8))
    with pytest.raises(CheckError, match=r"strays too far.*--precision fp16"):
        built(model, precision="int8", calib=tmp_path / "black.png", check=calib)
    assert not list(tmp_path.glob("*.int8.onnx"))


def test_calibration_uses_the_models_own_preprocessing(tmp_path, calib, monkeypatch):
    """YOLOX takes 0 to 255, and the others 0 to 1."""
    monkeypatch.setattr(convert, "_is_close", lambda _: True)  # so that the first layer is not spared
    for family, top in (("yolox", 255), ("yolov5", 1)):
        small = built(save_export(tmp_path / "m.onnx", family, strides=(8,)), precision="int8", calib=calib)
        first = next(node for node in nodes_of(small, "QuantizeLinear") if node.input[0] == "images")
        assert Network(small.proto).constant(first.input[1]) * 127 == pytest.approx(top, rel=0.01)


def test_a_long_video_is_thinned_and_its_frames_are_not_held(tmp_path):
    original, alive = model_in(shallow(tmp_path)), weakref.WeakValueDictionary()

    def video(count):
        for index in range(count):
            alive[index] = pixels = np.random.default_rng(index).integers(0, 256, (32, 128, 3), np.uint8)
            assert len(alive) <= 2
            yield Frame.from_array(pixels)

    profile = Profile.choose(original.spec.input, True, 1)
    check = SelfCheck.of(original.to_bytes(), original.spec, profile, list(video(2)), "m")
    alive.clear()
    small = convert.with_precision(original, "int8", video(1024), check)
    assert "calibrated on 512 pictures" in " ".join(small.spec.evidence)


def test_an_overflowing_layer_is_named_and_the_build_passes(model):
    half = built(amplify(model, 2, 1e5))
    assert half.spec.evidence[-1] == "FP16 cannot hold the values of amplifier, attenuator, which stay FP32."


def test_a_file_from_onnx_only_builds_as_it_is_or_says_why_not(model, calib):
    path = edge_yolo.build(model, onnx_only=True)
    assert built(path).to_bytes() == path.read_bytes()
    with pytest.raises(InputError, match="prepared in FP16 already"):
        built(path, precision="int8", calib=calib)


@pytest.mark.parametrize("how", QUANTISERS)
def test_quantised_files_build_with_no_flags(rtx, model, tmp_path, how):
    path = quantise_with_onnxruntime(shallow(tmp_path) if how == "symmetric" else model, how)
    manifest = manifest_of(edge_yolo.build(path))
    assert manifest["precision"] == ("int8" if how == "symmetric" else "fp16")


def test_own_qdq_that_would_fail_the_check_give_way_to_floats(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(compare, "_INT8_LIMITS", compare._INT8_LIMITS._replace(head_error=0))
    path = quantise_with_onnxruntime(shallow(tmp_path), "symmetric")
    assert precision_of(built(path)) == "fp16"
    assert "too coarse" in caplog.text


def test_recovered_floats_are_quantised_again_only_with_real_pictures(tmp_path, calib):
    path = quantise_with_onnxruntime(shallow(tmp_path), "unsigned")
    with pytest.raises(InputError, match="--calib"):
        built(path, precision="int8")
    assert precision_of(built(path, precision="int8", calib=calib)) == "int8"
    assert precision_of(built(path, precision="fp32")) == "fp32"


def test_a_recovery_that_gives_another_model_is_refused(model, monkeypatch, tmp_path):
    other = model_in(save_export(tmp_path / "other.onnx", seed=1))
    monkeypatch.setattr(convert, "dequantised", lambda _: other)
    with pytest.raises(CheckError, match="float export"):
        built(quantise_with_onnxruntime(model, "dynamic"))


def test_int8_builds_a_real_engine(rtx, tmp_path, calib):
    assert (
        manifest_of(edge_yolo.build(shallow(tmp_path), precision="int8", calib=calib, batch=2))["precision"]
        == "int8"
    )


@pytest.mark.parametrize("name", ["yolov5n", "yolo26n"])
def test_tensorrt_takes_real_models_in_int8(rtx, name):
    small = in_int8(model_in(real(f"models/{name}.onnx"), imgsz=160))
    plan = build_plan(small.to_bytes(), Profile.choose(small.spec.input, True, 2), "int8", None).plan
    assert len(plan) > sum(len(tensor.raw_data) for tensor in small.proto.graph.initializer) / 2


@pytest.mark.parametrize("name", ["yolov8n_int8", "custom_face_yolo11n_qdq"])
def test_users_quantised_files_build(rtx, name, tmp_path):
    picture = real("coco/images/000000397133.jpg")
    engine = edge_yolo.build(real(f"models/{name}.onnx"), tmp_path, check=picture, imgsz=320)
    assert "turned back into floats" in " ".join(manifest_of(engine)["spec"]["evidence"])


def test_other_pictures_under_the_same_names_calibrate_afresh(tmp_path, calib):
    model = shallow(tmp_path)

    def input_limit():
        small = built(model, precision="int8", calib=calib)
        first = next(node for node in nodes_of(small, "QuantizeLinear") if node.input[0] == "images")
        return Network(small.proto).constant(first.input[1]) * 127

    assert input_limit() == pytest.approx(1, rel=0.01)
    for path in calib.iterdir():
        cv2.imwrite(str(path), cv2.imread(str(path)) // 2)
    assert input_limit() == pytest.approx(127 / 255, rel=0.01)
