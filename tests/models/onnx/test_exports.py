"""Generated exports, against what each file itself gives when it is run whole."""

import cv2
import numpy as np
import onnx
import onnxruntime
import pytest

from edge_yolo import Detector, ModelError
from edge_yolo.models.layouts.hints import Hints
from edge_yolo.models.prepare import prepare
from tests.exports import ANCHORS, Graph, save_export, save_graph
from tests.matching import rows_of, unmatched
from tests.reference.families import v1_interleaved

EVERYTHING = {"backend": "cpu", "conf": 0.2, "iou": 1.0, "max_det": 30000, "multi_label": True}


def picture(size, seed=0):
    return cv2.resize(np.random.default_rng(seed).integers(0, 256, (24, 32, 3), np.uint8), size[::-1])


def run_whole(path, frame, family):
    session = onnxruntime.InferenceSession(path)
    (taken,) = session.get_inputs()
    pixels = frame if family == "yolox" else frame[..., ::-1] / 255
    return session.run(
        None, {taken.name: np.tile(pixels.transpose(2, 0, 1), (taken.shape[0], 1, 1, 1)).astype("f4")}
    )


def as_rows(centre_size, scores, class_ids, size):
    corners = np.hstack(
        [centre_size[:, :2] - centre_size[:, 2:] / 2, centre_size[:, :2] + centre_size[:, 2:] / 2]
    )
    return np.column_stack([np.clip(corners, 0, size[::-1] * 2), scores, class_ids])


