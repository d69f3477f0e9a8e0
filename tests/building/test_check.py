"""The self-check passes honest builds and fails each known kind of broken one."""

import shutil

import numpy as np
import pytest
from msgspec.structs import replace

import edge_yolo
from edge_yolo import CheckError, Frame
from edge_yolo.backends.gpu.engine.manifest import Observation
from edge_yolo.backends.gpu.engine.shape_profile import Profile
from edge_yolo.building.check import images as check_images
from edge_yolo.building.check.compare import compare, faults_in
from edge_yolo.building.check.verdict import SelfCheck
from edge_yolo.building.precision import convert
from edge_yolo.building.recipe import Recipe
from edge_yolo.core.spec import InputSpec
from edge_yolo.media.images import write_image
from edge_yolo.models.layouts.hints import Hints
from edge_yolo.models.model import Model
from edge_yolo.models.prepare import prepare
from tests.building import breakages
from tests.building.builds import pair, run
from tests.real_data import real

BREAKAGES = [
    breakages.swapped_channels,
    breakages.missing_scale,
    breakages.quantised_tail,
    breakages.overflowing_layer,
    breakages.wrong_anchors,
]


def converted(reference, precision, **images):
    prepared = prepare(reference, Hints())
    recipe, profile = Recipe(precision, **images), Profile.choose(prepared.spec.input, True, 1)
    return *convert.converted(prepared, recipe, profile), precision


@pytest.fixture(
    scope="module",
    params=["demo fp16", "demo int8", "yolov5n fp16", pytest.param("yolov5n int8", marks=pytest.mark.slow)],
)
def honest(request, tmp_path_factory):
    """With no images of the user's, except that a real model is calibrated on real photos."""
    name, precision = request.param.split()
    if name == "demo":
        return converted(name, precision)
    photos = tmp_path_factory.mktemp("photos")
    for photo in sorted(real("coco/images").iterdir())[::35]:
        shutil.copy(photo, photos)
    return converted(real(f"models/{name}.onnx"), precision, calib=photos if precision == "int8" else None)


def test_an_honest_build_passes(honest):
    model, check, precision = honest
    assert convert.precision_of(model) == precision
    report = check.check_onnx(model, precision)
    assert report.matched >= 18
    assert report.head_error > 0


@pytest.mark.parametrize("breakage", BREAKAGES)
def test_a_broken_build_fails(honest, breakage):
    model, check, precision = honest
    reason = "overflows FP16" if breakage is breakages.overflowing_layer else "fails its check"
    with pytest.raises(CheckError, match=reason):
        check.check_onnx(breakage(model), precision)


def test_a_failure_exits_1_and_leaves_the_earlier_engine(rtx, model, monkeypatch, capsys):
    engine = edge_yolo.build(model)
    before, honest = pair(engine), convert.with_precision
    monkeypatch.setattr(convert, "with_precision", lambda *given: breakages.swapped_channels(honest(*given)))
    assert run("build", model) == 1
    assert f"{model}: the FP16 ONNX fails its check" in capsys.readouterr().err
    assert pair(engine) == before


def test_finding_nothing_is_no_pass(caplog):
    prepared = prepare("demo", Hints())
    spec = replace(prepared.spec, defaults=replace(prepared.spec.defaults, conf=1.0))
    model, profile = Model(prepared.model().proto, spec), Profile.choose(spec.input, True, 1)
    check = SelfCheck.of(prepared.onnx, spec, profile, list(check_images.built_in_frames(1)), "demo")
    report = check.check_onnx(model, "fp32")
    assert (report.found, report.matched, report.head_error) == (0, 20, 0)
    assert "finds nothing" in caplog.text
    for breakage in (breakages.swapped_channels, breakages.wrong_anchors):
        with pytest.raises(CheckError):
            check.check_onnx(breakage(model), "fp32")


def test_built_in_images_come_with_the_advice_to_use_real_ones(model, tmp_path, caplog):
    edge_yolo.build(model, precision="fp32", onnx_only=True)
    assert "real images" in caplog.text
    caplog.clear()
    write_image(tmp_path / "photo.png", next(check_images.built_in_frames()).planes[0])
    edge_yolo.build(model, precision="fp32", onnx_only=True, check=tmp_path / "photo.png")
    assert "on 1 image;" in caplog.text
    assert "real images" not in caplog.text


def test_check_images_are_spread_over_a_long_source_and_shrunk(monkeypatch):
    frames = (Frame((np.full((90, 160, 3), shade, np.uint8),)) for shade in range(200))
    monkeypatch.setattr(check_images, "frames_in", lambda source: frames)
    kept = check_images.check_frames("video.mp4", InputSpec(64, 64))
    assert [(frame.planes[0][0, 0, 0], frame.size) for frame in kept] == [
        (n, (36, 64)) for n in range(0, 200, 8)
    ]


def observed(rows, heads=()):
    return Observation(
        np.array(rows, "<f4").tobytes(), 0.0, {"box": np.array(heads, "<f4").tobytes()} if heads else {}
    )


ROW = [(40 * n, 0, 40 * n + 30, 30, 0.9 - n / 100, 0) for n in range(25)]


@pytest.mark.parametrize(
    ("original", "built", "counts"),
    [
        (ROW, ROW[2:], (23, 2, 0)),
        (ROW[:-1], ROW, (24, 0, 1)),
        (ROW, [*ROW[:-1], (*ROW[-1][:5], 1)], (24, 1, 1)),
        ([*ROW, (0, 50, 9, 60, 0.26, 0)], [*ROW, (0, 50, 9, 60, 0.24, 0)], (26, 0, 0)),
        (ROW, [row for row in ROW for _ in range(2)], (25, 0, 25)),
    ],
    ids=["lost", "new", "another class", "just under the threshold", "duplicates"],
)
def test_boxes_are_counted_as_matched_lost_and_new(original, built, counts):
    report = compare([observed(original)], [observed(built)], 0.25, "onnx")
    assert (report.matched, report.lost, report.new) == counts


@pytest.mark.parametrize(
    ("original", "built", "fault"),
    [
        (observed([]), observed([]), "not one box matches"),
        (observed(ROW), observed([(*row[:4], row[4] - 0.1, 0) for row in ROW]), "scores shift by 0.100"),
        (observed(ROW, [-2, 2]), observed(ROW, [-1, 3]), "off by 50%"),
        (observed(ROW, [-2, 2]), observed(ROW, [np.nan, 2]), "NaN"),
    ],
)
def test_each_measure_can_fail_alone(original, built, fault):
    (found,) = faults_in(compare([original], [built], 0.25, "onnx"), "int8")
    assert fault in found
