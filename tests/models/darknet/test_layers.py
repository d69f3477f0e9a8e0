"""Converted models against Darknet's layers written as loops."""

import struct

import numpy as np
import onnx
import pytest

from edge_yolo import Detector
from edge_yolo.models.darknet.convert import convert
from edge_yolo.models.layouts.hints import Hints
from edge_yolo.models.onnx.session import open_session
from tests.matching import rows_of, unmatched
from tests.models.darknet import models
from tests.models.darknet.models import MODELS, SIZE, conv, detection, pool, region, route, yolo
from tests.reference.darknet import ACTIVATIONS
from tests.reference.nms import candidates, nms


def picture(size=SIZE, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (*size, 3), np.uint8)


def assert_finds_the_reference_boxes(found, layers, bgr, iou=0.45, hier=0.5):
    rows = np.array(nms(candidates(models.reference_boxes(layers, bgr, hier), 0.25, True), iou))
    rows[:, :4] = rows[:, :4].clip(0, bgr.shape[1::-1] * 2)
    assert unmatched(rows_of(found), rows, 0.01, 1e-5) == ([], [])


@pytest.mark.parametrize("backend", ["cpu", "tensorrt"])
@pytest.mark.parametrize("name", MODELS)
def test_each_type_of_head(name, backend, tmp_path, request):
    if backend == "tensorrt":
        request.getfixturevalue("simulated_gpu")
    pictures = [picture(seed=0), picture(seed=1)]
    precision = "fp32" if backend == "tensorrt" else None
    with Detector(models.write(name, tmp_path), backend=backend, precision=precision, batch=2) as detector:
        for found, bgr in zip(detector(pictures), pictures, strict=True):
            assert_finds_the_reference_boxes(found, MODELS[name], bgr, 0.4 if name == "v1" else 0.45)


@pytest.mark.parametrize("name", ["v2", "v3"])
def test_one_set_of_weights_runs_at_other_sizes(name, tmp_path):
    cfg = models.write(name, tmp_path)
    with Detector(cfg, backend="cpu", imgsz="112x48", max_det=1000) as detector:
        assert_finds_the_reference_boxes(detector(picture((112, 48))), MODELS[name], picture((112, 48)))
    with Detector(cfg, backend="cpu", imgsz=128, max_det=1000) as detector:  # fitted, it needs no padding
        assert_finds_the_reference_boxes(detector(picture((48, 128))), MODELS[name], picture((48, 128)))


def test_the_tree_is_walked_as_far_as_hier_allows(tmp_path):
    with Detector(models.write("tree", tmp_path), backend="cpu") as detector:
        found = detector(picture(), hier=0.01)
        assert_finds_the_reference_boxes(found, MODELS["tree"], picture(), hier=0.01)
        assert set(found.labels).isdisjoint({"animal", "vehicle"})


def test_sizes_without_roots_and_unequal_anchor_counts(tmp_path):
    flat = [conv(4, stride=2), pool(4, 4), *detection(sqrt=0)]
    uneven = [conv(4, stride=2), pool(4, 4), *yolo(3), route(1), ("upsample", {"stride": 2}), *yolo(0, 1, 2)]
    for name, layers, iou in (("flat", flat, 0.4), ("uneven", uneven, 0.45)):
        with Detector(models.write(name, tmp_path, layers), backend="cpu", max_det=3000) as detector:
            assert_finds_the_reference_boxes(detector(picture()), layers, picture(), iou)


def shortcut(*sources, **options):
    return "shortcut", {"from": sources, **options}


