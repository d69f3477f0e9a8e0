"""A classifier goes through the detectors' builds, and their check compares its classes."""

import cv2
import numpy as np
import pytest
from onnx import numpy_helper

import edge_yolo
from edge_yolo.backends.gpu.engine.shape_profile import Profile
from edge_yolo.building.check.images import check_frames
from edge_yolo.building.check.verdict import SelfCheck
from edge_yolo.models.layouts.hints import Hints
from edge_yolo.models.prepare import prepare
from tests.backends.backends import picture
from tests.building.builds import assert_real_engine, manifest_of
from tests.classifiers import ULTRALYTICS, own_outputs, save_classifier


@pytest.fixture
def classifier(tmp_path):
    return save_classifier(tmp_path / "model.onnx", "Softmax", ULTRALYTICS)


def test_a_real_engine(rtx, classifier):
    engine = edge_yolo.build(classifier, batch=4)
    assert_real_engine(engine, "fp16")
    assert manifest_of(engine)["check"]["classifier"]


@pytest.mark.parametrize("how", [{}, {"onnx_only": True}, {"precision": "int8", "calib": "seen.png"}])
def test_what_is_built_carries_its_preprocessing(simulated_gpu, classifier, caplog, monkeypatch, how):
    caplog.set_level("INFO")
    monkeypatch.chdir(classifier.parent)
    cv2.imwrite("seen.png", bgr := picture(90, 200).bgr())
    with edge_yolo.Detector(edge_yolo.build(classifier, **how)) as detector:
        found, expected = detector(bgr).classes, own_outputs(classifier, bgr)
    assert found[0].class_id == expected.argmax()
    assert [each.confidence for each in found] == pytest.approx(
        [expected[each.class_id] for each in found], abs=0.03
    )
    assert "classes matched, 0 lost" in caplog.text


def test_a_build_whose_classes_are_mixed_up_fails(classifier):
    prepared = prepare(classifier, Hints())
    spec, broken = prepared.spec, prepared.model()
    profile, frames = Profile.choose(spec.input, True, 1), check_frames(None, spec.input)
    check = SelfCheck.of(prepared.onnx, spec, profile, frames, "model")
    assert check.check_onnx(broken, "fp32").score_shift == 0
    (last,) = (tensor for tensor in broken.proto.graph.initializer if tensor.dims == [8, 12])
    last.CopyFrom(numpy_helper.from_array(np.roll(numpy_helper.to_array(last), 1, axis=1), last.name))
    with pytest.raises(edge_yolo.CheckError, match="scores shift by"):
        check.check_onnx(broken, "fp32")


def test_the_plugin_is_refused(simulated_gpu, classifier):
    with pytest.raises(edge_yolo.InputError, match="'classify' model"):
        edge_yolo.build(classifier, post="plugin")
