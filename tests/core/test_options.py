"""Flags, the pipeline file and Python's keywords mean the same."""

import pickle
import shlex

import numpy as np
import pytest
from msgspec.structs import replace

from edge_yolo import Detector, InputError, Pipeline
from edge_yolo.building import engine_cache
from edge_yolo.cli import running
from edge_yolo.core.options import OPTIONS, Options
from edge_yolo.core.settings import Settings
from tests.clips import save_clip
from tests.exports import save_export
from tests.squares import picture, save_model

WORDS = {
    "conf": ("0.5", 0.5),
    "iou": ("0.25", 0.25),
    "max_det": ("7", 7),
    "classes": ("1", 1),
    "multi_label": (None, True),
    "agnostic": (None, True),
    "hier": ("0.125", 0.125),
    "imgsz": ("64x96", (64, 96)),
    "resize": ("stretch", "stretch"),
    "names": ("digits.txt", "digits.txt"),
    "spec": ("spec.yaml", "spec.yaml"),
    "fit": (None, True),
    "backend": ("cpu", "cpu"),
    "precision": ("fp32", "fp32"),
    "post": ("kernel", "kernel"),
    "batch": ("2", 2),
    "tile": ("64", 64),
}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_model(tmp_path / "m.onnx")
    save_clip(tmp_path / "c.mp4", picture(), [0])
    (tmp_path / "digits.txt").write_text("1\n2\n0\n")
    (tmp_path / "spec.yaml").write_text("pad: 7\n")


def chosen(lane):
    return lane.settings, lane.backend.spec.input, lane.backend.spec.names, lane.backend.description


def test_three_interfaces_give_the_same_settings_for_the_same_words(edge_yolo, monkeypatch, tmp_path):
    assert WORDS.keys() == OPTIONS.keys()
    seen = []
    monkeypatch.setattr(
        running, "run_to_end", lambda opened, *_: seen.append(opened.lanes[0]) or ("", 0, False)
    )
    flags = " ".join(f"--{key.replace('_', '-')} {text or ''}" for key, (text, _) in WORDS.items())
    assert edge_yolo("detect", "m.onnx", "c.mp4", *shlex.split(flags)).status == 0
    keys = ", ".join(f"{key}: {text or 'yes'}" for key, (text, _) in WORDS.items())
    (tmp_path / "p.yaml").write_text(
        f"version: 1\nmodel: m.onnx\ndetector: {{{keys}}}\ncameras: [{{name: a, source: c.mp4}}]"
    )
    keywords = {key: value for key, (_, value) in WORDS.items()}
    with (
        Pipeline.from_file("p.yaml") as from_file,
        Pipeline("m.onnx", [{"name": "a", "source": "c.mp4"}], detector=keywords) as from_python,
        Detector("m.onnx", **keywords) as detector,
    ):
        expected = detector.settings, detector.spec.input, detector.spec.names, detector.backend
        assert [chosen(lane) for lane in (*seen, *from_file.lanes, *from_python.lanes)] == [expected] * 3
    assert detector.settings == Settings(0.5, 0.25, 7, (1,), True, True, 0.125)
    assert (detector.spec.input.pad, detector.spec.input.resize) == (7, "stretch")


@pytest.mark.parametrize(
    ("written", "value", "ids"), [("[1]", [1], (1,)), ("'1'", "1", (1,)), ("['1']", ["1"], (0,))]
)
def test_a_whole_number_is_an_id_even_where_names_are_digits(tmp_path, written, value, ids):
    (tmp_path / "p.yaml").write_text(
        "version: 1\nmodel: m.onnx\ndetector: {names: digits.txt, backend: cpu}\n"
        f"cameras: [{{name: a, source: c.mp4, classes: {written}}}]"
    )
    with (
        Pipeline.from_file("p.yaml") as pipeline,
        Detector("m.onnx", names="digits.txt", classes=value) as detector,
    ):
        assert pipeline.lanes[0].settings.classes == detector.settings.classes == ids


@pytest.mark.parametrize(
    "keywords",
    [{"conf": 25}, {"classes": []}, {"classes": " ,"}, {"classes": "bleu"}, {"agnostic": "perhaps"}],
)
def test_a_bad_keyword_is_refused_before_a_build(monkeypatch, keywords):
    monkeypatch.setattr("edge_yolo.detector.open_device", lambda: None)
    monkeypatch.setattr(engine_cache, "open_cached", lambda *_: pytest.fail("it was built"))
    with pytest.raises(InputError, match=next(iter(keywords))):
        Detector("m.onnx", backend="tensorrt", **keywords)
    with pytest.raises(InputError, match=rf"cameras\[0\]\.{next(iter(keywords))}"):
        Pipeline("m.onnx", [{"name": "a", "source": "c.mp4", **keywords}], detector={"backend": "tensorrt"})


def test_a_frames_size_and_its_text_fit_the_same_engine():
    assert Options.parse({"fit": (1080, 1920)}).fit == Options.parse({"fit": "1920x1080"}).fit == (1080, 1920)


def test_the_order_of_choices_does_not_matter(tmp_path):
    with Detector(
        save_export(tmp_path / "e.onnx"), backend="cpu", agnostic=True, multi_label=True
    ) as detector:
        spec = detector.spec
        detector.runtime.spec = replace(spec, head=replace(spec.head, nms=False))
        assert not detector.settings_with(multi_label=True).multi_label
        assert detector.settings_with(agnostic=False).multi_label


def test_a_pickle_keeps_the_options():
    with Detector("m.onnx", names="digits.txt", conf=np.float32(0.5), classes=[2]) as detector:
        assert pickle.loads(pickle.dumps(detector)).settings == Settings(conf=0.5, classes=(2,))


def test_an_engine_file_honours_a_batch_or_refuses_it(simulated_gpu, tmp_path):
    from edge_yolo import build

    engine = build(save_export(tmp_path / "e.onnx"), precision="fp32", batch=2)
    with pytest.raises(InputError, match="batches of up to 2, not 3"):
        Detector(engine, batch=3)
    with Detector(engine, batch=1) as detector:
        sizes, submit = [], detector.runtime.submit
        detector.runtime.submit = lambda frames, settings: (
            sizes.append(len(frames)) or submit(frames, settings)
        )
        assert len(list(detector.stream([picture()] * 6))) == 6
    assert sizes == [1] * 6


def test_several_cameras_batch_by_default_on_a_gpu(simulated_gpu, tmp_path):
    cameras = [{"name": name, "source": "demo://live?size=160x90"} for name in "abc"]
    keys = {"backend": "tensorrt", "precision": "fp32"}
    with Pipeline(save_export(tmp_path / "e.onnx"), cameras, detector=keys) as pipeline:
        assert pipeline.lanes[0].backend.batch == 3


def test_thresholds_that_a_plugin_cannot_honour_are_refused_at_the_start(simulated_gpu, monkeypatch):
    open_cached = engine_cache.open_cached

    def as_if_with_the_plugin(*given):
        backend = open_cached(*given)
        backend.spec = replace(backend.spec, baked=backend.spec.defaults)
        return backend

    monkeypatch.setattr(engine_cache, "open_cached", as_if_with_the_plugin)
    with pytest.raises(InputError, match=r"cameras\[0\]: iou is 0.1, but this engine's plugin"):
        Pipeline("m.onnx", [{"name": "a", "source": "c.mp4", "iou": 0.1}], detector={"precision": "fp32"})
