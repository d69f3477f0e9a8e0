"""The Detector's own behaviour. What every backend must do is in tests/backends."""

import itertools
import re
import subprocess
import sys
import threading
import weakref

import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image

from edge_yolo import Detector, Frame, InputError
from tests.exports import save_export
from tests.matching import rows_of

FRAME = cv2.resize(np.random.default_rng(0).integers(0, 256, (24, 32, 3), np.uint8), (200, 150))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_export(
        tmp_path_factory.mktemp("model") / "m.onnx", metadata={"names": "['cat', 'a, b', '0']"}
    )


@pytest.fixture(scope="module")
def detector(model):
    with Detector(model, backend="cpu", conf=0.1) as opened:
        yield opened


def test_paths_arrays_and_lists_agree(detector, tmp_path):
    cv2.imwrite(tmp_path / "a.png", FRAME)
    expected = rows_of(detector(FRAME))
    assert len(expected) > 5
    bgra = cv2.cvtColor(FRAME, cv2.COLOR_BGR2BGRA)
    strided = np.repeat(FRAME, 2, axis=1)[:, ::2]
    for found in [
        *detector([tmp_path / "a.png", FRAME]),
        *detector((bgra, strided)),
        detector(str(tmp_path / "a.png")),
    ]:
        np.testing.assert_allclose(rows_of(found), expected, atol=1e-3)
    assert detector([]) == []


def test_a_photo_is_upright_however_it_is_given(detector, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(FRAME[..., ::-1])).save(photo := tmp_path / "a.png", exif=exif)
    (streamed,) = detector.stream(tmp_path)
    for found in (detector(photo), *detector([photo, photo]), streamed.detections):
        np.testing.assert_allclose(rows_of(found), rows_of(detector(FRAME)), atol=1e-3)


def test_a_grey_array_detects_like_its_bgr(detector):
    grey = FRAME[..., 0]
    assert np.array_equal(rows_of(detector(grey)), rows_of(detector(np.dstack([grey] * 3))))


@pytest.mark.parametrize(
    ("bad", "described"),
    [
        (None, "NoneType"),
        (FRAME.astype("f4"), "float32 (150, 200, 3)"),
        (FRAME.transpose(2, 0, 1), "uint8 (3, 150, 200)"),
        (FRAME[None], "uint8 (1, 150, 200, 3)"),
        (FRAME[:0], "uint8 (0, 200, 3)"),
        (FRAME[0, 0], "uint8 (3,)"),
    ],
)
def test_other_arrays_are_refused_by_shape_and_type(detector, bad, described):
    with pytest.raises(InputError, match=re.escape(f"A frame arrived as {described}")):
        detector(bad)


@pytest.mark.parametrize(
    ("choice", "ids"),
    [("cat", {0}), ("a, b", {1}), ("cat, 1", {0, 1}), (0, {0}), (["0"], {2}), (np.array([1]), {1})],
)
def test_classes_by_name_and_id(detector, choice, ids):
    assert set(detector(FRAME, classes=choice, multi_label=True, conf=0.01).class_id) == ids


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"classes": "cats"}, "Did you mean 'cat'"),
        ({"classes": 3}, "0 to 2"),
        ({"conf": 25}, "from 0 to 1"),
        ({"max_det": 0}, "max_det"),
    ],
)
def test_bad_thresholds_are_refused(detector, keywords, message):
    with pytest.raises(InputError, match=message):
        detector(FRAME, **keywords)


def test_an_override_lasts_one_call(detector):
    few = detector(FRAME, max_det=2)
    assert (len(few), few.capped) == (2, True)
    assert len(detector(FRAME)) > 2


def test_names_come_from_the_flag_then_the_metadata_then_a_file_beside(model, tmp_path):
    assert Detector(model, backend="cpu", names=["x", "y", "z"]).spec.labels == ("x", "y", "z")
    bare = save_export(tmp_path / "bare.v2.onnx")
    assert Detector(bare, backend="cpu").spec.labels == ("0", "1", "2")
    (tmp_path / "bare.v2.names").write_text("p\nq\nr\n")
    assert Detector(bare, backend="cpu").spec.labels == ("p", "q", "r")
    with pytest.raises(InputError, match="3 classes, but 80 names"):
        Detector(model, backend="cpu", names="coco")


@pytest.mark.parametrize("in_a_frame", [False, True])
def test_a_stream_keeps_order_though_the_caller_reuses_its_array(detector, in_a_frame):
    def camera():
        buffer = np.empty_like(FRAME)
        for step in range(12):
            buffer[:] = np.roll(FRAME, step * 9, axis=1)
            yield Frame((buffer,), index=step) if in_a_frame else buffer

    results = list(detector.stream(camera()))
    assert [result.frame.index for result in results] == list(range(12))
    for step, result in enumerate(results):
        np.testing.assert_allclose(
            rows_of(result.detections), rows_of(detector(np.roll(FRAME, step * 9, axis=1))), atol=1e-3
        )


def test_a_stream_reads_only_a_little_ahead_and_stops_its_thread(detector):
    read = itertools.count()
    stream = detector.stream(Frame((FRAME,), index=index) for index in read)
    next(stream)
    stream.close()
    assert next(read) < 20
    assert not any(thread.name == "edge-yolo-read" for thread in threading.enumerate())


def test_a_long_stream_keeps_no_frame_that_it_has_delivered(detector):
    delivered, most = weakref.WeakValueDictionary(), 0
    for result in detector.stream(itertools.repeat(FRAME, 200)):
        delivered[result.frame.index] = result.frame.planes[0]
        most = max(most, len(delivered))
    assert (result.frame.index, 0 < most < 20) == (199, True)


def test_frames_before_a_failure_are_delivered(detector):
    stream = detector.stream([FRAME, FRAME, "missing.jpg"])
    assert len(list(itertools.islice(stream, 2))) == 2
    with pytest.raises(InputError, match=r"missing\.jpg"):
        next(stream)


def test_a_changed_model_is_prepared_again(tmp_path):
    assert Detector(save_export(tmp_path / "m.onnx", classes=2), backend="cpu").spec.head.class_channels == 2
    assert Detector(save_export(tmp_path / "m.onnx", classes=5), backend="cpu").spec.head.class_channels == 5


def test_a_warm_start_states_its_backend_and_imports_no_onnx(model, detector):
    program = (
        "import sys, edge_yolo; edge_yolo.Detector(sys.argv[1], backend='cpu'); print('onnx' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", program, model], capture_output=True, text=True, check=True)
    assert done.stdout == "False\n"
    assert "backend: CPU, ONNX Runtime" in done.stderr
