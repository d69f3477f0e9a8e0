import numpy as np
import onnx
import pytest
from onnx import TensorProto
from onnx.reference import ReferenceEvaluator

from edge_yolo.building.precision.half import halved
from edge_yolo.building.precision.ranges import element_types
from edge_yolo.models.onnx.network import Network
from edge_yolo.models.onnx.session import open_session
from tests.arm import ON_ARM
from tests.building.precision.precisions import (
    amplify,
    error,
    heads,
    in_fp16,
    model_in,
    nodes_of,
    pictures,
    shapes_of,
)
from tests.exports import WIDTH, save_export

# On x86, ONNX Runtime computes FP16 layers in FP32. On Arm its convolutions round every partial sum to FP16,
# which makes these errors 2.5 times as large.
MOST_ERROR = 0.01 if ON_ARM else 0.005


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("yolov5", {"opset": 11}),
        ("yolox", {"opset": 12, "constant_nodes": True}),
        ("yolov8", {"opset": 13, "resize_by_size": True}),
        ("yolov8", {"opset": 18, "attention": "area"}),
        ("yolo26", {"opset": 20, "attention": "whole"}),
    ],
)
def test_the_whole_trunk_is_fp16_and_keeps_its_free_shape(tmp_path, family, options):
    model = model_in(save_export(tmp_path / "m.onnx", family, **options))
    before = model.to_bytes()
    half, out_of_range = in_fp16(model)
    types, network = element_types(Network(half.proto)), Network(half.proto)
    assert {types[name] for name in network.pixel_dependent} == {TensorProto.FLOAT16}
    assert not out_of_range
    assert error(half, model, pictures(model, size=(64, 160), batch=2)[0]) < MOST_ERROR
    assert (
        half.proto.graph.input[0].type.tensor_type.shape == model.proto.graph.input[0].type.tensor_type.shape
    )
    assert model.to_bytes() == before


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_layers_that_overflow_stay_fp32(tmp_path):
    """onnx's own evaluator computes in true FP16, which ONNX Runtime on x86 does not."""
    model = model_in(amplify(save_export(tmp_path / "m.onnx", "yolov5", size=(64, 64)), 2, 1e5))
    (picture,) = pictures(model, 1)

    def in_true_fp16(half):
        values = ReferenceEvaluator(half.proto).run(None, {"images": picture.astype(np.float16)})
        return np.concatenate([head.ravel() for head in values])

    half, out_of_range = in_fp16(model)
    assert out_of_range == ["amplifier", "attenuator"]
    np.testing.assert_allclose(in_true_fp16(half), heads(model, picture), atol=0.05)


@pytest.mark.skipif(not ON_ARM, reason="only on Arm does ONNX Runtime compute in FP16")
def test_the_pass_prevents_an_overflow_in_real_fp16_arithmetic(tmp_path):
    gain = [1] + [1e4] * (WIDTH - 1)  # one channel is spared, so that the weights alone give no sign
    model = model_in(amplify(save_export(tmp_path / "m.onnx", "yolov5", size=(64, 64)), 2, gain))
    (picture,) = pictures(model, 1)
    expected = heads(model, picture)

    def error_of(half):
        """Only an optimised session makes every convolution FP16."""
        values = open_session(half.to_bytes()).run(None, {"images": picture.astype(np.float16)})
        return np.sqrt(np.mean((np.concatenate(values, axis=None) - expected) ** 2)) / expected.std()

    assert error_of(in_fp16(model).model) < MOST_ERROR
    assert np.isnan(error_of(halved(model, {}, shapes_of(model)).model))


@pytest.mark.parametrize(("peak", "stays"), [(16000, False), (17000, True), (np.inf, True)])
def test_a_quarter_of_the_limit_is_the_most_that_is_trusted(tmp_path, peak, stays):
    model = model_in(amplify(save_export(tmp_path / "m.onnx"), 2, 1))
    assert (
        halved(model, {"amplified": peak}, shapes_of(model)).out_of_range
        == ["amplifier", "attenuator"] * stays
    )


def test_weights_too_large_or_too_small_stay_fp32(tmp_path):
    model = model_in(amplify(save_export(tmp_path / "m.onnx"), 2, 1e-7))
    half, out_of_range = in_fp16(model)
    assert out_of_range == ["amplifier", "attenuator"]
    assert error(half, model) < MOST_ERROR


def test_a_tail_that_is_kept_stays_fp32(tmp_path):
    half = in_fp16(model_in(save_export(tmp_path / "m.onnx", "yolov5", ending="odd"))).model
    onnx.checker.check_model(half.proto, full_check=True)
    types = element_types(Network(half.proto))
    assert {types[node.output[0]] for node in nodes_of(half, "Conv")} == {TensorProto.FLOAT16}
    tail = Network(half.proto).downstream(node.output[0] for node in nodes_of(half, "Cast"))
    assert {types[name] for name in tail} == {TensorProto.FLOAT}
    assert {node.output[0] for node in nodes_of(half, "Reshape")} <= tail
