"""Stock cfgs against the boxes that Darknet itself recorded for them."""

import hashlib
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

from edge_yolo import Detector
from edge_yolo.models.darknet.cfg import read_cfg, resize_rule
from edge_yolo.models.darknet.convert import convert
from edge_yolo.models.darknet.network import Network
from edge_yolo.models.layouts.hints import Hints
from tests.matching import overlap, rows_of, unmatched
from tests.real_data import real

LIGHT = ["yolo-fastest-1.1", "yoloface-500k", "yolov2-tiny", "yolov3-tiny", "yolov4-tiny"]
HEAVY = ["yolov1-tiny", "yolov1", "yolov2", "yolov3", "yolo9000"]


def recorded(name):
    return json.loads(real(f"darknet/expected/{name}.json").read_text())


def rows_in(result, case):
    limits = (case["width"], case["height"]) * 2
    rows = []
    for row in result.get("after_plain_iou_nms", result["after_nms"]):
        centre, size = np.array([row["cx"], row["cy"]]), np.array([row["w"], row["h"]])
        rows.append(
            [*np.clip([*(centre - size / 2), *(centre + size / 2)], 0, limits), row["score"], row["class_id"]]
        )
    return rows


@pytest.fixture(scope="module", params=LIGHT + [pytest.param(name, marks=pytest.mark.slow) for name in HEAVY])
def stock(request, tmp_path_factory):
    """The record, and a copy of its cfg with the weights beside it."""
    record, folder = recorded(request.param), tmp_path_factory.mktemp("stock")
    cfg, weights = folder / f"{request.param}.cfg", folder / f"{request.param}.weights"
    shutil.copyfile(real(f"darknet/{record['cfg']}"), cfg)
    (folder / "data").symlink_to(real("darknet/cfg/data"))
    if record["weights"]["trained"]:
        shutil.copyfile(real(f"darknet/{record['weights']['source']}"), weights)
    else:
        subprocess.run([sys.executable, real("darknet/make_weights.py"), cfg, weights], check=True)
    assert hashlib.sha256(weights.read_bytes()).hexdigest() == record["weights"]["sha256"]
    yield record, cfg
    shutil.rmtree(folder)


@pytest.mark.parametrize("backend", ["cpu", "tensorrt"])
def test_boxes_match_darknets(stock, backend, request):
    if backend == "tensorrt":
        request.getfixturevalue("simulated_gpu")
    record, cfg = stock
    (case,) = (case for case in record["cases"] if case["resize"] == "none")
    for result in case["results"]:
        model = cfg
        if result["mode"] == "coco9k_map":
            model = cfg.with_suffix(".onnx")
            mapped = convert(cfg, cfg.with_suffix(".weights"), Hints(), cfg.parent / "data/coco9k.map")
            model.write_bytes(mapped.to_bytes())
        with Detector(
            model, backend=backend, precision="fp32" if backend == "tensorrt" else None
        ) as detector:
            assert detector.settings.iou == result["nms_threshold"]
            image = real(f"darknet/{case['image']}")
            found = detector(image, conf=result["threshold"], hier=result.get("hier_threshold"))
        assert unmatched(rows_of(found), rows_in(result, case), 0.1, 2e-4) == ([], [])


@pytest.mark.parametrize("resize", ["stretch", "letterbox"])
def test_the_dog_the_bicycle_and_the_car(resize):
    (case,) = (case for case in recorded("yolo-fastest-1.1")["cases"] if case["resize"] == resize)
    expected = rows_in(case["results"][0], case)
    cfg, names = real("darknet/cfg/yolo-fastest-1.1.cfg"), real("darknet/cfg/data/coco.names")
    with Detector(cfg, backend="cpu", resize=resize, names=names, conf=0.1) as detector:
        found = detector(real("darknet/images/dog.png"))
    for label, class_id in (("dog", 16), ("bicycle", 1), ("car", 2)):
        darknets = next(row for row in expected if row[5] == class_id)
        assert overlap(found.xyxy[found.labels.index(label)], darknets) >= 0.9


@pytest.mark.parametrize(
    ("name", "weight_bytes", "multiple", "resize"),
    [
        ("yolov1", 789_312_972, None, "stretch"),
        ("yolov2", 203_934_244, 32, "letterbox"),
        ("yolo9000", 195_230_004, 32, "letterbox"),
        ("yolov3", 248_007_028, 32, "letterbox"),
        ("yolov3-spp", 252_209_524, 32, "letterbox"),
        ("yolov4-tiny", 24_251_256, 32, "stretch"),
    ],
)
def test_stock_cfgs_need_as_many_weights_as_were_published(name, weight_bytes, multiple, resize):
    sections = read_cfg(real(f"darknet/cfg/{name}.cfg"))
    network = Network(sections)
    assert 4 * sum(layer.parameter_count for layer in network.layers) == weight_bytes
    assert (network.multiple, resize_rule(sections, None)[0]) == (multiple, resize)