def own_pairs(path, frame, family, strides=(8, 16, 32)):
    """Every (box, class) above 0.2 in the file's own output."""
    size, table = frame.shape[:2], run_whole(path, frame, family)[0][0]
    if family in ("yolov8", "yolo26"):
        boxes, scores = table.T[:, :4], table.T[:, 4:]
    else:
        boxes, scores = table[:, :4], table[:, 5:] * table[:, 4:5]
    if family == "yolox":
        cells = np.array(
            [(x, y, s) for s in strides for y in range(size[0] // s) for x in range(size[1] // s)]
        )
        boxes = np.hstack([boxes[:, :2] + cells[:, :2], np.exp(boxes[:, 2:])]) * cells[:, 2:]
    box, class_id = np.nonzero(scores > 0.2)
    return as_rows(boxes[box], scores[box, class_id], class_id, size)


def assert_same(found, expected):
    assert len(expected) >= 3
    assert unmatched(rows_of(found), expected, 0.02, 1e-4) == ([], [])


VARIANTS = [
    {},
    {"classes": 1},
    {"classes": 2, "size": (160, 96), "opset": 11},
    {"classes": 4, "strides": (16, 32), "opset": 20},
    {"strides": (8, 16, 32, 64), "size": (128, 192), "constant_nodes": True},
    {"strides": (4, 8, 16), "batch": 2, "opset": 13},
]


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
@pytest.mark.parametrize("family", ["yolov5", "yolox", "yolov8", "yolo26"])
def test_cut_network_gives_the_files_own_boxes(tmp_path, family, variant):
    path = save_export(tmp_path / "m.onnx", family, **variant)
    frame, strides = picture(variant.get("size", (96, 128))), variant.get("strides", (8, 16, 32))
    with Detector(path, **EVERYTHING) as detector:
        assert_same(detector(frame), own_pairs(path, frame, family, strides))
    assert detector.spec.input.multiple == strides[-1]
    assert detector.spec.input.batchable
    assert detector.spec.head.class_channels == variant.get("classes", 3)


def test_as_many_classes_as_box_channels(tmp_path):
    path, frame = save_export(tmp_path / "m.onnx", classes=64, size=(64, 64)), picture((64, 64))
    with Detector(path, **EVERYTHING) as detector:
        assert_same(detector(frame), own_pairs(path, frame, "yolov8"))


@pytest.mark.parametrize("family", ["yolov2", "yolov3", "yolov4", "yolov5"])
def test_anchors_and_rules_are_measured_from_the_tail(tmp_path, family):
    path, frame = save_export(tmp_path / "m.onnx", family), picture((96, 128))
    with Detector(path, **EVERYTHING) as detector:
        assert_same(detector(frame), own_pairs(path, frame, family))
    assert detector.spec.family == family
    assert [np.ravel(level.anchors_px).tolist() for level in detector.spec.head.levels] == ANCHORS[:3]


@pytest.mark.parametrize("family", ["yolov5", "yolov8"])
@pytest.mark.parametrize("ending", ["nms", "agnostic_nms"])
def test_a_built_in_nms_leaves_its_settings_as_defaults(tmp_path, family, ending):
    path, frame = save_export(tmp_path / "m.onnx", family, ending=ending), picture((96, 128))
    boxes, scores, labels = (values[0] for values in run_whole(path, frame, family))
    with Detector(path, backend="cpu") as detector:
        assert_same(detector(frame), as_rows(boxes, scores, labels, (96, 128)))
    settings = detector.settings
    assert (settings.conf, settings.iou, settings.max_det) == (0.3, 0.5, 50)
    assert settings.agnostic == (ending == "agnostic_nms")


def test_efficient_nms_is_cut_though_nothing_here_can_run_it(tmp_path):
    frame = picture((96, 128))
    with (
        Detector(save_export(tmp_path / "a.onnx", "yolov5", ending="efficient_nms"), backend="cpu") as plugin,
        Detector(save_export(tmp_path / "b.onnx", "yolov5", ending="nms"), backend="cpu") as plain,
    ):
        assert_same(plugin(frame), rows_of(plain(frame)))


def test_a_top_k_head_runs_no_nms(tmp_path):
    path, frame = save_export(tmp_path / "m.onnx", "yolo26", ending="top_k"), picture((96, 128))
    boxes, scores, labels = (values[0] for values in run_whole(path, frame, "yolo26"))
    with Detector(path, backend="cpu", conf=0, iou=0) as detector:
        assert_same(detector(frame), as_rows(boxes, scores, labels, (96, 128)))


@pytest.mark.parametrize(
    "baked",
    [
        {"attention": "whole"},
        {"attention": "area", "batch": 2},
        {"resize_by_size": True},
        {"attention": "whole", "constant_nodes": True},
    ],
    ids=str,
)
def test_a_fitted_static_export_equals_an_export_at_that_size(tmp_path, baked):
    square = save_export(tmp_path / "square.onnx", size=(256, 256), **baked)
    with Detector(square, **EVERYTHING) as detector:
        for size in [(160, 256), (256, 96)]:
            native, frame = save_export(tmp_path / "native.onnx", size=size, **baked), picture(size)
            assert_same(detector(frame), own_pairs(native, frame, "yolov8"))
    assert detector.spec.input.batchable


@pytest.mark.parametrize("batch", [1, 2])
def test_a_network_tied_to_its_size_is_not_fitted(tmp_path, batch):
    path, frame = save_export(tmp_path / "m.onnx", attention="positions", batch=batch), picture((96, 128))
    with Detector(path, **EVERYTHING) as detector:
        assert_same(detector(frame), own_pairs(path, frame, "yolov8"))
        assert len(detector(picture((30, 128))))
    with pytest.raises(ValueError, match="runs only at 96x128"):
        Detector(path, backend="cpu", imgsz=64)


def test_an_fp16_export_runs_widened(tmp_path):
    frame = picture((96, 128))
    expected = own_pairs(save_export(tmp_path / "full.onnx", "yolov5"), frame, "yolov5")
    with Detector(
        save_export(tmp_path / "half.onnx", "yolov5", half=True), **EVERYTHING | {"conf": 0.1}
    ) as half:
        assert unmatched(rows_of(half(frame)), expected, 1, 0.005)[1] == []
    assert len(expected) > 10


@pytest.mark.parametrize(("family", "batch"), [("yolov5", 1), ("yolov8", 1), ("yolov8", 2)])
def test_a_tail_that_we_cannot_reproduce_is_kept_and_announced(tmp_path, caplog, family, batch):
    path, frame = save_export(tmp_path / "m.onnx", family, ending="odd", batch=batch), picture((96, 128))
    with Detector(path, **EVERYTHING) as detector:
        assert_same(detector(frame), own_pairs(path, frame, family))
    assert "so it is kept" in caplog.text


def test_a_dynamic_export_that_stays_whole_takes_imgsz_before_its_metadatas(tmp_path):
    g = Graph(17)
    pools = [g.op("AveragePool", "0", kernel_shape=[s, s], strides=[s, s]) for s in (8, 16, 32)]
    cells = g.join([g.op("Reshape", pool, [1, 3, -1]) for pool in pools], 2)
    taken = onnx.helper.make_tensor_value_info("0", onnx.TensorProto.FLOAT, [1, 3, "height", "width"])
    path = save_graph(tmp_path / "m.onnx", g, taken, [g.join([cells, cells], 1)], {"imgsz": "[96, 128]"})
    for imgsz, size, boxes in ((None, (96, 128), 252), ((64, 64), (64, 64), 84)):
        spec = prepare(path, Hints(family="yolox", imgsz=imgsz)).spec
        assert (spec.input.size, spec.head.box_count) == (size, boxes)


def test_raw_heads_need_anchors_and_say_so(tmp_path):
    with pytest.raises(ModelError, match=r"m\.onnx.*carry no anchors.*--spec"):
        prepare(save_export(tmp_path / "m.onnx", "yolov5", ending="raw"), Hints())


@pytest.mark.parametrize(
    ("family", "spec"),
    [
        ("yolov5", f"nc: 3\ndepth_multiple: 0.33\nanchors: {ANCHORS[:3]}\nbackbone: []"),
        ("yolov5", "anchors: yolov5"),
        ("yolov3", "anchors: yolov3"),
        ("yolov4", f"family: yolov4\nanchors: {ANCHORS[:3]}"),
        ("yolov2", f"family: yolov2\nanchors: {ANCHORS[:3]}"),
        ("yolov8", "family: yolov8"),
    ],
)
def test_raw_heads_with_a_spec_equal_the_decoded_export(tmp_path, family, spec):
    (tmp_path / "spec.yaml").write_text(spec)
    raw, frame = save_export(tmp_path / "raw.onnx", family, ending="raw"), picture((96, 128))
    with Detector(raw, spec=tmp_path / "spec.yaml", **EVERYTHING) as detector:
        assert_same(detector(frame), own_pairs(save_export(tmp_path / "m.onnx", family), frame, family))


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (f"anchors: {ANCHORS[:3]}", "Add 'family:'"),
        (f"nc: 80\nanchors: {ANCHORS[:3]}", "it has 3 classes, but the spec says 80"),
        (f"nc: 3\nanchors: {ANCHORS[:2]}", "anchors a level"),
        ("nc: 3\nanchors: [[1, 2, 3, 4], [1, 2, 3, 4], [1, 2, 3, 4]]", "classes"),
        ("family: yolo99\nanchors: yolov5", "use one of"),
    ],
)
def test_a_spec_that_does_not_fit_is_refused(tmp_path, spec, message):
    (tmp_path / "spec.yaml").write_text(spec)
    with pytest.raises(ValueError, match=message):
        Detector(save_export(tmp_path / "m.onnx", "yolov5", ending="raw"), spec=tmp_path / "spec.yaml")