CROP = {"crop_height": 9, "crop_width": 14, "flip": 1, "saturation": 1.5}
SMALL = (12, 20)
LAYERS = {
    **{name: [conv(6, activation="linear"), conv(4, 1, activation=name)] * 2 for name in ACTIVATIONS},
    "default activation": [("convolutional", {"filters": 4, "size": 3})],
    "padding": [
        ("convolutional", {"filters": 4, "size": 5, "stride": 3, "padding": 1, "activation": "leaky"})
    ],
    "pad beats padding": [conv(4, 3, padding=4)],
    "even kernel": [conv(4, 2)],
    "depthwise": [conv(6), conv(12, groups=6)],
    "crop": [("crop", CROP), conv(4)],
    "crop, noadjust": [("crop", {**CROP, "noadjust": 1}), conv(4)],
    "odd pooling": [conv(4, activation="linear"), pool(), pool(), pool(), pool(2, 1), pool(5, 1)],
    "unpadded pooling": [("maxpool", {"size": 3, "stride": 2, "padding": 0})],
    "reorg": [conv(8), ("reorg", {"stride": 2})],
    "reorg by 4": [conv(16), ("reorg", {"stride": 4})],
    "upsample by 3": [pool(4, 4), ("upsample", {"stride": 3})],
    "route groups": [conv(6), conv(3), route(0, 1, groups=3, group_id=2)],
    "narrower shortcut": [conv(2), conv(5), shortcut(-2, activation="leaky")],
    "wider and larger shortcut": [conv(6), conv(4, stride=2), shortcut(0)],
    "several shortcuts": [conv(4), conv(4), conv(4), shortcut(-2, -3)],
    "local": [pool(), ("local", {"filters": 3, "size": 3, "stride": 2, "pad": 1, "activation": "leaky"})],
    "unpadded local": [pool(), ("local", {"filters": 3, "size": 2, "stride": 1, "activation": "linear"})],
    "normalised connected": [("connected", {"output": 9, "batch_normalize": 1, "activation": "leaky"})],
}


def raw_output(cfg, images):
    model = convert(cfg, cfg.with_suffix(".weights"), Hints())
    onnx.checker.check_model(model.proto, full_check=True)
    return open_session(model.to_bytes(), threads=1).run(None, {"images": images})[0]


def assert_same_raw_output(cfg, layers, seen=lambda image: image):
    images = np.random.default_rng(0).uniform(0, 8, (2, 3, *SMALL)).astype(np.float32)  # enough to pass relu6
    for found, image in zip(raw_output(cfg, images), images, strict=True):
        expected = models.run_reference(layers, seen(image))[0][-1]
        np.testing.assert_allclose(found.ravel(), expected.ravel(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", LAYERS)
def test_layer(name, tmp_path):
    layers = LAYERS[name] + region()
    assert_same_raw_output(models.write("model", tmp_path, layers, SMALL), layers)


def test_v1_with_a_softmax(tmp_path):
    layers = [pool(), *detection(softmax=1)]
    assert_same_raw_output(models.write("model", tmp_path, layers, SMALL), layers)


def test_a_grey_network_sees_luma(tmp_path):
    layers = [conv(4), *region()]
    cfg = models.write("model", tmp_path, layers, SMALL, channels=1)
    assert_same_raw_output(cfg, layers, lambda rgb: 0.299 * rgb[:1] + 0.587 * rgb[1:2] + 0.114 * rgb[2:])


@pytest.mark.parametrize(
    ("header", "transposed"),
    [
        (struct.pack("<3iq", 0, 2, 5, 2**40), False),
        (struct.pack("<3iq", 1, 0, 0, 7), False),
        (struct.pack("<4i", 10**9, 0, 0, 7), True),
        (struct.pack("<3iq", 0, 10**9, 0, 7), True),
    ],
    ids=["0.2", "1.0", "earliest", "earliest with a wide count"],
)
def test_every_form_of_weights_file(header, transposed, tmp_path):
    layers = detection()
    cfg = models.write("model", tmp_path, layers, SMALL)
    values = np.frombuffer(cfg.with_suffix(".weights").read_bytes(), "<f4", offset=16)
    bias, matrix = np.split(values, [layers[0][1]["output"]])
    matrix = matrix.reshape(len(bias), -1)
    cfg.with_suffix(".weights").write_bytes(
        header + bias.tobytes() + (matrix.T if transposed else matrix).tobytes()
    )
    assert_same_raw_output(cfg, layers)
