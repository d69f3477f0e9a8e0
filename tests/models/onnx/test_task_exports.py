"""Pose, segmentation and rotated-box exports, against their own tails run whole."""

import cv2
import numpy as np
import pytest

from edge_yolo import Detector, InputError
from edge_yolo.backends.cpu.rewrites import plan_for_cpu
from edge_yolo.core.options import Options
from edge_yolo.inspection import describe, describe_as_yaml
from edge_yolo.models.layouts.hints import Hints, gather_hints
from edge_yolo.models.onnx.uncut import TAIL_KEPT
from edge_yolo.models.prepare import prepare
from tests.backends.backends import picture
from tests.matching import assert_same_shapes, partners, pooled_iou, rows_of
from tests.reference import shapes
from tests.task_exports import KINDS, SIZE, own_table, save_task_export

FRAME = picture(*SIZE).planes[0]
EVERYTHING = {"backend": "cpu", "conf": 0.3, "iou": 1.0, "max_det": 30000, "multi_label": False}


def assert_as_its_own_table(found, path, kind, classes=2, values=3):
    boxes, scores, extras, maps = own_table(path, kind, FRAME, classes)
    chosen = scores.max(axis=1) > 0.3
    boxes, scores, extras = boxes[chosen], scores[chosen], extras[chosen]
    corners = np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2])
    is_rotated = kind.startswith("obb")
    places = boxes if is_rotated else corners.clip(0, SIZE[::-1] * 2)
    theirs, ours = np.column_stack([places, scores.max(axis=1), scores.argmax(axis=1)]), rows_of(found)
    if is_rotated:
        ours[:, :4] = found.xywhr[:, :4]
    if maps is not None:
        masks = np.array([shapes.mask(maps, *pair, SIZE) for pair in zip(extras, corners, strict=True)])
        theirs, masks = (array[masks.any(axis=(1, 2))] for array in (theirs, masks))
    assert len(ours) == len(theirs) >= 3
    order = partners(ours, theirs)
    np.testing.assert_allclose(ours[order], theirs, atol=0.02)
    if maps is not None:
        assert pooled_iou(found.mask[order], masks) > 0.999
    elif is_rotated:
        np.testing.assert_allclose(found.xywhr[order, 4], extras[:, 0], atol=1e-4)
    else:
        points = np.ones_like(found.keypoints)
        points[..., :values] = extras.reshape(len(extras), -1, values)
        np.testing.assert_allclose(found.keypoints[order], points.clip(0, (*SIZE[::-1], 1)), atol=0.01)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((kind, {}) for kind in KINDS),
        ("pose8", {"points": (3, 2)}),  # six channels, as are two points of three
        ("pose8", {"points": (2, 3), "classes": 6}),
        ("pose26", {"points": (2, 2), "classes": 4}),  # all three branches have four channels
        ("seg26", {"weights": 4, "classes": 4}),
        ("obb26", {"classes": 1}),  # the shapes of YOLOX
        ("face5", {"classes": 1}),
        ("pose7", {"points": (17, 3), "classes": 1}),
    ],
    ids=str,
)
def test_a_file_with_no_metadata_gives_what_its_tail_gives(tmp_path, kind, options):
    path = save_task_export(tmp_path / "m.onnx", kind, **options)
    values = options.get("points", (5, 2 if kind == "face5" else 3))[1]
    with Detector(path, **EVERYTHING) as detector:
        assert (detector.spec.input.multiple, detector.spec.input.batchable) == (32, True)
        assert_as_its_own_table(detector(FRAME), path, kind, options.get("classes", 2), values)


@pytest.mark.parametrize(
    ("kind", "options", "defaults"),
    [
        ("pose8", {"ending": "nms"}, (True, 0.3, 0.5, 50)),
        ("seg8", {"ending": "nms"}, (True, 0.3, 0.5, 50)),
        ("pose26", {"ending": "top_k"}, (False, 0.25, 0.7, 50)),
        ("seg26", {"ending": "top_k"}, (False, 0.25, 0.7, 50)),
        ("obb26", {"ending": "rows"}, (False, 0.25, 0.7, 40)),
        ("obb8", {"ending": "rotated_nms"}, (True, 0.3, 0.6, 25)),
        ("seg8", {"batch": 2}, (True, 0.25, 0.7, 300)),
    ],
    ids=str,
)
def test_a_built_in_selection_is_cut_and_leaves_its_thresholds(tmp_path, kind, options, defaults):
    with Detector(save_task_export(tmp_path / "m.onnx", kind, **options), backend="cpu") as detector:
        spec, found = detector.spec, detector(FRAME, conf=0.3, iou=1.0, max_det=30000)
    assert (spec.head.nms, spec.defaults.conf, spec.defaults.iou, spec.defaults.max_det) == defaults
    assert not spec.defaults.agnostic
    assert_as_its_own_table(found, save_task_export(tmp_path / "plain.onnx", kind), kind)