def test_another_converters_interleaved_v1_runs_through_a_spec(tmp_path):
    g, size = Graph(13), (64, 64)
    features = g.op("Flatten", g.block(g.block(g.block("0", 3, 2, gain=8), stride=2), stride=2))
    dense = g.op("Sigmoid", g.op("MatMul", features, g.random.normal(0, 0.1, (512, 3 * 3 * 14))))
    taken = onnx.helper.make_tensor_value_info("0", onnx.TensorProto.FLOAT, [1, 3, *size])
    path = save_graph(tmp_path / "m.onnx", g, taken, [g.op("Reshape", dense, [1, 3, 3, 14])])
    (tmp_path / "spec.yaml").write_text("family: yolov1\nclasses: 4\nboxes_per_cell: 2\nlayout: interleaved")
    frame = picture(size)
    expected = [
        [*np.clip(box, 0, 64), score, class_id]
        for box, scores in v1_interleaved(run_whole(path, frame, "yolov1")[0], size, 3, 2, 4)
        for class_id, score in scores.items()
        if score > 0.2
    ]
    with Detector(path, spec=tmp_path / "spec.yaml", **EVERYTHING) as detector:
        assert_same(detector(frame), expected)


def test_a_channels_last_input_and_shuffled_nodes(tmp_path):
    path, frame = save_export(tmp_path / "m.onnx"), picture((96, 128))
    model = onnx.load(path)
    nodes = [onnx.helper.make_node("Transpose", ["nhwc"], ["0"], perm=[0, 3, 1, 2]), *model.graph.node][::-1]
    picture_info = onnx.helper.make_tensor_value_info("nhwc", onnx.TensorProto.FLOAT, [1, 96, 128, 3])
    model.graph.CopyFrom(
        onnx.helper.make_graph(nodes, "g", [picture_info], model.graph.output, model.graph.initializer)
    )
    onnx.save(model, tmp_path / "keras.onnx")
    with Detector(tmp_path / "keras.onnx", **EVERYTHING) as detector:
        assert_same(detector(frame), own_pairs(path, frame, "yolov8"))


def classifier(path):
    g = Graph(17)
    scores = g.op("Flatten", g.op("GlobalAveragePool", g.conv(g.block("0", 3, 2), 8, 1000)))
    save_graph(
        path, g, onnx.helper.make_tensor_value_info("0", onnx.TensorProto.FLOAT, [1, 3, 64, 64]), [scores]
    )


def text_model(path):
    g = Graph(17)
    save_graph(
        path, g, onnx.helper.make_tensor_value_info("0", onnx.TensorProto.INT64, [1, 9]), [g.op("Abs", "0")]
    )


def unlabelled_pose(path):
    model = onnx.load(save_export(path))
    table = model.graph.output[0].name
    model.graph.node.append(onnx.helper.make_node("Concat", [table, table], ["with keypoints"], axis=1))
    model.graph.output[0].name = "with keypoints"
    onnx.save(model, path)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: None, "cannot be read"),
        (lambda path: path.write_bytes(b""), "not an ONNX file"),
        (lambda path: path.write_text("<html>Not found</html>"), "not an ONNX file"),
        (lambda path: path.write_bytes(b"PK\x03\x04" + bytes(99)), "PyTorch checkpoint"),
        (lambda path: path.write_bytes(save_export(path).read_bytes()[:9000]), "cut short"),
        (classifier, "not a YOLO detector"),
        (text_model, "not a YOLO detector"),
        (unlabelled_pose, "does not hold boxes in pixels followed by scores"),
    ],
)
def test_what_is_no_detector_is_refused_by_name(tmp_path, make, message):
    make(tmp_path / "bad.onnx")
    with pytest.raises(ValueError, match=rf"bad\.onnx.*{message}"):
        prepare(tmp_path / "bad.onnx", Hints())
