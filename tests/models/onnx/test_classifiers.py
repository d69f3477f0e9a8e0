"""Classifiers, against their own files run whole on pictures prepared as their trainers prepare them."""

import json

import numpy as np
import pytest
import yaml

from edge_yolo import Detector, InputError, ModelError
from tests.backends.backends import picture
from tests.classifiers import MEAN, STD, TIMM, ULTRALYTICS, own_outputs, save_classifier
from tests.exports import save_export

PICTURES = [picture(*size, seed).bgr() for seed, size in enumerate([(120, 160), (300, 90), (20, 31)])]


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum()


def assert_best_five(detector, expected, tolerance=1e-3):
    for found, scores in zip(detector(PICTURES), map(expected, PICTURES), strict=True):
        assert (len(found), found.capped) == (0, False)
        assert [each.class_id for each in found.classes] == np.argsort(-scores)[:5].tolist()
        assert [each.confidence for each in found.classes] == pytest.approx(
            np.sort(scores)[:-6:-1], abs=tolerance
        )


def spec_file(folder, keys):
    (folder / "spec.yaml").write_text(yaml.safe_dump(keys))
    return folder / "spec.yaml"


@pytest.mark.parametrize(
    ("ending", "finish"),
    [
        (None, softmax),
        ("LogSoftmax", np.exp),
        *((end, np.array) for end in ("Softmax", "Sigmoid", "spelt out")),
    ],
)
def test_any_ending_gives_the_best_five(tmp_path, ending, finish):
    path = save_classifier(tmp_path / "model.onnx", ending)
    with Detector(path, spec=spec_file(tmp_path, TIMM), backend="cpu") as detector:
        assert_best_five(detector, lambda bgr: finish(own_outputs(path, bgr, **TIMM)))
        assert detector.spec.input.batchable
        assert not any("assumed" in notice for notice in detector.spec.notices)


def test_a_gpu_gives_the_same_in_batches(gpu, tmp_path):
    path = save_classifier(tmp_path / "model.onnx")
    with Detector(path, spec=spec_file(tmp_path, TIMM), precision="fp32", batch=2) as detector:
        assert detector.runtime.on_gpu
        assert_best_five(detector, lambda bgr: softmax(own_outputs(path, bgr, **TIMM)))


def test_an_ultralytics_export_needs_no_spec(tmp_path):
    names = {number: f"kind {number}" for number in range(12)}
    path = save_classifier(tmp_path / "model.onnx", "Softmax", ULTRALYTICS | {"names": names})
    with Detector(path, backend="cpu") as detector:
        assert_best_five(detector, lambda bgr: own_outputs(path, bgr))
        best = detector(PICTURES[0]).classes[0]
        assert best.label == f"kind {best.class_id}"
        assert detector(PICTURES[0], max_det=1).classes == (best,)
        assert detector(PICTURES[0], conf=best.confidence).classes == ()


@pytest.mark.parametrize("where", ["metadata", "config.json"])
def test_the_preprocessing_may_come_from(tmp_path, where):
    path = save_classifier(tmp_path / "model.onnx", metadata=TIMM if where == "metadata" else None)
    config = {
        "architecture": "resnet18",
        "pretrained_cfg": {"crop_mode": "center", "pool_size": [7, 7], **TIMM},
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    with Detector(path, spec=None if where == "metadata" else tmp_path / where, backend="cpu") as detector:
        assert_best_five(detector, lambda bgr: softmax(own_outputs(path, bgr, **TIMM)))


def test_a_mean_is_never_guessed_and_a_crop_only_aloud(tmp_path, edge_yolo):
    path = save_classifier(tmp_path / "model.onnx")
    refused = edge_yolo("inspect", path)
    assert refused.status == 2
    assert "does not say how it takes its pixels" in refused.err
    spec = spec_file(tmp_path, {"mean": MEAN, "std": STD})
    for _ in ("prepared now", "from the cache"):
        assert "centre crop and bilinear resizing assumed" in edge_yolo("inspect", path, "--spec", spec).err


def test_what_inspect_prints_is_a_spec(tmp_path, edge_yolo):
    path = save_classifier(tmp_path / "model.onnx")
    facts = yaml.safe_load(edge_yolo("inspect", path, "--spec", spec_file(tmp_path, TIMM)).out)
    assert facts.items() >= {"task": "classify", "classes": 12, "resize": "crop", **TIMM}.items()
    again = yaml.safe_load(edge_yolo("inspect", path, "--spec", spec_file(tmp_path, facts)).out)
    assert again | {"evidence": None} == facts | {"evidence": None}


def test_a_spec_that_does_not_suit_the_model_is_refused(tmp_path):
    detector, classifier = save_export(tmp_path / "boxes.onnx"), save_classifier(tmp_path / "model.onnx")
    with pytest.raises(ModelError, match="one row of scores"):
        Detector(detector, spec=spec_file(tmp_path, {"task": "classify"}))
    with pytest.raises(InputError, match="only a classifier takes a centre crop"):
        Detector(detector, spec=spec_file(tmp_path, {"resize": "crop"}))
    with pytest.raises(InputError, match="a centre crop needs"):
        Detector(classifier, spec=spec_file(tmp_path, TIMM | {"interpolation": "opencv"}))