@pytest.mark.parametrize(
    ("kind", "metadata"), [("pose8", {"task": "pose", "kpt_shape": "[5, 3]"}), ("obb8", {"task": "obb"})]
)
def test_an_unknown_rule_keeps_its_tail_if_the_task_is_stated_and_is_refused_if_not(tmp_path, kind, metadata):
    path = save_task_export(tmp_path / "m.onnx", kind, ending="odd")
    with pytest.raises(InputError, match="'task:' and 'kpt_shape:'"):
        prepare(path, Hints())
    (spec := tmp_path / "spec.yaml").write_text("".join(f"{key}: {text}\n" for key, text in metadata.items()))
    stated = save_task_export(tmp_path / "stated.onnx", kind, ending="odd", metadata=metadata)
    for detector in (Detector(path, spec=spec, **EVERYTHING), Detector(stated, **EVERYTHING)):
        with detector:
            assert TAIL_KEPT in detector.spec.evidence
            assert_as_its_own_table(detector(FRAME), path, kind)


def test_raw_heads_of_a_task_are_refused_by_name(tmp_path):
    path = save_task_export(tmp_path / "m.onnx", "obb26", ending="raw", metadata={"task": "obb"})
    with pytest.raises(InputError, match=r"m\.onnx.*'obb' model.*decode tail"):
        prepare(path, Hints())


def test_inspect_names_the_task_in_a_spec_that_reads_back(tmp_path):
    path, spec = save_task_export(tmp_path / "m.onnx", "pose26"), tmp_path / "spec.yaml"
    facts = describe(path, Hints())
    assert (facts["task"], facts["kpt_shape"]) == ("pose", [5, 3])
    spec.write_text(describe_as_yaml(facts))
    assert describe(path, gather_hints(Options(spec=spec))) == facts
    for wrong, message in (({"task": "obb"}, "task is pose"), ({"kpt_shape": (3, 2)}, "kpt_shape")):
        with pytest.raises(InputError, match=message):
            prepare(path, Hints(**wrong))


@pytest.mark.parametrize("kind", ["pose8", "seg8", "obb8", "seg5"])
def test_a_fitted_frame_of_twice_the_size_has_twice_the_coordinates(tmp_path, kind):
    small = picture(64, 128).planes[0]
    large = cv2.resize(small, None, fx=2, fy=2, interpolation=cv2.INTER_NEAREST)
    path = save_task_export(tmp_path / "m.onnx", kind)
    with (
        Detector(path, backend="cpu") as fitted,
        Detector(path, backend="cpu", imgsz="64x128", fit=False) as exact,
    ):
        found, expected = fitted(large), exact(small)
        assert_same_shapes(fitted(small), expected)
    np.testing.assert_allclose(found.xyxy, expected.xyxy * 2, atol=1e-3)
    if found.masks is not None:
        assert pooled_iou(found.mask, expected.mask.repeat(2, axis=1).repeat(2, axis=2)) > 0.9
    elif found.xywhr is not None:
        np.testing.assert_allclose(found.xywhr, expected.xywhr * (2, 2, 2, 2, 1), atol=1e-3)
    else:
        np.testing.assert_allclose(found.keypoints, expected.keypoints * (2, 2, 1), atol=1e-3)


@pytest.mark.parametrize(("kind", "counts"), [("pose8", [3, 3]), ("seg8", [3, 3]), ("obb8", [6, 0])])
def test_extra_branches_run_late_on_the_cpu(tmp_path, kind, counts):
    plan = plan_for_cpu(prepare(save_task_export(tmp_path / "m.onnx", kind), Hints()).model())
    assert [len(stage.branches) if stage else 0 for stage in (plan.for_candidates, plan.for_kept)] == counts


@pytest.mark.parametrize("kind", ["pose8", "seg8", "obb8"])
def test_a_frame_with_nothing_in_it_has_empty_fields(tmp_path, kind):
    with Detector(save_task_export(tmp_path / "m.onnx", kind), backend="cpu", conf=1) as detector:
        found = detector(FRAME)
    field, shape = {"pose8": ("keypoints", (5, 3)), "seg8": ("mask", SIZE), "obb8": ("xywhr", (5,))}[kind]
    assert getattr(found, field).shape == (0, *shape)
    assert (found.draw(FRAME) == FRAME).all()
